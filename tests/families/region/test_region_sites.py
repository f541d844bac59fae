"""Blocks become one generated plugin, which computes what they did."""

from functools import partial

import numpy as np
import pytest

from tests.support import graphs, stages
from tests.support.graphs import ints, noise
from trt_fancy import Options, convert, rewrite
from trt_fancy.engine.kernels import kernels_of
from trt_fancy.execution.staged.partition import Piece
from trt_fancy.graph import nodes, walk
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting.layout.transposing import transpose_plugins
from trt_fancy_plugins.ops.region.program import LIMITS
from trt_fancy_plugins.saved.manifest import kernel_sources

rewritten = partial(graphs.rewritten, options=graphs.REGIONS)
C = 32
VECTOR = 1 + noise(C, 1, 1) ** 2
CONSTANTS = {
    "w": noise(C, C, 1, 1) / 6,
    "wide": noise(2 * C, C, 1, 1) / 6,
    "v": VECTOR,
    "u": noise(C, 1, 1, seed=1),
    "row": VECTOR.ravel(),
    "eps": 1e-3,
    "half": 0.5,
    "positions": ints(2, 3),
    "within": ints(2, 3, 4),
    "one": ints(1),
    "last": ints(-1),
    "grouped": ints(0, 4, C // 4, 0, -1),
    "flat": ints(0, 0, -1),
    "zero": ints(0),
    "two": ints(2),
    "four": ints(4),
    "groups": ints(4, C // 4),
    "middle": ints(C),
    "end": ints(2**62),
}
OTHER = "r = Conv(x, w)"
BLOCKS = {
    "FRN": """s = Mul(a, a); m = ReduceMean(s, positions); e = Add(m, eps); q = Sqrt(e)
        i = Reciprocal(q); n = Mul(a, i); g = Mul(n, v); h = Add(g, u); b = Max(h, u)""",
    "EvoNorm": """t = Mul(a, v); g = Sigmoid(t); n = Mul(a, g); whole = Shape(a)
        first = Slice(whole, zero, one); rest = Slice(whole, two, four)
        target = Concat <axis = 0> (first, groups, rest); p = Reshape(a, target)
        m = ReduceMean(p, within); d = Sub(p, m); s = Mul(d, d); var = ReduceMean(s, within)
        e = Add(var, eps); q = Sqrt(e); spread = Shape(p); f = Expand(q, spread)
        k = Reshape(f, whole); b = Div(n, k)""",
    "GEGLU": "d = Conv(a, wide); p, q = Split <axis = 1, num_outputs = 2> (d); g = Gelu(p); b = Mul(g, q)",
    "SimpleGate": """d = Conv(a, wide); p = Slice(d, zero, middle, one); q = Slice(d, middle, end, one)
        g = Mul(p, q); m = GlobalAveragePool(g); b = Conv(g, w); z = Conv(m, w)""",
    "squeeze": "g = Sigmoid(a); b = Mul(a, g); m = ReduceMean(b, positions); z = Conv(m, w)",
    "sum and Snake": f"""{OTHER}; s = Add(a, r); t = Mul(s, v); n = Sin(t); p = Mul(n, n); q = Div(p, v)
        b = Add(s, q); z = Conv(s, w)""",
    "SPADE": f"""{OTHER}; k = Conv(a, w); n = InstanceNormalization(a, row, row); p = Mul(n, r)
        q = Add(p, k); g = Sigmoid(q); b = Mul(q, g)""",
    "norm of a flattened sum": f"""{OTHER}; s = Add(a, r); f = Reshape(s, flat)
        t = Transpose <perm = [0, 2, 1]> (f); n = LayerNormalization(t, row, row)
        back = Transpose <perm = [0, 2, 1]> (n); whole = Shape(a); b = Reshape(back, whole)
        z = Conv(s, w)""",
    "L2 norm of a slice": """d = Conv(a, wide); p = Slice(d, middle, end, one); n = ReduceL2(p, positions)
        c = Max(n, eps); b = Div(p, c)""",
    "epsilon outside the root": """m = ReduceMean(a, one); d = Sub(a, m); e = Abs(d); s = ReduceMax(e, one)
        t = Add(s, eps); b = Div(d, t)""",
    "an activation of no name": """p = Greater(a, half); e = Exp(a); c = Cos(a); n = Mul(c, u)
        k = Where(p, n, e); b = Mul(k, a)""",
}


def block(name, shape=f"n,{C},h,w"):
    body = f"a = Conv(x, w); {BLOCKS[name]}; y = Conv(b, w)"
    outputs = "T[?,?,?,?] y" + (", T[?,?,?,?] z" if "z = " in body else "")
    used = {
        key: value
        for key, value in CONSTANTS.items()
        if key in body.replace(",", " ").replace(")", " ").split()
    }
    return graphs.model(body, f"T[{shape}] x", outputs, opset=20, **used)


def feeds(*shape):
    return {"x": noise(*shape).astype(np.float32)}


RANGE = {"x": [(1, C, 1, 1), (2, C, 9, 8), (3, C, 12, 12)]}


@pytest.mark.parametrize("shape", [f"n,{C},h,w", f"1,{C},5,6"])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_between_convolutions_is_one_plugin(name, shape):
    model = block(name, shape)
    result = rewritten(model, feeds=feeds(1, C, 5, 6), tolerance=1e-4)
    assert set(graphs.op_types(result)) == {"Conv", "FancyRegion"}
    assert result.plugin_nodes == 1
    assert sum(site.rewritten for site in result.sites) == 1


@pytest.mark.parametrize("name", BLOCKS)
def test_its_stages_give_the_original_s_values_and_transpose_nothing(backend, name):
    model = block(name)
    result = rewrite(model, Options(sites="all", shapes=RANGE))
    cut = stages.cut_for(result.model, RANGE)
    pieces = [stage for stage in cut.stages if isinstance(stage, Piece)]
    assert {node.op_type for piece in pieces for node in piece.model.graph.node} == {"Conv"}
    (plugin,) = (stage for stage in cut.stages if stage not in pieces)
    shipped = kernel_sources(kernels_of(result.model))
    assert set(plugin.op.sources(["float32"] * len(plugin.inputs))) == set(shipped)
    for shape in (RANGE["x"][0], (3, C, 7, 11)):
        got = stages.run_stages(cut, feeds(*shape), backend)
        for own, true in zip(got.values(), graphs.run(model, feeds(*shape)), strict=True):
            np.testing.assert_allclose(own, true, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("name", BLOCKS)
def test_in_fp16_it_reads_and_writes_16_bits(name):
    model = block(name)
    result = rewrite(model, Options("fp16", "all"))
    (node,) = walk.plugin_nodes(result.model)
    assert {out.dtype for out in nodes.op_of(node).program.outputs} == {"float16"}
    assert graphs.op_types(result).count("Cast") == 1 + len(model.graph.output)
    assert not result.kept_fp32
    graphs.assert_same(model, result.model, feeds(2, C, 5, 6), 0.3 if "no name" in name else 0.05)


@pytest.mark.parametrize("name", BLOCKS)
def test_a_rewritten_file_keeps_its_region_when_it_is_cast(name):
    once = rewrite(block(name), graphs.REGIONS).model
    result = rewrite(once, Options("fp16"))
    (node,) = walk.plugin_nodes(result.model)
    assert nodes.op_of(node).program.outputs[0].dtype == "float16"
    assert not rewrite(once, Options("fp16", no_python=True)).plugin_nodes


@pytest.mark.parametrize("unread", [0, 1])
def test_a_file_whose_region_has_an_unread_output_is_cast(unread):
    body = "c = Conv(x, w); a = Sin(c); p = Mul(a, c); q = Mul(a, x); b = Add(p, q); y = Conv(b, w)"
    model = graphs.model(body, f"T[2,{C},3,5] x", "T[?,?,?,?] y, T[?,?,?,?] p", w=CONSTANTS["w"])
    once = rewritten(model, tolerance=1e-4).model
    del once.graph.output[unread]
    graphs.assert_same(once, rewrite(once, Options("fp16")).model, feeds(2, C, 3, 5), 0.05)


@pytest.mark.builds_plugins
@pytest.mark.parametrize("name", ["SimpleGate", "norm of a flattened sum"])
def test_its_engine_has_no_copy_beside_the_plugin(tmp_path, name):
    options = Options("fp16", "all", RANGE)
    layers = convert(
        block(name), tmp_path / "m.engine", options, path="engine", timed=False
    ).built.layers
    kinds = [layer.kind for layer in layers]
    at = kinds.index("plugin")
    assert kinds.count("plugin") == 1
    assert kinds[at - 1] == kinds[at + 1] == "kernel"


def test_a_shape_that_is_needed_later_is_taken_from_an_input():
    model = graphs.model(
        """a = Tanh(x); s = Shape(a); b = Sin(a); y = Mul(b, x); z = ConstantOfShape(s)""",
        "T[n,4] x",
        "T[n,4] y, T[n,4] z",
    )
    (op,) = graphs.ops(rewritten(model))
    assert op.output_count == 1


def test_inputs_that_may_differ_in_length_still_broadcast(backend):
    model = graphs.model(
        "y = Sin(a); s = Mul(y, b); t = ReduceSum(s, one); z = Div(s, t)",
        "T[n,4] a, T[m,4] b",
        "T[n,4] y, T[?,4] z",
        one=ints(0),
    )
    (op,) = graphs.ops(rewrite(model, graphs.REGIONS))
    given = {"a": noise(1, 4).astype("f"), "b": 3 + noise(5, 4).astype("f")}
    z, y = backend.execute_all(op, *given.values())
    for got, true in zip((y, z), graphs.run(model, given), strict=True):
        np.testing.assert_allclose(got, true, rtol=1e-5, strict=True)


def test_a_rounding_that_the_model_means_is_kept():
    body = "s = Sin(x); h = Cast <to = 10> (s); f = Cast <to = 1> (h); d = Sub(s, f); y = Mul(d, d)"
    (y,) = graphs.run(rewrite(graphs.model(body), graphs.REGIONS).model, feeds(2, 4, 3, 5))
    assert y.all()


def test_a_long_chain_is_split():
    count = 2 * LIMITS["steps"]
    body = ";".join(f"s{i} = Sin(t{i}); t{i + 1} = Mul(s{i}, x)" for i in range(count))
    result = rewritten(graphs.model(f"t0 = Cos(x); {body}; y = Cos(t{count})"), tolerance=1e-3)
    assert set(graphs.op_types(result)) == {"FancyRegion"}
    assert 4 < result.plugin_nodes < 12


def test_an_excluded_activation_keeps_its_region_away():
    assert not rewrite(block("GEGLU"), Options(sites="all", exclude=["gelu"])).plugin_nodes


def test_an_outer_product_is_not_taken_for_its_diagonal():
    body = """p = Unsqueeze(a, two); q = Unsqueeze(b, one); d = Sub(p, q); t = Tanh(d)
        s = ReduceSum <keepdims = 0> (t, two); y = Mul(s, b)"""
    model = graphs.model(body, "T[2,5] a, T[2,5] b", "T[2,5] y", one=ints(1), two=ints(2))
    assert rewritten(model).plugin_nodes == 1


def test_a_round_trip_through_fp16_after_a_region_stays():
    body = (
        "s = Sin(x); t = Mul(s, x); h = Cast <to = 10> (t); f = Cast <to = 1> (h); y = MatMul(f, e)"
    )
    (op,) = graphs.ops(rewritten(graphs.model(body, "T[4,4] x", "T[4,4] y", e=np.eye(4))))
    assert op.output_types([]) == ["float16"]


def test_it_may_end_in_a_cast_that_is_read_and_is_an_output():
    body = "a = Conv(x, w); s = Sin(a); t = Mul(s, a); z = Cast <to = 1> (t); y = Conv(z, w)"
    model = graphs.model(body, outputs="T[2,4,3,5] y, T[2,4,3,5] z", w=noise(4, 4, 1, 1) / 4)
    result = rewrite(model, Options("fp16", "all"))
    assert set(graphs.op_types(result)) == {"Cast", "Conv", "FancyRegion"}
    graphs.assert_same(model, result.model, tolerance=0.03)


def test_neighbouring_regions_both_outlast_a_cast():
    body = """a = Conv(x, w); s = Sin(a); m = ReduceMean(s, positions); d = Sub(s, m)
        r = ReduceMean(d, one); e = Sub(d, r); f = Mul(e, a); y = Conv(f, w)"""
    model = graphs.model(body, w=noise(4, 4, 1, 1), positions=ints(2, 3), one=ints(1))
    assert rewrite(rewrite(model, graphs.REGIONS).model, Options("fp16")).plugin_nodes == 2


@pytest.mark.parametrize("shown", ["", ", T[?,?,?,?] n"])
def test_in_a_16_bit_file_regions_hand_on_what_the_cast_has_widened(backend, shown):
    body = """a = Relu(x); t = Mul(a, a); s = ReduceSum(t, positions); n = Sqrt(s)
        m = ReduceMean(s, one); r = Div(s, m); g = Tanh(a); y = Mul(g, r)"""
    constants = {"positions": ints(2, 3), "one": ints(1)}
    half, single = (
        graphs.model(body, "T[2,8,6,6] x", f"T[?,?,?,?] y{shown}", T=T, **constants)
        for T in ("float16", "float")
    )
    x = np.float16(100 * noise(2, 8, 6, 6))  # its sums of squares overflow FP16
    result = rewrite(half, Options("fp16", "all"))
    assert result.plugin_nodes == 2
    got = stages.run_stages(stages.cut_for(result.model, {}), {"x": x}, backend)
    for own, true in zip(got.values(), graphs.run(single, {"x": np.float32(x)}), strict=True):
        np.testing.assert_allclose(own, true, rtol=2e-3, atol=2e-3)


def test_its_batch_norm_is_not_also_folded_into_a_new_convolution():
    body = """p = Reshape(x, planes); q = Conv <pads = [1, 1, 1, 1]> (p, blur); r = Reshape(q, whole)
        n = BatchNormalization(r, gamma, beta, mean, var); m = ReduceMean(n, positions)
        d = Sub(n, m); y = Mul(d, n)"""
    shapes = {"planes": ints(8, 1, 3, 5), "whole": ints(2, 4, 3, 5), "positions": ints(2, 3)}
    blur = np.outer([1, 2, 1], [1, 2, 1])[None, None] / 16
    model = graphs.model(body, blur=blur, **shapes, **graphs.statistics())
    result = rewrite(model, Options("fp16", include=["FancyRegion"]))
    assert {site.form for site in result.sites if site.rewritten} == {"depthwise", None}
    graphs.assert_same(model, result.model, tolerance=5e-3)


@pytest.mark.parametrize("ending", ["y = Neg(x)", "y = Add(g, x)"])
def test_nodes_that_no_output_needs_are_in_no_region(ending):
    body = f"""t = Tanh(x); g = Mul(t, x); s = Sin(g); unused = Softmax(s); last = Mish(unused)
        {ending}"""
    model = graphs.model(body)
    graphs.assert_same(model, rewrite(model, graphs.REGIONS).model)


def test_a_condition_with_a_batch_of_its_own_is_read_in_place():
    body = """p, q = Split <axis = 1, num_outputs = 2> (c); g = Unsqueeze(p, at); s = Mul(x, g)
        h = Unsqueeze(q, at); t = Add(s, h); u = Sin(t); y = Mul(u, t)"""
    model = graphs.model(body, "T[n,4,3,5] x, T[n,8] c", "T[n,4,3,5] y", at=ints(2, 3))
    assert graphs.op_types(rewritten(model)) == ["FancyRegion"]


@pytest.mark.parametrize("name", ["L2 norm of a slice", "SimpleGate", "norm of a flattened sum"])
def test_shapes_stay_right_behind_a_region_that_is_laid_out(name):
    graph = Graph(rewrite(block(name, f"2,{C},5,6"), graphs.REGIONS).model)
    transpose_plugins(graph, {})
    assert graph.info("b").shape == (2, C, 5, 6)


def test_it_does_not_read_through_a_view_that_would_scatter_its_channels():
    body = """a = Conv(x, w); r = Reshape(a, split); t = Transpose <perm = [0, 1, 3, 5, 2, 4]> (r)
        s = Reshape(t, joined); m = ReduceMean(s, one); d = Sub(s, m); y = Mul(d, s)"""
    constants = {"split": ints(1, C, 8, 2, 8, 2), "joined": ints(1, 4 * C, 8, 8), "one": ints(1)}
    model = graphs.model(
        body, f"T[1,{C},16,16] x", f"T[1,{4 * C},8,8] y", w=CONSTANTS["w"], **constants
    )
    assert "Transpose" in graphs.op_types(rewritten(model, tolerance=1e-4))


def test_the_vectors_of_squeeze_and_excite_cross_a_cut_channels_last():
    body = """a = Conv(x, w); g = Sigmoid(a); b = Mul(a, g); m = GlobalAveragePool(b); c = Conv(m, w)
        e = Sigmoid(c); s = Mul(b, e); y = Conv(s, w)"""
    model = graphs.model(body, f"T[2,{C},8,8] x", f"T[2,{C},8,8] y", w=CONSTANTS["w"])
    result = rewrite(model, Options("fp16", "all"))
    assert [site.block for site in result.sites if site.rewritten] == [
        "formula, with its statistics",
        "gate",
    ]
    assert {stages.cut_for(result.model, {}).formats.get(name) for name in "mc"} == {"HWC8"}
    given = feeds(2, C, 8, 8)
    got = stages.run_stages(stages.cut_for(rewrite(model, graphs.REGIONS).model, {}), given)
    np.testing.assert_allclose(got["y"], graphs.run(model, given)[0], atol=1e-4)


def test_with_no_profile_auto_takes_a_norm_of_activations_and_not_one_of_weights():
    assert rewrite(block("FRN", f"32,{C},64,64"), Options("fp16")).plugin_nodes == 1
    body = """m = Mul(k, s); q = Mul(m, m); t = ReduceSum(q, within); r = Sqrt(t); w = Div(m, r)
        y = Conv(x, w)"""
    inputs, k = "T[1,512,6,6] x, T[1,512,1,1] s", noise(512, 512, 3, 3)
    model = graphs.model(body, inputs, "T[1,512,4,4] y", k=k, within=ints(1, 2, 3))
    (region,) = (site for site in rewrite(model, Options("fp16")).sites if site.is_region)
    assert not region.rewritten and "full size" in region.reason


@pytest.mark.parametrize(
    ("axes", "shapes"),
    [([1], [(2, 0, 3, 8)]), ([1, 2, 3], [(2, 0, 3, 8), (300, 3, 0, 8)]), ([2], [(2, 3, 0, 8)])],
)
def test_statistics_of_an_empty_axis_are_onnxs(backend, axes, shapes):
    body = """t = Tanh(x); y = Mul(t, x); s = ReduceSum(y, axes); z = Cos(s)
        most = ReduceMax(y, axes); least = ReduceMin(y, axes)"""
    outputs = ", ".join(f"T[?,?,?,?] {name}" for name in ("y", "z", "most", "least"))
    model = graphs.model(body, "T[N,H,W,8] x", outputs, axes=graphs.ints(*axes))
    (op,) = graphs.ops(result := rewrite(model, graphs.REGIONS))
    for x in (np.zeros(shape, np.float32) for shape in shapes):
        true = dict(zip(("y", "z", "most", "least"), graphs.run(model, {"x": x}), strict=True))
        made = zip(backend.execute_all(op, x), op.expected([x]), strict=True)
        for name, (got, (reference, _)) in zip(
            result.model.graph.node[0].output, made, strict=True
        ):
            np.testing.assert_array_equal(got, true[name], strict=True)
            np.testing.assert_array_equal(reference, true[name])
