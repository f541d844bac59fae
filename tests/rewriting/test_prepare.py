"""ONNX Runtime's fused operators, types behind foreign nodes, and stale declarations."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import trt_fancy
from tests.support import graphs
from tests.support.graphs import ALL, model, noise
from trt_fancy import FancyError, Options, rewrite
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph

WEIGHTS = {"b": noise(4), "g": noise(4, seed=1), "w": noise(4, 4), "k": noise(3, 3, 1)}


def foreign(body, inputs="T[2,3,4] x, T[2,3,4] z", outputs="T[?,?,?] y", **keywords):
    constants = {name: value for name, value in WEIGHTS.items() if f" {name}" in body}
    proto = model(body.replace("ms.", "com.microsoft."), inputs, outputs, **constants, **keywords)
    proto.opset_import.extend(helper.make_opsetid(name, 1) for name in ("com.microsoft", "mine"))
    return proto


FUSED = {
    "y = ms.Gelu(x)": "gelu",
    "y = ms.BiasGelu(x, b)": "gelu",
    "y = ms.FastGelu(x)": "gelu_tanh",
    "y = ms.FastGelu(x, b)": "gelu_tanh",
    "y = ms.QuickGelu(x)": "swish",
    "y = ms.QuickGelu <alpha = 1.0> (x)": "swish",
    "y = ms.SkipLayerNormalization(x, z, g)": None,
    "y = ms.SkipLayerNormalization <epsilon = 0.5> (x, z, g, b, b)": None,
    "n, m, v, s = ms.SkipLayerNormalization(x, z, g, b); y = Mul(n, s)": None,
    "n, m, v, s = ms.SkipSimplifiedLayerNormalization(x, z, g, b); y = Mul(n, s)": None,
    "y = SimplifiedLayerNormalization <epsilon = 0.1> (x, g)": None,
    "y = LayerNormalization <axis = 2> (x, g, b)": None,
    "a = ms.FusedMatMul <transB = 1, alpha = 0.5> (x, z); y = ms.FusedMatMul <transA = 1> (a, z)": None,
    "y = ms.FusedMatMul <transBatchA = 1, transBatchB = 1, transB = 1> (x, z)": None,
    'y = ms.FusedConv <activation = "Clip", activation_params = [-1.0, 2.0]> (x, k)': "clip",
    'y = ms.FusedConv <activation = "LeakyRelu", activation_params = [0.3]> (x, k, "", z)': "leaky_relu",
    'f = Flatten <axis = 2> (x); h = ms.FusedGemm <activation = "HardSigmoid", activation_alpha = 0.3, activation_beta = 0.4, transB = 1> (f, w, b); s = Shape(x); y = Reshape(h, s)': "hard_sigmoid",
}


@pytest.mark.parametrize("opset", [11, 17, 20])
@pytest.mark.parametrize("body", FUSED)
def test_fused_operators_are_spelled_out(body, opset):
    original = foreign(body, opset=opset)
    plain = graphs.rewritten(original, Options(sites="none"))
    assert not plain.plugin_nodes and not any(node.domain for node in plain.model.graph.node)
    found = [op.activation for op in graphs.ops(graphs.rewritten(original))]
    assert not FUSED[body] or found == [FUSED[body]]


@pytest.mark.parametrize("body", list(FUSED)[:11])
def test_fused_operators_in_fp16(body):
    half = rewrite(foreign(body, T="float16"), ALL)
    onnx.checker.check_model(half.model, full_check=True)
    feeds = graphs.random_inputs(half.model)
    (expected,) = graphs.run(foreign(body), {n: a.astype("f") for n, a in feeds.items()})
    np.testing.assert_allclose(graphs.run(half.model, feeds)[0], expected, rtol=5e-3, atol=1e-2)
    assert not FUSED[body] or [op.activation for op in graphs.ops(half)] == [FUSED[body]]


@pytest.mark.parametrize("opset", [13, 18])
def test_operators_that_only_onnx_runtimes_gpu_build_has(opset):
    proto = foreign(
        "a = ms.BiasAdd(x, b, z); h = ms.GemmFastGelu(a, w, g); y = ms.BiasSplitGelu(h, b)",
        opset=opset,
    )
    feeds, (b, g, w, _) = graphs.random_inputs(proto), WEIGHTS.values()
    h = trt_fancy.Op("gelu_tanh").reference((feeds["x"] + b + feeds["z"]) @ w + g) + b
    expected = h[..., :2] * trt_fancy.Op("gelu").reference(h[..., 2:])
    (got,) = graphs.run(rewrite(proto, ALL).model, feeds)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def test_a_convolution_with_its_channels_last():
    attributes, kernel = "<group = 2, pads = [1, 0, 0, 2], strides = [2, 1]>", noise(4, 3, 2, 3)
    plain = model(
        f"y = Conv {attributes} (x, f, b)", "T[2,6,5,7] x", "T[?,?,?,?] y", f=kernel, b=WEIGHTS["b"]
    )
    body = f"y = ms.NhwcConv {attributes} (x, f, b)"
    last = foreign(body, "T[2,5,7,6] x", "T[?,?,?,?] y", f=np.moveaxis(kernel, 1, -1))
    x = graphs.random_inputs(plain)["x"]
    (got,) = graphs.run(rewrite(last).model, {"x": np.moveaxis(x, 1, -1)})
    np.testing.assert_array_equal(np.moveaxis(got, -1, 1), graphs.run(plain, {"x": x})[0])


def test_a_file_from_onnx_runtimes_optimiser(tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    body = "c = Conv(x, k); r = Relu(c); s = Sigmoid(r); m = Mul(r, s); t = Transpose <perm = [0, 2, 1]> (m); y = MatMul(t, z)"
    onnxruntime.InferenceSession(foreign(body).SerializeToString(), options)
    result = graphs.rewritten(onnx.load(tmp_path / "fused.onnx"))
    assert all(name in result.notes[0] for name in ("FusedConv", "QuickGelu", "FusedMatMul"))


def test_fused_operators_in_branches_and_functions():
    function = '<domain: "local", opset_import: ["com.microsoft" : 1]> Act (v) => (r) { r = com.microsoft.FastGelu(v) }'
    body = """y = If(c) <then_branch = t () => (T[2,3,4] p) { p = ms.QuickGelu(x) },
        else_branch = e () => (T[2,3,4] q) { q = local.Act(x) }>"""
    result = graphs.rewritten(foreign(body, "T[2,3,4] x, bool c", extra=function))
    assert [op.activation for op in graphs.ops(result)] == ["swish", "gelu_tanh"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = ms.QuickGelu <beta = 2.0> (x)", "does not know its attribute 'beta'"),
        ('y = ms.QuickGelu <alpha = "big"> (x)', "alpha must be a single float"),
        ('y = ms.FusedConv <activation = "Magic"> (x, k)', "'Magic' is not one of"),
        ("y = ms.SkipLayerNormalization(x, z)", "inputs must be x, skip, gamma"),
        ("y, more = ms.Gelu(x)", "at most 1 output"),
    ],
)
def test_a_wrong_fused_node_is_named(body, message):
    with pytest.raises(FancyError, match=f"node 'y'.*{message}"):
        rewrite(foreign(body))


@pytest.mark.builds_plugins
def test_fused_operators_build_with_no_plugin(tmp_path):
    body = "a = ms.BiasGelu(x, b); n = ms.SkipLayerNormalization(a, z, g, b); y = ms.QuickGelu(n)"
    built = trt_fancy.convert(foreign(body), tmp_path / "m.engine", Options("fp16", "none")).built
    assert built.plugin_layers == 0 and "float16" in built.layer_types


@pytest.mark.parametrize(
    "body",
    [
        "a = mine.Op(x); h = MatMul(a, w); s = Softplus(h); y = mine.Op(s)",
        "a = ms.Trilu(x); h = Relu(a); s = Softplus(h); y = mine.Op(s)",
    ],
)
def test_types_are_found_behind_foreign_nodes(body):
    scope = Graph(foreign(body))
    assert [scope.info(name).dtype for name in "ahs"] == ["float32"] * 3
    assert {"h", "s"} <= set(rewrite(foreign(body), Options("fp16", "none")).narrowed)


def test_a_type_that_nothing_implies_is_not_guessed():
    assert not Graph(foreign("a = mine.Op(x); r = Relu(a); y = mine.Op(r)")).info("r").dtype


@pytest.mark.parametrize(
    ("name", "element", "shape"),
    [("c", 10, ["N", 4]), ("c", 1, [1, 4]), ("c", 1, [4]), ("y", 10, ["N", 4]), ("y", 1, [1, 4])],
)
def test_a_stale_declaration_is_dropped(name, element, shape):
    body = "c = Cast <to = 1> (x); s = Shape(c); y = Softplus(c)"
    right, stale = (model(body, "T[N,4] x", "int64[2] s, T[N,4] y") for _ in range(2))
    walk.drop_named(stale.graph.output, {name})
    declared = stale.graph.output if name == "y" else stale.graph.value_info
    declared.append(helper.make_tensor_value_info(name, element, shape))
    before, result = walk.copy_of(stale), rewrite(stale, ALL)
    assert stale == before and f"such as {name!r}" in result.notes[0]
    assert result.precision == "fp32" and result.plugin_nodes == 1
    graphs.assert_same(right, result.model)
    assert trt_fancy.compare(stale, Options(sites="all", shapes={"x": (3, 4)}), cpu=True).passed


def test_true_declarations_stay():
    typed = onnx.shape_inference.infer_shapes(graphs.small_network())
    result = rewrite(typed, Options(sites="none"))
    assert result.model == typed and not result.notes


def test_a_declared_initializer_keeps_its_shape_when_input_shapes_are_given():
    proto = model("y = MatMul(x, w)", "T[N,4] x", "T[N,?] y", w=noise(4, 5))
    proto.graph.value_info.append(helper.make_tensor_value_info("w", 1, [4, 5]))
    assert Graph(proto, {"x": (3, 4)}).info("y").shape == (3, 5)


ENCODER = {
    "words": noise(9, 4), "places": noise(7, 4), "kinds": noise(2, 4), "gamma": noise(4),
    "beta": noise(4, seed=1), "qkv": noise(4, 12), "added": noise(12), "more": noise(1, 2, 5, 5),
}  # fmt: skip
EMBED = "e, n = ms.EmbedLayerNormalization(ids, marks, words, places, kinds, gamma, beta, marks)"


def encoder(body, opset=17):
    inputs = "int32[N,L] ids, int32[N,L] marks, int32[N,L,L] pairs"
    proto = foreign(body, inputs, opset=opset, **ENCODER)
    marks = np.int32(np.arange(5) < [[5], [2], [3]])
    ids = np.arange(15, dtype=np.int32).reshape(3, 5) % 9
    return proto, {"ids": ids, "marks": marks, "pairs": np.tril(np.ones((3, 5, 5), np.int32))}


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(
    "body",
    [
        'e, n, s = ms.EmbedLayerNormalization <epsilon = 0.1> (ids, "", words, places, "", gamma, beta, "", marks); y = Mul(e, s)',
        f"{EMBED}; y = ms.Attention <num_heads = 2> (e, qkv, added, n)",
        f'{EMBED}; y = ms.Attention <num_heads = 2, scale = 0.3, mask_filter_value = -2.0> (e, qkv, added, marks, "", more)',
        f"{EMBED}; y = ms.Attention <num_heads = 1, qkv_hidden_sizes = [3, 3, 6]> (e, qkv, added, pairs)",
        f"{EMBED}; a = Neg(e); y = ms.MultiHeadAttention <num_heads = 2> (e, a, e)",
        f"{EMBED}; a = Neg(e); y = ms.MultiHeadAttention <num_heads = 2> (e, a, e, added, marks, more)",
        f"{EMBED}; a = ms.Attention <num_heads = 2> (e, qkv, added, n); c = ms.MultiHeadAttention <num_heads = 4> (a, e, e, added, n); y = ms.Attention <num_heads = 1> (c, qkv, added, n)",
    ],
)
def test_an_optimised_encoder_is_spelled_out(body, opset):
    original, feeds = encoder(body, opset)
    result = graphs.rewritten(original, Options(sites="none"), feeds, tolerance=1e-4)
    assert not any(node.domain for node in result.model.graph.node)


def test_a_decoders_attention_is_left():
    original, feeds = encoder(
        f"{EMBED}; y = ms.Attention <num_heads = 2, unidirectional = 1> (e, qkv, added)"
    )
    assert graphs.op_types(graphs.rewritten(original, feeds=feeds))[-1] == "Attention"
