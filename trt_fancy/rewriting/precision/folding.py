"""Folds batch norms in float64 before the cast, since a variance can exceed the range of FP16."""

from collections.abc import Set

import numpy as np

from trt_fancy.graph.dataflow import in_order
from trt_fancy.graph.ops import batchnorm
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.precision.operators import is_fp32

_EPSILON = 2.0**-30  # vanishes beside a variance of 1; some runtimes refuse 0


def _set_weights(node: Node, scope: Scope, **values: np.ndarray) -> None:
    out = scope.before(node)
    names = [out.constant(value, name=f"{node.output}.{key}") for key, value in values.items()]
    node.set_inputs([node.input(0), *names])


def _fold_into_conv(norm: Node, scope: Scope, scale: np.ndarray, shift: np.ndarray) -> Node | None:
    """Removes the batch norm, and returns the Conv, if the norm is the only consumer of a Conv."""
    conv = scope.producer(norm.sources[0])
    if not conv or conv.op != "Conv" or scope.sole_reader(conv.output) is not norm:
        return None
    kernel = scope.constant(conv.sources[1])
    bias = scope.constant(conv.sources[2]) if len(conv.sources) > 2 else np.zeros(scale.size)
    if kernel is None or bias is None or not kernel.shape[:1] == bias.shape == scale.shape:
        return None
    scope.remove(norm)
    conv.set_outputs([norm.output])
    column = scale.reshape(-1, *[1] * (kernel.ndim - 1))
    _set_weights(conv, scope, weight=kernel * column, bias=bias * scale + shift)
    return conv


def fold_batch_norms(graph: Graph, forced: dict[Node, str], needed: Set[str]) -> None:
    """Moves each batch norm into the Conv before it, or else gives it mean 0 and variance 1.

    `forced` has the nodes that must stay in FP32. A Conv takes the place of its batch norm there.
    A Conv whose result is `needed` is left as it is.
    """
    norms = [(node, scope) for node, scope in in_order(graph) if node.op == "BatchNormalization"]
    graph.detach_type_readers({n.input(0) for n, scope in norms if is_fp32(n.input(0), scope)})
    for node, scope in norms:
        if not is_fp32(node.output, scope) or not (folded := batchnorm.folded(node, scope)):
            continue
        scale, shift = folded
        if node.input(0) not in needed and (conv := _fold_into_conv(node, scope, scale, shift)):
            if node in forced:
                forced[conv] = forced.pop(node)
        elif batchnorm.epsilon(node) != _EPSILON or np.any(scope.constant(node.sources[4]) != 1):
            ones = np.ones_like(scale)
            node.set_attributes(epsilon=_EPSILON)
            _set_weights(node, scope, scale=scale, bias=shift, mean=0 * ones, variance=ones)
    graph.tidy()
