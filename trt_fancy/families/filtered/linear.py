"""Applies each linear ONNX operator to a SignalState."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from trt_fancy.families.arithmetic import is_copy
from trt_fancy.families.filtered.borders import gathered_border, joined_border
from trt_fancy.families.filtered.resampling import NoMatchError, Resampling
from trt_fancy.families.filtered.state import SignalState
from trt_fancy.graph import weights
from trt_fancy.graph.ops.categories import CASTS, CONVOLUTIONS, RESHAPES
from trt_fancy.graph.ops.upsampling import CENTRED, repeats
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.lengths import exact_quotient, least
from trt_fancy.graph.shapes.rules import (
    Call,
    Lengths,
    NotKnownError,
    Window,
    fixed,
    paddings,
    slices,
    windows,
)
from trt_fancy_plugins.ops.filtered.fir import MAX_FACTOR, Mode

_FILLS: dict[bytes, Mode] = {b"constant": "zero", b"edge": "edge"}


def _diagonal(node: Node, scope: Scope) -> np.ndarray | None:
    """Returns the filters of a dense convolution in which no channel reads another."""
    name = node.sources[1]
    outputs, inputs, *_ = scope.info(name).sizes
    if not 1 < outputs == inputs:
        return None
    source = scope.producer(name)  # torch exports an assignment to the diagonal as a ScatterND
    dense = scope.constant(name) if source and source.op == "ScatterND" else None
    if (stored := scope.stored(name)) and not weights.is_external(stored):
        dense = weights.to_array(stored)
    if dense is None or np.count_nonzero(dense[0, 1:]):  # nearly every convolution ends here
        return None
    filters = dense[np.diag_indices(len(dense))]
    return filters[:, None] if np.count_nonzero(filters) == np.count_nonzero(dense) else None


def shared_filters(node: Node, scope: Scope) -> np.ndarray | None:
    """Returns the filters of a convolution that applies the same ones to every channel.

    There is one, unless a Conv makes several channels of each: the phases of an upsampling.
    """
    sizes, groups = scope.info(node.sources[1]).sizes, node.attributes.get("group", 1)
    phases = range(1, 1 + (MAX_FACTOR if node.op == "Conv" else 1))
    if len(sizes) > 2 and sizes[1] == 1 and any(sizes[0] == groups * n for n in phases):
        if (filters := scope.constant(node.sources[1])) is not None:
            filters = filters.reshape(groups, sizes[0] // groups, *sizes[2:])
    else:
        filters = _diagonal(node, scope) if groups == 1 and len(sizes) > 2 else None
    if filters is None or not filters.size or not (filters == filters[0]).all():
        return None
    return filters[0].astype(np.float64)


def bias_of(node: Node, scope: Scope) -> np.ndarray | None:
    """Returns a convolution's bias, or None if that is absent or zero."""
    if node.op not in CONVOLUTIONS or len(node.sources) < 3:
        return None
    if (bias := scope.constant(node.sources[2])) is None:
        raise NoMatchError
    return bias.astype(np.float64) if np.count_nonzero(bias) else None


def is_zeros(name: str, scope: Scope) -> bool:
    """Whether the tensor holds only zeros, even if its shape is dynamic."""
    node = scope.producer(name)
    if node and node.op == "ConstantOfShape":
        value = node.attributes.get("value")
        return value is None or not weights.to_array(value).any()
    if node and node.op in (*CASTS, "Expand", "Identity", "Reshape", "Unsqueeze"):
        return is_zeros(node.sources[0], scope)
    value = scope.constant(name)
    return value is not None and not np.count_nonzero(value)


def _shuffles_phases(conv: Node, shuffle: Node, scope: Scope) -> bool:
    """Whether a DepthToSpace interleaves the channels that `conv` makes of each."""
    filters = shared_filters(conv, scope)
    if filters is None or len(filters) != shuffle.attributes["blocksize"] ** 2:
        return False
    return shuffle.attributes.get("mode") == b"CRD" and len(conv.sources) < 3


