import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.rewriting.test_conformance import all_cases
from tests.support import graphs
from tests.support.graphs import ints, model, noise, op_types, rewritten, statistics
from trt_fancy import FancyError, Options, rewrite
from trt_fancy.execution.rounding import with_rounding
from trt_fancy.graph import walk
from trt_fancy.graph.inline import without_plugins
from trt_fancy.graph.scope import Graph


def cast(original, sites="none", feeds=None, **options):
    return rewritten(
        original, Options("fp16", sites, exclude=["FancyRegion"], **options), feeds, 1e-2
    )


def fp32_nodes(result):
    return sorted(name for names in result.kept_fp32.values() for name in names)


def stored(result):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in result.model.graph.initializer}


def test_io_types_stay_unless_asked():
    original = graphs.small_network()
    result = cast(original, "all")
    assert (result.model.graph.input, result.model.graph.output) == (
        original.graph.input,
        original.graph.output,
    )
    assert op_types(result).count("Cast") == 2 and result.precision == "fp16"
    assert {n: a.dtype.name for n, a in stored(result).items()} == {
        **dict.fromkeys(["w1", "w2"], "float16"),
        **dict.fromkeys(["m.scale", "m.bias", "g.bias"], "float32"),
    }
    narrow = rewrite(original, Options("fp16", "all", cast_io=True)).model
    onnx.checker.check_model(narrow, full_check=True)
    assert {v.type.tensor_type.elem_type for v in (*narrow.graph.input, *narrow.graph.output)} == {
        TensorProto.FLOAT16
    }


@pytest.mark.parametrize("opset", [9, 20])
def test_bf16_is_valid_and_reaches_the_convolutions(opset):
    original = model(
        "c = Conv(x, w); n = BatchNormalization(c, gamma, beta, mean, var); y = Tanh(n)",
        opset=opset,
        w=noise(4, 4, 1, 1),
        **statistics(),
    )
    result = rewrite(original, Options("bf16", "all"))
    onnx.checker.check_model(result.model, full_check=True)
    assert Graph(result.model).info("c").dtype == "bfloat16"
    assert result.model.graph.input == original.graph.input


@pytest.mark.parametrize("before", ["Conv(x, w)", "MatMul(x, k)"])
@pytest.mark.parametrize("sites", ["none", "all"])
def test_batch_norm_with_a_variance_beyond_fp16(before, sites):
    values = {**statistics(), "var": np.full(4, 4e5)}
    original = model(
        f"c = {before}; y = BatchNormalization(c, gamma, beta, mean, var)",
        w=200 * noise(4, 4, 1, 1),
        k=200 * noise(5, 5),
        **values,
    )
    result = cast(original, sites)
    assert all(np.isfinite(array).all() for array in stored(result).values())
    assert ("BatchNormalization" in op_types(result)) == (sites == "none" and "MatMul" in before)


def test_infinite_bounds_stay_infinite():
    result = cast(
        model("m = MatMul(x, k); y = Clip(m, lo, hi)", k=noise(5, 5), lo=-np.inf, hi=3.4e38)
    )
    assert (stored(result)["lo"], stored(result)["hi"], fp32_nodes(result)) == (-np.inf, np.inf, [])


@pytest.mark.parametrize("sites", ["none", "all"])
def test_decomposed_normalisation_stays_in_fp32(sites):
    body = """m = MatMul(x, k); q = Pow(m, two); v = ReduceMean(q, axes); e = Add(v, eps); r = Sqrt(e)
        i = Div(one, r); n = Mul(m, i); y = MatMul(n, back)"""
    result = cast(
        model(body, k=300 * noise(5, 5), back=noise(5, 5), two=2, one=1, eps=1e-6, axes=ints(-1)),
        sites,
    )
    assert len(fp32_nodes(result)) >= 4 and list(result.narrowed) == ["m", "y"]
    assert "normalisation" in next(iter(result.kept_fp32))


def test_demodulation_reaches_the_plugin_in_fp32():
    from models import generator

    result = cast(generator.build(8, (8, 8)), "all", {"latent": noise(2, 8).astype(np.float32)})
    scope = Graph(result.model)
    types = [
        [scope.info(n).dtype for n in node.input]
        for node in walk.plugin_nodes(result.model)
        if len(node.input) == 4
    ]
    assert types == [["float16", "float32", "float32", "float32"]] * 3


def test_a_fully_masked_row_survives():
    body = "s = MatMul(x, k); i = Sub(one, mask); m = Mul(i, lowest); a = Add(s, m); p = Softmax(a); y = MatMul(p, k)"
    original = model(
        body, "T[2,5] x, T[2,5] mask", "T[2,5] y", k=noise(5, 5), one=1, lowest=np.finfo("f").min
    )
    feeds = {"x": noise(2, 5).astype("f"), "mask": np.array([[1, 1, 1, 0, 0], [0] * 5], "f")}
    assert fp32_nodes(cast(original, feeds=feeds)) == ["a", "m", "p"]


