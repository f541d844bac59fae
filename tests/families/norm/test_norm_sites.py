"""What the recogniser must leave alone, and the ONNX body of what it takes."""

from dataclasses import replace

import numpy as np
import pytest

from tests.ops.norm.test_norm_kernels import ADAIN, GROUP, RESPONSE, inputs_for
from tests.support import graphs
from tests.support.graphs import ints, model, noise
from trt_fancy import Options, rewrite
from trt_fancy.engine.build import build_engine
from trt_fancy.graph import walk
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy_plugins.ops.norm.op import Norm

CONSTANTS = {
    "c": ints(1),
    "hw": ints(2, 3),
    "eps": 0.1,
    "two": 2.0,
    "one": np.ones(2),
    "zero": np.zeros(2),
    "groups": ints(0, 2, -1),
    "gamma": noise(4),
    "column": noise(4, 1, 1),
    "row": noise(5),
}
CENTRED = "m = ReduceMean(x, c); d = Sub(x, m); q = Pow(d, two)"
LAYER = f"{CENTRED}; v = ReduceMean(q, c); e = Add(v, eps); s = Sqrt(e); n = Div(d, s)"
GROUPED = "r = Reshape(x, groups); i = InstanceNormalization(r, one, zero)"


def norms(body, *signature, **more):
    result = graphs.rewritten(model(body, *signature, **CONSTANTS, **more), tolerance=1e-4)
    return [op for op in graphs.ops(result) if isinstance(op, Norm)]


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(f"{CENTRED}; v = ReduceMean(q, hw); s = Sqrt(v); y = Div(d, s)", id="two sets of axes"),
        pytest.param(f"{CENTRED}; v = ReduceMean(q, c); s = Sqrt(v); y = Div(x, s)", id="not centred"),
        pytest.param(f"{CENTRED}; v = ReduceMean(q, c); y = Div(d, v)", id="no root"),
        pytest.param(f"{CENTRED}; v = ReduceMean(q, c); s = Sqrt(v); e = Add(s, eps); y = Div(d, e)", id="epsilon outside"),
        pytest.param("l = ReduceL2(x, c); k = Clip(l, eps, two); y = Div(x, k)", id="a ceiling"),
        pytest.param("l = ReduceL2(x, c); t = Tanh(x); k = Max(l, eps); y = Div(t, k)", id="another tensor"),
        pytest.param(f"{LAYER}; y = Add(n, m)", id="the mean is needed"),
        pytest.param("g = ReduceL2(x, hw); m = ReduceMean(g, c); e = Add(m, eps); n = Div(g, e); y = Mul(x, n)", id="response without x"),
    ],
)  # fmt: skip
def test_near_misses_are_left(body):
    assert not norms(body)


@pytest.mark.parametrize(
    ("mean", "found"),
    [
        ("k = ReduceMean <keepdims = 0> (x, hw); m = Reshape(k, upright)", 1),
        ("k = ReduceMean <keepdims = 0> (x, hw); m = Reshape(k, askew)", 0),
        ("k = ReduceMean(x, hw); a = Reshape(k, askew); m = Expand(a, cube)", 0),
        ("m = ReduceMean <keepdims = 0> (x, hw)", 0),
        ("k = ReduceSum(x, hw); m = Div(k, nine)", 1),
        ("k = ReduceSum(x, hw); m = Div(k, two)", 0),
        ("k = ReduceMean(x, c); m = ReduceMean(k, hw)", 0),
    ],
)
def test_a_mean_must_reach_the_elements_that_it_is_of(mean, found):
    body = (
        f"{mean}; d = Sub(x, m); q = Mul(d, d); v = ReduceMean(q, hw); s = Sqrt(v); y = Div(d, s)"
    )
    shapes = {"upright": ints(3, 3, 1, 1), "askew": ints(1, 3, 3, 1), "cube": ints(3, 3, 3, 3)}
    assert len(norms(body, "T[3,3,3,3] x", nine=9.0, **shapes)) == found


def test_a_reshape_that_does_not_go_back_is_left_outside():
    (op,) = norms(f"{GROUPED}; y = Reshape(i, other)", "T[2,4,3,5] x", "T[2,2,6,5] y", other=ints(2, 2, 6, 5))  # fmt: skip
    assert op.groups == 0


def test_a_reshape_that_goes_back_only_at_the_given_shape_is_left_outside():
    body = f"{GROUPED}; y = Reshape(i, fixed)"
    original = model(body, "T[2,4,h,w] x", fixed=ints(2, 4, 3, 5), **CONSTANTS)
    result = rewrite(original, replace(graphs.ALL, shapes={"x": (2, 4, 3, 5)}))
    graphs.assert_same(original, result.model, {"x": noise(2, 4, 5, 3).astype(np.float32)})


