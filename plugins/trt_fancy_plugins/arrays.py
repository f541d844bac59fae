"""The kernels as functions on torch, CuPy and pycuda arrays.

Every function takes `out=` (which may be an input) and `stream=`, and returns without waiting.
Remaining keywords are the activation's parameters: numbers, or arrays laid along `axis`.
"""

import math
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any

from trt_fancy_plugins import driver
from trt_fancy_plugins.activation import Saved
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.fields import decode, encode
from trt_fancy_plugins.interop import Borrowed, borrow, empty_like, stream_handle
from trt_fancy_plugins.launch import Launch
from trt_fancy_plugins.layout import View
from trt_fancy_plugins.op import PER_AXIS, Op

__all__ = ["activation", "apply", "batch_norm", "bias_act", "bias_act_grad"]

Axis = int | Sequence[int]


@lru_cache(maxsize=512)
def _launch(owner: tuple[int, int], fields: tuple[Any, ...], views: tuple[View, ...]) -> Launch:
    """`owner` is the thread and the context, neither of which may share a Launch."""
    return Launch(decode(dict(fields)), views[:-1], views[-1])


def _check_output(out: Borrowed, inputs: Sequence[Borrowed], shape: tuple[int, ...]) -> None:
    dtype = inputs[0].view.dtype
    if (out.view.shape, out.view.dtype) != (shape, dtype):
        raise FancyError(
            f"out is {out.view.dtype}{list(out.view.shape)}, but the result is "
            f"{dtype}{list(shape)}."
        )
    broadcast = any(n > 1 and s == 0 for n, s in zip(shape, out.view.strides, strict=True))
    if out.extent and (out.read_only or broadcast):
        raise FancyError("out is read-only or broadcast. Pass an array of its own.")
    for other in inputs:
        a, b = out.extent, other.extent
        overlaps = max(a.start, b.start) < min(a.stop, b.stop)
        if overlaps and (other.address, other.view) != (out.address, out.view):
            raise FancyError(
                "out overlaps an input without being that input. Pass a separate array."
            )


def apply(op: Op, *inputs: Any, out: Any = None, stream: Any = None) -> Any:
    """Runs any Op on its inputs, in the order of `op.input_names`."""
    if len(inputs) != len(op.input_names):
        raise FancyError(f"Pass these inputs: {', '.join(op.input_names)}.")
    handle = stream_handle(stream, inputs[0])
    borrowed = [borrow(n, array, handle) for n, array in zip(op.input_names, inputs, strict=True)]
    op.check_types([array.view.dtype for array in borrowed])
    shape = op.output_shape([array.view.shape for array in borrowed])
    out = empty_like(inputs[0], shape) if out is None else out
    result = borrow("out", out, handle)
    _check_output(result, borrowed, shape)
    if math.prod(shape) == 0:
        return out
    borrowed.append(result)
    driver.activate()
    key = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    devices = {driver.call("cuPointerGetAttribute", key, array.address) for array in borrowed}
    if len(devices) > 1:
        raise FancyError(f"The arrays are on GPUs {sorted(devices)}. Move them to one.")
    fields = tuple((k, tuple(v) if isinstance(v, list) else v) for k, v in encode(op).items())
    with driver.on_device(devices.pop()) as context:
        launch = _launch((threading.get_ident(), context), fields, tuple(a.view for a in borrowed))
        launch([array.address for array in borrowed], handle)
    return out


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
