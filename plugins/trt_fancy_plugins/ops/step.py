"""One step of a pointwise formula, which the kernel, the reference and the ONNX body all read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trt_fancy_plugins.formulas.expression import Formula


@dataclass(frozen=True)
class Step:
    """x = formula(x, ...). Its other names are inputs of the node, by position, or scalars."""

    formula: Formula
    tensors: Mapping[str, int]
    scalars: Mapping[str, float]


def scalar_values(steps: Sequence[Step]) -> list[float]:
    """A kernel's scalar arguments, in the order in which its source reads them."""
    return [value for step in steps for value in step.scalars.values()] or [0.0]
