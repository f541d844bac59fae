"""Plugins take the layout of the layers around them, in the engine and between stages alike."""

import numpy as np
import pytest

import trt_fancy
from models import darknet, entry, model_path
from tests.support import graphs
from tests.support.commands import environment, python
from tests.support.stages import cut_for, run_stages
from tests.support.surroundings import COPY_FREE, WITH_MOVES, between_convolutions
from trt_fancy import Options, rewrite
from trt_fancy.engine.build import build_engine
from trt_fancy.engine.network import for_parser
from trt_fancy.execution.staged.partition import Piece, partition
from trt_fancy.execution.staged.widening import with_formats
from trt_fancy.graph import nodes, walk
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy_plugins import flavour
from trt_fancy_plugins.saved.program import PluginStage

EVERY = COPY_FREE | WITH_MOVES
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 2e-1}


def with_plugins(model, precision, shapes=None):
    return rewrite(
        model, Options(precision, "none", shapes or {}, include=["mish", "softplus"])
    ).model


def copies(model, shapes=None, formats=None):
    built = build_engine(model, resolve_profile(model, shapes), formats=formats)
    assert built.plugin_layers == sum(layer.kind == "plugin" for layer in built.layers)
    return [layer.name for layer in built.layers if layer.kind == "copy"]


def resizes(model):
    """Each may cost an engine a copy of its small input, which spares it a slow gather."""
    return sum(node.op_type == "Resize" for node in model.graph.node)


def assert_no_more_copies(model, precision, shapes=None):
    ours = with_plugins(model, precision, shapes)
    assert walk.plugin_nodes(ours)
    plain = rewrite(model, Options(precision, "none", shapes or {})).model
    assert len(copies(ours, shapes)) <= len(copies(plain, shapes)) + resizes(model)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", EVERY)
def test_the_values_stay(name, precision):
    model = between_convolutions(**EVERY[name])
    feeds = graphs.random_inputs(model, 1)
    cut = cut_for(with_plugins(model, precision), {n: a.shape for n, a in feeds.items()})
    expected = graphs.run(model, feeds)[0]
    limit = TOLERANCES[precision] * expected.std()
    np.testing.assert_allclose(run_stages(cut, feeds)["y"], expected, rtol=0, atol=limit)


@pytest.mark.runs_engines
@pytest.mark.parametrize("name", EVERY)
def test_the_values_stay_on_the_gpu(name):
    model = between_convolutions(**EVERY[name])
    feeds = graphs.random_inputs(model, 1)
    expected = graphs.run(model, feeds)[0]
    with trt_fancy.load(with_plugins(model, "fp16"), Options(sites="none")) as runner:
        limit = TOLERANCES["fp16"] * expected.std()
        np.testing.assert_allclose(runner.infer(feeds)["y"], expected, rtol=0, atol=limit)


@pytest.mark.builds_plugins
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("channels", [7, 16, 20])
@pytest.mark.parametrize("rank", [3, 4, 5])
def test_no_copies_at_any_rank_width_or_precision(rank, channels, precision):
    assert_no_more_copies(between_convolutions("z = Mish(a)", channels, rank), precision)


@pytest.mark.builds_plugins
@pytest.mark.parametrize("batch", [2, "N"])
@pytest.mark.parametrize("name", COPY_FREE)
def test_no_copies_among_other_layers(name, batch):
    model = between_convolutions(**COPY_FREE[name], batch=batch)
    sizes = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim[1:]]
    ranged = batch == "N" and len(model.graph.input) == 1
    shapes = {"x": [(n if ranged else 2, *sizes) for n in (1, 2, 8)]}
    assert_no_more_copies(model, "fp16", shapes)


@pytest.mark.builds_plugins
def test_auto_adds_no_copy_to_a_concatenating_network():
    model, shapes = darknet.build(32, (1, 1), 256), {"images": (32, 3, 256, 256)}
    auto, plain = (rewrite(model, Options("fp16", sites, shapes)) for sites in ("auto", "none"))
    assert auto.plugin_nodes
    assert len(copies(auto.model, shapes)) <= len(copies(plain.model, shapes))


@pytest.mark.builds_plugins
@pytest.mark.network
def test_no_copies_in_a_trained_model():
    model, shapes = model_path("ocr-classifier"), entry("ocr-classifier").shapes(8)
    ours, plain = (rewrite(model, Options("fp16", sites, shapes)) for sites in ("all", "none"))
    assert ours.plugin_nodes > 50
    assert len(copies(ours.model, shapes)) <= len(copies(plain.model, shapes))