def test_positions_stay_exact():
    body = "f = Cast <to = 1> (position); a = Mul(f, frequency); s = Sin(a); y = Mul(x, s)"
    original = model(body, "T[5] x, int64[5] position", "T[5] y", frequency=noise(5))
    assert fp32_nodes(
        cast(original, feeds={"x": noise(5).astype("f"), "position": ints(4097, 5001, 3, 70001, 0)})
    ) == ["a", "s"]


def test_shape_arithmetic_and_resize_scales_stay_exact():
    body = "s = Shape(x); f = Cast <to = 1> (s); m = Mul(f, one); t = Cast <to = 7> (m); r = Reshape(x, t); y = Resize(r, , scales)"
    result = cast(
        model(body.replace(", ,", ', "",'), "T[N,2049] x", "T[N,4098] y", one=1, scales=[1, 2])
    )
    assert stored(result)["scales"].dtype == np.float32


QUANTISED = """q = QuantizeLinear(x, s, zero); d = DequantizeLinear(q, s, zero)
    w = DequantizeLinear(k, fine); t = Transpose(w); m = MatMul(d, t); r = Relu(m)
    p = QuantizeLinear(r, s, zero); e = DequantizeLinear(p, s, zero); a = Softmax(e); y = Neg(a)"""


def quantised(opset=13, stored="int8", fine=0.5):
    zero, k = (np.array(v).astype(stored) for v in (0, np.eye(5)[::-1] * 2))
    original = model(QUANTISED, opset=opset, s=0.125, fine=fine)
    original.graph.initializer.extend(map(numpy_helper.from_array, (zero, k), ("zero", "k")))
    return original


@pytest.mark.parametrize(("opset", "stored"), [(13, "int8"), (19, "float8_e4m3fn"), (23, "int8")])
def test_quantisation_patterns_go_to_fp16_with_no_cast_inside(opset, stored):
    original = quantised(opset, stored)
    feeds = {"x": np.round(noise(2, 4, 3, 5) * 8).astype("f") / 8}
    result = rewrite(original, Options("fp16", "all"))
    graphs.assert_same(original, with_rounding(result.model), feeds, 1e-3)
    assert list(result.narrowed) == list("dwtmreay") and fp32_nodes(result) == []
    assert "Cast" not in op_types(result)[1:-1]


@pytest.mark.parametrize(("fine", "kept"), [(1e-7, []), (0.5, ["m"])])
def test_a_quantised_layer_stays_in_fp32_as_a_whole(fine, kept):
    result = rewrite(quantised(fine=fine), Options("fp16", keep_fp32=kept))
    assert list(result.narrowed) == list("reay")


@pytest.mark.parametrize(("operand", "is_narrow"), [("d", False), ("r", False), ("t", True)])
def test_sums_that_are_scaled_by_channel_stay_in_fp32(operand, is_narrow):
    body = f"""t = Tanh(x); q = QuantizeLinear(t, s, z8); d = DequantizeLinear(q, s, z8); r = Reshape(d, same)
        w = DequantizeLinear(k, fine); m = MatMul({operand}, w); y = Add(m, r)"""
    constants = {
        "z8": np.int8(0),
        "s": 0.125,
        "fine": np.arange(1, 6) / 8,
        "same": ints(2, 4, 3, 5),
    }
    result = rewrite(model(body, k=np.eye(5, dtype=np.int8), **constants), Options("fp16"))
    assert "t" in result.narrowed
    assert all((name in result.narrowed) == is_narrow for name in ("d", "w", "m", operand))


def test_a_quantised_layer_keeps_its_bias_when_onnx_runtime_optimises():
    body = """q = QuantizeLinear(x, fine, z8); d = DequantizeLinear(q, fine, z8); w = DequantizeLinear(k, fine)
        c = Conv(d, w, b); r = Relu(c); p = QuantizeLinear(r, s, z8); y = DequantizeLinear(p, s, z8)"""
    kernel = np.ones((4, 4, 1, 1), np.int8)
    original = model(body, fine=2**-10, s=0.125, z8=np.int8(0), k=kernel, b=[1, 2, 3, 4])
    feeds = graphs.random_inputs(original)
    session = onnxruntime.InferenceSession(cast(original).model.SerializeToString())
    np.testing.assert_array_equal(session.run(None, feeds), graphs.run(original, feeds))


def test_quantisation_patterns_stay_out_of_bf16():
    assert list(rewrite(quantised(), Options("bf16")).narrowed) == ["y"]


def test_named_nodes_can_be_kept():
    original = model(
        "[up] a = MatMul(x, k); [bias] z = Add(a, b); [act] t = Tanh(z); [down] y = MatMul(t, k)",
        k=noise(5, 5),
        b=noise(5),
    )
    result = rewrite(original, Options("fp16", "all", keep_fp32=["up", "bi*"]))
    graphs.assert_same(original, result.model, tolerance=1e-2)
    assert fp32_nodes(result) == ["act", "up"]
    with pytest.raises(FancyError, match="'upp' matches no node"):
        rewrite(original, Options("fp16", keep_fp32=["upp"]))


