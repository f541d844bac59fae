"""Powers in formulas, and the check of declared derivatives."""

import numpy as np
import pytest

from trt_fancy_plugins import Activation, FancyError, add_activation
from trt_fancy_plugins.formulas import registry
from trt_fancy_plugins.formulas.activation import check_derivatives
from trt_fancy_plugins.formulas.table import BUILT_IN

X = np.linspace(-4, 4, 33)


@pytest.mark.parametrize("sign", ["^", "**"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + 2 * x^2", 1 + 2 * X**2),
        ("-x^4 - x^3", -(X**4) - X**3),
        ("2^-x", 2**-X),
        ("abs(x)^0.5^2", np.abs(X) ** 0.25),
        (
            "x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3))",
            registry.get_activation("gelu_tanh").reference(X),
        ),
    ],
)
def test_powers(text, expected, sign):
    np.testing.assert_allclose(Activation("f", text.replace("^", sign)).reference(X), expected)


@pytest.mark.parametrize("row", BUILT_IN, ids=lambda row: row.name)
def test_the_tables_derivatives_pass_and_fail_when_one_percent_off(row):
    check_derivatives(row)
    off = [f"1.01 * ({row.formula(1).text}) + 0.001"]
    with pytest.raises(FancyError, match="derivatives"):
        check_derivatives(Activation("f", row.forward, row.params, off))


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"derivatives": ["1 - tanh(k * x)^2"]}, r"derivatives\[0\].*k = 1.25"),
        ({"derivatives": ["k * (1 - tanh(k * abs(x))) * (1 + tanh(k * x))"]}, "x = -"),
        ({"derivatives": ["k * (1 - tanh(k * x)^2)", "0"]}, r"derivatives\[1\]"),
        ({"derivatives": ["k * (1 - tanh(k * sqrt(x)^2)^2)"]}, "gives nan"),
        ({"derivatives_from_output": ["k * (1 - tanh(x)^2)"]}, r"from_output\[0\]"),
    ],
)
def test_a_wrong_derivative_is_refused(declared, message):
    with pytest.raises(FancyError, match=message):
        add_activation(Activation("wrong", "tanh(k * x)", {"k": 1.0}, **declared))
    assert "wrong" not in registry.activations()
