"""Finds the breakpoints of a pointwise subgraph: every x at which a node changes formula.

No set of probes can show that a condition never holds between two of them. But a quantity that is
monotonic between the breakpoints before it has at most one root there, and the signs at the two
ends show it. So breakpoints are found in the order of the nodes, and only for such quantities.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import IntEnum

import numpy as np

from trt_fancy.graph.ops.elementwise import COMPARISONS, KINKED
from trt_fancy.graph.scope import Node

_SUMS = ("Add", "Sub", "Sum", "Neg", "Identity", "Cast", "CastLike")
_CHOICES = ("Min", "Max", "Clip", "Where")
_STEPS = (*COMPARISONS, "Sign", "And", "Or", "Not")
_PIECEWISE_AFFINE = ("Abs", "Relu", "LeakyRelu", "HardSigmoid", "ThresholdedRelu")
_RISING = "Celu Elu Selu Erf Exp Expm1 Sigmoid Softplus Softsign Tanh".split()
_SECTIONS = np.linspace(0, 1, 33)
_BESIDE = 1e-9


class _Behaviour(IntEnum):
    """What is proven of a tensor, as a function of x, between two neighbouring breakpoints."""

    CONSTANT = 0
    AFFINE = 1
    MONOTONIC = 2
    UNKNOWN = 3


def _combined(inputs: Sequence[_Behaviour]) -> _Behaviour:
    """Returns the behaviour of a sum or a difference of `inputs`."""
    varying = sum(course > _Behaviour.CONSTANT for course in inputs)
    return max(inputs) if varying < 2 or max(inputs) == _Behaviour.AFFINE else _Behaviour.UNKNOWN


def _behaviour(op: str, inputs: Sequence[_Behaviour]) -> _Behaviour:
    if op in _STEPS or not any(inputs):
        return _Behaviour.CONSTANT
    if op in _SUMS:
        return _combined(inputs)
    scales = (op in ("Mul", "PRelu") and not all(inputs)) or (op == "Div" and not inputs[1])
    if scales or op in _CHOICES or op in _PIECEWISE_AFFINE:
        return max(inputs)
    return max(*inputs, _Behaviour.MONOTONIC) if op in _RISING else _Behaviour.UNKNOWN


def switches_are_monotonic(nodes: Sequence[Node], entry: str) -> bool:
    """Whether `roots` is sure to find all the breakpoints of `nodes`."""
    behaviours = defaultdict(lambda: _Behaviour.CONSTANT, {entry: _Behaviour.AFFINE})
    for node in nodes:
        inputs = [behaviours[name] for name in node.sources]
        compares = node.op in (*COMPARISONS, "Min", "Max", "Clip")
        deciding = (
            inputs if compares else inputs[:1] if node.op in KINKED else [_Behaviour.CONSTANT]
        )
        if _combined(deciding) == _Behaviour.UNKNOWN:
            return False
        # Where a computed value equals another depends on its rounding.
        if node.op == "Equal" and any(behaviours[n] and n != entry for n in node.sources):
            return False
        behaviours[node.output] = _behaviour(node.op, inputs)
    return True


def _sections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.outer(a, 1 - _SECTIONS) + np.outer(b, _SECTIONS)


def roots(
    switch: Callable[[np.ndarray], np.ndarray], grid: np.ndarray, breakpoints: Sequence[float]
) -> list[float] | None:
    """Finds where `switch` changes sign, given earlier `breakpoints`. None if channels differ."""
    beside = np.outer(breakpoints, [1 - _BESIDE, 1, 1 + _BESIDE])
    x = np.unique([*grid, *beside.ravel(), -1e-46, 1e-46])  # nearer to 0 than any FP32 number
    signs = np.sign(switch(x))
    if not np.array_equal(signs, np.broadcast_to(signs[:, :1], signs.shape), equal_nan=True):
        return None
    sign = signs[:, 0]
    touches = x[1:-1][(sign[1:-1] == 0) & (sign[:-2] != 0) & (sign[2:] != 0)]
    at_a_jump = np.diff(x) <= 2 * _BESIDE * np.abs(x[1:]) + 1e-46
    (index,) = np.nonzero((sign[:-1] * sign[1:] < 0) & ~at_a_jump)
    if not index.size:
        return touches.tolist()
    if signs.shape[1] > 1:
        return None
    a, b, rows = x[index], x[index + 1], np.arange(index.size)
    for _ in range(8):
        points = _sections(a, b)
        values = switch(points).reshape(points.shape)
        first = (np.sign(values) != sign[index, None]).argmax(axis=1)
        (a, fa), (b, fb) = ((points[rows, i], values[rows, i]) for i in (first - 1, first))
    root = b - np.nan_to_num(fb / (fb - fa)) * (b - a)
    # Dropping the last bits recovers a threshold that is an FP32 number exactly.
    near = root.astype(np.float32).astype(np.float64)
    return [
        *touches.tolist(),
        *np.where(np.abs(near - root) <= 1e-12 * np.abs(root), near, root).tolist(),
    ]


def smooth_arguments(node: Node) -> Sequence[str]:
    """Returns the inputs of which the node is a smooth function other than a polynomial."""
    if node.op == "Div":
        return node.sources[1:]
    return (
        ()
        if node.op in (*_SUMS, *_CHOICES, *_STEPS, *_PIECEWISE_AFFINE, "Mul", "PRelu")
        else node.sources[:1]
    )


def minima(
    function: Callable[[np.ndarray], np.ndarray], grid: np.ndarray, values: np.ndarray
) -> list[float]:
    """Refines the local minima that the `values` of `function` on `grid` show, except one at 0."""
    lowest = (values[1:-1] < values[:-2]) & (values[1:-1] < values[2:]) & (values[1:-1] > 0)
    (index,) = np.nonzero(lowest & (grid[1:-1] != 0))
    a, b, rows = grid[index], grid[index + 2], np.arange(index.size)
    for _ in range(6 if index.size else 0):
        points = _sections(a, b)
        least = function(points)[:, 1:-1].argmin(axis=1)
        a, b = points[rows, least], points[rows, least + 2]
    return ((a + b) / 2).tolist()
