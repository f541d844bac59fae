"""Reads the simple nodes that any family's kernel may absorb: copies, casts, scales and sums."""

from typing import NamedTuple

import numpy as np

from trt_fancy.graph.ops.categories import CASTS
from trt_fancy.graph.scope import Node, Scope

SUMS_AND_PRODUCTS = ("Add", "Sum", "Sub", "Mul", "Div")
Constant = float | np.ndarray


class Arithmetic(NamedTuple):
    """A node as  x * times + plus,  which may then be combined with the run-time tensor `other`.

    sign: that of `other` in a sum. It is 0 if `other` is a factor.
    """

    times: Constant = 1.0
    plus: Constant = 0.0
    other: str | None = None
    sign: float = 0.0


def is_copy(node: Node, scope: Scope) -> bool:
    """Whether the node's output equals its only input, in value and in type."""
    if node.op not in (*CASTS, "Identity", "Sum") or len(node.sources) != 1:
        return False
    return scope.dtype(node.sources[0]) == scope.dtype(node.output) != ""


def read_arithmetic(node: Node, x: str, scope: Scope) -> Arithmetic | None:
    """Returns what `node` does to its input `x`, if that is a copy, a product or a sum."""

    def constant(name: str) -> Constant | None:
        number, value = scope.scalar(name, x), scope.constant(name)
        return number if number is not None or value is None else value.astype(np.float64)

    if is_copy(node, scope) or scope.keeps_shape(node):
        return Arithmetic()
    if node.op == "Neg":
        return Arithmetic(times=-1.0)
    is_first, others = node.sources[0] == x, [name for name in node.sources if name != x]
    if node.op == "Dropout":  # with no training_mode input and no mask output, it does nothing
        is_idle = is_first and len(others) < 2 and not any(node.proto.output[1:])
        return Arithmetic() if is_idle else None
    if node.op not in SUMS_AND_PRODUCTS or len(others) != len(node.sources) - 1:
        return None
    if len(others) == 2:  # a Sum, which may hold a bias and a residual
        for tensor, bias in (others, others[::-1]):
            if constant(tensor) is None and (plus := constant(bias)) is not None:
                return Arithmetic(plus=plus, other=tensor, sign=1.0)
    if len(others) != 1:
        return None
    value = constant(other := others[0])
    if node.op == "Div":
        return Arithmetic(1 / value) if is_first and value is not None and np.all(value) else None
    if node.op == "Mul":
        return Arithmetic(other=other) if value is None else Arithmetic(value)
    times, sign = ((1.0, -1.0) if is_first else (-1.0, 1.0)) if node.op == "Sub" else (1.0, 1.0)
    return Arithmetic(times, 0.0, other, sign) if value is None else Arithmetic(times, sign * value)


def data_readers(name: str, scope: Scope) -> set[Node]:
    """Returns the nodes that read a tensor's values, and not only its shape."""
    return {node for node in scope.readers(name) if not scope.is_static(node.output)}


def sole_data_reader(name: str, scope: Scope) -> Node | None:
    """Returns the only node that reads a tensor's values, unless the tensor is a graph output."""
    readers = data_readers(name, scope)
    return readers.pop() if len(readers) == 1 and name not in scope.outputs else None
