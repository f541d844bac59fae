"""TEMPORARY: the old name for a graph at one set of input shapes."""

from collections.abc import Mapping

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shapes.folding import fold_shape_arithmetic
from trt_fancy.graph.shapes.propagator import Premises
from trt_fancy_plugins.gpu.view import Shape


class FixedGraph:
    def __init__(self, model: ModelProto, shapes: Mapping[str, Shape]) -> None:
        graph = Graph(walk.copy_of(model), shapes)
        facts = graph.propagator(Premises(shapes, is_strict=True))
        names = [
            *walk.declared_names(graph.proto),
            *(n for o in graph.proto.node for n in o.output),
        ]
        self.infos = {name: facts.info(name) for name in names if facts.info(name).dtype}
        fold_shape_arithmetic(graph, facts)
        self.nodes = [node.proto for node in graph.current_nodes()]
        self.stored = {tensor.name: tensor for tensor in graph.proto.initializer}
