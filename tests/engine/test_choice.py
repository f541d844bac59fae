"""`convert` under `auto` keeps plugins only where they earn it, and always leaves a working engine."""

import os
import signal
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import trt_fancy
from tests.support import graphs
from tests.support.commands import cli, cli_json
from tests.support.graphs import noise
from trt_fancy import FancyError, MachineError, Options
from trt_fancy.conversion import candidates, trial, verdict
from trt_fancy.engine.build import Built
from trt_fancy.execution.isolation import Worker, in_fresh_process
from trt_fancy.execution.portable import PortableRunner
from trt_fancy.execution.staged.building import Staged
from trt_fancy.graph import nodes, walk
from trt_fancy_plugins import flavour
from trt_fancy_plugins.gpu import driver

pytestmark = pytest.mark.tensorrt
FP16 = Options("fp16")


def network(activation="m = Mish(a)"):
    """Thin convolutions around a large activation, and a small Softplus."""
    body = f"""a = Conv(x, w); {activation}; b = Conv <strides = [8, 8]> (m, k)
        [asked] s = Softplus(b); y = Conv(s, v)"""
    weights = {"w": noise(64, 8, 1, 1) / 3, "k": noise(8, 64, 1, 1) / 8, "v": noise(8, 8, 1, 1) / 3}
    return graphs.model(body, "T[16,8,128,128] x", "T[16,8,16,16] y", **weights)


def activations_in(done):
    return [nodes.op_of(node).activation for node in walk.plugin_nodes(done.rewrite.model)]


@pytest.fixture
def trial_gives(monkeypatch):
    """Stands in for the run on the GPU, so that what follows from its outcome is tested anywhere.

    No profile can be made, so the cost model chooses.
    """

    def no_profile(_):
        raise MachineError("There is no profiler.")

    def give(engine, staged=None):
        def run(chooser, result, work):
            given = staged if isinstance(work, Staged) and staged else engine
            given = given(result) if callable(given) else given
            if isinstance(given, Exception):
                raise given
            return trial.TrialResult(work or chooser.build(result), given)

        monkeypatch.setattr(candidates.Candidates, "_try", run)
        monkeypatch.setattr(candidates.Candidates, "profile_plain", no_profile)
        monkeypatch.setattr(candidates, "driver", type("Present", (), {"why_no_gpu": lambda: None}))

    return give


@pytest.mark.builds_plugins
@pytest.mark.parametrize(
    ("speedup", "left"), [(1.031, ["mish", "softplus"]), (1.029, ["softplus"])]
)
def test_three_percent_decides_and_what_was_asked_for_stays(tmp_path, trial_gives, speedup, left):
    trial_gives(lambda result: 2 * speedup if result.plugin_nodes == 2 else 2)
    done = trt_fancy.convert(network(), tmp_path / "m.engine", replace(FP16, include="asked"))
    assert activations_in(done) == left and done.built.plugin_layers == len(left)
    assert (tmp_path / "m.engine").read_bytes() == done.built.plan
    assert "1.03 times" in done.choice.message and done.choice.kept == ("mish" in left)
    assert [site.activation for site in done.rewrite.sites if site.rewritten] == left


@pytest.mark.builds_plugins
def test_a_failure_of_the_plugins_leaves_the_plain_engine(tmp_path, trial_gives):
    trial_gives(MachineError("The cause."))
    done = trt_fancy.convert(network(), tmp_path / "m.engine", FP16)
    assert done.choice.failed and done.choice.message.endswith("without them. The cause.")
    assert not trt_fancy.inspect_engine(tmp_path / "m.engine").needs_python
    assert [site.reason for site in done.rewrite.sites] == [
        "its plugin could not be used",
        "the tensor is too small to repay a plugin",
    ]


FAILURE = MachineError("The cause.")


@pytest.mark.builds_plugins
@pytest.mark.parametrize("sites", ["auto", "all"])
@pytest.mark.parametrize(
    ("engine", "staged", "path", "has_plugins", "has_program"),
    [
        (1.5, 1.5, "auto", True, False),
        (1.5, FAILURE, "auto", True, False),
        (1.5, 2, "auto", False, True),
        (0.9, 2, "auto", False, True),
        (FAILURE, 2, "auto", False, True),
        (1.5, 2, "engine", True, False),
        (2, 1.5, "staged", False, True),
    ],
)
def test_the_program_is_written_where_the_engine_fails_or_is_slower(
    tmp_path, trial_gives, sites, engine, staged, path, has_plugins, has_program
):
    trial_gives(engine, staged)
    done = trt_fancy.convert(network(), tmp_path / "m.engine", Options("fp16", sites), path=path)
    report = trt_fancy.inspect_engine(tmp_path / "m.engine")
    assert (report.needs_python, bool(report.program)) == (has_plugins, has_program)
    assert (tmp_path / "m.engine.kernels").exists() == has_plugins
    assert done.choice.kept and done.choice.speedup == (staged if has_program else engine)
    assert ("The cause." in done.choice.message) == (engine is FAILURE)
    assert "mish" in activations_in(done)


