"""What the cast keeps in FP32 with no data, checked in real FP16."""

import numpy as np
import onnx
import pytest

from tests.support import graphs
from tests.support.graphs import ints, model, noise
from trt_fancy import Options, rewrite
from trt_fancy.execution.rounding import with_rounding
from trt_fancy.rewriting.precision import reasons

both_ways = pytest.mark.parametrize("sites", ["none", "all"])


def fp32_nodes(result):
    return " ".join(sorted(name for names in result.kept_fp32.values() for name in names))


def checked(original, sites, atol, **feeds):
    """Casts, and compares real FP16 with the original. A second cast must change nothing.

    The result has no regions, which would hide the nodes that the cast decided on.
    """
    feeds = {n: a.astype("f") if a.dtype.kind == "f" else a for n, a in feeds.items()}
    (expected,) = graphs.run(original, feeds)
    assert np.isfinite(expected).all()
    for options in (Options("fp16", sites), Options("fp16", sites, exclude=["FancyRegion"])):
        result = rewrite(original, options)
        (got,) = graphs.run(with_rounding(result.model), feeds)
        assert got.shape == expected.shape and (np.abs(got - expected) <= atol).all()
        assert rewrite(result.model, options).model == result.model
    return result


MEAN = "m = ReduceMean(x, last)"
CENTRED = f"{MEAN}; c = Sub(x, m); q = Mul(c, c); v = ReduceMean(q, last)"
MOMENTS = f"{MEAN}; q = Pow(x, two); p = ReduceMean(q, last); n = Pow(m, two); v = Sub(p, n)"
NORMALISE = "e = Add(v, eps); r = Sqrt(e); d = Sub(x, m); y = Div(d, r)"
VARIANCES = {
    "centred": f"{CENTRED}; r = Sqrt(v); y = Div(c, r)",
    "moments": f"{MOMENTS}; {NORMALISE}",
    "centred twice": f"""{MEAN}; a = Sub(x, m); b = Sub(x, m); q = Mul(a, b)
        v = ReduceMean(q, last); {NORMALISE}""",
    "unbiased": f"""{MEAN}; c = Sub(x, m); q = Mul(c, c); t = ReduceSum(q, last); s = Size(x)
        f = Cast <to = 1> (s); v = Div(t, f); {NORMALISE}""",
    "as a scale and a shift": f"""{CENTRED}; r = Sqrt(v); i = Reciprocal(r); a = Mul(x, i)
        b = Mul(m, i); s = Sub(two, b); y = Add(a, s)""",
    "covariance": f"""{MEAN}; z = Neg(x); q = Mul(x, z); p = ReduceMean(q, last)
        k = ReduceMean(z, last); n = Mul(m, k); v = Sub(p, n); y = Add(v, zeros)""",
    "minus as a sum": f"""{MOMENTS}; k = Neg(m); d = Add(x, k); r = Sqrt(v); y = Div(d, r)""",
    "means as products": f"""m = MatMul(x, share); q = Mul(x, x); p = MatMul(q, share)
        n = Mul(m, m); v = Sub(p, n); {NORMALISE}""",
    "squares as a product": f"""{MEAN}; t = Einsum <equation = "ijk,ijk->ij"> (x, x); n = Mul(m, m)
        u = Unsqueeze(t, last); p = Div(u, count); v = Sub(p, n); {NORMALISE}""",
    "under a blur": """m = Conv <pads = [0, 3]> (x, box); q = Mul(x, x); n = Mul(m, m)
        p = Conv <pads = [0, 3]> (q, box); v = Sub(p, n); y = Min(v, two)""",
}


@both_ways
@pytest.mark.parametrize("form", VARIANCES)
def test_every_part_of_a_variance(form, sites):
    constants = {"last": ints(-1), "two": 2, "eps": 1e-3, "zeros": np.zeros(64)}
    constants |= {"share": np.full((64, 1), 1 / 64), "count": 64}
    shape = "T[2,1,64]"
    original = model(
        VARIANCES[form], f"{shape} x", f"{shape} y", box=np.full((1, 1, 4), 0.25), **constants
    )
    checked(original, sites, 5e-3, x=50 + 0.4 * noise(2, 1, 64))


