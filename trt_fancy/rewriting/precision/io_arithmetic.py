"""Finds the arithmetic before a model's first layer, and after its last, that needs FP32.

Values there are in the user's units, such as hours, prices or degrees, and nothing has normalised
them. The caller has them in FP32 anyway, so keeping such a node in FP32 only moves a Cast.
"""

from collections.abc import Iterator

import numpy as np

from trt_fancy.graph import walk
from trt_fancy.graph.dataflow import BackwardSearch
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.precision.estimates import LARGE, Estimates
from trt_fancy.rewriting.precision.operators import (
    factor,
    is_fp32,
    live_operands,
    main_op,
    makes_integers,
    offset,
    operands,
    power,
)

PIXEL_RANGE = 256
"""A tensor that is shifted or scaled by more than this is not an image."""

_TINY = 2.0**-10  # a sixteenth of this is below FP16's normal range
_WEIGHTED = ops.PRODUCTS | ops.RECURRENT | {"Attention", "ConvTranspose", "DeformConv"}


def needs_exact_input(node: Node, scope: Scope, estimates: Estimates, can_overflow: bool) -> bool:
    """Whether a node before the first layer needs every digit of an input, or a wide range."""
    op, live = main_op(node), estimates.of_live_operands(node, scope)
    if not live or not all(e.is_raw and not e.is_long_sum for e in live):
        return False
    if makes_integers(node, scope):
        return True
    if op in elementwise.COMPARISONS:
        return any(estimates.of(name, scope).magnitude > PIXEL_RANGE for name in node.sources)
    if op == "Sub" and len(live) == 2:
        return not any(e.moment for e in live)
    is_ratio = op == "Div" and len(live) == 2
    compresses = op == "Log" or (power(node, scope) or 1) < 1
    shrinks = bool(factor(node, scope).min(initial=1) < 1 / PIXEL_RANGE)
    return can_overflow and (is_ratio or compresses or shrinks)


def _spread(node: Node, scope: Scope) -> np.ndarray:
    """What a node and the nodes just before it multiply by, for each column if those differ."""
    spread = factor(node, scope)
    while (
        (before := scope.producer(live_operands(node, scope)[0]))
        and main_op(before) in ops.CASTS | {"Div", "Identity", "Mul"}
        and len(live_operands(before, scope)) == 1
    ):
        node, more = before, factor(before, scope)
        spread = spread * (more if spread.shape in ((), more.shape) else more.min(initial=1))
    return spread


def _rescales(node: Node, scope: Scope, can_overflow: bool) -> bool:
    """Whether a node's result is far larger or smaller than an activation, or far from zero."""
    if not live_operands(node, scope) or not is_fp32(node.output, scope):
        return False
    shift = offset(node, scope)
    spread = np.ones(()) if node.op in ops.PRODUCTS else _spread(node, scope)
    least = spread if spread.size == shift.size else spread.min(initial=np.inf)
    if np.any(shift.ravel() >= LARGE * np.ravel(least)):
        return True
    if node.op in ("Gemm", "MatMul") and (weights := scope.constant(node.sources[1])) is not None:
        spread = np.array(np.abs(weights).max(initial=0) or 1)
    is_extreme = spread.max(initial=1) > PIXEL_RANGE or spread.min(initial=1) < _TINY
    return can_overflow and bool(is_extreme)


def output_scaling(
    search: BackwardSearch, estimates: Estimates, can_overflow: bool
) -> Iterator[Node]:
    """Yields the nodes after the last layer, from the first whose result does not fit 16 bits."""
    weighted = {n for n in estimates.layers if n.op in _WEIGHTED or walk.is_plugin(n.proto)}
    layers = [node for node, scope in search.nodes if node in weighted or scope.subgraphs(node)]
    layer_inputs = (name for node in layers for name in node.sources)
    before_a_layer = set(search.upstream(layer_inputs, lambda node, *_: node.sources))
    scaled: set[str] = set()
    for node, scope in search.nodes:
        is_last = before_a_layer.isdisjoint(node.proto.output) and scope.owner in ("", "If")
        if is_last and node.op not in ops.CONVOLUTIONS:
            if not scaled.isdisjoint(operands(node, scope)) or _rescales(node, scope, can_overflow):
                scaled.update(name for name in node.proto.output if is_fp32(name, scope))
                yield node
