// What a generated source needs in order to describe its program.
#pragma once

#include "math.cuh"

namespace fancy {

enum class Mode { kDown, kAcross, kAlong };  // traversal.py explains them
enum Kind { kSum, kMoments, kLargest, kSmallest };

// The inputs and then the outputs. A tensor is a vector if it has the columns, and is looped if it
// changes from row to row.
template <int kIndex>
struct Tensor;
template <class T, int kOfValue, int kVector, int kLooped, int kFull>
struct TensorOf {
  using Type = T;
  static constexpr int kValue = kOfValue, kWidth = kVector ? kLanes : 1;
  static constexpr bool kIsVector = kVector, kIsLooped = kLooped, kIsFull = kFull;
};

// The accumulators. Those of one phase are filled in the same pass over the rows.
template <int kIndex>
struct Slot;
template <Kind kOfKind, int kOfOperand, int kOfPhase>
struct SlotOf {
  static constexpr Kind kKind = kOfKind;
  static constexpr int kOperand = kOfOperand, kPhase = kOfPhase;
};

// The result of a slot. Its level is the sum, the extreme value, or beside a variance the mean.
struct alignas(8) Found {
  Real level, variance;
};

FANCY_HARDWARE(inverse, "rcp.approx", 1 / x)

// x / count, which is exact wherever that is a float. It is quicker than a general division.
FANCY_FN Real share_of(Real x, Real count) {
  const Real share = inverse(count), rough = x * share, exact = fmaf(fmaf(-rough, count, x), share, rough);
  return exact == exact ? exact : rough;
}

// Keeps the compiler from fusing the operation that made x into the next one, so that x is the same
// number wherever it is used.
FANCY_FN Real rounded(Real x) {
#ifdef __CUDA_ARCH__
  return __fadd_rn(x, 0.f);
#else
  return *static_cast<volatile Real*>(&x);
#endif
}

// x * sigmoid(z). The tail is lost below 1e-38, which no FP16 result can show.
FANCY_FN Real half_gated(Real x, Real z) { return x * rcp_ftz(1 + ex2_ftz(z * -kLog2e)); }

// plan.py fills it. Starts and strides count elements.
struct Params {
  u64 address[kTensors + (kSlots > 0)];  // the last is the workspace's
  u64 start[kTensors];
  u32 outer_stride[kTensors][kOuterRuns], row_stride[kTensors][kRowRuns], column_stride[kTensors];
  Divisor outer_runs[kOuterRuns], row_runs[kRowRuns];
  Divisor width, height;  // a block's threads: vectors of columns, and rows; any more are outer
  Divisor tiles, splits;  // the grid: along the columns, and along the rows
  Divisor group;
  u32 outers, rows, columns;  // the columns are counted in vectors
  u32 rows_in_split, parts;   // the workspace has a partial result for each of `parts` splits
  // Phases before `gathered` have their results in the workspace. Those before `swept` have
  // partial results there. A launch that is `merging` only adds up those of the last such phase.
  u32 gathered, swept, merging;
  u32 backwards;
  Real numbers[kNumbers], counts[kStatistics];  // a sum is divided by its count
};

}  // namespace fancy
