"""Estimates, with no data, what each value of a model is: how large, and made of what.

A *layer* mixes many values, as a convolution or a fused normalisation does. Its result is an
ordinary activation, whose relative error is all that matters. Other operators pass roles on.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from trt_fancy.graph import walk
from trt_fancy.graph.ops import categories, elementwise
from trt_fancy.graph.ops.einsum import equation_of
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.precision import operators as ops
from trt_fancy_plugins.io.tensors import is_float

LARGE = 16.0
"""From here up, FP16 keeps less than two decimal places."""

LONG = 256
"""A sum of this many values of a few hundred leaves the range of FP16."""

VAST = 4096
"""A sum of this many ordinary activations can leave it."""

_EXTENT = 1024.0  # stands for a length that is not known
_MOST_SHARES = 65504  # FP16 holds the sum of this many values up to 1
_GEOMETRY = 4  # a product of vectors up to this long is a change of coordinates, not a layer
_INDICES = {"ArgMax", "ArgMin", "CumSum", "NonMaxSuppression", "NonZero", "Range"}
_LINEAR = (
    categories.SELECTIONS
    | categories.ARITHMETIC
    | categories.SUMS
    | categories.ROUNDINGS
    | {"AffineGrid", "Resize"}
)
_CURVES = {"Acos", "Asin", "Atan", "Cosh", "ReduceL2", "ReduceSumSquare", "Sinh", "Tan"}


class Tail(IntEnum):
    """How a value made of exponentials leaves the range of FP16."""

    NONE = 0
    VANISHES = 1
    INVERSE = 2
    """It is divided by one that overflows."""
    OVERFLOWS = 3


@dataclass(frozen=True)
class Role:
    """The default is an ordinary activation.

    size: its magnitude, where that of an activation or an input is 1.
    given: it comes from inputs and constants through no layer, so nothing has rounded it yet.
    position: it is measured from an origin, like an index or a running sum.
    moment: 1 for a mean and for what is made of means alone, and 2 for a product of those.
    terms: how many activations were added up in it, and not divided since. The reciprocal of a
        long sum has the reciprocal of that.
    """

    size: float = 1.0
    given: bool = False
    position: bool = False
    moment: int = 0
    tail: Tail = Tail.NONE
    terms: float = 1.0

    @property
    def long(self) -> bool:
        """Whether it is a long sum, or the reciprocal of one."""
        return not 1 / LONG < self.terms < LONG

    @property
    def large(self) -> bool:
        return self.size >= LARGE

    @property
    def coordinate(self) -> bool:
        return self.position and self.large


def _of_constant(value: np.ndarray) -> Role:
    """Many different whole or half numbers are a grid that the exporter has folded."""
    finite = value[np.isfinite(value)].astype(np.float64)
    size = float(np.abs(finite).max(initial=0))
    is_grid = size >= LARGE and not (finite % 0.5).any() and len(np.unique(finite)) >= 8
    return Role(size, given=True, position=is_grid)


def _is_mean(node: Node, scope: Scope) -> bool:
    """A reduction, a convolution that only blurs, or a product with one column of shares."""
    if walk.is_plugin(node.proto):
        return ops.traits(node).averages
    if node.op not in ("Conv", "MatMul") or len(node.sources) > 2:
        return node.op in categories.SUMS
    if scope.info(node.sources[1]).sizes[1:2] not in ((), (1,)):
        return False
    kernel = scope.constant(node.sources[1])
    return kernel is not None and bool((kernel >= 0).all())


def _depths(node: Node, scope: Scope) -> list[int]:
    """How many terms a product sums, by the shape of each operand. Negative means not known."""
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
    labels = "".join(terms)
    kept = [label for label in labels if labels.count(label) == 1] if result is None else result
    summed = [sizes.get(label, -1) for label in set(filter(str.isalpha, labels)) - set(kept)]
    return [] if -1 in summed else [math.prod(summed)]


def _is_never_positive(name: str, scope: Scope) -> bool:
    """The usual guards of an exponential: x - max(x), -|x|, and min(x, 0)."""

    def made_by(value: str) -> str:
        while (source := scope.producer(value)) and source.op in ops.MOVES - {"Concat"}:
            value = source.sources[0]
        return source.op if source else ""

    node = scope.producer(name)
    if node and node.op == "Sub":
        return made_by(node.sources[1]) in ("Max", "ReduceMax")
    if node and node.op == "Neg":
        return made_by(node.sources[0]) in ("Abs", "Relu")
    found = elementwise.native(node, scope) if node else None
    bounds = elementwise.clip_bounds(found[1]) if found else None
    return bounds is not None and bounds[1] <= 0


def _length(node: Node, scope: Scope) -> float:
    """How many values a sum or a product adds up for each of its results."""
    if node.op in categories.PRODUCTS:
        return next((depth for depth in _depths(node, scope) if depth >= 0), _EXTENT)
    sizes = scope.info(node.sources[0]).sizes
    axes = scope.constant(node.sources[1]) if node.sources[1:] else node.attributes.get("axes", ())
    if axes is None or not sizes:
        return VAST
    if not np.size(axes) and not node.attributes.get("noop_with_empty_axes"):
        axes = range(len(sizes))
    summed = [sizes[int(axis) % len(sizes)] for axis in np.ravel(axes)]
    return math.prod(VAST if size < 0 else size for size in summed)


def _most_shares(name: str, scope: Scope) -> float:
    """Up to what length a sum is safe if this value weights it, as those of attention do."""
    node = scope.producer(name)
    while node and node.op in categories.SELECTIONS:
        live = live_operands(node, scope)
        node = scope.producer(live[0]) if len(live) == 1 else None
    if node and node.op == "Exp" and _is_never_positive(node.sources[0], scope):
        return _MOST_SHARES
    return math.inf if node and node.op == "Softmax" else 0


def operands(node: Node, scope: Scope) -> list[str]:
    """The inputs that a node's result is made of, without its indices, shapes and conditions."""
    if node.op in categories.CASTS or node.op in ("Clip", "Pad", "Resize"):
        return node.sources[:1]
    if floats := [name for name in node.sources if is_float(scope.info(name).dtype)]:
        return floats
    return node.sources if node.op in categories.ARITHMETIC | {"Concat"} else node.sources[:1]


