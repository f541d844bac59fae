"""Reads other libraries' GPU arrays through `__cuda_array_interface__` or DLPack."""

import ctypes
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.view import ITEMSIZE, Shape, View

_LEGACY_STREAM = 1
_DLPACK_CUDA = (2, 13)
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Borrowed:
    view: View
    address: int
    owner: Any
    read_only: bool = False

    @property
    def extent(self) -> range:
        """The addresses between its first byte and its last."""
        if 0 in self.view.shape:
            return range(0)
        size = ITEMSIZE[self.view.dtype]
        reach = [
            (n - 1) * s * size for n, s in zip(self.view.shape, self.view.strides, strict=True)
        ]
        low, high = sum(min(r, 0) for r in reach), sum(max(r, 0) for r in reach)
        return range(self.address + low, self.address + high + size)


def _is(array: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(array, getattr(sys.modules[module], name))


def _view(name: str, dtype: str, shape: Shape, strides: Shape | None) -> View:
    if dtype not in ITEMSIZE:
        raise FancyError(f"{name} is {dtype}. Cast it to one of {', '.join(ITEMSIZE)}.")
    return View.linear(dtype, shape) if strides is None else View(dtype, shape, strides)


def _wait(stream: int, producer: int) -> None:
    event = driver.call("cuEventCreate", driver.api().CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
    driver.call("cuEventRecord", event, producer)
    driver.call("cuStreamWaitEvent", stream, event, 0)
    driver.call("cuEventDestroy", event)


def borrow(name: str, array: Any, stream: int) -> Borrowed:
    """Describes `array`, and orders work on `stream` after the work that produces it."""
    if _is(array, "torch", "Tensor"):
        array = array.detach()
    # DLPack comes first because only it can describe BF16.
    if hasattr(array, "__dlpack__") and array.__dlpack_device__()[0] in _DLPACK_CUDA:
        capsule = array.__dlpack__(stream=stream or _LEGACY_STREAM)
        tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        dtype = f"{_DLPACK_KINDS.get(tensor.code, 'an unsupported type of width ')}{tensor.bits}"
        strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
        view = _view(name, dtype, tuple(tensor.shape[: tensor.ndim]), strides)
        return Borrowed(view, tensor.data + tensor.byte_offset, capsule)
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        raise FancyError(
            f"{name} is not a GPU array (it is a {type(array).__name__}). "
            "Move it to the GPU with torch, CuPy or pycuda."
        )
    element = np.dtype(interface["typestr"])
    steps = interface.get("strides")
    if steps and any(step % element.itemsize for step in steps):
        raise FancyError(f"The strides of {name} are not whole elements. Make a contiguous copy.")
    strides = tuple(step // element.itemsize for step in steps) if steps else None
    if (producer := interface.get("stream")) and producer != (stream or _LEGACY_STREAM):
        _wait(stream, producer)
    address, read_only = interface["data"]
    view = _view(name, element.name, tuple(interface["shape"]), strides)
    return Borrowed(view, address or 0, array, read_only)


def stream_handle(stream: Any, array: Any) -> int:
    """The handle of `stream`; by default, of the current stream of the library that
    owns `array`."""
    if stream is None:
        if _is(array, "torch", "Tensor") and array.is_cuda:
            stream = sys.modules["torch"].cuda.current_stream(array.device)
        elif _is(array, "cupy", "ndarray"):
            stream = sys.modules["cupy"].cuda.get_current_stream(array.device.id)
        else:
            stream = getattr(array, "__cuda_array_interface__", {}).get("stream") or 0
    for attribute in ("cuda_stream", "ptr", "handle"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    return int(stream)


def empty_like(array: Any, shape: Shape) -> Any:
    """A new array from the library that owns `array`, in the same layout where the shape allows."""
    same = tuple(array.shape) == shape if hasattr(array, "shape") else False
    if _is(array, "torch", "Tensor"):
        if same:
            return sys.modules["torch"].empty_like(array)
        if array.ndim == len(shape) > 2 and array.stride(1) == 1 < array.shape[1]:  # channels-last
            return array.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1)
        return array.new_empty(shape)
    if _is(array, "cupy", "ndarray"):
        with array.device:
            return sys.modules["cupy"].empty_like(array, shape=shape)
    if _is(array, "pycuda.gpuarray", "GPUArray"):
        return sys.modules["pycuda.gpuarray"].empty(shape, array.dtype)
    raise FancyError(f"Cannot allocate a result like a {type(array).__name__}. Pass out=.")
