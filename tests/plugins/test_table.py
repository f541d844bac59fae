"""The declarations, against torch as an independent witness, and a user's own activation."""

import math

import numpy as np
import pytest

from tests.support.commands import ROOT, python
from trt_fancy.comparison import sweep as accuracy
from trt_fancy_plugins import Activation, FancyError, Op, add_activation, load_activations
from trt_fancy_plugins.formulas import registry
from trt_fancy_plugins.formulas.table import BUILT_IN

IN_TORCH = {
    "linear": "x",
    "relu": "F.relu(x)",
    "relu6": "F.relu6(x)",
    "leaky_relu": "F.leaky_relu(x, alpha)",
    "prelu": "F.prelu(x, x.new_tensor([alpha]))",
    "thresholded_relu": "F.threshold(x, alpha, 0)",
    "elu": "F.elu(x, alpha)",
    "selu": "F.selu(x)",
    "celu": "F.celu(x, alpha)",
    "softplus": "F.softplus(x)",
    "softsign": "F.softsign(x)",
    "sigmoid": "x.sigmoid()",
    "tanh": "x.tanh()",
    "hard_sigmoid": "(alpha * x + beta).clamp(0, 1)",
    "hard_tanh": "F.hardtanh(x)",
    "clip": "x.clamp(lo, hi)",
    "hard_swish": "x * (x + offset).clamp(0, threshold) / scale",
    "swish": "F.silu(beta * x) / beta",
    "gelu": "F.gelu(x)",
    "gelu_tanh": "F.gelu(x, approximate='tanh')",
    "mish": "F.mish(x)",
    "snake": "x + c * (a * x).sin() ** 2",
    "pow": "x ** factor",
}


@pytest.mark.parametrize("row", BUILT_IN, ids=lambda row: row.name)
def test_formulas_and_derivatives_agree_with_torch_autograd(row):
    torch = pytest.importorskip("torch")
    x = torch.linspace(
        0.01 if row.name in ("log", "sqrt", "pow") else -9.01, 9, 401, dtype=torch.float64
    ).requires_grad_()
    for order, saved in accuracy.variants(row):
        for params in accuracy.parameter_sets(row, saved):
            names = {"x": x, "F": torch.nn.functional, **row.params, **params}
            y = value = 1.5 * eval(IN_TORCH.get(row.name, f"x.{row.name}()"), names)
            for _ in range(order):
                (value,) = torch.autograd.grad((value + 0 * x * x).sum(), x, create_graph=True)
            grad = {"grad": np.ones(401)} if order else {}
            op = Op(row.name, params, tuple(grad), gain=1.5, order=order, saved=saved)
            got = op.reference((y if saved == "output" else x).detach().numpy(), *grad.values())
            np.testing.assert_allclose(got, value.detach(), rtol=2e-7, atol=1e-12, err_msg=str(op))


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("mish", [0, math.inf]),
        ("gelu_tanh", [0, math.inf]),
        ("softsign", [-1, 1]),
        ("elu", [-1, math.inf]),
        ("snake", [-math.inf, math.inf]),
    ],
)
def test_references_take_limits_and_keep_nan(name, limits):
    np.testing.assert_array_equal(
        Op(name).reference([-math.inf, math.inf, math.nan]), [*limits, math.nan]
    )


@pytest.fixture
def own_table(monkeypatch):
    monkeypatch.setattr(registry, "_table", dict(registry.activations()))
    monkeypatch.setattr(registry, "loaded_files", [])


@pytest.mark.parametrize("dtype", accuracy.BOUNDS)
def test_the_example_passes_the_sweep(own_table, backend, dtype):
    for _ in range(2):
        load_activations(ROOT / "examples/squareplus.py")
    result = accuracy.sweep("squareplus", dtype, execute=backend.execute, stride=backend.stride)
    assert result.worst <= accuracy.BOUNDS[dtype] and not result.non_finite, result


def test_an_entry_point_adds_an_activation(tmp_path):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text(
        "[trt_fancy.activations]\nmine = squareplus\n"
    )
    script = f"import sys; sys.path += [{str(tmp_path)!r}, {str(ROOT / 'examples')!r}]; import trt_fancy; print(trt_fancy.Op('squareplus').params)"
    assert python(script).stdout == "{'b': 4.0}\n"


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Activation("a; b", "x"), "not a valid name"),
        (lambda: Activation("a", "x * k"), "Add it to params"),
        (lambda: Activation("a", "x * gain", {"gain": 1}), "rename the parameter"),
        (lambda: Activation("a", "x % 2"), "cannot hold"),
        (lambda: Activation("a", "x +"), "not a Python expression"),
        (lambda: add_activation(Activation("relu", "x")), "exists"),
    ],
)
def test_a_wrong_declaration(declare, message):
    with pytest.raises(FancyError, match=message):
        declare()


def test_the_run_time_package_stands_alone():
    script = """
import importlib, pkgutil, sys, trt_fancy_plugins
for module in pkgutil.iter_modules(trt_fancy_plugins.__path__):
    if module.name != "plugin":
        importlib.import_module(f"trt_fancy_plugins.{module.name}")
print(sorted({"onnx", "trt_fancy", "typer", "torch", "cupy", "scipy"} & set(sys.modules)))
"""
    assert python(script).stdout == "[]\n"
