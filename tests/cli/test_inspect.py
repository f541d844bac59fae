"""`inspect` leads with what matters, and `--no-python` leaves only standard operators."""

import re

import onnx
import pytest

from tests.support import graphs
from tests.support.commands import cli, cli_json
from tests.support.graphs import ints, noise


@pytest.mark.rtx
def test_it_says_that_the_model_builds_then_its_gain_then_whole_blocks(tmp_path):
    body = """a = Conv(x, w); q = Mul(a, a); m = ReduceMean(q, axes); e = Add(m, tiny); s = Sqrt(e)
        n = Div(a, s); t = Max(n, floor); y = Conv(t, w)"""
    constants = {"w": noise(64, 64, 1, 1), "axes": ints(2, 3), "floor": noise(64, 1, 1)}
    shape = "T[8,64,64,64]"
    model = graphs.model(body, f"{shape} x", f"{shape} y", tiny=1e-5, **constants)
    command = ["inspect", graphs.save(model, tmp_path / "m.onnx"), "--fp16"]
    builds, gain, _, _, _, block, pieces, summary, *_ = cli(*command).stdout.splitlines()
    speedup = cli_json(*command)["expected_speedup"]
    assert "should build" in builds and speedup > 1.05 and f"{speedup:.2f} times" in gain
    assert "FancyRegion plugin" in block and "1 to be rewritten" in summary
    assert "2 more site(s) overlap" in pieces


@pytest.fixture
def norm_block(tmp_path):
    body = "a = Conv(x, w); n = InstanceNormalization(a, g, b); r = Relu(n); y = Conv(r, w)"
    constants = {"w": noise(8, 8, 1, 1), "g": noise(8), "b": noise(8)}
    model = graphs.model(body, "T[N,8,4,4] x", "T[N,8,4,4] y", **constants)
    return graphs.save(model, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "command", ["rewrite", pytest.param("convert", marks=pytest.mark.builds_plugins)]
)
def test_the_blocks_that_were_fused_are_listed(command, norm_block, tmp_path):
    flags = ["-o", tmp_path / "out", "--include=FancyNorm", "--dim=N=2"]
    said = cli(command, norm_block, *flags).stdout
    assert re.search(r"^1 +instance norm \+ relu .* FancyNorm plugin", said, re.MULTILINE)
    assert (f"Wrote {tmp_path}/out.json" in said) == (command == "convert")


def test_it_says_when_the_estimate_rests_on_assumed_sizes(norm_block):
    assert "large sizes were assumed" in cli("inspect", norm_block, "--fp16").stdout
    assert "assumed" not in cli("inspect", norm_block, "--fp16", "--dim=N=2").stdout


@pytest.mark.rtx
def test_kernels_are_said_to_be_counted_over_all_profiles(norm_block, tmp_path):
    flags = ["-o", tmp_path / "m.engine", "--sites=none", "--profile=N=1", "--profile=N=4"]
    assert "each of the 2 profiles" in cli("convert", norm_block, *flags).stdout


def test_without_python_a_node_that_needs_a_plugin_is_decomposed(tmp_path):
    original = graphs.model("y = Mish(x)")
    with_plugin = graphs.save(graphs.rewritten(original).model, tmp_path / "m.onnx")
    report = cli_json("rewrite", with_plugin, "-o", tmp_path / "n.onnx", "--no-python")
    written = onnx.load(tmp_path / "n.onnx")
    assert not report["plugin_nodes"] and not written.functions
    graphs.assert_same(original, written)
