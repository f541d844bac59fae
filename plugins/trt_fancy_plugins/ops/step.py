"""One step of a pointwise formula, which the kernel, the reference and the ONNX body all read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trt_fancy_plugins.formulas.expression import Formula


@dataclass(frozen=True)
class Step:
    """x = formula(x, ...). Each other variable is a number, or a node input by position."""

    formula: Formula
    tensors: Mapping[str, int]
    scalars: Mapping[str, float]

    def values(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray | float]:
        """Returns the value of each variable but x, given the node's `inputs`."""
        return {**self.scalars, **{name: inputs[i] for name, i in self.tensors.items()}}


def apply_steps(steps: Sequence[Step], x: np.ndarray, inputs: Sequence[np.ndarray]) -> np.ndarray:
    """Evaluates `steps` in float64. The node's `inputs` must broadcast against `x`."""
    for step in steps:
        x = step.formula.reference(x, step.values(inputs))
    return x


def scalar_values(steps: Sequence[Step]) -> list[float]:
    """Returns a kernel's scalar arguments, in the order in which its source reads them."""
    return [value for step in steps for value in step.scalars.values()] or [0.0]
