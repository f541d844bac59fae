"""An engine computes FP64 in FP32, and so does a comparison on the CPU."""

import numpy as np
import onnx
import pytest

import trt_fancy
from tests.support.graphs import model

EPOCH = np.array(1.7e9)
SECONDS = 3 * np.arange(16.0)
DOUBLE = "<value = double {1700000000}>"
SINCE = f"t0 = Constant {DOUBLE} (); d = Sub(t, t0); r = Cast <to = 1> (d)"
FUNCTION = f'<domain: "local", opset_import: ["" : 18]> Since (t) => (r) {{ {SINCE} }}'
BRANCH = f"""y = If(true) <then_branch = a () => (float[16] r) {{ {SINCE} }},
    else_branch = b () => (float[16] n) {{ n = Cast <to = 1> (t) }}>"""


@pytest.mark.parametrize(
    ("body", "given", "made"),
    [
        (f"{SINCE}; y = Identity(r)", "double", "float"),
        ("s = Cast <to = 11> (t); y = local.Since(s)", "int64", "float"),
        (BRANCH, "double", "float"),
        ("y = Neg(t)", "double", "double"),
    ],
)
def test_unix_times_fail(body, given, made):
    extra = FUNCTION.replace(";", "\n")
    original = model(body, f"{given}[16] t", f"{made}[16] y", extra=extra, true=np.bool_(True))
    result = trt_fancy.compare(original, inputs=[{"t": EPOCH + SECONDS}], cpu=True)
    assert not result.passed and any("has FP64 values" in line for line in result.findings)


def test_doubles_that_fp32_can_hold_pass():
    body = "k = Constant <value = double {0.3}> (); m = Mul(x, k); y = Tanh(m)"
    original = model(body, "double[64] x", "double[64] y")
    assert trt_fancy.compare(original, cpu=True).passed


def test_fp64_weights_in_external_data(tmp_path):
    original = model("y = MatMul(x, w)", "double[4,64] x", "double[4,64] y")
    original.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64) / 3, "w"))
    onnx.save(original, tmp_path / "m.onnx", save_as_external_data=True)
    assert trt_fancy.compare(tmp_path / "m.onnx", cpu=True).passed
