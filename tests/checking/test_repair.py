"""A wrong result gets the cheapest fix that makes it right."""

import shlex

import numpy as np
import onnx
import pytest

import trt_fancy
from tests.rewriting.test_rescale import loud_stream
from tests.support import graphs
from tests.support.commands import cli, cli_json
from tests.support.faulty import Device, fusing, in_fp16
from tests.support.graphs import model, noise
from trt_fancy import Options, WrongResult
from trt_fancy.checking import checked
from trt_fancy.checking.checked import checked_rewrite
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph

HALF = Options("fp16", "none")


def deep(blocks=16, faulty=(9,)):
    """A residual network with computed shapes. The `faulty` blocks have a Softsign after a Sub."""
    lines = ["s = Shape(x); h0 = MatMul(x, w0)"]
    for i in range(blocks):
        act = f"d{i} = Sub(m{i}, bias); a{i} = {'Softsign' if i in faulty else 'Tanh'}(d{i})"
        lines.append(f"m{i} = MatMul(h{i}, w{i}); {act}; r{i} = Reshape(a{i}, s)")
        lines.append(f"h{i + 1} = Add(h{i}, r{i})")
    weights = {f"w{i}": noise(32, 32, seed=i) / 12 for i in range(blocks)}
    body = "; ".join([*lines, f"y = Add(h{blocks}, h0)"])
    return model(body, "T[8,32] x", "T[8,32] y", bias=noise(32), **weights)


def loud_scores():
    body = "t = Transpose <perm = [0, 2, 1]> (x); s = MatMul(t, x); m = Mul(s, k); p = Softmax(m); y = MatMul(p, t)"
    return model(body, "T[1,4,9] x", "T[1,9,4] y", k=10)


LOUD = [{"x": (60 * noise(1, 4, 9)).astype("f")}]


def test_a_stream_that_ends_in_a_norm_is_rescaled():
    outcome = checked_rewrite(loud_stream(), HALF, ())
    repair = outcome.check.repair
    assert "NaN or infinite" in repair.fault and list(outcome.options.rescale) == ["c"]
    assert not outcome.product.kept_fp32 and outcome.check.outputs[0].error < 0.005
    assert repair.flags == outcome.record.repair == f"--rescale c={outcome.options.rescale['c']}"


def test_an_overflow_with_no_norm_after_it_stays_in_fp32():
    outcome = checked_rewrite(loud_scores(), HALF, LOUD)
    assert outcome.check.repair.flags == "--keep-fp32 m --keep-fp32 p"
    assert "of the arithmetic is 16-bit" in outcome.check.repair.cost


def test_lost_digits_are_found_by_the_search():
    body = (
        "m = MatMul(x, w); a = Add(m, far); b = MatMul(a, eye); d = Sub(b, far); y = MatMul(d, w)"
    )
    original = model(body, w=noise(5, 5), eye=np.eye(5)[::-1], far=4096)
    outcome = checked_rewrite(original, HALF, ())
    assert "a search kept" in outcome.check.repair.steps[0]
    assert outcome.product.precision == "fp16" and outcome.check.outputs[0].error < 0.05


@pytest.mark.parametrize("block", [0, 2, 5, 8, 15])
def test_a_wrong_fusion_is_found_and_taken_apart(block):
    outcome = Device(fusing("Sub", "Softsign")).checked(deep(faulty=[block]), HALF)
    assert outcome.check.repair.flags == f"--unfuse d{block}" and not outcome.product.kept_fp32
    assert f"from Sub node 'd{block}' to Softsign node 'a{block}'" in outcome.check.repair.steps[0]


def test_a_fault_in_every_block_takes_few_builds():
    device = Device(fusing("Sub", "Softsign"))
    outcome = device.checked(deep(30, range(30)), HALF)
    assert set(outcome.options.unfuse) == {f"d{block}" for block in range(30)}
    assert len(device.made) == 2 and device.builds < 60


def test_a_node_that_is_wrong_however_it_is_fused_stays_in_fp32():
    outcome = Device(in_fp16("Softsign")).checked(deep(faulty=[3, 4, 12]), HALF)
    assert outcome.check.repair.flags == "--keep-fp32 a3 --keep-fp32 a4 --keep-fp32 a12"


def test_a_wrong_fusion_in_fp32_is_repaired_too():
    outcome = Device(fusing("Sub", "Softsign", ["float32"])).checked(deep(), Options(sites="none"))
    assert outcome.check.repair.flags == "--unfuse d9"


def test_an_overflow_and_a_wrong_fusion_are_both_repaired():
    outcome = Device(fusing("Sigmoid", "Softsign")).checked(with_softsign(loud_stream()), HALF)
    assert outcome.options.rescale and outcome.options.unfuse == ("k",)
    assert len(outcome.check.repair.steps) == 2