@both_ways
@pytest.mark.parametrize("floats", ["m = Cast <to = 1> (on)", "m = Where(on, one, zero)"])
@pytest.mark.parametrize("guard", ["Identity(n)", "Add(n, tiny)", "Clip(n, tiny)"])
def test_a_mean_under_a_mask(floats, guard, sites):
    body = f"""{floats}; u = Unsqueeze(m, last); off = Sub(one, u); p = Mul(x, off)
        total = ReduceSum(p); n = ReduceSum(off); d = {guard}; y = Div(total, d)"""
    constants = {"one": 1, "zero": 0, "tiny": 1e-9, "last": ints(-1)}
    original = model(body, "T[N,1] x, bool[N] on", "T[1,1] y", **constants)
    result = checked(original, sites, 2e-3, x=2 + noise(90000, 1), on=noise(90000, seed=1) > 1)
    assert not {"off", "p"} & set(fp32_nodes(result).split())


@both_ways
def test_a_running_count_of_a_mask(sites):
    body = "m = Cast <to = 1> (on); y = CumSum(m, first)"
    original = model(body, "bool[5000] on", "T[5000] y", first=np.int64(0))
    checked(original, sites, 0, on=np.ones(5000, bool))


@both_ways
def test_a_mask_that_enters_a_loop_as_its_state(sites):
    body = """h = MatMul(x, k); m = Mul(mask, lowest)
        s = Loop(two, true, m) <body = l (int64 i, bool go, T[2,5] v) => (bool on, T[2,5] w)
        { on = Identity(go); w = Add(v, h) }>
        y = Softmax(s)"""
    constants = {"k": np.eye(5), "lowest": -1e9, "two": np.int64(2), "true": np.bool_(True)}
    original = model(body, "T[2,5] x, T[2,5] mask", "T[2,5] y", **constants)
    mask = np.array([[0.0, 0, 0, 1, 1], [1] * 5])
    assert "h" in checked(original, sites, 2e-3, x=noise(2, 5), mask=mask).narrowed


@both_ways
def test_a_length(sites):
    body = "a = Mul(x, x); b = Pow(z, two); s = Add(a, b); r = Sqrt(s); y = Div(x, r)"
    original = model(body, "T[9] x, T[9] z", "T[9] y", two=2)
    checked(original, sites, 2e-3, x=900 * noise(9), z=900 * noise(9, seed=1))


@both_ways
@pytest.mark.parametrize(
    "body",
    [
        "d = Sub(x, far)",
        "t = Transpose(x); d = Sub(x, t)",
        "f = Floor(x); d = Sub(x, f)",
        "u = Sub(x, far); p = Mul(u, far); f = Floor(p); d = Sub(p, f)",
    ],
)
def test_a_small_difference_of_large_inputs(body, sites):
    original = model(f"{body}; y = MatMul(d, k)", "T[8,8] x", "T[8,8] y", far=2000, k=np.eye(8))
    assert "y" in checked(original, sites, 2e-3, x=2000 + noise(8, 8)).narrowed


@both_ways
@pytest.mark.parametrize(
    "body",
    [
        "d = Sub(x, mean); s = Div(d, spread)",
        "m = Div(x, spread); s = Add(m, shift)",
        "s = BatchNormalization(x, ones, zeros, mean, variance)",
    ],
)
def test_features_that_lie_far_from_zero(body, sites):
    values = {"mean": 47, "spread": 0.05, "shift": -940, "variance": 0.0025, "ones": 1, "zeros": 0}
    constants = {name: np.full(8, float(value)) for name, value in values.items()}
    body += "; t = Tanh(s); y = MatMul(t, k)"
    original = model(body, "T[4,8] x", "T[4,8] y", k=np.eye(8), **constants)
    assert "y" in checked(original, sites, 2e-3, x=47 + 0.05 * noise(4, 8)).narrowed


@both_ways
def test_a_cosine_of_long_vectors(sites):
    body = """u = MatMul(x, k); v = MatMul(z, k); p = Mul(u, v); d = ReduceSum(p, last)
        a = ReduceL2(u, last); b = ReduceL2(v, last); n = Mul(a, b); y = Div(d, n)"""
    original = model(body, "T[4,8] x, T[4,8] z", "T[4,1] y", k=np.eye(8), last=ints(-1))
    result = checked(original, sites, 2e-3, x=900 * noise(4, 8), z=900 * noise(4, 8, seed=1))
    assert {"u", "v"} <= result.narrowed.keys()


WIDTH = 2560
GRIDS = {
    "range": """r = Range(zero, width, one); n = Div(r, half); c = Sub(n, one); u = Reshape(c, row)
        b = Mul(u, along); d = Div(f, half); g = Add(b, d)""",
    "folded": "p = Add(pixels, f); n = Div(p, half); g = Sub(n, one)",
    "refined in a loop": """p = Loop(two, true, pixels) <body = l (int64 i, bool go, T[1,1,2560,2] v)
        => (bool on, T[1,1,2560,2] w) { on = Identity(go); w = Add(v, f) }>
        n = Div(p, half); g = Sub(n, one)""",
    "with a bounded flow": "h = Tanh(f); d = Div(h, half); s = Add(d, even); g = Min(s, one)",
    "homography": "p = MatMul(pixels, turn); q = Add(p, flow); n = Div(q, half); g = Sub(n, one)",
}


