"""Finds the products of quantisation levels, whose sums are far beyond the range of FP16."""

from collections.abc import Iterator

from trt_fancy.graph.dataflow import in_order, reach
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.precision.operators import main_op

_SCALE_ARITHMETIC = ops.ARITHMETIC | {"Greater", "Identity"}


def _with_scaling(rounding: Node, scope: Scope) -> Iterator[Node]:
    """The nodes up to the one that scales the sums, and those that compute the scale."""

    def onward(node: Node) -> list[Node]:
        is_unscaled = node is rounding or node.op in ("Add", "Cast", "Identity")
        return scope.readers(node.output) if is_unscaled else []

    def backward(node: Node) -> list[Node]:
        producers = filter(None, map(scope.producer, node.sources))
        return [each for each in producers if main_op(each) in _SCALE_ARITHMETIC]

    yield from reach(reach([rounding], onward), backward)


def integer_sum_nodes(root: Scope) -> Iterator[Node]:
    """Yields each product that is rounded and cast to INT32, with what scales it."""
    for node, scope in in_order(root):
        rounding = scope.sole_reader(node.output) if node.op in ops.PRODUCTS else None
        if rounding and main_op(rounding) == "Round":
            cast = scope.sole_reader(rounding.output)
            if cast and cast.op == "Cast" and scope.dtype(cast.output) == "int32":
                yield node
                yield from _with_scaling(rounding, scope)
