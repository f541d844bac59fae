"""The nodes between folded convolutions work on the folded tensors, and give the same results."""

import numpy as np
import pytest

from tests.support.graphs import assert_same, ints, model, noise, statistics
from trt_fancy import Options
from trt_fancy.families.convolutions.runs import join_runs
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting.rewrite import rewrite

NATIVE = Options(sites="all", no_python=True)
FOLLOWERS = [
    "LeakyRelu({0})",
    "Add({0}, {1})",
    "Mul({0}, {0})",
    "Clip({0}, low)",
    "PRelu({0}, each)",
    "Sub(style, {0})",
    "BatchNormalization({0}, gamma, beta, mean, var)",
]
BARRIERS = ["Mul({0}, ramp)", "Softmax({0})", "Conv <pads = [1, 1], group = {2}> ({0}, taps)"]


def network(seed, kinds):
    """An upsampling, and then a random graph of convolutions and of these `kinds` of node."""
    rng = np.random.default_rng(seed)
    channels, made = int(rng.choice([5, 8, 13, 24])), ["up"]
    lines = ["up = ConvTranspose <strides = [2], pads = [1, 1]> (wide, w4)"]
    for index in range(10):
        dilation = int(rng.integers(1, 6))
        begin = int(rng.integers(2 * dilation + 1))
        window = f"dilations = [{dilation}], pads = [{begin}, {2 * dilation - begin}]"
        kind = rng.choice(kinds) if index % 3 else f"Conv <{window}> ({{0}}, w3, beta)"
        lines.append(f"t{index} = {kind.format(made[-1], rng.choice(made), channels)}")
        made.append(f"t{index}")
    return model(
        f"""wide = ConvTranspose <strides = [4]> (x, w4); first = Slice(wide, zero, one, one)
        ramp = Concat <axis = 2> (first, first); {";".join(lines)}""",
        f"T[N,{channels},L] x, T[N,{channels},1] style",
        "T[?,?,?] t9" + ", T[?,?,?] t4" * (BARRIERS[0] in kinds),
        w3=noise(channels, channels, 3) / channels**0.5 / 2,
        w4=noise(channels, channels, 4) / channels**0.5,
        taps=noise(channels, 1, 3),
        each=noise(channels, 1),
        low=-0.5,
        zero=ints(0),
        one=ints(1),
        **statistics(channels),
    ), channels


def joined(seed, kinds):
    original, channels = network(seed, kinds)
    result = rewrite(original, NATIVE)
    assert any(site.form == "folded" for site in result.sites)
    join_runs(graph := Graph(result.model))
    for length in (1, 6):
        feeds = {"x": noise(2, channels, length), "style": noise(2, channels, 1, seed=1)}
        feeds = {name: value.astype(np.float32) for name, value in feeds.items()}
        assert_same(original, graph.model, feeds, 2e-4)
    join_runs(again := Graph(walk.copy_of(graph.model)))
    assert again.model == graph.model
    return graph


@pytest.mark.parametrize("seed", range(12))
def test_a_run_is_unfolded_only_at_its_end(seed):
    graph = joined(seed, FOLLOWERS)
    assert not any(graph.producer(f"t{index}") for index in range(9))


@pytest.mark.parametrize("seed", range(12))
def test_other_nodes_and_outputs_get_the_unfolded_tensor(seed):
    assert joined(seed, FOLLOWERS + BARRIERS * 2).producer("t4")
