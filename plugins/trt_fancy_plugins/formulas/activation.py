"""What it takes to declare an activation."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas.expression import FUNCTIONS, Formula

Saved = Literal["input", "output"]

# Parameters become plugin fields and C++ variables, so these names are taken.
_RESERVED = set(FUNCTIONS) | set(
    """
    x activation operands tensor_params axes pre_gain addend_gain gain clamp_min clamp_max epsilon
    order saved format plugin_namespace plugin_version neg auto bool case char const default do
    double float int long new short signed switch template this void
    """.split()
)


def _formula(value: str | Formula) -> Formula:
    return Formula(value) if isinstance(value, str) else value


@dataclass(frozen=True, eq=False)
class Activation:
    """One row of the table. Kernels, ONNX bodies, matching, tests and docs all read it.

    forward: f(x).
    params: parameter names with their defaults.
    derivatives: f'(x) and, optionally, f''(x).
    derivatives_from_output: the same, written in terms of the saved output (still called `x`).
    per_channel: the parameters are normally tensors rather than numbers.
    cost: how far TensorRT's own kernels fall short of memory speed, which guides `--sites auto`.
    onnx_op: the ONNX operator that computes it, if one does.
    int8: it also runs on INT8 tensors.
    brittle: it jumps, or its domain ends, so the rounding of its argument must not change.
    samples: parameter values to test besides the defaults.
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
        """f(x) in float64."""
        return self.formula().reference(np.asarray(x, np.float64), {**self.params, **params})