def live_operands(node: Node, scope: Scope) -> list[str]:
    """Those that depend on more than weights and shapes."""
    return [name for name in operands(node, scope) if not scope.is_static(name)]


def handovers(node: Node, scope: Scope) -> Iterator[tuple[str, str]]:
    """Pairs of names for one value, as it enters, leaves or goes round a node's subgraphs."""
    for child in scope.subgraphs(node):
        inputs, outputs = ([v.name for v in vs] for vs in (child.proto.input, child.proto.output))
        yield from zip(node.proto.input[::-1], inputs[::-1], strict=False)
        # Aligned at the end, because a Loop's body also gives its condition.
        yield from zip(outputs[::-1], node.proto.output[::-1], strict=False)
        if node.op == "Loop":
            yield from zip(outputs, inputs[1:], strict=False)


class Roles:
    def __init__(self, root: Scope) -> None:
        self._known: dict[str, Role] = {}
        self.layers: set[str] = set()
        """The first outputs of the layers."""
        self._visit(root)

    def of(self, name: str, scope: Scope) -> Role:
        if name not in self._known:
            value = scope.constant(name)
            self._known[name] = Role(given=True) if value is None else _of_constant(value)
        return self._known[name]

    def _visit(self, scope: Scope) -> None:
        for node in scope.nodes:
            if children := scope.subgraphs(node):
                self._enter(node, scope, children)
            elif scope.constant(node.output) is None if node.sources else node.op != "Constant":
                role = replace(self._result(node, scope), terms=self._terms(node, scope))
                self._known.update(dict.fromkeys(node.proto.output, role))
                if node.op == "TopK":
                    self._known[node.proto.output[-1]] = Role(_EXTENT, position=True)

    def _enter(self, node: Node, scope: Scope, children: Sequence[Scope]) -> None:
        pairs = list(handovers(node, scope))
        for outer, inner in pairs:
            if outer in node.proto.input:
                self._known[inner] = self.of(outer, scope)
        for child in children:
            self._visit(child)
        for inner, outer in pairs:
            if outer in node.proto.output:
                role = self._known.get(inner, Role())
                self._known[outer] = role if outer not in self._known or role.large else Role()

    def _is_geometry(self, node: Node, scope: Scope) -> bool:
        """Whether a product is arithmetic on coordinates or exponentials, and not a layer."""
        if node.op == "Conv":
            return False
        if any(0 < depth <= _GEOMETRY for depth in _depths(node, scope)):
            return True
        if any(scope.stored(name) and scope.info(name).rank != 1 for name in node.sources):
            return False
        roles = [self.of(name, scope) for name in node.sources]
        return any(role.position or role.tail == Tail.OVERFLOWS for role in roles)

    def _is_layer(self, node: Node, scope: Scope) -> bool:
        if walk.is_plugin(node.proto):
            return not ops.operator(node)
        if node.op in categories.PRODUCTS:
            return not self._is_geometry(node, scope)
        return not (node.op in _LINEAR | _CURVES or elementwise.is_pointwise(node, scope))

    def _projected_size(self, layer: Node, scope: Scope) -> float:
        """Only in a first layer do the weights tell the size, as those of Fourier features do."""
        if layer.op not in ("Gemm", "MatMul") or not self.of(layer.sources[0], scope).given:
            return 1
        return max(self.of(layer.sources[1], scope).size, 1)

    def divides_sum(self, node: Node, scope: Scope) -> bool:
        """Whether it divides by a long sum, or divides one by a count or a norm."""
        op, names = ops.operator(node), operands(node, scope)
        live = [self.of(name, scope) for name in names if not scope.is_static(name)]
        if not any(role.long for role in live) or op in categories.SELECTIONS:
            return False
        if op == "Div" and len(live) == 2:
            return live[1].long or live[1].moment > 0 or live[1].large or live[0].terms >= VAST
        if op in categories.PRODUCTS or (
            len(live) > 1 and (op == "Mul" or walk.is_plugin(node.proto))
        ):
            return len(live) > 1 and any(role.terms <= 1 / LONG for role in live)
        by_shape = op == "Div" and len(names) == 2 and self.of(names[1], scope).size >= LONG
        return by_shape or bool(ops.factor(node, scope).max(initial=0) <= 1 / LONG)

    def _terms(self, node: Node, scope: Scope) -> float:
        op, names = ops.operator(node), operands(node, scope)
        live = [name for name in names if not scope.is_static(name)]
        terms = [self.of(name, scope).terms for name in live]
        if not live or not is_float(scope.info(node.output).dtype) or op == "Conv":
            return 1
        if op == "Div" and scope.is_static(names[0]):
            return 1 / terms[0]
        if self.divides_sum(node, scope):
            return 1
        if op in categories.TOTALS or (
            op in categories.PRODUCTS and len(live) >= min(len(names), 2)
        ):
            total = _length(node, scope) * math.prod(terms)
            return 1 if any(total < _most_shares(name, scope) for name in live) else max(total, 1)
        power = ops.power(node, scope)
        if power is not None or op == "ReduceL2":
            return 1 / terms[0] if (power or 0) < 0 else terms[0]
        return max(terms) if op in _LINEAR else 1

    def _result(self, node: Node, scope: Scope) -> Role:
        op = ops.operator(node)
        if op in _INDICES:
            source = self.of(node.sources[0], scope)
            tail = source.tail if op == "CumSum" else Tail.NONE
            return Role(_EXTENT, source.given, position=True, tail=tail)
        if op in ("Shape", "Size"):
            return Role(_EXTENT, given=True)
        if self._is_layer(node, scope):
            self.layers.add(node.output)
            mean_moment = 2 if ops.power(node, scope) == 2 else 1
            return Role(
                size=self._projected_size(node, scope),
                given=all(map(scope.is_static, node.sources)),
                moment=mean_moment if _is_mean(node, scope) else 0,
                tail=Tail.VANISHES if op == "Softmax" else Tail.NONE,
            )
        names = operands(node, scope)
        roles = [self.of(name, scope) for name in names]
        live = [role for name, role in zip(names, roles, strict=True) if not scope.is_static(name)]
        is_embedding = op == "Gather" and not live and not scope.is_static(node.output)
        return Role(
            size=_size(node, scope, roles),
            given=all(role.given for role in roles) and not is_embedding,
            position=_is_position(node, roles),
            moment=_moment(node, scope, live),
            tail=_tail(node, scope, roles) if live else Tail.NONE,
        )