ZEROS, LARGE = np.zeros((2, 5), np.float32), ints(9001, 20003, 70000, 4097, 5)
MASK = "m = Mul(x, big); a = Add(m, m); c = Max(a, big); y = Softmax(c)"
BRANCH = """g = Constant <value = bool {1}> ()
    m = If(g) <then_branch = t () => (T[2,5] p) { p = Mul(x, big) }, else_branch = e () => (T[2,5] q) { q = Neg(x) }>
    a = Add(m, x); y = Softmax(a)"""


@pytest.mark.parametrize("sites", ["none", "all"])
@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("c = Clip(x, tiny); y = Log(c)", ZEROS),
        ("a = Abs(x); b = Add(a, tiny); y = Div(x, b)", ZEROS),
        ("a = Add(x, tiny); r = Sqrt(a); y = Div(x, r)", ZEROS),
        (
            "n = ReduceL2(x); c = Clip(n, tiny); s = Shape(x); e = Expand(c, s); y = Div(x, e)",
            ZEROS,
        ),
        ("r = Relu(x); m = Mul(r, big); y = Softmax(m)", ZEROS + 1),
        (MASK, ZEROS + 1),
        (BRANCH, ZEROS + 1),
        (
            "f = Cast <to = 1> (i); d = Div(f, three); r = Floor(d); m = Mul(r, three); s = Sub(f, m); y = Add(s, x)",
            ZEROS,
        ),
        ("f = CastLike(i, x); s = Sin(f); y = Add(s, x)", ZEROS),
        (
            "s = ReduceSum(x); c = Cast <to = 7> (s); e = Equal(c, i); f = Cast <to = 1> (e); y = Mul(f, x)",
            ZEROS + 7000,
        ),
        (
            "s = ReduceSum(x); n = Size(x); f = Cast <to = 1> (n); d = Div(s, f); y = Add(d, x)",
            ZEROS + 8000,
        ),
    ],
)
def test_it_survives_real_fp16_arithmetic(body, x, sites):
    """ONNX Runtime computes FP16 graphs in FP32, so these use ONNX's own evaluator."""
    original = model(body, "T[2,5] x, int64[5] i", "T[2,5] y", tiny=1e-12, big=-1e9, three=3)
    feeds = {"x": x, "i": LARGE}
    result = rewritten(original, Options("fp16", sites), feeds, 1e-2)
    (got,) = ReferenceEvaluator(without_plugins(result.model)).run(None, feeds)
    np.testing.assert_allclose(got, graphs.run(original, feeds)[0], rtol=2e-3, atol=1e-3)


def test_weights_stored_in_bf16_do_not_make_a_bf16_model():
    original = model("s = Cast <to = 1> (h); m = MatMul(x, k); y = Mul(m, s)", k=noise(5, 5))
    original.graph.initializer.append(helper.make_tensor("h", TensorProto.BFLOAT16, [1], [1.5]))
    assert rewrite(original).precision == "fp32"
    assert cast(original).precision == "fp16"


def test_nodes_of_unknown_type_are_announced():
    result = rewrite(
        model("a = local.Odd(x); r = Relu(a); b = local.Odd(r); y = Add(b, x)"), Options("fp16")
    )
    assert any("'r'" in note and "not known" in note for note in result.notes)


def test_the_cast_goes_on_after_a_fused_operator():
    original = model(
        "a = MatMul(x, k); g = Identity(a); h = MatMul(g, k); y = Neg(h)", k=noise(5, 5)
    )
    original.graph.node[1].CopyFrom(helper.make_node("Gelu", ["a"], ["g"], domain="com.microsoft"))
    original.opset_import.add(domain="com.microsoft", version=1)
    assert {"a", "g", "h", "y"} <= set(rewrite(original, Options("fp16")).narrowed)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_node_cases_stay_valid(precision):
    """The first case of every operator."""
    first = {}
    for name, (original, *_) in all_cases().items():
        if len(original.graph.node) == 1 and walk.opset_of(original) >= 7:
            if original.graph.input and original.graph.input[0].type.tensor_type.elem_type == 1:
                first.setdefault(original.graph.node[0].op_type, name)
    assert len(first) > 100
    for name in first.values():
        result = rewrite(all_cases()[name][0], Options(precision, "none"))
        onnx.checker.check_model(result.model, full_check=True)


@pytest.mark.parametrize(
    "options", [Options("fp16", "none"), Options(sites="none", rescale={"a": 4})]
)
def test_a_model_of_ir_3_stays_valid_when_it_gains_weights(options):
    original = model("a = MatMul(x, k); y = Tanh(a)", opset=8, k=noise(5, 5) / 8)
    original.ir_version = 3
    original.graph.input.append(onnx.helper.make_tensor_value_info("k", 1, (5, 5)))
    result = rewrite(original, options).model
    assert [value.name for value in result.graph.input] == ["x"]
    graphs.assert_same(original, result, tolerance=5e-3)