@both_ways
@pytest.mark.parametrize("form", GRIDS)
def test_sampling_grids(form, sites):
    original = model(
        f"""t = Transpose <perm = [0, 3, 1, 2]> (flow); a = Conv(t, k)
        f = Transpose <perm = [0, 2, 3, 1]> (a); {GRIDS[form]}
        y = GridSample <align_corners = 1, padding_mode = "border"> (x, g)""",
        f"T[1,1,1,{WIDTH}] x, T[1,1,{WIDTH},2] flow",
        f"T[1,1,1,{WIDTH}] y",
        **{"zero": 0, "one": 1, "width": WIDTH, "half": (WIDTH - 1) / 2, "along": [1, 0]},
        **{"row": ints(1, 1, WIDTH, 1), "two": np.int64(2), "true": np.bool_(True)},
        pixels=np.arange(WIDTH).reshape(1, 1, -1, 1) * [1.0, 0],
        even=np.linspace(-1, 1, WIDTH)[:, None] * [1, 0],
        turn=[[0.999, 0], [0, 1]],
        k=noise(2, 2, 1, 1) / 2,
    )
    result = checked(original, sites, 0.03, x=noise(1, 1, 1, WIDTH), flow=noise(1, 1, WIDTH, 2))
    assert {"t", "a", "f"} <= set(result.narrowed)


@both_ways
def test_boxes_moved_apart_by_class_and_then_returned(sites):
    original = model(
        """p = Sigmoid(logits); c = ArgMax <axis = 2> (p); s = ReduceMax(p, two); f = Cast <to = 1> (c)
        o = Mul(f, apart); moved = Add(boxes, o); t = Transpose <perm = [0, 2, 1]> (s)
        kept = NonMaxSuppression(moved, t, ten, half); i = Gather <axis = 1> (kept, two)
        y = Gather <axis = 1> (boxes, i)""",
        "T[1,4,4] boxes, T[1,4,8] logits",
        "T[1,K,1,4] y",
        **{"two": ints(2), "ten": ints(10), "half": [0.5], "apart": 7680},
    )
    corners = np.array([[20, 20, 44, 44], [21, 21, 45, 45], [84, 84, 108, 108], [85, 84, 109, 108]])
    logits = np.eye(8)[[[7, 7, 6, 6]]] * np.array([[8], [7], [6], [5]]) - 4
    assert "p" in checked(original, sites, 0, boxes=corners[None] + 1000.3, logits=logits).narrowed


@both_ways
def test_regions_of_interest(sites):
    original = model(
        "s = Mul(rois, scale); r = Relu(s); y = RoiAlign <sampling_ratio = 1> (x, r, batch)",
        "T[1,1,2,2000] x, T[1,4] rois",
        "T[1,1,1,1] y",
        scale=0.25,
        batch=ints(0),
    )
    checked(original, sites, 1e-3, x=noise(1, 1, 2, 2000), rois=np.array([[7001.3, 0, 7009.9, 4]]))


@both_ways
def test_boxes_decoded_on_a_grid(sites):
    original = model(
        "m = MatMul(x, k); s = Sigmoid(m); a = Add(s, cells); y = Mul(a, stride)",
        *("T[160,8] x", "T[160,2] y"),
        **{"k": noise(8, 2) / 3, "cells": np.arange(160.0)[:, None] - 0.5, "stride": 8},
    )
    assert "m" in checked(original, sites, 0.02, x=noise(160, 8)).narrowed


PHASES = {
    "timestep": ("p = Mul(t, rates)", "p y"),
    "outer product": ('p = Einsum <equation = "ij,k->ik"> (t, rates)', "p y"),
    "projection": ("u = Unsqueeze(rates, first); p = MatMul(t, u)", "p y"),
    "bounded, then scaled": (
        "d = Div(t, big); h = Tanh(d); o = Mul(h, big); p = Mul(o, rates)",
        "d h o p y",
    ),
    "fourier features": ("m = MatMul(x, wide); p = Add(m, rates)", "m p y"),
    "running sum": ("e = Mul(t, rates); p = CumSum(e, one)", "e p y"),
    "with a learnt shift": (
        "m = MatMul(x, k); b = Div(t, big); f = Mul(rates, big); o = Mul(b, f); p = Add(o, m)",
        "b o p y",
    ),
}


