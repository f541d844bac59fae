"""`convert` chooses from profiles. Here real engines' lists of kernels get stand-in times."""

import fcntl
from dataclasses import replace
from types import SimpleNamespace

import pytest

import trt_fancy
from tests.support import graphs
from tests.support.graphs import noise
from trt_fancy import Options
from trt_fancy.conversion import candidates
from trt_fancy.conversion.trial import PlainProfile, TrialResult
from trt_fancy.timing import turns
from trt_fancy.timing.layers import LayerTiming
from trt_fancy.timing.traffic import CopySpeed

FP16 = Options("fp16")
STEM = "native:space-to-depth:a"


def network():
    """A stem that has a native form, a Relu that TensorRT fuses, and a Mish that it does not."""
    body = """[stem] a = Conv <strides = [2, 2], pads = [3, 3, 3, 3]> (x, w); [relu] r = Relu(a)
        [middle] b = Conv(r, k); [mish] m = Mish(b); [last] y = Conv(m, k)"""
    weights = {"w": noise(16, 3, 7, 7) / 12, "k": noise(16, 16, 1, 1) / 4}
    return graphs.model(body, "T[4,3,128,128] x", "T[4,16,64,64] y", **weights)


@pytest.fixture
def gpu_takes(monkeypatch):
    """Sets the microseconds of the respelled stem, and of TensorRT's Mish and ours."""

    def take(stem, mish, plugin):
        def timed(layers, is_respelled):
            times = {"stem": stem if is_respelled else 400, "middle": 100, "last": 100}

            def microseconds(layer):
                if layer.kind == "plugin":
                    return plugin
                if layer.name.startswith("__myl_") and "Corr" not in layer.name:
                    return mish * ("mish" in layer.nodes)
                return sum(times.get(node, 0) for node in layer.nodes)

            return [LayerTiming(x.name, x.kind, x.nodes, microseconds(x)) for x in layers]

        def profile(self):
            return PlainProfile(timed(self.plain.layers, False), CopySpeed(3e6))

        def run(self, result, work):
            work = work or self.build(result)
            layers = timed(work.layers, any(site.form for site in result.sites))
            before, after = (
                sum(x.microseconds for x in xs) for xs in (profile(self).layers, layers)
            )
            return TrialResult(work, before / after, plain_ms=before / 1000, layers=layers)

        monkeypatch.setattr(candidates.Candidates, "profile_plain", profile)
        monkeypatch.setattr(candidates.Candidates, "_try", run)
        monkeypatch.setattr(candidates, "driver", type("Gpu", (), {"why_no_gpu": lambda: None}))

    return take


def converted(tmp_path, options=FP16):
    return trt_fancy.convert(network(), tmp_path / "m.engine", options, path="staged", check=False)


@pytest.mark.rtx
def test_plugins_that_win_get_a_program_beside_the_best_engine_without_python(tmp_path, gpu_takes):
    gpu_takes(stem=200, mish=200, plugin=100)
    done = converted(tmp_path)
    assert done.choice.figures == (
        "Plain TensorRT: 0.800 ms. Without Python: 0.600 ms (1.33x). With plugins: 0.500 ms (1.60x)."
    )
    assert done.program and (tmp_path / "m.engine").read_bytes() == done.no_python.plan
    assert done.no_python.plan != done.plain.plan and STEM in done.choice.sites
    (relu,) = [site for site in done.rewrite.sites if site.name == "relu" and not site.is_region]
    assert "fuses it into a convolution" in relu.reason
    again = trt_fancy.rewrite(network(), replace(FP16, tuned=set(done.choice.sites)))
    assert again.replaced == done.rewrite.replaced


@pytest.mark.rtx
def test_plugins_must_beat_the_engine_without_python_by_three_percent(tmp_path, gpu_takes):
    gpu_takes(stem=200, mish=200, plugin=190)
    done = converted(tmp_path)
    assert not done.program and not done.choice.kept and done.choice.sites == [STEM]
    assert done.choice.plugins_ms < done.choice.no_python_ms and done.built is done.no_python
    assert "so they are left out" in done.choice.message


@pytest.mark.rtx
def test_a_native_form_that_loses_leaves_the_plain_engine(tmp_path, gpu_takes):
    gpu_takes(stem=450, mish=200, plugin=100)
    done = converted(tmp_path, replace(FP16, no_python=True))
    assert done.built is done.plain and not done.rewrite.replaced
    assert [(trial.group, trial.kept) for trial in done.choice.trials] == [
        ("without Python", False)
    ]
    assert done.rewrite.sites[0].reason == "timing showed too little gain"


@pytest.mark.rtx
def test_an_engine_that_is_slow_to_build_waits_for_no_python(tmp_path, gpu_takes, monkeypatch):
    gpu_takes(stem=200, mish=200, plugin=100)
    for name in ("_FEW_NODES", "_AFFORDABLE_SECONDS", "_AFFORDABLE_BUILDS"):
        monkeypatch.setattr(candidates, name, 0)
    done = converted(tmp_path)
    assert done.program and STEM in done.choice.sites and done.built is done.plain
    assert done.choice.figures == "Plain TensorRT: 0.800 ms. With plugins: 0.500 ms (1.60x)."
    assert not done.no_python and "Convert with --no-python" in done.rewrite.notes[-1]
    assert converted(tmp_path, replace(FP16, no_python=True)).choice.sites == [STEM]


@pytest.mark.rtx
def test_a_hope_that_could_not_be_timed_is_not_kept(tmp_path, gpu_takes, monkeypatch):
    gpu_takes(stem=200, mish=200, plugin=100)
    untimed = lambda self, result, work: TrialResult(work, obstacle="The cause.")  # noqa: E731
    monkeypatch.setattr(candidates.Candidates, "_try", untimed)
    done = converted(tmp_path, replace(FP16, no_python=True, include="mish"))
    assert done.built is done.plain and done.choice.failed and "The cause." in done.choice.message
    assert "--include mish names sites that need a plugin" in " ".join(done.rewrite.notes)


@pytest.mark.rtx
def test_only_a_candidate_that_can_be_kept_is_run_at_its_other_shapes(tmp_path, monkeypatch):
    bars, speeds = [], iter([1.5, 2, 1.8, 1.2, 1.1])

    def run(work, patience):
        bars.append(work.__self__.to_beat)
        return TrialResult(work.__self__.work, next(speeds))

    monkeypatch.setattr(candidates, "driver", type("Gpu", (), {"why_no_gpu": lambda: None}))
    worker, model = SimpleNamespace(run=run), network()
    found = candidates.Candidates(model, FP16, FP16.profile(model), tmp_path, worker, path="staged")
    for result in [found.rewritten(sites="all")] * 3 + [found.rewritten(no_python=True)] * 2:
        found.tried(result)
    assert bars == [1, 1.5, 2, 1, 1.2]
    speeds = iter([0.5, 0.6])
    found = candidates.Candidates(model, FP16, FP16.profile(model), tmp_path, worker, path="staged")
    found.required(found.rewritten(sites="none", include="mish"))
    found.tried(found.rewritten(sites="all"))
    assert bars[5:] == [0, 0.5]


def test_a_turn_on_the_gpu_keeps_others_out_and_may_be_nested(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "_lock_file", lambda: tmp_path / "gpu.lock")
    with (tmp_path / "gpu.lock").open("w") as other:
        with turns.quiet_gpu():
            with turns.quiet_gpu():
                pass
            with pytest.raises(BlockingIOError):
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
