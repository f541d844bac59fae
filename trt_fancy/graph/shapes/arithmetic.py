"""Evaluates shape arithmetic on small arrays whose elements are lengths.

It assumes that a size which is computed from lengths is not negative.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trt_fancy.graph.body import Node
from trt_fancy.graph.shapes import constants, lengths
from trt_fancy.graph.shapes.lengths import Length


def _divide(a: Length, b: Length) -> Length | None:
    """Div rounds toward zero, which is down for a size."""
    if (
        isinstance(b, int)
        and b > 0
        and lengths.least(a) > (-1 if isinstance(a, int) else -math.inf)
    ):
        return a // b
    return lengths.exact_quotient(a, b)


def _remainder(a: Length, b: Length) -> Length | None:
    return a - a // b * b if isinstance(b, int) and b > 0 and lengths.least(a) >= 0 else None


def _greater(a: Length, b: Length) -> bool | None:
    return True if lengths.least(a - b) > 0 else False if lengths.least(b - a) >= 0 else None


def _larger(a: Length, b: Length) -> Length | None:
    return a if lengths.least(a - b) >= 0 else b if lengths.least(b - a) >= 0 else None


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": lambda a: _larger(a, -a),
    "Add": operator.add,
    "Div": _divide,
    "Equal": lambda a, b: True if a == b else False if _greater(a, b) or _greater(b, a) else None,
    "Greater": _greater,
    "Less": lambda a, b: _greater(b, a),
    "Max": _larger,
    "Mod": _remainder,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda test, a, b: a if test else b,
}
_MOVES = "Concat Expand Flatten Gather Identity Reshape Slice Squeeze Transpose Unsqueeze".split()


def _moved(node: Node, inputs: Sequence[np.ndarray], opset: int) -> np.ndarray | None:
    """Runs an operator that only moves elements, on the positions of those in a table."""
    count = len(inputs) if node.op == "Concat" else 1
    if any(value.dtype == object for value in inputs[count:]):
        return None
    table: list[Length] = []
    positions = []
    for value in inputs[:count]:
        positions.append(np.arange(value.size, dtype=np.int64).reshape(value.shape) + len(table))
        table += value.ravel().tolist()
    moved = constants.evaluate(node.proto, [*positions, *inputs[count:]], opset)
    return None if moved is None else np.array(np.array(table, object)[moved], object)


def evaluate(node: Node, inputs: Sequence[np.ndarray], dtype: str, opset: int) -> np.ndarray | None:
    """The node's output as an array of objects, with None for each element that is not known."""
    if node.op in ("Cast", "CastLike"):
        return inputs[0] if dtype != "bool" else None
    if node.op == "ReduceProd" and not node.attributes.get("noop_with_empty_axes"):
        shape = (1,) * node.attributes.get("keepdims", 1)
        is_vector = inputs[0].ndim == 1
        return np.full(shape, lengths.product_of(inputs[0]), object) if is_vector else None
    if node.op in _ARITHMETIC and (node.op != "Max" or len(inputs) == 2):
        apply = np.frompyfunc(_ARITHMETIC[node.op], len(inputs), 1)
        return np.array(apply(*(value.astype(object) for value in inputs)), object)
    return _moved(node, inputs, opset) if node.op in _MOVES else None