@both_ways
@pytest.mark.parametrize("form", PHASES)
def test_large_phases(form, sites):
    body, expected = PHASES[form]
    original = model(
        f"{body}; y = Sin(p)",
        *("T[2,1] t, T[2,8] x", "T[2,8] y"),
        **{"rates": np.geomspace(1, 0.3, 8), "first": ints(0), "one": np.int64(1), "big": 1000},
        k=noise(8, 8) / 3,
        wide=noise(8, 8) * 30,
    )
    result = checked(original, sites, 3e-3, t=np.array([[981.3], [433.1]]), x=noise(2, 8))
    assert sites == "all" or fp32_nodes(result) == expected


EXPONENTIALS = {
    "softplus": "e = Exp(x); p = Add(e, one); y = Log(p)",
    "mish": "e = Exp(x); p = Add(e, one); s = Log(p); t = Tanh(s); y = Mul(x, t)",
    "sigmoid": "e = Exp(x); p = Add(e, one); y = Div(e, p)",
    "elu by masks": """g = Greater(x, zero); m = Cast <to = 1> (g); n = Sub(one, m); e = Exp(x)
        d = Sub(e, one); a = Mul(m, x); b = Mul(n, d); y = Add(a, b)""",
    "softmax": "e = Exp(x); s = ReduceSum(e); r = Reciprocal(s); y = Mul(e, r)",
    "log of a sum": "e = Exp(x); s = ReduceSum(e); l = Log(s); y = Sub(x, l)",
    "log of a running sum": "e = Exp(x); s = CumSum(e, first); y = Log(s)",
    "log of a complement": "h = Div(x, three); s = Sigmoid(h); c = Sub(one, s); y = Log(c)",
    "log of a softmax": "s = Softmax(x); y = Log(s)",
}


@both_ways
@pytest.mark.parametrize("form", EXPONENTIALS)
def test_exponentials_that_come_back_into_range(form, sites):
    constants = {"one": 1, "zero": 0, "three": 3, "first": np.int64(0)}
    original = model(EXPONENTIALS[form], "T[6] x", "T[6] y", **constants)
    checked(original, sites, 0.01, x=np.array([-15.0, 0, 5, 11, 12, 20]))
    assert not rewrite(original, Options("bf16", sites)).kept_fp32


SNAKE = "p = Mul(a, alpha); s = Sin(p); q = Pow(s, two); r = Mul(q, inverse); z = Add(a, r)"
HARMLESS = {
    "snake": SNAKE,
    "snake with an epsilon": f"b = Add(alpha, tiny); i = Reciprocal(b); {SNAKE.replace('inverse', 'i')}",
    "a sine": "p = Mul(a, alpha); z = Sin(p)",
    "squared relu": "r = Relu(a); z = Mul(r, r)",
    "sigmoid": "n = Neg(a); e = Exp(n); p = Add(e, two); z = Reciprocal(p)",
    "guarded softmax": "m = ReduceMax(a); d = Sub(a, m); e = Exp(d); s = ReduceSum(e); z = Div(e, s)",
    "positions as a bias": "b = Add(a, cells); z = Softmax(b)",
    "a mean taken away": "m = ReduceMean(a); z = Sub(a, m)",
}


@both_ways
@pytest.mark.parametrize("form", HARMLESS)
def test_no_more_is_kept_than_needs_it(form, sites):
    original = model(
        f"a = Conv(x, w); {HARMLESS[form]}; c = Conv(z, w); y = GlobalAveragePool(c)",
        *("T[1,8,32] x", "T[1,8,1] y"),
        **{"alpha": np.linspace(0.5, 4, 8)[:, None], "inverse": np.full((8, 1), 0.5), "two": 2},
        **{"tiny": 1e-9, "cells": np.arange(32.0), "w": noise(8, 8, 1) / 3},
    )
    assert fp32_nodes(checked(original, sites, 0.02, x=noise(1, 8, 32))) == ""


def test_cast_io_says_what_it_spoils():
    original = model("p = Mul(t, k); y = Sin(p)", "T[4] t", "T[4] y", k=noise(4))
    note = rewrite(original, Options("fp16", "none", cast_io=True)).notes[0]
    assert "'t'" in note and reasons.PHASES in note


FEATURES = """a = Elu(q); p = Add(a, one); b = Elu(k); f = Add(b, one)
    t = Transpose <perm = [0, 2, 1]> (f)"""