@pytest.mark.builds_plugins
def test_plugins_that_were_asked_for_and_fail_leave_the_earlier_file(tmp_path, trial_gives):
    trial_gives(FAILURE)
    (tmp_path / "m.engine").write_text("earlier")
    with pytest.raises(MachineError, match=r"nothing was written\. The cause.*--no-timing"):
        trt_fancy.convert(network(), tmp_path / "m.engine", Options("fp16", "all"))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.rtx
def test_a_tensorrt_that_cannot_host_plugins_gets_the_program(tmp_path, monkeypatch):
    monkeypatch.setattr(type(flavour()), "hosts_plugins", False)
    done = trt_fancy.convert(network(), tmp_path / "m.engine", FP16, timed=False)
    assert done.program.exists() and not done.built.plugin_layers
    assert "cannot put plugins in an engine, so they run staged" in done.choice.message
    done = trt_fancy.convert(network(), tmp_path / "m.engine", FP16, timed=False, path="engine")
    assert not done.choice.kept and "Leave out --path engine" in done.choice.message
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.engine", "m.engine.json"]


@pytest.mark.builds_plugins
def test_an_untimed_choice_says_so(tmp_path):
    source = graphs.save(network(), tmp_path / "m.onnx")
    command = ["convert", source, "-o", tmp_path / "m.engine", "--fp16"]
    report = cli_json(*command, "--no-timing")
    assert report["plugins"] == 1 and "timing was switched off" in report["choice"]["message"]
    if driver.why_no_gpu():
        assert "was not timed: there is no GPU" in cli(*command).stdout


def checked(tmp_path, ours, plain):
    """The trial's finding on two models that are off from the original in the given elements."""

    def model(places):
        offset = np.isin(np.arange(64), places).astype(np.float32)
        return graphs.model("m = Mish(x); y = Add(m, offset)", "T[64] x", "T[64] y", offset=offset)

    original, profile = graphs.save(model([]), tmp_path / "m.onnx"), FP16.profile(model([]))
    run = trial.TrialRun(original, b"", profile, "fp16", FP16, original)
    runners = [PortableRunner(model(places), profile) for places in (ours, plain)]
    feeds = graphs.random_inputs(model([]), 1)
    return run.check(runners[0].infer(feeds), runners[1], feeds)


def test_the_original_decides_between_engines_that_disagree(tmp_path):
    assert checked(tmp_path, [1], [1]) == ""
    assert "wrong in 0 of 64 values, and in the plain engine in 1" in checked(tmp_path, [], [1])
    with pytest.raises(FancyError, match="wrong in 3 of 64 values, and in the plain engine in 1"):
        checked(tmp_path, [1, 2, 3], [1])


def test_the_trial_checks_a_replay_on_new_data(tmp_path):
    class Stale(PortableRunner):
        """Like a graph that holds an old address, it goes on giving the answer that it captured."""

        captured = None

        def prepare(self, feeds):
            self.captured = self.infer(feeds)

        def _infer(self, feeds):
            return self.captured or super()._infer(feeds)

    model = graphs.model("y = Mish(x)")
    original, profile = graphs.save(model, tmp_path / "m.onnx"), FP16.profile(model)
    run, plain = (
        trial.TrialRun(original, b"", profile, "fp16", FP16, original),
        PortableRunner(model, profile),
    )
    assert run.check_at("opt", PortableRunner(model, profile), plain) == ""
    with pytest.raises(FancyError, match="is wrong in"):
        run.check_at("opt", Stale(model, profile), plain)

    class WrongAtFirst(Stale):
        def _infer(self, feeds):
            outputs = PortableRunner._infer(self, feeds)
            return outputs if self.captured else {"y": -outputs["y"]}

    with pytest.raises(FancyError, match="is wrong in"):
        run.check_at("opt", WrongAtFirst(model, profile), plain)


def test_values_that_differ_are_not_called_the_same(tmp_path):
    outcome = trial.TrialResult(Built(b"", 1, {}, {}), speedup=1.5)
    assert "the same values" in verdict.judge(outcome).message
    said = verdict.judge(replace(outcome, difference=checked(tmp_path, [2, 3], [1])))
    assert said.kept and "the same values" not in said.message
    assert "wrong in 2 of 64 values" in said.message and "compare" in said.message


@pytest.mark.gpu
def test_a_fresh_process_uses_this_gpu_unless_that_admits_no_other(monkeypatch):
    last = driver.call("cuDeviceGetCount") - 1
    with driver.on_device(last):
        assert in_fresh_process(driver.context) and in_fresh_process(driver.current_device) == last
        is_exclusive = driver.is_held_exclusively(last)
        assert (in_fresh_process(os.getpid) == os.getpid()) == is_exclusive
        monkeypatch.setattr(driver, "is_held_exclusively", lambda index: index == last)
        assert in_fresh_process(os.getpid) == os.getpid()


