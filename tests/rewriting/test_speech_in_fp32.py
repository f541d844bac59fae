"""A speech model's durations and pitch are predicted in FP32, and its decoder runs in FP16."""

import numpy as np
import pytest

from tests.support import graphs
from tests.support.graphs import ints, model, noise
from trt_fancy import Options, rewrite
from trt_fancy.execution.rounding import with_rounding
from trt_fancy.rewriting.precision import reasons

PREDICT = "[first] h = MatMul(x, k); t = Tanh(h); [second] p = MatMul(t, w); d = Exp(p)"
DECODE = "[decoder] z = MatMul(x, k)"
CONSTANTS = {
    "k": noise(8, 8) / 3,
    "w": noise(8) / 2,
    "one": 1,
    "longest": 50,
    "zero": np.int64(0),
    "step": np.int64(1),
}
FRAMES = {
    "a total": "c = Ceil(d); s = ReduceSum <keepdims = 0> (c); n = Cast <to = 7> (s)",
    "the last position": """r = Round(d); c = Max(r, one); i = Cast <to = 7> (c)
        e = CumSum(i, zero); n = ReduceMax <keepdims = 0> (e)""",
    "a share of the longest": """g = Sigmoid(p); m = Mul(g, longest); c = Round(m)
        s = ReduceSum <keepdims = 0> (c); n = Cast <to = 7> (s)""",
    "truncated": "i = Cast <to = 7> (d); n = ReduceSum <keepdims = 0> (i)",
}


def cast(body, outputs, sites="none", **constants):
    original = model(
        f"{PREDICT}; {DECODE}; {body}", "T[4000,8] x", outputs, **CONSTANTS | constants
    )
    result, feeds = rewrite(original, Options("fp16", sites)), {"x": noise(4000, 8).astype("f")}
    runs = (graphs.run(each, feeds)[0] for each in (with_rounding(result.model), original))
    return result, *runs


def layers_in_fp16(result):
    return {"first", "second", "decoder"} & set(result.narrowed.values())


@pytest.mark.parametrize("sites", ["none", "all"])
@pytest.mark.parametrize("form", FRAMES)
def test_durations_give_the_originals_number_of_frames(form, sites):
    body = f"{FRAMES[form]}; y = Range(zero, n, step)"
    result, got, true = cast(body, "int64[F] y, T[4000,8] z", sites)
    assert got.shape == true.shape and layers_in_fp16(result) == {"decoder"}
    assert {"first", "second"} <= set(result.kept_fp32[reasons.SPEECH])


def test_durations_place_the_tokens_in_a_fixed_number_of_frames():
    result, got, true = cast("c = Ceil(d); y = CumSum(c, zero)", "T[4000] y, T[4000,8] z")
    np.testing.assert_array_equal(got, true)
    assert layers_in_fp16(result) == {"decoder"}


def test_durations_give_the_originals_mask_of_a_fixed_number_of_frames():
    body = "c = Ceil(d); s = ReduceSum(c); n = Cast <to = 7> (s); y = Less(frames, n)"
    result, got, true = cast(body, "bool[9000] y, T[4000,8] z", frames=np.arange(9000))
    assert got.sum() == true.sum() < 9000 and layers_in_fp16(result) == {"decoder"}


TONE = "f = Mul(d, rate); c = CumSum(f, zero); s = Sin(c); [mix] m = Tanh(s)"
SPECTRUM = "r = Reshape(m, row); y = STFT(r, hop, window)"
SOUND = {"rate": 0.1, "row": ints(1, -1, 1), "hop": np.int64(8), "window": np.hanning(16)}


def test_a_tone_has_the_originals_spectrum():
    result, got, true = cast(f"{TONE}; {SPECTRUM}", "T[1,F,9,2] y, T[4000,8] z", **SOUND)
    np.testing.assert_allclose(got, true, atol=2e-3 * np.abs(true).max())
    assert layers_in_fp16(result) == {"decoder"}


OTHERS = {
    "a count of detections": """g = Greater(d, one); f = Cast <to = 1> (g); i = Cast <to = 7> (f)
        n = ReduceSum <keepdims = 0> (i); a = Range(zero, n, step); y = Cast <to = 1> (a)""",
    "a sum that is rounded": """s = ReduceSum <keepdims = 0> (d); n = Cast <to = 7> (s)
        a = Range(zero, n, step); y = Cast <to = 1> (a)""",
    "rounded values that are no size": "c = Round(d); y = ReduceSum(c)",
    "a count of a rounded mask": """s = Sigmoid(p); f = Flatten <axis = 0> (s); r = Round(f)
        i = Cast <to = 7> (r); n = ReduceSum <keepdims = 0> (i); a = Range(zero, n, step)
        y = Cast <to = 1> (a)""",
    "a running sum of quantised features": """u = Unsqueeze(t, front); q = Div(u, rate); r = Round(q)
        v = Mul(r, rate); c = CumSum(v, step); a = ReduceMax(c); y = Reshape(a, flat)""",
    "a sum over a threshold": "c = Round(d); s = ReduceSum(c); g = Less(s, one); y = Where(g, d, p)",
    "a rotation by a running sum": f"{TONE}; y = Neg(m)",
    "a spectrum of a layer": f"m = Sin(d); {SPECTRUM.replace('y =', 'a =')}; y = ReduceMax(a)",
}


@pytest.mark.parametrize("sites", ["none", "all"])
@pytest.mark.parametrize("form", OTHERS)
def test_other_sums_leave_the_layers_in_fp16(form, sites):
    outputs = f"T[{'A,B,C,D' if 'spectrum' in form else 'F'}] y, T[4000,8] z"
    result, *_ = cast(OTHERS[form], outputs, sites, front=ints(0), flat=ints(-1), **SOUND)
    assert {"first", "decoder"} <= layers_in_fp16(result)
