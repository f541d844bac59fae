// The one kernel. The including source defines Real, Out, the k-constants below, and a `compute`
// that applies the operator's steps to whatever a cursor fetches. layout.py fills Params.
//
// Leading blocks move 16-byte vectors. The remaining blocks take one element for each thread: the
// tail, or the whole tensor when it is strided, unaligned or too large for 32-bit indices.
#pragma once

#include "math.cuh"

namespace fancy {

constexpr int kLanes = 16 / sizeof(Out);

// Division of any 32-bit number by a constant, as a multiplication and a shift.
struct Divisor {
  u32 value, magic, shift;
  FANCY_FN u32 quotient(u32 n) const { return (u64(__umulhi(n, magic)) + n) >> shift; }
  FANCY_FN u32 remainder(u32 n) const { return n - quotient(n) * value; }
};

// Adjacent axes along which an input advances evenly: (i / step) % extent * stride.
struct Run {
  Divisor step, extent;
  u32 stride;
  FANCY_FN u32 offset(u32 i) const { return extent.remainder(step.quotient(i)) * stride; }
};

// How the lanes of one output vector map to an input.
enum Mode : u32 {
  kDense,   // laid out like the output
  kSplat,   // one value
  kStep,    // one value, then the next: planes that are no multiple of the vector
  kVector,  // consecutive values
  kGather,  // anything else
};

struct Access {
  i64 strides[kMaxRank];
  Run runs[2];
  u32 run_count;
  Mode mode;
  u32 repeats;  // all of a thread's vectors meet the same values
  u32 last;     // the highest valid offset, which padding lanes must not pass

  FANCY_FN u32 offset(u32 i) const { return runs[0].offset(i) + (run_count > 1 ? runs[1].offset(i) : 0); }
};

struct Params {
  const void* inputs[kInputs];
  Out* output;
  u64 count, first_element;
  i64 shape[kMaxRank], strides[kMaxRank];
  Access access[kInputs];
  u32 rank, vectors, vector_blocks;
  u32 channels;    // 0, or the number of real channels in each row of a padded layout
  Divisor row;     // the length of such a row
  Divisor span;    // the distance between a thread's vectors
  Real scalars[kScalars];
};

template <int N>
struct Tile {
  Real at[N];
};

struct VectorCursor {
  static constexpr int kSize = kUnroll * kLanes;
  const Params& p;
  u32 first[kUnroll];  // each vector's first element; vectors past the end repeat the thread's first
  bool live[kUnroll];

  template <class T>
  struct Early {
    Pack<T, kLanes> packs[kUnroll];
  };

  // Starts the loads of a full-size input, so that all of them are in flight before any is awaited.
  template <class T, int I>
  FANCY_FN Early<T> prefetch() const {
    Early<T> early;
    if (I == 0 || p.access[I].mode == kDense) {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) early.packs[u] = load(static_cast<const T*>(p.inputs[I]) + first[u]);
    }
    return early;
  }

  template <class T, int I>
  FANCY_FN Tile<kSize> fetch(const Early<T>& early) const {
    if (I != 0 && p.access[I].mode != kDense) return fetch<T, I>();
    Tile<kSize> tile;
#pragma unroll
    for (int k = 0; k < kSize; ++k) tile.at[k] = widen(early.packs[k / kLanes].lane[k % kLanes]);
    return tile;
  }

  template <class T, int I>
  FANCY_FN Tile<kSize> fetch() const {
    const Access& a = p.access[I];
    const T* data = static_cast<const T*>(p.inputs[I]);
    if (a.mode == kSplat) {
      return each_vector(a, [&](u32 i, Real* lanes) {
        const Real value = widen(data[a.offset(i)]);
#pragma unroll
        for (int k = 0; k < kLanes; ++k) lanes[k] = value;
      });
    }
    if (a.mode == kStep) {
      return each_vector(a, [&](u32 i, Real* lanes) {
        const Run& run = a.runs[0];
        const u32 left = run.step.value - run.step.remainder(i);
        const u32 index = run.extent.remainder(run.step.quotient(i));
        const u32 next = index + 1 == run.extent.value ? 0 : index + 1;
        const Real before = widen(data[index * run.stride]), after = widen(data[next * run.stride]);
#pragma unroll
        for (int k = 0; k < kLanes; ++k) lanes[k] = k < left ? before : after;
      });
    }
    if (a.mode != kGather) {
      return each_vector(a, [&](u32 i, Real* lanes) {
        const Pack<T, kLanes> pack = load(data + a.offset(i));
#pragma unroll
        for (int k = 0; k < kLanes; ++k) lanes[k] = widen(pack.lane[k]);
      });
    }
    return each_vector(a, [&](u32 i, Real* lanes) {
      if (a.run_count == 1 && a.runs[0].step.value == 1) {
        const Run& run = a.runs[0];
        u32 index = run.extent.remainder(i);
#pragma unroll
        for (int k = 0; k < kLanes; ++k) {
          lanes[k] = widen(data[::min(index * run.stride, a.last)]);
          index = index + 1 == run.extent.value ? 0 : index + 1;
        }
      } else {
#pragma unroll
        for (int k = 0; k < kLanes; ++k) lanes[k] = widen(data[::min(a.offset(i + k), a.last)]);
      }
    });
  }

