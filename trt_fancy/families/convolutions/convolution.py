"""Reads a Conv or ConvTranspose node whose weights are constants."""

import math
from dataclasses import dataclass

import numpy as np

from trt_fancy.graph import weights
from trt_fancy.graph.ops.categories import CONVOLUTIONS, QUANTISATION
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.lengths import Length
from trt_fancy_plugins.gpu.view import FLOAT_TYPES

_MIN_ELEMENTS = 1 << 18
"""With fewer in its input and in its output, a convolution's time is that of its launch. A
ConvTranspose needs that few weights too."""
_ASSUMED_SIZES = 32, 4096
"""For a batch, and for any other size, that is left open."""


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a convolution. `length` is that of its input.

    Tap k joins position i of the output to position stride * i + dilation * k - begin of the input.
    In a transposed convolution the input and the output change places, and `end` is the padding
    less the output padding, so it may be negative.
    """

    length: Length
    taps: int
    stride: int = 1
    dilation: int = 1
    begin: int = 0
    end: int = 0
    is_transposed: bool = False

    @property
    def overhang(self) -> int:
        """How much further the taps reach than the padding does."""
        return self.dilation * (self.taps - 1) + 1 - self.begin - self.end

    @property
    def output_length(self) -> Length:
        if self.is_transposed:
            return (self.length - 1) * self.stride + self.overhang
        return (self.length - self.overhang) // self.stride + 1


@dataclass(frozen=True)
class Convolution:
    """`inputs` and `outputs` count the channels of all its groups."""

    scope: Scope
    node: Node
    inputs: int
    outputs: int
    groups: int
    axes: tuple[Axis, ...]

    @property
    def is_transposed(self) -> bool:
        return self.node.op == "ConvTranspose"

    def has_constant_weights(self) -> bool:
        """Stored weights are not loaded for this. Those that nodes compute are."""
        scope = self.scope
        return all(
            scope.stored(name) or scope.constant(name) is not None for name in self.node.sources[1:]
        )

    def weight(self) -> np.ndarray:
        """Loads the weight, in the node's own order of axes."""
        return load_constant(self.node.input(1), self.scope)

    def bias(self) -> np.ndarray | None:
        return load_constant(name, self.scope) if (name := self.node.input(2)) else None


def load_constant(name: str, scope: Scope) -> np.ndarray:
    """The value of a stored tensor of any size, or of one that is known to fold."""
    value = weights.to_array(stored) if (stored := scope.stored(name)) else scope.constant(name)
    assert value is not None
    return value


def _same_padding(axis: Axis) -> int | None:
    """The total padding of `auto_pad`, unless it varies with the length. `axis` has none yet."""
    if axis.is_transposed:
        return total if (total := axis.overhang - axis.stride) >= 0 else None
    steps = (axis.length - 1) // axis.stride
    needed = steps * axis.stride + axis.overhang - axis.length
    return needed if isinstance(needed, int) and needed >= 0 else None


def _axis(node: Node, index: int, length: Length, kernel: list[int]) -> Axis | None:
    def given(key: str, default: int, start: int = 0) -> int:
        values = node.attributes.get(key)
        return int(values[start + index]) if values else default

    window = length, kernel[index], given("strides", 1), given("dilations", 1)
    is_transposed, extra = node.op == "ConvTranspose", given("output_padding", 0)
    begin, end = given("pads", 0), given("pads", 0, len(kernel))
    if min(*window[1:]) < 1 or min(begin, end, extra) < 0:
        return None
    if (mode := node.attributes.get("auto_pad", b"")).startswith(b"SAME"):
        total = _same_padding(Axis(*window, is_transposed=is_transposed))
        # Runtimes disagree on what `auto_pad` means beside a dilation or an output padding.
        if total is None or extra or window[-1] > 1:
            return None
        begin = total // 2 if mode == b"SAME_UPPER" else total - total // 2
        end = total - begin
    elif mode == b"VALID" and (begin or end):
        return None
    return Axis(*window, begin, end - extra, is_transposed)


def is_small(node: Node, scope: Scope) -> bool:
    """Whether no rewrite of the node could pay, at the shapes that the graph was given."""
    weighty = [node.input(1)] if node.op == "ConvTranspose" else []
    shapes = (scope.info(name).sizes for name in (node.input(0), node.output, *weighty))
    return all(
        math.prod(n if n >= 0 else _ASSUMED_SIZES[axis > 0] for axis, n in enumerate(sizes))
        < _MIN_ELEMENTS
        for sizes in shapes
    )


def is_beside_quantisation(node: Node, scope: Scope) -> bool:
    """TensorRT fuses Q/DQ nodes with the layers between them, and a rewrite would prevent that."""
    beside = [*map(scope.producer, node.sources), *scope.readers(node.output)]
    return any(other and other.op in QUANTISATION for other in beside)


def read_convolution(node: Node, scope: Scope) -> Convolution | None:
    """None for any other node, and for a convolution whose geometry is not known for all inputs."""
    if node.op not in CONVOLUTIONS or "output_shape" in node.attributes:
        return None
    x, given = node.input(0), node.attributes
    if scope.is_static(x) or not all(map(scope.is_weight, node.sources[1:])):
        return None
    if scope.dtype(x) not in FLOAT_TYPES or is_beside_quantisation(node, scope):
        return None
    shape, sizes = scope.shape(x), scope.shape(node.input(1)) or ()
    dims = [size for size in sizes if isinstance(size, int) and size > 0]
    if shape is None or not len(shape) == len(sizes) == len(dims) > 2:
        return None
    first, second, *kernel = dims
    is_same = given.get("auto_pad", b"").startswith(b"SAME")
    if is_same and node.op == "ConvTranspose" and scope.opset < 11:  # its two modes were swapped
        return None
    counts = {"pads": 2, "strides": 1, "dilations": 1, "output_padding": 1}
    if any(len(given[key]) != count * len(kernel) for key, count in counts.items() if key in given):
        return None
    axes = [_axis(node, index, length, kernel) for index, length in enumerate(shape[2:])]
    if None in axes:
        return None
    groups = given.get("group", 1)
    inputs, outputs = (second * groups, first) if node.op == "Conv" else (first, second * groups)
    return Convolution(scope, node, inputs, outputs, groups, tuple(filter(None, axes)))
