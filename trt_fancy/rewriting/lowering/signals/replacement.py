"""Builds the nodes that replace one node, with sizes that may be known only at run time."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.rules import Lengths
from trt_fancy.rewriting.lowering.derived import Derived
from trt_fancy.rewriting.lowering.rule import Declined
from trt_fancy_plugins.io.tensors import numpy_type

Size = int | str
"""A number, or the name of an INT64 vector with one element."""

_OPERATIONS: dict[str, Any] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.floordiv,
    "Min": min,
    "Max": max,
}


def known_shape(name: str, scope: Scope) -> Lengths:
    if (shape := scope.shape(name)) is None or not scope.dtype(name):
        raise Declined(f"the rank or the type of {name!r} is not known")
    return shape


class SizedBuilder(Derived):
    """Adds the nodes that replace `node`. Needs opset 15."""

    def __init__(self, node: Node, scope: Scope, earlier: Sequence[Node] = ()) -> None:
        """`earlier` are nodes that only lead to `node`, and are replaced with it."""
        super().__init__(node, scope)
        self._earlier, self._last = earlier, ""

    @property
    def dtype(self) -> np.dtype:
        """The type of the node's first input."""
        return numpy_type(self.scope.dtype(self.node.input(0)))

    def constant(self, value: Any, dtype: DTypeLike = np.float32) -> str:
        return super().constant(value, dtype)

    def _add_node(
        self, op_type: str, inputs: list[str], attributes: dict[str, Any], output: str, name: str
    ) -> str:
        self._last = super()._add_node(op_type, inputs, attributes, output, name)
        return self._last

    def finish(self, result: str) -> bool:
        """Removes the node, and gives `result` the name of its output."""
        last = self.scope.producer(
            result if result == self._last else self.emit("Identity", result)
        )
        assert last
        self.scope.remove(*self._earlier, self.node)
        last.set_outputs([self.node.output])
        return True

    def sizes(self, name: str) -> list[Size]:
        """The shape of a tensor of the original graph."""
        return [
            n if isinstance(n, int) else self.emit("Shape", name, start=axis, end=axis + 1)
            for axis, n in enumerate(known_shape(name, self.scope))
        ]

    def vector(self, sizes: Sequence[Size]) -> str:
        if all(isinstance(n, int) for n in sizes):
            return self.constant(sizes, np.int64)
        parts = [n if isinstance(n, str) else self.vector([n]) for n in sizes]
        return self.emit("Concat", *parts, axis=0) if parts[1:] else parts[0]

    def compute(self, op_type: str, a: Size, b: Size) -> Size:
        """Div rounds down, and is only for sizes that are not negative."""
        if isinstance(a, int) and isinstance(b, int):
            return int(_OPERATIONS[op_type](a, b))
        if (op_type, b) in (("Add", 0), ("Sub", 0), ("Mul", 1), ("Div", 1)):
            return a
        return self.emit(op_type, self.vector([a]), self.vector([b]))

    def product(self, sizes: Sequence[Size]) -> Size:
        return reduce(partial(self.compute, "Mul"), sizes or [1])

    def count(self, size: Size) -> str:
        """The vector 0, 1, ... of that length."""
        limit = self.emit("Squeeze", self.vector([size]), axes=[0])
        return self.emit("Range", self.constant(0, np.int64), limit, self.constant(1, np.int64))

    def reshape(self, name: str, sizes: Sequence[Size]) -> str:
        return self.emit("Reshape", name, self.vector(sizes), allowzero=1)

    def transpose(self, name: str, order: Sequence[int]) -> str:
        is_same = list(order) == sorted(order)
        return name if is_same else self.emit("Transpose", name, perm=list(order))

    def move_axis(self, name: str, rank: int, source: int, target: int) -> str:
        order = [axis for axis in range(rank) if axis != source]
        return self.transpose(name, [*order[:target], source, *order[target:]])

    def slice(self, name: str, axis: int, start: Size, end: Size) -> str:
        return self.emit("Slice", name, self.vector([start]), self.vector([end]), axes=[axis])

    def pad(
        self, name: str, after: Sequence[Size], before: Sequence[Size] = (), fill: float = 0
    ) -> str:
        """`after` has a size for each axis. `before` is for the first axes."""
        pads = [*before, *[0] * (len(after) - len(before)), *after]
        if not any(pads):
            return name
        value = [self.constant(fill, self.dtype)] if fill else []
        return self.emit("Pad", name, self.vector(pads), *value)

    def fit(self, name: str, sizes: Sequence[Size], axis: int, size: Size, fill: float = 0) -> str:
        """Cuts or pads the end of one axis of a tensor that has these `sizes`."""
        if size == sizes[axis]:
            return name
        after: list[Size] = [0] * len(sizes)
        after[axis] = self.compute("Max", self.compute("Sub", size, sizes[axis]), 0)
        name = self.pad(name, after, fill=fill)
        is_padded = isinstance(after[axis], int) and after[axis] != 0
        return name if is_padded else self.slice(name, axis, 0, size)