def test_a_fresh_process_gives_its_result_its_error_or_its_crash():
    assert in_fresh_process(os.getpid) != os.getpid()
    with pytest.raises(FancyError, match="Unknown activation 'nothing'"):
        in_fresh_process(partial(trt_fancy.Op, "nothing"))
    with pytest.raises(MachineError, match=r"crashed \(Segmentation fault"):
        in_fresh_process(partial(signal.raise_signal, signal.SIGSEGV))
    with pytest.raises(MachineError, match="did not finish in 1 seconds"):
        in_fresh_process(signal.pause, timeout=1)
    with pytest.raises(MachineError, match="code 1: ValueError: invalid literal"):
        in_fresh_process(partial(int, "x"))


def test_a_worker_is_used_again_until_something_fails():
    with Worker() as worker:
        first = worker.run(os.getpid)
        assert worker.run(os.getpid) == first != os.getpid()
        with pytest.raises(FancyError, match="Unknown activation"):
            worker.run(partial(trt_fancy.Op, "nothing"))
        second = worker.run(os.getpid)
        assert second != first
    with pytest.raises(ProcessLookupError):
        os.kill(second, 0)


def assert_runs(engine, model):
    feeds = graphs.random_inputs(model, 1)
    with trt_fancy.load(engine) as runner:
        np.testing.assert_allclose(runner.infer(feeds)["y"], graphs.run(model, feeds)[0], atol=2e-2)


@pytest.mark.runs_engines
def test_the_plugins_are_run_and_timed(tmp_path):
    done = trt_fancy.convert(network(), tmp_path / "m.engine", FP16)
    assert not done.choice.failed, done.choice.message
    assert f"{done.choice.speedup:.2f} times" in done.choice.message
    fast = done.choice.speedup >= verdict.MIN_SPEEDUP
    assert done.choice.kept == bool(done.built.plugin_layers or done.program) == fast
    assert_runs(tmp_path / "m.engine", network())


FAULTS = {
    "wrong": ("-x", "is wrong in"),
    "crashing": ("(*(volatile float*)8 = x)", "failed"),
    "slow": (
        "[](Real v) { const long long t = clock64(); while (clock64() < t + 4000); return log(1 + v * v); }(x)",
        "left out",
    ),
}


@pytest.mark.runs_engines
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_kernel_is_left_out(tmp_path, fault):
    """In a process of its own, since activations cannot be taken out of the table."""
    cuda, words = FAULTS[fault]
    (tmp_path / "own.py").write_text(
        "from trt_fancy import Activation, Formula, add_activation\n"
        f"add_activation(Activation('own', Formula('log(1 + x * x)', {cuda!r}), cost='heavy'))"
    )
    model = network(
        "one = Constant <value = float {1}> (); q = Mul(a, a); p = Add(q, one); m = Log(p)"
    )
    source, engine = graphs.save(model, tmp_path / "m.onnx"), tmp_path / "m.engine"
    flags = ["--fp16", "--activations", tmp_path / "own.py", "--exclude", "region:*"]
    report = cli_json("convert", source, "-o", engine, *flags)
    assert words in report["choice"]["message"] and report["choice"]["failed"] == (fault != "slow")
    assert not report["needs_python"] and not report["program"]
    assert_runs(engine, model)


@pytest.mark.builds_plugins
@pytest.mark.parametrize("sites", ["auto", "all"])
def test_a_model_that_builds_only_with_its_plugins(tmp_path, trial_gives, monkeypatch, sites):
    refused, build = [], candidates.Candidates.build

    def only_with_plugins(chooser, result):
        if not walk.plugin_nodes(result.model):
            refused.append(result)
            raise FancyError("The cause.")
        return build(chooser, result)

    trial_gives(FAILURE)
    monkeypatch.setattr(candidates.Candidates, "build", only_with_plugins)
    done = trt_fancy.convert(network(), tmp_path / "m.engine", Options("fp16", sites))
    assert done.built.plugin_layers and len(refused) == 1
    assert done.choice.message.endswith("cannot be built without them. The cause.")


@pytest.mark.builds_plugins
def test_the_plugins_that_stay_are_accounted_for_when_the_others_go(tmp_path, trial_gives):
    trial_gives(FAILURE, lambda result: FAILURE if result.plugin_nodes == 2 else 2)
    done = trt_fancy.convert(network(), tmp_path / "m.engine", replace(FP16, include="asked"))
    assert activations_in(done) == ["softplus"] and done.program and done.choice.failed
    assert "The other 1 plugin(s) stay. The engine with plugins failed" in done.choice.message
