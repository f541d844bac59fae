"""Activations, bias-act, batch norm and gradients on GPU arrays."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from trt_fancy_plugins.arrays.calling import Inputs, clamp_bounds, run
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas.activation import Saved
from trt_fancy_plugins.ops.pointwise.op import PER_AXIS, Op

Axis = int | Sequence[int]


def _op(terms: Inputs, axis: Axis, **attributes: Any) -> Op:
    axes = axis if isinstance(axis, tuple) else (axis,)
    if not all(isinstance(entry, int) for entry in axes):
        raise FancyError(f"axis is {axis!r}. Give a whole number, or several.")
    per_axis = terms["tensor_params"] or set(terms["operands"]) & set(PER_AXIS)
    return Op(axes=axes if per_axis else (), **terms, **attributes)


def _bias_act(terms: Inputs, act: str, axis: Axis, gain: float, clamp: Any) -> Op:
    return _op(terms, axis, activation=act, gain=gain, **clamp_bounds(clamp))


def _gradient(terms: Inputs, act: str, axis: Axis, gain: float, order: int, saved: Saved) -> Op:
    return _op(terms, axis, activation=act, gain=gain, order=order, saved=saved)


def _batch_norm(terms: Inputs, act: str, axis: Axis, epsilon: float) -> Op:
    return _op(terms, axis, activation=act, epsilon=epsilon)


def activation(
    x: Any, act: str, *, axis: Axis = 1, out: Any = None, stream: Any = None, **params: Any
) -> Any:
    """f(x)

    Args:
        x: The input, in any layout.
        act: The name of the activation f.
        axis: The axis of x, or the axes, along which array parameters lie.
        out: Where to put the result. It may be an input. By default, a new array.
        stream: Where to launch. By default, the current stream of the library that owns x.
        **params: The parameters of f: numbers, or arrays along `axis`.
    """
    return run(_bias_act, (act, axis, 1.0, math.inf), x, {}, params, out, stream)


def bias_act(
    x: Any,
    bias: Any = None,
    act: str = "linear",
    *,
    axis: Axis = 1,
    scale: Any = None,
    addend: Any = None,
    gate: Any = None,
    gain: float = 1.0,
    clamp: float | tuple[float, float] | None = math.inf,
    params: Mapping[str, Any] | None = None,
    out: Any = None,
    stream: Any = None,
    **more: Any,
) -> Any:
    """clamp(gain * f(x * scale + bias + addend) * gate).

    Args:
        x: The input, in any layout.
        bias: A term along `axis`.
        act: The name of the activation f.
        axis: The axis of x, or the axes, along which bias, scale and array parameters lie.
        scale: A factor along `axis`.
        addend: A term that broadcasts against x, such as noise or a residual.
        gate: A factor that broadcasts against x.
        gain: The factor on f.
        clamp: (least, greatest), or one number c for [-c, c].
        params: Parameters of f whose names clash with an argument, such as hard_swish's `scale`.
        out: Where to put the result. It may be an input. By default, a new array.
        stream: Where to launch. By default, the current stream of the library that owns x.
        **more: The other parameters of f: numbers, or arrays along `axis`.
    """
    operands = {"scale": scale, "bias": bias, "addend": addend, "gate": gate}
    params = {**params, **more} if params else more
    return run(_bias_act, (act, axis, gain, clamp), x, operands, params, out, stream)


def bias_act_grad(
    grad: Any,
    ref: Any,
    bias: Any = None,
    act: str = "linear",
    *,
    order: int = 1,
    saved: Saved = "input",
    axis: Axis = 1,
    gain: float = 1.0,
    out: Any = None,
    stream: Any = None,
    **params: Any,
) -> Any:
    """grad * gain * f'(x + bias), or f'' for order 2.

    Args:
        grad: The incoming gradient.
        ref: What the forward pass saved: x, or its output.
        bias: The forward pass's bias, along `axis`. Only with a saved input.
        act: The name of the activation f.
        order: Which derivative: 1 or 2.
        saved: Whether `ref` is the "input" or the "output".
        axis: The axis, or the axes, along which bias and array parameters lie.
        gain: The forward pass's gain.
        out: Where to put the result. It may be an input. By default, a new array.
        stream: Where to launch. By default, the current stream of the library that owns ref.
        **params: The parameters of f: numbers, or arrays along `axis`.
    """
    operands = {"bias": bias, "grad": grad}
    return run(_gradient, (act, axis, gain, order, saved), ref, operands, params, out, stream)


def batch_norm(
    x: Any,
    mean: Any,
    variance: Any,
    gamma: Any = None,
    beta: Any = None,
    act: str = "linear",
    *,
    epsilon: float = 1e-5,
    axis: Axis = 1,
    params: Mapping[str, Any] | None = None,
    out: Any = None,
    stream: Any = None,
    **more: Any,
) -> Any:
    """f((x - mean) / sqrt(variance + epsilon) * gamma + beta)

    Args:
        x: The input, in any layout.
        mean: The running mean, along `axis`.
        variance: The running variance, likewise.
        gamma: The factor, likewise.
        beta: The term, likewise.
        act: The name of the activation f.
        epsilon: What is added to the variance.
        axis: The axis of x, or the axes, that the statistics vary along.
        params: Parameters of f whose names clash with an argument, such as swish's `beta`.
        out: Where to put the result. It may be an input. By default, a new array.
        stream: Where to launch. By default, the current stream of the library that owns x.
        **more: The other parameters of f: numbers, or arrays along `axis`.
    """
    operands = {"mean": mean, "variance": variance, "gamma": gamma, "beta": beta}
    params = {**params, **more} if params else more
    return run(_batch_norm, (act, axis, epsilon), x, operands, params, out, stream)
