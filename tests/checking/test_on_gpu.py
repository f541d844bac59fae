"""The check, the repair and the known answer, with the faults of the real TensorRT."""

import json
import warnings

import numpy as np
import onnx
import pytest

import trt_fancy
from tests.engine.test_fusions import FAULTS, HALF, error_of
from tests.rewriting.test_rescale import loud_stream
from tests.support import graphs
from trt_fancy import WrongResult
from trt_fancy.engine import fusions

pytestmark = pytest.mark.runs_engines


@pytest.fixture(params=FAULTS)
def miscompiled(request, monkeypatch):
    monkeypatch.setattr(fusions, "RULES", [])
    original = FAULTS[request.param]()
    with trt_fancy.load(original, HALF, check=False) as runner:
        if error_of(runner, original) < 0.05:
            pytest.skip("this TensorRT and this GPU do not have the fault")
    return original


def test_convert_repairs_a_fault_that_it_does_not_know(miscompiled, tmp_path):
    done = trt_fancy.convert(miscompiled, tmp_path / "m.engine", HALF)
    assert "TensorRT miscompiles" in done.check.repair.steps[0]
    assert "the wrong engine's speed" in done.check.repair.cost
    with trt_fancy.load(tmp_path / "m.engine") as runner:
        assert error_of(runner, miscompiled) < 0.02


def test_compare_saves_the_window(miscompiled, tmp_path):
    trt_fancy.compare(miscompiled, HALF).save_window(file := tmp_path / "window.onnx")
    inputs = [dict(np.load(f"{file}.npz"))]
    assert not trt_fancy.compare(onnx.load(file), inputs=inputs).passed


def test_load_repairs_with_a_warning():
    with (
        pytest.warns(UserWarning, match="--rescale"),
        trt_fancy.load(loud_stream(), HALF) as runner,
    ):
        assert error_of(runner, loud_stream()) < 0.02


def test_another_gpu_refuses_an_engine_that_misses_its_known_answer(tmp_path):
    engine, original = tmp_path / "m.engine", graphs.small_network(2)
    trt_fancy.convert(original, engine, HALF)
    description = json.loads((file := tmp_path / "m.engine.json").read_text())
    description["checked"]["gpu"] = "another"
    file.write_text(json.dumps(description))
    with warnings.catch_warnings(action="error"):
        trt_fancy.load(engine).close()
    description["checked"]["excerpts"][0]["spread"] /= 1e6
    file.write_text(json.dumps(description))
    with pytest.raises(WrongResult, match="known answer"):
        trt_fancy.load(engine)
    trt_fancy.load(engine, check=False).close()
