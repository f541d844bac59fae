"""A region reads a Resize that only repeats elements in place, and moves 1x1 convolutions before it."""

import numpy as np
import pytest

from tests.support import graphs, stages
from tests.support.graphs import ints, noise
from trt_fancy import Options, convert, find_keep_fp32, rewrite
from trt_fancy.conversion.attribution import Kernel
from trt_fancy.conversion.forecast import Forecast, offers_of
from trt_fancy.execution.staged.partition import Piece
from trt_fancy.graph.scope import Graph
from trt_fancy.timing.traffic import CopySpeed, Traffic
from trt_fancy_plugins.ops.region.traversal import Mode, traversals

C = 32
CONSTANTS = {
    "w": noise(C, C, 1, 1) / 6,
    "wide": noise(2 * C, C, 1, 1) / 6,
    "gain": noise(C, C, 1, 1, seed=1) / 6,
    "shift": noise(C, C, 1, 1, seed=2) / 6,
    "window": noise(C, C, 3, 3) / 18,
    "bias": noise(C),
    "v": 1 + noise(C, 1, 1) ** 2,
    "ones": np.ones(4),
    "grouped": ints(0, 4, -1),
    "one": ints(1),
}
TORCH = '<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">'
UP = f'u = Resize {TORCH} (low, "", scales)'
GROUP_NORM = """r = Reshape(a, grouped); i = InstanceNormalization(r, ones, ones); whole = Shape(a)
    k = Reshape(i, whole); n = Mul(k, v)"""
CONVOLVED = "g = Conv(u, gain, bias); h = Conv(u, shift)"
MODULATED = "p = Mul(n, g); q = Add(p, h); e = Sigmoid(q); b = Mul(q, e)"
PYRAMID = "s = Add(u, a); b = Relu(s)"
BLOCKS = {
    "pyramid": PYRAMID,
    "SPADE": f"{GROUP_NORM}; {CONVOLVED}; {MODULATED}",
    "SPADE with no statistics": f"n = Mul(a, v); {CONVOLVED}; {MODULATED}",
    "SPADE over the channels": f"m = ReduceL2(a, one); n = Div(a, m); {CONVOLVED}; {MODULATED}",
    "SPADE from one convolution": f"""{GROUP_NORM}; d = Conv(u, wide)
        g, h = Split <axis = 1, num_outputs = 2> (d); {MODULATED}""",
}
RANGE = {"x": [(1, C, 1, 1), (2, C, 4, 4), (3, C, 6, 6)]}


def network(body, inputs, outputs="y", opset=18, **constants):
    words = body.replace(",", " ").replace(")", " ").split()
    used = {key: value for key, value in (CONSTANTS | constants).items() if key in words}
    declared = ", ".join(f"T[?,?,?,?] {name}" for name in outputs.split())
    return graphs.model(body, inputs, declared, opset, **used)


def block(body, shape=f"2,{C},3,5", factors=(2, 4), up=UP, **more):
    """`low` has the size of the input, and `a` and `u` are larger by the factors."""
    strides = f"<strides = {list(factors)}>"
    text = (
        f"low = Conv(x, w); a = ConvTranspose {strides} (x, spread); {up}; {body}; y = Conv(b, w)"
    )
    given = {"spread": noise(C, C, *factors) / 6, "scales": [1, 1, *factors]}
    return network(text, f"T[{shape}] x", **given | more)


def rewritten(model):
    return graphs.rewritten(model, graphs.REGIONS, tolerance=1e-4)


def feeds(*shape):
    return {"x": np.float32(noise(*shape))}


def is_read_in_place(model):
    result = rewritten(model)
    return result.plugin_nodes == 1 and {"Resize", "Upsample"}.isdisjoint(graphs.op_types(result))


def convolved_sizes(model):
    graph = Graph(model)
    return [graph.info(node.output).sizes[2:] for node in graph.nodes if node.op == "Conv"]


@pytest.mark.parametrize("shape", [f"n,{C},h,w", f"1,{C},3,5", f"2,{C},1,1"])
@pytest.mark.parametrize("name", BLOCKS)
def test_the_block_is_one_plugin_with_no_resize(name, shape):
    result = rewritten(block(BLOCKS[name], shape))
    assert set(graphs.op_types(result)) == {"Conv", "ConvTranspose", "FancyRegion"}
    assert result.plugin_nodes == 1


