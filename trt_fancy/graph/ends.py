"""A model's inputs and outputs, where a runtime cannot take their type."""

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from trt_fancy.graph import walk
from trt_fancy.graph.dtypes import onnx_type


def _cast(source: str, target: str, dtype: str) -> NodeProto:
    return helper.make_node("Cast", [source], [target], to=onnx_type(dtype))


def ends_of(graph: GraphProto, dtype: str) -> list[ValueInfoProto]:
    """The inputs and outputs of that type."""
    ends = (*walk.required_inputs(graph), *graph.output)
    return [value for value in ends if value.type.tensor_type.elem_type == onnx_type(dtype)]


def give_fp32_ends(model: ModelProto, dtype: str) -> None:
    """Makes the inputs and outputs of `dtype` FP32, in place, with a Cast inside each."""
    graph, namer, ends = model.graph, walk.Namer(model), ends_of(model.graph, dtype)
    inner = {value.name: namer(f"{value.name}.{dtype}") for value in ends}
    fed = {value.name for value in walk.required_inputs(graph)}
    for body in walk.all_graphs(graph):
        for node in body.node:
            node.input[:] = [inner.get(name, name) for name in node.input]
            node.output[:] = [inner.get(name, name) for name in node.output]
        for value in (*body.initializer, *body.value_info, *(() if body is graph else body.output)):
            value.name = inner.get(value.name, value.name)
    for value in ends:
        value.type.tensor_type.elem_type = TensorProto.FLOAT
    first = [_cast(name, own, dtype) for name, own in inner.items() if name in fed]
    last = [_cast(own, name, "float32") for name, own in inner.items() if name not in fed]
    walk.replace_nodes(graph, [*first, *graph.node, *last])
