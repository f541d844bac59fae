"""TensorRT has no 16-bit integers, so an engine has such inputs and outputs in INT32."""

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto

from trt_fancy.graph import walk
from trt_fancy.graph.ends import ends_of, give_fp32_ends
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
    ends = _short_ends(graph.proto)
    keep_names_at_outputs(graph)
    for dtype in _SHORT:
        give_fp32_ends(graph, dtype)
    for value in ends:
        value.type.tensor_type.elem_type = TensorProto.INT32
        if cast := graph.producer(value.name):
            cast.set_attributes(to=TensorProto.INT32)
    graph.tidy()
    lower(graph, lambda rule: rule is WIDEN)
    return graph.save()