  FANCY_FN void store(const Tile<kSize>& tile) const {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      Real lanes[kLanes];
#pragma unroll
      for (int k = 0; k < kLanes; ++k) lanes[k] = tile.at[u * kLanes + k];
      auto pack = narrow_all(lanes, Out());
      if (p.channels) {  // TensorRT requires zeros in the padding
        const u32 real = p.channels - p.row.remainder(first[u]);
#pragma unroll
        for (int k = 0; k < kLanes; ++k) pack.lane[k] = k < real ? pack.lane[k] : Out();
      }
      if (live[u]) *reinterpret_cast<Pack<u32, 4>*>(p.output + first[u]) = bit_cast<Pack<u32, 4>>(pack);
    }
  }

 private:
  template <class T>
  static FANCY_FN Pack<T, kLanes> load(const T* address) {
    using Words = Pack<u32, sizeof(T) * kLanes / 4>;
    return bit_cast<Pack<T, kLanes>>(*reinterpret_cast<const Words*>(address));
  }

  template <class Read>
  FANCY_FN Tile<kSize> each_vector(const Access& a, Read read) const {
    Tile<kSize> tile;
    read(first[0], tile.at);
    if (a.repeats) {
#pragma unroll
      for (int k = kLanes; k < kSize; ++k) tile.at[k] = tile.at[k % kLanes];
    } else {
#pragma unroll
      for (int u = 1; u < kUnroll; ++u) read(first[u], tile.at + u * kLanes);
    }
    return tile;
  }
};

struct ElementCursor {
  static constexpr int kSize = 1;
  const Params& p;
  i64 offsets[kInputs], output;

  struct Early {};
  template <class T, int I>
  FANCY_FN Early prefetch() const { return {}; }

  template <class T, int I>
  FANCY_FN Tile<1> fetch(Early = {}) const { return {widen(static_cast<const T*>(p.inputs[I])[offsets[I]])}; }

  FANCY_FN void store(const Tile<1>& tile) const { narrow(p.output[output], tile.at[0]); }
};

template <class Cursor>
FANCY_FN void compute(const Cursor& cursor, const Real* scalars);

FANCY_FN void run_vectors(const Params& p) {
  const u32 thread = blockIdx.x * kThreads + threadIdx.x;
  const u32 start = thread + p.span.quotient(thread) * p.span.value * (kUnroll - 1);
  if (start >= p.vectors) return;
  VectorCursor cursor{p};
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    const u32 vector = start + u * p.span.value;
    cursor.live[u] = vector < p.vectors;
    cursor.first[u] = (cursor.live[u] ? vector : start) * kLanes;
  }
  compute(cursor, p.scalars);
}

FANCY_FN void run_element(const Params& p) {
  const u64 index = p.first_element + u64(blockIdx.x - p.vector_blocks) * kThreads + threadIdx.x;
  if (index >= p.count) return;
  ElementCursor cursor{p};
  u64 rest = index;
#pragma unroll 1
  for (int axis = p.rank - 1; axis >= 0; --axis) {
    const u64 outer = rest / p.shape[axis];
    const i64 position = rest - outer * p.shape[axis];
    rest = outer;
    cursor.output += position * p.strides[axis];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) cursor.offsets[i] += position * p.access[i].strides[axis];
  }
  if (p.channels && index % p.row.value >= p.channels) {
    cursor.store({});
  } else {
    compute(cursor, p.scalars);
  }
}

}  // namespace fancy

extern "C" __global__ void __launch_bounds__(kThreads) fancy_kernel(const __grid_constant__ fancy::Params p) {
  if (blockIdx.x < p.vector_blocks) {
    fancy::run_vectors(p);
  } else {
    fancy::run_element(p);
  }
}
