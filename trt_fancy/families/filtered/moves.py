"""Pads, crops and reshapes tensors whose lengths may be known only at run time."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from trt_fancy.graph.builder import NodeBuilder
from trt_fancy.graph.shapes.lengths import Length, fold, unknown
from trt_fancy_plugins.ops.filtered.fir import MAX_TAPS, Mode

_OPERATORS = {"+": "Add", "*": "Mul", "//": "Div"}
_END = 2**31 - 1


class Tensor(NamedTuple):
    name: str
    shape: Sequence[Length]


def _numbers_of(lengths: Sequence[Length]) -> list[int] | None:
    """Returns `lengths` if all of them are numbers."""
    numbers = [n for n in lengths if isinstance(n, int)]
    return numbers if len(numbers) == len(lengths) else None


class Moves:
    """Adds nodes to `out`. Every length is in terms of those of `entry`, the tensor `name`.

    Of `shape`, only the numbers count. The other lengths are read from the tensor when needed.
    """

    def __init__(self, out: NodeBuilder, name: str, shape: Sequence[object]) -> None:
        lengths = [n if isinstance(n, int) else unknown(str(axis)) for axis, n in enumerate(shape)]
        self.out, self.entry = out, Tensor(name, lengths)
        self._made: dict[tuple[object, ...], str] = {}

    def _once(self, op_type: str, *inputs: str) -> str:
        """TensorRT's build slows with every node that computes a length."""
        if (key := (op_type, *inputs)) not in self._made:
            along: dict[str, Any] = {"axis": 0} if op_type == "Concat" else {}
            self._made[key] = self.out.emit(op_type, *inputs, **along)
        return self._made[key]

    def _numbers(self, *numbers: Length) -> str:
        if numbers not in self._made:
            self._made[numbers] = self.out.constant(numbers, np.int64)
        return self._made[numbers]

    def _leaf(self, leaf: str | int) -> str:
        if isinstance(leaf, int):
            return self._numbers(leaf)
        return self._once("Gather", self._once("Shape", self.entry.name), self._numbers(int(leaf)))

    def _combine(self, operation: str, a: str, b: str) -> str:
        return self._once(_OPERATORS[operation], a, b)

    def vector(self, lengths: Sequence[Length]) -> str:
        """Returns the INT64 tensor that holds `lengths`."""
        parts = []
        for are_numbers, run in groupby(lengths, lambda n: isinstance(n, int)):
            if are_numbers:
                parts.append(self._numbers(*run))
            else:
                parts += [fold(n, self._leaf, self._combine) for n in run]
        return parts[0] if len(parts) == 1 else self._once("Concat", *parts)

    def reshape(self, x: Tensor, *shape: Length) -> Tensor:
        """Only the first length may be 0, since Reshape takes a 0 for "as before"."""
        if list(shape) == list(x.shape):
            return x
        return Tensor(self.out.emit("Reshape", x.name, self.vector(shape)), shape)

    def permute(self, x: Tensor, split: Sequence[Length], order: Sequence[int]) -> Tensor:
        """Views `x` with the shape `split`, and puts its axes in `order`. Axes of 1 are dropped."""
        kept = [axis for axis, n in enumerate(split) if n != 1 or axis == 0]
        perm = [kept.index(axis) for axis in order if axis in kept]
        if perm == sorted(perm):
            return x
        x = self.reshape(x, *(split[axis] for axis in kept))
        return Tensor(self.out.emit("Transpose", x.name, perm=perm), [x.shape[i] for i in perm])

    def ends(self, first: Tensor, last: Tensor) -> tuple[str, str]:
        """Returns the first sample of one 1-D signal, and the last of another."""
        head = self.out.emit("Slice", first.name, starts=[0], ends=[1], axes=[2])
        return head, self.out.emit("Slice", last.name, starts=[-1], ends=[_END], axes=[2])

    def between(self, ends: tuple[str, str], x: Tensor, before: int, after: int) -> Tensor:
        """Puts a 1-D signal between that many copies of each of the `ends`."""
        parts = [*[ends[0]] * before, x.name, *[ends[1]] * after]
        shape = [*x.shape[:2], x.shape[2] + before + after]
        return Tensor(self.out.emit("Concat", *parts, axis=2), shape)

    def pad(self, x: Tensor, pads: Sequence[tuple[Length, Length]], mode: Mode) -> Tensor:
        """Pads the axes after the channels. A count that is not a number needs opset 11."""
        flat = [count for end in (0, 1) for count in (0, 0, *(pair[end] for pair in pads))]
        if all(count == 0 for count in flat):
            return x
        named, numbers = "edge" if mode == "edge" else "constant", _numbers_of(flat)
        if numbers is None:
            name = self.out.emit("Pad", x.name, self.vector(flat), mode=named)
        elif mode == "edge" and len(pads) == 1 and max(numbers) <= MAX_TAPS:
            # For an edge Pad after a 1-D convolution, TensorRT-RTX transposes the tensor twice.
            return self.between(self.ends(x, x), x, numbers[2], numbers[5])
        else:
            name = self.out.emit("Pad", x.name, pads=numbers, mode=named)
        lengths = (n + before + after for n, (before, after) in zip(x.shape[2:], pads, strict=True))
        return Tensor(name, [*x.shape[:2], *lengths])

    def crop(self, x: Tensor, starts: Sequence[int], lengths: Sequence[Length]) -> Tensor:
        """Keeps `lengths` samples of the axes after the channels, from `starts` on."""
        if list(lengths) == list(x.shape[2:]):
            return x
        ends: list[Length] = []
        for start, length, whole in zip(starts, lengths, x.shape[2:], strict=True):
            from_end = start + length - whole
            ends.append((from_end or _END) if isinstance(from_end, int) else start + length)
        axes = list(range(2, len(x.shape)))
        if _numbers_of(ends):
            name = self.out.emit("Slice", x.name, starts=list(starts), ends=ends, axes=axes)
        else:
            name = self.out.emit("Slice", x.name, *map(self.vector, (starts, ends, axes)))
        return Tensor(name, [*x.shape[:2], *lengths])
