"""ONNX's own inference: of a copy of the whole model that has no weights, and of one node."""

import logging
from collections.abc import Mapping, Set
from functools import lru_cache

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from trt_fancy.graph import nodes, walk, weights
from trt_fancy.graph.calls import check_expansion
from trt_fancy.graph.dtypes import onnx_type, type_name
from trt_fancy.graph.shapes.signatures import implied_types
from trt_fancy_plugins.io.tensors import Dim, TensorInfo, numpy_type
from trt_fancy_plugins.trt.order import UNCHANGED

_log = logging.getLogger(__name__)
_INFERENCE_ERRORS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ValueError,
    RuntimeError,
)
_NORMS_WITHOUT_INFERENCE = ("GroupNormalization", "MeanVarianceNormalization")

_VARIES = "trt_fancy.varies"

PLACEHOLDERS = ("", "?", "-1", "None")
"""What some exporters call every dynamic dimension. Two dimensions so named need not be equal."""

SHAPE_DATA_LIMIT = 256
"""Inference reads the values of tensors up to this size: shapes, axes and the like."""


def info_of(proto: TypeProto) -> TensorInfo:
    tensor = proto.tensor_type
    if not tensor.HasField("shape"):
        return TensorInfo(type_name(tensor.elem_type))
    dims = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else str(d.dim_param) or None
        for d in tensor.shape.dim
    )
    return TensorInfo(type_name(tensor.elem_type), tuple(dims))


def is_anonymous(dim: Dim) -> bool:
    """Whether a dimension is neither a number nor named by the model. ONNX names it `unk__N`."""
    return dim is None or (isinstance(dim, str) and dim.startswith("unk__"))


def type_proto(info: TensorInfo) -> TypeProto:
    return helper.make_tensor_type_proto(onnx_type(info.dtype), info.shape)


def is_imported_bias_act(node: NodeProto) -> bool:
    return node.op_type == "FusedBiasAct" and not walk.is_plugin(node)


def _strip(tensor: TensorProto) -> TensorProto:
    if weights.element_count(tensor) <= SHAPE_DATA_LIMIT and not weights.is_external(tensor):
        return tensor
    return TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)


def _stand_in(node: NodeProto) -> NodeProto:
    """A standard node with the same output type and shape. Other plugins have their functions."""
    if walk.is_plugin(node) and nodes.order_of(node) != UNCHANGED:  # its function does not fit
        return helper.make_node("Reordered", node.input, node.output, domain=node.domain)
    if walk.is_plugin(node) and (positions := nodes.op_of(node).shaped_by):
        return helper.make_node("Sum", [node.input[i] for i in positions], node.output)
    if is_imported_bias_act(node):
        return helper.make_node("Identity", node.input[:1], node.output[:1])
    if walk.standard_op(node) in _NORMS_WITHOUT_INFERENCE:
        return helper.make_node("Identity", node.input[:1], node.output)
    if walk.standard_op(node) in ("GreaterOrEqual", "LessOrEqual"):  # no inference below opset 16
        return helper.make_node("Less", node.input, node.output)
    if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
        return helper.make_node("Constant", [], node.output, value=_strip(node.attribute[0].t))
    return node


