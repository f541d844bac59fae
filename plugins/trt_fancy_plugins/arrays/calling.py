"""Runs an operator on other libraries' GPU arrays."""

import math
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.interop import Borrowed, borrow, empty_like, stream_handle
from trt_fancy_plugins.gpu.launch import Launcher
from trt_fancy_plugins.gpu.view import View
from trt_fancy_plugins.ops.fields import decode, encode
from trt_fancy_plugins.ops.operator import Operator


@lru_cache(maxsize=512)
def _launcher(
    owner: tuple[int, int], plugin: str, fields: tuple[Any, ...], views: tuple[View, ...]
) -> Launcher:
    """`owner` is the thread and the context, neither of which may share a Launcher."""
    return decode(plugin, dict(fields)).launcher(views[:-1], views[-1])


def _check_output(
    op: Operator, out: Borrowed, inputs: Sequence[Borrowed], shape: tuple[int, ...]
) -> None:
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
        if overlaps and not op.IN_PLACE:
            raise FancyError("This operator cannot work in place. Pass a separate array as out.")
        if overlaps and (other.address, other.view) != (out.address, out.view):
            raise FancyError(
                "out overlaps an input without being that input. Pass a separate array."
            )


def apply(op: Operator, *inputs: Any, out: Any = None, stream: Any = None) -> Any:
    """Runs any operator.

    Args:
        op: What to compute: an `Op`, a `FilteredOp` or a `Norm`.
        *inputs: Its arrays, in the order of `op.input_names`.
        out: Where to put the result. By default, a new array like the first input.
        stream: Where to launch. By default, the current stream of that input's library.
    """
    if len(inputs) != len(op.input_names):
        raise FancyError(f"Pass these inputs: {', '.join(op.input_names)}.")
    handle = stream_handle(stream, inputs[0])
    borrowed = [borrow(n, array, handle) for n, array in zip(op.input_names, inputs, strict=True)]
    op.check_types([array.view.dtype for array in borrowed])
    shape = op.output_shape([array.view.shape for array in borrowed])
    out = empty_like(inputs[0], shape) if out is None else out
    result = borrow("out", out, handle)
    _check_output(op, result, borrowed, shape)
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
        views = tuple(array.view for array in borrowed)
        launch = _launcher((threading.get_ident(), context), op.plugin_name, fields, views)
        addresses = [array.address for array in borrowed]
        if nbytes := op.workspace([view.shape for view in views[:-1]]):
            addresses.append(int(driver.call("cuMemAllocAsync", nbytes, handle)))
        try:
            launch(addresses, handle)
        finally:
            if nbytes:
                driver.call("cuMemFreeAsync", addresses[-1], handle)
    return out


def split_terms(
    operands: Mapping[str, Any], params: Mapping[str, Any]
) -> tuple[dict[str, Any], list[Any]]:
    """The attributes of a FusedOperator that name these terms, and its inputs after x.

    An operand that is None is absent. A parameter is a number or an array.
    """
    present = {name: array for name, array in operands.items() if array is not None}
    tensors = {name: value for name, value in params.items() if not isinstance(value, Real)}
    attributes = {
        "params": {name: value for name, value in params.items() if name not in tensors},
        "operands": tuple(present),
        "tensor_params": tuple(tensors),
    }
    return attributes, [*present.values(), *tensors.values()]


def clamp_bounds(clamp: float | tuple[float, float]) -> dict[str, Any]:
    """The attributes for (least, greatest), or for one number c that means [-c, c]."""
    least, greatest = clamp if isinstance(clamp, Sequence) else (-clamp, clamp)
    return {"clamp_min": least, "clamp_max": greatest}
