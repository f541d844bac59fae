"""Evaluates a program in float64, with a running bound on the error of its FP32 kernel."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from trt_fancy_plugins.ops.region.lengths import domain, known_lengths
from trt_fancy_plugins.ops.region.program import Output, Port, Program
from trt_fancy_plugins.ops.region.steps import POINTWISE, STATISTICS

_ROUNDING = 2.0**-23
_SUMMING = 16 * _ROUNDING
_FUNCTION_ERRORS = {16: 4e-5, 32: 1e-6}
"""The relative error of math.cuh's functions in each of its tiers."""
_ARITHMETIC = ("+", "-", "*", "/", "neg", "abs", "max", "min", "clip", "relu", "square", "where")

_REDUCE: dict[str, Callable[..., np.ndarray]] = dict(
    zip(STATISTICS, (np.mean, np.sum, np.var, np.max, np.min), strict=True)
)
_OF_NOTHING = dict(zip(STATISTICS, (np.nan, 0, np.nan, -np.inf, np.inf), strict=True))


def _along_axes(program: Program, port: Port, array: np.ndarray, own: dict[int, int]) -> np.ndarray:
    """An input with one dimension for each of the program's axes."""
    for dim, start, _ in port.slices:
        array = array.take(range(start, start + program.fixed_length(port.dims[dim])), dim)
    array = array.reshape([own[axis] for axis in port.axes]).transpose(np.argsort(port.axes))
    return array.reshape([own.get(axis, 1) for axis in range(len(program.axes))]).astype(np.float64)


def _as_stored(out: Output, array: np.ndarray) -> np.ndarray:
    others = [axis for axis in range(array.ndim) if axis not in out.axes]
    shape = [math.prod(array.shape[axis] for axis in dim) for dim in out.dims]
    return array.transpose([*out.axes, *others]).reshape(shape)


def _pointwise(name: str, arguments: Sequence[Any]) -> np.ndarray:
    formula, names = POINTWISE[name]
    return formula.evaluate(dict(zip(names, arguments, strict=True)))


def _pointwise_error(name: str, given: list[Any], errors: list[Any], y: Any, bits: int) -> Any:
    """What the arguments' errors do to `y`, and the step's own."""
    error = _ROUNDING * np.abs(y)
    if name not in _ARITHMETIC:
        error = _FUNCTION_ERRORS[bits] * np.abs(y)
        errors = [
            e + 4 * _ROUNDING * np.abs(np.nan_to_num(x, posinf=0, neginf=0))
            for x, e in zip(given, errors, strict=True)
        ]
        errors[1:] = [e if np.ndim(x) else 0 for x, e in zip(given[1:], errors[1:], strict=True)]
    for at, step in enumerate(errors):
        if np.any(step):
            moved = ([*given[:at], given[at] + s, *given[at + 1 :]] for s in (step, -step))
            above, below = (np.abs(_pointwise(name, arguments) - y) for arguments in moved)
            error = error + np.nan_to_num(np.fmax(above, below))
    return error


def _statistic_error(name: str, x: np.ndarray, error: Any, y: Any, axes: tuple[int, ...]) -> Any:
    error = np.broadcast_to(error, x.shape)
    if name in ("largest", "smallest"):
        return error.max(axes, keepdims=True)
    if name != "variance":
        return _REDUCE[name](error + _SUMMING * np.abs(x), axes, keepdims=True)
    moved = np.sqrt(np.mean((error + _ROUNDING * np.abs(x)) ** 2, axes, keepdims=True))
    return moved * (2 * np.sqrt(y) + moved) + 4 * _SUMMING * y


def evaluate(
    program: Program, inputs: Sequence[np.ndarray], bits: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each output, and how far from it the kernel may be in that tier of math.cuh."""
    shapes = [array.shape for array in inputs]
    domain(program, shapes)
    given = zip(program.inputs, inputs, known_lengths(program, shapes), strict=False)
    values: list[Any] = [_along_axes(program, *each) for each in given]
    values += [np.float64(np.float32(number)) for number in program.numbers]
    errors: list[Any] = [0.0] * len(values)
    with np.errstate(all="ignore"):
        for name, arguments in program.steps:
            xs, es = [values[i] for i in arguments], [errors[i] for i in arguments]
            if name not in STATISTICS:
                values.append(_pointwise(name, xs))
                errors.append(_pointwise_error(name, xs, es, values[-1], bits))
            elif xs[0].size:
                values.append(_REDUCE[name](xs[0], program.reduced, keepdims=True))
                errors.append(_statistic_error(name, xs[0], es[0], values[-1], program.reduced))
            else:
                values.append(xs[0].sum(program.reduced, keepdims=True) + _OF_NOTHING[name])
                errors.append(0.0)
    for out in program.outputs:
        y, info = values[out.value], ml_dtypes.finfo(np.dtype(out.dtype))
        bound = errors[out.value] + float(info.eps) * np.abs(y) + float(info.smallest_subnormal)
        yield _as_stored(out, y), _as_stored(out, bound)
