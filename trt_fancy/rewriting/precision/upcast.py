"""Moves nodes to FP32 in a model that is FP16 or BF16 already.

The model's author chose its types, so only variances, long sums and nodes that the user names move.
"""

from collections.abc import Iterator, Mapping, Set

from trt_fancy.graph import nodes, walk
from trt_fancy.graph.dataflow import in_order, reach
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.functions import FunctionLibrary
from trt_fancy.rewriting.precision.node_types import find_fp32_nodes, is_typed
from trt_fancy.rewriting.precision.operators import FP32, HALF_TYPES, power
from trt_fancy.rewriting.precision.reasons import ASKED, SQUARES, SUMS

_FIXED_TYPE = ops.CASTS | ops.QUANTISATION | {"BitCast", "EyeLike"}
_STATISTICS = ops.SUMS | ops.TOTALS | ops.MATRIX_PRODUCTS | {"ReduceL2", "ReduceSumSquare"}


def _can_upcast(node: Node, scope: Scope) -> bool:
    """Whether a node computes in 16 bits, and would compute in FP32 if its inputs were FP32."""
    if node.op in _FIXED_TYPE or node.op.startswith("Random") or scope.subgraphs(node):
        return False
    if scope.is_static(node.output) or not (node.op or walk.is_plugin(node.proto)):
        return False
    return is_typed(node, scope) and any(scope.dtype(n) in HALF_TYPES for n in node.sources)


def _choose(scope: Scope, needs: Mapping[Node, str]) -> set[Node]:
    """Of the nodes that need FP32, picks the user's, and those connected to a square or a sum."""

    def neighbours(node: Node) -> Iterator[Node]:
        yield from (n for n in map(scope.producer, node.sources) if n and n in needs)
        yield from (n for name in node.proto.output for n in scope.readers(name) if n in needs)

    statistics = [
        node
        for node in scope.nodes
        if needs.get(node) in (SQUARES, SUMS)
        if node.op in _STATISTICS or power(node, scope) == 2
    ]
    return {*reach(statistics, neighbours), *(n for n in scope.nodes if needs.get(n) == ASKED)}


def _upcast(scope: Scope, chosen: Set[Node], library: FunctionLibrary) -> dict[str, str]:
    """Puts Casts around the chosen nodes, and returns the new names of their results. The old
    names stay 16-bit, for any other consumer."""
    fp32: dict[str, str] = {}
    renamed = {}
    for node in filter(chosen.__contains__, scope.nodes):
        if walk.is_plugin(node.proto):
            rank = scope.info(node.sources[0]).rank
            library.attach(node.proto, nodes.op_of(node.proto), FP32, rank)
        for name in (*node.sources, *node.proto.output):
            if name not in fp32 and (dtype := scope.dtype(name)) in HALF_TYPES:
                fp32[name] = scope.new_name(f"{name}.{FP32}")
                if name in node.sources:
                    scope.before(node).cast(name, FP32, output=fp32[name])
                else:
                    scope.after(node).cast(fp32[name], dtype, output=name)
                    renamed[name] = fp32[name]
        node.proto.name = node.name
        node.set_inputs(fp32.get(name, name) for name in node.proto.input)
        node.set_outputs(fp32.get(name, name) for name in node.proto.output)
    return renamed


def upcast_nodes(graph: Graph, forced: dict[Node, str], site_tensors: Set[str]) -> dict[str, str]:
    """`forced` has the nodes that must be FP32, with the reasons. It gains the nodes that move.

    Returns the new names of their results in the main graph.
    """
    candidates = {node: scope for node, scope in in_order(graph) if _can_upcast(node, scope)}
    if not candidates:
        return {}
    types = {scope.dtype(name) for node, scope in candidates.items() for name in node.sources}
    half = "float16" if "float16" in types else "bfloat16"
    graph.assume_fp32(HALF_TYPES)
    kept = find_fp32_nodes(graph, half, forced, site_tensors, cast_io=True).nodes
    graph.assume(None)
    needs = {node: reason for node, reason in kept.items() if node in candidates}
    library, renamed = FunctionLibrary(graph.model), {}
    for scope in graph.walk():
        chosen = _choose(scope, needs)
        renamed[scope] = _upcast(scope, chosen, library)
        forced.update({node: needs[node] for node in chosen})
    if graph.tidy():
        library.commit()
    return renamed[graph]
