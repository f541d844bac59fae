"""Activations, bias-act, batch norm and gradients on GPU arrays."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from trt_fancy_plugins.arrays.calling import apply
from trt_fancy_plugins.formulas.activation import Saved
from trt_fancy_plugins.ops.pointwise.op import PER_AXIS, Op

Axis = int | Sequence[int]


def _call(
    x: Any,
    operands: Mapping[str, Any],
    params: Mapping[str, Any],
    axis: Axis,
    out: Any,
    stream: Any,
    **attributes: Any,
) -> Any:
    present = {name: array for name, array in operands.items() if array is not None}
    tensors = {name: value for name, value in params.items() if not isinstance(value, Real)}
    axes = (axis,) if isinstance(axis, int) else tuple(axis)
    op = Op(
        params={name: value for name, value in params.items() if name not in tensors},
        operands=tuple(present),
        tensor_params=tuple(tensors),
        axes=axes if tensors or present.keys() & set(PER_AXIS) else (),
        **attributes,
    )
    return apply(op, x, *present.values(), *tensors.values(), out=out, stream=stream)


def activation(
    x: Any, act: str, *, axis: Axis = 1, out: Any = None, stream: Any = None, **params: Any
) -> Any:
    """f(x)"""
    return _call(x, {}, params, axis, out, stream, activation=act)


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
    clamp: float | tuple[float, float] = math.inf,
    params: Mapping[str, Any] | None = None,
    out: Any = None,
    stream: Any = None,
    **more: Any,
) -> Any:
    """clamp(gain * f(x * scale + bias + addend) * gate). One number c clamps to [-c, c].

    `params` holds parameters whose names clash with an argument, such as hard_swish's `scale`.
    """
    lo, hi = clamp if isinstance(clamp, Sequence) else (-clamp, clamp)
    operands = {"scale": scale, "bias": bias, "addend": addend, "gate": gate}
    attributes = {"activation": act, "gain": gain, "clamp_min": lo, "clamp_max": hi}
    return _call(x, operands, {**(params or {}), **more}, axis, out, stream, **attributes)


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
    """grad * gain * f'(x + bias), or f'' for order 2. `ref` is x, or the forward output."""
    attributes = {"activation": act, "gain": gain, "order": order, "saved": saved}
    return _call(ref, {"bias": bias, "grad": grad}, params, axis, out, stream, **attributes)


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
    """f((x - mean) / sqrt(variance + epsilon) * gamma + beta), with statistics along `axis`.

    `params` holds parameters whose names clash with an argument, such as swish's `beta`.
    """
    operands = {"mean": mean, "variance": variance, "gamma": gamma, "beta": beta}
    attributes = {"activation": act, "epsilon": epsilon}
    return _call(x, operands, {**(params or {}), **more}, axis, out, stream, **attributes)
