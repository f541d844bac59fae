"""TensorRT has neither FP64 nor 16-bit integers, so an engine has FP32 and INT32 for those."""

from collections.abc import Iterator

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.dataflow import in_order
from trt_fancy.graph.ends import ends_of, retype_ends
from trt_fancy.graph.naming import keep_name
from trt_fancy.graph.scope import Graph, Scope
from trt_fancy.rewriting.lowering.table import WIDEN, lower

_IN_ENGINE = {"float64": "float32", "int16": "int32", "uint16": "int32"}


def _listed(root: Scope, *dtypes: str) -> str:
    names = (repr(value.name) for dtype in dtypes for value in ends_of(root.proto, dtype))
    return ", ".join(dict.fromkeys(names))


def io_type_notes(root: Scope) -> Iterator[str]:
    """The notes on FP64, and on the other types that `with_engine_io` replaces."""
    if names := _listed(root, "float64"):
        yield f"TensorRT has no FP64, so an engine or a server has {names} in FP32."
    elif inner := [
        node.name
        for node, scope in in_order(root)
        if scope.dtype(node.output) == "float64" and not scope.is_static(node.output)
    ]:
        yield f"TensorRT has no FP64: {len(inner)} node(s), such as {inner[0]!r}, run in FP32."
    if names := _listed(root, "int16", "uint16"):
        yield f"TensorRT has no 16-bit integers, so an engine or a server has {names} in INT32."


def with_engine_io(model: ModelProto) -> ModelProto:
    """A copy whose FP64 inputs and outputs are FP32, and whose 16-bit integer ones are INT32.

    It is `model` itself if that has neither.
    """
    if not (dtypes := [dtype for dtype in _IN_ENGINE if ends_of(model.graph, dtype)]):
        return model
    graph = Graph(walk.copy_of(model))
    for node in filter(None, map(graph.producer, graph.outputs)):
        keep_name(node, graph)
    for dtype in dtypes:
        retype_ends(graph, dtype, _IN_ENGINE[dtype])
    if dtypes != ["float64"]:
        lower(graph, lambda rule: rule is WIDEN)
    return graph.save()
