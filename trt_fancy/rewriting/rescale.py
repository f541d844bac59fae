"""Divides a stream of tensors by a power of two, up to the norms that make its scale irrelevant.

A tensor's shift is the exponent of two by which it has been divided. It passes through every node
that commutes with a factor. Any other node gets its operand multiplied back.
"""

import math
from collections.abc import Mapping

import numpy as np

from trt_fancy.graph import walk, weights
from trt_fancy.graph.body import Insertion
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.precision import operators
from trt_fancy.rewriting.selection import NodeNames
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.tensors import is_float, numpy_type

_ALIKE = frozenset("Add Clip Concat Max Mean Min Pad Sub Sum Where".split())
"""All their float operands must have one shift."""
_PRODUCTS = ops.LINEAR_LAYERS | {"Div", "Mul"}
_PASSING = (ops.CASTS | ops.VIEWS | ops.POOLS | ops.REDUCTIONS) | frozenset(
    "Abs DepthToSpace Expand Gather GatherElements GlobalAveragePool GlobalMaxPool LeakyRelu Neg "
    "PRelu ReduceL1 Relu Resize Slice SpaceToDepth Split Tile Transpose Upsample".split()
)
"""Their results have the shift of their first operand."""
_DEFAULT_EPSILON = 1e-5


class _Rescaler:
    def __init__(self, root: Scope) -> None:
        self._root = root
        self._shifts: dict[str, float] = {}
        self._forms: dict[tuple[str, float], str] = {}

    def _is_float(self, name: str) -> bool:
        return bool(name) and is_float(self._root.dtype(name))

    def _shift(self, name: str) -> float:
        return self._shifts.get(name, 0)

    def _constant(self, out: Insertion, value: np.ndarray, like: str, external: bool) -> str:
        value = value.astype(numpy_type(self._root.dtype(like)))
        name = self._root.new_name(f"{like}.rescaled")
        return out.initializer(weights.from_array(value, name, external))

    def _multiply(self, out: Insertion, name: str, shift: float, target: str) -> None:
        factor = self._constant(out, np.array(2.0 ** (self._shift(name) - shift)), name, False)
        source = self._forms.get((name, self._shift(name)), name)
        self._forms[name, shift] = out.emit("Mul", source, factor, output=target)

    def _form(self, out: Insertion, name: str, shift: float) -> str:
        """The name of a tensor with this shift, which is made if it is not there yet."""
        if shift and (name, shift) not in self._forms:
            if stored := self._root.stored(name):
                value = weights.to_array(stored).astype(np.float64) * 2.0**-shift
                is_external = weights.is_external(stored)
                self._forms[name, shift] = self._constant(out, value, name, is_external)
            else:
                self._multiply(out, name, shift, self._root.new_name(f"{name}.rescaled"))
        return self._forms.get((name, shift), name)

    def _of_product(self, node: Node, least: float) -> tuple[dict[int, float], float]:
        shifts = [self._shift(name) for name in node.sources[:2]]
        result = shifts[0] - shifts[1] if node.op == "Div" else sum(shifts)
        if least and least > result:  # weights take the factor at no cost
            shifts[node.op != "Div" and not self._root.is_static(node.sources[0])] += least - result
            result = least
        return dict(enumerate([*shifts, result][: len(node.sources)])), result

    def _plan(self, node: Node, least: float) -> tuple[dict[int, float], float]:
        """The shift of each operand that may have one, and that of the results."""
        inputs, first = node.proto.input, self._shift(node.sources[0])
        if node.op in ops.SHAPE_READERS:
            return {0: first}, 0
        if not (self._is_float(node.output) and any(map(self._is_float, inputs))):
            return {}, 0
        if power := operators.power(node, self._root) if node.op else None:
            first = least / power if least and least > first * power else first
            return dict.fromkeys(range(1 + (node.op == "Mul")), first), first * power
        if node.op in _PRODUCTS:
            return self._of_product(node, least)
        if node.op in _ALIKE:
            shift = max(least, *map(self._shift, inputs))
            return {i: shift for i, name in enumerate(inputs) if self._is_float(name)}, shift
        if node.op in _PASSING and self._is_float(inputs[0]):
            return {0: (shift := max(least, first) if least else first)}, shift
        if node.op in ops.NORMS and not any(node.proto.output[1:]):
            return {0: first}, 0
        return {}, 0

    def edit(self, node: Node, least: float) -> None:
        """`least` is the shift that was asked of its result, or 0."""
        proto, root = node.proto, self._root
        if not least and self._shifts.keys().isdisjoint(node.sources):
            return
        operands, shift = self._plan(node, least) if node.sources else ({}, 0)
        if least and not shift:
            raise FancyError(
                f"--rescale cannot divide the result of {walk.label(proto)}. "
                "Name the convolution, product or sum that makes the large values."
            )
        proto.name = node.name
        for index, operand in operands.items():
            node.set_input(index, self._form(root.before(node), node.input(index), operand))
        if node.op in ops.NORMS - {"LpNormalization"} and operands:
            epsilon = node.attributes.get("epsilon", _DEFAULT_EPSILON)
            node.set_attributes(epsilon=epsilon / 4.0 ** operands[0])
        shifted = [name for name in proto.output if shift and self._is_float(name)]
        for name in shifted:
            self._shifts[name] = shift
            self._forms[name, shift] = root.new_name(f"{name}.rescaled")
        node.set_outputs(self._forms.get((name, shift), name) for name in proto.output)
        for name in shifted:
            self._multiply(root.after(node), name, 0, name)


def rescale(root: Graph, factors: Mapping[str, float]) -> None:
    """Divides the results of the main graph's nodes that the patterns name. No output changes."""
    if not factors:
        return
    Inliner(root)
    rescaler, names, shifts = _Rescaler(root), NodeNames([root]), dict[str, float]()
    for pattern, factor in sorted(factors.items(), key=lambda item: item[1]):
        selected = names.select(pattern, "--rescale", "node of the main graph")
        shifts |= dict.fromkeys(selected, math.log2(factor))
    for node in root.nodes:
        rescaler.edit(node, shifts.get(node.output, 0))
    root.tidy()
