"""A window is a few nodes alone, on the tensors that they meet in the whole model."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import trt_fancy
from tests.checking.test_repair import HALF, deep
from tests.support import graphs
from tests.support.commands import cli
from tests.support.faulty import Device, fusing
from tests.support.graphs import model
from trt_fancy import Options
from trt_fancy.comparison import findings, runs
from trt_fancy.comparison.case import on_cpu
from trt_fancy.comparison.windows import WIDTH, Windows, run_window

CHAIN = "; ".join(f"t{i + 1} = Tanh(t{i})" for i in range(40))
AWKWARD = model(
    f"""t0 = Neg(x); s = SplitToSequence(t0); {CHAIN}; n = Shape(t0); e = ConstantOfShape(n)
    c = ConcatFromSequence <axis = 0> (s); l = CastLike(e, t1); y = Sum(c, t40, l)""",
    "T[N,5] x",
    "T[N,5] y",
)


@pytest.mark.parametrize(
    "original", [deep(), AWKWARD, graphs.control_flow("If"), graphs.control_flow("Loop")]
)
def test_every_window_gives_what_the_whole_model_computes(original):
    batch = graphs.random_inputs(original)
    windows, covered = Windows(original, batch), set()
    for run in windows.runs():
        window, feeds = windows.cut(run)
        onnx.checker.check_model(window, full_check=True)
        for name, got in run_window(on_cpu, window, feeds).items():
            np.testing.assert_allclose(got, windows.known[name], atol=1e-5)
        covered.update(node.output for node in run)
        assert len(run) <= WIDTH and len(windows.known) < WIDTH + 6
    np.testing.assert_allclose(windows.known["y"], graphs.run(original, batch)[0], atol=1e-5)
    assert "y" in covered


def test_compare_names_the_miscompiled_nodes_and_saves_them(monkeypatch, tmp_path):
    device = Device(fusing("Sub", "Softsign"))
    monkeypatch.setattr("trt_fancy.comparison.compare._why_on_cpu", lambda *_: None)
    monkeypatch.setattr("trt_fancy.comparison.compare._versions", lambda _: {})
    monkeypatch.setattr(
        runs, "load_rewritten", lambda own, profile, **_: device.open(own.model, profile)
    )
    monkeypatch.setattr(runs, "in_tensorrt", device.open)
    monkeypatch.setattr(findings, "in_tensorrt", device.open)
    report = trt_fancy.compare(deep(), HALF)
    assert not report.passed and report.suspect == "d9"
    assert "They are right with --unfuse d9." in report.findings[-1]
    assert trt_fancy.compare(deep(), replace(HALF, unfuse="d9")).passed

    report.save_window(file := tmp_path / "window.onnx")
    window, feeds = onnx.load(file), dict(np.load(f"{file}.npz"))
    assert [node.op_type for node in window.graph.node] == ["Sub", "Softsign"]
    (right,), wrong = graphs.run(window, feeds), device.open(window, Options().profile(window))
    np.testing.assert_allclose(wrong.infer(feeds)["a9"], 2 * right, atol=5e-3)


def test_no_window_is_written_where_nothing_is_miscompiled(tmp_path):
    source, file = graphs.save(deep(1), tmp_path / "m.onnx"), tmp_path / "window.onnx"
    assert "was not written" in cli("compare", source, "--cpu", "--save-window", file).stdout
    assert not file.exists()
