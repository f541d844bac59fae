"""Loads kernels and launches them on a given stream."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, lcm
from operator import mod
from typing import Any

from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.compiler import kernel_image
from trt_fancy_plugins.gpu.source import ENTRY, Source

_functions: dict[tuple[int, Source], Any] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Launch:
    """One kernel on a one-dimensional grid.

    params: its argument. It starts with a 64-bit slot for each of the plan's addresses.
    early: it may start while the kernel before it in the stream still runs. It must then follow
        the rules in overlap.cuh.
    """

    source: Source
    blocks: int
    threads: int
    params: bytes
    early: bool = False


@dataclass(frozen=True)
class Plan:
    """The launches that compute an operator at one set of shapes, in order.

    alignments: what each address must be a multiple of, in bytes. The addresses are the inputs',
        the outputs' and, if the operator needs one, the workspace's.
    borrowed: pairs of indices into those addresses. An empty tensor, the first, is given the
        second's address, because a kernel may load from it before it masks the result.
    """

    launches: tuple[Launch, ...] = ()
    alignments: tuple[int, ...] = ()
    borrowed: tuple[tuple[int, int], ...] = ()

    def addresses(self, given: Sequence[int]) -> list[int]:
        """Returns the kernel's address slots, from those of the tensors and the workspace."""
        lenders = dict(self.borrowed)
        return [given[lenders.get(slot, slot)] for slot in range(len(self.alignments))]


def load_kernel(source: Source) -> Any:
    """Loads the kernel into the current context, where it stays until the process ends."""
    key = (driver.activate(), source)
    if key not in _functions:
        image = kernel_image(source, driver.current_gpu().architecture)
        with _lock:
            if key not in _functions:
                module = driver.call("cuModuleLoadData", image)
                _functions[key] = driver.call("cuModuleGetFunction", module, ENTRY.encode())
    return _functions[key]


def _can_start_early(kernel: Any) -> bool:
    """Whether the kernel waits for its predecessor by itself. Code for before Hopper cannot."""
    target = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_PTX_VERSION
    return bool(driver.call("cuFuncGetAttribute", target, kernel) >= 90)


class _Loaded:
    """A launch, packed as the driver wants it. Packing on each call would triple its cost."""

    def __init__(self, launch: Launch) -> None:
        api = driver.api()
        self.kernel = load_kernel(launch.source)
        self.config = config = api.CUlaunchConfig()
        config.hStream = self.stream = 0
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        if launch.early and _can_start_early(self.kernel):
            early = api.CUlaunchAttribute()
            early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        self.buffer = ctypes.create_string_buffer(launch.params, len(launch.params))
        self._table = ctypes.c_void_p(ctypes.addressof(self.buffer))
        self.address = ctypes.addressof(self._table)


class Launcher:
    """Launches a plan at given addresses, on a given stream. It is not thread-safe.

    The plan `unaligned` runs when the addresses lack the alignment that `aligned` needs.
    """

    def __init__(self, aligned: Plan, unaligned: Plan) -> None:
        self._alignments, self._widest = aligned.alignments, lcm(*aligned.alignments)
        self._plan = aligned
        self._aligned, self._unaligned = (
            [_Loaded(launch) for launch in plan.launches] for plan in (aligned, unaligned)
        )
        self._write_addresses = struct.Struct(f"{len(self._alignments)}Q").pack_into
        self._launch = driver.api().cuLaunchKernelEx

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        """Only launches, so a CUDA graph can capture it. An unneeded workspace is ignored."""
        if len(addresses) > len(self._alignments):
            addresses = addresses[: len(self._alignments)]
        if self._plan.borrowed:
            addresses = self._plan.addresses(addresses)
        aligned = gcd(self._widest, *addresses) == self._widest  # the usual case, and quick to see
        aligned = aligned or not any(map(mod, addresses, self._alignments))
        for call in self._aligned if aligned else self._unaligned:
            self._write_addresses(call.buffer, 0, *addresses)
            if stream != call.stream:
                call.config.hStream = call.stream = stream
            (status,) = self._launch(call.config, call.kernel, call.address, 0)
            if status:
                raise driver.failure("cuLaunchKernelEx", status)