def _size(node: Node, scope: Scope, roles: list[Role]) -> float:
    op, sizes = ops.operator(node), [role.size for role in roles]
    if walk.is_plugin(node.proto):
        own = ops.traits(node)
        return 1 if own.squashes else max(sizes) * max(map(abs, own.factors), default=1)
    if op == "Mul" or op in categories.PRODUCTS:
        return math.prod(sizes[:2])
    if op == "Div":
        divisor = scope.constant(node.sources[1])
        if divisor is None or not divisor.any():
            return sizes[0]
        return sizes[0] / float(np.abs(divisor[divisor != 0]).min())
    return max(sizes) if op in _LINEAR else 1


def _is_position(node: Node, roles: list[Role]) -> bool:
    op = ops.operator(node)
    if op in categories.ROUNDINGS and roles[0].large:
        return True
    if walk.is_plugin(node.proto):  # any of its other inputs may be added to the result
        return any(role.position for role in (roles if op in _LINEAR else roles[1:]))
    if op == "Div":
        return roles[0].position and roles[1].given
    if op == "Mul":  # scaled by an activation, it is one
        return any(role.position for role in roles) and any(
            role.given and other.position for role, other in zip(roles, roles[::-1], strict=True)
        )
    return op in _LINEAR | categories.PRODUCTS and any(role.position for role in roles)