@pytest.mark.parametrize("factors", [(2, 2), (3, 3), (1, 8)])
@pytest.mark.parametrize("name", BLOCKS)
def test_its_kernel_has_whole_vectors_and_the_original_s_values(backend, name, factors):
    model = block(BLOCKS[name], f"n,{C},h,w", factors)
    cut = stages.cut_for(rewrite(model, Options(sites="all", shapes=RANGE)).model, RANGE)
    pieces = [stage for stage in cut.stages if isinstance(stage, Piece)]
    layers = {node.op_type for piece in pieces for node in piece.model.graph.node}
    assert layers == {"Conv", "ConvTranspose"}
    (plugin,) = (stage for stage in cut.stages if stage not in pieces)
    way = traversals(plugin.op.program, 8)[0]
    assert (way.mode, way.lanes) == (Mode.ACROSS if "channels" in name else Mode.DOWN, 8)
    assert len(way.rows) > 1  # the repeats alone are too few for a block
    for shape in (RANGE["x"][0], (3, C, 5, 6)):
        got = stages.run_stages(cut, feeds(*shape), backend)["y"]
        np.testing.assert_allclose(got, graphs.run(model, feeds(*shape))[0], rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("name", BLOCKS)
def test_in_fp16_only_the_ends_are_cast(name):
    model = block(BLOCKS[name])
    result = rewrite(model, Options("fp16", "all"))
    assert set(graphs.op_types(result)) == {"Cast", "Conv", "ConvTranspose", "FancyRegion"}
    assert graphs.op_types(result).count("Cast") == 2
    graphs.assert_same(model, result.model, feeds(2, C, 3, 5), 0.05)


@pytest.mark.builds_plugins
@pytest.mark.parametrize("name", ["pyramid", "SPADE"])
def test_its_engine_has_no_copy_beside_the_plugin(tmp_path, name):
    model, options = block(BLOCKS[name], f"2,{C},16,16"), Options("fp16", "all")
    built = convert(model, tmp_path / "m.engine", options, path="engine", timed=False).built
    kinds = [layer.kind for layer in built.layers]
    at = kinds.index("plugin")
    assert kinds[at - 1] == kinds[at + 1] == "kernel"


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize(
    ("placement", "repeating"),
    [
        *((name, "round") for name in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")),
        *((name, "floor") for name in ("asymmetric", "tf_half_pixel_for_nn")),
        ("align_corners", "never"),
    ],
)
def test_only_modes_that_repeat_are_read_in_place(placement, repeating, rounding):
    modes = f'<coordinate_transformation_mode = "{placement}", nearest_mode = "{rounding}">'
    model = block(PYRAMID, factors=(3, 4), up=UP.replace(TORCH, modes), opset=19)
    assert is_read_in_place(model) == rounding.startswith(repeating)


@pytest.mark.parametrize("name", ["pyramid", "SPADE with no statistics"])
@pytest.mark.parametrize(
    ("up", "more"),
    [
        ("u = Upsample(low, scales)", {"opset": 9}),
        ("u = Resize(low, scales)", {"opset": 10}),
        (
            "u = Resize(low, none, none, sizes)",
            {"opset": 11, "none": [], "sizes": ints(2, C, 6, 20)},
        ),
        ('sizes = Shape(a); u = Resize(low, "", "", sizes)', {"shape": f"n,{C},h,w"}),
        ('u = Resize <axes = [3, 2]> (low, "", scales)', {"scales": [4, 2]}),
    ],
)
def test_any_spelling_will_do(name, up, more):
    assert is_read_in_place(block(BLOCKS[name], up=up, **more))


@pytest.mark.parametrize(
    ("up", "more"),
    [
        ('u = Resize <mode = "linear"> (low, "", scales)', {}),
        (UP, {"scales": [1, 1, 2.3, 4.1]}),
        (
            f'c = Conv(low, window); u = Resize {TORCH} (c, "", "", sizes)',
            {"sizes": ints(2, C, 6, 20)},
        ),
    ],
    ids=["linear", "scales that only round to whole factors", "a fraction"],
)
def test_any_other_resize_stays_before_the_region(up, more):
    types = graphs.op_types(rewritten(block(BLOCKS["SPADE"], up=up, **more)))
    assert types[-5:] == ["Resize", "Conv", "Conv", "FancyRegion", "Conv"]


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        ("s = Sin(u); y = Mul(s, u)", f"T[2,{C},3,5] low"),
        ("s = Sin(a); t = Add(s, u); y = Mul(t, s)", f"T[n,{C},h,w] low, T[n,{C},i,j] a"),
        (
            'f = Resize(c, "", thrice); s = Sin(a); t = Add(s, u); y = Mul(t, f)',
            f"T[1,{C},3,3] low, T[1,{C},2,2] c, T[1,{C},6,6] a",
        ),
    ],
    ids=["no full-size input", "sizes that are not proven", "factors that do not nest"],
)
def test_a_resize_that_does_not_fit_divides_no_region(body, inputs):
    model = network(f"{UP}; {body}", inputs, scales=[1, 1, 2, 2], thrice=[1, 1, 3, 3])
    given = graphs.random_inputs(model)
    given |= {"a": np.float32(noise(2, C, 4, 4))} if "i,j" in inputs else {}
    types = graphs.op_types(graphs.rewritten(model, graphs.REGIONS, given))
    assert set(types[:-1]) == {"Resize"} and types[-1] == "FancyRegion"


@pytest.mark.parametrize(
    ("other", "outputs", "small"),
    [
        ("z = Conv(u, window)", "y z", 2),
        ("z = Conv(g, window)", "y z", 1),
        ("z = Conv(x, w)", "y g h", 0),
        ("t = Shape(g); z = ConstantOfShape(t)", "y z", 2),
    ],
)
@pytest.mark.parametrize("opset", [12, 18])
def test_other_readers_still_get_the_full_size(other, outputs, small, opset):
    up = "u = Resize(low, none, scales)"
    model = block(f"{BLOCKS['SPADE']}; {other}", up=up, outputs=outputs, opset=opset, none=[])
    result = rewritten(model)
    assert result.plugin_nodes == 1
    before, after = (convolved_sizes(each).count((3, 5)) for each in (model, result.model))
    assert after - before == small


