"""Keeps TensorRT-RTX from two fused kernels that give wrong values in 16 bits.

Each rule says whether a node's output must be shielded. It asks for types only after the
operators match, since that runs shape inference on the whole model.
"""

from collections.abc import Callable

from trt_fancy.engine.settings import BuildTarget
from trt_fancy.graph import walk
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.graph.shields import shield_definitions
from trt_fancy.rewriting.precision.operators import HALF_TYPES
from trt_fancy_plugins.ops.fields import NAMESPACE


def _may_equal(a: int, b: int) -> bool:
    return a == b or -1 in (a, b)


def _sizes(name: str, scope: Scope, rank: int) -> tuple[int, ...]:
    """At least `rank` sizes, with -1 for what is not known."""
    return (*scope.info(name).sizes, *[-1] * rank)


def _is_norm_of_single_channels(node: Node, scope: Scope) -> bool:
    """torch's GroupNorm(C, C), which is a Reshape, an InstanceNormalization and a Reshape."""
    before = scope.producer(node.sources[0]) if node.op == "InstanceNormalization" else None
    if not before or before.op != "Reshape" or scope.dtype(node.output) != "float16":
        return False
    return _may_equal(_sizes(before.sources[0], scope, 2)[1], _sizes(node.sources[1], scope, 1)[0])


def _is_attention(node: Node, scope: Scope) -> bool:
    is_product = node.op in ("Einsum", "MatMul") and not any(map(scope.is_static, node.sources))
    return is_product or node.op == "Attention"


def _is_transposed_after_attention(node: Node, scope: Scope) -> bool:
    """A linear layer on a batch, after attention, whose tokens and channels are swapped."""
    if not any(
        reader.op == "Transpose" and reader.attributes.get("perm") == [0, 2, 1]
        for reader in scope.readers(node.output)
    ):
        return False
    producers = map(scope.producer, node.sources) if node.op == "Add" else [node]
    for product in (producer for producer in producers if producer and producer.op == "MatMul"):
        if scope.dtype(node.output) in HALF_TYPES and scope.is_static(product.sources[1]):
            if _sizes(product.sources[0], scope, 1)[0] != 1:
                return any(_is_attention(other, scope) for other in scope.nodes[: node.index])
    return False


RULES: list[Callable[[Node, Scope], bool]] = [
    _is_norm_of_single_channels,
    _is_transposed_after_attention,
]


def shield_fusions(graph: Graph, target: BuildTarget | None) -> int:
    """Returns the number of shields. For a build, local functions have been inlined already."""
    has_calls = not target and any(each.domain != NAMESPACE for each in graph.model.functions)
    inlined = Graph(walk.copy_of(graph.model)) if has_calls else graph
    definitions = Inliner(inlined).definitions
    tensors = {
        definitions.get(node.output, (None, node.output))
        for scope in inlined.walk()
        for node in scope.nodes
        if any(rule(node, scope) for rule in RULES)
    }
    return shield_definitions(graph, tensors)
