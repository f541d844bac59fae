// What the normalisation kernels share. source.py defines Real, Out, the k-constants and the
// FANCY_ lists; plan.py fills Params.
//
// A tensor is samples x channels x positions. A block takes a *slab* of channels and a *chunk* of
// positions of one sample. Its threads stand in columns along the channels and rows along the
// positions, and each moves a *patch* of kLanes channels by kDepth positions at a time. A thread
// keeps its channels, so what belongs to them stays in registers, in any layout.
#pragma once

#include "math.cuh"
#include "overlap.cuh"

namespace fancy {

enum Access { kAlongChannels, kAlongPositions, kOneByOne };
enum Kind { kGroup, kResponse, kLayer, kRms, kL2 };
constexpr Access kAccess = FANCY_ACCESS;
constexpr Kind kKind = FANCY_KIND;
constexpr int kLanes = 16 / sizeof(Out);

struct Strides {
  i64 sample, channel, position;
};

struct Params {
  const void* inputs[kInputs];
  Out* output;
  void* workspace;
  Strides strides[kInputs + 1];
  u64 groups;             // in all samples together
  u64 read_at, write_at;  // places in the workspace, counted in Sums
  double count, share;    // the elements that a statistic is over, and 1 / count
  u32 stage;
  u32 channels, stored_channels, positions;
  u32 columns_first, chunk;
  u32 pieces;  // the sums that the workspace holds for each group
  Divisor columns, rows, slabs, chunks;
  Divisor width;  // the channels of a group
  Divisor span;   // the channels that a block sums together: it divides both the width and the slab
  Real epsilon, scale_offset;
  Real scalars[kScalars];
};

FANCY_FN Real before(Real x);
FANCY_FN Real after(Real x, const Real* in, const Real* scalars);

// FP16 holds nothing below 3e-8, so these need not follow the tails as math.cuh's forms do.
// At minus infinity they give NaN, like ONNX's formulas.
FANCY_FN Real swish_for_fp16(Real x, Real beta) { return x * rcp_ftz(1 + ex2_ftz(x * (beta * -kLog2e))); }
// Only for before the statistics, which plus infinity spoils anyway. tools/fit_polynomials.py fits it.
FANCY_FN Real gelu_for_fp16(Real x) {
  const Real log_tail = horner(abs(x), -1.83481211e-06f, 6.15983008e-05f, -0.000930524897f, 0.00850789063f,
                               -0.05396007f, -0.458464384f, -1.15125108f, -0.999995291f);
  return ::fma(-abs(x), ex2_ftz(log_tail), fmaxf(x, 0));
}

FANCY_FN u32 least(u32 a, u32 b) { return a < b ? a : b; }

FANCY_FN u32 log2_above(u32 n) { return 32 - __clz(n - 1); }
FANCY_FN bool columns_first(const Params& p) { return kAccess == kOneByOne ? p.columns_first : kAccess == kAlongChannels; }

// Where a thread stands. Loads beyond an edge repeat the edge, so only sums and stores need a test.
struct Place {
  u32 sample, chunk, column, row;
  u32 slab;      // the block's first channel
  u32 at, end;   // the first position of the block's current patches, and the end of its chunk
  bool active;   // columns x rows may leave some threads over

  FANCY_FN Place(const Params& p, u32 block) {
    const u32 rest = p.slabs.quotient(block);
    slab = p.slabs.remainder(block) * p.columns.value * kLanes;
    sample = p.chunks.quotient(rest), chunk = p.chunks.remainder(rest);
    at = chunk * p.chunk;
    end = least(at + p.chunk, p.positions);
    active = threadIdx.x < p.columns.value * p.rows.value;
    const u32 thread = active ? threadIdx.x : 0;
    if (columns_first(p)) row = p.columns.quotient(thread), column = p.columns.remainder(thread);
    else column = p.rows.quotient(thread), row = p.rows.remainder(thread);
  }

  // Neighbouring threads take neighbouring addresses, which decides both of these.
  static FANCY_FN u32 slot(const Params& p, u32 column, u32 k) {
    return kAccess == kAlongChannels ? column * kLanes + k : column + k * p.columns.value;
  }
  FANCY_FN u32 position(const Params& p, int u) const {
    return at + (kAccess == kAlongPositions ? row * kDepth + u : row + u * p.rows.value);
  }
  FANCY_FN u32 channel(const Params& p, int k) const { return slab + slot(p, column, k); }

