"""The ONNX functions that keep a rewritten model portable."""

from onnx import FunctionProto, ModelProto, NodeProto, helper

from trt_fancy.families.catalogue import family_of
from trt_fancy.graph import walk
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.emitter import REFERENCES_FROM_OPSET, Emitter
from trt_fancy_plugins import files
from trt_fancy_plugins.ops import fields
from trt_fancy_plugins.ops.operator import BaseOperator

_IR_WITH_OVERLOADS = 10


def _function(
    op_type: str, op: BaseOperator, dtype: str, rank: int | None, opset: int
) -> FunctionProto:
    """Like the kernel, the body computes in FP32 and rounds once. x has the type `dtype`."""
    written = fields.encode(op)
    out = Emitter(opset, written)
    found = family_of(op).emit_body(op, out, rank)
    results = [found] if isinstance(found, str) else found
    outputs = ["y", *(f"y{position}" for position in range(1, len(results)))]
    casts = [
        helper.make_node("Cast", [result], [name], to=onnx_type(to))
        for result, name, to in zip(results, outputs, op.output_types([dtype]), strict=True)
    ]
    function = helper.make_function(
        domain=fields.NAMESPACE,
        fname=op_type,
        inputs=out.inputs,
        outputs=outputs,
        nodes=[*out.nodes, *casts],
        opset_imports=[helper.make_opsetid("", opset)],
        attributes=sorted([*written, "plugin_namespace", "plugin_version"]),
    )
    digest = files.digest(function.SerializeToString())[:8]
    function.overload = f"{op.activation}_{op.output_types([dtype])[0]}_{digest}"
    return function


def _guard(op_type: str, opset: int) -> FunctionProto:
    """An overload that nothing calls, and that TensorRT cannot import.

    Where a plugin is not registered, TensorRT builds the first function of that name, whatever
    domain or overload the node asks for. With this one first, it fails instead.
    """
    reason = "these nodes need the trt_fancy plugins: call trt_fancy_plugins.register()"
    node = helper.make_node("Det" if opset >= 11 else "Multinomial", ["x"], ["y"], reason)
    imports = [helper.make_opsetid("", opset)]
    return helper.make_function(
        fields.NAMESPACE, op_type, ["x"], ["y"], [node], imports, overload="needs_plugins"
    )


class FunctionLibrary:
    """Gives plugin nodes their functions: one overload for each variant."""

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._opset = walk.opset_of(model)
        self._made: dict[str, FunctionProto] = {}

    def attach(self, node: NodeProto, op: BaseOperator, dtype: str, rank: int | None) -> None:
        by_name = self._opset >= REFERENCES_FROM_OPSET
        variant = [
            (key, None if by_name and isinstance(value, float) else value)
            for key, value in fields.encode(op).items()
        ]
        key = repr((node.op_type, variant, dtype, family_of(op).body_variant(op, rank)))
        if key not in self._made:
            self._made[key] = _function(node.op_type, op, dtype, rank, self._opset)
        node.overload = self._made[key].overload

    def commit(self) -> None:
        """Adds the new functions to the model, and drops those of ours that nothing calls."""
        model = self._model
        called = {(n.op_type, n.overload) for n in walk.model_nodes(model) if walk.is_plugin(n)}
        ours = [f for f in (*model.functions, *self._made.values()) if f.domain == fields.NAMESPACE]
        needed = {(f.name, f.overload): f for f in ours if (f.name, f.overload) in called}
        functions = [f for f in model.functions if f.domain != fields.NAMESPACE]
        functions += [needed[key] for key in sorted(needed)]
        foreign = {n.op_type for n in walk.model_nodes(model) if not walk.is_plugin(n)}
        for name in sorted({name for name, _ in needed}):
            namesakes = [index for index, f in enumerate(functions) if f.name == name]
            if len(namesakes) > 1 or name in foreign:
                functions.insert(namesakes[0], _guard(name, self._opset))
        del model.functions[:]
        model.functions.extend(functions)
        if needed:
            walk.raise_ir_version(model, _IR_WITH_OVERLOADS)
            if all(entry.domain != fields.NAMESPACE for entry in model.opset_import):
                model.opset_import.add(domain=fields.NAMESPACE, version=1)
        elif not called:
            kept = [entry for entry in model.opset_import if entry.domain != fields.NAMESPACE]
            del model.opset_import[:]
            model.opset_import.extend(kept)
