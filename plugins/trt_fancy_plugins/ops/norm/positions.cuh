// Statistics over positions: group and instance norm, and global response norm.
//
//   group      y = (z - mean) / sqrt(variance + epsilon) * gamma + beta
//   response   y = z * (1 + gamma * g / (mean of g over channels + epsilon)) + beta,  g = |z|_2
//
// Where a block holds whole groups, one launch does everything. Otherwise a first launch leaves
// each block's sums in the workspace, and a last one adds them up and applies them; if they are
// many, a launch between the two adds them once for all. There are no atomics.
//
// A thread sums a short run in FP32, as distances from one of its own values, so nothing large
// cancels. All sums beyond the thread are in FP64.
#pragma once

#include "patch.cuh"

namespace fancy {

enum Stage : u32 { kWhole, kSum, kMerge, kApply };
constexpr bool kCentred = kKind == kGroup;

struct alignas(16) Sums {
  double values, squares;
};
FANCY_FN Sums operator+(Sums a, Sums b) { return {a.values + b.values, a.squares + b.squares}; }
FANCY_FN Sums exchange(Sums s, int distance) {
  return {__shfl_xor_sync(0xffffffff, s.values, distance), __shfl_xor_sync(0xffffffff, s.squares, distance)};
}

// The result for one channel is (z - centre) * factor + term.
struct alignas(16) Line {
  Real centre, factor, term;
};

// One place in nine stays empty, which spreads strided accesses over the banks.
FANCY_FN u32 padded(u32 i) { return i + i / 8; }

// A slab has at most one channel for each thread.
struct Shared {
  union {
    Sums of_thread[kLanesAtOnce * kThreads * 9 / 8];
    Sums of_group[kThreads];
    Real norms[kThreads];
  };
  union {
    Sums of_channel[kThreads];
    Line lines[kThreads * 9 / 8];
  };
  Real mean_norm;
};

FANCY_FN Real median(Real a, Real b, Real c) { return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c)); }

// Fills shared.of_channel for the block's slab and chunk.
FANCY_FN void sum_channels(const Params& p, const Place& start, const Patch<Out>& first, const Entry& z, Shared& shared) {
  Real pivot[kLanes], values[kLanes] = {}, squares[kLanes] = {};
  u32 count = 0;
#pragma unroll
  for (int k = 0; k < kLanes; ++k) pivot[k] = median(z(first, k, 0), z(first, k, 1), z(first, k, 2));
  each_patch(p, start, first, [&](const Place& place, const Patch<Out>& x) {
#pragma unroll
    for (int u = 0; u < kDepth; ++u) {
      if (place.position(p, u) >= place.end) break;
      ++count;
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        const Real distance = kCentred ? z(x, k, u) - pivot[k] : z(x, k, u);
        values[k] += distance;
        squares[k] = ::fma(distance, distance, squares[k]);
      }
    }
  });
#pragma unroll
  for (int base = 0; base < kLanes; base += kLanesAtOnce) {
#pragma unroll
    for (int k = base; k < base + kLanesAtOnce; ++k) {
      const double total = double(count) * pivot[k] + values[k];
      const Sums sums = kCentred ? Sums{total, squares[k] + pivot[k] * (total + values[k])} : Sums{0, squares[k]};
      shared.of_thread[padded((k - base) * kThreads + threadIdx.x)] = sums;
    }
    __syncthreads();
    const u32 across = p.columns_first ? 1 : p.rows, down = p.columns_first ? p.columns : 1;
    add_up(
        p.columns * kLanesAtOnce, p.rows,
        [&](u32 i, u32 row) { return shared.of_thread[padded(i % kLanesAtOnce * kThreads + i / kLanesAtOnce * across + row * down)]; },
        [&](u32 i, Sums sums) { shared.of_channel[Place::slot(p, i / kLanesAtOnce, base + i % kLanesAtOnce)] = sums; });
    __syncthreads();
  }
}

// The mean over a sample's channels of their L2 norms.
FANCY_FN Real mean_norm(const Params& p, const Sums* sums, Shared& shared) {
  Real total = 0;
  for (u32 channel = threadIdx.x; channel < p.channels; channel += kThreads) {
    double squares = 0;
    for (u32 j = 0; j < p.pieces; ++j) squares += sums[u64(channel) * p.pieces + j].squares;
    total += ::sqrtf(Real(squares));
  }
  shared.norms[threadIdx.x] = total;
  __syncthreads();
  add_up(1, kThreads, [&](u32, u32 j) { return shared.norms[j]; }, [&](u32, Real sum) { shared.mean_norm = sum / p.channels; });
  __syncthreads();
  return shared.mean_norm;
}

