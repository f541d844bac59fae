"""Replaces the shape arithmetic of a graph with its results."""

from onnx import numpy_helper

from trt_fancy.graph import weights
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shapes.constants import FOLDABLE
from trt_fancy.graph.shapes.inference import SHAPE_DATA_LIMIT
from trt_fancy.graph.shapes.propagator import Propagator


def fold_shape_arithmetic(graph: Graph, facts: Propagator) -> None:
    """Turns the Constant nodes, and what `facts` computes from shapes and small constants, into
    initializers. The graph is then right only under the premises of `facts`."""

    def is_small(name: str) -> bool:
        tensor = graph.stored(name)
        return tensor is not None and weights.element_count(tensor) <= SHAPE_DATA_LIMIT

    for node in graph.nodes:
        is_ready = node.op in ("Shape", "Size") or all(map(is_small, node.sources))
        if is_ready and node.op in FOLDABLE:
            is_wanted = node.op == "Constant" or facts.values(node.output) is not None
            if is_wanted and (value := facts.constant(node.output)) is not None:
                graph.remove(node)
                graph.at_start().initializer(numpy_helper.from_array(value, node.output))