NORMALISER = f"""{FEATURES}; kv = MatMul(t, v); n = MatMul(p, kv); s = ReduceSum(t, last)
    d = MatMul(p, s)"""
LINEAR_ATTENTION = {
    "divided": f"{NORMALISER}; z = Div(n, d)",
    "by a reciprocal": f"{NORMALISER}; e = Add(d, one); i = Reciprocal(e); z = Mul(n, i)",
    "with a row of ones": f"""{FEATURES}; u = Pad(v, pads, one); kv = MatMul(t, u)
        m = MatMul(p, kv); n, d = Split <axis = 2> (m, parts); z = Div(n, d)""",
    "as einsums": f"""{FEATURES}; kv = Einsum <equation = "bsd,bsm->bmd"> (f, v)
        s = ReduceSum <keepdims = 0> (f, tokens); d = Einsum <equation = "bld,bd->bl"> (p, s)
        i = Div(one, d); z = Einsum <equation = "bld,bmd,bl->blm"> (p, kv, i)""",
    "causal": f"""{FEATURES}; s = CumSum(f, along); m = Mul(p, s); d = ReduceSum(m, last)
        g = Mul(f, v); c = CumSum(g, along); n = Mul(p, c); r = Div(n, d); z = Mul(r, width)""",
    "before a norm": f"""{FEATURES}; kv = MatMul(t, v); n = MatMul(p, kv)
        z = LayerNormalization(n, ones)""",
}


@both_ways
@pytest.mark.parametrize("length", ["4096", "N"])
@pytest.mark.parametrize("form", LINEAR_ATTENTION)
def test_linear_attention(form, length, sites):
    shape = f"T[1,{length},64]"
    original = model(
        f"q = MatMul(x, w); k = MatMul(x, w); {LINEAR_ATTENTION[form]}; y = MatMul(z, w)",
        *(f"{shape} x, {shape} v", f"{shape} y"),
        **{"one": 1, "last": ints(-1), "tokens": ints(1), "along": np.int64(1), "width": 8},
        **{"pads": ints(0, 0, 0, 0, 0, 1), "parts": ints(64, 1), "ones": np.ones(64)},
        w=np.eye(64),
    )
    feeds = {"x": noise(1, 4096, 64), "v": noise(64) + noise(1, 4096, 64)}
    assert {"q", "k", "y"} <= checked(original, sites, 5e-3, **feeds).narrowed.keys()


LONG_SUMS = {
    "over a fixed count": "s = ReduceSum(a, last); y = Div(s, count)",
    "as an einsum": """e = Einsum <equation = "ij->i"> (a); s = Unsqueeze(e, last)
        y = Div(s, count)""",
    "times a share": "s = ReduceSum(a, last); y = Mul(s, share)",
    "in two steps": """r = Reshape(a, square); c = ReduceSum <keepdims = 0> (r, last)
        s = ReduceSum(c, last); h = Div(s, side); y = Div(h, side)""",
    "weighted": """g = Sigmoid(a); p = Mul(g, a); s = ReduceSum(p, last); n = ReduceSum(g, last)
        y = Div(s, n)""",
    "a Gram matrix": "t = Transpose(a); g = MatMul(a, t); y = Div(g, count)",
    "under a logarithm": "s = ReduceL1(a, last); y = Log(s)",
    "to unit length": """s = ReduceSum(a, last); n = ReduceL2(s, first); y = Div(s, n)""",
    "before an activation": "s = ReduceSum(a, last); m = Mul(s, share); y = Tanh(m)",
}


@both_ways
@pytest.mark.parametrize("form", LONG_SUMS)
def test_long_sums_and_what_divides_them(form, sites):
    original = model(
        f"m0 = MatMul(k, x); a = Relu(m0); {LONG_SUMS[form]}",
        *("T[8,262144] x", "T[8,M] y"),
        **{"k": np.eye(8), "last": ints(-1), "first": ints(0), "square": ints(8, 512, 512)},
        **{"count": 2**18, "share": 2**-18, "side": 512},
    )
    assert "a" in checked(original, sites, 2e-3, x=noise(8, 2**18)).narrowed
    assert reasons.SUMS not in rewrite(original, Options("bf16", sites)).kept_fp32


@both_ways
def test_the_slopes_of_a_spline_between_short_running_sums(sites):
    body = """w = MatMul(x, k); edges = CumSum(w, axis); a = Gather <axis = 1> (edges, eight)
        b = Gather <axis = 1> (edges, nine); width = Sub(b, a); slope = Div(w, width)
        y = MatMul(slope, k)"""
    constants = {"axis": np.int64(1), "eight": ints(8), "nine": ints(9), "k": np.eye(10)}
    original = model(body, "T[4,10] x", "T[4,10] y", **constants)
    result = checked(original, sites, 0.1, x=np.tile([1.0] * 9 + [0.01], (4, 1)))
    assert {"edges", "width", "slope"} <= set(fp32_nodes(result).split())


