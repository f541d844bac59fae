"""Recognises an activation by what a subgraph computes, however it is decomposed.

Each guess derives an activation's parameters from the subgraph's function. A guess is accepted only
if it reproduces the function at every probe, to within the rounding of the subgraph's constants.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trt_fancy.families.pointwise.function import PointwiseFunction
from trt_fancy.graph.ops.elementwise import Match, clip_match
from trt_fancy_plugins.formulas.registry import activations, get_activation, is_built_in

MAX_CHANNELS = 1 << 15
_COARSE = np.array([-7.3, -2.9, -1.1, -0.37, 0.23, 0.81, 1.7, 3.7, 8.9])
_FAR = 1e25
_NOT_BY_DEFAULTS = ("linear", "clip", "pow", "floor", "ceil")


def _with_defaults(target: PointwiseFunction) -> Iterator[Match]:
    for activation in activations().values():
        if not activation.per_channel and activation.name not in _NOT_BY_DEFAULTS:
            yield Match(activation.name)


def _from_values(target: PointwiseFunction) -> Iterator[Match]:
    """Guesses activations whose parameters, which may be per-channel, follow from a few values."""
    left, minus, zero, one, two = target([-_FAR, -1, 0, 1, 2])
    rise = one - zero
    yield Match("prelu" if target.per_channel else "leaky_relu", {"alpha": (zero - minus) / rise})
    depth = (zero - left) / rise
    yield Match("elu", {"alpha": depth})
    yield Match("celu", {"alpha": depth})
    for slope, _ in target.lines:
        for factor in (1, -1, 2, -2):  # sigmoid(z), 1 / (1 + exp(-z)), and the tanh forms
            yield Match("swish", {"beta": slope * factor})
        probe = np.array([[1.0]]) / np.where(slope == 0, 1, slope)
        for a in (slope, slope / 2):  # sin(ax)^2, and (1 - cos(2ax)) / 2
            bump = np.sin(a * probe) ** 2
            c = (target(probe) - probe - zero) / np.where(bump == 0, 1, bump)
            yield Match("snake", {"a": a, "c": c[0]})
    if any(node.op in ("Sin", "Cos") for node in target.nodes):
        yield Match("snake", {"a": np.ones(1), "c": (rise - 1) / math.sin(1) ** 2})
    if not target.per_channel:
        yield Match("pow", {"factor": np.round(np.log2(two / one), 7)})


def _from_breakpoints(target: PointwiseFunction) -> Iterator[Match]:
    points = (target.breakpoints or [])[:4]
    for point in points:
        yield Match("thresholded_relu", {"alpha": point})
        yield clip_match(point, math.inf)
        yield clip_match(-math.inf, point)
    for lo, hi in itertools.combinations(points, 2):
        yield clip_match(lo, hi)
        yield Match("hard_swish", {"offset": -lo, "threshold": hi - lo, "scale": hi - lo})


def _from_constants(target: PointwiseFunction) -> Iterator[Match]:
    """Guesses the user's activations, trying the subgraph's constants as their parameters."""
    pool = [*target.numbers, *(1 / n for n in target.numbers if n), *(-n for n in target.numbers)]
    for name, activation in activations().items():
        if (params := activation.params) and not is_built_in(activation):
            choices = itertools.product(*([default, *pool] for default in params.values()))
            for values in itertools.islice(choices, 2000):
                yield Match(name, dict(zip(params, values, strict=True)))


def _rescaled(target: PointwiseFunction) -> Iterator[Match]:
    """Guesses activations of a multiple of x, as in 1 / (1 + exp(x)) or u * (1 + erf(u))."""
    yield Match("gelu", pre_gain=math.sqrt(2))
    for slope in dict.fromkeys(abs(float(slope[0])) for slope, _ in target.lines):
        for name in ("sigmoid", "softplus", "softsign", "elu"):
            yield from (Match(name, pre_gain=s) for s in (slope, -slope) if s != 1)
        yield from (Match("tanh", pre_gain=s) for s in (slope, slope / 2) if s != 1)


def _values(guess: Match, x: np.ndarray) -> np.ndarray:
    activation = get_activation(guess.activation)
    values = {**activation.params, **guess.params, "x": guess.pre_gain * x[:, None]}
    return activation.formula().evaluate(values)


def _fit(target: PointwiseFunction, guess: Match, coarse: np.ndarray) -> tuple[float, float] | None:
    """Returns the gain and offset that make the guess equal `target`, if there are any."""
    f = _values(guess, _COARSE)
    usable = np.isfinite(coarse[:, 0])
    f0, g0 = f[usable, 0], coarse[usable, 0]
    low, high = f0.argmin(), f0.argmax()
    gain = float((g0[high] - g0[low]) / (f0[high] - f0[low]))
    offset = float(g0[low] - gain * f0[low])
    if not gain or not np.abs(gain * f0 + offset - g0).max() <= 0.02 * np.abs(g0 - offset).max():
        return None
    y, overflowed = target.samples
    f = _values(guess, target.probes)
    # Forms such as 1 + erf(x) cancel in float64 too, in proportion to the terms involved.
    noise = 1e-14 * abs(gain) * np.maximum(1, np.abs(target.probes))[:, None]
    noise[target.probes == 0] = 0  # where an epsilon, however small, shows
    tolerance = 1e-9 * np.abs(np.nan_to_num(y, posinf=0, neginf=0)) + target.uncertainty + noise
    at_zero = float(target([0.0])[0, 0] - gain * _values(guess, np.zeros(1))[0, 0])
    short = float(f"{gain:.2g}")
    for a, b in ((short, 0.0), (short, round(offset, 2)), (gain, 0.0), (gain, at_zero)):
        fitted = a * f + b
        close = (np.abs(fitted - y) <= tolerance) | (fitted == y) | (np.isnan(fitted) & np.isnan(y))
        if (close | overflowed).all():
            return a, b
    return None


def _shaped(value: Any, target: PointwiseFunction) -> float | np.ndarray:
    if not target.per_channel:
        return float(np.ravel(value)[0])
    return np.broadcast_to(np.ravel(value), math.prod(target.shape)).reshape(target.shape)


def identify(target: PointwiseFunction) -> Match | None:
    if not 0 < math.prod(target.shape) <= MAX_CHANNELS:
        return None
    # Only a parameter tensor carries the shape of per-channel constants into the result.
    sources = [_with_defaults, _from_values, _from_breakpoints, _from_constants, _rescaled]
    shifted = None  # a last resort: 1 - sigmoid(x) cancels where sigmoid(-x) does not
    with np.errstate(all="ignore"):
        coarse = target(_COARSE)
        if np.isfinite(coarse[:, 0]).sum() < 3 or target.breakpoints is None:
            return None
        for source in [_from_values] if target.per_channel else sources:
            for guess in source(target):
                if any(np.isnan(np.asarray(value, float)).any() for value in guess.params.values()):
                    continue
                if fit := _fit(target, guess, coarse):
                    params = {name: _shaped(value, target) for name, value in guess.params.items()}
                    match = Match(guess.activation, dict(params), guess.pre_gain, *fit)
                    if not match.offset:
                        return match
                    shifted = shifted or match
    return shifted
