"""Each rule by which `auto` leaves a site gives its own reason, on a tensor that is large enough."""

import numpy as np
import pytest

from tests.support.graphs import ints, model, noise
from trt_fancy import Options, rewrite

CONSTANTS = {
    "w": noise(16, 16, 1, 1),
    "gamma": noise(16),
    "channels": ints(1),
    "blur": np.tile(noise(3, 3), (16, 1, 1, 1)),
    "long": np.tile(noise(32, 32), (16, 1, 1, 1)),
}
INSTANCE_NORM = "InstanceNormalization(a, gamma, gamma)"
LAYER_NORM = """m = ReduceMean(a, channels); d = Sub(a, m); q = Mul(d, d); v = ReduceMean(q, channels)
    s = Sqrt(v); y = Div(d, s)"""


@pytest.mark.parametrize(
    ("body", "precision", "taken", "reason"),
    [
        ("a = Conv(x, w); b = Gelu(a); y = Conv(b, w)", "fp16", False, "fuses it into the Conv"),
        ("b = Gelu(x); y = Conv(b, w)", "fp16", False, "only a profile could show"),
        ("b = Mish(x); y = Conv(b, w)", "fp32", False, "in FP32"),
        ("a = Softmax(x); b = Mish(a); y = Conv(b, w)", "fp16", False, "the Softmax before it"),
        ("b = Mish(x); y = Softmax(b)", "fp16", False, "with what follows"),
        ("b = Mish(x); y = Conv(b, w)", "fp16", True, "a costly kernel of its own"),
        (f"a = Conv(x, w); {LAYER_NORM}", "fp16", False, "as many passes"),
        (f"a = Conv(x, w); y = {INSTANCE_NORM}", "fp32", False, "in FP32"),
        (f"a = Softmax(x); y = {INSTANCE_NORM}", "fp16", False, "away from convolutions"),
        (f"a = Conv(x, w); y = {INSTANCE_NORM}", "fp16", True, "more passes"),
        ("y = Conv <group = 16> (x, blur)", "fp16", False, "one depthwise convolution"),
        ("y = ConvTranspose <group = 16, strides = [2, 2]> (x, long)", "fp16", False, "registers"),
        ("y = ConvTranspose <group = 16, strides = [2, 2]> (x, blur)", "fp16", True, "a chain of pads"),
        ("a = Conv <group = 16> (x, blur); y = Mish(a)", "fp16", True, "the terms around it"),
    ],
)  # fmt: skip
def test_auto_says_why(body, precision, taken, reason):
    original = model(body, "T[32,16,128,128] x", "T[?,?,?,?] y", opset=20, **CONSTANTS)
    (site,) = rewrite(original, Options(precision)).sites
    assert (site.rewritten, site.optional) == (taken, not taken)
    assert reason in site.reason
