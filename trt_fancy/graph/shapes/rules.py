"""The shapes of those operators that do arithmetic on lengths. ONNX's inference does the rest.

Each rule gives None for a length, or for the whole shape, that it cannot tell. The rules assume
that no Slice or Reshape gives an empty tensor.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trt_fancy.graph import nodes
from trt_fancy.graph.body import Node
from trt_fancy.graph.builder import input_position
from trt_fancy.graph.shapes.lengths import Length, Polynomial, exact_quotient, least, product_of
from trt_fancy_plugins.ops.sizes import ARITHMETIC, Size

Lengths = tuple[Length, ...]
_Result = Sequence[Length | None] | None
_END = 2**31 - 1
"""Exporters write this, or more, for a slice that has no end."""


class NotKnownError(Exception):
    """Something that a rule needs is known only at run time."""


def argument(
    node: Node,
    key: str,
    opset: int,
    values_of: Callable[[str], list[Any] | None],
    default: Iterable[Any] | None = (),
) -> list[Any] | None:
    """The elements of an argument such as `axes`: of the attribute, or else of that input."""
    if key in node.attributes:
        value = node.attributes[key]
        return list(value) if isinstance(value, list) else [value]
    position = input_position(node.op, key, opset)
    if position is not None and node.input(position):
        return values_of(node.input(position))
    return None if default is None else list(default)


@dataclass(frozen=True)
class Call:
    """A node, with the shape and the flattened value of each input where they are known."""

    node: Node
    opset: int
    shape_of: Callable[[str], Lengths | None]
    values_of: Callable[[str], list[Any] | None]

    def shape(self, position: int = 0) -> Lengths:
        if (shape := self.shape_of(self.node.proto.input[position])) is None:
            raise NotKnownError
        return shape

    def argument(self, key: str, default: Iterable[Any] | None = None) -> list[Any]:
        """The elements of an argument such as `axes`, which may be lengths."""
        if (values := argument(self.node, key, self.opset, self.values_of, default)) is None:
            raise NotKnownError
        return values

    def numbers(self, key: str, default: Iterable[int] | None = None) -> list[int]:
        return [fixed(value) for value in self.argument(key, default)]


def fixed(length: Length | None) -> int:
    if not isinstance(length, int):
        raise NotKnownError
    return length


class Window(NamedTuple):
    """One axis of a convolution or a pooling. A transposed convolution's padding crops."""

    extent: int
    stride: int
    dilation: int
    before: int
    after: int


