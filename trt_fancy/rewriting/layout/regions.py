"""Finds where TensorRT keeps tensors channels-last.

Convolutions and pooling run that way, and so does whatever they reach through layers that work in
any layout.
"""

from collections import defaultdict

from trt_fancy.graph import nodes, walk
from trt_fancy.graph.dataflow import reach
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.ops.regrouping import regrouping
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.gpu.view import FLOAT_TYPES

_CHANNELS_LAST = ops.CONVOLUTIONS | ops.POOLS
_FIX_THE_ORDER = ops.MATRIX_PRODUCTS | {"LayerNormalization", "Reshape", "Transpose"}
_RANKS = (3, 4, 5)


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


def _by_channels(node: Node, scope: Scope) -> list[list[str]]:
    """Groups a generated plugin's tensors by the axes that they have as their second dimension."""
    groups = defaultdict[object, list[str]](list)
    names = (*node.proto.input, *node.proto.output)
    for name, dims in zip(names, nodes.generated_op(node.proto).dimensions, strict=True):
        if has_layout(name, scope) and not scope.is_static(name):
            groups[dims[1]].append(name)
    return list(groups.values())


def channels_last_values(scope: Scope) -> set[str]:
    linked, seeds = defaultdict[str, list[str]](list), []
    for node in scope.nodes:
        if node.op in _CHANNELS_LAST:
            seeds += [node.sources[0], node.output]
        elif steps := regrouping(node, scope):
            seeds += [steps[0].input(0), node.output]
        elif walk.is_region(node.proto):
            for alike in _by_channels(node, scope):
                for name in alike:
                    linked[name] += alike
        elif node.op not in _FIX_THE_ORDER:
            made = [name for name in node.proto.output if has_layout(name, scope)]
            for name in (tensors := [*made, *data_of(node, scope)]):
                linked[name] += tensors
    region = reach(seeds, linked.__getitem__)
    return {name for name in region if scope.producer(name) and has_layout(name, scope)}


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
