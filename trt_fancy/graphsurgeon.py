"""Importing this gives onnx-graphsurgeon's graphs a method, `fancy`, to place plugin nodes."""

from typing import Any

import onnx_graphsurgeon as gs

from trt_fancy.graph import nodes, walk
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.ops.operator import Operator


def fancy(graph: gs.Graph, op: Operator, *inputs: Any, name: str | None = None) -> gs.Variable:
    """Adds a plugin node, and returns its output.

    Args:
        graph: The graph, as `self`.
        op: What the node computes: an `Op`, a `Norm` or a `FilteredOp`.
        *inputs: Tensors or numpy arrays, in the order of `op.input_names`.
        name: The node's name. By default, a new one.
    """
    if not isinstance(op, Operator):
        raise FancyError(f"op is a {type(op).__name__}. Give an Op, a Norm or a FilteredOp.")
    if len(inputs) != len(op.input_names):
        raise FancyError(f"Pass these inputs: {', '.join(op.input_names)}.")
    node = nodes.make_node(op, [], "")
    values = walk.attributes(node).items()
    (output,) = graph.layer(
        inputs=list(inputs),
        outputs=[name or op.activation],
        op=node.op_type,
        domain=node.domain,
        attrs={key: value.decode() if isinstance(value, bytes) else value for key, value in values},
        **({"name": name} if name else {}),
    )
    output.dtype = output.inputs[0].inputs[0].dtype
    return output


gs.Graph.register()(fancy)
