"""Chooses how the kernel walks the output, and how each input follows along. Needs no GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from trt_fancy_plugins.gpu.view import ITEMSIZE, Shape, View
from trt_fancy_plugins.ops.pointwise.source import THREADS, UNROLL

_INDEX_LIMIT = 2**32 - 2**26  # leaves room for the vectors that a last thread looks past the end
_LONGEST_PERIOD = 16384


class Mode(IntEnum):
    DENSE = 0
    SPLAT = 1
    VECTOR = 2
    STEP = 3
    WRAP = 4
    SPLAT2 = 5
    VECTOR2 = 6
    GATHER = 7


_WHOLE_VECTORS = (Mode.DENSE, Mode.VECTOR, Mode.VECTOR2)


class Run(NamedTuple):
    step: int
    extent: int
    stride: int


NO_RUN = Run(1, 1, 0)


@dataclass(frozen=True)
class Access:
    """How one input follows the output. kernel.cuh explains the fields."""

    strides: list[int]
    runs: list[Run]
    mode: Mode
    last: int
    period: int
    """The number of vectors after which its values come round again."""


@dataclass(frozen=True)
class Walk:
    """The output in memory order: first `vectors` of `lanes` elements, then the rest one by one."""

    itemsize: int
    shape: list[int]
    strides: list[int]
    accesses: list[Access]
    lanes: int
    vectors: int
    span: int
    """The distance between a thread's vectors."""
    channels: int
    row: int
    """In a padded layout, each `row` elements hold `channels` real ones. Otherwise 1 and 0."""
    alignments: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def vector_blocks(self) -> int:
        groups, rest = divmod(self.vectors, self.span * UNROLL[self.itemsize])
        return -(-(groups * self.span + min(rest, self.span)) // THREADS)

    @property
    def blocks(self) -> int:
        return self.vector_blocks + -(-(self.count - self.vectors * self.lanes) // THREADS)


def _runs(shape: Sequence[int], strides: Sequence[int]) -> list[Run]:
    """Merges adjacent axes, innermost first, and drops those that are broadcast."""
    runs: list[Run] = []
    step = 1
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        last = runs[-1] if runs else NO_RUN
        if stride and (step, stride) == (last.step * last.extent, last.stride * last.extent):
            runs[-1] = last._replace(extent=last.extent * extent)
        elif stride:
            runs.append(Run(step, extent, stride))
        step *= extent
    return runs


def _mode(runs: list[Run], count: int, lanes: int, reads_padding: bool) -> Mode:
    if runs == [Run(1, count, 1)] and not reads_padding:
        return Mode.DENSE
    if all(run.step % lanes == 0 for run in runs):
        return Mode.SPLAT if len(runs) < 2 else Mode.SPLAT2
    first, *rest = runs
    if not rest and first.step >= lanes:
        return Mode.STEP
    whole = first.extent % lanes == 0 and all(run.stride % lanes == 0 for run in rest)
    if (first.step, first.stride) != (1, 1):
        return Mode.GATHER
    if whole and not reads_padding:
        return Mode.VECTOR2 if rest else Mode.VECTOR
    return Mode.GATHER if rest else Mode.WRAP


def _period(runs: list[Run], lanes: int) -> int:
    elements = runs[-1].step * runs[-1].extent if runs else 1
    return elements // math.gcd(elements, lanes)


def _output_strides(view: View, placement: Shape, output: View) -> list[int]:
    """The strides of an input along the axes of the output."""
    if (view.shape, view.padding) == (output.shape, output.padding):
        return list(view.strides)
    strides = [0] * len(output.shape)
    for axis, size, stride in zip(placement, view.shape, view.strides, strict=True):
        strides[axis] = stride if size != 1 else 0
    return strides


def _span(accesses: Sequence[Access], longest: int) -> int:
    """When the span is a whole number of an input's periods, a thread reads that input once for
    all its vectors, which is what makes odd channel counts cheap."""
    span = THREADS
    for access in accesses:
        widened = math.lcm(span, access.period)
        if access.mode in (Mode.VECTOR, Mode.WRAP) and widened <= longest:
            span = widened
    return span


def plan_walk(
    inputs: Sequence[View], placements: Sequence[Shape], output: View, vectorise: bool = True
) -> Walk:
    """`placements` has, for each input, the output's axes on which its dimensions lie."""
    itemsize = ITEMSIZE[output.dtype]
    lanes, stored = 16 // itemsize, output.stored_shape
    count = math.prod(stored)
    order = [axis for axis, size in enumerate(stored) if size != 1]
    order.sort(key=lambda axis: -abs(output.strides[axis]))
    shape = [stored[axis] for axis in order]
    out_strides = [output.strides[axis] for axis in order]

    def access(view: View, placement: Shape) -> Access:
        along = _output_strides(view, placement, output)
        strides = [along[axis] for axis in order]
        runs = _runs(shape, strides)
        reads_padding = output.padding is not None and view.padding != output.padding
        last = sum((n - 1) * s for n, s in zip(view.stored_shape, view.strides, strict=True))
        mode = _mode(runs, count, lanes, reads_padding)
        return Access(strides, runs, mode, last, _period(runs, lanes))

    accesses = [access(*pair) for pair in zip(inputs, placements, strict=True)]
    channels, row = (
        (output.shape[output.padding[0]], output.padding[1]) if output.padding else (0, 1)
    )
    vectorise = (
        vectorise
        and max(count, *(own.last for own in accesses)) < _INDEX_LIMIT
        and accesses[0].mode == Mode.DENSE
        and row - channels < lanes
        and _runs(shape, out_strides) == [Run(1, count, 1)]
        and all(len(own.runs) <= 2 and all(run.stride > 0 for run in own.runs) for own in accesses)
    )
    vectors = count // lanes if vectorise else 0
    modes = [*(own.mode for own in accesses), Mode.DENSE]
    return Walk(
        itemsize=itemsize,
        shape=shape,
        strides=out_strides,
        accesses=accesses,
        lanes=lanes,
        vectors=vectors,
        span=_span(accesses, min(_LONGEST_PERIOD * THREADS, vectors // (4 * UNROLL[itemsize]))),
        channels=channels,
        row=row,
        alignments=tuple(
            min(16, ITEMSIZE[view.dtype] * (lanes if vectors and mode in _WHOLE_VECTORS else 1))
            for view, mode in zip([*inputs, output], modes, strict=True)
        ),
    )
