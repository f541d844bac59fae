"""Estimates, from the graph alone, how large each tensor is and what it is computed from.

A *layer* is a node that mixes many values, such as a convolution or a fused norm. Its result is an
ordinary activation, of which only the relative error matters. Other nodes pass estimates on.
"""

import math
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from trt_fancy.graph import walk
from trt_fancy.graph.dataflow import ForwardAnalysis, origin, producer_op
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.ops.einsum import equation_of
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.precision.operators import (
    factor,
    live_operands,
    main_op,
    operands,
    power,
    traits,
)
from trt_fancy_plugins.io.tensors import is_float

LARGE = 16.0
"""From this magnitude up, FP16 keeps fewer than two decimal places."""
LONG_SUM = 256
"""A sum of this many values, each of a few hundred, overflows FP16."""
VERY_LONG_SUM = 4096
"""A sum of this many ordinary activations can overflow FP16."""

_UNKNOWN_LENGTH = 1024.0
_MAX_COORDINATES = 4  # a product of vectors up to this long is a change of coordinates, not a layer
_INDICES = {"ArgMax", "ArgMin", "CumSum", "NonMaxSuppression", "NonZero", "Range"}
_LINEAR = ops.SELECTIONS | ops.ARITHMETIC | ops.SUMS | ops.ROUNDINGS | {"AffineGrid", "Resize"}
_CURVES = {"Acos", "Asin", "Atan", "Cosh", "ReduceL2", "ReduceSumSquare", "Sinh", "Tan"}


class Exp(IntEnum):
    """How a tensor that is computed from exponentials can leave the range of FP16."""

    NONE = 0
    UNDERFLOWS = 1
    DIVIDED_BY_OVERFLOW = 2
    OVERFLOWS = 3


@dataclass(frozen=True)
class TensorEstimate:
    """What a tensor is taken to be. The default is an ordinary activation.

    magnitude: its size, where that of an activation or an input is 1.
    is_raw: no layer lies between it and the inputs and constants, so nothing has rounded it yet.
    is_position: it is measured from an origin, like an index or a running sum.
    moment: 1 for a mean and for what is computed from means alone, and 2 for a product of those.
    terms: how many activations were added up in it, and not divided since. For the reciprocal of a
        sum, it is the reciprocal of that number.
    """

    magnitude: float = 1.0
    is_raw: bool = False
    is_position: bool = False
    moment: int = 0
    exp: Exp = Exp.NONE
    terms: float = 1.0

    @property
    def is_long_sum(self) -> bool:
        """The reciprocal of a long sum counts too."""
        return not 1 / LONG_SUM < self.terms < LONG_SUM

    @property
    def is_large(self) -> bool:
        return self.magnitude >= LARGE


def _of_constant(value: np.ndarray) -> TensorEstimate:
    """A constant with many different whole or half numbers is a grid that the exporter folded."""
    finite = value[np.isfinite(value)].astype(np.float64)
    magnitude = float(np.abs(finite).max(initial=0))
    is_grid = magnitude >= LARGE and not (finite % 0.5).any() and len(np.unique(finite)) >= 8
    return TensorEstimate(magnitude, is_raw=True, is_position=is_grid)


def _averages(layer: Node, scope: Scope) -> bool:
    """Whether a layer takes means, as a blur does, or a product with one column of weights >= 0."""
    if layer.op not in ("Conv", "MatMul") or len(layer.sources) > 2:
        return traits(layer).averages
    if scope.info(layer.sources[1]).sizes[1:2] not in ((), (1,)):
        return False
    kernel = scope.constant(layer.sources[1])
    return kernel is not None and bool((kernel >= 0).all())


