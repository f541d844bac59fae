"""Reads what a node does to its operands, whether it is a standard node or a plugin node."""

import numpy as np

from trt_fancy.families.catalogue import family_of
from trt_fancy.families.family import Traits
from trt_fancy.graph import nodes, walk
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.io.tensors import is_float

FP32 = "float32"
HALF_TYPES = ("float16", "bfloat16")
INTEGERS = ("int32", "int64")


def is_fp32(name: str, scope: Scope) -> bool:
    return scope.dtype(name) == FP32


def traits(node: Node) -> Traits:
    """A plugin node's traits. Any other node has the default ones."""
    if not walk.is_plugin(node.proto):
        return Traits()
    op = nodes.op_of(node.proto)
    return family_of(op).traits(op)


def main_op(node: Node) -> str:
    """The node's operator. A pointwise plugin counts as the operator of its activation."""
    return node.op or traits(node).like


def makes_integers(node: Node, scope: Scope) -> bool:
    """Whether the node rounds, takes a remainder, or casts to an integer type."""
    is_cast = node.op in ops.CASTS and scope.dtype(node.output) in INTEGERS
    return is_cast or main_op(node) in ops.ROUNDINGS


def operands(node: Node, scope: Scope) -> list[str]:
    """The inputs that a node's result is made of, without its indices, shapes and conditions."""
    if node.op in ops.CASTS or node.op in ("Clip", "Pad", "Resize"):
        return node.sources[:1]
    if floats := [name for name in node.sources if is_float(scope.dtype(name))]:
        return floats
    return node.sources if node.op in ops.ARITHMETIC | {"Concat"} else node.sources[:1]


def live_operands(node: Node, scope: Scope) -> list[str]:
    """The operands that depend on the values of the inputs, and not only on weights and shapes."""
    return [name for name in operands(node, scope) if not scope.is_static(name)]


def _are_equal(a: str, b: str, scope: Scope) -> bool:
    """A difference that is computed twice counts too, as in (x - mean) * (x - mean)."""
    first, second = scope.producer(a), scope.producer(b)
    if first and second and first.op == second.op == "Sub":
        return first.sources == second.sources
    return a == b


def power(node: Node, scope: Scope) -> float | None:
    """The exponent, if the node raises its input to a power."""
    if node.op == "Pow":
        exponent = scope.constant(node.sources[1])
        return float(exponent.item()) if exponent is not None and exponent.size == 1 else None
    if node.op == "Mul" and _are_equal(node.sources[0], node.sources[1], scope):
        return 2
    return {"Sqrt": 0.5, "Reciprocal": -1}.get(node.op) or traits(node).power


def _magnitudes(names: list[str], scope: Scope) -> list[np.ndarray]:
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
    if traits(node).like:
        found = _magnitudes(_plugin_terms(node, "gamma", "scale", "gate"), scope)
        found += [np.abs(np.array(value)) for value in traits(node).factors]
    elif node.op in ("BatchNormalization", "Mul"):
        found = _magnitudes(node.sources[:2], scope)
    elif node.op == "Div":
        found = [1 / np.where(value, value, 1) for value in _magnitudes(node.sources[1:], scope)]
    result = np.ones(())
    for value in found:
        if 1 in (result.size, value.size) or value.shape == result.shape:
            result = result * np.where(value, value, 1)
    return result


def offset(node: Node, scope: Scope) -> np.ndarray:
    """The magnitude of the constant that a pointwise node or a Gemm adds, or 0."""
    names: list[str] = []
    if traits(node).like:
        names = _plugin_terms(node, "addend", "beta", "bias", "mean", "offset")
    elif node.op in ("Add", "Sub", "Sum"):
        names = node.sources
    elif node.op in ("BatchNormalization", "Gemm"):
        names = node.sources[2:3]
    return max(_magnitudes(names, scope), key=lambda v: v.max(initial=0), default=np.zeros(()))