def _moment(node: Node, scope: Scope, live: list[Role]) -> int:
    if node.op in categories.SUMS:
        return 1
    if not live or not all(role.moment for role in live):
        return 0
    is_product = ops.power(node, scope) == 2 or (node.op in ("Div", "Mul") and len(live) == 2)
    return 2 if is_product else max(role.moment for role in live)


def _tail(node: Node, scope: Scope, roles: list[Role]) -> Tail:
    op, tails = ops.operator(node), [role.tail for role in roles]
    if op in ("Cosh", "Exp", "Sinh") or (op == "Pow" and scope.is_static(node.sources[0])):
        is_guarded = op == "Exp" and _is_never_positive(node.sources[0], scope)
        return Tail.VANISHES if is_guarded else Tail.OVERFLOWS
    if op in ("Sigmoid", "Softplus"):
        return Tail.VANISHES
    power = ops.power(node, scope)
    if (op == "Div" and tails[-1] == Tail.OVERFLOWS) or (power or 0) < 0:
        return Tail.INVERSE if Tail.OVERFLOWS in tails else Tail.NONE
    if op == "Mul" and {Tail.OVERFLOWS, Tail.INVERSE} == set(tails):
        return Tail.VANISHES
    if not (op in _LINEAR | categories.PRODUCTS or (power or 0) > 1):
        return Tail.NONE
    if Tail.OVERFLOWS in tails:
        return Tail.OVERFLOWS
    # What is small stays so when it is scaled, or when no more than an epsilon is added.
    # 1 - p vanishes at the other end.
    scales = op in ("Div", "Mul", "Pow") or (op == "Sub" and scope.is_static(node.sources[0]))
    stays = all(role.tail or (role.given and (scales or role.size < 1e-3)) for role in roles)
    return max(tails) if stays else Tail.NONE
