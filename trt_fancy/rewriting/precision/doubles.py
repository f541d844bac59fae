"""TensorRT has no FP64: its parser makes every such tensor FP32, inputs and outputs too."""

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.dataflow import in_order
from trt_fancy.graph.ends import ends_of, give_fp32_ends
from trt_fancy.graph.scope import Graph, Scope


def float64_notes(root: Scope) -> list[str]:
    if names := dict.fromkeys(repr(value.name) for value in ends_of(root.proto, "float64")):
        return [f"TensorRT has no FP64, so an engine or a server has {', '.join(names)} in FP32."]
    inner = [
        node.name
        for node, scope in in_order(root)
        if scope.dtype(node.output) == "float64" and not scope.is_static(node.output)
    ]
    if inner:
        return [f"TensorRT has no FP64: {len(inner)} node(s), such as {inner[0]!r}, run in FP32."]
    return []


def without_float64_io(model: ModelProto) -> ModelProto:
    """A copy whose FP64 inputs and outputs are FP32, or `model` itself if it has none."""
    if not ends_of(model.graph, "float64"):
        return model
    model = walk.copy_of(model)
    give_fp32_ends(Graph(model), "float64")
    return model
