"""Plugin nodes: making them, and reading them back."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, helper

from trt_fancy.graph import walk
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.ops import fields
from trt_fancy_plugins.ops.operator import BaseOperator, GeneratedOperator
from trt_fancy_plugins.trt.order import Order

_MARKERS = {"plugin_namespace": fields.NAMESPACE, "plugin_version": fields.PLUGIN_VERSION}


def make_node(
    op: BaseOperator,
    inputs: Sequence[str],
    output: str | Sequence[str],
    name: str = "",
    op_type: str | None = None,
) -> NodeProto:
    """A plugin node for any Op. `rewrite` gives it its function and checks it against the graph.

    Args:
        op: What the node computes.
        inputs: The names of the values that it reads, in the order of `op.input_names`.
        output: The name of the value that it makes, or of each if it makes several.
        name: The node's own name.
        op_type: The plugin's name. By default, the one that suits `op`.
    """
    # Without the two markers, TensorRT silently prefers a function or built-in of the same name.
    with np.errstate(over="ignore"):
        values = {
            key: float(np.float32(value)) if isinstance(value, float) else value
            for key, value in fields.encode(op).items()
        }
    outputs = [output] if isinstance(output, str) else output
    node = helper.make_node(
        op_type or op.plugin_name, inputs, outputs, name, domain=fields.NAMESPACE
    )
    node.attribute.extend(
        helper.make_attribute(*item) for item in sorted({**values, **_MARKERS}.items())
    )
    return node


def op_of(node: NodeProto) -> BaseOperator:
    values = walk.attributes(node)
    try:
        if values.get("plugin_version", b"1") != fields.PLUGIN_VERSION.encode():
            raise FancyError("Its plugin version is newer than this trt-fancy. Upgrade trt-fancy.")
        given = {key: value for key, value in values.items() if key not in _MARKERS | Order.FIELDS}
        op = fields.decode(node.op_type, given)
        counts = (len(node.input), len(node.output)) == (len(op.input_names), op.output_count)
        if not (counts and all(node.input) and all(node.output)):
            outputs = "one output" if op.output_count == 1 else f"{op.output_count} outputs"
            raise FancyError(f"It needs {outputs}, and these inputs: {', '.join(op.input_names)}.")
    except FancyError as error:
        raise FancyError(f"{walk.label(node)}: {error}") from error
    return op


def generated_op(node: NodeProto) -> GeneratedOperator:
    """`op_of` for a node that `walk.is_region`."""
    op = op_of(node)
    assert isinstance(op, GeneratedOperator)
    return op


def order_of(node: NodeProto) -> Order:
    """Only the copy of a model that goes to TensorRT has plugin nodes in another order."""
    return Order.from_fields(walk.attributes(node))
