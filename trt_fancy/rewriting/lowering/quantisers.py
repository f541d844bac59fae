"""Computes in floats the Q and DQ nodes that TensorRT has no quantised kernels for.

It takes signed levels whose zero point is zero. Those patterns stay, and run in INT8 or FP8.
"""

import numpy as np

from trt_fancy.graph.dataflow import origin, producer_op
from trt_fancy.graph.dtypes import type_name
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.derived import Declined
from trt_fancy.rewriting.lowering.levels import LEVEL_TYPES, Levels
from trt_fancy_plugins.io.tensors import numpy_type

_INTEGERS = (*LEVEL_TYPES, "int32", "int4", "uint4")
_MOVES = (ops.DATA_MOVEMENT - ops.CASTS) | {"MaxPool"}


def _is_symmetric(node: Node, dtype: str, scope: Scope) -> bool:
    """Whether the levels are of a signed type that TensorRT has, and centred on zero."""
    if dtype not in ("int8", "int4") or not node.op:
        return False
    zero = scope.constant(node.input(2)) if node.input(2) else np.zeros(())
    return zero is not None and not zero.astype(np.int8).any()


def _parameters(node: Node, scope: Scope, levels: Levels) -> list[np.ndarray | str]:
    """The scale and the zero point, in a shape that broadcasts. Constants come as arrays."""
    names = [name for name in node.proto.input[1:] if name]
    axis, block = node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
    values, shape = [levels.value(name) for name in names], scope.shape(node.input(0))
    if scope.shape(names[0]) in ((), (1,)):
        target: list[int] = []
    elif shape is None:
        raise Declined("it has a scale for each channel, and the rank of its input is not known")
    elif not block:
        target = [-1] + [1] * (len(shape) - 1 - axis % len(shape))
    elif isinstance(length := shape[axis], int) and all(v is not None for v in values):
        return [v.take(np.arange(length) // block, axis) for v in values if v is not None]
    else:
        raise Declined("its blocks need constant scales and zero points, and a fixed length")
    return [
        levels.emit("Reshape", levels.floats(name), shape=target)
        if v is None
        else v.reshape(target)
        for name, v in zip(names, values, strict=True)
    ]


def _tensors(parameters: list[np.ndarray | str], levels: Levels) -> tuple[str, str]:
    scale, *zero = (p if isinstance(p, str) else levels.out.constant(p) for p in parameters)
    return scale, "".join(zero)


def quantise(node: Node, scope: Scope) -> bool:
    asked = type_name(node.attributes.get("output_dtype", 0)) or "uint8"
    dtype = scope.dtype(node.input(2)) if node.input(2) else asked
    is_cast = any(reader.op == "Cast" for reader in scope.readers(node.output))
    if dtype not in _INTEGERS or (_is_symmetric(node, dtype, scope) and not is_cast):
        return False
    if dtype not in LEVEL_TYPES:
        raise Declined(f"its levels are {dtype}, not of 8 or 16 bits")
    levels = Levels(node, scope)
    scale, zero = _tensors(_parameters(node, scope, levels), levels)
    steps = levels.emit("Div", levels.floats(node.input(0)), scale)
    precision = type_name(node.attributes.get("precision", 0)) or scope.dtype(node.input(1))
    if precision in ("float16", "bfloat16"):
        steps = levels.out.cast(levels.out.cast(steps, precision), "float32")
    levels.finish(steps, zero, dtype)
    return True


def _has_quantised_source(name: str, scope: Scope) -> bool:
    """TensorRT dequantises a weight, an input, or what a Q has made, but no rows of a table."""
    source = origin(name, scope, _MOVES)
    if scope.is_weight(source):
        return scope.is_weight(name)
    return producer_op(source, scope) != "Cast"


def dequantise(node: Node, scope: Scope) -> bool:
    source = node.input(0)
    dtype = scope.dtype(node.input(2) or source)
    if dtype not in _INTEGERS:
        return False
    if _is_symmetric(node, dtype, scope) and _has_quantised_source(source, scope):
        return False
    result = type_name(node.attributes.get("output_dtype", 0)) or scope.dtype(node.input(1))
    levels = Levels(node, scope)
    value = levels.value(source)
    if dtype.endswith("int4") and value is None:
        raise Declined("its 4-bit levels are not constant")
    parameters = _parameters(node, scope, levels)
    known = [p.astype(np.float32) for p in parameters if not isinstance(p, str)]
    if value is not None and len(known) == len(parameters) and node.output not in scope.outputs:
        folded = (value.astype(np.float32) - sum(known[1:])) * known[0]
        scope.remove(node)
        levels.weight(folded.astype(numpy_type(result)), source, node.output)
        return True
    scale, zero = _tensors(parameters, levels)
    levels.replace(levels.emit("Mul", levels.centred(source, zero), scale), result)
    return True


def by_range(node: Node, scope: Scope) -> bool:
    """An input of zeros gets the scale 1, as in ONNX Runtime. ONNX's formula gives 0 / 0."""
    levels, x = Levels(node, scope), node.input(0)
    emit, out = levels.emit, levels.out
    nothing, one, steps = (out.constant(number) for number in (0, 1, 255))
    low = emit("Min", emit("ReduceMin", x, keepdims=0), nothing)
    span = emit("Sub", emit("Max", emit("ReduceMax", x, keepdims=0), nothing), low)
    scale = emit("Where", emit("Greater", span, nothing), emit("Div", span, steps), one)
    zero = emit("Clip", emit("Round", emit("Div", emit("Neg", low), scale)), min=0.0, max=255.0)
    _, scale_name, zero_name = node.proto.output
    levels.finish(emit("Div", x, scale), zero, "uint8")
    out.emit("Identity", scale, output=scale_name)
    out.cast(zero, "uint8", output=zero_name)
    return True
