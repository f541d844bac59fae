// Statistics: each thread accumulates its own values, and the block combines those in a fixed order.
#pragma once

#include "tables.cuh"

namespace fancy {

// A thread has an accumulator for each lane, for each of its rows, or just one.
constexpr int kSums = kMode == Mode::kDown ? kLanes : kMode == Mode::kAcross ? kDepth : 1;

struct Shared {
  Real of_thread[kSums][kMode == Mode::kDown ? kThreads : kThreads / 32];
  Real of_column[kMode == Mode::kDown ? kThreads * kLanes : 1];
};

template <Kind kKind>
FANCY_FN Real join(Real a, Real b) {
  if constexpr (kKind == kLargest) return a != a || a > b ? a : b;
  if constexpr (kKind == kSmallest) return a != a || a < b ? a : b;
  return a + b;
}

// Joins the values of each `team` of neighbouring threads, which is a power of two.
template <Kind kKind>
FANCY_FN void join_team(Shared& shared, u32 team, Real* values) {
#pragma unroll
  for (u32 distance = 16; distance; distance /= 2) {
    if (distance >= team) continue;
#pragma unroll
    for (int i = 0; i < kSums; ++i) values[i] = join<kKind>(values[i], __shfl_xor_sync(~0u, values[i], distance));
  }
  if (team <= 32) return;
  const u32 first = (threadIdx.x & ~(team - 1)) / 32;
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    if (threadIdx.x % 32 == 0) shared.of_thread[i][threadIdx.x / 32] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSums; ++i) values[i] = shared.of_thread[i][first];
#pragma unroll 1
  for (u32 warp = 1; warp < team / 32; ++warp) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) values[i] = join<kKind>(values[i], shared.of_thread[i][first + warp]);
  }
  __syncthreads();
}

// Joins the values of the threads that have the same columns, and then those of each group.
template <Kind kKind>
FANCY_FN void join_down(const Params& p, Shared& shared, Real* values) {
  const u32 width = p.width.value, x = p.width.remainder(threadIdx.x), y = p.width.quotient(threadIdx.x);
  const auto publish = [&] {
#pragma unroll
    for (int k = 0; k < kSums; ++k) shared.of_thread[k][threadIdx.x] = values[k];
  };
  publish();
  __syncthreads();
#pragma unroll 1
  for (u32 left = p.height.value; left > 1; left = (left + 1) / 2) {
    if (y < left / 2) {
      const u32 other = threadIdx.x + (left + 1) / 2 * width;
#pragma unroll
      for (int k = 0; k < kSums; ++k) values[k] = join<kKind>(values[k], shared.of_thread[k][other]);
      publish();
    }
    __syncthreads();
  }
  if (p.group.value == 1) {
#pragma unroll
    for (int k = 0; k < kSums; ++k) values[k] = shared.of_thread[k][x];
  } else {
    for (u32 group = threadIdx.x; group < p.group.quotient(width * kLanes); group += kThreads) {
      const u32 first = group * p.group.value;
      Real all = shared.of_thread[first % kLanes][first / kLanes];
      for (u32 c = first + 1; c < first + p.group.value; ++c) all = join<kKind>(all, shared.of_thread[c % kLanes][c / kLanes]);
      shared.of_column[group] = all;
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kSums; ++k) values[k] = shared.of_column[p.group.quotient(x * kLanes + k)];
  }
  __syncthreads();
}

template <Kind kKind>
FANCY_FN void join_block(const Params& p, Shared& shared, Real* values) {
  if constexpr (kMode == Mode::kDown) {
    join_down<kKind>(p, shared, values);
  } else {
    join_team<kKind>(shared, kMode == Mode::kAcross ? p.width.value : p.height.value, values);
  }
}

// Moments are summed as distances from a pivot, which is one of the values, so that a large mean
// does not swallow the variance.
struct Sums {
  Real pivot[kSums], sum[kSums], squares[kSums];
  Real weight;  // how many values each accumulator has

  template <Kind kKind>
  FANCY_FN void clear() {
    weight = 0;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      pivot[i] = squares[i] = 0;
      sum[i] = kKind == kLargest ? -INFINITY : kKind == kSmallest ? INFINITY : 0;
    }
  }

  template <Kind kKind>
  FANCY_FN void add(int i, Real value) {
    if constexpr (kKind == kMoments) {
      value -= pivot[i];
      squares[i] = fmaf(value, value, squares[i]);
    }
    sum[i] = join<kKind>(sum[i], value);
  }

  // Adds the result of `count` values.
  template <Kind kKind>
  FANCY_FN void add(int i, Found found, Real count) {
    if constexpr (kKind == kMoments) {
      const Real distance = found.level - pivot[i];
      sum[i] += count * distance;
      squares[i] += count * fmaf(distance, distance, found.variance);
    } else {
      add<kKind>(i, found.level);
    }
  }

  // Gives every thread the results of all `count` values. The whole block must call it.
  template <Kind kKind>
  FANCY_FN void finish(const Params& p, Shared& shared, Real count, Found* found) const {
    Real level[kSums], variance[kSums] = {};
#pragma unroll
    for (int i = 0; i < kSums; ++i) level[i] = kKind == kMoments ? fmaf(pivot[i], weight, sum[i]) : sum[i];
    join_block<kKind>(p, shared, level);
    if constexpr (kKind == kMoments) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        level[i] = share_of(level[i], count);
        const Real away = pivot[i] - level[i];
        variance[i] = fmaf(away, fmaf(away, weight, 2 * sum[i]), squares[i]) * inverse(count);
      }
      join_block<kKind>(p, shared, variance);
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) found[i] = {level[i], max(variance[i], 0)};
  }
};

}  // namespace fancy
