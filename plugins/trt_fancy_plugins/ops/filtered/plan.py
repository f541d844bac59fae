"""Divides the output among threads, and packs kernel.cuh's Params. It needs no GPU."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.divisor import pack_divisor
from trt_fancy_plugins.gpu.launch import Launch, Plan
from trt_fancy_plugins.gpu.view import ITEMSIZE, View
from trt_fancy_plugins.ops.filtered.pipeline import FilterPipeline
from trt_fancy_plugins.ops.filtered.source import kernel_source
from trt_fancy_plugins.ops.filtered.tiling import THREADS, Tile, X, Y
from trt_fancy_plugins.ops.step import scalar_values

_INDEX_LIMIT = 2**31
_MULTIPROCESSORS = 132


class ByteStrides(NamedTuple):
    """A tensor's strides in bytes, with 0 along an axis that is broadcast."""

    batch: int
    channel: int
    y: int
    x: int


def _strides(view: View, per_channel: bool, flat: bool) -> ByteStrides:
    size = ITEMSIZE[view.dtype]
    strides = [0 if n == 1 else s * size for n, s in zip(view.shape, view.strides, strict=True)]
    if per_channel:
        batch, channel = [0, 0, *strides][-2:]
        return ByteStrides(batch, channel, 0, 0)
    if flat:
        batch, channel, x = [0, 0, 0, *strides][-3:]
        return ByteStrides(batch, channel, 0, x)
    return ByteStrides(*[0, 0, 0, 0, *strides][-4:])


class FilterPlanner:
    """Plans the launch of a compiled `pipeline` for its `tensors`: the inputs, then the output."""

    def __init__(self, pipeline: FilterPipeline, tensors: Sequence[View]) -> None:
        self.pipeline, self.tensors, self.output = pipeline, tensors, tensors[-1]
        self.flat = len(self.output.shape) == 3
        data = {0, *pipeline.full_size, len(tensors) - 1}
        written = replace(self.output, shape=self.output.stored_shape)
        views = enumerate([*tensors[:-1], written])
        self.strides = [_strides(view, i not in data, self.flat) for i, view in views]
        self.borrowed = ((0, len(tensors) - 1),) if 0 in tensors[0].shape else ()
        """An empty x is all padding. In its place the kernel loads, and drops, an output value."""
        if self.borrowed:
            self.strides[0] = ByteStrides(0, 0, 0, 0)
        self.by_lanes = {i for i in data if pipeline.full_size.get(i) != "addend"}
        """The tensors of which a thread moves all its channels in one access."""
        inputs = [1, *tensors[0].shape[2:]][-2:]
        middle = pipeline.up.up_lengths(inputs)
        self.lengths = list(zip(inputs, middle, pipeline.down.down_lengths(middle), strict=True))

    def suits(self, tile: Tile) -> bool:
        """A tile of several lanes needs adjacent channels, which share one value of the addend."""

        def has_whole_lanes(i: int) -> bool:
            view, (batch, channel, y, x) = self.tensors[i], self.strides[i]
            size = ITEMSIZE[view.dtype]
            if channel != size or any(stride % (size * tile.lanes) for stride in (batch, y, x)):
                return False
            return view.stored_shape[1 - len(self.output.shape)] % tile.lanes == 0

        addends = (i for i, name in self.pipeline.full_size.items() if name == "addend")
        return tile.lanes == 1 or (
            all(map(has_whole_lanes, self.by_lanes))
            and not any(self.strides[i].channel for i in addends)
        )

    def _counts(self, tile: Tile) -> tuple[int, int]:
        """Returns how many tiles there are along the channels, and along the width."""
        return self.output.stored_shape[1] // tile.lanes, -(-self.lengths[X][-1] // tile.columns)

    def band_rows(self, tile: Tile) -> int:
        """Chooses how many output rows, called a band, one thread computes.

        Each band recomputes the earlier rows that its filters need, so bands are as long as they
        can be while the GPU stays full.
        """
        groups, strips = self._counts(tile)
        across, height = self.output.shape[0] * groups * strips, self.lengths[Y][-1]

        # A multiprocessor with few blocks waits for memory, as if it had this many more.
        longest, idle = (32, 2) if tile.is_light else (128, 0.3)

        def duration(rows: int) -> float:
            blocks = -(-across * -(-height // rows) // (THREADS * _MULTIPROCESSORS))
            return (blocks + idle) * (rows + tile.lag + 3)

        longest = min(height, longest)
        return min(range(tile.rows_out, longest + tile.rows_out, tile.rows_out), key=duration)

    def plan(self, tile: Tile, band_rows: int) -> Plan:
        groups, strips = self._counts(tile)
        bands = -(-self.lengths[Y][-1] // band_rows)
        threads = self.output.shape[0] * bands * groups * strips
        if threads >= _INDEX_LIMIT:
            raise FancyError("The tensors are too large for one launch. Split the batch.")
        if any(max(abs(y), abs(x)) >= _INDEX_LIMIT for *_, y, x in self.strides):
            raise FancyError("A tensor's rows or columns lie 2 GiB apart or more. Split it.")
        channels_inner = abs(self.strides[-1].channel) < abs(self.strides[-1].x)
        counts = (groups, strips) if channels_inner else (strips, groups)
        params = bytes(8 * len(self.tensors))
        params += b"".join(struct.pack("<2q2i", *strides) for strides in self.strides)
        for axis in (Y, X):
            first_input = -(tile.before(axis) // tile.up.factors[axis])
            params += struct.pack("<5i", *self.lengths[axis], first_input, -tile.down.pads[axis][0])
        params += b"".join(map(pack_divisor, (*counts, bands)))
        params += struct.pack("<4I", channels_inner, threads, self.output.shape[1], band_rows)
        numbers = [tap for fir in (tile.up, tile.down) for row in fir.taps for tap in row]
        numbers += scalar_values(self.pipeline.steps)
        # Native packing rounds a value beyond FP32's range to infinity instead of raising.
        params += struct.pack(f"{len(numbers)}f", *numbers)
        params += bytes(-len(params) % 8)
        source = kernel_source(self.pipeline, tile, [view.dtype for view in self.tensors[:-1]])
        alignments = tuple(
            min(16, ITEMSIZE[view.dtype] * (tile.lanes if i in self.by_lanes else 1))
            for i, view in enumerate(self.tensors)
        )
        launch = Launch(source, -(-threads // THREADS), THREADS, params, early=True)
        return Plan((launch,), alignments, self.borrowed)
