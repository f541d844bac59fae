"""Recognises a tensor as the mean of another, or as a norm's denominator, by algebra.

A statistic may be reshaped on its way, since that keeps the order of its values. Wherever it is
broadcast, it must lie along the axes that were not reduced.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple, TypeVar

from trt_fancy.families.arithmetic import is_copy
from trt_fancy.families.norm.denominator import Denominator
from trt_fancy.graph.ops.categories import MEANS, RESHAPES
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.lengths import Length, product_of

REDUCTIONS = (*MEANS, "ReduceSum", "ReduceL2", "ReduceSumSquare")
_WITH_NUMBER = ("Add", "Clip", "Div", "Max", "Mul", "Pow", "Reciprocal", "Relu", "Sqrt")
_MAX_NODES = 96


class Mean(NamedTuple):
    """The mean of the tensor `entry` over `axes`."""

    entry: str
    axes: tuple[int, ...]


_Reduced = TypeVar("_Reduced", Mean, Denominator)


def reduced_axes(node: Node, scope: Scope) -> tuple[int, ...] | None:
    """Returns the axes of a reduction node, sorted and non-negative."""
    rank = scope.info(node.sources[0]).rank
    if not rank:
        return None
    if node.op == "GlobalAveragePool":
        return tuple(range(2, rank))
    return tuple(sorted({int(axis) % rank for axis in scope.argument(node, "axes") or ()})) or None


class StatisticReader:
    """One attempt to match a statistic, going backwards from a tensor.

    `nodes` collects every node that was visited, so discard the reader after any failure.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.nodes: set[Node] = set()

    def _shape(self, name: str) -> tuple[Length, ...]:
        return self.scope.optimistic.shape(name) or ()

    def origin(self, name: str) -> str:
        """Follows copies back from `name`, and returns the original tensor."""
        while (node := self.scope.producer(name)) and is_copy(node, self.scope):
            if not self.scope.sole_reader(name):
                break
            self.nodes.add(node)
            name = node.sources[0]
        return name

    def made_by(self, name: str, *ops: str) -> Node | None:
        node = self.scope.producer(self.origin(name))
        if not node or node.op not in ops or len(self.nodes) > _MAX_NODES:
            return None
        self.nodes.add(node)
        return node

    def number(self, name: str) -> float | None:
        value = self.scope.constant(name)
        return float(value.item()) if value is not None and value.size == 1 else None

    def with_number(self, node: Node) -> tuple[str, float] | None:
        """Returns the tensor and the number that a binary node combines, if it has a number."""
        if len(node.sources) != 2:
            return None
        for name, other in (node.sources, node.sources[::-1]):
            if (number := self.number(other)) is not None:
                return name, number
        return None

    def count(self, statistic: Mean | Denominator) -> Length:
        """Returns how many elements are reduced into each value of the statistic."""
        sizes = enumerate(self._shape(statistic.entry))
        return product_of(n for axis, n in sizes if axis in statistic.axes)

    # Shapes

    def _unflattened(self, statistic: _Reduced, rank: int) -> _Reduced:
        """Restates a statistic of a flattened tensor as one of the original, which has `rank`."""
        entry, axes = statistic.entry, statistic.axes
        flat, node, kept = self._shape(entry), self.scope.producer(entry), axes[0]
        if len(flat) == rank or not node or node.op not in RESHAPES:
            return statistic
        outer = self._shape(node.sources[0])
        if axes != tuple(range(kept, len(flat))) or outer[:kept] != flat[:kept] or rank <= kept:
            return statistic
        self.nodes.add(node)
        entry, axes = self.origin(node.sources[0]), tuple(range(kept, len(outer)))
        if isinstance(statistic, Mean):
            return Mean(entry, axes)
        return replace(statistic, entry=entry, axes=axes)

    def broadcast(self, name: str, statistic: _Reduced | None) -> _Reduced | None:
        """Returns the statistic in `name` if it broadcasts to the elements that it came from."""
        if not statistic:
            return None
        shape = self._shape(name)
        statistic = self._unflattened(statistic, len(shape))
        full = self._shape(statistic.entry)
        pairs = enumerate(zip(shape, full, strict=False))
        fits = all(n == whole or (n == 1 and axis in statistic.axes) for axis, (n, whole) in pairs)
        return statistic if fits and len(shape) == len(full) else None

    def _reshaped(self, node: Node, statistic: _Reduced | None) -> _Reduced | None:
        """Returns the statistic if it is still intact after `node`, an Expand or a Reshape."""
        if not statistic or node.op == "Expand":
            return self.broadcast(node.output, self.broadcast(node.sources[0], statistic))
        sizes = enumerate(self._shape(statistic.entry))
        kept = product_of(n for axis, n in sizes if axis not in statistic.axes)
        return statistic if product_of(self._shape(node.output)) == kept else None

    # Means

    def _reduction(self, node: Node) -> Mean | None:
        """Returns a reduction's input and axes, merging consecutive means or sums into one."""
        axes, source = reduced_axes(node, self.scope), self.origin(node.sources[0])
        inner = self.scope.producer(source)
        if axes and inner and inner.op == node.op in (*MEANS, "ReduceSum"):
            if inner.attributes.get("keepdims", 1) and self.made_by(source, node.op):
                first = self._reduction(inner)
                return first and Mean(first.entry, tuple(sorted({*axes, *first.axes})))
        return Mean(source, axes) if axes else None

    def _is_count(self, name: str, total: Mean) -> bool:
        cast, count = self.scope.producer(name), self.count(total)
        if cast and cast.op == "Cast" and self.scope.optimistic.values(cast.sources[0]) == [count]:
            return True
        return self.number(name) == count

    def mean(self, name: str, reductions: Collection[str] = MEANS) -> Mean | None:
        divides = ["Div"] if reductions == MEANS else []
        node = self.made_by(name, *reductions, *divides, *RESHAPES, "Expand")
        if not node:
            return None
        if node.op == "Div":
            total = self.mean(node.sources[0], ("ReduceSum",))
            return total if total and self._is_count(node.sources[1], total) else None
        if node.op in reductions:
            return self._reduction(node)
        return self._reshaped(node, self.mean(node.sources[0], reductions))

    def deviation(self, name: str) -> Mean:
        """Returns the mean that was subtracted to produce `name`, or else `name` with no axes."""
        name = self.origin(name)
        node, trial = self.scope.producer(name), StatisticReader(self.scope)
        if node and node.op == "Sub":
            mean = trial.broadcast(node.sources[1], trial.mean(node.sources[1]))
            if mean and mean.entry == trial.origin(node.sources[0]):
                self.nodes |= {node, *trial.nodes}
                return mean
        return Mean(name, ())

    # Denominators

    def _base_of_square(self, name: str) -> str | None:
        """Returns the tensor of which `name` is the square."""
        node = self.made_by(name, "Pow", "Mul")
        if not node:
            return None
        base, other = node.sources
        if not (self.number(other) == 2 if node.op == "Pow" else base == other):
            return None
        return absolute.sources[0] if (absolute := self.made_by(base, "Abs")) else base

    def _squares(self, node: Node) -> Denominator | None:
        if not (reduced := self._reduction(node)):
            return None
        squares_itself = node.op in ("ReduceL2", "ReduceSumSquare")
        root = reduced.entry if squares_itself else self._base_of_square(reduced.entry)
        if not root or self._shape(root) != self._shape(reduced.entry):
            return None
        entry, centred = self.deviation(root)
        if centred not in ((), reduced.axes):
            return None
        power = 0.5 if node.op == "ReduceL2" else 1.0
        return Denominator(entry, reduced.axes, bool(centred), node.op not in MEANS, power)

    def _moments(self, node: Node) -> Denominator | None:
        """Matches a variance that is written as E[x^2] - E[x]^2."""
        squares, root = self.denominator(node.sources[0]), self._base_of_square(node.sources[1])
        mean = self.mean(root) if root else None
        if not mean or len({self._shape(name) for name in node.sources}) > 1:
            return None
        plain = Denominator(*mean, centred=False, summed=False)
        return replace(plain, centred=True) if squares == plain else None

    def _operation(self, node: Node) -> tuple[str, str, float] | None:
        """Returns a node's input, and the operator and number for `Denominator.applied`."""
        x, *others = node.sources
        if node.op in ("Sqrt", "Reciprocal"):
            return x, "Pow", 0.5 if node.op == "Sqrt" else -1.0
        if node.op == "Relu":
            return x, "Max", 0.0
        if node.op == "Clip":
            lo, hi = self.scope.argument(node, "min"), self.scope.argument(node, "max", [math.inf])
            return (x, "Max", lo[0]) if lo and hi and hi[0] > 3e38 else None
        if not (found := self.with_number(node)):
            return None
        if node.op in ("Pow", "Div") and found[0] != x:
            return (others[0], "Over", found[1]) if node.op == "Div" else None
        return found[0], node.op, found[1]

    def denominator(self, name: str) -> Denominator | None:
        node = self.made_by(name, *REDUCTIONS, "Sub", *_WITH_NUMBER, *RESHAPES, "Expand")
        if not node:
            return None
        if node.op in REDUCTIONS:
            return self._squares(node)
        if node.op == "Sub":
            return self._moments(node)
        if node.op not in _WITH_NUMBER:
            return self._reshaped(node, self.denominator(node.sources[0]))
        operation = self._operation(node)
        inner = self.denominator(operation[0]) if operation else None
        return inner.applied(*operation[1:]) if operation and inner else None