def windows(call: Call) -> list[Window]:
    given, lengths = call.node.attributes, call.shape()[2:]
    rank, transposed = len(lengths), call.node.op == "ConvTranspose"
    taps = given.get("kernel_shape") or call.shape(1)[2:]
    pads, auto = given.get("pads", [0] * 2 * rank), given.get("auto_pad", b"NOTSET")
    if given.get("ceil_mode") or "output_shape" in given or (auto != b"NOTSET" and any(pads)):
        raise NotKnownError
    found = []
    for axis, length in enumerate(lengths):
        stride, dilation = (given.get(key, [1] * rank)[axis] for key in ("strides", "dilations"))
        extent = (fixed(taps[axis]) - 1) * dilation + 1
        before, after = pads[axis], pads[rank + axis]
        if auto.startswith(b"SAME"):
            if transposed or dilation > 1:  # runtimes disagree on these
                raise NotKnownError
            total = max(fixed((length - 1) // stride * stride + extent - length), 0)
            before = total // 2 if auto == b"SAME_UPPER" else total - total // 2
            after = total - before
        after -= given.get("output_padding", [0] * rank)[axis]
        found.append(Window(extent, stride, dilation, before, after))
    return found


def paddings(call: Call) -> dict[int, tuple[Length, Length]]:
    """What a Pad node adds before and after each axis that it names."""
    rank, pads = len(call.shape()), call.argument("pads")
    axes = call.numbers("axes", range(rank))
    return {axis % rank: (pads[i], pads[len(axes) + i]) for i, axis in enumerate(axes)}


def _position(index: Length, length: Length, is_end: bool) -> Length | None:
    """Where a slice's bound falls. Clamping that would empty the slice need not be ruled out."""
    if isinstance(index, int) and abs(index) >= _END:
        return length if index > 0 else 0
    if isinstance(index, int) and index < 0:
        index, unclamped = index + length, is_end or index == -1
        return 0 if least(-index) >= 0 else index if unclamped or least(index) >= 0 else None
    if least(index) == -math.inf:
        return None
    if least(index - length) >= 0:
        return length
    return index if not is_end or least(length - index) >= 0 else None


def slices(call: Call) -> dict[int, tuple[Length, Length, int] | None]:
    """The start, end and positive step of a Slice node on each axis that it names."""
    shape, starts, ends = call.shape(), call.argument("starts"), call.argument("ends")
    axes = call.numbers("axes", range(len(starts)))
    steps = call.numbers("steps", [1] * len(starts))
    found: dict[int, tuple[Length, Length, int] | None] = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        first = _position(start, shape[axis], is_end=False)
        last = _position(end, shape[axis], is_end=True)
        if last is None and first is not None and end == first + 1:  # one value, or none
            last = end
        known = step > 0 and first is not None and last is not None
        found[axis % len(shape)] = (first, last, step) if known else None  # type: ignore[assignment]
    return found


def _convolved(call: Call) -> _Result:
    if call.node.op == "Conv" and call.shape_of(call.node.sources[0]) is None:
        return [None, call.shape(1)[0], *[None] * (len(call.shape(1)) - 2)]
    batch, channels, *lengths = call.shape()
    pairs = zip(lengths, windows(call), strict=True)
    if call.node.op == "ConvTranspose":
        channels = call.shape(1)[1] * call.node.attributes.get("group", 1)
        spread = ((n - 1) * w.stride + w.extent - w.before - w.after for n, w in pairs)
        return [batch, channels, *spread]
    channels = call.shape(1)[0] if call.node.op == "Conv" else channels
    return [
        batch,
        channels,
        *((n + w.before + w.after - w.extent) // w.stride + 1 for n, w in pairs),
    ]


def _padded(call: Call) -> _Result:
    added = paddings(call)
    return [sum(added.get(axis, ()), length) for axis, length in enumerate(call.shape())]


def _sliced(call: Call) -> _Result:
    shape: list[Length | None] = list(call.shape())
    for axis, bounds in slices(call).items():
        length = (bounds[1] - bounds[0] - 1) // bounds[2] + 1 if bounds else None
        shape[axis] = max(length, 0) if isinstance(length, int) else length
    return shape


def _reshaped(call: Call) -> _Result:
    target = call.argument("shape")
    if any(not isinstance(n, int) and least(n) == -math.inf for n in target):
        return None
    if not call.node.attributes.get("allowzero"):
        target = [call.shape()[axis] if n == 0 else n for axis, n in enumerate(target)]
    rest, source = None, call.shape_of(call.node.sources[0])
    if -1 in target and source is not None:
        rest = exact_quotient(product_of(source), product_of(n for n in target if n != -1))
    return [rest if n == -1 else n for n in target]


def _expanded(call: Call) -> _Result:
    shapes = [call.shape(), call.argument("shape")]
    rank = max(map(len, shapes))
    result = []
    for pair in zip(*([1] * (rank - len(shape)) + list(shape) for shape in shapes), strict=True):
        sizes = {n for n in pair if isinstance(n, int) and n != 1} or set(pair) - {1} or {1}
        result.append(sizes.pop() if len(sizes) == 1 else None)
    return result


def _joined(call: Call) -> _Result:
    shapes = [call.shape(position) for position in range(len(call.node.proto.input))]
    axes, axis = zip(*shapes, strict=True), call.node.attributes["axis"]
    shape = [next((n for n in equal if isinstance(n, int)), equal[0]) for equal in axes]
    shape[axis] = sum(other[axis] for other in shapes)
    return shape


def _flattened(call: Call) -> _Result:
    shape, axis = call.shape(), call.node.attributes.get("axis", 1)
    return [product_of(shape[:axis]), product_of(shape[axis:])]


def _counted(call: Call) -> _Result:
    (start,), (end,), (step,) = map(call.argument, ("start", "limit", "delta"))
    counts_lengths = step == 1 and isinstance(length := end - start, Polynomial)
    return [length if counts_lengths else None]


def _resized(call: Call) -> _Result:
    given = call.node.attributes
    cropped = given.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    if (
        cropped
        or "axes" in given
        or given.get("keep_aspect_ratio_policy", b"stretch") != b"stretch"
    ):
        return None
    if sizes := call.argument("sizes", ()):
        return sizes
    scales = call.argument("scales")
    return [n * int(s) if s % 1 == 0 else None for n, s in zip(call.shape(), scales, strict=True)]


def _framed(call: Call) -> _Result:
    """ONNX's inference lacks an STFT's number of frames, and all of it for a signal of rank 2."""
    (batch, samples, *_), (step,) = call.shape(), call.numbers("frame_step")
    (length,) = call.argument("frame_length", ()) or call.shape(2)
    bins = length // 2 + 1 if call.node.attributes.get("onesided", 1) else length
    return [batch, (samples - length) // step + 1, bins, 2]


class _LengthSize(Size):
    """Lets an operator work out its output's shape on lengths."""

    def __init__(self, length: Length | None) -> None:
        super().__init__(length if isinstance(length, int) else None)
        self.length = length

    def __eq__(self, other: object) -> bool:
        known = self.length is not None and isinstance(other, _LengthSize)
        return known and self.length == getattr(other, "length", None)

    def combine(self, operation: str, other: Size | int) -> Size:
        right: Any = other.length if isinstance(other, _LengthSize) else other
        left: Any = self.length
        needs_numbers = {"FLOOR_DIV": [right], "MIN": [left, right], "MAX": [left, right]}
        if None in (left, right) or Polynomial in map(type, needs_numbers.get(operation, ())):
            return _LengthSize(None)
        return _LengthSize(ARITHMETIC[operation](left, right))


def plugin_shape(call: Call, position: int) -> _Result:
    """The shape of the output at `position`."""
    node = call.node.proto
    given = [list(map(_LengthSize, call.shape(i))) for i in range(len(node.input))]
    sizes: list[Any] = nodes.order_of(node).output_sizes(nodes.op_of(node), given)[position]
    return [size.length for size in sizes]


RULES: dict[str, Callable[[Call], _Result]] = {
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "MaxPool"), _convolved),
    "Concat": _joined,
    "ConstantOfShape": lambda call: call.argument("input"),
    "Expand": _expanded,
    "Flatten": _flattened,
    "Pad": _padded,
    "Range": _counted,
    "Reshape": _reshaped,
    "Resize": _resized,
    "Slice": _sliced,
    "STFT": _framed,
    "Tile": lambda call: [
        n * k for n, k in zip(call.shape(), call.argument("repeats"), strict=True)
    ],
}
