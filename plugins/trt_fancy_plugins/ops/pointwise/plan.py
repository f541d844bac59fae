"""Chooses the order in which the kernel visits the output, and how it reads each input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from trt_fancy_plugins.gpu.view import ITEMSIZE, Shape, View
from trt_fancy_plugins.ops.pointwise.source import THREADS, UNROLL

_INDEX_LIMIT = 2**32 - 2**26  # leaves room for the vectors that a last thread looks past the end
_LONGEST_PERIOD = 16384


class AccessMode(IntEnum):
    """How the lanes of an output vector map to an input. kernel.cuh's Mode explains each."""

    DENSE = 0
    SPLAT = 1
    VECTOR = 2
    STEP = 3
    WRAP = 4
    SPLAT2 = 5
    VECTOR2 = 6
    GATHER = 7


_WHOLE_VECTORS = (AccessMode.DENSE, AccessMode.VECTOR, AccessMode.VECTOR2)


class AxisGroup(NamedTuple):
    """Adjacent axes along which an input advances evenly. It is kernel.cuh's Run."""

    step: int
    extent: int
    stride: int


NO_GROUP = AxisGroup(1, 1, 0)


@dataclass(frozen=True)
class InputAccess:
    """How the kernel reads one input. kernel.cuh's Access explains the fields."""

    strides: list[int]
    groups: list[AxisGroup]
    mode: AccessMode
    last: int
    period: int
    """The number of vectors after which its values repeat."""


@dataclass(frozen=True)
class Traversal:
    """The output in memory order: first `vectors` of `lanes` elements, then the rest one by one."""

    itemsize: int
    shape: list[int]
    strides: list[int]
    accesses: list[InputAccess]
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


def _groups(shape: Sequence[int], strides: Sequence[int]) -> list[AxisGroup]:
    """Merges adjacent axes, innermost first, and drops those that are broadcast."""
    groups: list[AxisGroup] = []
    step = 1
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        last = groups[-1] if groups else NO_GROUP
        if stride and (step, stride) == (last.step * last.extent, last.stride * last.extent):
            groups[-1] = last._replace(extent=last.extent * extent)
        elif stride:
            groups.append(AxisGroup(step, extent, stride))
        step *= extent
    return groups


def _mode(groups: list[AxisGroup], count: int, lanes: int, reads_padding: bool) -> AccessMode:
    if groups == [AxisGroup(1, count, 1)] and not reads_padding:
        return AccessMode.DENSE
    if all(group.step % lanes == 0 for group in groups):
        return AccessMode.SPLAT if len(groups) < 2 else AccessMode.SPLAT2
    first, *rest = groups
    if not rest and first.step >= lanes:
        return AccessMode.STEP
    whole = first.extent % lanes == 0 and all(group.stride % lanes == 0 for group in rest)
    if (first.step, first.stride) != (1, 1):
        return AccessMode.GATHER
    if whole and not reads_padding:
        return AccessMode.VECTOR2 if rest else AccessMode.VECTOR
    return AccessMode.GATHER if rest else AccessMode.WRAP


def _period(groups: list[AxisGroup], lanes: int) -> int:
    elements = groups[-1].step * groups[-1].extent if groups else 1
    return elements // math.gcd(elements, lanes)


def _output_strides(view: View, placement: Shape, output: View) -> list[int]:
    """Returns the strides of an input along the axes of the output."""
    if (view.shape, view.padding) == (output.shape, output.padding):
        return list(view.strides)
    strides = [0] * len(output.shape)
    for axis, size, stride in zip(placement, view.shape, view.strides, strict=True):
        strides[axis] = stride if size != 1 else 0
    return strides


def _span(accesses: Sequence[InputAccess], longest: int) -> int:
    """Chooses the distance between a thread's vectors.

    When it is a multiple of an input's period, a thread reads that input once for all its vectors,
    which makes odd channel counts cheap.
    """
    span = THREADS
    for access in accesses:
        widened = math.lcm(span, access.period)
        if access.mode in (AccessMode.VECTOR, AccessMode.WRAP) and widened <= longest:
            span = widened
    return span


def plan_traversal(
    inputs: Sequence[View], placements: Sequence[Shape], output: View, vectorise: bool = True
) -> Traversal:
    """`placements` has, for each input, the output's axes on which its dimensions lie."""
    itemsize = ITEMSIZE[output.dtype]
    lanes, stored = 16 // itemsize, output.stored_shape
    count = math.prod(stored)
    order = [axis for axis, size in enumerate(stored) if size != 1]
    order.sort(key=lambda axis: -abs(output.strides[axis]))
    shape = [stored[axis] for axis in order]
    out_strides = [output.strides[axis] for axis in order]

    def access_to(view: View, placement: Shape) -> InputAccess:
        along = _output_strides(view, placement, output)
        strides = [along[axis] for axis in order]
        groups = _groups(shape, strides)
        reads_padding = output.padding is not None and view.padding != output.padding
        last = sum((n - 1) * s for n, s in zip(view.stored_shape, view.strides, strict=True))
        mode = _mode(groups, count, lanes, reads_padding)
        return InputAccess(strides, groups, mode, last, _period(groups, lanes))

    accesses = [access_to(*pair) for pair in zip(inputs, placements, strict=True)]
    channels, row = (
        (output.shape[output.padding[0]], output.padding[1]) if output.padding else (0, 1)
    )
    vectorise = (
        vectorise
        and max(count, *(access.last for access in accesses)) < _INDEX_LIMIT
        and accesses[0].mode == AccessMode.DENSE
        and row - channels < lanes
        and _groups(shape, out_strides) == [AxisGroup(1, count, 1)]
        and all(len(access.groups) <= 2 for access in accesses)
        and all(group.stride > 0 for access in accesses for group in access.groups)
    )
    vectors = count // lanes if vectorise else 0
    modes = [*(access.mode for access in accesses), AccessMode.DENSE]
    return Traversal(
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