def _skeleton(graph: GraphProto, into: GraphProto, trust_shapes: bool) -> None:
    into.name = graph.name
    into.input.extend(graph.input)
    into.output.extend(graph.output)
    given = walk.declared_names(graph)  # some exporters declare their initializers too
    into.value_info.extend(value for value in graph.value_info if value.name not in given)
    into.initializer.extend(map(_strip, graph.initializer))
    into.sparse_initializer.extend(graph.sparse_initializer)
    for value in (*into.input, *into.output, *into.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value < 0:
                dim.ClearField("dim_value")
    for value in () if trust_shapes else (*into.output, *into.value_info):
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    for node in graph.node:
        into.node.append(_stand_in(node))
        for source, copy in zip(walk.subgraphs(node), walk.subgraphs(into.node[-1]), strict=False):
            copy.Clear()
            _skeleton(source, copy, trust_shapes)


def _skeleton_of(model: ModelProto, trust_shapes: bool = True) -> ModelProto:
    check_expansion(model)
    skeleton = ModelProto(
        ir_version=max(model.ir_version, 4),
        opset_import=model.opset_import,
        functions=model.functions,
    )
    _skeleton(model.graph, skeleton.graph, trust_shapes)
    return skeleton


@lru_cache(maxsize=64)
def _log_once(failure: str) -> None:
    """Logs each failure once, although a model is inferred several times."""
    _log.info("Shape inference failed, so some types and shapes are not known: %s", failure)


def _inferred(skeleton: ModelProto) -> ModelProto:
    if _log.isEnabledFor(logging.INFO):  # only the strict mode tells which nodes it gave up on
        try:
            onnx.shape_inference.infer_shapes(skeleton, strict_mode=True)
        except _INFERENCE_ERRORS as error:
            _log_once(str(error).partition("\n")[0])
    try:
        return onnx.shape_inference.infer_shapes(skeleton)
    except _INFERENCE_ERRORS as error:  # sites that need what stays unknown are declined
        _log_once(str(error).partition("\n")[0])
        return skeleton


def _untyped(graph: GraphProto) -> list[str]:
    typed = {v.name for v in (*graph.value_info, *graph.output) if v.type.WhichOneof("value")}
    return [name for node in graph.node for name in node.output if name and name not in typed]


def _declare_implied(graph: GraphProto, opset: int, outer: Mapping[str, str]) -> bool:
    """Declares the types that inference missed. Returns whether it found any."""
    if not any(map(_untyped, walk.all_graphs(graph))):
        return False
    known = {name: info.dtype for name, info in tensor_infos(graph).items() if info.dtype}
    types = implied_types(graph, opset, {**outer, **known})
    found = {name: type_proto(TensorInfo(types[name])) for name in _untyped(graph) if name in types}
    walk.drop_named(graph.value_info, set(found))
    graph.value_info.extend(helper.make_value_info(*item) for item in found.items())
    inner = [_declare_implied(g, opset, types) for node in graph.node for g in walk.subgraphs(node)]
    return bool(found) or any(inner)


def _corrected(declared: TensorInfo, actual: TensorInfo) -> TensorInfo:
    """The declaration without the type and sizes that `actual` contradicts."""
    dtype = declared.dtype and (actual.dtype or declared.dtype)
    if declared.shape is None or actual.shape is None:
        return TensorInfo(dtype, declared.shape)
    if declared.rank != actual.rank:
        return TensorInfo(dtype, (None,) * len(actual.shape))

    def is_wrong(said: Dim, size: Dim) -> bool:
        return isinstance(said, int) and (isinstance(size, int) or size == _VARIES) and size != said

    pairs = zip(declared.shape, actual.shape, strict=True)
    return TensorInfo(dtype, tuple(None if is_wrong(said, size) else said for said, size in pairs))


def _forget(graph: GraphProto, functions: Set[tuple[str, str]]) -> None:
    """Drops the value_info that inference can work out: all but that of foreign operators."""
    foreign = {
        name
        for node in graph.node
        if not (onnx.defs.has(walk.standard_op(node)) or walk.is_plugin(node))
        and (node.domain, node.op_type) not in functions
        for name in node.output
    }
    walk.drop_named(graph.value_info, {value.name for value in graph.value_info} - foreign)


def stale_declarations(model: ModelProto) -> dict[str, TensorInfo]:
    """The tensors whose declared type or shape contradicts their node, each with a correct one.

    Editing a graph leaves these behind, as when a batch of 1 is made dynamic on the inputs alone.
    """
    bare, functions = _skeleton_of(model), {(f.domain, f.name) for f in model.functions}
    for value in bare.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if not dim.HasField("dim_value"):
                dim.dim_param = _VARIES
    for graph in walk.all_graphs(bare.graph):
        _forget(graph, functions)
        for value in graph.output:
            value.ClearField("type")
    stale = {}
    pairs = zip(walk.all_graphs(model.graph), walk.all_graphs(_inferred(bare).graph), strict=True)
    for graph, inferred in pairs:
        infos = tensor_infos(inferred)
        for value in (*graph.value_info, *graph.output):
            declared = info_of(value.type)
            if (right := _corrected(declared, infos.get(value.name, declared))) != declared:
                stale[value.name] = right
    return stale


def drop_stale(model: ModelProto, stale: Mapping[str, TensorInfo]) -> None:
    """Corrects the outputs among `stale`. Where one value_info is wrong, none is trusted."""
    functions = {(f.domain, f.name) for f in model.functions}
    for graph in walk.all_graphs(model.graph) if stale else ():
        _forget(graph, functions)
        for value in graph.output:
            if value.name in stale and stale[value.name].dtype:
                value.type.CopyFrom(type_proto(stale[value.name]))


def infer(model: ModelProto, shapes: Mapping[str, tuple[int, ...]] | None = None) -> GraphProto:
    """A graph of the same structure whose value_info is filled in, for the given input shapes."""
    skeleton = _skeleton_of(model, trust_shapes=not shapes)
    if any(graph.value_info for graph in walk.all_graphs(skeleton.graph)):
        drop_stale(skeleton, stale_declarations(skeleton))
    for value in skeleton.graph.input:
        if shapes and value.name in shapes:
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element, shapes[value.name]))
    skeleton = _inferred(skeleton)
    while _declare_implied(skeleton.graph, walk.opset_of(model), {}):
        skeleton = _inferred(skeleton)
    return skeleton.graph


