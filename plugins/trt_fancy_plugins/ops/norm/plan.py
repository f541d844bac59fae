"""Cuts a normalisation into blocks and launches. Needs no GPU. patch.cuh explains the words."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import ITEMSIZE, Shape, View
from trt_fancy_plugins.ops.norm import source
from trt_fancy_plugins.ops.norm.source import Access

SUMS_BYTES = 16
_LONGEST_RUN = 128  # the most values that a thread sums in FP32
_PROCESSORS = 132
_BLOCKS = 3 * _PROCESSORS
_LAUNCH = 3
_MOST_SUMS = 2048


class Stage(IntEnum):
    WHOLE = 0
    SUM = 1
    MERGE = 2
    APPLY = 3


class Strides(NamedTuple):
    sample: int
    channel: int
    position: int


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def strides_of(name: str, view: View, placement: Shape, shape: Shape, axis: int) -> Strides:
    """How a tensor whose dimensions lie on the axes `placement` follows an x of `shape`."""
    along = [0] * len(shape)
    for own, size, stride in zip(placement, view.shape, view.strides, strict=True):
        along[own] = stride if size == shape[own] else 0
    step, covered = 0, 1
    for own in reversed(range(1, len(shape))):
        if own != axis and shape[own] > 1:
            step = along[own] if covered == 1 else step
            if along[own] != step * covered:
                raise FancyError(
                    f"The positions of {name} are not evenly spaced in memory. "
                    "Make a contiguous or channels-last copy."
                )
            covered *= shape[own]
    return Strides(along[0] if shape[0] > 1 else 0, along[axis], step)


@dataclass(frozen=True)
class Layout:
    """The tensors as samples x channels x positions. `stored` counts padded channels too."""

    samples: int
    channels: int
    stored: int
    positions: int
    lanes: int
    access: Access
    columns_first: bool

    @classmethod
    def of(cls, data: Sequence[tuple[View, Strides]], axis: int, aligned: bool) -> "Layout":
        """`data` has the full-size tensors, x first and the output last."""
        output = data[-1][0]
        samples, channels = output.shape[0], output.shape[axis]
        if output.padding and output.padding[0] != axis:
            raise FancyError("A normalisation takes padding only along its channels.")
        stored, lanes = output.stored_shape[axis], 16 // ITEMSIZE[output.dtype]
        positions = math.prod(output.shape) // (samples * channels)
        if max(positions, stored) >= 2**31:
            raise FancyError("A normalisation takes fewer than 2^31 channels and positions.")
        access = Access.ONE_BY_ONE
        if aligned and all(
            view.padding == output.padding
            and s.channel == 1
            and math.gcd(stored, s.sample, s.position) % lanes == 0
            for view, s in data
        ):
            access = Access.CHANNELS
        elif aligned and all(
            not view.padding
            and s.position == 1
            and math.gcd(positions, s.sample, s.channel) % source.DEPTH == 0
            for view, s in data
        ):
            access = Access.POSITIONS
        x = data[0][1]
        columns_first = access != Access.POSITIONS and not 0 < abs(x.position) <= abs(x.channel)
        return cls(samples, channels, stored, positions, lanes, access, columns_first)

    @property
    def all_columns(self) -> int:
        return _ceil(self.stored, self.lanes)


@dataclass(frozen=True)
class Tiling:
    """One launch's blocks. Each takes `columns` of threads over a `chunk` of positions."""

    layout: Layout
    columns: int
    chunk: int
    slabs: int

    @classmethod
    def of(cls, layout: Layout, columns: int, patches: int, slabs: int = 0) -> "Tiling":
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


