"""Reads other libraries' GPU arrays through `__cuda_array_interface__` or DLPack."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.libraries import Torch, library_of
from trt_fancy_plugins.gpu.view import Shape, View

_LEGACY_STREAM = 1
_DLPACK_CUDA = (2, 13)
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}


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
    """An array's memory. It stays valid for as long as `owner` is kept."""

    view: View
    itemsize: int
    address: int
    owner: Any
    read_only: bool = False

    @property
    def reach(self) -> tuple[int, int]:
        """The byte offsets, from `address`, at which the array's memory starts and stops."""
        if 0 in self.view.shape:
            return 0, 0
        steps = [(n - 1) * s for n, s in zip(self.view.shape, self.view.strides, strict=True)]
        low, high = sum(min(s, 0) for s in steps), sum(max(s, 0) for s in steps)
        return low * self.itemsize, (high + 1) * self.itemsize

    @property
    def contiguous(self) -> bool:
        shape = self.view.shape
        axes = zip(shape, self.view.strides, View.linear("", shape).strides, strict=True)
        return 0 in shape or all(n == 1 or stride == wanted for n, stride, wanted in axes)

    @property
    def device(self) -> int:
        """The index of its GPU. An empty array has none."""
        key = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return driver.call("cuPointerGetAttribute", key, self.address)


def _view(dtype: str, shape: Shape, strides: Shape | None) -> View:
    return View.linear(dtype, shape) if strides is None else View(dtype, shape, strides)


def wait(stream: int, producer: int) -> None:
    """Orders later work on `stream` after what `producer` has so far. The host does not wait."""
    if (stream or _LEGACY_STREAM) != (producer or _LEGACY_STREAM):
        flags = driver.api().CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        event = driver.call("cuEventCreate", flags)
        driver.call("cuEventRecord", event, producer)
        driver.call("cuStreamWaitEvent", stream, event, 0)
        driver.call("cuEventDestroy", event)


def _has_dlpack(array: Any) -> bool:
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_CUDA


def is_on_gpu(array: Any) -> bool:
    if type(array) is np.ndarray:
        return False
    if isinstance(library_of(array), Torch):
        return bool(array.is_cuda)
    return _has_dlpack(array) or hasattr(array, "__cuda_array_interface__")


def _from_torch(name: str, tensor: Any, stream: int) -> Borrowed:
    """Reads a torch tensor's attributes, which is several times quicker than DLPack."""
    if str(tensor.layout) != "torch.strided" or tensor.is_neg():
        raise FancyError(f"{name} is sparse, or a negated view. Make a dense copy.")
    if (producer := library_of(tensor).current_stream(tensor)) != stream:
        with driver.on_device(tensor.get_device()):
            wait(stream, producer)
    view = View(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.stride())
    return Borrowed(view, tensor.element_size(), tensor.data_ptr(), tensor)


def _from_dlpack(array: Any, stream: int) -> Borrowed:
    capsule = array.__dlpack__(stream=stream or _LEGACY_STREAM)
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    kind = _DLPACK_KINDS.get(tensor.code, "an unsupported type of width ")
    dtype = kind if kind == "bool" else f"{kind}{tensor.bits}"
    itemsize, strides = max(tensor.bits // 8, 1), None
    if tensor.strides:  # CuPy divides a negative step in bytes as if it had no sign
        steps = (ctypes.c_int64(n * itemsize).value for n in tensor.strides[: tensor.ndim])
        strides = tuple(step // itemsize for step in steps)
    view = _view(dtype, tuple(tensor.shape[: tensor.ndim]), strides)
    return Borrowed(view, itemsize, tensor.data + tensor.byte_offset, capsule)


def _from_interface(name: str, array: Any, stream: int) -> Borrowed:
    interface = array.__cuda_array_interface__
    element = np.dtype(interface["typestr"])
    steps = interface.get("strides")
    if steps and any(step % element.itemsize for step in steps):
        raise FancyError(f"The strides of {name} are not whole elements. Make a contiguous copy.")
    strides = tuple(step // element.itemsize for step in steps) if steps else None
    if producer := interface.get("stream"):
        wait(stream, producer)
    address, read_only = interface["data"]
    view = _view(element.name, tuple(interface["shape"]), strides)
    return Borrowed(view, element.itemsize, address or 0, array, read_only)


def borrow(name: str, array: Any, stream: int) -> Borrowed:
    """Describes `array`, and orders work on `stream` after the work that produces it."""
    if not is_on_gpu(array):
        raise FancyError(
            f"{name} is not a GPU array (it is a {type(array).__name__}). "
            "Move it to the GPU with torch, CuPy or pycuda."
        )
    if isinstance(library_of(array), Torch):
        return _from_torch(name, array, stream)
    # DLPack comes first because only it can describe BF16.
    if _has_dlpack(array):
        return _from_dlpack(array, stream)
    return _from_interface(name, array, stream)


def stream_handle(stream: Any, array: Any) -> int:
    """Returns the handle of `stream`, or by default of the current stream of `array`'s library."""
    if stream is None:
        return library_of(array).current_stream(array)
    for attribute in ("cuda_stream", "ptr", "handle"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if not hasattr(stream, "__int__"):
        raise FancyError(
            f"stream is a {type(stream).__name__}. Give one from torch, CuPy or pycuda, "
            "or its handle."
        )
    return int(stream)
