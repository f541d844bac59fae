"""Finds where TensorRT keeps tensors channels-last.

Convolutions and pooling run that way, and so does whatever they reach through layers that work in
any layout.
"""

from collections.abc import Iterable, Mapping

from trt_fancy.graph import nodes, walk
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.graph.shapes import symbolic
from trt_fancy.graph.shapes.fixed import FixedGraph
from trt_fancy_plugins.gpu.view import FLOAT_TYPES, Shape

CONVOLUTIONS = ("Conv", "ConvTranspose")
_CHANNELS_LAST = (*CONVOLUTIONS, "MaxPool", "AveragePool")
_FIX_THE_ORDER = ("Einsum", "Gemm", "LayerNormalization", "MatMul", "Reshape", "Transpose")
_RANKS = (3, 4, 5)


class _Groups:
    """Union-find over names."""

    def __init__(self) -> None:
        self._parent: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        while (parent := self._parent.get(name, name)) != name:
            self._parent[name] = name = self._parent.get(parent, parent)
        return name

    def join(self, names: Iterable[str]) -> None:
        roots = [self[name] for name in names]
        self._parent.update(dict.fromkeys(roots, roots[0]) if roots else {})


def has_layout(name: str, scope: Scope) -> bool:
    """With one channel, or one position, both layouts are the same bytes."""
    info = scope.info(name)
    if info.rank not in _RANKS or info.dtype not in FLOAT_TYPES:
        return False
    _, channels, *positions = info.sizes
    return channels != 1 and any(size != 1 for size in positions)


def data_of(node: Node, scope: Scope) -> list[str]:
    """Those of the node's run-time inputs that have a layout and the rank of its output."""
    rank = scope.info(node.output).rank
    return [
        name
        for name in node.sources
        if has_layout(name, scope) and scope.info(name).rank == rank and not scope.is_static(name)
    ]


def takes_channels_last(node: Node, scope: Scope) -> bool:
    ranks = [rank for name in node.sources if (rank := scope.info(name).rank) is not None]
    return len(ranks) == len(node.sources) and nodes.op_of(node.proto).takes_channels_last(ranks)


def channels_last_values(scope: Scope) -> set[str]:
    regions, seeds = _Groups(), []
    for node in scope.nodes:
        if node.op in _CHANNELS_LAST:
            seeds += [node.sources[0], node.output]
        elif node.op not in _FIX_THE_ORDER:
            made = [name for name in node.proto.output if has_layout(name, scope)]
            regions.join([*made, *data_of(node, scope)])
    wanted = {regions[name] for name in seeds}
    made = [name for node in scope.nodes for name in node.proto.output]
    return {name for name in made if regions[name] in wanted and has_layout(name, scope)}


def channels_last_plugins(scope: Scope, values: set[str]) -> set[Node]:
    """The plugin nodes that make one of `values`, and that can do so channels-last."""
    return {
        node
        for node in scope.nodes
        if walk.is_plugin(node.proto)
        and node.output in values
        and has_layout(node.sources[0], scope)
        and takes_channels_last(node, scope)
    }


def assume(graph: Graph, shapes: Mapping[str, Shape]) -> None:  # TEMPORARY
    walk.raise_ir_version(graph.model, 4)
    graph.assume(shapes)
    for scope in list(graph.walk())[:-1]:
        if any(walk.is_plugin(node.proto) for node in scope.nodes):
            symbolic.resolve(scope)
    for name, info in FixedGraph(graph.model, shapes).infos.items():
        if info.shape is not None:
            graph.learn_shape(name, [n if isinstance(n, int) else None for n in info.shape])
