// What the normalisation kernels share. source.py defines Real, Out, the k-constants and the
// FANCY_ lists; plan.py fills Params.
//
// A tensor is samples x channels x positions. A block takes a *slab* of channels and a *chunk* of
// positions of one sample. Its threads stand in columns along the channels and rows along the
// positions, and each moves a *patch* of kLanes channels by kDepth positions at a time. A thread
// keeps its channels, so what belongs to them stays in registers, in any layout.
#pragma once

#include "math.cuh"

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
  u64 groups;          // in all samples together
  u64 read_at, write_at;  // places in the workspace, counted in Sums
  u32 stage;
  u32 channels, stored_channels, positions;
  u32 columns, rows, columns_first;
  u32 slabs, chunks, chunk;
  u32 width;   // the channels of a group
  u32 span;    // the channels that a block sums together: it divides both the width and the slab
  u32 pieces;  // the sums that the workspace holds for each group
  Real epsilon, scale_offset;
  Real scalars[kScalars];
};

FANCY_FN Real before(Real x);
FANCY_FN Real after(Real x, const Real* in, const Real* scalars);

FANCY_FN u32 least(u32 a, u32 b) { return a < b ? a : b; }

// Where a thread stands. Loads beyond an edge repeat the edge, so only sums and stores need a test.
struct Place {
  u32 sample, chunk, column, row;
  u32 slab;      // the block's first channel
  u32 at, end;   // the first position of the block's current patches, and the end of its chunk
  bool active;   // columns x rows may leave some threads over

  FANCY_FN Place(const Params& p, u32 block) {
    slab = block % p.slabs * p.columns * kLanes;
    chunk = block / p.slabs % p.chunks;
    sample = block / p.slabs / p.chunks;
    at = chunk * p.chunk;
    end = least(at + p.chunk, p.positions);
    active = threadIdx.x < p.columns * p.rows;
    const u32 thread = active ? threadIdx.x : 0, inner = p.columns_first ? p.columns : p.rows;
    column = p.columns_first ? thread % inner : thread / inner;
    row = p.columns_first ? thread / inner : thread % inner;
  }

  // Neighbouring threads take neighbouring addresses, which decides both of these.
  static FANCY_FN u32 slot(const Params& p, u32 column, u32 k) {
    return kAccess == kAlongChannels ? column * kLanes + k : column + k * p.columns;
  }
  FANCY_FN u32 position(const Params& p, int u) const {
    return at + (kAccess == kAlongPositions ? row * kDepth + u : row + u * p.rows);
  }
  FANCY_FN u32 channel(const Params& p, int k) const { return slab + slot(p, column, k); }

  FANCY_FN Place next(const Params& p) const {
    Place moved = *this;
    moved.at += p.rows * kDepth;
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
#pragma unroll
      for (int u = 0; u < kDepth; ++u) {
        const T* line = data + least(place.position(p, u), place.end - 1) * s.position;
#pragma unroll
        for (int k = 0; k < kLanes; ++k) elements[k][u] = line[least(place.channel(p, k), p.channels - 1) * s.channel];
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
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        Out* target = data + channel * s.channel + place.position(p, i) * s.position;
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

// Calls work(place, x) for each of the thread's patches. `x` holds the first already.
template <class Work>
FANCY_FN void each_patch(const Params& p, Place place, Patch<Out> x, Work work) {
#pragma unroll 1
  while (true) {
    const Place next = place.next(p);
    Patch<Out> coming;
    if (kPrefetch && next.at < next.end) coming.load(p, 0, next);
    work(place, x);
    if (next.at >= next.end) break;
    if (!kPrefetch) coming.load(p, 0, next);
    place = next, x = coming;
  }
}

FANCY_FN float exchange(float value, int distance) { return __shfl_xor_sync(0xffffffff, value, distance); }

// For each i < count, calls done(i, the sum of term(i, j) over j < length). The whole block must
// call it. Each sum gets as much of a warp as the block can spare, and adds in a fixed order.
template <class Term, class Done>
FANCY_FN void add_up(u32 count, u32 length, Term term, Done done) {
  u32 bits = 0;
  while (bits < 5 && count << (bits + 1) <= kThreads && 1u << bits < length) ++bits;
  const u32 team = 1 << bits, member = threadIdx.x & (team - 1);
#pragma unroll 1
  for (u32 first = 0; first < count; first += kThreads >> bits) {
    const u32 i = first + (threadIdx.x >> bits);
    decltype(term(0, 0)) sum{};
    if (i < count) {
#pragma unroll 4
      for (u32 j = member; j < length; j += team) sum = sum + term(i, j);
    }
    for (u32 distance = team / 2; distance; distance /= 2) sum = sum + exchange(sum, distance);
    if (i < count && member == 0) done(i, sum);
  }
}

}  // namespace fancy
