"""Pixels and samples may be a level off. Labels and indices may not."""

import numpy as np
import pytest

import trt_fancy
from tests.support.graphs import model, noise
from trt_fancy import Options
from trt_fancy.comparison.metrics import default_tolerance, measure

IN_FP16 = Options("fp16", cast_io=True)


def compared(tail, dtype, gain, **arguments):
    body = f"c = MatMul(x, w); s = Sigmoid(c); m = Mul(s, gain); {tail}"
    original = model(body, "T[48,48] x", f"{dtype}[48,48] y", w=noise(48, 48) / 7, gain=gain, one=1)
    return trt_fancy.compare(original, IN_FP16, cpu=True, **arguments)


@pytest.mark.parametrize(
    ("tail", "dtype", "gain"),
    [
        ("y = Cast <to = 2> (m)", "uint8", 255),
        ("r = Round(m); i = Cast <to = 2> (r); y = Transpose(i)", "uint8", 255),
        ("y = Cast <to = 6> (m)", "int32", 255),
        ("y = Cast <to = 5> (m)", "int16", 30000),
        ("y = QuantizeLinear(m, one)", "uint8", 255),
    ],
)
def test_rounded_measurements_pass(tail, dtype, gain):
    result = compared(tail, dtype, gain)
    assert result.passed and result.outputs[0].ours.max_abs >= 1
    assert not compared(tail, dtype, gain, atol=0).passed


@pytest.mark.parametrize(
    ("tail", "dtype", "gain"),
    [("y = Cast <to = 2> (m)", "uint8", 10), ("y = Cast <to = 7> (m)", "int64", 5000)],
)
def test_ratings_and_indices_must_be_equal(tail, dtype, gain):
    assert not compared(tail, dtype, gain).passed


@pytest.mark.parametrize(
    "tail", ["y = Cast <to = 2> (a)", "f = Cast <to = 1> (a); y = Cast <to = 2> (f)"]
)
def test_labels_must_be_equal(tail):
    original = model(f"a = ArgMax <axis = 1> (x); {tail}", "T[64,150] x", "uint8[64,1] y")
    assert trt_fancy.compare(original, cpu=True).outputs[0].tolerance.step == 0


@pytest.mark.parametrize(("precision", "levels"), [("fp32", 2), ("fp16", 16)])
def test_wrong_pixels_fail(precision, levels):
    right = (128 + 30 * noise(1, 3, 16, 16)).astype(np.uint8)
    tolerance = default_tolerance([right], precision, is_rounded=True)
    assert tolerance.step == 1 and not measure([right + levels], [right], tolerance).passed
