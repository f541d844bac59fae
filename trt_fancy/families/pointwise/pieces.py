"""Finds every place where a pointwise subgraph changes formula, or says that it cannot.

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
_STRAIGHT = ("Abs", "Relu", "LeakyRelu", "HardSigmoid", "ThresholdedRelu")
_RISING = "Celu Elu Selu Erf Exp Expm1 Sigmoid Softplus Softsign Tanh".split()
_SECTIONS = np.linspace(0, 1, 33)
_BESIDE = 1e-9


class _Course(IntEnum):
    """What a value is sure to be between two neighbouring breakpoints."""

    CONSTANT = 0
    STRAIGHT = 1
    MONOTONIC = 2
    UNKNOWN = 3


def _combined(inputs: Sequence[_Course]) -> _Course:
    """The course of a sum or a difference."""
    varying = sum(course > _Course.CONSTANT for course in inputs)
    return max(inputs) if varying < 2 or max(inputs) == _Course.STRAIGHT else _Course.UNKNOWN


def _course(op: str, inputs: Sequence[_Course]) -> _Course:
    if op in _STEPS or not any(inputs):
        return _Course.CONSTANT
    if op in _SUMS:
        return _combined(inputs)
    scales = (op in ("Mul", "PRelu") and not all(inputs)) or (op == "Div" and not inputs[1])
    if scales or op in _CHOICES or op in _STRAIGHT:
        return max(inputs)
    return max(*inputs, _Course.MONOTONIC) if op in _RISING else _Course.UNKNOWN


def switches_are_monotonic(nodes: Sequence[Node], entry: str) -> bool:
    """Whether `roots` is sure to find all the breakpoints of `nodes`."""
    courses = defaultdict(lambda: _Course.CONSTANT, {entry: _Course.STRAIGHT})
    for node in nodes:
        inputs = [courses[name] for name in node.sources]
        compares = node.op in (*COMPARISONS, "Min", "Max", "Clip")
        deciding = inputs if compares else inputs[:1] if node.op in KINKED else [_Course.CONSTANT]
        if _combined(deciding) == _Course.UNKNOWN:
            return False
        # Where a computed value equals another depends on its rounding.
        if node.op == "Equal" and any(courses[n] and n != entry for n in node.sources):
            return False
        courses[node.output] = _course(node.op, inputs)
    return True


def _sections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.outer(a, 1 - _SECTIONS) + np.outer(b, _SECTIONS)


def roots(
    switch: Callable[[np.ndarray], np.ndarray], grid: np.ndarray, breakpoints: Sequence[float]
) -> list[float] | None:
    """Where `switch` changes sign, given the earlier `breakpoints`. None if channels differ."""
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


def bent_arguments(node: Node) -> Sequence[str]:
    """The inputs of which the node is a smooth function, but no polynomial."""
    if node.op == "Div":
        return node.sources[1:]
    return (
        ()
        if node.op in (*_SUMS, *_CHOICES, *_STEPS, *_STRAIGHT, "Mul", "PRelu")
        else node.sources[:1]
    )


def minima(
    function: Callable[[np.ndarray], np.ndarray], grid: np.ndarray, values: np.ndarray
) -> list[float]:
    """The local minima of `function` that its `values` on `grid` give away, besides one at 0."""
    lowest = (values[1:-1] < values[:-2]) & (values[1:-1] < values[2:]) & (values[1:-1] > 0)
    (index,) = np.nonzero(lowest & (grid[1:-1] != 0))
    a, b, rows = grid[index], grid[index + 2], np.arange(index.size)
    for _ in range(6 if index.size else 0):
        points = _sections(a, b)
        least = function(points)[:, 1:-1].argmin(axis=1)
        a, b = points[rows, least], points[rows, least + 2]
    return ((a + b) / 2).tolist()
