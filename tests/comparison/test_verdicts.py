"""Wrong outputs fail and right ones pass, whatever their layout and scale."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper, numpy_helper
from scipy.special import expit, softmax

import trt_fancy
from models import darknet, generator
from tests.support import graphs
from tests.support.commands import cli
from tests.support.graphs import model, noise
from trt_fancy import FancyError, Options
from trt_fancy.comparison import compare as comparing
from trt_fancy.comparison.metrics import default_tolerance, measure
from trt_fancy.graph import walk
from trt_fancy.graph.dtypes import float_info
from trt_fancy.graph.scope import Graph
from trt_fancy_plugins.io.tensors import PRECISIONS, numpy_type


def detections():
    right = np.concatenate([640 * expit(noise(1, 4, 840)), expit(2 * noise(1, 80, 840) - 9)], 1)
    return right, right * (np.arange(84) < 4)[:, None]


def one_class_of_detections():
    right = detections()[0].transpose(0, 2, 1)
    return right, right * (np.arange(84) != 40)


def interleaved():
    right = np.stack([640 * expit(noise(8)), expit(noise(8, seed=1))], 1).reshape(1, 16)
    return right, np.where(right < 1, 0.5, right)


def masked_logits():
    mask = np.where(noise(4, 50, seed=1) > -1, -10000, 0)
    return noise(4, 50) + mask, mask - noise(4, 50)


def slightly_wrong_logits():
    mask = np.triu(np.full((20, 20), -1e4), 1)
    return noise(20, 20) + mask, 1.7 * noise(20, 20) + mask


def flat_softmax():
    return softmax(noise(4, 1000) / 40, 1), softmax(-noise(4, 1000) / 40, 1)


def few_classes():
    right = np.array([[0.22, 0.24, 0.26, 0.28]])
    return right, right[:, ::-1]


def wide_softmax():
    right = softmax(noise(1, 50000) / 5, 1)
    return right, right[:, ::-1]


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "make",
    [detections, one_class_of_detections, interleaved, masked_logits, slightly_wrong_logits, flat_softmax, few_classes, wide_softmax],
)  # fmt: skip
def test_a_wrong_part_is_not_excused_by_the_rest(make, precision, on_gpu):
    right, wrong = make()
    tolerance = default_tolerance([right], precision, on_gpu)
    dtype = PRECISIONS[precision]
    jitter = 1 + float(float_info(dtype).eps) / 2 * noise(*right.shape, seed=2)
    assert measure([(right * jitter).astype(numpy_type(dtype))], [right], tolerance).passed
    assert not measure([wrong], [right], tolerance).passed


@pytest.mark.parametrize("shape", [(8,), (1, 1000), (3, 5, 7), (2, 16, 8, 8)])
@pytest.mark.parametrize("after", [np.positive, lambda v: np.maximum(v, 0), np.cumsum])
def test_values_that_are_small_by_chance_are_no_part(shape, after):
    for seed in range(50):
        right = noise(*shape, seed=seed)
        got = after(right) + 2e-3 * np.std(after(right)) * noise(*after(right).shape, seed=99)
        assert measure([got], [after(right)], default_tolerance([after(right)], "fp16")).passed


def test_a_nearly_zero_output_passes_with_a_note():
    original = model("a = Add(x, b); y = Sigmoid(a)", "T[4,64] x", "T[4,64] y", b=-9)
    result = trt_fancy.compare(original, graphs.ALL, cpu=True)
    assert result.passed and not result.warnings and "nearly zero" in result.notes[-1]


EXAMPLES = {
    "darknet": (darknet.build(8, (1,), 16), {"images": (2, 3, 16, 16)}),
    "generator": (generator.build(16, (16, 16, 8)), {"latent": (2, 16)}),
}
FAULTS = ("zeroed channel", "swapped channels", "wrong slope", "wrong row")


def plant(proto, value, fault, shapes, rng):
    """Spoils `value` in place. A row is one of an image, or else one sample's."""
    info = Graph(proto, shapes).info(value)
    index, maker = next((i, n) for i, n in enumerate(proto.graph.node) if value in n.output)
    maker.output[0] = "sound"
    channel, factor = rng.integers(info.shape[1] - 1), np.ones(info.shape, numpy_type(info.dtype))
    if fault == "wrong slope":
        node = helper.make_node("LeakyRelu", ["sound"], [value], alpha=2.0)
    elif fault == "swapped channels":
        factor = np.arange(info.shape[1])
        factor[[channel, channel + 1]] = channel + 1, channel
        node = helper.make_node("Gather", ["sound", "fault"], [value], axis=1)
    else:
        if fault == "zeroed channel":
            factor[:, channel] = 0
        else:
            factor[..., rng.integers(info.shape[-2]), :] = -1
        node = helper.make_node("Mul", ["sound", "fault"], [value])
    proto.graph.initializer.append(numpy_helper.from_array(factor, "fault"))
    proto.graph.node.insert(index + 1, node)


