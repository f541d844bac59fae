"""Plugin nodes: making them, reading them back, and keeping their functions in the model."""

from collections.abc import Sequence

import numpy as np
from onnx import FunctionProto, ModelProto, NodeProto, helper

from trt_fancy.graph import walk
from trt_fancy.graph.body import REFERENCES_FROM_OPSET, make_function
from trt_fancy_plugins import fields
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.op import STATISTICS, Op

_MARKERS = {"plugin_namespace": fields.NAMESPACE, "plugin_version": fields.PLUGIN_VERSION}
_IR_WITH_OVERLOADS = 10


def plugin_name(op: Op) -> str:
    if op.order:
        return fields.GRADIENT
    if set(op.operands) & set(STATISTICS):
        return fields.BATCH_NORM
    return fields.ACTIVATION if len(op.steps) == 1 else fields.BIAS_ACT


def make_node(
    op: Op, inputs: Sequence[str], output: str, name: str = "", op_type: str | None = None
) -> NodeProto:
    """A plugin node for any Op. `rewrite` gives it its function and checks it against the graph."""
    # Without the two markers, TensorRT silently prefers a function or built-in of the same name.
    with np.errstate(over="ignore"):
        values = {
            key: float(np.float32(value)) if isinstance(value, float) else value
            for key, value in fields.encode(op).items()
        }
    node = helper.make_node(
        op_type or plugin_name(op), inputs, [output], name, domain=fields.NAMESPACE
    )
    node.attribute.extend(
        helper.make_attribute(*item) for item in sorted({**values, **_MARKERS}.items())
    )
    return node


def op_of(node: NodeProto) -> Op:
    values = walk.attributes(node)
    try:
        if values.get("plugin_version", b"1") != fields.PLUGIN_VERSION.encode():
            raise FancyError("Its plugin version is newer than this trt-fancy. Upgrade trt-fancy.")
        op = fields.decode({key: value for key, value in values.items() if key not in _MARKERS})
        if len(node.input) != len(op.input_names) or not all(node.input) or len(node.output) != 1:
            raise FancyError(f"It needs one output, and these inputs: {', '.join(op.input_names)}.")
    except FancyError as error:
        raise FancyError(f"{walk.label(node)}: {error}") from error
    return op


class FunctionLibrary:
    """Gives plugin nodes their functions: one overload for each variant."""

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._opset = walk.opset_of(model)
        self._made: dict[str, FunctionProto] = {}

    def attach(self, node: NodeProto, op: Op, dtype: str, rank: int | None) -> None:
        by_name = self._opset >= REFERENCES_FROM_OPSET
        variant = [
            (key, None if by_name and isinstance(value, float) else value)
            for key, value in fields.encode(op).items()
        ]
        key = repr((node.op_type, variant, len(op.steps), dtype, rank if op.axes else None))
        if key not in self._made:
            self._made[key] = make_function(node.op_type, op, dtype, rank, self._opset)
        node.overload = self._made[key].overload

    def commit(self) -> None:
        """Adds the new functions to the model, and drops those of ours that nothing calls."""
        model = self._model
        bodies = (model.graph, *model.functions)
        called = {
            (n.op_type, n.overload) for b in bodies for n in walk.all_nodes(b) if walk.is_plugin(n)
        }
        ours = [f for f in (*model.functions, *self._made.values()) if f.domain == fields.NAMESPACE]
        needed = {(f.name, f.overload): f for f in ours if (f.name, f.overload) in called}
        functions = [f for f in model.functions if f.domain != fields.NAMESPACE]
        functions += [needed[key] for key in sorted(needed)]
        del model.functions[:]
        model.functions.extend(functions)
        if needed:
            walk.raise_ir_version(model, _IR_WITH_OVERLOADS)
            if all(entry.domain != fields.NAMESPACE for entry in model.opset_import):
                model.opset_import.add(domain=fields.NAMESPACE, version=1)
