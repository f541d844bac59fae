"""Computes in INT32 what a model computes in UINT8, INT16 or UINT16.

TensorRT has no 16-bit integers, and takes UINT8 only as an input or an output, next to a Cast.

Each widened node is followed by a Cast back to its narrow type, of values that fit that type. Its
readers come later and go round that Cast, so only those that make an output are left.
"""

import numpy as np

from trt_fancy.graph import weights
from trt_fancy.graph.body import Insertion
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.naming import keep_name
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.derived import Declined

_OPSET = 10  # for Mod
_NARROW = {onnx_type(name): name for name in ("int16", "uint16", "uint8")}
_CAN_OVERFLOW = {"Abs", "Add", "Div", "Mul", "Neg", "Sub"}
_FOR_FLOATS = {"MaxPool", "Resize"}
_OTHER_RESULT = ops.SHAPE_READERS | {
    *("ArgMax", "ArgMin", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
}
OPERATORS = (
    ops.SELECTIONS | _CAN_OVERFLOW | _FOR_FLOATS | _OTHER_RESULT | {"Clip", "Max", "Min", "Mod"}
)


def _element_type(name: str, scope: Scope) -> int:
    """The type of an input, a constant or a Cast, and otherwise 0. This needs no inference."""
    if node := scope.producer(name):
        if node.op == "CastLike":
            return _element_type(node.input(1), scope)
        if node.op == "Constant":
            return int(getattr(node.attributes.get("value"), "data_type", 0))
        return int(node.attributes["to"]) if node.op == "Cast" else 0
    declared = scope.declared_types.get(name, 0)
    return declared or (_element_type(name, scope.parent) if scope.parent else 0)


def _narrow_type(name: str, scope: Scope) -> str:
    return _NARROW.get(_element_type(name, scope), "")


def _widened(name: str, scope: Scope, out: Insertion) -> str:
    source = scope.producer(name)
    if source and source.op == "Cast":
        return source.input(0)
    if (stored := scope.stored(name)) and stored.data_type != onnx_type("uint8"):
        return out.constant(weights.to_array(stored), np.int32, f"{name}.int32")
    return out.cast(name, "int32")


def _wrapped(out: Insertion, tensor: str, narrow: str, wide: str = "int32") -> str:
    """The values modulo the range of `narrow`, as an overflow of that type leaves them."""
    info = np.iinfo(narrow)
    modulus = out.constant(info.max - info.min + 1, wide)
    if not info.min:
        return out.emit("Mod", tensor, modulus)
    lowest = out.constant(info.min, wide)
    return out.emit("Add", out.emit("Mod", out.emit("Sub", tensor, lowest), modulus), lowest)


def _is_clipped(name: str, narrow: str, scope: Scope) -> bool:
    clip, info = scope.producer(name), np.iinfo(narrow)
    if not clip or clip.op != "Clip":
        return False
    low, high = (scope.argument(clip, key) for key in ("min", "max"))
    return bool(low and high and info.min <= low[0] <= high[0] <= info.max)


def _widen_cast(node: Node, scope: Scope) -> bool:
    source, out = node.input(0), scope.before(node)
    before, after = _narrow_type(source, scope), _narrow_type(node.output, scope)
    is_read = bool(after) and any(each.op in OPERATORS for each in scope.readers(node.output))
    if not is_read:
        made_by = scope.producer(source) if before else None
        is_inner = made_by and made_by.op == "Cast"
        if is_inner or (before in ("int16", "uint16") and scope.stored(source)):
            node.set_input(0, _widened(source, scope, out))
            return True
        return False
    fits = before == after or before == "uint8" or _is_clipped(source, after, scope)
    if before:
        source = _widened(source, scope, out)
    elif scope.dtype(source) == "int64":
        source, fits = out.cast(_wrapped(out, source, after, "int64"), "int32"), True
    else:
        source, fits = out.cast(source, "int32"), fits or scope.dtype(source) == "bool"
    source = source if fits else _wrapped(out, source, after)
    scope.remove(node)
    out.emit("Cast", source, to=onnx_type(after), output=node.output, name=node.proto.name)
    return True


def widen(node: Node, scope: Scope) -> bool:
    if scope.opset < _OPSET and any(_narrow_type(n, scope) for n in (*node.sources, node.output)):
        raise Declined(f"the model's opset is below {_OPSET}")
    if node.op in ops.CASTS:
        return _widen_cast(node, scope)
    narrow = next(filter(None, (_narrow_type(name, scope) for name in node.sources)), "")
    if not narrow or (node.op in ops.SHAPE_READERS and not scope.producer(node.input(0))):
        return False
    if node.op == "Resize" and node.attributes.get("mode", b"nearest") != b"nearest":
        raise Declined(f"ONNX does not say how an interpolation is rounded to {narrow}")
    types = [name and (_narrow_type(name, scope) or scope.dtype(name)) for name in node.proto.input]
    if any(name and not dtype for name, dtype in zip(node.proto.input, types, strict=True)):
        raise Declined("the type of one of its inputs is not known")
    before, after = scope.before(node), scope.after(node)
    inputs = [
        _widened(name, scope, before) if dtype == narrow else name
        for name, dtype in zip(node.proto.input, types, strict=True)
    ]
    if node.op in _FOR_FLOATS:
        inputs[0] = before.cast(inputs[0], "float32")
    node.set_inputs(inputs)
    if node.op in _OTHER_RESULT:
        return True
    results = list(node.proto.output[: None if node.op == "Split" else 1])
    wide = {name: scope.new_name(f"{name}.wide") for name in results}
    keep_name(node, scope)
    node.set_outputs([wide.get(name, name) for name in node.proto.output])
    can_overflow = node.op in _CAN_OVERFLOW or node.attributes.get("reduction", b"none") != b"none"
    for name, tensor in wide.items():
        tensor = after.cast(tensor, "int32") if node.op in _FOR_FLOATS else tensor
        after.cast(_wrapped(after, tensor, narrow) if can_overflow else tensor, narrow, output=name)
    return True


def widen_table(node: Node, scope: Scope) -> bool:
    """TensorRT takes an INT8 constant to be a quantised weight, which only a DQ may read."""
    table, out = node.input(0), scope.before(node)
    if _element_type(table, scope) != onnx_type("int8") or not scope.stored(table):
        return False
    if node.op == "Cast":
        node.set_input(0, _widened(table, scope, out))
        return True
    if scope.is_weight(node.output):
        return False
    rows = out.emit("Gather", _widened(table, scope, out), node.input(1), **node.attributes)
    scope.remove(node)
    out.cast(rows, "int8", output=node.output)
    return True