@pytest.mark.parametrize(
    "convolution",
    [
        "Conv <pads = [1, 1, 1, 1]> (u, window)",
        "Conv <strides = [2, 1], pads = [3, 0, 3, 0]> (u, w)",
    ],
)
def test_a_convolution_that_does_not_commute_stays(convolution):
    result = rewritten(block(f"g = {convolution}; s = Sin(a); t = Mul(s, g); b = Add(t, a)"))
    assert convolved_sizes(result.model) == [(3, 5), (6, 20), (6, 20)]


@pytest.mark.parametrize(
    "options",
    [Options(sites="none"), Options(sites="all", no_python=True), graphs.ALL],
    ids=["none", "no Python", "no regions"],
)
def test_nothing_moves_unless_the_region_is_taken(options):
    model = block(BLOCKS["SPADE"])
    assert convolved_sizes(rewrite(model, options).model) == convolved_sizes(model)


def test_a_moved_convolution_can_be_kept_in_fp32():
    model = rewrite(block(BLOCKS["SPADE"]), Options("fp16", "all", keep_fp32=["g"])).model
    graph = Graph(model)
    assert [graph.dtype(f"{name}.small") for name in "gh"] == ["float32", "float16"]


def overflowing():
    body = f"{UP}; a = Conv(x, w); n = Tanh(a); g = Conv(u, gain); p = Mul(n, g); b = Softsign(p)"
    inputs, gain = f"T[2,{C},8,8] x, T[2,{C},4,4] low", 200 * noise(C, C, 1, 1)
    model = network(f"{body}; y = Conv(b, w)", inputs, scales=[1, 1, 2, 2], gain=gain)
    return model, [feeds(2, C, 8, 8) | {"low": np.float32(200 * noise(2, C, 4, 4))}]


def test_the_search_finds_a_moved_convolution_that_overflows():
    model, batches = overflowing()
    found = find_keep_fp32(model, Options("fp16", "all"), inputs=batches, cpu=True)
    assert found.passed and found.keep == ["g"]


def test_the_check_repairs_a_moved_convolution_that_overflows(tmp_path):
    model, batches = overflowing()
    done = convert(model, tmp_path / "m.engine", Options("fp16", "all"), inputs=batches)
    assert done.check.repair and done.rewrite.precision == "fp16"
    assert "a" in done.rewrite.narrowed and "g" not in done.rewrite.narrowed


def test_a_moved_convolution_is_reported_by_its_own_name():
    result = rewrite(block(BLOCKS["SPADE"], gain=1e5 * noise(C, C, 1, 1)), Options("fp16", "all"))
    assert "g" in {name for names in result.kept_fp32.values() for name in names}
    assert result.narrowed["h"] == "h"


def test_odd_channels_are_still_padded_for_the_region():
    body = f"a = Conv(x, w); {UP}; {BLOCKS['SPADE with no statistics']}; y = Conv(b, back)"
    weights = {
        name: noise(30, 8, 1, 1, seed=i) / 3 for i, name in enumerate(("w", "gain", "shift"))
    }
    weights |= {"back": noise(8, 30, 1, 1) / 6, "bias": noise(30), "v": noise(30, 1, 1)}
    model = network(body, "T[1,8,128,128] x, T[1,8,32,32] low", scales=[1, 1, 4, 4], **weights)
    result = rewrite(model, Options("fp16", include=["FancyRegion"]))
    assert Graph(result.model).info("g.small").sizes == (1, 32, 32, 32)
    graphs.assert_same(model, result.model, graphs.random_inputs(model, spread=1), 0.05)


@pytest.mark.parametrize("name", ["SPADE", "SPADE with no statistics"])
def test_with_no_profile_auto_takes_it(name):
    result = rewrite(block(BLOCKS[name], f"1,{C},64,64", (8, 8)), Options("fp16"))
    assert [site.is_region for site in result.sites if site.plugin and site.rewritten] == [True]


def test_the_forecast_frees_the_convolutions_and_counts_no_full_size_scale():
    plain = rewrite(
        block(BLOCKS["SPADE"], f"1,{C},32,32", (8, 8)), Options("fp16", tuned=frozenset())
    )
    traffic, nbytes = Traffic(plain.model, {}), 2 * C * 256 * 256
    (offer,) = (offer for offer in offers_of(plain.sites, traffic) if offer.is_region)
    assert traffic.moved(offer.nodes) == pytest.approx(2 * nbytes, rel=0.02)
    kernels = [
        Kernel(frozenset(nodes), 100, frozenset(nodes) & set("gh"))
        for nodes in ("u", "in", "gp", "hqeb")
    ]
    forecast = Forecast(traffic, CopySpeed(nbytes / 40), kernels, [offer])
    assert forecast.freed(offer) == 400
    assert forecast.best([offer]) == {offer}
