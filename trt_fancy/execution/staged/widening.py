"""Gives a piece's N x C x T inputs and outputs a last axis, since formats begin at rank 4.

A reshape between a convolution and an engine's output would be a copy, so the 1-D convolutions,
and the sums and products of their results, gain that axis too.
"""

from collections.abc import Mapping

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.graph.shapes.inference import info_of
from trt_fancy.rewriting.layout.editor import Editor
from trt_fancy.rewriting.layout.widening import RANK, Widener

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Sum", "Cast", "Identity")


def _combines_wide_values(node: Node, scope: Scope, wide: Mapping[str, str]) -> bool:
    others = [name for name in node.sources if scope.stored(name) is None]
    return node.op in _ELEMENTWISE and bool(others) and all(name in wide for name in others)


def with_formats(piece: ModelProto, formats: Mapping[str, str]) -> ModelProto:
    """The piece as TensorRT takes it. Its inputs and outputs keep their names."""
    ends = [*piece.graph.input, *piece.graph.output]
    narrow = [v.name for v in ends if v.name in formats and info_of(v.type).rank == RANK]
    if not narrow:
        return piece
    piece = walk.copy_of(piece)
    graph, scope = piece.graph, Graph(piece)
    editor = Editor(scope, {}, walk.Namer(piece))
    widener = Widener(editor)
    for name in (value.name for value in graph.input if value.name in narrow):
        widener.give(name, editor.namer(f"{name}.wide"))
    for node in scope.nodes:
        is_sum = _combines_wide_values(node, scope, widener.wide)
        if not (widener.convolution(node) or (is_sum and widener.pointwise(node))):
            editor.body.append(node.proto)
    outer = {widener.widened(name): name for name in narrow}
    walk.replace_nodes(graph, editor.body)
    walk.rename_values(graph, outer | {name: editor.namer(f"{name}.inner") for name in narrow})
    for value in (*graph.input, *graph.output):
        if value.name in narrow:
            value.type.tensor_type.shape.dim.add(dim_value=1)
    walk.prune(graph, walk.declared_names(graph) - {value.name for value in graph.input})
    return piece
