"""Failures that are not errors show under -v."""

from tests.support import graphs
from tests.support.commands import cli


def test_a_failed_shape_inference_is_named_once(tmp_path):
    misfit = graphs.model("[culprit] a = Add(x, b); y = Mish(a)", b=graphs.noise(7))
    path = graphs.save(misfit, tmp_path / "m.onnx")
    lines = cli("-v", "inspect", path).stderr.splitlines()
    (failure,) = [line for line in lines if line.startswith("Shape inference failed")]
    assert "culprit" in failure
    assert not cli("inspect", path).stderr


def test_a_sound_model_has_no_failure_to_show(tmp_path):
    path = graphs.save(graphs.small_network(), tmp_path / "m.onnx")
    assert "failed" not in cli("-v", "inspect", path, "--fp16", "--sites=all").stderr
