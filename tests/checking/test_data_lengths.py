"""The check of a model whose data decides the length of its output, as a speech model's does."""

import numpy as np
import pytest

from tests.support.faulty import Device, in_fp16, judging
from tests.support.graphs import ints, model, noise
from trt_fancy import Options
from trt_fancy.comparison.case import on_cpu
from trt_fancy.inputs.seeded import SeededData

RANGE = Options("fp16", "none", {"x": [(20, 16), (400, 16), (500, 16)]})
GIVEN = {"x": noise(400, 16).astype("f"), "speed": np.float32([0.125])}
_FRAMES = """m = MatMul(x, w); d = Abs(m); q = Div(d, speed); r = Round(q); t = ReduceSum <keepdims = 0> (r)
    n = Cast <to = 7> (t); frames = Range(start, n, step); v = Reshape(m, rest); size = Size(v)
    at = Mod(frames, size); g = Gather(v, at)"""


def speech(decoder="a = Add(g, zero); y = Softsign(a)", outputs="T[F] y", **constants):
    sizes = {"start": np.int64(0), "step": np.int64(1), "rest": ints(-1)}
    constants = {"w": noise(16, 16) / 4, "zero": 0, **sizes, **constants}
    return model(f"{_FRAMES}; {decoder}", "T[L,16] x, T[1] speed", outputs, **constants)


def runs_of(original, inputs):
    """The inputs of each run on the stand-in for the GPU, and the outcome."""
    runs = []

    def opener(proto, profile):
        runner = on_cpu(proto, profile)
        infer = runner._infer
        runner._infer = lambda feeds: runs.append(feeds) or infer(feeds)
        runner.prepare = runner.infer
        return runner

    return runs, Device().checked(original, RANGE, inputs, opener)


def judged(original, other, batch, options=RANGE):
    with judging(original, options, batch) as (reference, _):
        return reference.judge_model(other, on_cpu, reference.samples)[0]


def test_random_data_keeps_the_users_settings_and_no_length_is_run_in_vain():
    runs, outcome = runs_of(speech(), [GIVEN])
    assert {feeds["speed"].item() for feeds in runs} == {0.125} and not outcome.check.repair
    assert {len(feeds["x"]) for feeds in runs} == {20, 400, 500}
    assert len({feeds["x"].tobytes() for feeds in runs}) == 4


def test_the_users_settings_stay_out_of_the_known_answer():
    original = speech(outputs="T[F] y, T[L,16] m")
    with_inputs, without = (runs_of(original, inputs)[1].record for inputs in ([GIVEN], ()))
    assert with_inputs.excerpts and with_inputs == without


def test_settings_are_kept_only_beside_an_input_that_varies():
    original = speech()
    for options, is_kept in ((RANGE, True), (Options(shapes={"x": (400, 16)}), False)):
        with on_cpu(original, options.profile(original)) as runner:
            feeds = SeededData(given=GIVEN).draw(runner.interface)
        assert (feeds["speed"] == GIVEN["speed"]) == is_kept and (feeds["x"] != GIVEN["x"]).all()


@pytest.mark.parametrize(("sharpness", "passes"), [(3000, True), (1, False)])
def test_variation_is_measured_though_a_perturbation_changes_the_length(sharpness, passes):
    """Both are a tenth of a radian off, which only the sharp one also is by itself."""
    decoder = "b = Mul(g, sharpness); a = Add(b, zero); y = Sin(a)"
    original, other = (speech(decoder, sharpness=sharpness, zero=shift) for shift in (0, 0.1))
    batch = {"x": noise(20, 16).astype("f"), "speed": np.float32([0.02])}
    verdict = judged(original, other, batch)
    assert verdict.passed == passes and verdict.outputs[0].error > 0.05


def test_a_fault_behind_the_durations_is_repaired():
    decoder = "u = Unsqueeze(g, rest); a = MatMul(u, wide); y = Softsign(a)"
    original = speech(decoder, "T[F,8] y", wide=noise(1, 8))
    device = Device(in_fp16("Softsign"))
    assert device.checked(original, RANGE, [GIVEN]).check.repair


def test_a_perturbed_run_that_finds_nothing_does_not_excuse_silence():
    """The first value is barely over the threshold, under which there are no rows."""
    x = noise(20, 16).astype("f")
    body = """r = Reshape(x, rest); t = Gather(r, first); g = Greater(t, edge); n = Cast <to = 7> (g)
        end = Mul(n, rows); s = Slice(x, first, end); y = Mul(s, gain)"""
    same = {"rest": ints(-1), "first": ints(0), "edge": float(x[0, 0]) - 1e-6}
    original, silent = (
        model(body, "T[20,16] x", "T[N,16] y", rows=ints(rows), gain=gain, **same)
        for rows, gain in ((20, 1), (19, 0))
    )
    verdict = judged(original, silent, {"x": x}, Options())
    assert "times its true spread" in verdict.outputs[0].problem


def test_the_limit_covers_both_signs_of_a_perturbation():
    """Only the second crosses the threshold. So may another GPU, which a known answer must allow."""
    x = noise(20, 16).astype("f")
    body = """r = Reshape(x, rest); t = Gather(r, first); g = Greater(t, edge); n = Neg(x)
        v = Where(g, x, n); b = Mul(v, sharpness); a = Add(b, shift); y = Sin(a)"""
    same = {"rest": ints(-1), "first": ints(0), "edge": float(x[0, 0]) - 1e-6, "sharpness": 20}
    original, other = (model(body, "T[20,16] x", "T[20,16] y", shift=s, **same) for s in (0, 0.1))
    (output,) = judged(original, other, {"x": x}, Options()).outputs
    assert output.limit == pytest.approx(4, rel=0.1) and output.is_inconclusive
