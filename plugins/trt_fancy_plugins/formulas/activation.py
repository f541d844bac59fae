"""The declaration of an activation, and the check of its derivatives."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formula import FUNCTIONS
from trt_fancy_plugins.formulas.expression import Formula

Saved = Literal["input", "output"]

# Parameters become plugin fields and C++ variables, so these names are taken.
_RESERVED = set(FUNCTIONS) | set(
    """
    x activation operands tensor_params axes pre_gain addend_gain gain clamp_min clamp_max epsilon
    order saved format plugin_namespace plugin_version neg pi auto bool case char const default do
    double float int long new short signed switch template this void
    """.split()
)

# Uneven, so that none falls on a kink.
_POINTS = np.geomspace(0.0137, 31.7, 41) * np.array([[1], [-1]])


def _formula(value: str | Formula) -> Formula:
    return Formula(value) if isinstance(value, str) else value


@dataclass(frozen=True, eq=False)
class Activation:
    """Declares an activation. Its kernels, its ONNX function and its recognition follow from this.

    Args:
        name: What options and plugin nodes call it: a-z, 0-9 and _.
        forward: f(x).
        params: Parameter names with their defaults.
        derivatives: f'(x) and, optionally, f''(x).
        derivatives_from_output: The same, in terms of the saved output (still called `x`).
        per_channel: The parameters are normally tensors rather than numbers.
        cost: How far TensorRT's own kernels fall short of memory speed. It guides `--sites auto`.
        onnx_op: The ONNX operator that computes it, if one does.
        int8: It also runs on INT8 tensors.
        brittle: It jumps, or its domain ends, so the rounding of its argument must not change.
        samples: Parameter values to test besides the defaults.
    """

    name: str
    forward: str | Formula
    params: Mapping[str, float] = field(default_factory=dict)
    derivatives: Sequence[str | Formula] = ()
    derivatives_from_output: Sequence[str | Formula] = ()
    per_channel: bool = False
    cost: Literal["cheap", "moderate", "heavy"] = "cheap"
    onnx_op: str | None = None
    int8: bool = False
    brittle: bool = False
    samples: Sequence[Mapping[str, float]] = ()

    def __post_init__(self) -> None:
        for name in (self.name, *self.params):
            if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name):
                raise FancyError(f"{name!r} is not a valid name: use a-z, 0-9 and _.")
        if taken := _RESERVED & self.params.keys():
            raise FancyError(f"Activation {self.name}: rename the parameter {min(taken)!r}.")
        for formula in (self.forward, *self.derivatives, *self.derivatives_from_output):
            if unknown := _formula(formula).variables - {"x", *self.params}:
                raise FancyError(
                    f"Activation {self.name}: its formula uses {min(unknown)!r}. Add it to params."
                )

    def formula(self, order: int = 0, saved: Saved = "input") -> Formula:
        """Returns f or one of its derivatives.

        Args:
            order: 0 for f, 1 for f' and 2 for f''.
            saved: Whether a derivative's `x` is the forward "input" or "output".
        """
        if order == 0:
            return _formula(self.forward)
        declared = self.derivatives if saved == "input" else self.derivatives_from_output
        if not 0 < order <= len(declared):
            raise FancyError(
                f"{self.name} has no derivative of order {order} from its saved {saved}. "
                "docs/operators.md lists those that exist."
            )
        return _formula(declared[order - 1])

    def reference(self, x: Any, **params: Any) -> np.ndarray:
        """Computes f(x) in float64.

        Args:
            x: An array, or anything that numpy makes one of.
            **params: Values in place of the defaults.
        """
        return self.formula().reference(np.asarray(x, np.float64), {**self.params, **params})


def _check_derivative(
    activation: Activation, order: int, saved: Saved, params: Mapping[str, float]
) -> None:
    def value(order: int, x: np.ndarray) -> np.ndarray:
        at = activation.reference(x, **params) if order and saved == "output" else x
        return activation.formula(order, saved).reference(at, params)

    x, step = _POINTS.ravel(), 1e-6
    below, here, above = (value(order - 1, x + offset) for offset in (-step, 0, step))
    slope, declared = (above - below) / (2 * step), value(order, x)
    # The first term covers kinks and curvature, the second rounding, the last typed constants.
    slack = (np.abs(above - 2 * here + below) + 1e-13 * (np.abs(here) + 1)) / step
    slack += 1e-3 * (np.abs(slope) + 0.01 * np.median(np.nan_to_num(np.abs(slope))))
    wrong = np.flatnonzero(np.isfinite(slack) & ~(np.abs(declared - slope) <= slack))
    if wrong.size:
        at = wrong[np.abs(np.abs(x[wrong]) - 1).argmin()]
        field = "derivatives" if saved == "input" else "derivatives_from_output"
        where = ", ".join(f"{name} = {v:.4g}" for name, v in {"x": x[at], **params}.items())
        text = activation.formula(order, saved).text
        raise FancyError(
            f"Activation {activation.name}: {field}[{order - 1}], `{text}`, "
            f"gives {declared[at]:.6g} at {where}, where the true value is {slope[at]:.6g}. "
            "Correct it, or leave it out."
        )


def check_derivatives(activation: Activation) -> None:
    """Raises FancyError unless each declared derivative is the slope of the formula before it."""
    # Defaults of 0 and 1 would hide a forgotten term or factor.
    moved = {name: 1.25 * value or 0.25 for name, value in activation.params.items()}
    with np.errstate(all="ignore"):
        for params in (activation.params, moved):
            for order in range(1, len(activation.derivatives) + 1):
                _check_derivative(activation, order, "input", params)
            for order in range(1, len(activation.derivatives_from_output) + 1):
                _check_derivative(activation, order, "output", params)