@both_ways
def test_a_long_sum_that_is_returned(sites):
    original = model("a = Relu(x); y = ReduceSum(a)", "T[512,512] x", "T[1,1] y")
    assert fp32_nodes(checked(original, sites, 5, x=noise(512, 512))) == "y"


@both_ways
@pytest.mark.parametrize("shape", ["1,4096,512", "B,N,D"])
@pytest.mark.parametrize(
    "weights",
    [
        "p = Softmax(d); o = MatMul(p, x)",
        "m = ReduceMax(d, last); c = Sub(d, m); e = Exp(c); n = ReduceSum(e, last); p = Div(e, n)"
        "; o = MatMul(p, x)",
        "p = Softmax(d); a = MatMul(p, x); o = LayerNormalization(a, ones)",
    ],
)
def test_softmax_attention_has_no_long_sum(weights, shape, sites):
    original = model(
        f"""t = Transpose <perm = [0, 2, 1]> (x); s = MatMul(x, t); d = Div(s, root); {weights}
        y = MatMul(o, w)""",
        *(f"T[{shape}] x", "T[B,N,8] y"),
        **{"root": 512**0.5, "last": ints(-1), "ones": np.ones(512), "w": noise(512, 8)},
    )
    assert fp32_nodes(rewrite(original, Options("fp16", sites))) == ""


POWER = "p = Mul(a, a); q = Pow(b, two); s = Add(p, q)"
SPECTRA = {
    "mel": f"{POWER}; m = MatMul(mel, s); c = Max(m, tiny); y = Log(c)",
    "plain": f"{POWER}; c = Add(s, tiny); y = Log(c)",
    "turned and scaled": f"""{POWER}; d = Div(s, two); t = Transpose <perm = [0, 2, 1]> (d)
        m = MatMul(t, mel); u = Transpose <perm = [0, 2, 1]> (m); c = Clip(u, tiny); y = Log(c)""",
    "compressed": f"{POWER}; m = MatMul(mel, s); y = Pow(m, tenth)",
}


@both_ways
@pytest.mark.parametrize("loudness", [2e-4, 300])
@pytest.mark.parametrize("form", SPECTRA)
def test_a_power_spectrum(form, loudness, sites):
    original = model(
        f"a = Conv <strides = [4]> (x, re); b = Conv <strides = [4]> (x, im); {SPECTRA[form]}",
        *("T[1,1,64] x", "T[1,2,15] y"),
        **{"re": noise(2, 1, 8), "im": noise(2, 1, 8, seed=1), "mel": [[0.7, 0.3], [0.2, 0.8]]},
        **{"two": 2, "tiny": 1e-10, "tenth": 0.1},
    )
    result = checked(original, sites, 0.01, x=loudness * noise(1, 1, 64))
    assert list(result.narrowed) == ["a", "b"]


INPUT_ARITHMETIC = {
    "remainder": "q = Div(x, day); f = Floor(q); m = Mul(f, day); r = Sub(x, m); h = Div(r, day)",
    "fmod": "r = Mod <fmod = 1> (x, day); h = Div(r, day)",
    "truncated": """q = Div(x, day); i = Cast <to = 7> (q); f = Cast <to = 1> (i); h = Sub(q, f)""",
    "logarithm": "a = Add(x, one); l = Log(a); h = Div(l, day)",
    "root": "r = Sqrt(x); h = Div(r, thousand)",
    "scaled down": "s = Add(x, z); h = Div(s, wide)",
    "scaled by column": "m = Mul(x, columns); h = Tanh(m)",
    "ratio": "p = Mul(x, day); q = Mul(z, day); h = Div(p, q)",
    "difference of scaled inputs": "p = Div(x, day); q = Div(z, day); h = Sub(p, q)",
    "between its extremes": """l = ReduceMin(x); u = ReduceMax(x); a = Sub(x, l); b = Sub(u, l)
        h = Div(a, b)""",
    "threshold": "q = Div(x, day); g = Greater(q, limit); h = Cast <to = 1> (g)",
}


