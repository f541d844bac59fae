"""FP16 and BF16 on the CPU are the real thing."""

import numpy as np
import pytest

import trt_fancy
from tests.support import graphs
from tests.support.graphs import model, noise
from trt_fancy import Options
from trt_fancy.execution.portable import PortableRunner
from trt_fancy.execution.rounding import with_rounding
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy.rewriting.precision.operators import HALF_TYPES
from trt_fancy_plugins.io.tensors import numpy_type

STEPS = "a = Add(v, k); b = Mul(a, v); w = Sub(b, k)"
BODIES = {
    "plain": f"v = Identity(x); {STEPS}; y = Identity(w)",
    "If": f"""v = Identity(x); y = If(c) <then_branch = t () => (T[64] w) {{ {STEPS} }},
        else_branch = e () => (T[64] q) {{ q = Neg(x) }}>""",
    "Loop": f"""y = Loop(one, c, x) <body = l (int64 i, bool go, T[64] v) => (bool on, T[64] w) {{
        on = Identity(go); {STEPS} }}>""",
}


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("kind", BODIES)
def test_every_step_is_rounded_as_numpy_rounds_it(kind, dtype):
    text = BODIES[kind].replace("T[", f"{dtype}[")
    inputs = f"{dtype}[64] x, {dtype}[64] k, bool c"
    proto = model(text, inputs, f"{dtype}[64] y", opset=22, one=np.int64(1))
    x, k = (noise(2, 64) * [[3], [300]]).astype(numpy_type(dtype))
    x[:2] = 6e4, 1e-7
    with PortableRunner(proto, resolve_profile(proto, None), HALF_TYPES) as runner:
        y = runner.infer({"x": x, "k": k, "c": np.array(True)})["y"]
    with np.errstate(over="ignore"):
        assert y.dtype == x.dtype and y.tobytes() == ((x + k) * x - k).tobytes()


@pytest.mark.parametrize("cast_io", [False, True])
@pytest.mark.parametrize(("precision", "least"), [("fp16", 1e-4), ("bf16", 1e-3)])
def test_a_network_shows_its_rounding(precision, least, cast_io):
    options = Options(precision, "all", graphs.BATCHES, cast_io=cast_io)
    result = trt_fancy.compare(graphs.small_network(), options, cpu=True)
    assert result.passed and result.outputs[0].ours.max_abs > least


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_bf16_constant_in_an_fp32_model(precision):
    body = "h = Constant <value = bfloat16[1] {16256}> (); s = Cast <to = 1> (h); m = Mul(x, s); y = Softplus(m)"
    assert trt_fancy.compare(model(body), Options(precision), cpu=True).passed


def test_a_harmless_overflow_passes():
    original = model("p = Pow(x, three); y = Tanh(p)", "T[4] x", "T[4] y", three=3)
    inputs = [{"x": np.float32([-45, -1, 0.5, 45])}]
    assert trt_fancy.compare(original, Options("fp16", "none"), inputs=inputs, cpu=True).passed


def test_a_type_that_only_a_call_names_is_rounded():
    function = """<domain: "local", opset_import: ["" : 18]> Twice <kind> (v) => (r) {
        h = Cast <to: int = @kind> (v)
        s = Add(h, h)
        r = Cast <to = 1> (s) }"""
    original = model("y = local.Twice <kind = 10> (x)", "T[1] x", "T[1] y", extra=function)
    (y,) = graphs.run(with_rounding(original), {"x": np.float32([6e4])})
    assert np.isinf(y).all()
    plain = model("y = Tanh(x)")
    assert with_rounding(plain) is plain
