"""`inspect` leads with what matters, and `--no-python` leaves only standard operators."""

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
    builds, gain, _, _, _, block, summary, *_ = cli(*command).stdout.splitlines()
    speedup = cli_json(*command)["expected_speedup"]
    assert "should build" in builds and speedup > 1.05 and f"{speedup:.2f} times" in gain
    assert "rewritten" in block and "1 to be rewritten" in summary


def test_without_python_a_node_that_needs_a_plugin_is_decomposed(tmp_path):
    original = graphs.model("y = Mish(x)")
    with_plugin = graphs.save(graphs.rewritten(original).model, tmp_path / "m.onnx")
    report = cli_json("rewrite", with_plugin, "-o", tmp_path / "n.onnx", "--no-python")
    written = onnx.load(tmp_path / "n.onnx")
    assert not report["plugin_nodes"] and not written.functions
    graphs.assert_same(original, written)
