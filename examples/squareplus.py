"""A user's own activation.

Load it with: trt-fancy inspect MODEL.onnx --activations squareplus.py
"""

from trt_fancy_plugins import Activation, add_activation

# (x + sqrt(x^2 + b)) / 2, spelled so that it neither cancels nor overflows.
ROOT = "where(abs(x) > 1e9, abs(x), sqrt(x * x + b))"
add_activation(
    Activation(
        "squareplus",
        f"where(x >= 0, 0.5 * x + 0.5 * {ROOT}, 0.25 * b / (0.5 * {ROOT} - 0.5 * x))",
        params={"b": 4.0},
    )
)
