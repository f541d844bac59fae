"""Divides a normalisation into kernel launches and thread blocks. It needs no GPU.

A tensor is samples x channels x positions. A thread block takes a slab of channels and a chunk of
positions of one sample. Its threads form columns along the channels and rows along the positions.
Each thread moves one patch, a vector of channels by a few positions, at a time.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.divisor import pack_divisor
from trt_fancy_plugins.gpu.view import ITEMSIZE, Shape, View
from trt_fancy_plugins.ops.norm import source
from trt_fancy_plugins.ops.norm.source import VectorAxis

SUMS_BYTES = 16
_MAX_SUMMED = 128  # the most values that a thread sums in FP32
_MOST_PATCHES = _MAX_SUMMED // source.DEPTH

# These are fitted to an H100. They decide only the speed.
_PROCESSORS = 132
_CACHED_BYTES = 24 << 20  # the largest tensor whose second reading comes from L2
_CACHED_PATCHES = 7  # the same for each block, in a larger tensor
_MOST_SUMS = 1024  # what a block may add up for itself
_MOST_CHUNKS = 16  # the same for each group, where many short blocks would each add them
_LAUNCH = 1.5  # the time that a second launch adds, in patches


class Phase(IntEnum):
    """One launch does the WHOLE norm, or several SUM, MERGE the partial sums, and APPLY them."""

    WHOLE = 0
    SUM = 1
    MERGE = 2
    APPLY = 3


class NormStrides(NamedTuple):
    sample: int
    channel: int
    position: int


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def strides_of(name: str, view: View, placement: Shape, shape: Shape, axis: int) -> NormStrides:
    """Returns the strides of a tensor that lies along the axes `placement` of an x of `shape`."""
    along = [0] * len(shape)
    for index, size, stride in zip(placement, view.shape, view.strides, strict=True):
        along[index] = stride if size == shape[index] else 0
    step, covered = 0, 1
    for index in reversed(range(1, len(shape))):
        if index != axis and shape[index] > 1:
            step = along[index] if covered == 1 else step
            if along[index] != step * covered:
                raise FancyError(
                    f"The positions of {name} are not evenly spaced in memory. "
                    "Make a contiguous or channels-last copy."
                )
            covered *= shape[index]
    return NormStrides(along[0] if shape[0] > 1 else 0, along[axis], step)


@dataclass(frozen=True)
class NormLayout:
    """The tensors as samples x channels x positions. `stored` counts padded channels too."""

    samples: int
    channels: int
    stored: int
    positions: int
    lanes: int
    access: VectorAxis
    columns_first: bool

    @classmethod
    def of(cls, data: Sequence[tuple[View, NormStrides]], axis: int, aligned: bool) -> "NormLayout":
        """`data` has the full-size tensors, x first and the output last."""
        output = data[-1][0]
        samples, channels = output.shape[0], output.shape[axis]
        if output.padding and output.padding[0] != axis:
            raise FancyError("A normalisation takes padding only along its channels.")
        stored, lanes = output.stored_shape[axis], 16 // ITEMSIZE[output.dtype]
        positions = math.prod(output.shape) // (samples * channels)
        if max(positions, stored) >= 2**31:
            raise FancyError("A normalisation takes fewer than 2^31 channels and positions.")
        access = VectorAxis.ONE_BY_ONE
        if aligned and all(
            view.padding == output.padding
            and s.channel == 1
            and math.gcd(stored, s.sample, s.position) % lanes == 0
            for view, s in data
        ):
            access = VectorAxis.CHANNELS
        elif aligned and all(
            not view.padding
            and s.position == 1
            and math.gcd(positions, s.sample, s.channel) % source.DEPTH == 0
            for view, s in data
        ):
            access = VectorAxis.POSITIONS
        x = data[0][1]
        columns_first = access != VectorAxis.POSITIONS and not 0 < abs(x.position) <= abs(x.channel)
        return cls(samples, channels, stored, positions, lanes, access, columns_first)

    @property
    def all_columns(self) -> int:
        return _ceil(self.stored, self.lanes)

    @property
    def is_cached(self) -> bool:
        return 16 * self.samples * self.all_columns * self.positions <= _CACHED_BYTES


@dataclass(frozen=True)
class Tiling:
    """One launch's blocks. Each takes `columns` of threads over a `chunk` of positions."""

    layout: NormLayout
    columns: int
    chunk: int
    slabs: int

    @classmethod
    def of(cls, layout: NormLayout, columns: int, patches: int, slabs: int = 0) -> "Tiling":
        """Each thread takes about that many `patches`, evened out over the chunks."""
        step = source.THREADS // columns * source.DEPTH
        steps = _ceil(layout.positions, step)
        chunk = _ceil(steps, _ceil(steps, patches)) * step
        return cls(layout, columns, chunk, slabs or _ceil(layout.all_columns, columns))

    @property
    def rows(self) -> int:
        return source.THREADS // self.columns

    @property
    def slab(self) -> int:
        return self.columns * self.layout.lanes

    @property
    def chunks(self) -> int:
        return _ceil(self.layout.positions, self.chunk)

    @property
    def patches(self) -> int:
        return self.chunk // (self.rows * source.DEPTH)

    @property
    def blocks(self) -> int:
        return self.layout.samples * self.slabs * self.chunks

    @property
    def is_narrow(self) -> bool:
        """Whether it reads memory in pieces of less than 64 bytes."""
        return self.layout.columns_first and self.columns < min(4, self.layout.all_columns)


