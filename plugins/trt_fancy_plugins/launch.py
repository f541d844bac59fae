"""Loads kernels and launches them on a given stream."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from operator import mod
from typing import Any

from trt_fancy_plugins import driver
from trt_fancy_plugins.compiler import kernel_image
from trt_fancy_plugins.layout import Plan, View, plan_launch
from trt_fancy_plugins.op import Op
from trt_fancy_plugins.source import THREADS, kernel_source

_functions: dict[tuple[int, str], Any] = {}
_lock = threading.Lock()


def load_kernel(source: str) -> Any:
    """The kernel in the current context. Modules stay loaded for the life of the process."""
    key = (driver.activate(), source)
    if key not in _functions:
        image = kernel_image(source, driver.current_gpu().architecture)
        with _lock:
            if key not in _functions:
                module = driver.call("cuModuleLoadData", image)
                _functions[key] = driver.call("cuModuleGetFunction", module, b"fancy_kernel")
    return _functions[key]


class _Arguments:
    """A plan, packed as the driver wants it. Packing on each call would triple a launch's cost."""

    def __init__(self, plan: Plan) -> None:
        self.blocks = plan.blocks
        self.buffer = ctypes.create_string_buffer(plan.params, len(plan.params))
        self._table = ctypes.c_void_p(ctypes.addressof(self.buffer))
        self.address = ctypes.addressof(self._table)


class Launch:
    """Everything about a launch but its addresses and stream. One thread at a time may call it."""

    def __init__(self, op: Op, inputs: Sequence[View], output: View) -> None:
        self._function = load_kernel(kernel_source(op, [view.dtype for view in inputs]))
        plan = plan_launch(op, inputs, output)
        self._alignments = plan.alignments
        self._aligned = _Arguments(plan)
        self._unaligned = _Arguments(plan_launch(op, inputs, output, vectorise=False))
        self._write_addresses = struct.Struct(f"{len(inputs) + 1}Q").pack_into
        self._launch = driver.api().cuLaunchKernel

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        """`addresses` are the inputs', then the output's.

        This only launches, so it can be captured.
        """
        call = self._unaligned if any(map(mod, addresses, self._alignments)) else self._aligned
        if call.blocks:
            self._write_addresses(call.buffer, 0, *addresses)
            (status,) = self._launch(
                self._function, call.blocks, 1, 1, THREADS, 1, 1, 0, stream, call.address, 0
            )
            if status:
                raise driver.failure("cuLaunchKernel", status)
