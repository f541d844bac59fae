"""Reads the arithmetic before a model's first layer and after its last.

Values there are in the user's units, such as hours, prices or degrees, and nothing has normalised
them. They are FP32 on the caller's side anyway, so holding them only moves a Cast.
"""

from collections.abc import Sequence

import numpy as np

from trt_fancy.graph import walk
from trt_fancy.graph.ops import categories, elementwise
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.precision import operators as ops
from trt_fancy.rewriting.precision.roles import LARGE, Roles, handovers, live_operands, operands

FAR = 256
"""A value that is shifted or scaled by more than this is no image."""

_TINY = 2.0**-10  # a sixteenth of this is below FP16's normal range
_WEIGHTED = (
    categories.PRODUCTS | categories.RECURRENT | {"Attention", "ConvTranspose", "DeformConv"}
)


def reduces_input(node: Node, scope: Scope, roles: Roles, can_overflow: bool) -> bool:
    """Whether it shows that a value which no layer has seen needs every digit, or may be large."""
    op, live = ops.operator(node), [roles.of(name, scope) for name in live_operands(node, scope)]
    if not live or not all(role.given and not role.long for role in live):
        return False
    if op in categories.ROUNDINGS or (
        op in categories.CASTS and scope.info(node.output).dtype in ops.INTEGERS
    ):
        return True
    if op in elementwise.COMPARISONS:
        return any(roles.of(name, scope).size > FAR for name in node.sources)
    if op == "Sub" and len(live) == 2:
        return not any(role.moment for role in live)
    is_ratio = op == "Div" and len(live) == 2
    compresses = op == "Log" or (ops.power(node, scope) or 1) < 1
    shrinks = bool(ops.factor(node, scope).min(initial=1) < 1 / FAR)
    return can_overflow and (is_ratio or compresses or shrinks)


def _spread(node: Node, scope: Scope) -> np.ndarray:
    """What it and the nodes just before it multiply by, for each column if those differ."""
    spread = ops.factor(node, scope)
    while (
        (before := scope.producer(live_operands(node, scope)[0]))
        and ops.operator(before) in categories.CASTS | {"Div", "Identity", "Mul"}
        and len(live_operands(before, scope)) == 1
    ):
        node, factor = before, ops.factor(before, scope)
        spread = spread * (factor if spread.shape in ((), factor.shape) else factor.min(initial=1))
    return spread


def _leaves_units(node: Node, scope: Scope, can_overflow: bool) -> bool:
    """Whether its result is far larger or smaller than an activation, or far from zero."""
    if not live_operands(node, scope) or scope.info(node.output).dtype != "float32":
        return False
    offset = ops.offset(node, scope)
    spread = np.ones(()) if node.op in categories.PRODUCTS else _spread(node, scope)
    least = spread if spread.size == offset.size else spread.min(initial=np.inf)
    if np.any(offset.ravel() >= LARGE * np.ravel(least)):
        return True
    if node.op in ("Gemm", "MatMul") and (weights := scope.constant(node.sources[1])) is not None:
        spread = np.array(np.abs(weights).max(initial=0) or 1)
    return can_overflow and bool(spread.max(initial=1) > FAR or spread.min(initial=1) < _TINY)


def _after_last_layer(nodes: Sequence[tuple[Node, Scope]], roles: Roles) -> set[str]:
    """The first outputs of the nodes from which no layer with weights can be reached."""
    feeding: set[str] = set()
    last = set()
    for node, scope in reversed(nodes):
        feeds_layer = not feeding.isdisjoint(node.proto.output)
        has_weights = node.op in _WEIGHTED or walk.is_plugin(node.proto)
        if feeds_layer or scope.subgraphs(node) or (has_weights and node.output in roles.layers):
            feeding.update(node.sources)
        if feeds_layer:
            feeding.update(inner for inner, _ in handovers(node, scope))
        elif not scope.owner or scope.owner == "If":
            last.add(node.output)
    return last


def in_output_units(
    nodes: Sequence[tuple[Node, Scope]], roles: Roles, can_overflow: bool
) -> list[tuple[Node, Scope]]:
    """The last nodes, from the first whose result 16 bits cannot hold."""
    last, found = _after_last_layer(nodes, roles), []
    values: set[str] = set()
    for node, scope in nodes:
        if node.output not in last or node.op in ("Conv", "ConvTranspose"):
            continue
        follows = not values.isdisjoint(operands(node, scope))
        if follows or _leaves_units(node, scope, can_overflow):
            found.append((node, scope))
            values.update(n for n in node.proto.output if scope.info(n).dtype == "float32")
    return found
