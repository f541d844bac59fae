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
    Sums of_thread[kLanes * kThreads];  // a run of `rows` for each channel
    Real norms[kThreads];
  };
  Sums of_group[kThreads];
  Line lines[kThreads * 9 / 8];
  Real mean_norm;
};

// Calls work(place, x) for each of the thread's patches, loading one ahead. `x` holds the first.
template <class Work>
FANCY_FN void each_patch(const Params& p, Place place, Patch<Out> x, Work work) {
  constexpr bool kAhead = kAccess != kOneByOne;  // there, a patch takes too many registers
#pragma unroll 1
  while (true) {
    const Place next = place.next(p);
    Patch<Out> coming;
    if (kAhead && next.at < next.end) coming.load(p, 0, next);
    work(place, x);
    if (next.at >= next.end) break;
    if (!kAhead) coming.load(p, 0, next);
    place = next, x = coming;
  }
}

FANCY_FN Real median(Real a, Real b, Real c) { return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c)); }

// Fills shared.of_thread for the block's slab and chunk.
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
  // Each column starts its runs at another place, which spreads the columns over the banks.
  const u32 stagger = !columns_first(p) ? 0 : p.columns.value < 5 ? p.columns.quotient(8) : 1;
  Sums* own = shared.of_thread + p.rows.remainder(start.row + start.column * stagger);
  if (start.active) {
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      const double total = double(count) * pivot[k] + values[k];
      own[Place::slot(p, start.column, k) * p.rows.value] =
          kCentred ? Sums{total, squares[k] + pivot[k] * (total + values[k])} : Sums{0, squares[k]};
    }
  }
  __syncthreads();
}

// The mean over a sample's channels of their L2 norms.
FANCY_FN Real mean_norm(const Params& p, const Sums* sums, Shared& shared) {
  constexpr int kAtOnce = 4;
  Real total = 0;
#pragma unroll 1
  for (u32 first = threadIdx.x; first < p.channels; first += kAtOnce * kThreads) {
    double squares[kAtOnce] = {};
#pragma unroll 2
    for (u32 j = 0; j < p.pieces; ++j) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (const u32 channel = first + i * kThreads; channel < p.channels) squares[i] += sums[u64(channel) * p.pieces + j].squares;
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) total += sqrt(Real(squares[i]));
  }
  shared.norms[threadIdx.x] = total;
  __syncthreads();
  add_up(1, kThreads, [&](u32, u32 j) { return shared.norms[j]; }, [&](u32, Real sum) { shared.mean_norm = sum / p.channels; });
  __syncthreads();
  return shared.mean_norm;
}

FANCY_FN Line line_of(const Params& p, Sums sums, const Affine& affine, Real mean_norm) {
  if (kKind == kResponse) {
    const Real response = sqrt(Real(sums.squares)) / (mean_norm + p.epsilon);
    return {0, ::fma(affine.gamma, response, Real(1)) * affine.scale, affine.term()};
  }
  const double rough = sums.values * p.share, mean = ::fma(::fma(-rough, p.count, sums.values), p.share, rough);
  const Real variance = max(Real(::fma(-mean, sums.values, sums.squares) * p.share), 0);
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
  admit_next();
  await_previous();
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
  // Later stages are admitted only once the inputs are there, so they wait just for the sums.
  if (p.stage != kApply) await_previous();
  admit_next();
  Patch<Out> x;
  x.load(p, 0, place);
  const Entry z(p, place);
  const u32 channel = place.slab + threadIdx.x, first_group = p.width.quotient(place.slab);
  const u32 channels = place.slab < p.channels ? least(p.columns.value * kLanes, p.channels - place.slab) : 0;
  const Affine affine(p, place.sample, channel);
  Sums* workspace = static_cast<Sums*>(p.workspace);
  const Sums* of_group = shared.of_group;
  Real norm = 0;

  if (p.stage == kApply) {
    const Sums* of_sample = workspace + p.read_at + u64(place.sample) * p.width.quotient(p.channels) * p.pieces;
    const Sums* sums = of_sample + u64(first_group) * p.pieces;
    await_previous();
    if (kKind == kResponse) norm = mean_norm(p, of_sample, shared);
    if (p.pieces == 1) {
      of_group = sums;
    } else {
      add_up(
          channels ? p.width.quotient(place.slab + channels - 1) + 1 - first_group : 0, p.pieces,
          [&](u32 i, u32 j) { return sums[u64(i) * p.pieces + j]; }, [&](u32 i, Sums total) { shared.of_group[i] = total; });
      __syncthreads();
    }
  } else {
    const u64 first_span = u64(place.sample) * p.span.quotient(p.channels) + p.span.quotient(place.slab);
    Sums* sums = workspace + first_span * p.chunks.value + place.chunk;
    const u32 length = p.span.value * p.rows.value;
    sum_channels(p, place, x, z, shared);
    if (p.stage == kWhole) x.load(p, 0, place);
    add_up(
        p.span.quotient(channels), length, [&](u32 i, u32 j) { return shared.of_thread[i * length + j]; },
        [&](u32 i, Sums total) {
          if (p.stage == kWhole) shared.of_group[i] = total;
          else sums[u64(i) * p.chunks.value] = total;
        });
    if (p.stage == kSum) return;
    __syncthreads();
  }
  if (threadIdx.x < p.columns.value * kLanes) {
    shared.lines[padded(threadIdx.x)] =
        threadIdx.x < channels ? line_of(p, of_group[p.width.quotient(channel) - first_group], affine, norm) : Line{};
  }
  __syncthreads();
  apply(p, place, x, z, shared);
}

}  // namespace fancy

extern "C" __global__ void __launch_bounds__(kThreads, kResident) fancy_kernel(const __grid_constant__ fancy::Params p) {
  fancy::run(p);
}