@dataclass(frozen=True)
class NormLaunch:
    """One launch. patch.cuh's Params explains the fields. Over channels, `width` is 0."""

    phase: Phase
    tiling: Tiling
    width: int = 0
    span: int = 1
    pieces: int = 0
    read_at: int = 0
    write_at: int = 0

    @property
    def groups(self) -> int:
        return self.tiling.layout.samples * self.tiling.layout.channels // max(self.width, 1)

    @property
    def blocks(self) -> int:
        if self.phase == Phase.MERGE:
            return _ceil(self.groups, source.THREADS // 32)
        return self.tiling.blocks

    def pack(self, strides: Sequence[NormStrides], scalars: Sequence[float]) -> bytes:
        """The slots for the addresses are left as zeros."""
        tiling, layout = self.tiling, self.tiling.layout
        params = bytes(8 * (len(strides) + 1))
        params += b"".join(struct.pack("<3q", *triple) for triple in strides)
        count = self.width * layout.positions if self.width else layout.channels
        params += struct.pack("<3Q2d", self.groups, self.read_at, self.write_at, count, 1 / count)
        params += struct.pack("<I", self.phase)
        params += struct.pack("<3I", layout.channels, layout.stored, layout.positions)
        params += struct.pack("<3I", layout.columns_first, tiling.chunk, self.pieces)
        divisors = (tiling.columns, tiling.rows, tiling.slabs, tiling.chunks, self.width, self.span)
        params += b"".join(pack_divisor(max(divisor, 1)) for divisor in divisors)
        # Native packing rounds a value beyond FP32's range to infinity instead of raising.
        params += struct.pack(f"{len(scalars)}f", *scalars)
        return params + bytes(-len(params) % 8)


def workspace_bytes(samples: int, channels: int, positions: int) -> int:
    """It grows with each argument, as TensorRT's sizing by a profile's maximum requires."""
    count = samples * channels * positions
    split = min(count, 8 * _PROCESSORS * source.THREADS + count // _MAX_SUMMED)
    return SUMS_BYTES * (2 * samples * channels + split)


def _fits_the_workspace(summing: Tiling) -> bool:
    """At worst, each channel has a sum for each chunk and a merged one. The longest chunks fit."""
    layout = summing.layout
    needed = SUMS_BYTES * layout.samples * layout.channels * (summing.chunks + 1)
    return needed <= workspace_bytes(layout.samples, layout.channels, layout.positions)


def over_channels(layout: NormLayout) -> list[NormLaunch]:
    most = source.THREADS if layout.columns_first else source.THREADS // 4
    columns = _ceil(layout.all_columns, _ceil(layout.all_columns, most))
    if not layout.columns_first:  # a power of two of rows keeps to whole sectors of memory
        columns = 1 << (columns - 1).bit_length()
    return [NormLaunch(Phase.WHOLE, Tiling.of(layout, columns, patches=1, slabs=1))]


def _split_launches(summing: Tiling, applying: Tiling, width: int, merge: bool) -> list[NormLaunch]:
    span = math.gcd(summing.slab, width) if summing.slabs > 1 else width
    pieces = width // span * summing.chunks
    first = NormLaunch(Phase.SUM, summing, width, span)
    if not merge:
        return [first, NormLaunch(Phase.APPLY, applying, width, pieces=pieces)]
    end = first.groups * pieces
    return [
        first,
        NormLaunch(Phase.MERGE, summing, width, pieces=pieces, write_at=end),
        NormLaunch(Phase.APPLY, applying, width, pieces=1, read_at=end),
    ]


def _column_counts(layout: NormLayout, width: int) -> list[int]:
    """Returns the column counts whose slabs hold whole groups, and leave no thread idle."""
    return [
        columns
        for columns in range(1, source.THREADS // layout.lanes + 1)
        if layout.all_columns % columns == 0
        and (columns == layout.all_columns or columns * layout.lanes % width == 0)
    ]


def _cost(tiling: Tiling, resident: int) -> float:
    """Estimates how long the busiest multiprocessor works, in units of one patch."""
    block = tiling.patches * (1 + 1 / tiling.columns if tiling.is_narrow else 1) + 1
    if tiling.blocks <= _PROCESSORS:
        return block
    return block * _ceil(tiling.blocks, resident * _PROCESSORS) * (resident + 1) / 2


def _single_launch_tilings(layout: NormLayout, width: int) -> list[Tiling]:
    """Returns the tilings whose blocks hold whole groups, and can reread them from a cache."""
    counts = reversed(_column_counts(layout, width))
    tilings = (Tiling.of(layout, columns, layout.positions) for columns in counts)
    if layout.is_cached:
        return [tiling for tiling in tilings if tiling.patches <= _MOST_PATCHES]
    return [t for t in tilings if t.patches <= _CACHED_PATCHES and not t.is_narrow]


def _split_columns(layout: NormLayout, width: int, independent: bool) -> int:
    """Wide slabs read memory best, and narrow ones leave each block fewer sums to add."""
    counts, most = _column_counts(layout, width), source.THREADS // layout.lanes
    if not layout.columns_first:
        return counts[0] if counts else 1
    least = 8 if layout.is_cached and independent and width == 1 else 16
    if not independent and layout.all_columns > 8 * most:  # each block reads every channel's sum
        least = most
    even = _ceil(layout.all_columns, _ceil(layout.all_columns, most))
    return next((n for n in counts if n >= min(least, layout.all_columns)), even)


def over_positions(
    layout: NormLayout, width: int, independent: bool, resident: int
) -> list[NormLaunch]:
    """`width` is the channels of a group. Unless `independent`, a group needs the others' sums.

    A multiprocessor holds `resident` blocks.
    """
    cost, columns = partial(_cost, resident=resident), _split_columns(layout, width, independent)
    splits = [Tiling.of(layout, columns, patches) for patches in range(_MOST_PATCHES, 0, -1)]
    summing = min(filter(_fits_the_workspace, splits), key=cost)
    if independent and (singles := _single_launch_tilings(layout, width)):
        whole = min(singles, key=cost)
        if cost(whole) <= cost(summing) * (1 if layout.is_cached else 1.5) + _LAUNCH:
            return [NormLaunch(Phase.WHOLE, whole, width, width)]
    merge = summing.chunks > 1 and summing.chunks * _ceil(summing.slab, width) > _MOST_SUMS
    if not (independent and layout.is_cached):
        merge |= summing.chunks > _MOST_CHUNKS
    if layout.is_cached:
        one_wave = [tiling for tiling in splits if tiling.blocks <= resident * _PROCESSORS]
        applying = one_wave[-1] if one_wave else summing
    else:
        applying = Tiling.of(layout, columns, 2 if merge else 4)
    return _split_launches(summing, applying, width, merge)
