"""The published Kokoro and Piper files, whose output lengths depend on the data."""

import numpy as np
import onnx
import pytest

import trt_fancy
from models import model_path
from models.speech import SHAPES, piper_says
from tests.support import graphs
from tests.support.host_runner import host_runner
from trt_fancy import Options
from trt_fancy.comparison.sound import spectral_distance
from trt_fancy.execution.rounding import with_rounding
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting.lowering.table import lower

pytestmark = pytest.mark.network


@pytest.fixture(autouse=True)
def _needs_the_hub():
    pytest.importorskip("huggingface_hub")


@pytest.mark.rtx
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", SHAPES)
def test_it_converts_with_a_range_of_text_lengths(name, precision, tmp_path):
    """Kokoro's check takes minutes."""
    options, check = Options(precision, shapes=SHAPES[name]), (name, precision) == ("piper", "fp16")
    done = trt_fancy.convert(model_path(name), tmp_path / "m.engine", options, check=check)
    assert done.built.plan and done.manifest.precision == precision
    assert not check or (done.check.outputs and not done.check.repair)


def test_piper_speaks_from_stages_with_plugins_on_both_sides_of_its_length(monkeypatch):
    model, feeds = onnx.load(model_path("piper")), piper_says()
    sites = ["/enc_p/encoder/norm_layers_1.0/*", "/dec/resblocks.0/*"]
    options = Options(sites="none", shapes=SHAPES["piper"], include=sites)
    result = trt_fancy.rewrite(model, options)
    with host_runner(result.model, options.profile(model), monkeypatch) as runner:
        (got,) = runner.infer(feeds).values()
        stages = [step.stage.name for step in runner.binding.steps if hasattr(step, "stage")]
    assert stages[0].startswith("/enc_p") and stages[-1].startswith("/dec")
    np.testing.assert_allclose(got, graphs.run(model, feeds)[0], atol=1e-4, strict=True)


def test_piper_says_the_same_in_fp16():
    model, feeds = onnx.load(model_path("piper")), piper_says()
    half = trt_fancy.rewrite(model, Options("fp16", shapes=SHAPES["piper"])).model
    got, true = (graphs.run(each, feeds) for each in (with_rounding(half), model))
    assert got[0].shape == true[0].shape and 0 < spectral_distance(got, true) < 0.5


def outputs_when_lowered(graph, feeds, is_needed=lambda rule: True):
    assert not lower(graph, is_needed).declined
    assert all(node.op != "NonZero" for node in graph.nodes)
    return graphs.run(graph.save(), feeds)


def test_lowered_piper_says_the_same():
    """Scales of 0 switch its random operators off."""
    feeds = {
        "input": np.random.default_rng(0).integers(1, 100, (2, 12)),
        "input_lengths": np.array([12, 7]),
        "scales": np.float32([0, 1, 0]),
    }
    (true,) = graphs.run(model_path("piper"), feeds)
    (got,) = outputs_when_lowered(Graph(onnx.load(model_path("piper"))), feeds)
    np.testing.assert_allclose(got, true, atol=1e-5, strict=True)


def test_lowered_kokoro_says_the_same():
    """It feeds the phases of an STFT to a layer, and rounding can move a phase by a whole turn.

    A 2-D Resize rounds differently, and the rule for phases turns those of bins that happen to
    round to a real number. So with those two rules only the STFT is compared.
    """
    rng = np.random.default_rng(0)
    feeds = {
        "input_ids": rng.integers(40, 100, (1, 6)),
        "style": rng.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }
    original = onnx.load(model_path("kokoro"))
    original.graph.output.add(name="/decoder/decoder/generator/STFT_output_0")
    wave, spectrum = graphs.run(original, feeds)
    graph = Graph(original)
    got, _ = outputs_when_lowered(
        graph, feeds, lambda rule: {"Greater", "Resize"}.isdisjoint(rule.operators)
    )
    np.testing.assert_array_equal(got, wave, strict=True)
    _, got = outputs_when_lowered(graph, feeds)
    np.testing.assert_allclose(got, spectrum, atol=2e-4, strict=True)
