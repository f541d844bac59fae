"""Reads what a node normalises, and by which statistic.

Spelled-out norms are read by algebra, not by their node lists. Whatever a tensor is multiplied or
divided by is brought to the form  gain * max(squares + epsilon, floor) ^ power,  where `squares`
is a sum or a mean of squares. A node that does not keep that form ends the attempt.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.symbolic import Symbols

NATIVE = ("InstanceNormalization", "GroupNormalization", "LayerNormalization", "RMSNormalization")
REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceL2", "ReduceSumSquare", "GlobalAveragePool")
_DEEPEST = 24

Form = Literal["centred", "rms", "l2", "response"]


@dataclass(frozen=True)
class Statistic:
    """`nodes`, whose last gives the result, normalise `entry` over `axes`.

    The result is then multiplied by `gain`, and by the tensors in `factors`. For "response" it is
    x * n, which still lacks its x. A native node's own scale and bias are not in here.
    """

    nodes: Sequence[Node]
    entry: str
    axes: tuple[int, ...]
    form: Form
    epsilon: float
    gain: float = 1.0
    factors: tuple[str, ...] = ()


class _Deviation(NamedTuple):
    """A tensor, less its mean over `axes` if there are any."""

    entry: str
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Spread:
    """gain * max(squares + epsilon, floor) ^ power"""

    of: _Deviation
    axes: tuple[int, ...]
    summed: bool
    power: float = 1.0
    gain: float = 1.0
    epsilon: float = 0.0
    floor: float = 0.0

    def raised(self, power: float) -> "_Spread | None":
        within = abs(power) <= 2 and 1e-30 < self.gain < 1e30
        return replace(self, power=self.power * power, gain=self.gain**power) if within else None


def reduced_axes(node: Node, scope: Scope) -> tuple[int, ...] | None:
    """Those of a reduction, counted from the front."""
    rank = scope.info(node.sources[0]).rank
    if not rank:
        return None
    if node.op == "GlobalAveragePool":
        return tuple(range(2, rank))
    axes = scope.constant(node.sources[1]) if node.sources[1:] else node.attributes.get("axes")
    return None if axes is None else tuple(sorted({int(axis) % rank for axis in axes})) or None


def changes_nothing(node: Node, scope: Scope) -> bool:
    if node.op not in ("Identity", "Cast", "CastLike"):
        return False
    return scope.info(node.sources[0]).dtype == scope.info(node.output).dtype != ""


class _Reading:
    """One attempt. `nodes` gathers all that it looks at, so any failure must end it."""

    def __init__(self, symbols: Symbols, lengths: Sequence[object]) -> None:
        """`lengths` is the shape of the result."""
        self.symbols, self.scope, self.lengths = symbols, symbols.scope, lengths
        self.nodes: set[Node] = set()

    def _origin(self, name: str) -> str:
        while (node := self.scope.producer(name)) and changes_nothing(node, self.scope):
            if not self.scope.sole_reader(name) or len(self.nodes) > 4 * _DEEPEST:
                break
            self.nodes.add(node)
            name = node.sources[0]
        return name

    def _restored(self, node: Node) -> Node | None:
        """The reduction whose dropped dimensions `node` puts back."""
        source = self.scope.producer(node.sources[0])
        axes = source and source.op in REDUCTIONS and reduced_axes(source, self.scope)
        if not source or not axes:
            return None
        shape = self.symbols.shape(source.sources[0]) or ()
        kept = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
        return source if self.symbols.shape(node.output) == kept else None

    def _made_by(self, name: str, *ops: str) -> Node | None:
        node = self.scope.producer(self._origin(name))
        if node and node.op in ("Reshape", "Unsqueeze"):
            source = self._restored(node)
        else:
            source = node if node and node.attributes.get("keepdims", 1) else None
        if not node or not source or source.op not in ops:
            return None
        self.nodes |= {node, source}
        return source

    def _number(self, name: str) -> float | None:
        value = self.scope.constant(name)
        return float(value.item()) if value is not None and value.size == 1 else None

    def _with_number(self, node: Node) -> tuple[str, float] | None:
        """The other input of a node that has two, one of them a number."""
        if len(node.sources) != 2:
            return None
        for name, other in (node.sources, node.sources[::-1]):
            if (number := self._number(other)) is not None:
                return name, number
        return None

    def _mean(self, name: str) -> _Deviation | None:
        """The tensor of which `name` is a mean, and the axes."""
        if node := self._made_by(name, "Expand"):
            name = node.sources[0]
        node = self._made_by(name, "ReduceMean", "GlobalAveragePool")
        axes = node and reduced_axes(node, self.scope)
        return _Deviation(self._origin(node.sources[0]), axes) if node and axes else None

    def _deviation(self, name: str) -> _Deviation:
        name = self._origin(name)
        node, trial = self.scope.producer(name), _Reading(self.symbols, self.lengths)
        if node and node.op == "Sub" and (mean := trial._mean(node.sources[1])):
            if mean.entry == trial._origin(node.sources[0]):
                self.nodes |= {node, *trial.nodes}
                return mean
        return _Deviation(name)

    def _root(self, name: str) -> str | None:
        """What `name` is the square of."""
        node = self._made_by(name, "Pow", "Mul")
        if not node:
            return None
        base, other = node.sources
        if not (self._number(other) == 2 if node.op == "Pow" else base == other):
            return None
        return absolute.sources[0] if (absolute := self._made_by(base, "Abs")) else base

    def _squares(self, node: Node) -> _Spread | None:
        axes = reduced_axes(node, self.scope)
        squares_itself = node.op in ("ReduceL2", "ReduceSumSquare")
        root = node.sources[0] if squares_itself else self._root(node.sources[0])
        if not axes or not root:
            return None
        summed = node.op not in ("ReduceMean", "GlobalAveragePool")
        return _Spread(self._deviation(root), axes, summed, 0.5 if node.op == "ReduceL2" else 1.0)

    def _moments(self, node: Node, depth: int) -> _Spread | None:
        """E[x^2] - E[x]^2"""
        squares, root = self.spread(node.sources[0], depth), self._root(node.sources[1])
        mean = self._mean(root) if root else None
        if mean and squares == _Spread(_Deviation(mean.entry), mean.axes, summed=False):
            return _Spread(mean, mean.axes, summed=False)
        return None

    def _operation(self, node: Node) -> tuple[str, str, float] | None:
        """A node as (its input, what it does, by which number)."""
        x, *others = node.sources
        if node.op in ("Sqrt", "Reciprocal", "Expand"):
            return x, "Pow", {"Sqrt": 0.5, "Reciprocal": -1.0, "Expand": 1.0}[node.op]
        if node.op == "Relu":
            return x, "Max", 0.0
        if node.op == "Clip":
            names = [*node.proto.input[1:], "", ""]
            lo = self._number(names[0]) if names[0] else node.attributes.get("min")
            hi = self._number(names[1]) if names[1] else node.attributes.get("max", math.inf)
            return (x, "Max", lo) if lo is not None and hi is not None and hi > 3e38 else None
        if not (found := self._with_number(node)):
            return None
        if node.op in ("Pow", "Div") and found[0] != x:
            return (others[0], "Over", found[1]) if node.op == "Div" else None
        return found[0], node.op, found[1]

    def spread(self, name: str, depth: int = _DEEPEST) -> _Spread | None:
        steps = ("Add", "Clip", "Div", "Expand", "Max", "Mul", "Pow", "Reciprocal", "Relu", "Sqrt")
        node = self._made_by(name, *REDUCTIONS, "Sub", *steps) if depth else None
        if not node:
            return None
        if node.op in REDUCTIONS:
            return self._squares(node)
        if node.op == "Sub":
            return self._moments(node, depth - 1)
        operation = self._operation(node)
        inner = self.spread(operation[0], depth - 1) if operation else None
        return _applied(inner, *operation[1:]) if operation and inner else None

    def _numerator(self, name: str, entry: str) -> tuple[_Deviation, tuple[str, ...]]:
        """With the constant that may multiply it first, as in  w * (x - mean) / std."""
        node = self.scope.producer(name)
        if node and node.op == "Mul" and name != entry:
            for data, factor in (node.sources, node.sources[::-1]):
                if self.scope.constant(factor) is not None:
                    self.nodes.add(node)
                    return self._deviation(data), (factor,)
        return self._deviation(name), ()

    def _count(self, axes: Sequence[int]) -> int | None:
        known = [n for axis, n in enumerate(self.lengths) if axis in axes and isinstance(n, int)]
        return math.prod(known) if len(known) == len(axes) else None

    def normalisation(self, node: Node, data: str, by: str) -> Statistic | None:
        spread = self.spread(by)
        spread = spread.raised(-1) if spread and node.op == "Div" else spread
        if not spread or spread.power != -0.5 or spread.of.axes not in ((), spread.axes):
            return None
        numerator, factors = self._numerator(data, spread.of.entry)
        if numerator != spread.of or (spread.floor and numerator.axes):
            return None
        # A floor needs the sum of squares, and an epsilon their mean.
        count = self._count(spread.axes) if spread.summed != bool(spread.floor) else 1
        if not count:
            return None
        form: Form = "centred" if numerator.axes else "rms"
        epsilon, gain = spread.epsilon / count, spread.gain / math.sqrt(count)
        if spread.floor:
            form, epsilon, gain = "l2", math.sqrt(spread.floor * count), gain * count
        found = self._in_order(node)
        return Statistic(found, numerator.entry, spread.axes, form, epsilon, gain, factors)

    def response(self, node: Node, data: str, by: str) -> Statistic | None:
        """x * (g / (mean(g) + epsilon)), where g is x's L2 norm."""
        ratio = self._made_by(by, "Div")
        total = ratio and self._made_by(ratio.sources[1], "Add")
        added = total and self._with_number(total)
        mean = self._mean(added[0]) if added else None
        if not (ratio and added and mean) or mean.entry != self._origin(ratio.sources[0]):
            return None
        spread = self.spread(mean.entry)
        if not spread or spread != _Spread(spread.of, spread.axes, summed=True, power=0.5):
            return None
        numerator, factors = self._numerator(data, spread.of.entry)
        every = sorted([0, *spread.axes, *mean.axes]) == list(range(len(self.lengths)))
        if numerator != spread.of or numerator.axes or len(mean.axes) > 1 or not every:
            return None
        found = self._in_order(node)
        return Statistic(found, numerator.entry, spread.axes, "response", added[1], 1.0, factors)

    def _in_order(self, last: Node) -> list[Node]:
        return [*sorted(self.nodes, key=lambda node: node.index), last]


