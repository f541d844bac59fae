"""TensorRT has no 16-bit integers, so an engine has such inputs and outputs in INT32."""

from onnx import GraphProto, ModelProto, ValueInfoProto

from trt_fancy.graph import walk
from trt_fancy.graph.ends import ends_of, retype_ends
from trt_fancy.graph.naming import keep_names_at_outputs
from trt_fancy.graph.scope import Graph, Scope
from trt_fancy.rewriting.lowering.narrow_integers import WIDEN
from trt_fancy.rewriting.lowering.table import lower

_SHORT = ("int16", "uint16")


def _short_ends(graph: GraphProto) -> list[ValueInfoProto]:
    return [value for dtype in _SHORT for value in ends_of(graph, dtype)]


def int16_notes(root: Scope) -> list[str]:
    names = ", ".join(dict.fromkeys(repr(value.name) for value in _short_ends(root.proto)))
    note = f"TensorRT has no 16-bit integers, so an engine or a server has {names} in INT32."
    return [note] if names else []


def without_int16_io(model: ModelProto) -> ModelProto:
    """A copy whose 16-bit integer inputs and outputs are INT32, or `model` if it has none."""
    if not _short_ends(model.graph):
        return model
    graph = Graph(walk.copy_of(model))
    keep_names_at_outputs(graph)
    for dtype in _SHORT:
        retype_ends(graph, dtype, "int32")
    lower(graph, lambda rule: rule is WIDEN)
    return graph.save()
