// Runs a generated program. `once` computes the values that stay the same from row to row, and
// `for_row` the others. A pass leaves out whatever its results do not need, since that is dead code.
//
// Each phase of statistics is one pass over the rows. Where a block has all the rows of its
// statistics, one launch makes every pass, and the later ones read from the caches. Otherwise each
// pass is a launch that leaves partial results in the workspace.
#pragma once

#include "overlap.cuh"
#include "sums.cuh"

namespace fancy {

constexpr int kSlotRoom = kSlots ? kSlots : 1;

template <int kIndex>
struct Index {
  static constexpr int value = kIndex;
};

// Calls work(Index<i>()) for each i from kBegin up to kEnd.
template <int kBegin, int kEnd, class Work>
FANCY_FN void each(Work work) {
  if constexpr (kBegin < kEnd) {
    work(Index<kBegin>());
    each<kBegin + 1, kEnd>(work);
  }
}

FANCY_FN u32 smaller(u32 a, u32 b) { return a < b ? a : b; }

// The offset of the element with that index into the merged `runs`.
template <int kRuns>
FANCY_FN u64 offset_in(const Divisor* runs, const u32* strides, u32 index) {
  u64 offset = 0;
#pragma unroll
  for (int run = kRuns - 1; run > 0; --run) {
    offset += u64(runs[run].remainder(index)) * strides[run];
    index = runs[run].quotient(index);
  }
  return offset + u64(index) * strides[0];
}

// A thread's part of the work. One that lies past an edge repeats the last element, and is idle.
struct Place {
  u32 x, y, outer, column, split, begin, end;
  bool is_active;

  FANCY_FN Place(const Params& p) {
    const u32 block = p.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const u32 line = p.width.quotient(threadIdx.x), z = p.height.quotient(line), slab = p.tiles.quotient(block);
    x = p.width.remainder(threadIdx.x), y = p.height.remainder(line);
    column = p.tiles.remainder(block) * p.width.value + x;
    split = p.splits.remainder(slab);
    outer = p.splits.quotient(slab);
    if constexpr (kMode == Mode::kAlong) outer = outer * p.height.quotient(kThreads) + z;
    is_active = column < p.columns && outer < p.outers && (kMode == Mode::kAlong || !z);
    column = smaller(column, p.columns - 1), outer = smaller(outer, p.outers - 1);
    begin = split * p.rows_in_split, end = smaller(begin + p.rows_in_split, p.rows);
  }

  template <int kIndex>
  FANCY_FN typename Tensor<kIndex>::Type* at(const Params& p, u32 row) const {
    using T = Tensor<kIndex>;
    auto* pointer = reinterpret_cast<typename T::Type*>(p.address[kIndex]) + p.start[kIndex];
    pointer += offset_in<kOuterRuns>(p.outer_runs, p.outer_stride[kIndex], outer);
    if constexpr (T::kIsVector && kMode != Mode::kAlong) pointer += u64(column) * p.column_stride[kIndex];
    if constexpr (T::kIsLooped) pointer += offset_in<kRowRuns>(p.row_runs, p.row_stride[kIndex], row);
    return pointer;
  }

  // The results of one slot in the workspace: those of a split, or with `p.parts`, of all.
  FANCY_FN Found* saved(const Params& p, int slot, u32 part) const {
    const u64 set = (u64(slot * (p.parts + 1) + part) * p.outers + outer) * p.columns + column;
    return reinterpret_cast<Found*>(p.address[kTensors - (kSlots == 0)]) + set * kSums;
  }
};

// One vector of an input, as it was loaded.
struct Raw {
  u32 words[kLanes];

  template <class T>
  FANCY_FN void load(const typename T::Type* from) {
    constexpr int kWords = T::kWidth * sizeof *from / 4;
    if constexpr (kWords == 0) {
      words[0] = from->bits;
    } else {
      const Words<kWords> loaded = *reinterpret_cast<const Words<kWords>*>(from);
#pragma unroll
      for (int w = 0; w < kWords; ++w) words[w] = loaded.at[w];
    }
  }

  template <class T>
  FANCY_FN Real at(int k) const {
    return lane(words, T::kIsVector ? k : 0, typename T::Type());
  }
};

struct Thread {
  const Params& p;
  Shared& shared;
  const Place place;
  Real values[kLanes][kValues] = {};
  Found found[kSlotRoom][kSums] = {};
  Sums sums[kSlotRoom];

