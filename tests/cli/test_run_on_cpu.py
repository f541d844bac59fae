import numpy as np
import onnx
import pytest

from tests.support import graphs
from tests.support.commands import cli, cli_json


@pytest.mark.parametrize(("precision", "least", "most"), [("fp32", 0, 2e-5), ("fp16", 2e-5, 1e-2)])
def test_it_runs_the_rewritten_model_in_its_precision(precision, least, most, tmp_path):
    model, feeds = graphs.small_network(), {"x": graphs.noise(3, 3, 12, 12).astype(np.float32)}
    np.savez(tmp_path / "in.npz", **feeds)
    flags = ["--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz", "--precision", precision]
    report = cli_json(
        "run", graphs.save(model, tmp_path / "m.onnx"), "--cpu", "--sites=all", *flags
    )
    assert report["path"] == "ONNX Runtime on the CPU"
    assert (
        least <= abs(np.load(tmp_path / "out.npz")["y"] - graphs.run(model, feeds)[0]).max() < most
    )


def test_the_output_replaces_neither_weights_nor_a_description(tmp_path):
    model = graphs.model("y = MatMul(x, w)", "T[1,64] x", "T[1,64] y", w=graphs.noise(64, 64))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    (tmp_path / "m.engine").write_bytes(b"ftrt" + bytes(60))
    (tmp_path / "m.engine.json").write_text("{}")
    for source, beside, *flags in (("m.onnx", "m.data", "--cpu"), ("m.engine", "m.engine.json")):
        before = (tmp_path / beside).read_bytes()
        done = cli("run", tmp_path / source, "-o", tmp_path / beside, *flags, code=2)
        assert "also an input" in done.stderr and (tmp_path / beside).read_bytes() == before


def test_the_other_byte_order_is_read_without_a_note(tmp_path):
    np.save(tmp_path / "x.npy", np.array([1, -2], ">f4"))
    source = graphs.save(graphs.model("y = Neg(x)", "T[2] x", "T[2] y"), tmp_path / "m.onnx")
    flags = ["--inputs", tmp_path / "x.npy", "-o", tmp_path / "y.npz"]
    assert "Converted" not in str(cli_json("run", source, "--cpu", *flags)["notes"])
    assert np.load(tmp_path / "y.npz")["y"].tolist() == [-1, 2]


def test_an_engine_or_a_path_is_refused(tmp_path):
    (tmp_path / "m.engine").write_bytes(b"ftrt" + bytes(60))
    assert "Give the ONNX model" in cli("run", tmp_path / "m.engine", "--cpu", code=2).stderr
    path = graphs.save(graphs.small_network(2), tmp_path / "m.onnx")
    assert "--path" in cli("run", path, "--cpu", "--path=staged", code=2).stderr
