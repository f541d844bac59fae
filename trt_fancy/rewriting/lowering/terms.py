"""Arithmetic on sizes and coordinates that is written once, for fixed and for dynamic shapes.

What is known is worked out at once, in 64 bits. The rest becomes nodes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import numpy as np

from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.derived import Declined, Derived, known_shape
from trt_fancy_plugins.io.tensors import is_float, numpy_type

_RANGE_OPSET = 11
_NEUTRAL = {("Add", 0), ("Sub", 0), ("Mul", 1), ("Div", 1)}
_FOLDS: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Less": np.less, "Where": np.where},
    **{"Abs": np.abs, "Floor": np.floor, "Ceil": np.ceil},
    "Div": lambda a, b: a / b if np.result_type(a, b).kind == "f" else a // b,
    "Unsqueeze": lambda a, axes: np.expand_dims(a, tuple(axes)),
    "ReduceSum": lambda a, axes: a.sum(tuple(axes), keepdims=True),
}


@dataclass(frozen=True, eq=False)
class Term:
    """The name of a tensor, or a value. Both operands of an operator are floats, or integers."""

    out: "TermBuilder"
    value: str | np.ndarray

    def _apply(self, op: str, other: "Term | float", is_reflected: bool = False) -> "Term":
        if type(other) is int and (op, other) in _NEUTRAL and not is_reflected:
            return self
        return self.out.op(op, *((other, self) if is_reflected else (self, other)))

    __add__ = __radd__ = partialmethod(_apply, "Add")
    __mul__ = __rmul__ = partialmethod(_apply, "Mul")
    __truediv__ = __floordiv__ = partialmethod(_apply, "Div")
    __sub__ = partialmethod(_apply, "Sub")
    __rsub__ = partialmethod(_apply, "Sub", is_reflected=True)
    __lt__ = partialmethod(_apply, "Less")
    __gt__ = partialmethod(_apply, "Less", is_reflected=True)

    def at_least(self, bound: "Term | float") -> "Term":
        """Max takes integers only from opset 12 on."""
        return self.out.op("Where", self < bound, bound, self)

    def at_most(self, bound: "Term | float") -> "Term":
        return self.out.op("Where", self > bound, bound, self)

    def followed_by(self, count: int, rank: int = 1) -> "Term":
        """A tensor of that rank with `count` more axes of size 1 at its end."""
        return self.out.op("Unsqueeze", self, axes=[*range(rank, rank + count)]) if count else self

    def cast(self, dtype: str) -> "Term":
        if isinstance(self.value, str):
            return self.out.op("Cast", self, to=onnx_type(dtype))
        return Term(self.out, self.value.astype(np.float64 if is_float(dtype) else dtype))

    def real(self) -> "Term":
        return self.cast(self.out.real)

    def in_graph(self) -> "Term":
        """The same value, but what is made from it is not stored, since that would be large."""
        return Term(self.out, self.out.name(self))


Operand = Term | str | float | Sequence[float]
Size = int | Term
"""A fixed length, or an INT64 scalar. Python's arithmetic serves for both."""


