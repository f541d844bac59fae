"""The steps and filters that a filtered activation's kernel, reference and ONNX body all read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.ops.filtered.fir import Fir
from trt_fancy_plugins.ops.step import Step, apply_steps

FULL_SIZE = ("addend", "residual")

ULPS = 4
"""The error that each filter and each step may add, in FP32 ULPs of the sum of its terms' sizes."""

_SLACK = ULPS * float(np.finfo(np.float32).eps)
_FLOOR = float(np.finfo(np.float32).tiny)

Inexact = tuple[np.ndarray, np.ndarray]
"""Exact values, and how far FP32 arithmetic may be from them."""


def _apply_with_error(
    steps: Sequence[Step], start: Inexact, inputs: Sequence[np.ndarray]
) -> Inexact:
    """Propagates an error through `steps`. A jump within the error's reach counts in full."""
    x, error = start
    for step in steps:
        if step.formula.text == "x":
            continue
        values = step.values(inputs)
        y, reach = step.formula.reference(x, values), error + _SLACK * np.abs(x)
        moved = [np.abs(step.formula.reference(x + d, values) - y) for d in (reach, -reach)]
        size = np.abs(y)
        if step.formula.ill_conditioned:
            size = size + np.abs(x)
        if step.formula == get_activation("snake").formula():  # the sine's error is absolute
            size = size + 2 * np.abs(values["c"] * np.sin(values["a"] * x))
        x, error = y, np.fmax(*moved) + _SLACK * size + _FLOOR
    return x, error


@dataclass(frozen=True)
class FilterPipeline:
    """y = post(down(middle(up(pre(x))))). A filter that is absent is the identity.

    full_size: the name of each input that varies over the output's positions, by its position.
    """

    pre: tuple[Step, ...]
    up: Fir
    middle: tuple[Step, ...]
    down: Fir
    post: tuple[Step, ...]
    full_size: Mapping[int, str]

    @property
    def steps(self) -> tuple[Step, ...]:
        return (*self.pre, *self.middle, *self.post)

    def reference(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Computes the result from float64 `inputs` that are shaped to broadcast."""
        u = self.up.upsample(apply_steps(self.pre, inputs[0], inputs))
        v = apply_steps(self.middle, u, inputs)
        return apply_steps(self.post, self.down.downsample(v), inputs)

    def arithmetic_error(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Returns how far FP32 arithmetic may be from the reference."""
        with np.errstate(all="ignore"):
            x, error = _apply_with_error(self.pre, (inputs[0], np.zeros(())), inputs)
            signal = self.up.upsample(x), self.up.absolute.upsample(error + _SLACK * np.abs(x))
            x, error = _apply_with_error(self.middle, signal, inputs)
            error = self.down.absolute.downsample(error + _SLACK * np.abs(x))
            _, error = _apply_with_error(self.post, (self.down.downsample(x), error), inputs)
        return np.where(np.isfinite(error), error, 0) + _FLOOR
