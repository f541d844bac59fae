// Statistics over the channels of each position, in one launch.
//
//   layer   y = (z - mean) / sqrt(variance + epsilon) * gamma + beta
//   rms     y = z / sqrt(mean of z^2 + epsilon) * gamma + beta
//   l2      y = z / max(|z|_2, epsilon) * gamma + beta
//
// A block's chunk is one patch deep. Where one slab holds all channels, x is read once and stays in
// registers. Otherwise a block walks the slabs again for each statistic.
#pragma once

#include "patch.cuh"

namespace fancy {

constexpr bool kCentred = kKind == kLayer;

struct Shared {
  Real of_thread[kDepth][kThreads + 1];
  Real of_position[kThreads * kDepth];
};

// Replaces each of `sums` with finish(its total over the threads of the row).
template <class Finish>
FANCY_FN void across_row(const Params& p, const Place& place, Shared& shared, Real* sums, Finish finish) {
  const u32 columns = p.columns.value, rows = p.rows.value;
  if (columns_first(p) && columns <= 32 && !(columns & (columns - 1))) {  // a row lies within a warp
#pragma unroll
    for (u32 distance = 16; distance; distance /= 2) {
      if (distance >= columns) continue;
#pragma unroll
      for (int u = 0; u < kDepth; ++u) sums[u] += exchange(sums[u], distance);
    }
#pragma unroll
    for (int u = 0; u < kDepth; ++u) sums[u] = finish(sums[u]);
    return;
  }
#pragma unroll
  for (int u = 0; u < kDepth; ++u) shared.of_thread[u][threadIdx.x] = sums[u];
  __syncthreads();
  const u32 across = columns_first(p) ? 1 : rows, down = columns_first(p) ? columns : 1;
  add_up(
      rows * kDepth, columns, [&](u32 i, u32 column) { return shared.of_thread[i % kDepth][i / kDepth * down + column * across]; },
      [&](u32 i, Real total) { shared.of_position[i] = finish(total); });
  __syncthreads();
#pragma unroll
  for (int u = 0; u < kDepth; ++u) sums[u] = shared.of_position[place.row * kDepth + u];
}

// What belongs to a thread's channels in one slab.
struct Lanes {
  Entry z;
  Exit exit;
  Real factor[kLanes], term[kLanes];

  FANCY_FN Lanes(const Params& p, const Place& place) : z(p, place), exit(p, place) {
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      const Affine affine(p, place.sample, place.channel(p, k));
      factor[k] = affine.gamma * affine.scale, term[k] = affine.term();
    }
  }
};

// Normalises a patch's positions. each_slab(work) calls work(place, x, lanes) for all their channels.
template <class EachSlab>
FANCY_FN void normalise(const Params& p, const Place& start, Shared& shared, EachSlab each_slab) {
  const Real share = p.share, most = 1 / p.epsilon;
  // The mean is kept as a distance from the first channel, since FP32 cannot hold a large one.
  Real pivot[kDepth] = {}, mean[kDepth] = {}, factor[kDepth] = {};
  const auto centred = [&](Real z, int u) { return kCentred ? z - pivot[u] - mean[u] : z; };
  const auto accumulate = [&](Real* sums, auto add) {
    each_slab([&](const Place& place, const Patch<Out>& x, const Lanes& lanes) {
#pragma unroll
      for (int k = 0; k < kLanes; ++k) {
        if (place.channel(p, k) >= p.channels) break;
#pragma unroll
        for (int u = 0; u < kDepth; ++u) sums[u] = add(sums[u], lanes.z(x, k, u), u);
      }
    });
  };
  if constexpr (kCentred) {
    const Real shift = kShift > 0 ? element<Shift>(p, kShift, start.sample, 0) : 0;
#pragma unroll
    for (int u = 0; u < kDepth; ++u) pivot[u] = before(element<Out>(p, 0, start.sample, 0, least(start.position(p, u), start.end - 1)) + shift);
    accumulate(mean, [&](Real sum, Real z, int u) { return sum + (z - pivot[u]); });
    across_row(p, start, shared, mean, [&](Real sum) { return sum * share; });
  }
  accumulate(factor, [&](Real sum, Real z, int u) { return ::fma(centred(z, u), centred(z, u), sum); });
  across_row(p, start, shared, factor, [&](Real sum) {
    return kKind == kL2 ? min(rsqrt(sum), most) : rsqrt(::fma(sum, share, p.epsilon));
  });
  each_slab([&](const Place& place, const Patch<Out>& x, const Lanes& lanes) {
    lanes.exit(p, place, [&](int k, int u) { return ::fma(centred(lanes.z(x, k, u), u) * factor[u], lanes.factor[k], lanes.term[k]); });
  });
}

FANCY_FN void run(const Params& p) {
  __shared__ Shared shared;
  // Back to front: the layer before wrote the end last, so that is what L2 still holds.
  const Place start(p, gridDim.x - 1 - blockIdx.x);
  const u32 slab = p.columns.value * kLanes;
  await_previous();
  admit_next();
  if (slab >= p.stored_channels) {
    Patch<Out> x;
    x.load(p, 0, start);
    const Lanes lanes(p, start);
    return normalise(p, start, shared, [&](auto work) { work(start, x, lanes); });
  }
  normalise(p, start, shared, [&](auto work) {
#pragma unroll 1
    for (Place place = start; place.slab < p.stored_channels; place.slab += slab) {
      Patch<Out> x;
      x.load(p, 0, place);
      work(place, x, Lanes(p, place));
    }
  });
}

}  // namespace fancy

extern "C" __global__ void __launch_bounds__(kThreads, kResident) fancy_kernel(const __grid_constant__ fancy::Params p) {
  fancy::run(p);
}