@pytest.mark.parametrize(
    ("tail", "other", "operands"),
    [
        ("y = Mul(n, row)", "T[1] z", ()),
        ("y = Mul(n, z)", "T[2,4,3,1] z", ()),
        ("y = Add(n, z)", "T[1,4,3,5] z", ()),
        ("y = Sub(z, n)", "T[2,4,3,5] z", ()),
        ("y = Sub(column, n)", "T[1] z", ("gamma", "beta")),
        ("a = Add(n, z); y = Mul(a, column)", "T[2,4,1,1] z", ("bias",)),
        ("a = Relu(n); y = Mul(a, column)", "T[1] z", ()),
        ("a = Relu(n); b = Mul(a, z); y = Min(b, two)", "T[2,4,3,5] z", ("gate",)),
        ("a = Relu(n); y = Add(a, n)", "T[1] z", ()),
    ],
)
def test_only_terms_that_fit_are_taken(tail, other, operands):
    (op,) = norms(f"{LAYER}; {tail}", f"T[2,4,3,5] x, {other}")
    assert op.operands == operands


def test_an_operand_that_may_stretch_x_is_left():
    (op,) = norms(f"{LAYER}; y = Mul(n, z)", "T[a,4,3,5] x, T[b,4,1,1] z", "T[k,4,3,5] y")
    assert not op.operands


def test_two_norms_share_a_sum():
    body = """a = InstanceNormalization(x, gamma, gamma); t = Tanh(x)
        b = InstanceNormalization(t, gamma, gamma); s = Add(a, b); y = Relu(s)"""
    assert [op.activation for op in norms(body)] == ["linear", "relu"]


def test_sums_and_an_unbiased_variance_fold_into_the_constants():
    (op,) = norms(f"{CENTRED}; v = ReduceSum(q, c); u = Div(v, three); e = Add(u, eps); s = Sqrt(e); y = Div(d, s)", three=3.0)  # fmt: skip
    assert (op.kind, op.epsilon) == ("layer", pytest.approx(0.075))


def test_a_norm_widened_to_fp32_is_taken_whole():
    body = """w = Cast <to = 1> (x); q = Mul(w, w); v = ReduceMean(q, c); k = Constant <value_float = 1e-6> ()
        e = Add(v, k); s = Sqrt(e); n = Div(w, s); h = Cast <to = 10> (n); y = Mul(h, column)"""
    result = graphs.rewritten(model(body, T="float16", **CONSTANTS), tolerance=4e-3)
    assert graphs.op_types(result) == ["FancyNorm"]


@pytest.mark.parametrize(("dtype", "code"), [("float", 1), ("float16", 10)])
@pytest.mark.parametrize(
    ("opening", "norm", "closing"),
    [
        ("Transpose <perm = [0, 2, 3, 1]> (x)", "n = LayerNormalization(w, k)", "Transpose <perm = [0, 3, 1, 2]> (h)"),
        ("Transpose <perm = [0, 2, 3, 1]> (x)", "q = Mul(w, w); v = ReduceMean(q, last); s = Sqrt(v); n = Div(w, s)", "Transpose <perm = [0, 3, 1, 2]> (h)"),
        ("Reshape(x, groups)", "n = InstanceNormalization(w, k, k)", "Reshape(h, whole)"),
    ],
)  # fmt: skip
def test_casts_may_stand_inside_the_moves_around_a_norm(opening, norm, closing, dtype, code):
    body = f"""k = Cast <to = 1> (gamma); t = {opening}; w = Cast <to = 1> (t); {norm}
        h = Cast <to = {code}> (n); y = {closing}"""
    shapes = {"groups": ints(0, 4, -1), "whole": ints(2, 4, 3, 5), "last": ints(-1)}
    result = graphs.rewritten(model(body, T=dtype, gamma=noise(4), **shapes), tolerance=4e-3)
    (node,) = walk.plugin_nodes(result.model)
    assert (node.input[0], node.output[0]) == ("x", "y")


@pytest.mark.parametrize(
    ("inside", "activations"),
    [
        ("a = Tanh(n)", ["tanh"]),
        ("a = PRelu(n, gamma)", ["prelu"]),
        ("a = PRelu(n, column)", []),
        ("r = Relu(n); a = Add(r, x)", []),
    ],
)
def test_an_activation_may_come_before_the_transpose_back(inside, activations):
    body = f"""t = Transpose <perm = [0, 2, 3, 1]> (x); n = LayerNormalization(t, gamma); {inside}
        y = Transpose <perm = [0, 3, 1, 2]> (a)"""
    assert [op.activation for op in norms(body, "T[2,4,4,4] x", "T[2,4,4,4] y")] == activations


