"""Every node that a cast leaves in FP32 has its reason."""

from tests.support.graphs import ints, model, noise
from trt_fancy import Options, rewrite
from trt_fancy.rewriting.precision import reasons


def test_arithmetic_on_shapes_as_in_encodecs_padding():
    body = """s = Shape <start = 3> (x); f = Cast <to = 1> (s); [frames] d = Div(f, two); c = Ceil(d)
        n = Cast <to = 7> (c); p = Slice(x, zero, n, last); w = Mul(k, two); y = Conv(p, w)"""
    constants = {"two": 2, "zero": ints(0), "last": ints(3), "k": noise(4, 4, 1, 1)}
    result = rewrite(model(body, "T[1,4,3,L] x", "T[1,4,3,M] y", **constants), Options("fp16"))
    (note,) = (note for note in result.notes if "weights and shapes" in note)
    assert "2 node(s)" in note and "'frames'" in note


def test_an_operator_without_a_16_bit_form():
    original = model("t = Tanh(x); [shrunk] y = Shrink(t)", opset=22)
    assert rewrite(original, Options("bf16")).kept_fp32 == {reasons.NO_HALF: ["shrunk"]}