def with_softsign(original):
    graph = Graph(original)
    node = graph.nodes[-2]
    node.set_input(1, graph.before(node).emit("Softsign", "k"))
    return graph.save()


def test_wrong_plugins_are_left_out():
    device = Device(lambda node, scope: walk.is_plugin(node.proto))
    outcome = device.checked(deep(), Options("fp16", "all"))
    assert outcome.check.repair.flags == "--sites none" and not outcome.product.plugin_nodes


@pytest.mark.parametrize(
    ("options", "flags"),
    [(HALF, "--precision fp32"), (Options("fp16", "none", cast_io=True), "--keep-fp32 '*'")],
)
def test_with_no_time_to_search_it_runs_in_fp32(options, flags, monkeypatch):
    monkeypatch.setattr(checked, "_SEARCH_SECONDS", 0)
    monkeypatch.setattr(checked, "_SEARCH_BUILDS", 0)
    device = Device(fusing("Sub", "Softsign"))
    repair = device.checked(deep(), options).check.repair
    assert (
        repair.flags == flags and ("leave out your own precision" in str(repair)) != options.cast_io
    )
    assert device.builds == 2


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_file_in_16_bits_is_widened_at_last(precision, monkeypatch):
    monkeypatch.setattr(checked, "_SEARCH_SECONDS", 0)
    monkeypatch.setattr(checked, "_SEARCH_BUILDS", 0)
    original = model("m = MatMul(x, w); y = Softsign(m)", T="float16", w=noise(5, 5))
    outcome = Device(in_fp16("Softsign")).checked(original, Options(precision, "none"))
    assert outcome.check.repair.flags.endswith("--keep-fp32 '*'")


def test_what_nothing_repairs_is_refused():
    device = Device(lambda node, scope: node.op == "Softsign")
    with pytest.raises(WrongResult, match=r"On random data, output 'y' is \d+% off.*--no-check"):
        device.checked(deep(), HALF)


@pytest.mark.builds_plugins
def test_convert_repairs_and_its_flags_repeat_that(tmp_path):
    source, engine = graphs.save(loud_stream(), tmp_path / "m.onnx"), tmp_path / "m.engine"
    said = cli("convert", source, "--fp16", "-o", engine).stdout
    flags = said.partition("To repeat this, use: ")[2].splitlines()[0]
    assert "with random data: 'y' is 0." in said and "--rescale" in flags
    assert flags in cli("inspect", engine).stdout
    again = cli_json("convert", source, "--fp16", *shlex.split(flags), "-o", engine)
    assert again["check"]["repair"] is None and again["check"]["outputs"][0]["error"] < 0.005
    assert cli_json("convert", source, "--fp16", "--no-check", "-o", engine)["check"] is None


@pytest.mark.builds_plugins
def test_a_refusal_exits_with_1_and_leaves_the_earlier_file(tmp_path):
    original = model("y = Sub(x, start)", "double[16] x", "double[16] y")
    original.graph.initializer.append(onnx.numpy_helper.from_array(np.array(1.7e9), "start"))
    source = graphs.save(original, tmp_path / "m.onnx")
    np.savez(tmp_path / "real.npz", x=1.7e9 + noise(16))
    (engine := tmp_path / "m.engine").write_bytes(b"ftrt, the earlier one")
    done = cli("convert", source, "--inputs", tmp_path / "real.npz", "-o", engine, code=1)
    assert "nothing was written" in done.stderr and engine.read_bytes().endswith(b"earlier one")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.engine", "m.onnx", "real.npz"]


def test_rewrite_repairs_on_the_inputs_that_it_is_given(tmp_path):
    source, written = graphs.save(loud_scores(), tmp_path / "m.onnx"), tmp_path / "r.onnx"
    np.savez(real := tmp_path / "real.npz", **LOUD[0])
    assert cli_json("rewrite", source, "--fp16", "-o", written)["check"] is None
    assert not trt_fancy.compare(written, inputs=LOUD, cpu=True).passed
    assert "repaired:" in cli("rewrite", source, "--fp16", "--inputs", real, "-o", written).stdout
    assert trt_fancy.compare(written, inputs=LOUD, cpu=True).passed


def test_deploy_repairs(tmp_path):
    source = graphs.save(loud_scores(), tmp_path / "m.onnx")
    done = trt_fancy.deploy(source, tmp_path / "models", HALF, device="cpu", inputs=LOUD)
    assert any("--keep-fp32 m" in note for note in done.notes)
    assert trt_fancy.compare(done.folder / "model.onnx", inputs=LOUD, cpu=True).passed