class TermBuilder(Derived):
    """Makes the nodes that stand for `node`.

    dtype: the type of the node's first input. real: that of the arithmetic, FP32 or wider.
    """

    def __init__(self, node: Node, scope: Scope, needs_floats: bool = True) -> None:
        super().__init__(node, scope)
        self.dtype = scope.dtype(node.input(0))
        if needs_floats and not is_float(self.dtype):
            raise Declined(f"its input is of type {self.dtype or 'unknown'}, and not of floats")
        self.real = "float64" if self.dtype == "float64" else "float32"

    def like_input(self, value: Any) -> Term:
        """A constant of the node's own type."""
        return self.term(self.constant(value, numpy_type(self.dtype)))

    def term(self, value: Operand) -> Term:
        if isinstance(value, Term):
            return value
        return Term(self, value if isinstance(value, str) else np.asarray(value))

    def name(self, operand: Operand) -> str:
        if isinstance(value := self.term(operand).value, str):
            return value
        dtype = numpy_type(self.real) if value.dtype.kind == "f" else value.dtype
        return self.constant(value, dtype)

    def op(self, op_type: str, *operands: Operand, **arguments: Any) -> Term:
        values = [self.term(operand).value for operand in operands]
        if op_type in _FOLDS and not any(isinstance(value, str) for value in values):
            return Term(self, np.asarray(_FOLDS[op_type](*values, **arguments)))
        return Term(self, self.emit(op_type, *map(self.name, operands), **arguments))

    def typed(self, name: str, dtype: str) -> Term:
        """One of the node's inputs, in that type."""
        return self.term(name) if self.scope.dtype(name) == dtype else self.term(name).cast(dtype)

    def narrowed(self, term: Term) -> Term:
        """The result of arithmetic, in the node's own type."""
        return term if self.dtype == self.real else term.in_graph().cast(self.dtype)

    def elements(self, name: str, count: int, first: int = 0) -> list[Term]:
        """The scalars in a vector of `count` numbers, from the one at `first` on."""
        known = self.scope.values(name) or [None] * count
        return [
            self.term(n) if isinstance(n, int | float) else self.op("Gather", name, index)
            for index, n in list(enumerate(known))[first:]
        ]

    def size(self, name: str, axis: int) -> Term:
        if (shape := self.scope.shape(name)) and isinstance(length := shape[axis], int):
            return self.term(length)
        return self.op("Gather", self.op("Shape", name), axis)

    def sizes(self, name: str) -> list[Size]:
        lengths = enumerate(known_shape(name, self.scope))
        return [n if isinstance(n, int) else self.size(name, axis) for axis, n in lengths]

    def vector(self, *sizes: Size) -> Term:
        parts = [self.term(size).followed_by(1, rank=0) for size in sizes]
        if any(isinstance(part.value, str) for part in parts):
            return self.op("Concat", *parts, axis=0)
        return Term(self, np.concatenate([part.value for part in parts]))

    def reshape(self, data: Operand, *sizes: Size) -> Term:
        """From opset 14 on, a size of 0 means an empty axis, unless another size is -1."""
        literal: Any = {"allowzero": 1} if self.opset >= 14 and -1 not in sizes else {}
        return self.op("Reshape", data, self.vector(*sizes), **literal)

    def transpose(self, data: Operand, *order: int) -> Term:
        is_same = list(order) == sorted(order)
        return self.term(data) if is_same else self.op("Transpose", data, perm=list(order))

    def move_axis(self, data: Operand, rank: int, source: int, target: int) -> Term:
        order = [axis for axis in range(rank) if axis != source]
        return self.transpose(data, *order[:target], source, *order[target:])

    def slice(self, data: Operand, axis: int, start: Size, end: Size) -> Term:
        return self.op("Slice", data, self.vector(start), self.vector(end), axes=[axis])

    def pad(
        self, data: Operand, after: Sequence[Size], before: Sequence[Size] = (), fill: float = 0
    ) -> Term:
        """`after` has a size for each axis. `before` is for the first axes."""
        pads = [*before, *[0] * (len(after) - len(before)), *after]
        if not any(pads):
            return self.term(data)
        return self.op("Pad", data, self.vector(*pads), *([self.like_input(fill)] if fill else []))

    def fit(
        self, data: Operand, sizes: Sequence[Size], axis: int, size: Size, fill: float = 0
    ) -> Term:
        """Cuts or pads the end of one axis of a tensor that has these `sizes`."""
        if size == sizes[axis]:
            return self.term(data)
        after, missing = list[Size]([0] * len(sizes)), size - sizes[axis]
        after[axis] = max(missing, 0) if isinstance(missing, int) else self.op("Max", missing, 0)
        padded = self.pad(data, after, fill=fill)
        is_long_enough = isinstance(missing, int) and missing > 0
        return padded if is_long_enough else self.slice(padded, axis, 0, size)

    def count(self, limit: Size) -> Term:
        """The integers from 0 up to `limit`."""
        value = self.term(limit).value
        if isinstance(value, str):
            return self.op("Range", 0, limit, 1)
        return Term(self, np.arange(int(value)))

    def check_countable(self, name: str) -> None:
        """Declines if `count` cannot be given the sizes of that tensor."""
        is_fixed = all(isinstance(n, int) for n in self.scope.shape(name) or [None])
        if self.scope.opset < (9 if is_fixed else _RANGE_OPSET):
            raise Declined(f"that needs opset 9, or opset {_RANGE_OPSET} for dynamic shapes")

    def finish(self, *results: Operand | None) -> bool:
        return self.replace(*("" if result is None else self.name(result) for result in results))


def is_read(name: str, scope: Scope) -> bool:
    return bool(name) and (name in scope.outputs or bool(scope.readers(name)))
