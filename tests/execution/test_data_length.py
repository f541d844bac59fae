"""Staged programs in which the data decides a length, as in a speech model."""

from dataclasses import replace

import numpy as np
import pytest

import trt_fancy
from tests.support import graphs, varying
from tests.support.host_runner import host_runner
from tests.support.stages import cut_for
from trt_fancy import FancyError, Options, rewrite
from trt_fancy_plugins.saved.program import DataLength, PluginStage
from trt_fancy_plugins.saved.reading import read_saved

SPEECH = varying.speech()
ONE_RANGE = Options(sites="all", shapes=varying.RANGE)
TWO_RANGES = Options(sites="all", profiles=[{"x": (1, 8, 12)}, varying.RANGE])


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.runs_engines)])
def load(request, monkeypatch, tmp_path):
    def loaded(model, options):
        if request.param == "host":
            return host_runner(rewrite(model, options).model, options.profile(model), monkeypatch)
        trt_fancy.convert(model, tmp_path / "m.engine", options, None, False, "staged", check=False)
        return trt_fancy.load(tmp_path / "m.engine")

    return loaded


def assert_computes(runner, model, feeds):
    for got, true in zip(runner.infer(feeds).values(), graphs.run(model, feeds), strict=True):
        np.testing.assert_allclose(got, true, rtol=1e-4, atol=1e-4, strict=True)


def cut_of(model):
    return cut_for(rewrite(model, ONE_RANGE).model, varying.RANGE)


@pytest.mark.parametrize("options", [ONE_RANGE, TWO_RANGES], ids=["one profile", "two"])
def test_the_length_follows_the_data_of_each_call(load, options):
    """Each buffer grows in turn, and earlier shapes and lengths then come back."""
    calls = [(1, 12, 5), (1, 12, 5), (1, 12, 40), (1, 12, 5), (2, 14, 40), (2, 14, 1), (1, 12, 40)]
    with load(SPEECH, options) as runner:
        for call in calls:
            assert_computes(runner, SPEECH, varying.speech_feeds(*call))


def test_a_kept_graph_survives_the_growth_of_the_scratch_memory(load):
    """The second call has longer tensors than the first, but none that is larger."""
    wide, long = varying.speech_feeds(3, 12, 20), varying.speech_feeds(1, 12, 55)
    with load(SPEECH, ONE_RANGE) as runner:
        runner.prepare(wide)
        runner.prepare(long)
        assert_computes(runner, SPEECH, wide)


def test_both_halves_replay_their_graphs(load):
    with load(SPEECH, ONE_RANGE) as runner:
        runner.prepare(varying.speech_feeds(2, 12, 9))
        runner.prepare(feeds := varying.speech_feeds(2, 12, 9))
        assert_computes(runner, SPEECH, feeds | varying.feeds(2, 12, seed=3))
        assert runner.binding.replays
        assert sum(hasattr(step, "stage") for step in runner.binding.steps) == 3


@pytest.mark.parametrize("frames", [0, -3, 2**31])
def test_a_length_out_of_range_is_refused_and_does_no_harm(load, frames):
    with load(SPEECH, ONE_RANGE) as runner:
        with pytest.raises(FancyError, match=r"give 'total' the value .* takes 1 to "):
            runner.infer(varying.speech_feeds(1, 12, frames))
        assert_computes(runner, SPEECH, varying.speech_feeds(1, 12, 4))


@pytest.mark.parametrize(
    ("first", "low"), [("Conv <pads = [1, 1]> (g, w)", 1), ("Conv <dilations = [2]> (g, w)", 5)]
)
def test_the_range_is_as_wide_as_the_model_and_tensorrt_allow(first, low):
    """At a batch of 3, y has 48 elements for each frame, and 48 * 2**26 is over 2**31."""
    length = cut_of(varying.speech(first)).data_length
    assert (length.name, length.low, length.high) == ("total", low, 2**25)


_COUNTED = "p = Mish(x); s = ReduceMax <keepdims = 0> (p); k = Cast <to = 7> (s); "


_FRAMES = "u = Unsqueeze(k, zero); r = Range(start, k, step); c = Cast <to = 1> (r); "
SEVEN = {"x": np.full((1, 8, 12), 7.5, np.float32)}


def counted(body, outputs="T[?] y", **constants):
    constants |= {"start": np.int64(0), "step": np.int64(1), "zero": graphs.ints(0)}
    return graphs.model(_COUNTED + body, "T[N,8,L] x", outputs, **constants)


def test_the_length_may_be_an_output(load):
    model = counted(_FRAMES + "y = Mish(c)", "T[?] y, int64 k")
    with load(model, ONE_RANGE) as runner:
        assert_computes(runner, model, SEVEN)


def test_a_length_may_be_zero(load):
    model = counted("r = Range(start, k, step); c = Cast <to = 1> (r); y = Mish(c)")
    with load(model, ONE_RANGE) as runner:
        for value in (0, 7):
            assert_computes(runner, model, {"x": np.full((1, 8, 12), value + 0.5, np.float32)})


@pytest.mark.parametrize(
    "body",
    [
        "v = Reshape(k, one); m = ReduceMax <keepdims = 0> (v); r = Range(start, m, step); c = Cast <to = 1> (r)",
        _FRAMES + "t = Slice(table, zero, u); d = Mish(c); e = Add(d, t); f = Neg(e); c2 = Mish(f)",
    ],
    ids=["the longest of one", "a table of positions"],
)
def test_the_ways_in_which_models_use_a_length(load, body):
    last = body.rpartition("; ")[2].split()[0]
    constants = {"one": graphs.ints(1), "table": graphs.noise(300)}
    model = counted(f"{body}; y = Mish({last})", **constants)
    with load(model, ONE_RANGE) as runner:
        assert_computes(runner, model, SEVEN)
    assert (cut_of(model).data_length.high == 300) == ("table" in body)


@pytest.mark.rtx
def test_the_range_fits_the_builders_workspace(tmp_path):
    """y has 192 bytes for each frame, and may take an eighth of the workspace."""
    options = replace(ONE_RANGE, builder=trt_fancy.Builder(workspace=2**30))
    done = trt_fancy.convert(SPEECH, tmp_path / "m.engine", options, path="staged", check=False)
    assert "The program takes 1 to 524,288." in " ".join(done.rewrite.notes)
    assert read_saved(done.program).work.data_length == DataLength(
        "total", "total.measured", 1, 2**19
    )


@pytest.mark.runs_engines
def test_it_passes_its_trial_and_its_check_with_the_users_durations(tmp_path):
    feeds, engine = varying.speech_feeds(2, 14, 40), tmp_path / "m.engine"
    done = trt_fancy.convert(SPEECH, engine, ONE_RANGE, path="staged", inputs=[feeds])
    assert done.choice.plugins_ms and done.check.gpu and not done.check.repair
    with trt_fancy.load(engine) as runner:
        assert_computes(runner, SPEECH, feeds)


def test_a_length_that_no_plugin_sees_stays_inside_its_engine():
    cut = cut_of(
        counted("r = Range(start, k, step); c = Cast <to = 1> (r); t = ReduceSum(c); y = Mish(t)")
    )
    assert not cut.data_length and sum(isinstance(s, PluginStage) for s in cut.stages) == 2


def test_an_index_is_not_taken_for_a_length():
    """A negative one counts from the end."""
    body = "u = Unsqueeze(k, zero); f = Flatten <axis = 0> (x); v = Squeeze(f, zero); "
    with pytest.raises(FancyError, match="the shape of 'c', which the data decides"):
        cut_of(counted(body + "c = Slice(v, zero, u); y = Mish(c)"))