def tensor_infos(graph: GraphProto) -> dict[str, TensorInfo]:
    infos = {t.name: TensorInfo(type_name(t.data_type), tuple(t.dims)) for t in graph.initializer}
    parsed: dict[bytes, TensorInfo] = {}  # most tensors share their type and shape with others
    for value in (*graph.value_info, *graph.output, *graph.input):
        key = value.type.SerializeToString()
        info = parsed.get(key) or parsed.setdefault(key, info_of(value.type))
        if info.shape is not None or value.name not in infos:
            infos[value.name] = info
    return infos


def anonymous(node: NodeProto) -> NodeProto:
    """A copy with its inputs and outputs named by position, so that like nodes are equal."""
    copy = NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
    copy.input.extend([name and f"<input {i}>" for i, name in enumerate(node.input)])
    copy.output.extend([name and f"<output {i}>" for i, name in enumerate(node.output)])
    return copy


@lru_cache(maxsize=4096)
def _infer_anonymous(
    serialized: bytes, opset: int, *inputs: tuple[str, TensorInfo, bytes | None]
) -> list[TensorInfo | None]:
    node = NodeProto.FromString(serialized)
    try:
        found = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(walk.standard_op(node), opset),
            node,
            {name: type_proto(info) for name, info, _ in inputs},
            {
                name: numpy_helper.from_array(np.ndarray(info.sizes, numpy_type(info.dtype), data))
                for name, info, data in inputs
                if data is not None
            },
            opset_imports=[helper.make_opsetid("", opset)],
        )
    except Exception as error:  # onnx raises a different type for each way of not knowing
        _log.debug("ONNX cannot infer the outputs of a %s node: %r", node.op_type, error)
        found = {}
    return [info_of(found[name]) if name in found else None for name in node.output]


def infer_node(
    node: NodeProto, opset: int, infos: Mapping[str, TensorInfo], data: Mapping[str, np.ndarray]
) -> dict[str, TensorInfo]:
    """The outputs of one standard node, as far as its inputs' `infos` and small `data` tell."""
    node = _stand_in(node)
    copy = anonymous(node)
    names = dict(zip(copy.input, node.input, strict=True))
    if has_subgraphs := bool(walk.subgraphs(node)):
        names |= {name: name for name in walk.reads(node)}
    inputs = (
        (label, infos.get(name, TensorInfo()), data[name].tobytes() if name in data else None)
        for label, name in names.items()
        if name
    )
    work_out = _infer_anonymous.__wrapped__ if has_subgraphs else _infer_anonymous
    found = work_out(copy.SerializeToString(), opset, *inputs)
    return {name: info for name, info in zip(node.output, found, strict=True) if info}