FANCY_FN Line line_of(const Params& p, Sums sums, const Affine& affine, Real mean_norm) {
  if (kKind == kResponse) {
    const Real response = ::sqrtf(Real(sums.squares)) / (mean_norm + p.epsilon);
    return {0, ::fma(affine.gamma, response, Real(1)) * affine.scale, affine.term()};
  }
  const double count = double(p.width) * p.positions, mean = sums.values / count;
  const Real variance = max(Real(::fma(-mean, sums.values, sums.squares)) / Real(count), 0);
  const Real factor = rsqrt(variance + p.epsilon) * affine.gamma * affine.scale, centre = Real(mean);
  return {centre, factor, ::fma(Real(centre - mean), factor, affine.term())};
}

FANCY_FN void apply(const Params& p, const Place& start, const Patch<Out>& first, const Entry& z, const Shared& shared) {
  Line lines[kLanes];
#pragma unroll
  for (int k = 0; k < kLanes; ++k) lines[k] = shared.lines[padded(Place::slot(p, start.column, k))];
  const Exit exit(p, start);
  each_patch(p, start, first, [&](const Place& place, const Patch<Out>& x) {
    exit(p, place, [&](int k, int u) {
      return ::fma(kCentred ? z(x, k, u) - lines[k].centre : z(x, k, u), lines[k].factor, lines[k].term);
    });
  });
}

FANCY_FN void merge(const Params& p) {
  Sums* workspace = static_cast<Sums*>(p.workspace);
  const u64 first = u64(blockIdx.x) * (kThreads / 32), left = p.groups - first;
  add_up(
      left < kThreads / 32 ? left : kThreads / 32, p.pieces,
      [&](u32 i, u32 j) { return workspace[p.read_at + (first + i) * p.pieces + j]; },
      [&](u32 i, Sums sums) { workspace[p.write_at + first + i] = sums; });
}

FANCY_FN void run(const Params& p) {
  __shared__ Shared shared;
  if (p.stage == kMerge) return merge(p);
  // Sums go back to front: the layer before wrote the end last, so that is what L2 still holds.
  const Place place(p, p.stage == kApply ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  Patch<Out> x;
  x.load(p, 0, place);
  const Entry z(p, place);
  const Affine affine(p, place.sample, place.slab + threadIdx.x);
  const u32 channels = place.slab < p.channels ? least(p.columns * kLanes, p.channels - place.slab) : 0;
  const u32 first_group = place.slab / p.width;
  Sums* workspace = static_cast<Sums*>(p.workspace);
  Real norm = 0;

  if (p.stage == kApply) {
    const Sums* sums = workspace + p.read_at + u64(place.sample) * (p.channels / p.width) * p.pieces;
    if (kKind == kResponse) norm = mean_norm(p, sums, shared);
    add_up(
        channels ? (place.slab + channels - 1) / p.width + 1 - first_group : 0, p.pieces,
        [&](u32 i, u32 j) { return sums[u64(first_group + i) * p.pieces + j]; },
        [&](u32 i, Sums total) { shared.of_group[i] = total; });
  } else {
    sum_channels(p, place, x, z, shared);
    const u64 first_span = (u64(place.sample) * (p.channels / p.span)) + place.slab / p.span;
    add_up(
        channels / p.span, p.span, [&](u32 i, u32 j) { return shared.of_channel[i * p.span + j]; },
        [&](u32 i, Sums total) {
          if (p.stage == kWhole) shared.of_group[i] = total;
          if (p.stage == kSum) workspace[(first_span + i) * p.chunks + place.chunk] = total;
        });
    if (p.stage == kSum) return;
    x.load(p, 0, place);
  }
  __syncthreads();
  const Sums sums = threadIdx.x < channels ? shared.of_group[(place.slab + threadIdx.x) / p.width - first_group] : Sums{1, 2};
  shared.lines[padded(threadIdx.x)] = line_of(p, sums, affine, norm);
  __syncthreads();
  apply(p, place, x, z, shared);
}

}  // namespace fancy

extern "C" __global__ void __launch_bounds__(kThreads, kResident) fancy_kernel(const __grid_constant__ fancy::Params p) {
  fancy::run(p);
}