class LinearNode:
    """One linear node, whose input `source` is the signal. Call it to apply it to a state.

    nodes: the node, and any that are matched together with it. `output` is their result.
    """

    def __init__(self, node: Node, source: str, scope: Scope) -> None:
        self.node, self.source, self._scope, self._call = node, source, scope, scope.call(node)
        self._border = joined_border(node, scope) if node.op == "Concat" else None
        self.nodes = [*self._border.parts, node] if self._border else [node]
        reader = self._scope.sole_reader(node.output)
        if node.op == "Conv" and reader and reader.op == "DepthToSpace":
            if _shuffles_phases(node, reader, self._scope):
                self.nodes.append(reader)
        self.output = self.nodes[-1].output

    def __call__(self, state: SignalState) -> SignalState:
        try:
            return _RULES[self.node.op](self, state).with_lengths(self._shape(self.output))
        except NotKnownError as error:
            raise NoMatchError from error

    def _shape(self, name: str) -> Lengths:
        if (shape := self._scope.optimistic.shape(name)) is None:
            raise NoMatchError
        return shape

    def _same(self, state: SignalState) -> SignalState:
        if not is_copy(self.node, self._scope):
            raise NoMatchError
        return state

    def _reshape(self, state: SignalState) -> SignalState:
        shape = self._shape(self.node.output)
        return state if shape == self._shape(self.source) else state.reshaped(shape)

    def _transpose(self, state: SignalState) -> SignalState:
        return state.transposed(
            self.node.attributes.get("perm", range(len(state.dimensions))[::-1])
        )

    def _scale(self, state: SignalState) -> SignalState:
        (other,) = (name for name in self.node.sources if name != self.source)
        if not (factor := self._scope.scalar(other, self.source)) or not np.isfinite(factor):
            raise NoMatchError
        factor = 1 / factor if self.node.op == "Div" else factor
        return replace(state, resampling=state.resampling.scaled(factor))

    def _pad(self, state: SignalState) -> SignalState:
        fill = _FILLS.get(self.node.attributes.get("mode", b"constant"))
        value = self._call.argument("value", default=[0])
        for index, pair in paddings(self._call).items():
            before, after = map(fixed, pair)
            # Runtimes disagree on which edge is meant where a Pad also crops.
            unclear = fill == "edge" and min(before, after) < 0
            if (before or after) and (not fill or unclear or (fill == "zero" and any(value))):
                raise NoMatchError
            state = state.padded(index, before, after, fill or "zero")
        return state

    def _concat(self, state: SignalState) -> SignalState:
        names, index = self.node.sources, self.node.attributes["axis"] % len(state.dimensions)
        if self._border:
            return state.padded(index, self._border.before, self._border.after, "edge")
        if not all(name == self.source or is_zeros(name, self._scope) for name in names):
            raise NoMatchError
        sizes = [0 if name == self.source else fixed(self._shape(name)[index]) for name in names]
        if names.count(self.source) == 1:
            position = names.index(self.source)
            return state.padded(index, sum(sizes[:position]), sum(sizes[position:]))
        parts = (
            [1.0] if n == self.source else [0.0] * k for n, k in zip(names, sizes, strict=True)
        )
        return state.copied(index, [weight for part in parts for weight in part])

    def _gather(self, state: SignalState) -> SignalState:
        given, shape, indices = self.node.attributes, self._call.shape(), self._call.shape(1)
        index = given.get("axis", 0) % len(shape)
        point = (1,) if self.node.op == "GatherND" else ()
        if not indices or indices[1:] != point or given.get("batch_dims"):
            raise NoMatchError
        before, after = gathered_border(self.node.sources[1], shape[index], self._scope)
        return state.padded(index, before, after, "edge")

    def _repeat(self, state: SignalState) -> SignalState:
        old, new = self._shape(self.source), self._shape(self.node.output)
        if len(old) != len(new):
            raise NoMatchError
        for index in (index for index in range(len(old)) if old[index] != new[index]):
            if old[index] != 1 or fixed(new[index]) < 1:
                raise NoMatchError
            state = state.padded(index, 0, fixed(new[index]) - 1, "edge")
        return state

    def _slice(self, state: SignalState) -> SignalState:
        shape = self._shape(self.source)
        for index, bounds in slices(self._call).items():
            if bounds is None:
                raise NoMatchError
            start, end, step = bounds
            state = state.padded(index, -fixed(start), fixed(end - shape[index]))
            if least(end - start) < 0:
                state = state.along(index, Resampling.sliced)
            state = state if shape[index] == 1 else state.strided(index, step)
        return state

    def _convolve(self, state: SignalState) -> SignalState:
        if (kernels := shared_filters(self.node, self._scope)) is None:
            raise NoMatchError
        if len(self.nodes) > 1:
            return state.shuffled(kernels, windows(self._call))
        if len(kernels) > 1:
            return state.phased(kernels, windows(self._call))
        apply = state.convolved if self.node.op == "Conv" else state.deconvolved
        return apply(kernels[0], windows(self._call))

    def _average(self, state: SignalState) -> SignalState:
        given, found = self.node.attributes, windows(self._call)
        if any(w.before or w.after for w in found) and not given.get("count_include_pad"):
            raise NoMatchError
        box = np.ones(given["kernel_shape"])
        return state.convolved(box / box.size, found)

    def _resize(self, state: SignalState) -> SignalState:
        old, new = self._shape(self.source), self._shape(self.node.output)
        factors = [fixed(exact_quotient(b, a)) for a, b in zip(old, new, strict=True)]
        if factors[:2] != [1, 1] or not all(1 <= factor <= 16 for factor in factors):
            raise NoMatchError
        if not any(self.node.proto.input[3:]) and self._call.argument("scales") != factors:
            raise NoMatchError
        rows = [_interpolation(self._call, factor) for factor in factors[2:]]
        found = []
        for index, (row, factor) in enumerate(zip(rows, factors[2:], strict=True), 2):
            reach = len(row) // factor // 2  # how many neighbours on each side
            state = state.padded(index, reach, reach, "edge")
            found.append(Window(len(row), factor, 1, 2 * reach * factor, 2 * reach * factor))
        return state.deconvolved(reduce(np.multiply.outer, rows), found)