def _depths(node: Node, scope: Scope) -> list[int]:
    """How many terms a matrix product sums, by the shape of each operand. Negative is unknown."""
    shapes = [scope.info(name).sizes for name in node.sources]
    if node.op == "Gemm":
        return list(shapes[1][1:] if node.attributes.get("transB") else shapes[1][:1])
    if node.op == "MatMul":
        return [*shapes[0][-1:], *shapes[1][-2:][:1]]
    terms, result = equation_of(node)
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, shapes, strict=False):
        head, _, tail = term.partition("...")
        sizes.update(zip(head, shape, strict=False))
        sizes.update(zip(tail[::-1], shape[::-1], strict=False))
    summed = [sizes.get(label, -1) for label in set("".join(terms)) - {".", *result}]
    return [] if -1 in summed else [math.prod(summed)]


def _sum_length(node: Node, scope: Scope) -> float:
    """How many values a reduction or a matrix product adds up for each element of its result."""
    if node.op in ops.MATRIX_PRODUCTS:
        return next((depth for depth in _depths(node, scope) if depth >= 0), _UNKNOWN_LENGTH)
    sizes = scope.info(node.sources[0]).sizes
    axes = scope.constant(node.sources[1]) if node.sources[1:] else node.attributes.get("axes", ())
    if axes is None or not sizes:
        return VERY_LONG_SUM
    if not np.size(axes) and not node.attributes.get("noop_with_empty_axes"):
        axes = range(len(sizes))
    summed = [sizes[int(axis) % len(sizes)] for axis in np.ravel(axes)]
    length = math.prod(VERY_LONG_SUM if size < 0 else size for size in summed)
    # Any running sum counts as long, since splines divide by the differences of short ones.
    return max(length, LONG_SUM) if node.op == "CumSum" else length


def _is_guarded_exp(node: Node, scope: Scope) -> bool:
    """Whether a node is the exponential of x - max(x), -|x| or min(x, 0), and so at most 1."""
    guard = scope.producer(node.sources[0]) if main_op(node) == "Exp" else None
    if not guard:
        return False
    if guard.op in ("Neg", "Sub"):
        negated = origin(guard.sources[-1], scope, ops.DATA_MOVEMENT - {"Concat"})
        expected = ("Abs", "Relu") if guard.op == "Neg" else ("Max", "ReduceMax")
        return producer_op(negated, scope) in expected
    found = elementwise.native(guard, scope)
    bounds = elementwise.clip_bounds(found[1]) if found else None
    return bounds is not None and bounds[1] <= 0


def _safe_length(name: str, scope: Scope) -> float:
    """How long a sum may be if this tensor weights its terms, as attention's weights do."""
    node = scope.producer(name)
    while node and node.op in ops.SELECTIONS:
        live = live_operands(node, scope)
        node = scope.producer(live[0]) if len(live) == 1 else None
    if node and node.op == "Exp" and _is_guarded_exp(node, scope):
        return 65504  # FP16 can hold the sum of this many values up to 1
    return math.inf if node and node.op == "Softmax" else 0


