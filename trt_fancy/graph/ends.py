"""A model's inputs and outputs, where a runtime cannot take their type."""

from onnx import GraphProto, ValueInfoProto

from trt_fancy.graph import walk
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.scope import Graph


def ends_of(graph: GraphProto, dtype: str) -> list[ValueInfoProto]:
    """The inputs and outputs of that type."""
    ends = (*walk.required_inputs(graph), *graph.output)
    return [value for value in ends if value.type.tensor_type.elem_type == onnx_type(dtype)]


def retype_ends(graph: Graph, dtype: str, outer: str = "float32") -> None:
    """Gives the inputs and outputs of `dtype` the type `outer`, with a Cast inside each."""
    ends, fed = ends_of(graph.proto, dtype), walk.required_inputs(graph.proto)
    inner = {value.name: graph.new_name(f"{value.name}.{dtype}") for value in ends}
    graph.rename(inner)
    for value in (*graph.proto.initializer, *graph.proto.value_info):
        value.name = inner.get(value.name, value.name)
    for value in ends:
        value.type.tensor_type.elem_type = onnx_type(outer)
    for name, inside in inner.items():
        if any(value.name == name for value in fed):
            graph.at_start().cast(name, dtype, output=inside)
        else:
            graph.at_end().cast(inside, outer, output=name)
    graph.tidy()
