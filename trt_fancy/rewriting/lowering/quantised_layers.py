"""Computes in floats the layers that take quantised tensors, as ONNX Runtime's quantiser writes.

Nothing of the quantisation is dropped. A product of levels is a product of whole numbers in FP32.
"""

import math

import numpy as np
from onnx import helper

from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.derived import Declined, known_shape
from trt_fancy.rewriting.lowering.levels import Levels
from trt_fancy_plugins.io.tensors import is_float

_EXACT_TERMS = 2**24 // 255**2
"""FP32 holds any sum of this many products of 8-bit levels exactly."""
_UNARY = {
    "QLinearGlobalAveragePool",
    "QLinearAveragePool",
    "QLinearLeakyRelu",
    "QLinearSigmoid",
    "QLinearSoftmax",
}
_PARTS = ("levels", "scale", "zero_point")
_BINARY = {"QLinearAdd", "QLinearMul"}
QLINEAR = {*_UNARY, *_BINARY, "QLinearConcat"}
FUSED = {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
QUANTISED = {"QLinearConv", "QLinearMatMul"}
INTEGER = {"ConvInteger", "MatMulInteger"}


def _spatial_rank(kernel: str, scope: Scope) -> int:
    return len(known_shape(kernel, scope)) - 2


def _sums(node: Node, scope: Scope, levels: Levels, x: tuple[str, str], w: tuple[str, str]) -> str:
    """The INT32 product of two tensors of levels, each given with its zero point.

    It is rounded, since a convolution may be computed through a transform.
    """
    if "Conv" in node.op:
        kernel = levels.centred(*w, trailing=_spatial_rank(w[0], scope) + 1)
        product = levels.emit("Conv", levels.centred(*x), kernel, **node.attributes)
    else:
        product = levels.emit("MatMul", levels.centred(*x, trailing=1), levels.centred(*w))
    return levels.emit("Round", product)


def _is_exact(node: Node, scope: Scope) -> bool:
    shape = scope.shape(node.input(1)) or (None,)
    summed = shape[1:] if node.op == "ConvInteger" else shape[-2:][:1]
    sizes = [size for size in summed if isinstance(size, int)]
    return bool(summed) and len(sizes) == len(summed) and math.prod(sizes) <= _EXACT_TERMS


def _becomes_float(name: str, scope: Scope) -> bool:
    return name not in scope.outputs and all(
        (reader.op == "Cast" and is_float(scope.dtype(reader.output)))
        or reader.op == "DequantizeLinear"
        or (reader.op == "Add" and _becomes_float(reader.output, scope))
        for reader in scope.readers(name)
    )


def integer_product(node: Node, scope: Scope) -> bool:
    if not (_becomes_float(node.output, scope) or _is_exact(node, scope)):
        raise Declined(
            f"its sums are used as integers, and FP32 holds those of only {_EXACT_TERMS} terms"
        )
    levels, (x, w, x_zero, w_zero) = Levels(node, scope), map(node.input, range(4))
    levels.replace(_sums(node, scope, levels, (x, x_zero), (w, w_zero)), "int32")
    return True


def quantised_product(node: Node, scope: Scope) -> bool:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = map(node.input, range(9))
    levels = Levels(node, scope)
    dtype, is_convolution = levels.type_of(zero), node.op == "QLinearConv"
    rows, channels = (0, _spatial_rank(w, scope)) if is_convolution else (1, 0)
    sums = levels.out.cast(_sums(node, scope, levels, (x, x_zero), (w, w_zero)), "int32")
    sums = levels.out.cast(sums, "float32")
    sums = levels.emit("Add", sums, levels.floats(bias, channels)) if bias else sums
    unit = levels.emit("Mul", levels.floats(x_scale, rows), levels.floats(w_scale, channels))
    steps = levels.emit("Mul", sums, levels.emit("Div", unit, levels.floats(scale, rows)))
    levels.finish(steps, levels.floats(zero, rows), dtype)
    return True


def between_quantisers(node: Node, scope: Scope) -> bool:
    """These operators are defined as a standard one between DQ nodes and a Q node."""
    levels, kind, attributes = Levels(node, scope), node.proto.op_type, dict(node.attributes)
    if attributes.pop("channels_last", 0):
        raise Declined("its channels come last")
    if kind == "QLinearSoftmax":
        if (attributes.pop("opset", scope.opset) < 13) != (scope.opset < 13):
            raise Declined("it is the Softmax of another opset than the model's")
        attributes.setdefault("axis", -1)
    if kind == "QLinearConcat":
        starts, result = range(2, len(node.proto.input), 3), 0
    else:
        starts, result = (range(0, 6, 3), 6) if kind in _BINARY else (range(1), 3)
    scale, zero = node.input(result), node.input(result + 1)
    dtype = levels.type_of(zero or node.input(starts[0]))
    operands = [levels.dequantised(*map(node.input, range(n, n + 3))) for n in starts]
    tensor = levels.emit(kind.removeprefix("QLinear"), *operands, **attributes)
    levels.finish(levels.emit("Div", tensor, levels.floats(scale)), levels.floats(zero), dtype)
    return True


def gemm(node: Node, scope: Scope) -> bool:
    """Its bias is in the unit of the sums, and without an output scale its result is a float."""
    x, x_scale, x_zero, w, w_scale, w_zero, bias, scale, zero = map(node.input, range(9))
    levels, given = Levels(node, scope), node.attributes
    dtype = levels.type_of(zero or x) if scale else "float32"
    flips = {key: given.get(key, 0) for key in ("transA", "transB")}
    operands = levels.centred(x, x_zero), levels.centred(w, w_zero, trailing=flips["transB"])
    sums = levels.emit("Round", levels.emit("Gemm", *operands, **flips))
    sums = levels.out.cast(levels.out.cast(sums, "int32"), "float32")
    sums = levels.emit("Add", sums, levels.floats(bias)) if bias else sums
    unit = levels.emit("Mul", levels.floats(x_scale), levels.floats(w_scale))
    unit = levels.emit("Mul", unit, levels.out.constant(np.float32(given.get("alpha", 1))))
    if scale:
        steps = levels.emit("Mul", sums, levels.emit("Div", unit, levels.floats(scale)))
        levels.finish(steps, levels.floats(zero), dtype)
    else:
        levels.replace(levels.emit("Mul", sums, unit), dtype)
    return True


def fused_product(node: Node, scope: Scope) -> bool:
    """ONNX Runtime's optimiser makes these of a MatMulInteger and the nodes around it."""
    levels = Levels(node, scope)
    if node.proto.op_type == "DynamicQuantizeMatMul":
        w, w_scale, w_zero, bias = map(node.input, range(1, 5))
        x, x_scale, x_zero = made = [scope.new_name(f"{node.output}.{n}") for n in _PARTS]
        name = scope.new_name(f"{node.name}/DynamicQuantizeLinear")
        levels.out.add(helper.make_node("DynamicQuantizeLinear", [node.input(0)], made, name))
    else:
        x, w, x_scale, w_scale, x_zero, w_zero, bias = map(node.input, range(7))
    sums = levels.out.cast(_sums(node, scope, levels, (x, x_zero), (w, w_zero)), "int32")
    unit = levels.emit("Mul", levels.floats(x_scale), levels.floats(w_scale))
    result = levels.emit("Mul", levels.out.cast(sums, "float32"), unit)
    result = levels.emit("Add", result, levels.floats(bias)) if bias else result
    levels.replace(result, scope.dtype(w_scale))
    return True