class Estimates(ForwardAnalysis[TensorEstimate]):
    """The estimate for each tensor of a model, and the nodes that are `layers`."""

    def __init__(self, root: Scope) -> None:
        super().__init__()
        self.layers: set[Node] = set()
        self.run(root)

    def of(self, name: str, scope: Scope) -> TensorEstimate:
        if name not in self.facts:
            value = scope.constant(name)
            self.facts[name] = TensorEstimate(is_raw=True) if value is None else _of_constant(value)
        return self.facts[name]

    def of_operands(self, node: Node, scope: Scope) -> list[TensorEstimate]:
        return [self.of(name, scope) for name in operands(node, scope)]

    def of_live_operands(self, node: Node, scope: Scope) -> list[TensorEstimate]:
        return [self.of(name, scope) for name in live_operands(node, scope)]

    def join(self, earlier: TensorEstimate | None, result: TensorEstimate | None) -> TensorEstimate:
        return result if result and (not earlier or result.is_large) else TensorEstimate()

    def visit(self, node: Node, scope: Scope) -> None:
        if scope.subgraphs(node) or node.op == "Constant":
            return
        if not node.sources or scope.constant(node.output) is None:
            estimate = replace(self._result(node, scope), terms=self._terms(node, scope))
            self.facts.update(dict.fromkeys(node.proto.output, estimate))
            if node.op == "TopK":
                self.facts[node.proto.output[-1]] = TensorEstimate(
                    _UNKNOWN_LENGTH, is_position=True
                )

    def _is_layer(self, node: Node, scope: Scope) -> bool:
        """A matrix product of short vectors, of positions or of exponentials is not a layer."""
        if walk.is_plugin(node.proto):
            return not main_op(node)
        if node.op not in ops.MATRIX_PRODUCTS:
            return not (node.op in _LINEAR | _CURVES or elementwise.is_pointwise(node, scope))
        if any(0 < depth <= _MAX_COORDINATES for depth in _depths(node, scope)):
            return False
        if any(scope.stored(name) and scope.info(name).rank != 1 for name in node.sources):
            return True
        inputs = [self.of(name, scope) for name in node.sources]
        return not any(e.is_position or e.exp == Exp.OVERFLOWS for e in inputs)

    def divides_sum(self, node: Node, scope: Scope) -> bool:
        """Whether a node divides by a long sum, or divides a long sum by a count or a norm."""
        op, live = main_op(node), self.of_live_operands(node, scope)
        if not any(e.is_long_sum for e in live) or op in ops.SELECTIONS:
            return False
        if op == "Div" and len(live) == 2:
            is_norm = live[1].is_long_sum or live[1].moment > 0 or live[1].is_large
            return is_norm or live[0].terms >= VERY_LONG_SUM
        if op in ops.PRODUCTS or (len(live) > 1 and (op == "Mul" or walk.is_plugin(node.proto))):
            return len(live) > 1 and any(e.terms <= 1 / LONG_SUM for e in live)
        inputs = self.of_operands(node, scope)
        by_count = op == "Div" and len(inputs) == 2 and inputs[1].magnitude >= LONG_SUM
        return by_count or bool(factor(node, scope).max(initial=0) <= 1 / LONG_SUM)

    def _terms(self, node: Node, scope: Scope) -> float:
        op, names, live = main_op(node), operands(node, scope), live_operands(node, scope)
        terms = [self.of(name, scope).terms for name in live]
        if not live or not is_float(scope.dtype(node.output)):
            return 1
        if op == "Div" and scope.is_static(names[0]):
            return 1 / terms[0]
        if self.divides_sum(node, scope):
            return 1
        if op in ops.TOTALS or (op in ops.MATRIX_PRODUCTS and len(live) >= min(len(names), 2)):
            total = _sum_length(node, scope) * math.prod(terms)
            return 1 if any(total < _safe_length(name, scope) for name in live) else max(total, 1)
        if (exponent := power(node, scope)) is not None or op == "ReduceL2":
            return 1 / terms[0] if (exponent or 0) < 0 else terms[0]
        return max(terms) if op in _LINEAR else 1

    def _result(self, node: Node, scope: Scope) -> TensorEstimate:
        op = main_op(node)
        if op in _INDICES:
            source = self.of(node.sources[0], scope)
            exp = source.exp if op == "CumSum" else Exp.NONE
            return TensorEstimate(_UNKNOWN_LENGTH, source.is_raw, is_position=True, exp=exp)
        if op in ops.SHAPE_READERS:
            return TensorEstimate(_UNKNOWN_LENGTH, is_raw=True)
        if self._is_layer(node, scope):
            self.layers.add(node)
            # The weights tell the magnitude only in a first layer, as with Fourier features.
            is_first = op in ("Gemm", "MatMul") and self.of(node.sources[0], scope).is_raw
            return TensorEstimate(
                magnitude=max(self.of(node.sources[1], scope).magnitude, 1) if is_first else 1,
                is_raw=all(map(scope.is_static, node.sources)),
                moment=(2 if power(node, scope) == 2 else 1) if _averages(node, scope) else 0,
                exp=Exp.UNDERFLOWS if op == "Softmax" else Exp.NONE,
            )
        inputs, live = self.of_operands(node, scope), self.of_live_operands(node, scope)
        is_embedding = op == "Gather" and not live and not scope.is_static(node.output)
        return TensorEstimate(
            magnitude=_magnitude(node, scope, [e.magnitude for e in inputs]),
            is_raw=all(e.is_raw for e in inputs) and not is_embedding,
            is_position=_is_position(node, inputs),
            moment=_moment(node, scope, live),
            exp=_exp(node, scope, inputs) if live else Exp.NONE,
        )