@both_ways
@pytest.mark.parametrize("form", INPUT_ARITHMETIC)
def test_arithmetic_before_the_first_layer(form, sites):
    original = model(
        f"{INPUT_ARITHMETIC[form]}; y = MatMul(h, k)",
        *("T[64,8] x, T[64,8] z", "T[64,8] y"),
        **{"day": 24, "one": 1, "thousand": 1000, "wide": 60000, "limit": 3750.3, "k": np.eye(8)},
        columns=[1] + [1e-5] * 7,
    )
    x = 90000 + 30 * noise(64, 8)
    assert "y" in checked(original, sites, 2e-3, x=x, z=x + noise(64, 8, seed=1)).narrowed


SCALER = "h = MatMul(x, k); s = Mul(h, spread); y = Add(s, mean)"
OUTPUT_ARITHMETIC = {
    "prices": (SCALER, 40000, 60000),
    "longitudes": (SCALER, 0.02, 139.69),
    "one narrow column": (SCALER, [100] * 7 + [0.02], 139.69),
    "a narrow band": (SCALER, 0.002, 0.5),
    "shifted first": ("h = MatMul(x, k); s = Add(h, mean); y = Mul(s, spread)", 0.02, 7000),
    "scaled twice": ("h = MatMul(x, k); s = Mul(h, mean); y = Mul(s, spread)", 200, 200),
    "small units": ("h = MatMul(x, k); s = Mul(h, mean); y = Mul(s, spread)", 1e-4, 1e-4),
    "moved afterwards": (f"{SCALER.replace('y =', 'a =')}; r = Relu(a); y = Transpose(r)", 1, 900),
    "folded into the layer": ("y = Gemm(x, k, mean)", 1, 1013),
    "a rate": ("h = MatMul(x, k); s = Add(h, mean); y = Exp(s)", 1, -20),
    "a rate from a biased layer": ("h = Gemm(x, k, mean); y = Exp(h)", 1, -20),
    "a rare event": ("h = MatMul(x, k); s = Add(h, mean); y = Softplus(s)", 1, -20),
    "from a logarithm": (
        "h = MatMul(x, k); s = Add(h, mean); e = Exp(s); y = Sub(e, spread)",
        1,
        11,
    ),
}


@both_ways
@pytest.mark.parametrize("form", OUTPUT_ARITHMETIC)
def test_arithmetic_after_the_last_layer(form, sites):
    body, spread, mean = OUTPUT_ARITHMETIC[form]
    constants = {"k": np.eye(8), "spread": np.ones(8) * spread, "mean": np.ones(8) * mean}
    original = model(f"x = MatMul(u, k); {body}", "T[8,8] u", "T[8,8] y", **constants)
    feeds = {"u": noise(8, 8).astype("f")}
    result = checked(original, sites, 0.02 * graphs.run(original, feeds)[0].std(0), **feeds)
    assert "x" in result.narrowed


@both_ways
@pytest.mark.parametrize(
    "after", ["s = Mul(c, half); z = Add(s, half)", "z = Tanh(c)", "z = Softmax(c)"]
)
def test_the_scaling_of_an_image_is_cast(after, sites):
    body = f"d = Div(x, full); m = Sub(d, mean); n = Div(m, mean); c = Conv(n, w); {after}"
    constants = {"full": 255, "mean": 0.45, "half": 127.5, "w": noise(4, 4, 1, 1)}
    assert (
        fp32_nodes(
            rewrite(model(body, outputs="T[2,4,3,5] z", **constants), Options("fp16", sites))
        )
        == ""
    )


def test_cast_io_gives_up_the_input_and_output_arithmetic():
    original = model(
        "l = Log(u); h = MatMul(l, k); s = Mul(h, spread); y = Add(s, mean)",
        *("T[8,8] u", "T[8,8] y"),
        **{"k": np.eye(8), "spread": 0.02, "mean": 139.69},
    )
    result = rewrite(original, Options("fp16", "none", cast_io=True))
    assert fp32_nodes(result) == ""
    assert reasons.INPUTS in result.notes[0] and reasons.OUTPUTS in result.notes[1]


RAISED = "p = Cast <to = 1> (a); q = Cast <to = 1> (b)"
EXPLICIT = {
    "scores": (
        f"""{RAISED}; t = Transpose(q); s = MatMul(p, t); d = Div(s, eight); e = Softmax(d)
        z = Cast <to = BACK> (e)""",
        "d e s",
    ),
    "a sum": (
        f"""{RAISED}; m = Mul(p, q); s = ReduceSum(m, last); d = Div(s, thirty)
        e = Div(d, thirty); z = Cast <to = BACK> (e)""",
        "d e m s",
    ),
    "a router": (
        """p = Cast <to = 1> (a); w = Cast <to = 1> (k); s = MatMul(p, w); e = Softmax(s)
        z = Cast <to = BACK> (e)""",
        "e s",
    ),
}