  // Calls work(Index<slot>()) for the slots of one phase.
  template <int kPhase, class Work>
  FANCY_FN static void each_slot(Work work) {
    each<0, kSlots>([&](auto slot) {
      if constexpr (Slot<decltype(slot)::value>::kPhase == kPhase) work(slot);
    });
  }

  template <bool kLooped>
  FANCY_FN void load(Raw* raw, u32 row) const {
    each<0, kInputs>([&](auto input) {
      constexpr int i = decltype(input)::value;
      if constexpr (Tensor<i>::kIsLooped == kLooped) raw[i].template load<Tensor<i>>(place.at<i>(p, row));
    });
  }

  // Computes the values of one vector: those that are the same in every row, or those of row `u`.
  template <bool kLooped>
  FANCY_FN void compute(const Raw* raw, int u) {
#pragma unroll
    for (int k = 0; k < kLanes; ++k) {
      each<0, kInputs>([&](auto input) {
        constexpr int i = decltype(input)::value;
        if constexpr (Tensor<i>::kIsLooped == kLooped) values[k][i] = raw[i].template at<Tensor<i>>(k);
      });
      Found own[kSlotRoom];
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) own[slot] = found[slot][sum_of(k, u)];
      kLooped ? for_row(p, own, values[k]) : once(p, own, values[k]);
    }
  }

  FANCY_FN static int sum_of(int k, int u) { return kMode == Mode::kDown ? k : kMode == Mode::kAcross ? u : 0; }

  FANCY_FN void prepare() {
    Raw raw[kInputs];
    load<false>(raw, 0);
    compute<false>(raw, 0);
  }

  // Writes the full-size outputs, or else the statistics.
  template <bool kFull>
  FANCY_FN void store(u32 row) const {
    each<kInputs, kTensors>([&](auto output) {
      constexpr int i = decltype(output)::value;
      using T = Tensor<i>;
      if constexpr (T::kIsFull == kFull) {
        auto* to = place.at<i>(p, row);
        constexpr int kWords = T::kWidth * sizeof *to / 4;
        Real lanes[kLanes];
#pragma unroll
        for (int k = 0; k < kLanes; ++k) lanes[k] = values[k][T::kValue];
        if constexpr (kWords == 0) {
          narrow(*to, lanes[0]);
        } else {
          Words<kWords> packed;
#pragma unroll
          for (int w = 0; w < kWords; ++w) packed.at[w] = word(lanes, w, typename T::Type());
          *reinterpret_cast<Words<kWords>*>(to) = packed;
        }
      }
    });
  }

  template <int kPhase>
  FANCY_FN void clear() {
    each_slot<kPhase>([&](auto slot) { sums[slot.value].template clear<Slot<decltype(slot)::value>::kKind>(); });
  }

  template <int kPhase>
  FANCY_FN void accumulate(int u, bool is_first, bool counts) {
    each_slot<kPhase>([&](auto slot) {
      using S = Slot<decltype(slot)::value>;
      Sums& own = sums[slot.value];
#pragma unroll
      for (int k = 0; k < (kMode == Mode::kDown ? kLanes : 1); ++k) {
        if (S::kKind == kMoments && is_first) own.pivot[k] = values[k][S::kOperand];
      }
      if (!counts) return;
      own.weight += kMode == Mode::kDown ? 1 : kLanes;
#pragma unroll
      for (int k = 0; k < kLanes; ++k) own.add<S::kKind>(sum_of(k, u), values[k][S::kOperand]);
    });
  }

  template <int kPhase>
  FANCY_FN void finish(Real count) {
    each_slot<kPhase>([&](auto slot) {
      sums[slot.value].template finish<Slot<decltype(slot)::value>::kKind>(p, shared, count, found[slot.value]);
    });
  }

  // Calls work(raw, row_of) for each kDepth of the thread's rows. The whole block goes in step.
  template <bool kBackwards, class Work>
  FANCY_FN void each_chunk(Work work) {
    prepare();
    const u32 step = kDepth * p.height.value;
#pragma unroll 1
    for (u32 next = place.begin; next < place.end; next += step) {
      const u32 base = kBackwards ? place.begin + (place.end - 1 - next) / step * step : next;
      const auto row_of = [&](int u) { return base + u * p.height.value + place.y; };
      Raw raw[kDepth][kInputs];
#pragma unroll
      for (int u = 0; u < kDepth; ++u) load<true>(raw[u], smaller(row_of(u), place.end - 1));
      work(raw, row_of, base == place.begin);
    }
  }

