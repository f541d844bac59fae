"""The built-in activations. activation.py explains the fields."""

from math import inf

from trt_fancy_plugins.formulas.activation import Activation
from trt_fancy_plugins.formulas.expression import Formula


def _tuned(text: str, cuda: str, ill_conditioned: bool = False) -> Formula:
    return Formula(text, cuda, keeps_nan=True, ill_conditioned=ill_conditioned)


_LEAKY = "where(x > 0, x, times(alpha, x))"
_LEAKY_SLOPES = ("where(x > 0, 1, alpha)", "0")

# 0.5 x (1 + tanh(u)) = x sigmoid(2u), which does not cancel in the left tail.
_2U = "x * (1.5957691216057308 + 0.07135481627260025 * x * x)"
_X_2U_SLOPE = "x * (1.5957691216057308 + 0.21406444881780074 * x * x)"
_2U_CUDA = Formula(_2U).to_cuda()

BUILT_IN = (
    Activation("linear", "x", derivatives=("1", "0"), derivatives_from_output=("1", "0")),
    Activation(
        "relu",
        "max(x, 0)",
        derivatives=("where(x > 0, 1, 0)", "0"),
        derivatives_from_output=("where(x > 0, 1, 0)", "0"),
        onnx_op="Relu",
        int8=True,
    ),
    Activation("relu6", "clip(x, 0, 6)", derivatives=("where(x > 0 and x < 6, 1, 0)", "0")),
    Activation(
        "leaky_relu",
        _LEAKY,
        {"alpha": 0.01},
        derivatives=_LEAKY_SLOPES,
        derivatives_from_output=_LEAKY_SLOPES,
        onnx_op="LeakyRelu",
        samples=[{"alpha": 1.5}, {"alpha": -0.3}, {"alpha": 0.0}],
    ),
    Activation(
        "prelu",
        _LEAKY,
        {"alpha": 0.25},
        derivatives=_LEAKY_SLOPES,
        per_channel=True,
        onnx_op="PRelu",
    ),
    Activation(
        "thresholded_relu",
        "where(x > alpha, x, 0)",
        {"alpha": 1.0},
        derivatives=("where(x > alpha, 1, 0)", "0"),
        onnx_op="ThresholdedRelu",
        brittle=True,
        samples=[{"alpha": -0.5}],
    ),
    Activation(
        "elu",
        Formula("where(x >= 0, x, alpha * expm1(x))", keeps_nan=True),
        {"alpha": 1.0},
        derivatives=("where(x >= 0, 1, alpha * exp(x))", "where(x >= 0, 0, alpha * exp(x))"),
        derivatives_from_output=("where(x >= 0, 1, x + alpha)", "where(x >= 0, 0, x + alpha)"),
        onnx_op="Elu",
        samples=[{"alpha": 0.7}],
    ),
    Activation(
        "selu",
        Formula("gamma * where(x >= 0, x, alpha * expm1(x))", keeps_nan=True),
        {"alpha": 1.6732632423543773, "gamma": 1.0507009873554805},
        derivatives=(
            "gamma * where(x >= 0, 1, alpha * exp(x))",
            "gamma * where(x >= 0, 0, alpha * exp(x))",
        ),
        derivatives_from_output=(
            "where(x >= 0, gamma, x + gamma * alpha)",
            "where(x >= 0, 0, x + gamma * alpha)",
        ),
        onnx_op="Selu",
    ),
    Activation(
        "celu",
        Formula("where(x >= 0, x, alpha * expm1(x * (1 / alpha)))", keeps_nan=True),
        {"alpha": 1.0},
        derivatives=(Formula("where(x >= 0, 1, exp(x * (1 / alpha)))", ill_conditioned=True),),
        onnx_op="Celu",
        samples=[{"alpha": 1.7}],
    ),
    Activation(
        "softplus",
        "softplus(x)",
        derivatives=("sigmoid(x)", "dsigmoid(x)"),
        derivatives_from_output=("-expm1(-x)", "-expm1(-x) * exp(-x)"),
        cost="heavy",
        onnx_op="Softplus",
    ),
    Activation(
        "softsign",
        _tuned("x / (1 + abs(x))", "softsign(x)"),
        derivatives=(
            _tuned("square(1 / (1 + abs(x)))", "square(reciprocal(1 + min(abs(x), 1e30)))"),
        ),
        onnx_op="Softsign",
    ),
    Activation(
        "sigmoid",
        "sigmoid(x)",
        derivatives=("dsigmoid(x)", "-tanh(0.5 * x) * dsigmoid(x)"),
        derivatives_from_output=("x * (1 - x)", "x * (1 - x) * (1 - 2 * x)"),
        onnx_op="Sigmoid",
    ),
    Activation(
        "tanh",
        "tanh(x)",
        derivatives=("4 * dsigmoid(2 * x)", "-8 * tanh(x) * dsigmoid(2 * x)"),
        derivatives_from_output=("(1 - x) * (1 + x)", "-2 * x * (1 - x) * (1 + x)"),
        onnx_op="Tanh",
    ),
    Activation(
        "hard_sigmoid",
        "clip(alpha * x + beta, 0, 1)",
        {"alpha": 0.2, "beta": 0.5},
        derivatives=("where(alpha * x + beta > 0 and alpha * x + (beta - 1) < 0, alpha, 0)",),
        onnx_op="HardSigmoid",
        samples=[{"alpha": 1 / 6}],
    ),
    Activation("hard_tanh", "clip(x, -1, 1)", derivatives=("where(abs(x) < 1, 1, 0)", "0")),
    Activation(
        "clip",
        "clip(x, lo, hi)",
        {"lo": -inf, "hi": inf},
        derivatives=("where(x >= lo and x <= hi, 1, 0)", "0"),
        onnx_op="Clip",
        int8=True,
        samples=[{"lo": -2.0, "hi": 5.0}, {"hi": 0.3}],
    ),
    Activation(
        "hard_swish",
        Formula("times(clip(x + offset, 0, threshold) * (1 / scale), x)", keeps_nan=True),
        {"offset": 3.0, "threshold": 6.0, "scale": 6.0},
        derivatives=(
            "where(x <= -offset, 0, where(x < threshold - offset, 2 * x + offset, threshold))"
            " * (1 / scale)",
        ),
        onnx_op="HardSwish",
        samples=[{"offset": 2.0, "threshold": 5.0, "scale": 7.0}],
    ),
    Activation(
        "swish",
        Formula("x * sigmoid(beta * x)", "gated(x, logistic_of(beta, x))", keeps_nan=True),
        {"beta": 1.0},
        derivatives=(
            Formula(
                "sigmoid(beta * x) + beta * x * dsigmoid(beta * x)",
                "gated_slope(times(beta, x), logistic_of(beta, x))",
            ),
            Formula(
                "beta * dsigmoid(beta * x) * (2 - beta * x * tanh(0.5 * beta * x))",
                "gated_curvature(beta, logistic_of(beta, x))",
            ),
        ),
        cost="moderate",
        onnx_op="Swish",
        samples=[{"beta": 1.702}],
    ),
    Activation(
        "gelu",
        _tuned("x * normal_cdf(x)", "gelu(x)"),
        derivatives=(
            _tuned("normal_cdf(x) + 0.3989422804014327 * x * exp(-0.5 * x * x)", "gelu_slope(x)"),
        ),
        cost="moderate",
        onnx_op="Gelu",
    ),
    Activation(
        "gelu_tanh",
        _tuned(f"x * sigmoid({_2U})", f"gated(x, Logistic({_2U_CUDA}))", ill_conditioned=True),
        derivatives=(
            _tuned(
                f"sigmoid({_2U}) + {_X_2U_SLOPE} * dsigmoid({_2U})",
                f"gated_slope({Formula(_X_2U_SLOPE).to_cuda()}, Logistic({_2U_CUDA}))",
                ill_conditioned=True,
            ),
        ),
        cost="moderate",
        onnx_op="Gelu",
    ),
    Activation(
        "mish",
        _tuned("x * tanh(softplus(x))", "mish(x)"),
        derivatives=(
            _tuned(
                "tanh(softplus(x)) + 4 * x * sigmoid(x) * dsigmoid(2 * softplus(x))",
                "mish_slope(x)",
            ),
        ),
        cost="heavy",
        onnx_op="Mish",
    ),
    Activation(
        "snake",
        _tuned("x + c * square(sin(a * x))", "x + c * sin_squared(a * x)", ill_conditioned=True),
        {"a": 1.0, "c": 1.0},
        derivatives=(
            _tuned(
                "1 + c * a * sin(2 * a * x)", "1 + c * a * sin_of(2 * a, x)", ill_conditioned=True
            ),
        ),
        per_channel=True,
        cost="moderate",
        samples=[{"a": 2.0, "c": 0.4}],
    ),
    Activation("floor", "floor(x)", derivatives=("0", "0"), onnx_op="Floor", brittle=True),
    Activation("ceil", "ceil(x)", derivatives=("0", "0"), onnx_op="Ceil", brittle=True),
    Activation(
        "abs", "abs(x)", derivatives=("where(x > 0, 1, where(x < 0, -1, 0))", "0"), onnx_op="Abs"
    ),
    Activation("square", "square(x)", derivatives=("2 * x", "2")),
    Activation("sqrt", "sqrt(x)", derivatives=("0.5 * rsqrt(x)",), onnx_op="Sqrt", brittle=True),
    Activation("log", "log(x)", derivatives=("1 / x",), onnx_op="Log", brittle=True),
    Activation(
        "pow",
        "pow(x, factor)",
        {"factor": 1.0},
        derivatives=("times(factor, pow(x, factor - 1))",),
        onnx_op="Pow",
        brittle=True,
        samples=[{"factor": 3.0}, {"factor": 2.5}, {"factor": -1.0}, {"factor": 0.0}],
    ),
)
