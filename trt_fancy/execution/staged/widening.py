"""Gives a piece's N x C x T inputs and outputs a last axis, since formats begin at rank 4.

A reshape between a convolution and an engine's output would be a copy, so the 1-D convolutions,
and the sums and products of their results, gain that axis too.
"""

from collections.abc import Mapping

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.graph.shapes.inference import info_of
from trt_fancy.rewriting.layout.widening import RANK, Widener

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Sum", "Cast", "Identity")


def _combines_widened(node: Node, scope: Scope, wide: Mapping[str, str]) -> bool:
    others = [name for name in node.sources if scope.stored(name) is None]
    return node.op in _ELEMENTWISE and bool(others) and all(name in wide for name in others)


def with_formats(piece: ModelProto, formats: Mapping[str, str]) -> ModelProto:
    """The piece as TensorRT takes it. Its inputs and outputs keep their names."""
    declared = [*piece.graph.input, *piece.graph.output]
    rank_3 = [v.name for v in declared if v.name in formats and info_of(v.type).rank == RANK]
    if not rank_3:
        return piece
    graph = Graph(walk.copy_of(piece))
    widener = Widener(graph)
    graph.info(rank_3[0])  # the types are inferred before any edit
    for name in (value.name for value in graph.proto.input if value.name in rank_3):
        widener.squeeze(graph.new_name(f"{name}.wide"), name, graph.at_start())
    for node in graph.nodes:
        if not widener.convolution(node) and _combines_widened(node, graph, widener.wide):
            widener.pointwise(node)
    outer = {widener.widened(name, graph.at_end()): name for name in rank_3}
    graph.rename(outer | {name: graph.new_name(f"{name}.inner") for name in rank_3})
    for value in (*graph.proto.input, *graph.proto.output):
        if value.name in rank_3:
            value.type.tensor_type.shape.dim.add(dim_value=1)
    return graph.save()
