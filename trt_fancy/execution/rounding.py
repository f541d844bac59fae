"""Makes ONNX Runtime compute in an engine's types: real FP16 and BF16, and FP32 in place of FP64.

On the CPU it runs a chain of FP16 nodes in FP32 and rounds only at the end, and it has hardly any
BF16 kernels. Here each node computes in FP32, as a GPU's accumulators do, and rounds its results.
"""

from collections.abc import Collection

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from trt_fancy.graph import walk, weights
from trt_fancy.graph.dtypes import onnx_type, type_name
from trt_fancy.graph.ends import retype_ends
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.precision.operators import HALF_TYPES

_OUTPUT_TYPES = ("to", "dtype", "output_dtype", "output_datatype")
_LARGEST_FP32 = np.finfo(np.float32).max


def _mentions(model: ModelProto, dtype: str) -> list[tuple[object, str]]:
    """Lists each tensor, declaration and attribute that names `dtype`, with the field that does."""
    found: list[tuple[object, str]] = [(tensor, "data_type") for tensor in walk.all_tensors(model)]
    graphs = [model.graph]
    for node in walk.model_nodes(model):
        graphs += walk.subgraphs(node)
        if walk.standard_op(node):
            found += [(a, "i") for a in node.attribute if a.name in (*_OUTPUT_TYPES, "stash_type")]
    declared = [value for g in graphs for value in (*g.input, *g.output, *g.value_info)]
    declared += [value for function in model.functions for value in function.value_info]
    for kind in (value.type for value in declared):
        while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
            kind = getattr(kind, field).elem_type
        found.append((kind.tensor_type, "elem_type"))
    code = onnx_type(dtype)
    return [(message, field) for message, field in found if getattr(message, field) == code]


def _in_fp32(tensor: TensorProto) -> TensorProto:
    array = weights.to_array(tensor).astype(np.float64, copy=False)
    array = np.where(np.isinf(array), array, array.clip(-_LARGEST_FP32, _LARGEST_FP32))
    return numpy_helper.from_array(array.astype(np.float32), tensor.name)


def has_float64(model: ModelProto) -> bool:
    return bool(_mentions(model, "float64"))


def without_float64(model: ModelProto) -> ModelProto:
    """Returns a copy in which every FP64 tensor is FP32, or `model` itself if it has none."""
    if not has_float64(model):
        return model
    for message, field in _mentions(model := walk.copy_of(model), "float64"):
        if isinstance(message, TensorProto):
            message.CopyFrom(_in_fp32(message))
        else:
            setattr(message, field, TensorProto.FLOAT)
    return model


def _computes(node: Node, scope: Scope) -> bool:
    """Whether the node is arithmetic on typed tensors, and not control flow or a container."""
    names = filter(None, (*node.proto.input, *node.proto.output))
    return (
        node.op not in ("BitCast", "Cast", "Constant")
        and not scope.subgraphs(node)
        and all(scope.dtype(name) for name in names)
    )


def _round_results(scope: Scope, dtypes: Collection[str]) -> None:
    widened: dict[str, str] = {}
    for node in (node for node in scope.nodes if _computes(node, scope)):
        for key, value in node.attributes.items():
            if key in _OUTPUT_TYPES and isinstance(value, int) and type_name(value) in dtypes:
                node.set_attributes(**{key: TensorProto.FLOAT})
            elif isinstance(value, TensorProto) and type_name(value.data_type) in dtypes:
                node.set_attributes(**{key: _in_fp32(value)})
        for name in filter(None, node.proto.input):
            if name not in widened and scope.dtype(name) in dtypes:
                widened[name] = scope.before(node).cast(name, "float32")
        node.set_inputs(widened.get(name, name) for name in node.proto.input)
        rounded = (name for name in node.proto.output if name and scope.dtype(name) in dtypes)
        exact = {name: scope.new_name(f"{name}.exact") for name in rounded}
        node.set_outputs(exact.get(name, name) for name in node.proto.output)
        for name in exact:
            scope.after(node).cast(exact[name], scope.dtype(name), output=name)


def with_rounding(model: ModelProto, dtypes: Collection[str] = HALF_TYPES) -> ModelProto:
    """Returns a copy that rounds every tensor of the `dtypes`, or `model` itself if it has none.

    A plugin node rounds once, as its kernel does. BF16 inputs and outputs become FP32.
    """
    # A call can hand its function a type under any attribute name, which only inlining shows.
    if not (model.functions or any(_mentions(model, dtype) for dtype in dtypes)):
        return model
    Inliner(graph := Graph(walk.copy_of(model)), lambda node: True)
    if not any(
        scope.dtype(name) in dtypes
        for scope in graph.walk()
        for node in scope.nodes
        for name in (*node.sources, *node.proto.output)
    ):
        return model
    del graph.model.functions[:]
    for scope in graph.walk():
        _round_results(scope, dtypes)
    retype_ends(graph, "bfloat16")  # ONNX Runtime's numpy API has no BF16
    return graph.save()