@pytest.mark.builds_plugins
@pytest.mark.parametrize(
    "body",
    [
        """y = If(flag) <then_branch = a () => (T[2,4,3,5] n) { NORM },
            else_branch = b () => (T[2,4,3,5] other) { other = Neg(x) }>""",
        """y = Loop(trips, true, x) <body = a (int64 i, bool go, T[2,4,3,5] old) => (bool on, T[2,4,3,5] new) {
            on = Identity(go); NORM; new = Add(n, old) }>""",
    ],
    ids=["If", "Loop"],
)  # fmt: skip
@pytest.mark.parametrize(
    ("norm", "plugins"), [(LAYER, 1), ("n = InstanceNormalization(x, gamma, gamma)", 0)]
)
def test_a_loop_or_branch_takes_only_norms_without_a_workspace(body, norm, plugins):
    body = body.replace("NORM", norm)
    loop = {"trips": np.int64(2), "true": np.bool_(True)}
    original = model(body, "T[2,4,3,5] x, bool flag", **loop, **CONSTANTS)
    result = rewrite(original, Options(sites="none", include=["FancyNorm"]))
    assert build_engine(result.model, resolve_profile(original, {})).plugin_layers == plugins


@pytest.mark.parametrize(("opset", "length"), [(18, 2), (21, 4)])
def test_group_normalization_scales_by_group_until_opset_21(opset, length):
    body = "y = GroupNormalization <num_groups = 2> (x, s, b)"
    s, b = noise(2, length)
    result = rewrite(model(body, opset=opset, s=s, b=b), graphs.ALL)
    x = noise(2, 4, 3, 5).astype(np.float32)
    expected = Norm(groups=2, operands=("gamma", "beta")).reference(
        x, *(np.repeat(v, 4 // length) for v in (s, b))
    )
    assert graphs.op_types(result) == ["FancyNorm"]
    np.testing.assert_allclose(graphs.run(result.model, {"x": x})[0], expected, atol=1e-5)


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize(
    "op",
    [GROUP, ADAIN, RESPONSE, Norm(groups=2, axis=-1), Norm("l2", axis=-1), Norm("rms", "prelu", tensor_params=("alpha",))],
)  # fmt: skip
def test_the_body_is_the_reference(op, opset):
    inputs = inputs_for(op, (2, 4, 3, 6), np.float32)
    result = rewrite(graphs.with_plugin(op, *inputs, opset=opset))
    (got,) = graphs.run(result.model, {f"in{i}": array for i, array in enumerate(inputs)})
    np.testing.assert_allclose(got, op.reference(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("given", ["", ", T[4] s, T[4] b"], ids=["constant", "given"])
@pytest.mark.parametrize(
    ("norm", "opset"),
    [
        ("InstanceNormalization(t, s, b)", 18),
        ("GroupNormalization <num_groups = 4> (t, s, b)", 21),
        ("LayerNormalization(t, s, b)", 18),
    ],
)
def test_scale_and_bias_keep_their_axis_when_tokens_equal_channels(norm, opset, given):
    turn = "Transpose <perm = [0, 2, 1]>"
    body = f"t = {turn} (x); n = {norm}; y = {turn} (n)"
    constants = {} if given else {"s": noise(4), "b": noise(4, seed=1)}
    original = model(body, f"T[N,4,4] x{given}", "T[N,4,4] y", opset, **constants)
    assert graphs.rewritten(original, tolerance=1e-4).plugin_nodes == 1


def _broadcast_sum(name):
    body = "n = InstanceNormalization(x, gamma, gamma); s = Add(n, r); y = Relu(s)"
    signature = f"T[{name},4,8,8] x, T[{name},4,8,8] r", f"T[{name},4,8,8] y"
    return model(body, *signature, gamma=noise(4))


BROADCASTS = [
    ("None", {}),
    ("None", {"shapes": {"x": (16, 4, 8, 8), "r": (1, 4, 8, 8)}}),
    ("N", {"shapes": {"x": (16, 4, 8, 8), "r": (1, 4, 8, 8)}}),
    ("N", {"shapes": {"x": (16, 4, 8, 8), "r": [(n, 4, 8, 8) for n in (1, 16, 16)]}}),
    ("N", {"profiles": [{"x": (16, 4, 8, 8), "r": (n, 4, 8, 8)} for n in (16, 1)]}),
]


@pytest.mark.parametrize(("name", "sizes"), BROADCASTS)
def test_a_name_for_unequal_sizes_proves_nothing(name, sizes):
    original = _broadcast_sum(name)
    feeds = {"x": np.float32(noise(16, 4, 8, 8)), "r": np.float32(noise(1, 4, 8, 8))}
    result = graphs.rewritten(original, replace(graphs.ALL, **sizes), feeds)
    (norm,) = (op for op in graphs.ops(result) if isinstance(op, Norm))
    assert "addend" not in norm.operands


@pytest.mark.builds_plugins
@pytest.mark.parametrize(("name", "sizes"), BROADCASTS[1:])
def test_a_broadcast_over_batches_of_one_name_builds(name, sizes):
    original, options = _broadcast_sum(name), Options("fp16", "all", **sizes)
    built = build_engine(rewrite(original, options).model, options.profile(original))
    assert built.plugin_layers and not built.unfit