@pytest.mark.builds_plugins
@pytest.mark.parametrize("name", EVERY)
@pytest.mark.rtx
def test_the_stages_have_the_layouts_of_the_engine(name):
    model = with_plugins(between_convolutions(**EVERY[name]), "fp16")
    profile = resolve_profile(model, None)
    cut = partition(model, profile, flavour().has_half_hwc)
    staged = {s.name: s.order for s in cut.stages if isinstance(s, PluginStage)}
    assert staged == {
        n.name: nodes.order_of(n) for n in walk.plugin_nodes(for_parser(model, profile))
    }
    pieces = [with_formats(s.model, cut.formats) for s in cut.stages if isinstance(s, Piece)]
    in_stages = sum(len(copies(piece, formats=cut.formats)) for piece in pieces)
    assert len(copies(model)) <= in_stages + resizes(model)


@pytest.mark.parametrize("half_hwc", [False, True])
def test_odd_channels_cross_a_cut_in_a_format_that_tensorrt_has(half_hwc):
    model = between_convolutions(**EVERY["an odd count beside a sum"])
    feeds = graphs.random_inputs(model, 1)
    cut = cut_for(with_plugins(model, "fp16"), {"x": feeds["x"].shape}, half_hwc)
    assert ("HWC" in cut.formats.values()) == half_hwc
    np.testing.assert_allclose(run_stages(cut, feeds)["y"], graphs.run(model, feeds)[0], atol=0.03)


def test_a_plugin_between_matrix_products_stays_linear():
    body = "c = Conv(x, w); t = Transpose <perm = [0, 2, 3, 1]> (c); p = MatMul(t, k); m = Mish(p); y = MatMul(m, k)"
    model = graphs.model(
        body, "T[1,8,8,8] x", "T[1,8,8,8] y", w=graphs.noise(8, 8, 1, 1), k=graphs.noise(8, 8)
    )
    cut = cut_for(with_plugins(model, "fp16"), {"x": (1, 8, 8, 8)})
    assert not cut.formats and not cut.stages[1].order.transposed


@pytest.mark.builds_plugins
@pytest.mark.rtx
def test_the_polygraphy_helper_has_the_same_layout(tmp_path):
    model = with_plugins(between_convolutions("z = Mish(a)", batch="N"), "fp16")
    script = """
import sys
from trt_fancy.polygraphy_extension import network_from_onnx
owners = _, network, _ = network_from_onnx(sys.argv[1])
print([tuple(layer.get_input(0).shape) for layer in network if layer.type.name == "PLUGIN_V3"])
"""
    env = environment(POLYGRAPHY_USE_TENSORRT_RTX="1")
    printed = python(script, graphs.save(model, tmp_path / "m.onnx"), env=env).stdout
    assert "[(-1, 6, 10, 16)]" in printed


def filter_in_a_subgraph(channels, owner):
    chain = f"""a = Conv(x, first); p = Pad <mode = "edge"> (a, pads)
        f = Conv <group = {channels}> (p, taps); m = Mish(f); r = Conv(m, last)"""
    other = "no () => (T[2,8,8,8] t) { t = Identity(x) }"
    bodies = {
        "If": f"y = If(go) <then_branch = yes () => (T[2,8,8,8] r) {{ {chain} }}, else_branch = {other}>",
        "Loop": f"""y = Loop(twice, go, x) <body = step (int64 i, bool on, T[2,8,8,8] v)
            => (bool more, T[2,8,8,8] w) {{ more = Identity(on); {chain}; w = Add(r, v) }}>""",
    }
    return graphs.model(
        bodies[owner],
        "T[2,8,8,8] x, bool go",
        "T[2,8,8,8] y",
        first=graphs.noise(channels, 8, 1, 1),
        last=graphs.noise(8, channels, 1, 1),
        taps=np.broadcast_to(graphs.noise(3, 3), (channels, 1, 3, 3)),
        pads=graphs.ints(0, 0, 1, 1, 0, 0, 1, 1),
        twice=np.int64(2),
    )


@pytest.mark.builds_plugins
@pytest.mark.rtx
@pytest.mark.parametrize("owner", ["If", "Loop"])
@pytest.mark.parametrize("channels", [3, 5, 7])
def test_a_filter_in_a_subgraph_is_padded_from_its_real_channels(channels, owner):
    model = rewrite(filter_in_a_subgraph(channels, owner), Options("fp16", "all")).model
    profile = resolve_profile(model, None)
    (plugin,) = walk.plugin_nodes(for_parser(model, profile))
    assert walk.attributes(plugin)["real-channels"] == channels
    assert build_engine(model, profile).plugin_layers == 1