  // One pass over the block's rows, in the modes whose statistics are of many rows. One that only
  // applies them begins with the rows that were read last, which are the likeliest to be in L2.
  template <int kPhase>
  FANCY_FN void sweep() {
    each_chunk<(kPhase && kPhase == kPhases)>([&](auto& raw, auto row_of, bool is_first) {
#pragma unroll
      for (int u = 0; u < kDepth; ++u) {
        const bool counts = place.is_active && row_of(u) < place.end;
        compute<true>(raw[u], u);
        accumulate<kPhase>(u, is_first && !u, counts);
        if (kPhase == kStorePhase && counts) store<true>(row_of(u));
      }
    });
  }

  // Accumulates the partial results of all splits.
  template <int kPhase>
  FANCY_FN void gather() {
    each_slot<kPhase>([&](auto slot) {
      constexpr Kind kKind = Slot<decltype(slot)::value>::kKind;
      Sums& own = sums[slot.value];
#pragma unroll 2
      for (u32 part = place.y; place.is_active && part < p.parts; part += p.height.value) {
        const Found* partial = place.saved(p, slot.value, part);
        const Real rows = smaller(p.rows_in_split, p.rows - part * p.rows_in_split);
        own.weight += rows;
#pragma unroll
        for (int i = 0; i < kSums; ++i) {
          if (part == place.y) own.pivot[i] = partial[i].level;
          // Every column of a group has the group's whole sum.
          if (kKind != kSum || !p.group.remainder(place.x * kLanes + i)) own.add<kKind>(i, partial[i], rows);
        }
      }
    });
  }

  template <int kPhase, bool kWrites>
  FANCY_FN void exchange(u32 part) {
    if (kWrites && (place.y || !place.is_active)) return;
    each_slot<kPhase>([&](auto slot) {
      Found* saved = place.saved(p, slot.value, part);
#pragma unroll
      for (int i = 0; i < kSums; ++i) kWrites ? saved[i] = found[slot.value][i] : found[slot.value][i] = saved[i];
    });
  }

  // Finds the statistics of this phase and the later ones, and goes on as far as the launch can.
  template <int kPhase>
  FANCY_FN void run_from() {
    if constexpr (kPhase == kPhases) {
      if constexpr (kStorePhase == kPhases) sweep<kPhase>();
      if (kPhases && place.is_active && !place.y && !place.split) prepare(), store<false>(0);
    } else {
      if (kPhase < p.gathered) {
        exchange<kPhase, false>(p.parts);
      } else {
        const bool sweeps = kPhase >= p.swept;
        clear<kPhase>();
        sweeps ? sweep<kPhase>() : gather<kPhase>();
        const Real rows = sweeps ? place.end - place.begin : p.rows;
        finish<kPhase>(rows * (kMode == Mode::kDown ? p.group.value : sweeps ? kLanes : 1));
        if (sweeps ? p.parts > 1 : p.merging && kPhase + 1 == p.swept) {
          exchange<kPhase, true>(sweeps ? place.split : p.parts);
          if (sweeps || kPhase + 1 < kPhases || kStorePhase == kPhases) return;
        }
      }
      run_from<kPhase + 1>();
    }
  }

  FANCY_FN void run_across() {
    each_chunk<false>([&](auto& raw, auto row_of, bool) {
      each<0, kPhases>([&](auto phase) {
        constexpr int kPhase = decltype(phase)::value;
        clear<kPhase>();
#pragma unroll
        for (int u = 0; u < kDepth; ++u) compute<true>(raw[u], u), accumulate<kPhase>(u, true, place.is_active);
        finish<kPhase>(p.columns * kLanes);
      });
#pragma unroll
      for (int u = 0; u < kDepth; ++u) {
        compute<true>(raw[u], u);
        if (place.is_active && row_of(u) < place.end) {
          store<true>(row_of(u));
          if (!place.x) store<false>(row_of(u));
        }
      }
    });
  }
};

}  // namespace fancy

extern "C" __global__ void __launch_bounds__(kThreads, 2) fancy_kernel(const __grid_constant__ fancy::Params p) {
  using namespace fancy;
  __shared__ Shared shared;
  Thread thread{p, shared, Place(p)};
  await_previous();
  admit_next();
  if constexpr (kMode == Mode::kAcross) {
    thread.run_across();
  } else {
    thread.run_from<0>();
  }
}
