"""Reads a tensor as the mean or the spread of another, by algebra and not by its node list.

A statistic may be reshaped on its way, since that keeps the order of its values. Wherever it is
broadcast, it must lie along the axes that it was not taken over.
"""

import math
from dataclasses import replace
from typing import NamedTuple, TypeVar

from trt_fancy.families.norm.spread import Spread
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.lengths import Length, product_of
from trt_fancy.graph.shapes.symbolic import Symbols

_MEANS = ("ReduceMean", "GlobalAveragePool")
REDUCTIONS = (*_MEANS, "ReduceSum", "ReduceL2", "ReduceSumSquare")
_RESHAPES = ("Reshape", "Unsqueeze", "Squeeze", "Flatten")
_STEPS = ("Add", "Clip", "Div", "Max", "Mul", "Pow", "Reciprocal", "Relu", "Sqrt")
_MOST_NODES = 96


class Mean(NamedTuple):
    entry: str
    axes: tuple[int, ...]


_Reduced = TypeVar("_Reduced", Mean, Spread)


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


class Reading:
    """One attempt. `nodes` gathers all that it looks at, so any failure must end it."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self.scope = symbols, symbols.scope
        self.nodes: set[Node] = set()

    def _shape(self, name: str) -> tuple[Length, ...]:
        return self.symbols.shape(name) or ()

    def origin(self, name: str) -> str:
        """What `name` is an unchanged copy of."""
        while (node := self.scope.producer(name)) and changes_nothing(node, self.scope):
            if not self.scope.sole_reader(name):
                break
            self.nodes.add(node)
            name = node.sources[0]
        return name

    def made_by(self, name: str, *ops: str) -> Node | None:
        node = self.scope.producer(self.origin(name))
        if not node or node.op not in ops or len(self.nodes) > _MOST_NODES:
            return None
        self.nodes.add(node)
        return node

    def number(self, name: str) -> float | None:
        value = self.scope.constant(name)
        return float(value.item()) if value is not None and value.size == 1 else None

    def with_number(self, node: Node) -> tuple[str, float] | None:
        """The other input of a node that has two, one of them a number."""
        if len(node.sources) != 2:
            return None
        for name, other in (node.sources, node.sources[::-1]):
            if (number := self.number(other)) is not None:
                return name, number
        return None

    def count(self, of: Mean | Spread) -> Length:
        """How many elements go into each value."""
        return product_of(n for axis, n in enumerate(self._shape(of.entry)) if axis in of.axes)

    # Shapes

    def _unflattened(self, of: _Reduced, rank: int) -> _Reduced:
        """As a statistic of the tensor of `rank` whose last axes were merged to take it."""
        own, node, kept = self._shape(of.entry), self.scope.producer(of.entry), of.axes[0]
        if len(own) == rank or not node or node.op not in _RESHAPES:
            return of
        outer = self._shape(node.sources[0])
        if of.axes != tuple(range(kept, len(own))) or outer[:kept] != own[:kept] or rank <= kept:
            return of
        self.nodes.add(node)
        entry, axes = self.origin(node.sources[0]), tuple(range(kept, len(outer)))
        if isinstance(of, Mean):
            return Mean(entry, axes)
        return replace(of, entry=entry, axes=axes)

    def broadcast(self, name: str, of: _Reduced | None) -> _Reduced | None:
        """`of`, which `name` holds, if broadcasting gives each element its own statistic."""
        if not of:
            return None
        own = self._shape(name)
        of = self._unflattened(of, len(own))
        full = self._shape(of.entry)
        pairs = enumerate(zip(own, full, strict=False))
        fits = all(n == whole or (n == 1 and axis in of.axes) for axis, (n, whole) in pairs)
        return of if fits and len(own) == len(full) else None

    def _moved(self, node: Node, of: _Reduced | None) -> _Reduced | None:
        """`of` after an Expand or a Reshape."""
        if of and node.op == "Expand":
            return self.broadcast(node.output, self.broadcast(node.sources[0], of))
        if of:
            kept = [n for axis, n in enumerate(self._shape(of.entry)) if axis not in of.axes]
            return of if product_of(self._shape(node.output)) == product_of(kept) else None
        return None

    # Means

    def _reduction(self, node: Node) -> Mean | None:
        """What a reduction reads. Means and sums may take their axes one after another."""
        axes, source = reduced_axes(node, self.scope), self.origin(node.sources[0])
        inner = self.scope.producer(source)
        if axes and inner and inner.op == node.op in (*_MEANS, "ReduceSum"):
            if inner.attributes.get("keepdims", 1) and self.made_by(source, node.op):
                first = self._reduction(inner)
                return first and Mean(first.entry, tuple(sorted({*axes, *first.axes})))
        return Mean(source, axes) if axes else None

    def _is_count(self, name: str, of: Mean) -> bool:
        cast = self.scope.producer(name)
        if cast and cast.op == "Cast" and self.symbols.values(cast.sources[0]) == [self.count(of)]:
            return True
        return self.number(name) == self.count(of)

    def mean(self, name: str, reductions: tuple[str, ...] = _MEANS) -> Mean | None:
        divides = ["Div"] if reductions == _MEANS else []
        node = self.made_by(name, *reductions, *divides, *_RESHAPES, "Expand")
        if not node:
            return None
        if node.op == "Div":
            total = self.mean(node.sources[0], ("ReduceSum",))
            return total if total and self._is_count(node.sources[1], total) else None
        if node.op in reductions:
            return self._reduction(node)
        return self._moved(node, self.mean(node.sources[0], reductions))

    def deviation(self, name: str) -> Mean:
        """The mean that was subtracted to make `name`. Without one, `name` over no axes."""
        name = self.origin(name)
        node, trial = self.scope.producer(name), Reading(self.symbols)
        if node and node.op == "Sub":
            mean = trial.broadcast(node.sources[1], trial.mean(node.sources[1]))
            if mean and mean.entry == trial.origin(node.sources[0]):
                self.nodes |= {node, *trial.nodes}
                return mean
        return Mean(name, ())

    # Spreads

    def _root(self, name: str) -> str | None:
        """What `name` is the square of."""
        node = self.made_by(name, "Pow", "Mul")
        if not node:
            return None
        base, other = node.sources
        if not (self.number(other) == 2 if node.op == "Pow" else base == other):
            return None
        return absolute.sources[0] if (absolute := self.made_by(base, "Abs")) else base

    def _squares(self, node: Node) -> Spread | None:
        if not (reduced := self._reduction(node)):
            return None
        squares_itself = node.op in ("ReduceL2", "ReduceSumSquare")
        root = reduced.entry if squares_itself else self._root(reduced.entry)
        if not root or self._shape(root) != self._shape(reduced.entry):
            return None
        entry, centred = self.deviation(root)
        if centred not in ((), reduced.axes):
            return None
        power = 0.5 if node.op == "ReduceL2" else 1.0
        return Spread(entry, reduced.axes, bool(centred), node.op not in _MEANS, power)

    def _moments(self, node: Node) -> Spread | None:
        """E[x^2] - E[x]^2"""
        squares, root = self.spread(node.sources[0]), self._root(node.sources[1])
        mean = self.mean(root) if root else None
        if not mean or len({self._shape(name) for name in node.sources}) > 1:
            return None
        plain = Spread(*mean, centred=False, summed=False)
        return replace(plain, centred=True) if squares == plain else None

    def _operation(self, node: Node) -> tuple[str, str, float] | None:
        """A node as (its input, what it does, by which number)."""
        x, *others = node.sources
        if node.op in ("Sqrt", "Reciprocal"):
            return x, "Pow", 0.5 if node.op == "Sqrt" else -1.0
        if node.op == "Relu":
            return x, "Max", 0.0
        if node.op == "Clip":
            names = [*node.proto.input[1:], "", ""]
            lo = self.number(names[0]) if names[0] else node.attributes.get("min")
            hi = self.number(names[1]) if names[1] else node.attributes.get("max", math.inf)
            return (x, "Max", lo) if lo is not None and hi is not None and hi > 3e38 else None
        if not (found := self.with_number(node)):
            return None
        if node.op in ("Pow", "Div") and found[0] != x:
            return (others[0], "Over", found[1]) if node.op == "Div" else None
        return found[0], node.op, found[1]

    def spread(self, name: str) -> Spread | None:
        node = self.made_by(name, *REDUCTIONS, "Sub", *_STEPS, *_RESHAPES, "Expand")
        if not node:
            return None
        if node.op in REDUCTIONS:
            return self._squares(node)
        if node.op == "Sub":
            return self._moments(node)
        if node.op not in _STEPS:
            return self._moved(node, self.spread(node.sources[0]))
        operation = self._operation(node)
        inner = self.spread(operation[0]) if operation else None
        return inner.applied(*operation[1:]) if operation and inner else None
