"""Runs an operator on other libraries' GPU arrays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.interop import Borrowed, borrow, stream_handle, wait
from trt_fancy_plugins.gpu.launch import Launcher
from trt_fancy_plugins.gpu.libraries import Allocator, library_of
from trt_fancy_plugins.gpu.view import Shape, View
from trt_fancy_plugins.ops.operator import BaseOperator, Operator

_MAX_CACHED = 256
"""How many prepared launches an operator caches."""


@dataclass(frozen=True, slots=True)
class _Prepared:
    """All that a call needs except its addresses and its stream. The last array is the output."""

    launch: Callable[[list[int], int], None]
    context: int
    views: tuple[View, ...]
    byte_ranges: tuple[tuple[int, int], ...]
    allocate: Allocator


def _with_workspace(launcher: Launcher, nbytes: int, addresses: list[int], stream: int) -> None:
    workspace = int(driver.call("cuMemAllocAsync", nbytes, stream))
    try:
        launcher([*addresses, workspace], stream)
    finally:
        driver.call("cuMemFreeAsync", workspace, stream)


def _check_output(out: Borrowed, dtype: str, shape: Shape) -> None:
    if (out.view.shape, out.view.dtype) != (shape, dtype):
        raise FancyError(
            f"out is {out.view.dtype}{list(out.view.shape)}, but the result is "
            f"{dtype}{list(shape)}."
        )
    broadcast = any(n > 1 and s == 0 for n, s in zip(shape, out.view.strides, strict=True))
    if math.prod(shape) and (out.read_only or broadcast):
        raise FancyError("out is read-only or broadcast. Pass an array of its own.")


class Launches:
    """An operator, with a cached launch for each set of shapes, types and strides that it has met.

    A call on torch's or CuPy's current stream, with arrays laid out as in an earlier call, repeats
    none of that call's checks but the one for overlap.
    """

    def __init__(self, op: BaseOperator) -> None:
        if not isinstance(op, Operator):
            raise FancyError(f"{op.plugin_name} runs only in a model. Pass another operator.")
        self.op = op
        self._prepared: dict[Any, _Prepared] = {}

    def run(self, inputs: Sequence[Any], out: Any = None, stream: Any = None) -> Any:
        x = inputs[0]
        library = library_of(x)
        layouts = library.layouts(inputs if out is None else [*inputs, out])
        # Threads may not share a Launcher.
        key = layouts and (get_ident(), layouts)
        if (prepared := self._prepared.get(key)) and driver.context() == prepared.context:
            handle = library.current_stream(x)
            if stream is None or stream_handle(stream, x) == handle:
                result = prepared.allocate(x) if out is None else out
                addresses = [*map(library.address, inputs), library.address(result)]
                if out is not None:
                    self._check_overlap(prepared, addresses)
                prepared.launch(addresses, handle)
                return result
        return self._run_checked(inputs, out, stream_handle(stream, x), key)

    def _check_overlap(self, prepared: _Prepared, addresses: Sequence[int]) -> None:
        at, (low, high) = addresses[-1], prepared.byte_ranges[-1]
        for position, address in enumerate(addresses[:-1]):
            start, stop = prepared.byte_ranges[position]
            if address + start < at + high and at + low < address + stop:
                if not self.op.IN_PLACE:
                    raise FancyError(
                        "This operator cannot work in place. Pass a separate array as out."
                    )
                if (address, prepared.views[position]) != (at, prepared.views[-1]):
                    raise FancyError(
                        "out overlaps an input without being that input. Pass a separate array."
                    )

    def _run_checked(self, inputs: Sequence[Any], out: Any, stream: int, key: Any) -> Any:
        op, x = self.op, inputs[0]
        arrays = [borrow(n, array, stream) for n, array in zip(op.input_names, inputs, strict=True)]
        op.check_types([array.view.dtype for array in arrays])
        shapes = [array.view.shape for array in arrays]
        shape = op.output_shape(shapes)
        allocate = library_of(x).allocator(x, shape)
        out = allocate(x) if out is None else out
        arrays.append(borrow("out", out, stream))
        _check_output(arrays[-1], arrays[0].view.dtype, shape)
        if math.prod(shape) == 0:
            return out
        driver.activate()
        if len(devices := {array.device for array in arrays}) > 1:
            raise FancyError(f"The arrays are on GPUs {sorted(devices)}. Move them to one.")
        views = tuple(array.view for array in arrays)
        with driver.on_device(devices.pop()) as context:
            exact = (get_ident(), context, views, type(x))
            if not (prepared := self._prepared.get(exact)):
                launcher, nbytes = op.launcher(views[:-1], views[-1]), op.workspace(shapes)
                launch = partial(_with_workspace, launcher, nbytes) if nbytes else launcher.__call__
                byte_ranges = tuple(array.reach for array in arrays)
                prepared = _Prepared(launch, context, views, byte_ranges, allocate)
            if len(self._prepared) >= _MAX_CACHED:
                self._prepared.clear()
            self._prepared |= dict.fromkeys(filter(None, (exact, key)), prepared)
            addresses = [array.address for array in arrays]
            self._check_overlap(prepared, addresses)
            prepared.launch(addresses, stream)
            pooled = [array for array in (*inputs, out) if library_of(array).RECYCLES]
            for owner in {stream_handle(None, array) for array in pooled}:
                wait(owner, stream)
        return out
