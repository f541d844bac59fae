"""Moves the phases of a tensor's positions into its channels, and back."""

from collections.abc import Sequence

from trt_fancy.graph.builder import NodeBuilder
from trt_fancy.graph.ops.regrouping import regroup
from trt_fancy.graph.shapes.lengths import Length
from trt_fancy_plugins.trt.order import channels_from_end, channels_to_end

RAGGED_FROM_OPSET = 11
"""From here on, Pad takes amounts that are computed at run time."""
_INFERRED_FROM_OPSET = 14
"""From here on, ONNX infers the rank of a Reshape to computed sizes."""


def pad(out: NodeBuilder, x: str, amounts: Sequence[int], multiples: Sequence[int]) -> str:
    """Adds zeros at the end of each axis: as many of `amounts` as leave one of `multiples`."""
    before = [0] * len(amounts)
    if max(multiples) == 1:
        return out.emit("Pad", x, pads=[*before, *amounts]) if any(amounts) else x
    shape, step = out.emit("Shape", x), out.constant(multiples, "int64")
    steps = out.emit("Div", out.emit("Add", shape, out.constant(amounts, "int64")), step)
    after = out.emit("Sub", out.emit("Mul", steps, step), shape)
    return out.emit("Pad", x, out.emit("Concat", out.constant(before, "int64"), after, axis=0))


def _reshape(out: NodeBuilder, x: str, sizes: Sequence[int | str]) -> str:
    """Keeps the batch. A size that is a name is a tensor of one element."""
    numbers = [size for size in sizes if isinstance(size, int)]
    if len(numbers) == len(sizes):
        return out.emit("Reshape", x, shape=[0, *numbers])
    parts = [n if isinstance(n, str) else out.constant([n], "int64") for n in (0, *sizes)]
    return out.emit("Reshape", x, out.emit("Concat", *parts, axis=0))


def _sizes(
    out: NodeBuilder, x: str, lengths: Sequence[Length], op_type: str, folds: Sequence[int]
) -> list[int | str]:
    """`lengths` for a Reshape. Unless all are fixed, each is `op_type` of x's and of its fold."""
    fixed: list[int | str] = [length for length in lengths if isinstance(length, int)]
    if len(fixed) == len(lengths):
        return fixed
    shape = out.emit(op_type, out.emit("Shape", x), out.constant([1, 1, *folds], "int64"))
    return [out.emit("Gather", shape, indices=[axis]) for axis in range(2, len(lengths) + 2)]


def fold(
    out: NodeBuilder, x: str, channels: int, folds: Sequence[int], lengths: Sequence[Length]
) -> str:
    """`channels` and `lengths` are those of the result."""
    count = len(folds)
    if max(folds[:-1], default=1) == 1:
        return x if folds[-1] == 1 else regroup(out, x, count + 2, channels, lengths[-1])
    sizes = _sizes(out, x, lengths, "Div", folds)
    x = _reshape(out, x, [0, *(size for pair in zip(sizes, folds, strict=True) for size in pair)])
    positions, phases = range(2, 2 * count + 2, 2), range(3, 2 * count + 2, 2)
    x = out.emit("Transpose", x, perm=[0, *positions, *phases, 1])
    x = _reshape(out, x, [*[0] * count, channels])
    return out.emit("Transpose", x, perm=channels_from_end(range(count + 2)))


def unfold(
    out: NodeBuilder, x: str, channels: int, folds: Sequence[int], lengths: Sequence[Length]
) -> str:
    """`channels` are those of the result, and `lengths` those of `x`."""
    count, whole = len(folds), [length * by for length, by in zip(lengths, folds, strict=True)]
    if max(folds[:-1], default=1) == 1:
        return x if folds[-1] == 1 else regroup(out, x, count + 2, channels, whole[-1])
    sizes = _sizes(out, x, whole, "Mul", folds)
    y = out.emit("Transpose", x, perm=channels_to_end(range(count + 2)))
    y = _reshape(out, y, [*[0] * count, *folds, channels])
    pairs = [axis for first in range(1, count + 1) for axis in (first, first + count)]
    y = out.emit("Transpose", y, perm=[0, *pairs, 2 * count + 1])
    y = _reshape(out, y, [*sizes, channels])
    if out.opset < _INFERRED_FROM_OPSET and isinstance(sizes[0], str):
        # With no rank, ONNX Runtime refuses a Resize to the shape of this result.
        y = _reshape(out, y, [0] * (count + 1))
    return out.emit("Transpose", y, perm=channels_from_end(range(count + 2)))