  FANCY_FN Place next(const Params& p) const {
    Place moved = *this;
    moved.at += p.rows.value * kDepth;
    return moved;
  }
};

template <class T>
FANCY_FN Real element(const Params& p, int input, u32 sample, u32 channel, u32 position = 0) {
  const Strides& s = p.strides[input];
  const i64 offset = sample * s.sample + least(channel, p.channels - 1) * s.channel + position * s.position;
  return widen(static_cast<const T*>(p.inputs[input])[offset]);
}

// A patch as it was loaded. It is widened only on use, so that loads can run ahead.
template <class T>
struct Patch {
  static constexpr int kLength = kAccess == kAlongChannels ? kLanes : kDepth;
  using Vector = Words<kLength * sizeof(T) / 4>;
  Vector vectors[kLanes * kDepth / kLength];
  T elements[kLanes][kDepth];

  FANCY_FN void load(const Params& p, int input, const Place& place) {
    const Strides& s = p.strides[input];
    const T* data = static_cast<const T*>(p.inputs[input]) + place.sample * s.sample;
    if constexpr (kAccess == kAlongChannels) {
      data += least(place.channel(p, 0), p.stored_channels - kLanes);
#pragma unroll
      for (int u = 0; u < kDepth; ++u) vectors[u] = vector(data + least(place.position(p, u), place.end - 1) * s.position);
    } else if constexpr (kAccess == kAlongPositions) {
      data += least(place.position(p, 0), place.end - kDepth);
#pragma unroll
      for (int k = 0; k < kLanes; ++k) vectors[k] = vector(data + least(place.channel(p, k), p.channels - 1) * s.channel);
    } else {
      i64 offsets[kDepth];  // in bytes, which leaves one addition for each address
#pragma unroll
      for (int u = 0; u < kDepth; ++u) offsets[u] = least(place.position(p, u), place.end - 1) * (s.position * i64(sizeof(T)));
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        const T* line = data + least(place.channel(p, k), p.channels - 1) * s.channel;
#pragma unroll
        for (int u = 0; u < kDepth; ++u) elements[k][u] = *reinterpret_cast<const T*>(reinterpret_cast<const char*>(line) + offsets[u]);
      }
    }
  }

  FANCY_FN Real at(int k, int u) const {
    if constexpr (kAccess == kAlongChannels) return lane(vectors[u].at, k, T());
    if constexpr (kAccess == kAlongPositions) return lane(vectors[k].at, u, T());
    return widen(elements[k][u]);
  }

 private:
  static FANCY_FN Vector vector(const T* address) { return *reinterpret_cast<const Vector*>(address); }
};

// Writes value(k, u) for a patch, and the zeros that TensorRT requires in padded channels.
template <class Value>
FANCY_FN void store(const Params& p, const Place& place, Value value) {
  using Vector = typename Patch<Out>::Vector;
  constexpr int kLength = Patch<Out>::kLength;
  const Strides& s = p.strides[kInputs];
  Out* data = p.output + place.sample * s.sample;
#pragma unroll
  for (int line = 0; line < kLanes * kDepth / kLength; ++line) {
    const int k = kAccess == kAlongChannels ? 0 : line, u = kAccess == kAlongChannels ? line : 0;
    const u32 channel = place.channel(p, k), position = place.position(p, u);
    if (!place.active || channel >= p.stored_channels || position >= place.end) continue;
    Real values[kLength];
#pragma unroll
    for (int i = 0; i < kLength; ++i) values[i] = kAccess == kAlongChannels ? value(i, u) : value(k, i);
    if constexpr (kAccess == kOneByOne) {
      Out* target = data + channel * s.channel + position * s.position;
      const i64 step = p.rows.value * s.position;
#pragma unroll
      for (int i = 0; i < kLength; ++i, target += step) {
        if (place.position(p, i) < place.end) narrow(*target, channel < p.channels ? values[i] : 0);
      }
    } else {
      Vector vector;
#pragma unroll
      for (int w = 0; w < int(sizeof vector / 4); ++w) vector.at[w] = word(values, w, Out());
      Out* target = data + (kAccess == kAlongChannels ? channel + position * s.position : channel * s.channel + position);
      *reinterpret_cast<Vector*>(target) = vector;
      if (kAccess == kAlongChannels && channel + kLanes > p.channels) {
#pragma unroll 1
        for (u32 i = p.channels > channel ? p.channels - channel : 0; i < kLanes; ++i) narrow(target[i], 0);
      }
    }
  }
}

