"""Turns shapes and strides into the kernel's Params (kernel.cuh). Needs no GPU."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from trt_fancy_plugins.op import MAX_RANK, Op, Shape
from trt_fancy_plugins.source import ITEMSIZE, THREADS, UNROLL, scalar_values

_INDEX_LIMIT = 2**32 - 2**26  # leaves room for the vectors that a last thread looks past the end
_LONGEST_PERIOD = 16384


@dataclass(frozen=True)
class View:
    """A tensor without its address. Strides count elements.

    padding: (axis, length in memory) where the innermost axis is padded with zeros.
    """

    dtype: str
    shape: Shape
    strides: Shape
    padding: tuple[int, int] | None = None

    @classmethod
    def linear(cls, dtype: str, shape: Sequence[int]) -> "View":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(dtype, tuple(shape), strides)

    @classmethod
    def channels_last(cls, dtype: str, shape: Sequence[int], axis: int, multiple: int) -> "View":
        padded = -(-shape[axis] // multiple) * multiple
        *others, _ = cls.linear(dtype, [*shape[:axis], *shape[axis + 1 :], padded]).strides
        padding = (axis, padded) if padded != shape[axis] else None
        return cls(dtype, tuple(shape), (*others[:axis], 1, *others[axis:]), padding)

    @property
    def stored_shape(self) -> Shape:
        axis, length = self.padding or (-1, 0)
        return tuple(length if i == axis else size for i, size in enumerate(self.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape) * ITEMSIZE[self.dtype]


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


_NO_RUN = Run(1, 1, 0)


@dataclass(frozen=True)
class Plan:
    """One launch. `params` starts with a slot for each input's address, then the output's.

    alignments: what each of those addresses must be a multiple of, in bytes.
    """

    params: bytes
    blocks: int
    alignments: tuple[int, ...]
    modes: tuple[Mode, ...]


def _divisor(value: int) -> tuple[int, int, int]:
    shift = (value - 1).bit_length()
    return value, ((1 << shift) - value << 32) // value + 1, shift


def _runs(shape: Sequence[int], strides: Sequence[int]) -> list[Run]:
    """Merges adjacent axes, innermost first, and drops those that are broadcast."""
    runs: list[Run] = []
    step = 1
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        last = runs[-1] if runs else _NO_RUN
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
    """The number of vectors after which an input's values come round again."""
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


def plan_launch(op: Op, inputs: Sequence[View], output: View, vectorise: bool = True) -> Plan:
    """Walks the output in memory order, and chooses how each input follows along."""
    itemsize = ITEMSIZE[output.dtype]
    lanes, unroll = 16 // itemsize, UNROLL[itemsize]
    stored = output.stored_shape
    count = math.prod(stored)
    if count == 0:
        return Plan(b"", 0, (), ())
    order = [axis for axis, size in enumerate(stored) if size != 1]
    order.sort(key=lambda axis: -abs(output.strides[axis]))
    shape = [stored[axis] for axis in order]
    out_strides = [output.strides[axis] for axis in order]
    strides, lasts, modes, runs = [], [], [], []
    for view, placement in zip(inputs, op.placements([len(v.shape) for v in inputs]), strict=True):
        along = _output_strides(view, placement, output)
        strides.append([along[axis] for axis in order])
        lasts.append(sum((n - 1) * s for n, s in zip(view.stored_shape, view.strides, strict=True)))
        runs.append(_runs(shape, strides[-1]))
        reads_padding = output.padding is not None and view.padding != output.padding
        modes.append(_mode(runs[-1], count, lanes, reads_padding))

    channels, row = (
        (output.shape[output.padding[0]], output.padding[1]) if output.padding else (0, 1)
    )
    vectorise = (
        vectorise
        and max(count, *lasts) < _INDEX_LIMIT
        and modes[0] == Mode.DENSE
        and row - channels < lanes
        and _runs(shape, out_strides) == [Run(1, count, 1)]
        and all(len(own) <= 2 and all(run.stride > 0 for run in own) for own in runs)
    )
    vectors = count // lanes if vectorise else 0

    # A thread's vectors lie `span` apart. When that is a whole number of an input's periods, the
    # thread reads the input once for all of them, which is what makes odd channel counts cheap.
    span = THREADS
    for own, mode in zip(runs, modes, strict=True):
        if mode in (Mode.VECTOR, Mode.WRAP) and math.lcm(span, _period(own, lanes)) <= min(
            _LONGEST_PERIOD * THREADS, vectors // (4 * unroll)
        ):
            span = math.lcm(span, _period(own, lanes))
    groups, rest = divmod(vectors, span * unroll)
    vector_blocks = -(-(groups * span + min(rest, span)) // THREADS)

    def padded(values: Sequence[int]) -> list[int]:
        return [*values, *[0] * (MAX_RANK - len(values))]

    params = bytes(8 * (len(inputs) + 1))
    params += struct.pack("<2Q", count, vectors * lanes)
    params += struct.pack(f"<{2 * MAX_RANK}q", *padded(shape), *padded(out_strides))
    for own, along, mode, last in zip(runs, strides, modes, lasts, strict=True):
        params += struct.pack(f"<{MAX_RANK}q", *padded(along))
        for run in [*(own if vectors else []), _NO_RUN, _NO_RUN][:2]:
            params += struct.pack("<7I", *_divisor(run.step), *_divisor(run.extent), run.stride)
        repeats = span % _period(own, lanes) == 0
        params += struct.pack("<3I4x", mode, repeats, last if vectors else 0)
    params += struct.pack("<4I", len(shape), vectors, vector_blocks, channels)
    params += struct.pack("<6I", *_divisor(row), *_divisor(span))
    params += _pack_scalars(scalar_values(op), itemsize == 8)
    params += bytes(-len(params) % 8)

    alignments = [
        min(16, ITEMSIZE[view.dtype] * (lanes if vectors and mode in _WHOLE_VECTORS else 1))
        for view, mode in zip([*inputs, output], [*modes, Mode.DENSE], strict=True)
    ]
    blocks = vector_blocks + -(-(count - vectors * lanes) // THREADS)
    return Plan(params, blocks, tuple(alignments), tuple(modes) if vectors else ())


def _pack_scalars(values: list[float], double: bool) -> bytes:
    # Native packing rounds a value beyond FP32's range to infinity instead of raising.
    return struct.pack(f"{len(values)}{'d' if double else 'f'}", *values)
