"""How a caller's arrays, on the host or on the GPU, get into a program and out of it."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.interop import Borrowed, borrow, is_on_gpu, stream_handle
from trt_fancy_plugins.gpu.libraries import library_of
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.interface import Feeds, Interface
from trt_fancy_plugins.io.tensors import is_float, numpy_type, shape_text
from trt_fancy_plugins.runtime.binding import Binding
from trt_fancy_plugins.runtime.memory import Stream, is_pinned
from trt_fancy_plugins.runtime.tensor import Tensor


def _check_fit(name: str, dtype: str, shape: Shape, tensor: Tensor) -> None:
    if (dtype, shape) != (tensor.type_name, tensor.shape):
        raise FancyError(
            f"out[{name!r}] is {dtype} {shape_text(shape)}, but the result is "
            f"{tensor.type_name} {shape_text(tensor.shape)}."
        )


def upload(binding: Binding, feeds: Feeds, stream: Stream) -> None:
    """The arrays must not change until the stream has been waited for."""
    for name, tensor in binding.inputs.items():
        if not is_pinned(source := feeds[name]):
            source = tensor.host
            source[...] = feeds[name]
        stream.copy(tensor.buffer.address, source.ctypes.data, tensor.nbytes)


def download(binding: Binding, out: Mapping[str, Any], stream: Stream) -> Feeds:
    """Waits for the results. Those that `out` names are put there."""
    for name, array in out.items():
        if not isinstance(array, np.ndarray) or not array.flags.writeable:
            raise FancyError(f"out[{name!r}] must be a writable numpy array, or a GPU array.")
        _check_fit(name, str(array.dtype), array.shape, binding.outputs[name])
    direct = {name: array for name, array in out.items() if is_pinned(array)}
    for name, tensor in binding.outputs.items():
        target = direct[name].ctypes.data if name in direct else tensor.buffer.host
        stream.copy(target, tensor.buffer.address, tensor.nbytes)
    stream.synchronize()
    for name in out.keys() - direct.keys():
        out[name][...] = binding.outputs[name].host
    return {n: out[n] if n in out else tensor.host.copy() for n, tensor in binding.outputs.items()}


def _is_convertible(given: str, wanted: str) -> bool:
    """Only floats are converted: checking that integers fit would have to wait for the GPU."""
    if is_float(given) or is_float(wanted):
        return is_float(given) and is_float(wanted)
    return given in np.sctypeDict and np.can_cast(given, wanted)


class GpuCall:
    """One call with GPU arrays. The runner's stream does the work, and the caller's waits for it.

    `first` is the array that decides the library of the results and the default stream.
    """

    def __init__(self, first: Any, caller: Any, worker: Stream, device: int) -> None:
        self._first, self._worker, self._device = first, worker, device
        self._library = library_of(first)
        self._caller = stream_handle(caller, first)
        self._is_current = caller is None or self._caller == stream_handle(None, first)
        self._inputs: dict[str, Borrowed] = {}
        self.notes: list[str] = []
        if driver.call("cuStreamIsCapturing", self._caller):
            raise FancyError(
                "The stream is capturing a CUDA graph, and infer replays one of its own. "
                "Call it outside the capture."
            )

    def _on_callers_stream(self) -> Any:
        """A library's new arrays belong to its current stream."""
        return nullcontext() if self._is_current else self._library.using(self._caller)

    def _borrowed(self, what: str, array: Any) -> Borrowed:
        borrowed = borrow(what, array, self._caller)
        if 0 not in borrowed.view.shape and (device := borrowed.device) != self._device:
            raise FancyError(
                f"{what} is on GPU {device}, and the model on GPU {self._device}. "
                f"Move it, or load the model with device={device}."
            )
        return borrowed

    def _input(self, name: str, array: Any, wanted: str) -> Borrowed:
        what = f"Input {name!r}"
        borrowed = self._borrowed(what, array)
        given = borrowed.view.dtype
        if given == wanted and borrowed.contiguous:
            return borrowed
        library, copy = library_of(array), None
        if given == wanted or _is_convertible(given, wanted):
            with library.using(self._caller):
                copy = library.converted(array, wanted)
                borrowed = borrowed if copy is None else borrow(what, copy, self._caller)
        if copy is None:
            problem = "not contiguous" if given == wanted else given
            raise FancyError(f"{what} is {problem}. Give a contiguous array of {wanted}.")
        if given != wanted:
            self.notes.append(f"Converted input {name!r} from {given} to {wanted}.")
        return borrowed

    def described(self, feeds: Mapping[str, Any], interface: Interface) -> dict[str, Any]:
        """Borrows the GPU arrays, and puts in their place host arrays with no memory."""
        described = dict(feeds)
        for name, spec in interface.inputs.items():
            if name in feeds and is_on_gpu(feeds[name]):
                if spec.values:
                    raise FancyError(
                        f"The values of input {name!r} decide a shape. Give it on the host."
                    )
                self._inputs[name] = borrowed = self._input(name, feeds[name], spec.dtype)
                shape, dtype = borrowed.view.shape, numpy_type(spec.dtype)
                described[name] = np.ndarray(shape, dtype, bytes(8), strides=(0,) * len(shape))
        return described

    def _copy_in(self, binding: Binding, feeds: Feeds) -> None:
        worker = self._worker
        worker.order(self._caller, before=worker.handle)
        for name, tensor in binding.inputs.items():
            if name in self._inputs:
                worker.copy(tensor.buffer.address, self._inputs[name].address, tensor.nbytes)
            else:  # the driver has read memory that is not pinned by the time that it returns
                pageable = feeds[name].copy()
                worker.copy(tensor.buffer.address, pageable.ctypes.data, tensor.nbytes)

    def _release_inputs(self, feeds: Mapping[str, Any]) -> None:
        """Their owners may reuse the memory on their own streams as soon as the call returns."""
        for owner in {stream_handle(None, feeds[name]) for name in self._inputs} - {self._caller}:
            self._worker.order(self._worker.handle, before=owner)

    def _target(self, name: str, array: Any, tensor: Tensor) -> Borrowed:
        target = self._borrowed(f"out[{name!r}]", array)
        _check_fit(name, target.view.dtype, target.view.shape, tensor)
        if target.read_only or not target.contiguous:
            raise FancyError(f"out[{name!r}] must be contiguous and writable.")
        return target

    def run(
        self, binding: Binding, given: Mapping[str, Any], feeds: Feeds, out: Mapping[str, Any]
    ) -> dict[str, Any]:
        """`given` are the caller's arrays, and `feeds` their stand-ins in the model's types."""
        worker = self._worker
        try:
            self._copy_in(binding, feeds)
            self._release_inputs(given)
            binding.launch()  # some shapes are known only after it
            targets = {name: self._target(name, out[name], binding.outputs[name]) for name in out}
            results = {}
            with self._on_callers_stream():
                for name, tensor in binding.outputs.items():
                    if name in out:
                        results[name] = out[name]
                    else:
                        new = self._library.empty(self._first, tensor.shape, tensor.type_name)
                        results[name], targets[name] = new, borrow(name, new, self._caller)
            # A new array may be memory that another thread has just used on the caller's stream.
            worker.order(self._caller, before=worker.handle)
            for name, tensor in binding.outputs.items():
                worker.copy(targets[name].address, tensor.buffer.address, tensor.nbytes)
        finally:
            worker.order(worker.handle, before=self._caller)
        return results
