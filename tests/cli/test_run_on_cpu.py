import numpy as np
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


def test_an_engine_or_a_path_is_refused(tmp_path):
    (tmp_path / "m.engine").write_bytes(b"ftrt" + bytes(60))
    assert "Give the ONNX model" in cli("run", tmp_path / "m.engine", "--cpu", code=2).stderr
    path = graphs.save(graphs.small_network(2), tmp_path / "m.onnx")
    assert "--path" in cli("run", path, "--cpu", "--path=staged", code=2).stderr
