"""Finds the sums and products that a model's author cast to FP32, as `x.float().sum()` does.

In a file that is FP32 throughout, `x.float()` and the `.to(dtype)` that undoes it are the same
Cast. The first Cast on a path is taken to open a region of FP32, and the next one to close it.
"""

from collections.abc import Sequence

from trt_fancy.graph.dataflow import origin, producer_op, reach
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.precision.estimates import Estimates
from trt_fancy.rewriting.precision.operators import HALF_TYPES, is_fp32, live_operands
from trt_fancy_plugins.io.tensors import is_float


def _is_cast_to_fp32(name: str, scope: Scope) -> bool:
    """Whether a tensor is the result of a Cast from a float type to FP32."""
    node = scope.producer(name)
    if not node or node.op != "Cast":
        return False
    return is_fp32(name, scope) and is_float(scope.dtype(node.sources[0]))


def _is_meant_for_fp32(product: Node, scope: Scope) -> bool:
    """Whether the author cast a matrix product's weights to FP32, or its result back to 16 bits."""
    weights = origin(product.sources[-1 if product.op == "Einsum" else 1], scope, ("Transpose",))
    reader = scope.sole_reader(product.output)
    is_cast_back = reader and reader.op == "Cast" and scope.dtype(reader.output) in HALF_TYPES
    return bool(is_cast_back) or _is_cast_to_fp32(weights, scope)


def _is_rotary_embedding(name: str, scope: Scope) -> bool:
    """Its FP32 table promotes a rotary embedding, so a Cast after it only restores the type."""
    node = scope.producer(name)
    if not node or node.op not in ("Add", "Sub"):
        return False
    return all(producer_op(term, scope) == "Mul" for term in node.sources)


class _Regions:
    """The tensors that the author has in FP32."""

    def __init__(self, estimates: Estimates) -> None:
        self._estimates = estimates
        self.producers: dict[str, tuple[Node, Scope]] = {}
        self.results: list[str] = []
        """The sums and products, and what is computed from them up to where they are applied."""
        self._summed: set[str] = set()
        self._upcast: set[str] = set()
        """The tensors that were 16-bit before their region, which only a Cast can then close."""
        self._uncertain: set[str] = set()
        """The tensors whose region may have closed: exporters drop a `type_as` with no effect."""

    def _is_inside(self, node: Node, scope: Scope, live: list[str]) -> bool:
        inside = [name for name in live if name in self.producers]
        if node.op in ops.CASTS:
            closes = inside or producer_op(node.sources[0], scope) == "Softmax"
            return not closes and _is_cast_to_fp32(node.output, scope)
        if node.op in ops.MATRIX_PRODUCTS:
            is_meant = live == node.sources or len(live) > 1 or _is_meant_for_fp32(node, scope)
            return is_meant and bool(live) and inside == live and self._uncertain.isdisjoint(live)
        if node in self._estimates.layers or scope.subgraphs(node):
            return node.op == "Softmax" and not self._summed.isdisjoint(live)
        return bool(inside) and all(
            n in inside or self._estimates.of(n, scope).is_raw for n in live
        )

    def visit(self, node: Node, scope: Scope) -> None:
        live, outputs = live_operands(node, scope), node.proto.output
        if not is_fp32(node.output, scope) or not self._is_inside(node, scope, live):
            return
        inside = {name for name in live if name in self.producers}
        sums = node.op in ops.SUMS | ops.TOTALS | ops.MATRIX_PRODUCTS
        self.producers.update(dict.fromkeys(outputs, (node, scope)))
        if sums or inside & self._summed:
            self.results += outputs
        if sums or (inside and inside <= self._summed and node.op != "Softmax"):
            self._summed.update(outputs)
        if inside & self._upcast or scope.dtype(node.sources[0]) in HALF_TYPES:
            self._upcast.update(outputs)
        elif node.op == "Cast":
            if _is_rotary_embedding(node.sources[0], scope):
                self._uncertain.update(outputs)
        elif not sums and (len(live) > 1 or inside & self._uncertain or node.op == "Softmax"):
            self._uncertain.update(outputs)


def explicit_fp32_nodes(nodes: Sequence[tuple[Node, Scope]], estimates: Estimates) -> list[Node]:
    """The nodes from an opening Cast to a sum or a product, and on to where that is applied."""
    regions = _Regions(estimates)
    for node, scope in nodes:
        regions.visit(node, scope)

    def sources(name: str) -> list[str]:
        node, scope = regions.producers[name]
        return [
            n for n in live_operands(node, scope) if n in regions.producers and node.op != "Cast"
        ]

    return [regions.producers[name][0] for name in reach(regions.results, sources)]