def _applied(spread: _Spread, op: str, number: float) -> _Spread | None:
    if op == "Pow":
        return spread.raised(number)
    if number == 0 and op in ("Add", "Max"):
        return spread
    if not 0 < number < math.inf or not 1e-30 < spread.gain < 1e30:
        return None
    if op == "Over":
        inverse = spread.raised(-1)
        return inverse and replace(inverse, gain=inverse.gain * number)
    if op in ("Mul", "Div"):
        return replace(spread, gain=spread.gain * (number if op == "Mul" else 1 / number))
    if op == "Add" and spread.power == 1 and not spread.floor:
        return replace(spread, epsilon=spread.epsilon + number / spread.gain)
    if op == "Max" and spread.power in (0.5, 1) and not (spread.epsilon or spread.floor):
        return replace(spread, floor=(number / spread.gain) ** (1 / spread.power))
    return None


def _native(node: Node, rank: int) -> Statistic:
    first = 2 if node.op in NATIVE[:2] else node.attributes.get("axis", -1) % rank
    form: Form = "rms" if node.op == "RMSNormalization" else "centred"
    epsilon = float(node.attributes.get("epsilon", 1e-5))
    return Statistic([node], node.sources[0], tuple(range(first, rank)), form, epsilon)


def read(node: Node, symbols: Symbols) -> Statistic | None:
    """The normalisation that `node` finishes."""
    if not (lengths := symbols.shape(node.output)):
        return None
    if node.op in NATIVE:
        return _native(node, len(lengths))
    if node.op == "Div":
        return _Reading(symbols, lengths).normalisation(node, *node.sources)
    for data, by in (node.sources, node.sources[::-1]) if node.op == "Mul" else ():
        for attempt in (_Reading.normalisation, _Reading.response):
            if found := attempt(_Reading(symbols, lengths), node, data, by):
                return found
    return None