@dataclass(frozen=True)
class Pass:
    """One launch. patch.cuh's Params explains the fields."""

    stage: Stage
    tiling: Tiling
    width: int = 1
    span: int = 1
    pieces: int = 0
    read_at: int = 0
    write_at: int = 0

    @property
    def groups(self) -> int:
        return self.tiling.layout.samples * self.tiling.layout.channels // self.width

    @property
    def blocks(self) -> int:
        if self.stage == Stage.MERGE:
            return _ceil(self.groups, source.THREADS // 32)
        return self.tiling.blocks

    def pack(self, strides: Sequence[Strides], scalars: Sequence[float]) -> bytes:
        """The slots for the addresses are left as zeros."""
        tiling, layout = self.tiling, self.tiling.layout
        params = bytes(8 * (len(strides) + 1))
        params += b"".join(struct.pack("<3q", *own) for own in strides)
        params += struct.pack("<3QI", self.groups, self.read_at, self.write_at, self.stage)
        params += struct.pack("<3I", layout.channels, layout.stored, layout.positions)
        params += struct.pack("<3I", tiling.columns, tiling.rows, layout.columns_first)
        params += struct.pack("<3I", tiling.slabs, tiling.chunks, tiling.chunk)
        params += struct.pack("<3I", self.width, self.span, self.pieces)
        # Native packing rounds a value beyond FP32's range to infinity instead of raising.
        params += struct.pack(f"{len(scalars)}f", *scalars)
        return params + bytes(-len(params) % 8)


def workspace_bytes(samples: int, channels: int, positions: int) -> int:
    """It grows with each argument, as TensorRT's sizing by a profile's maximum requires."""
    count = samples * channels * positions
    split = min(count, 2 * _BLOCKS * source.THREADS + count // _LONGEST_RUN)
    return SUMS_BYTES * (2 * samples * channels + split)


def _spread(layout: Layout, columns: int, blocks: int, slabs: int = 0) -> Tiling:
    finest = Tiling.of(layout, columns, 1, slabs)
    patches = min(_ceil(finest.blocks, blocks), _LONGEST_RUN // source.DEPTH)
    return Tiling.of(layout, columns, patches, slabs)


def over_channels(layout: Layout) -> list[Pass]:
    most = source.THREADS if layout.columns_first else source.THREADS // 4
    columns = _ceil(layout.all_columns, _ceil(layout.all_columns, most))
    return [Pass(Stage.WHOLE, _spread(layout, columns, 4 * _BLOCKS, slabs=1))]


def split_passes(summing: Tiling, applying: Tiling, width: int, merge: bool) -> list[Pass]:
    span = math.gcd(summing.slab, width) if summing.slabs > 1 else width
    pieces = width // span * summing.chunks
    first = Pass(Stage.SUM, summing, width, span)
    if not merge:
        return [first, Pass(Stage.APPLY, applying, width, pieces=pieces)]
    end = first.groups * pieces
    return [
        first,
        Pass(Stage.MERGE, summing, width, pieces=pieces, write_at=end),
        Pass(Stage.APPLY, applying, width, pieces=1, read_at=end),
    ]


def _column_counts(layout: Layout, width: int) -> list[int]:
    """Those whose slabs hold whole groups, and leave no thread without channels."""
    return [
        columns
        for columns in range(1, source.THREADS // layout.lanes + 1)
        if layout.all_columns % columns == 0
        and (columns == layout.all_columns or columns * layout.lanes % width == 0)
    ]


def _cost(tiling: Tiling) -> float:
    """The time for which the busiest multiprocessor works, in patches."""
    layout = tiling.layout
    narrow = layout.columns_first and tiling.columns < min(4, layout.all_columns)
    penalty = 1 + 0.5 / tiling.columns if narrow else 1
    return _ceil(tiling.blocks, _PROCESSORS) * (tiling.patches * penalty + 1)


def over_positions(layout: Layout, width: int, independent: bool) -> list[Pass]:
    """`width` is the channels of a group. Unless `independent`, a group needs the others' sums."""
    counts = _column_counts(layout, width)
    columns = counts[0] if counts else 1
    if layout.columns_first:
        even = _ceil(layout.all_columns, _ceil(layout.all_columns, source.THREADS // layout.lanes))
        columns = next((n for n in counts if n >= min(8, layout.all_columns)), even)
    summing, applying = _spread(layout, columns, _BLOCKS), _spread(layout, columns, 2 * _BLOCKS)
    wholes = [Tiling.of(layout, n, layout.positions) for n in reversed(counts) if independent]
    wholes = [whole for whole in wholes if whole.patches * source.DEPTH <= _LONGEST_RUN]
    if wholes and _cost(whole := min(wholes, key=_cost)) <= _cost(summing) + _LAUNCH:
        return [Pass(Stage.WHOLE, whole, width, width)]
    read = summing.chunks * (_ceil(applying.slab, width) if independent else layout.channels)
    return split_passes(summing, applying, width, merge=summing.chunks > 1 and read > _MOST_SUMS)
