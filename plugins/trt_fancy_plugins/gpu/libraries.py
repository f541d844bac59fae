"""What differs between torch, CuPy and pycuda: streams, new arrays, and quick descriptions."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches numpy the name bfloat16)
import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape

Allocator = Callable[[Any], Any]
"""A function that makes a new array on the GPU of the array that it is given."""


class Library:
    """An array library that is known only through DLPack or the CUDA array interface."""

    RECYCLES = False
    """Whether a freed array's memory goes at once to later work on the current stream."""

    address: Callable[[Any], int]
    """Returns the device address of an array for which `layouts` is not None."""

    def current_stream(self, array: Any) -> int:
        return getattr(array, "__cuda_array_interface__", {}).get("stream") or 0

    def using(self, stream: int) -> AbstractContextManager[Any]:
        """Returns a context in which `stream` is the library's current stream."""
        return nullcontext()

    def layouts(self, arrays: Sequence[Any]) -> tuple[Any, ...] | None:
        """Returns a cache key of everything but the arrays' addresses, or None if that is slow."""
        return None

    def empty(self, beside: Any, shape: Shape, dtype: str) -> Any:
        """Allocates a contiguous array on the GPU of `beside`."""
        raise FancyError(f"Cannot allocate a result like a {type(beside).__name__}. Pass out=.")

    def allocator(self, array: Any, shape: Shape) -> Allocator:
        """Returns an allocator of results with the layout of `array`, where `shape` allows."""
        return lambda like: self.empty(like, shape, str(getattr(like, "dtype", "")))

    def converted(self, array: Any, dtype: str) -> Any:
        """Makes a contiguous copy on the current stream. None if the library cannot."""
        return None


class Torch(Library):
    RECYCLES = True

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        self.address = self._torch.Tensor.data_ptr

    def current_stream(self, array: Any) -> int:
        # The public way makes a Stream object, which takes longer than a launch.
        index = array.get_device()
        return self._torch._C._cuda_getCurrentRawStream(index) if index >= 0 else 0

    def using(self, stream: int) -> AbstractContextManager[Any]:
        cuda = self._torch.cuda
        return cuda.stream(cuda.ExternalStream(stream) if stream else cuda.default_stream())

    def layouts(self, arrays: Sequence[Any]) -> tuple[Any, ...] | None:
        found: tuple[Any, ...] = ()
        for a in arrays:
            if not isinstance(a, self._torch.Tensor) or a.layout != self._torch.strided:
                return None
            found += (type(a), a.shape, a.stride(), a.dtype, a.get_device(), a.is_neg())
        return found

    def empty(self, beside: Any, shape: Shape, dtype: str) -> Any:
        return beside.new_empty(shape, dtype=getattr(self._torch, dtype))

    def allocator(self, array: Any, shape: Shape) -> Allocator:
        if tuple(array.shape) == shape:
            return self._torch.empty_like
        if array.ndim == len(shape) > 2 and array.stride(1) == 1 < array.shape[1]:  # channels-last
            return lambda like: like.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1)
        return lambda like: like.new_empty(shape)

    def converted(self, array: Any, dtype: str) -> Any:
        return self.empty(array, array.shape, dtype).copy_(array.detach())


class CuPy(Library):
    RECYCLES = True

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]
        self.address = attrgetter("data.ptr")

    def current_stream(self, array: Any) -> int:
        return self._cupy.cuda.get_current_stream(array.data.device_id).ptr

    def using(self, stream: int) -> AbstractContextManager[Any]:
        external = SimpleNamespace(__cuda_stream__=lambda: (0, stream))
        return self._cupy.cuda.Stream.from_external(external)

    def layouts(self, arrays: Sequence[Any]) -> tuple[Any, ...] | None:
        if not all(isinstance(a, self._cupy.ndarray) for a in arrays):
            return None
        return tuple([(type(a), a.shape, a.strides, a.dtype, a.data.device_id) for a in arrays])

    def empty(self, beside: Any, shape: Shape, dtype: str) -> Any:
        with beside.device:
            return self._cupy.empty(shape, np.dtype(dtype))

    def _empty_like(self, shape: Shape, like: Any) -> Any:
        with like.device:
            return self._cupy.empty_like(like, shape=shape)

    def allocator(self, array: Any, shape: Shape) -> Allocator:
        return partial(self._empty_like, shape)

    def converted(self, array: Any, dtype: str) -> Any:
        with array.device:
            return array.astype(np.dtype(dtype), order="C")


class PyCuda(Library):
    def empty(self, beside: Any, shape: Shape, dtype: str) -> Any:
        return type(beside)(shape, np.dtype(dtype), allocator=beside.allocator)


_ARRAYS = {
    ("torch", "Tensor"): Torch,
    ("cupy", "ndarray"): CuPy,
    ("pycuda.gpuarray", "GPUArray"): PyCuda,
}
_known: dict[type, Library] = {}


def _find(array: Any) -> Library:
    for (module, name), library in _ARRAYS.items():
        if module in sys.modules and isinstance(array, getattr(sys.modules[module], name)):
            return library()
    return Library()


def library_of(array: Any) -> Library:
    """Returns the library that `array` belongs to, without importing any."""
    return _known.get(type(array)) or _known.setdefault(type(array), _find(array))
