// The one kernel. The including source defines Real, Out, the k-constants below, and a `compute`
// that applies the operator's steps to whatever a cursor fetches. params.py fills Params.
//
// Leading blocks move 16-byte vectors. The remaining blocks take one element for each thread: the
// tail, or the whole tensor when it is strided, unaligned or too large for 32-bit indices.
#pragma once

#include "math.cuh"

namespace fancy {

constexpr int kLanes = 16 / sizeof(Out);

// Adjacent axes along which an input advances evenly: (i / step) % extent * stride.
struct Run {
  Divisor step, extent;
  u32 stride;
  FANCY_FN u32 offset(u32 i) const { return extent.remainder(step.quotient(i)) * stride; }
};

// How the lanes of one output vector map to an input. The first five need only one run.
enum Mode : u32 {
  kDense,    // laid out like the output
  kSplat,    // one value
  kVector,   // consecutive values
  kStep,     // one value, then the next: planes that are no multiple of the vector
  kWrap,     // consecutive values that may start over: channel counts that are no multiple of it
  kSplat2,   // one value, found through two runs
  kVector2,  // consecutive values, likewise
  kGather,   // anything else
};

struct Access {
  i64 strides[kMaxRank];
  Run runs[2];
  Mode mode;
  u32 repeats;  // all of a thread's vectors meet the same values
  u32 last;     // the highest valid offset, which padding lanes must not pass
  u32 unused;

  FANCY_FN u32 offset(u32 i) const { return runs[0].offset(i) + runs[1].offset(i); }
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
  using Vector = Words<sizeof(T) * kLanes / 4>;

  template <class T>
  struct Early {
    Vector<T> vectors[kUnroll];
  };

  // Starts the loads of a full-size input, so that all of them are in flight before any is awaited.
  template <class T, int I>
  FANCY_FN Early<T> prefetch() const {
    Early<T> early;
    if (I == 0 || p.access[I].mode == kDense) {
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) early.vectors[u] = load(static_cast<const T*>(p.inputs[I]) + first[u]);
    }
    return early;
  }

  template <class T, int I>
  FANCY_FN Tile<kSize> fetch(const Early<T>& early) const {
    if (I != 0 && p.access[I].mode != kDense) return fetch<T, I>();
    Tile<kSize> tile;
#pragma unroll
    for (int k = 0; k < kSize; ++k) tile.at[k] = lane(early.vectors[k / kLanes].at, k % kLanes, T());
    return tile;
  }

  template <class T, int I>
  FANCY_FN Tile<kSize> fetch() const {
    const Access& a = p.access[I];
    const Run& run = a.runs[0];
    const T* data = static_cast<const T*>(p.inputs[I]);
    if (a.mode == kSplat) return each_vector(a, [&](u32 i, Real* lanes) { splat(data + run.offset(i), lanes); });
    if (a.mode <= kVector) return each_vector(a, [&](u32 i, Real* lanes) { spread(data + run.extent.remainder(i), lanes); });
    if (a.mode == kStep) {
      return each_vector(a, [&](u32 i, Real* lanes) {
        const u32 left = run.step.value - run.step.remainder(i);
        const u32 index = run.extent.remainder(run.step.quotient(i));
        const u32 next = index + 1 == run.extent.value ? 0 : index + 1;
        const Real before = widen(data[index * run.stride]), after = widen(data[next * run.stride]);
#pragma unroll
        for (int k = 0; k < kLanes; ++k) lanes[k] = k < left ? before : after;
      });
    }
    if (a.mode == kWrap) {
      return each_vector(a, [&](u32 i, Real* lanes) {
        u32 index = run.extent.remainder(i);
#pragma unroll
        for (int k = 0; k < kLanes; ++k) {
          lanes[k] = widen(data[::min(index, a.last)]);
          index = index + 1 == run.extent.value ? 0 : index + 1;
        }
      });
    }
    if (a.mode == kSplat2) return each_vector(a, [&](u32 i, Real* lanes) { splat(data + a.offset(i), lanes); });
    if (a.mode == kVector2) return each_vector(a, [&](u32 i, Real* lanes) { spread(data + a.offset(i), lanes); });
    return each_vector(a, [&](u32 i, Real* lanes) {
      // A real loop that shifts the lanes along: unrolled, this rare path would set the register count.
#pragma unroll 1
      for (int k = 0; k < kLanes; ++k) {
#pragma unroll
        for (int j = 1; j < kLanes; ++j) lanes[j - 1] = lanes[j];
        lanes[kLanes - 1] = widen(data[::min(a.offset(i + k), a.last)]);
      }
    });
  }

  FANCY_FN void store(Tile<kSize> tile) const {
    if (p.channels) {  // TensorRT requires zeros in the padding
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        const u32 real = p.channels - p.row.remainder(first[u]);
#pragma unroll
        for (int k = 0; k < kLanes; ++k) tile.at[u * kLanes + k] = k < real ? tile.at[u * kLanes + k] : 0;
      }
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      Words<4> vector;
#pragma unroll
      for (int w = 0; w < 4; ++w) vector.at[w] = word(tile.at + u * kLanes, w, Out());
      if (live[u]) *reinterpret_cast<Words<4>*>(p.output + first[u]) = vector;
    }
  }

 private:
  template <class T>
  static FANCY_FN Vector<T> load(const T* address) { return *reinterpret_cast<const Vector<T>*>(address); }

  template <class T>
  static FANCY_FN void splat(const T* address, Real* lanes) {
    const Real value = widen(*address);
#pragma unroll
    for (int k = 0; k < kLanes; ++k) lanes[k] = value;
  }

  template <class T>
  static FANCY_FN void spread(const T* address, Real* lanes) {
    const Vector<T> vector = load(address);
#pragma unroll
    for (int k = 0; k < kLanes; ++k) lanes[k] = lane(vector.at, k, T());
  }

  template <class Read>
  FANCY_FN Tile<kSize> each_vector(const Access& a, Read read) const {
    Tile<kSize> tile{};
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
  // Back to front: the layer before wrote the end last, so that is what L2 still holds, and the
  // layer after starts with the front, which this then writes last.
  const u32 thread = (p.vector_blocks - 1 - blockIdx.x) * kThreads + threadIdx.x;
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
