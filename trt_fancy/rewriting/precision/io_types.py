"""TensorRT has neither FP64 nor 16-bit integers, so an engine has FP32 and INT32 for those."""

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.dataflow import in_order
from trt_fancy.graph.ends import ends_of, retype_ends
from trt_fancy.graph.naming import keep_names_at_outputs
from trt_fancy.graph.scope import Graph, Scope
from trt_fancy.rewriting.precision.short_integers import int16_notes, without_int16_io


def io_type_notes(root: Scope) -> list[str]:
    """The notes on FP64, and on the other types that `with_engine_io` replaces."""
    return [*_notes(root), *int16_notes(root)]


def _notes(root: Scope) -> list[str]:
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


def with_engine_io(model: ModelProto) -> ModelProto:
    """A copy whose FP64 inputs and outputs are FP32, and whose 16-bit integer ones are INT32.

    It is `model` itself if that has neither.
    """
    model = without_int16_io(model)
    if not ends_of(model.graph, "float64"):
        return model
    model = walk.copy_of(model)
    keep_names_at_outputs(graph := Graph(model))
    retype_ends(graph, "float64")
    return model
