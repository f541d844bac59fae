"""Operators by what they do to the values that pass through them."""

import numpy as np

from trt_fancy.families.catalogue import family_of
from trt_fancy.families.family import Traits
from trt_fancy.graph import nodes, walk
from trt_fancy.graph.ops import categories
from trt_fancy.graph.scope import Node, Scope

FP32 = "float32"
HALF_TYPES = ("float16", "bfloat16")
INTEGERS = ("int32", "int64")

# TEMPORARY
NARROW, MOVES, NORMS = HALF_TYPES, categories.DATA_MOVEMENT, categories.NORMS


def is_fp32(name: str, scope: Scope) -> bool:
    return scope.info(name).dtype == FP32


def traits(node: Node) -> Traits:
    """Those of a plugin node."""
    op = nodes.op_of(node.proto)
    return family_of(op).traits(op)


def operator(node: Node) -> str:
    """A node's operator. A pointwise plugin goes by the one at its heart."""
    return traits(node).like if walk.is_plugin(node.proto) else node.op


def power(node: Node, scope: Scope) -> float | None:
    """The exponent, if the node raises its input to a power."""
    if walk.is_plugin(node.proto):
        return traits(node).power
    if node.op == "Pow":
        exponent = scope.constant(node.sources[1])
        return float(exponent.item()) if exponent is not None and exponent.size == 1 else None
    if node.op == "Mul" and _are_equal(node.sources[0], node.sources[1], scope):
        return 2
    return {"Sqrt": 0.5, "Reciprocal": -1}.get(node.op)


def _constants(names: list[str], scope: Scope) -> list[np.ndarray]:
    values = (scope.constant(name) for name in names)
    return [np.abs(value.astype(np.float64)) for value in values if value is not None]


def _plugin_terms(node: Node, *terms: str) -> list[str]:
    named = zip(getattr(nodes.op_of(node.proto), "operands", ()), node.sources[1:], strict=False)
    return [name for term, name in named if term in terms]


def factor(node: Node, scope: Scope) -> np.ndarray:
    """The magnitude of the constant that a pointwise node multiplies by, or 1.

    A factor of 0 counts as 1, because its result is exact.
    """
    found: list[np.ndarray] = []
    if walk.is_plugin(node.proto) and operator(node):
        found = _constants(_plugin_terms(node, "gamma", "scale", "gate"), scope)
        found += [np.abs(np.array(value)) for value in traits(node).factors]
    elif node.op in ("BatchNormalization", "Mul"):
        found = _constants(node.sources[:2], scope)
    elif node.op == "Div":
        found = [1 / np.where(value, value, 1) for value in _constants(node.sources[1:], scope)]
    result = np.ones(())
    for value in found:
        fits = result.size == 1 or value.shape == result.shape
        result = result * np.where(value, value, 1) if fits or value.size == 1 else result
    return result


def offset(node: Node, scope: Scope) -> np.ndarray:
    """The magnitude of the constant that a pointwise node or a Gemm adds, or 0."""
    names: list[str] = []
    if walk.is_plugin(node.proto) and operator(node):
        names = _plugin_terms(node, "addend", "beta", "bias", "mean", "offset")
    elif node.op in ("Add", "Sub", "Sum"):
        names = node.sources
    elif node.op in ("BatchNormalization", "Gemm"):
        names = node.sources[2:3]
    return max(_constants(names, scope), key=lambda v: v.max(initial=0), default=np.zeros(()))


def _are_equal(a: str, b: str, scope: Scope) -> bool:
    """Also true of a difference that is written twice, as in (x - mean) * (x - mean)."""
    first, second = scope.producer(a), scope.producer(b)
    if first and second and first.op == second.op == "Sub":
        return first.sources == second.sources
    return a == b