@pytest.mark.parametrize(
    ("precision", "cpu"),
    [*((p, True) for p in PRECISIONS), pytest.param("fp16", False, marks=pytest.mark.runs_engines)],
)
@pytest.mark.parametrize("name", EXAMPLES)
def test_planted_faults_are_caught_and_no_correct_model_fails(name, precision, cpu, monkeypatch):
    (original, shapes), rng = EXAMPLES[name], np.random.default_rng(0)
    options = Options(precision, "all", shapes, exclude=["FancyRegion"])
    sound = trt_fancy.rewrite(original, options)
    baseline = trt_fancy.rewrite(original, Options(precision, "none", shapes))
    monkeypatch.setattr("trt_fancy.comparison.case.plain_model", lambda *_: baseline.model)

    def verdict(proto, seed=0):
        monkeypatch.setattr(comparing, "rewrite", lambda *_: replace(sound, model=proto))
        return trt_fancy.compare(original, options, cpu=cpu, seed=seed)

    assert all(verdict(sound.model, seed).passed for seed in ((0, 3, 6) if cpu else (0,)))
    # The order of channels does not matter to a sum of squares.
    sites = {
        s.output: s.name
        for s in sound.sites
        if s.rewritten and s.activation in ("mish", "leaky_relu")
    }
    for fault in FAULTS:
        # Pooling can dilute a fault inside to less than BF16's rounding.
        inside = [] if precision == "bf16" else list(rng.choice(list(sites), 2))
        for value in (original.graph.output[0].name, *inside) if cpu else inside[:1]:
            proto = walk.copy_of(sound.model)
            plant(proto, value, fault, shapes, rng)
            result = verdict(proto)
            assert not result.passed and result.outputs[0].plain.passed, (fault, value)
            made = next(node for node in original.graph.node if value in node.output)
            assert result.suspect in (made.name, sites.get(value)), (fault, result.findings)


NOISY = graphs.between_layers(
    model("a = Add(x, far); y = Sub(a, far)", "T[64,10] x", "T[64,10] y", far=256)
)


@pytest.mark.parametrize(
    ("measure", "enough", "too_much"),
    [("min_cosine", 0.99, 0.9999), ("min_top1", 0.8, 1), ("min_share", 0.3, 0.9)],
)
def test_other_ways_to_accept(measure, enough, too_much):
    def passes(**criteria):
        return trt_fancy.compare(NOISY, Options("fp16", "none"), cpu=True, **criteria).passed

    assert not passes() and passes(**{measure: enough}) and not passes(**{measure: {"y": too_much}})


def test_no_measure_accepts_nan_or_is_fooled_by_a_mask():
    right, wrong = masked_logits()
    lenient = replace(default_tolerance([right], "fp16"), min_cosine=0.9)
    assert not measure([wrong], [right], lenient).passed
    wrong = right.copy()
    wrong[0, 0] = np.nan
    assert not measure([wrong], [right], replace(lenient, min_share=0.5)).passed


def test_a_measure_that_makes_no_sense_is_refused(tmp_path):
    whole = model("y = ArgMax(x)", "T[4,3] x", "int64[1,3] y")
    with pytest.raises(FancyError, match="No output holds the scores that --min-top1 needs"):
        trt_fancy.compare(whole, cpu=True, min_top1=0.9)
    path = graphs.save(NOISY, tmp_path / "m.onnx")
    assert "between 0 and 1" in cli("compare", path, "--cpu", "--min-share=99", code=2).stderr