// What is normalised: x, after the shift and the activation that may come before.
struct Entry {
  Real shift[kLanes];

  FANCY_FN Entry(const Params& p, const Place& place) {
    if constexpr (kShift > 0) {
#pragma unroll
      for (int k = 0; k < kLanes; ++k) shift[k] = element<Shift>(p, kShift, place.sample, place.channel(p, k));
    }
  }
  FANCY_FN Real operator()(const Patch<Out>& x, int k, int u) const {
    return before(kShift > 0 ? x.at(k, u) + shift[k] : x.at(k, u));
  }
};

// The factors and terms of one channel between the normalisation and the activation.
struct Affine {
  Real gamma = 1, beta = 0, scale = 1, bias = 0;

  FANCY_FN Affine(const Params& p, u32 sample, u32 channel) {
    if constexpr (kGamma > 0) gamma = element<Gamma>(p, kGamma, sample, channel);
    if constexpr (kBeta > 0) beta = element<Beta>(p, kBeta, sample, channel);
    if constexpr (kScale > 0) scale = element<Scale>(p, kScale, sample, channel) + p.scale_offset;
    if constexpr (kBias > 0) bias = element<Bias>(p, kBias, sample, channel);
  }
  FANCY_FN Real term() const { return ::fma(beta, scale, bias); }
};

// The activation and the terms around it, with their operands.
struct Exit {
#define FANCY_EACH(i, T) Real param_##i[kLanes];
  FANCY_PARAMETERS
#undef FANCY_EACH

  FANCY_FN Exit(const Params& p, const Place& place) {
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
#define FANCY_EACH(i, T) param_##i[k] = element<T>(p, i, place.sample, place.channel(p, k));
      FANCY_PARAMETERS
#undef FANCY_EACH
    }
  }

  template <class Normalised>
  FANCY_FN void operator()(const Params& p, const Place& place, Normalised normalised) const {
#define FANCY_EACH(i, T) Patch<T> data_##i; data_##i.load(p, i, place);
    FANCY_DATA
#undef FANCY_EACH
    store(p, place, [&](int k, int u) {
      Real in[kInputs];
#define FANCY_EACH(i, T) in[i] = param_##i[k];
      FANCY_PARAMETERS
#undef FANCY_EACH
#define FANCY_EACH(i, T) in[i] = data_##i.at(k, u);
      FANCY_DATA
#undef FANCY_EACH
      return after(normalised(k, u), in, p.scalars);
    });
  }
};

FANCY_FN float exchange(float value, int distance) { return __shfl_xor_sync(0xffffffff, value, distance); }

// For each i < count, calls done(i, the sum of term(i, j) over j < length). The whole block must
// call it. Each sum gets as much of a warp as the block can spare, and adds in a fixed order.
// Neighbouring sums start at different terms, which spreads them over the banks of shared memory.
template <class Term, class Done>
FANCY_FN void add_up(u32 count, u32 length, Term term, Done done) {
  const u32 spare = count > kThreads ? 0 : log2_above(kThreads) - log2_above(count);
  const u32 bits = least(least(spare, log2_above(length)), 5);
  const u32 team = 1 << bits, member = threadIdx.x & (team - 1);
#pragma unroll 1
  for (u32 first = 0; first < count; first += kThreads >> bits) {
    const u32 i = first + (threadIdx.x >> bits);
    decltype(term(0, 0)) sum{};
    if (i < count) {
      const u32 turn = length < 8 ? 0 : i << bits & 7;
#pragma unroll 4
      for (u32 j = member + turn; j < length + turn; j += team) sum = sum + term(i, least(j, j - length));
    }
    for (u32 distance = team / 2; distance; distance /= 2) sum = sum + exchange(sum, distance);
    if (i < count && member == 0) done(i, sum);
  }
}

}  // namespace fancy