def _interpolation(call: Call, factor: int) -> np.ndarray:
    """Returns the taps of the filter that a Resize by a whole factor applies."""
    given = call.node.attributes
    placement = given.get("coordinate_transformation_mode", b"half_pixel")
    stretches = given.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    if len(call.node.proto.input) < 3 or "axes" in given or not stretches:
        raise NoMatchError
    if repeats(call.node, call.opset):
        return np.ones(factor)
    if given.get("mode") == b"linear" and placement in CENTRED:
        return np.maximum(1 - np.abs((np.arange(3 * factor) + 0.5) / factor - 1.5), 0)
    raise NoMatchError


_RULES: dict[str, Callable[[LinearNode, SignalState], SignalState]] = {
    **dict.fromkeys((*CASTS, "Identity"), LinearNode._same),
    **dict.fromkeys(RESHAPES, LinearNode._reshape),
    **dict.fromkeys(("Div", "Mul"), LinearNode._scale),
    **dict.fromkeys(("Expand", "Tile"), LinearNode._repeat),
    **dict.fromkeys(("Gather", "GatherND"), LinearNode._gather),
    **dict.fromkeys(CONVOLUTIONS, LinearNode._convolve),
    "AveragePool": LinearNode._average,
    "Concat": LinearNode._concat,
    "Pad": LinearNode._pad,
    "Resize": LinearNode._resize,
    "Slice": LinearNode._slice,
    "Transpose": LinearNode._transpose,
}


def signal_of(node: Node, scope: Scope) -> str | None:
    """Returns the node's only input that is not static, if the node may be linear in it."""
    if node.op == "Concat" and (border := joined_border(node, scope)):
        return border.source
    data = [name for name in node.sources if not scope.is_static(name)]
    if node.op not in _RULES or len(set(data)) != 1 or (len(data) > 1 and node.op != "Concat"):
        return None
    if node.op in CONVOLUTIONS and shared_filters(node, scope) is None:
        return None
    return data[0] if node.op in ("Concat", "Mul") or data[0] == node.sources[0] else None