def _magnitude(node: Node, scope: Scope, inputs: list[float]) -> float:
    if walk.is_plugin(node.proto):
        plugin = traits(node)
        return 1 if plugin.squashes else max(inputs) * max(map(abs, plugin.factors), default=1)
    if node.op == "Mul" or node.op in ops.PRODUCTS:
        return math.prod(inputs[:2])
    if node.op == "Div":
        divisor = scope.constant(node.sources[1])
        if divisor is None or not divisor.any():
            return inputs[0]
        return inputs[0] / float(np.abs(divisor[divisor != 0]).min())
    return max(inputs) if node.op in _LINEAR else 1


def _is_position(node: Node, inputs: list[TensorEstimate]) -> bool:
    op = main_op(node)
    if op in ops.ROUNDINGS and inputs[0].is_large:
        return True
    if walk.is_plugin(node.proto):  # any of its other inputs may be added to the result
        return any(e.is_position for e in (inputs if op in _LINEAR else inputs[1:]))
    if op == "Div":
        return inputs[0].is_position and inputs[1].is_raw
    if op == "Mul":  # a position times an activation is an activation
        return any(a.is_raw and b.is_position for a, b in zip(inputs, inputs[::-1], strict=True))
    return op in _LINEAR | ops.PRODUCTS and any(e.is_position for e in inputs)


def _moment(node: Node, scope: Scope, live: list[TensorEstimate]) -> int:
    if node.op in ops.SUMS:
        return 1
    if not live or not all(e.moment for e in live):
        return 0
    is_product = power(node, scope) == 2 or (node.op in ("Div", "Mul") and len(live) == 2)
    return 2 if is_product else max(e.moment for e in live)


def _exp(node: Node, scope: Scope, inputs: list[TensorEstimate]) -> Exp:
    op, kinds, exponent = main_op(node), [e.exp for e in inputs], power(node, scope) or 0
    if op in ("Sigmoid", "Softplus") or _is_guarded_exp(node, scope):
        return Exp.UNDERFLOWS
    if op in ("Cosh", "Exp", "Sinh") or (op == "Pow" and scope.is_static(node.sources[0])):
        return Exp.OVERFLOWS
    if (op == "Div" and kinds[-1] == Exp.OVERFLOWS) or exponent < 0:
        return Exp.DIVIDED_BY_OVERFLOW if Exp.OVERFLOWS in kinds else Exp.NONE
    if op == "Mul" and {Exp.OVERFLOWS, Exp.DIVIDED_BY_OVERFLOW} == set(kinds):
        return Exp.UNDERFLOWS
    if not (op in _LINEAR | ops.PRODUCTS or exponent > 1):
        return Exp.NONE
    # A tiny value stays tiny if it is scaled or gets an epsilon. 1 - p is tiny where p is near 1.
    scales = op in ("Div", "Mul", "Pow") or (op == "Sub" and scope.is_static(node.sources[0]))
    stays_tiny = all(e.exp or (e.is_raw and (scales or e.magnitude < 1e-3)) for e in inputs)
    return max(kinds) if stays_tiny or Exp.OVERFLOWS in kinds else Exp.NONE
