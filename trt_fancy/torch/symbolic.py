"""What torch's two ONNX exporters write for a call: one plugin node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.onnx import symbolic_helper

from trt_fancy.graph import nodes, walk
from trt_fancy.graph.files.validate import MIN_OPSET
from trt_fancy.torch.library import NAME, launches_of, output_shape
from trt_fancy_plugins.ops.fields import NAMESPACE
from trt_fancy_plugins.ops.operator import Operator
from trt_fancy_plugins.ops.sizes import Size


def _node(op: Operator) -> tuple[str, dict[str, Any]]:
    """Returns the plugin node's qualified op type and its attributes."""
    node = nodes.make_node(op, [], "")
    values = walk.attributes(node).items()
    attributes = {name: v.decode() if isinstance(v, bytes) else v for name, v in values}
    return f"{NAMESPACE}::{node.op_type}", attributes


def for_dynamo(inputs: Sequence[Tensor], text: str) -> Tensor:
    """Stands in for the op while the dynamo exporter traces. It computes nothing."""
    op = launches_of(text).op
    op_type, attributes = _node(op)
    shape, x = output_shape(op, inputs), inputs[0]
    y = torch.onnx.ops.symbolic(op_type, inputs, attributes, dtype=x.dtype, shape=shape, version=1)
    return y.to(x.device)


def _for_torchscript(graph: Any, inputs: Any, text: Any) -> Any:
    op = launches_of(symbolic_helper._parse_arg(text, "s")).op
    op_type, attributes = _node(op)
    suffixes = {str: "s", float: "f", int: "i", list: "i"}
    tensors = symbolic_helper._unpack_list(inputs)
    typed = {f"{name}_{suffixes[type(value)]}": value for name, value in attributes.items()}
    y = graph.op(op_type, *tensors, **typed)
    # Many of the exporter's own rules fail without the rank, and some without the channels.
    shapes: list[Any] = [symbolic_helper._get_tensor_sizes(tensor) for tensor in tensors]
    if None not in shapes:
        sizes = op.output_sizes([list(map(Size, shape)) for shape in shapes])
        y.setType(tensors[0].type().with_sizes([size.value for size in sizes]))
    return y


torch.onnx.register_custom_op_symbolic(NAME, _for_torchscript, MIN_OPSET)