@both_ways
@pytest.mark.parametrize("stored", [1, 10])
@pytest.mark.parametrize("form", EXPLICIT)
def test_a_cast_to_fp32_around_a_sum_or_a_product(form, stored, sites):
    body, expected = EXPLICIT[form]
    enter = "Identity" if stored == 1 else f"Cast <to = {stored}>"
    original = model(
        f"""h = {enter} (x); k = {enter} (eye); a = MatMul(h, k); b = MatMul(a, k)
        {body.replace("BACK", str(stored))}; n = Concat <axis = 0> (z, z); y = Cast <to = 1> (n)""",
        *("T[8,8] x", "T[16,M] y"),
        **{"eye": np.eye(8), "eight": 8, "thirty": 30, "last": ints(-1)},
    )
    result = checked(original, sites, 0.25, x=np.round(200 * noise(8, 8)))
    assert sites == "all" or set(fp32_nodes(result).split()) - {"t"} == set(expected.split())


@both_ways
@pytest.mark.parametrize(
    "body",
    [
        "s = Softmax(a); p = Cast <to = 1> (s); v = Cast <to = 1> (a); y = MatMul(p, v)",
        "f = Cast <to = 1> (a); r = Mul(f, k); q = Cast <to = 1> (r); y = MatMul(q, q)",
        "f = Cast <to = 1> (a); n = Neg(f); q = Add(f, n); y = MatMul(q, q)",
        "c = Mul(a, k); s = Mul(a, k); r = Add(c, s); q = Cast <to = 1> (r); y = MatMul(q, q)",
        "f = Cast <to = 1> (a); y = MatMul(f, k)",
        "f = Cast <to = 1> (a); y = MatMul(f, a)",
    ],
)
def test_a_cast_that_only_restores_the_type_keeps_nothing(body, sites):
    original = model(f"a = MatMul(x, k); {body}", "T[8,8] x", "T[8,8] y", k=noise(8, 8))
    assert fp32_nodes(rewrite(original, Options("fp16", sites))) == ""


HALF_FILES = {
    "layer norm": f"{CENTRED}; {NORMALISE.replace('d = Sub(x, m); y = Div(d', 'y = Div(c')}",
    "moments": f"{MOMENTS}; {NORMALISE}",
    "rms norm": """q = Pow(x, two); v = ReduceMean(q, last); e = Add(v, eps); r = Sqrt(e)
        i = Reciprocal(r); y = Mul(x, i)""",
    "length": "n = ReduceL2(x, last); c = Clip(n, eps); y = Div(x, c)",
    "long sum": "a = Abs(x); s = ReduceSum(a, last); y = Div(a, s)",
}


@both_ways
@pytest.mark.parametrize("form", HALF_FILES)
def test_statistics_in_a_file_that_is_fp16_already(form, sites):
    full, half = (
        model(
            f"x = MatMul(u, k); {HALF_FILES[form]}; z = Neg(y)",
            *("T[2,512] u", "T[2,512] z"),
            **{"T": dtype, "k": np.eye(512), "last": ints(-1), "two": 2, "eps": 1e-4},
        )
        for dtype in ("float", "float16")
    )
    u = (4000 * noise(2, 512)).astype(np.float16)
    result = rewrite(half, Options("fp16", sites))
    onnx.checker.check_model(result.model, full_check=True)
    (got,), (expected,) = (
        graphs.run(with_rounding(result.model), {"u": u}),
        graphs.run(full, {"u": u.astype("f")}),
    )
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-3 * np.abs(expected).max())
    assert got.dtype == np.float16 and not {"x", "z"} & set(fp32_nodes(result).split())
    assert rewrite(result.model, Options("fp16", sites)).model == result.model


@both_ways
def test_named_nodes_of_an_fp16_file_can_be_kept(sites):
    body = "[up] a = MatMul(x, k); [down] b = MatMul(a, back); [act] y = Tanh(b)"
    constants = {"k": 1000 * np.eye(8), "back": np.eye(8) / 60000}
    original = model(body, "T[1,8] x", "T[1,8] y", T="float16", **constants)
    result = rewrite(original, Options("fp16", sites, keep_fp32=["up", "down", "act"]))
    onnx.checker.check_model(result.model, full_check=True)
    (got,) = graphs.run(with_rounding(result.model), {"x": np.full((1, 8), 90, np.float16)})
    np.testing.assert_allclose(got, np.tanh(1.5), atol=2e-3)
    assert fp32_nodes(result) == "act down up"
