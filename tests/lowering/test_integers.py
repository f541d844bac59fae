"""Narrow integers and quantised operators are computed in types that TensorRT has."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.rewriting.test_conformance import all_cases, as_array
from tests.support import graphs
from tests.support.graphs import ints, model, noise
from tests.support.lowering import lowered, why_declined
from trt_fancy import FancyError, Options, convert, rewrite
from trt_fancy.execution.rounding import with_rounding
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting.rewrite import as_built

NARROW = ("uint8", "int16", "uint16")
CODES = {"uint8": 2, "int8": 3, "uint16": 4, "int16": 5}


def levels(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


def with_contrib(proto):
    proto.opset_import.add(domain="com.microsoft", version=1)
    return proto


def inner_types(proto):
    graph = Graph(proto)
    return {
        graph.dtype(n) for node in graph.nodes for n in node.proto.output if n not in graph.outputs
    }


def camera():
    body = """c = Slice(x, one, five, one); t = Transpose <perm = [0, 3, 1, 2]> (c); f = Cast <to = 1> (t)
        s = Div(f, k); y = Conv(s, w)"""
    constants = {"one": ints(1), "five": ints(5), "k": 255, "w": noise(4, 3, 1, 1)}
    return model(body, "uint8[1,6,5,3] x", "T[1,4,4,5] y", **constants), {
        "x": levels("uint8", 1, 6, 5, 3)
    }


def microphone():
    body = (
        "u = Unsqueeze(x, one); f = Cast <to = 1> (u); s = Div(f, k); c = Conv(s, w); y = Tanh(c)"
    )
    original = model(body, "int16[2,34] x", "T[2,2,32] y", one=ints(1), k=32768, w=noise(2, 1, 3))
    return original, {"x": levels("int16", 2, 34)}


def quantised_bias():
    body = """q = QuantizeLinear(x, s, z); d = DequantizeLinear(q, s, z); w = DequantizeLinear(k, ks, z)
        b = DequantizeLinear <axis = 0> (whole, bs); y = Gemm(d, w, b)"""
    constants = {
        "k": levels("int8", 16, 4),
        "whole": np.int32([700, -90000, 3, 0]),
        "z": np.int8(0),
    }
    return model(
        body, "T[3,16] x", "T[3,4] y", s=0.125, ks=2**-7, bs=[1e-3, 1e-5, 0.1, 1], **constants
    ), None


def dynamic_layer(depth=64):
    body = """q, s, z = DynamicQuantizeLinear(x); m = MatMulInteger(q, w, z, wz); f = Cast <to = 1> (m)
        u = Mul(s, ws); a = Mul(f, u); b = Add(a, bias); y = Tanh(b)"""
    constants = {"w": levels("uint8", depth, 8), "wz": levels("uint8", 8), "bias": noise(8)}
    return model(body, f"T[3,{depth}] x", "T[3,8] y", ws=np.arange(1, 9) * 2e-5, **constants), None


def static_network():
    """Its weights have 7 bits, since without VNNI ONNX Runtime saturates larger products."""
    body = """q = QuantizeLinear(x, s, z); c = QLinearConv <pads = [1, 1, 1, 1]> (q, s, z, w, ws, wz, t, z, b)
        p = MaxPool <kernel_shape = [2, 2]> (c); y = DequantizeLinear(p, t, z)"""
    constants = {
        "w": levels("int8", 3, 4, 3, 3) // 2,
        "wz": np.zeros(3, np.int8),
        "b": np.int32([900, -70000, 5]),
    }
    scales = {"s": 0.07, "ws": [0.001, 0.002, 0.003], "t": 0.11, "z": np.uint8(117)}
    return model(body, outputs="T[2,3,2,4] y", **constants, **scales), None


EXAMPLES = {
    "uint8_moves": camera,
    "int16_audio": microphone,
    "int32_bias": quantised_bias,
    "ort_quantised": dynamic_layer,
    "qlinear": static_network,
}


@pytest.mark.parametrize("make", EXAMPLES.values())
def test_the_examples_keep_their_values_and_are_lowered_once(make):
    result = lowered(*make())
    assert inner_types(result).isdisjoint(NARROW)
    assert not any("Lowered" in note for note in rewrite(result).notes)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize(
    "body",
    [
        "y = Add(x, k)",
        "y = Sub(k, x)",
        "y = Mul(x, x)",
        "t = Mul(x, k); y = Div(t, k)",
        "y = Mod(x, k)",
        "a, b = Split <axis = 1, num_outputs = 2> (x); y = Concat <axis = 1> (b, a)",
        "t = Transpose(x); s = Shape(t); r = Reshape(x, s); y = Transpose(r)",
        "t = Add(x, x); c = Less(t, k); y = Where(c, x, k)",
        "y = Max(x, k)",
        "w = Cast <to = 7> (x); p = Mul(w, big); n = CastLike(p, x); y = Div(n, k)",
        "w = Cast <to = 6> (x); m = Neg(w); n = Cast <to = CODE> (m); y = Div(n, k)",
        "n = Cast <to = 2> (x); w = Cast <to = CODE> (n); y = Add(w, k)",
    ],
)
def test_integers_wrap_as_in_their_own_type(body, dtype):
    ends = (f"{dtype}[N,6] {name}" for name in "xy")
    constants = {"k": levels(dtype, 6, seed=1) | 1, "big": ints(-(2**33) - 77)}
    original = model(body.replace("CODE", str(CODES[dtype])), *ends, **constants)
    feeds = {"x": levels(dtype, 50, 6)}
    expected = ReferenceEvaluator(original).run(None, feeds)
    assert inner_types(lowered(original, feeds, 0, expected)).isdisjoint(NARROW)


@pytest.mark.parametrize(
    "body",
    [
        "y = MaxPool <kernel_shape = [2, 2], pads = [1, 1, 0, 0]> (x)",
        "y = Resize(x, , twice)",
        "y = Pad(x, pads, k)",
        "y = Clip(x, k)",
        "y = ReduceMax(x, last)",
        "i = ArgMax <axis = 3> (x); y = GatherElements <axis = 3> (x, i)",
    ],
)
def test_operators_on_pixels(body):
    constants = {
        "twice": [1, 1, 2, 2],
        "pads": ints(0, 0, 1, 1, 0, 0, 1, 1),
        "k": np.uint8(200),
        "last": ints(3),
    }
    original = model(body, "uint8[1,2,4,4] x", "uint8[?,?,?,?] y", **constants)
    assert "uint8" not in inner_types(lowered(original, {"x": levels("uint8", 1, 2, 4, 4)}, 0))


def test_an_operand_from_an_operator_that_is_not_widened():
    original = model(
        "b = BitwiseAnd(x, k); y = Add(b, k)", "uint8[9] x", "uint8[9] y", k=np.uint8(240)
    )
    lowered(original, {"x": levels("uint8", 9)}, 0)


def test_pixels_that_tensorrt_takes_are_left_alone():
    body = "s = Shape(x); f = Cast <to = 1> (x); t = Reshape(f, s); y = Cast <to = 2> (t)"
    original = model(body, "uint8[N,3] x", "uint8[N,3] y")
    assert rewrite(original).model.graph.node == original.graph.node


def test_a_symmetric_pattern_stays_around_a_folded_bias():
    kinds = [node.op_type for node in lowered(*quantised_bias()).graph.node]
    assert kinds == ["QuantizeLinear", "DequantizeLinear", "DequantizeLinear", "Gemm"]


BARE_PAIR = "q = QuantizeLinear(x, s); y = DequantizeLinear(q, s)"


def test_levels_with_no_zero_point_are_unsigned():
    kinds = {node.op_type for node in lowered(model(BARE_PAIR, s=0.02), tolerance=0).graph.node}
    assert kinds.isdisjoint({"QuantizeLinear", "DequantizeLinear"})


@pytest.mark.rtx
@pytest.mark.parametrize("body", [BARE_PAIR, BARE_PAIR.replace(", s)", ", s, z)")])
def test_unsigned_levels_that_cannot_be_lowered_are_refused(body, tmp_path):
    original = model(body, opset=10, s=0.02, z=np.uint8(0))
    with pytest.raises(FancyError, match=r"node 'q'.*UINT8 levels for INT8.*opset is below 11"):
        convert(original, tmp_path / "m.engine")


def test_folded_weights_can_still_give_their_type():
    body = "w = DequantizeLinear(k, s, z); a = CastLike(x, w); y = Mul(a, w)"
    lowered(model(body, k=levels("uint8", 5), s=0.1, z=np.uint8(3)))


def test_an_engine_has_16_bit_ends_in_int32():
    body = "f = Cast <to = 1> (x); h = Mul(f, half); c = Cast <to = 5> (h); y = Add(c, x)"
    original, x = model(body, "int16[40] x", "int16[40] y", half=0.5), levels("int16", 40)
    result = rewrite(original)
    assert any("'x', 'y' in INT32" in note for note in result.notes)
    built = as_built(result).model
    (got,) = graphs.run(built, {"x": x.astype(np.int32)})
    assert got.dtype == np.int32 and "int16" not in inner_types(built)
    np.testing.assert_array_equal(got, (x * 0.5).astype(np.int16) + x)


@pytest.mark.rtx
def test_a_model_that_writes_16_bit_audio_converts(tmp_path):
    body = "t = Tanh(x); s = Mul(t, k); y = Cast <to = 5> (s)"
    done = convert(model(body, "T[64] x", "int16[64] y", k=32767), tmp_path / "m.engine")
    assert done.check.outputs and done.built.outputs["y"].dtype == "int32"


@pytest.mark.rtx
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantised_table_converts(dtype, tmp_path):
    body = "g = Gather(table, i); y = DequantizeLinear(g, s)"
    original = model(body, "int64[5] i", "T[5,4] y", table=levels(dtype, 9, 4), s=0.1)
    assert convert(original, tmp_path / "m.engine").check.outputs


@pytest.mark.rtx
def test_int8_weights_that_are_only_cast_convert(tmp_path):
    original = model("w = Cast <to = 1> (k); y = MatMul(x, w)", k=levels("int8", 5, 5))
    assert convert(original, tmp_path / "m.engine").check.outputs


@pytest.mark.parametrize("depth", [4, 64, 2048])
def test_sums_of_levels_survive_fp16(depth):
    original, _ = dynamic_layer(depth)
    result = rewrite(original, Options("fp16", "all"))
    graphs.assert_same(original, with_rounding(result.model), tolerance=2e-3)


@pytest.mark.parametrize("x", [np.zeros((3, 64)), noise(3, 64) ** 2, -(noise(3, 64) ** 2) * 1e-4])
def test_a_dynamic_range_always_holds_zero(x):
    lowered(dynamic_layer()[0], {"x": x.astype("f")})


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize(
    "node",
    [
        "QLinearAdd(x, s, z, k, t, z, t, z)",
        "QLinearMul(x, s, z, k, s, z, wide, z)",
        "QLinearSigmoid(x, s, z, fine, z)",
        "QLinearLeakyRelu <alpha = 0.2> (x, s, z, t, z)",
        "QLinearGlobalAveragePool <channels_last = 0> (x, s, z, t, z)",
        "QLinearAveragePool <kernel_shape = [3, 3]> (x, s, z, t, z)",
        "QLinearSoftmax <axis = 1, opset = 18> (x, s, z, eighth, least)",
        "QLinearConcat <axis = 1> (t, z, x, s, z, k, t, z)",
    ],
)
def test_onnx_runtimes_own_operators(node, dtype):
    constants = {"k": levels(dtype, 1, 2, 5, 5, seed=1), "z": np.array(37, dtype)}
    scales = {"s": 0.0313, "t": 0.0471, "wide": 0.173, "fine": 0.0051, "eighth": 2**-8}
    constants["least"] = np.array(np.iinfo(dtype).min, dtype)
    ends = f"{dtype}[1,2,5,5] x", f"{dtype}[?,?,?,?] y"
    original = with_contrib(model(f"y = com.microsoft.{node}", *ends, **constants, **scales))
    lowered(original, {"x": levels(dtype, 1, 2, 5, 5)}, 0)


@pytest.mark.parametrize(("rest", "result"), [("", "float"), (", t, z", "uint8")])
@pytest.mark.parametrize("flip", [0, 1])
def test_qgemm(rest, result, flip):
    body = f"y = com.microsoft.QGemm <alpha = 0.5, transB = {flip}> (x, s, z, w, ws, wz, b{rest})"
    constants = {
        "w": levels("uint8", 4, 4),
        "wz": levels("uint8", 4),
        "b": np.int32([5, -900, 7000, 0]),
    }
    scales = {"s": 0.03, "ws": [0.01, 0.02, 0.03, 0.04], "t": 0.23, "z": np.uint8(99)}
    original = with_contrib(model(body, "uint8[3,4] x", f"{result}[3,4] y", **constants, **scales))
    lowered(original, {"x": levels("uint8", 3, 4, seed=2)})


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, b)",
        "q, s, z = DynamicQuantizeLinear(x); y = com.microsoft.MatMulIntegerToFloat(q, w, s, ws, z, wz, b)",
    ],
)
def test_products_that_onnx_runtime_has_fused(body):
    constants = {"w": levels("uint8", 5, 5), "wz": levels("uint8", 5), "b": noise(5)}
    result = lowered(with_contrib(model(body, ws=np.arange(1, 6) / 300, **constants)))
    assert inner_types(result).isdisjoint(NARROW)


OPERATORS = "QuantizeLinear DequantizeLinear DynamicQuantizeLinear MatMulInteger ConvInteger QLinearConv QLinearMatMul"


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("operator", OPERATORS.split())
def test_node_cases(operator, is_frozen):
    checked = 0
    for name, (original, inputs, outputs) in all_cases().items():
        if [node.op_type for node in original.graph.node] != [operator]:
            continue
        original, expected = walk.copy_of(original), list(map(as_array, outputs))
        feeds = {v.name: as_array(a) for v, a in zip(original.graph.input, inputs, strict=True)}
        if any(
            a.dtype.name not in (*CODES, "int32", "float16", "float32")
            for a in (*feeds.values(), *expected)
        ):
            continue
        original.ir_version = 10
        original.opset_import[0].version = min(max(original.opset_import[0].version, 11), 23)
        while is_frozen and len(feeds) > 1:
            key = original.graph.input.pop().name
            original.graph.initializer.append(numpy_helper.from_array(feeds.pop(key), key))
        result = rewrite(original, Options(sites="none")).model
        if operator in (node.op_type for node in result.graph.node):
            assert "blocked" in name, name
            continue
        onnx.checker.check_model(result, full_check=True)
        for got, right in zip(graphs.run(result, feeds), expected, strict=True):
            assert (got.dtype, got.shape) == (right.dtype, right.shape), name
            np.testing.assert_allclose(got, right, rtol=1e-6, err_msg=name)
        checked += 1
    assert checked


def test_the_conditions_are_named():
    sums = model(
        "y = MatMulInteger(x, w)", "uint8[1,300] x", "int32[1,2] y", w=levels("uint8", 300, 2)
    )
    assert "258 terms" in why_declined(sums)
    body = 'y = Resize <mode = "linear"> (x, , twice)'
    assert "rounded to uint8" in why_declined(
        model(body, "uint8[2,2] x", "uint8[4,4] y", twice=[2, 2])
    )
