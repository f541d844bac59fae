"""Runs one engine or a staged program, on arrays that are on the host or on the GPU."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import numpy as np

from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.interop import is_on_gpu
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.runtime.binding import Binding
from trt_fancy_plugins.runtime.exchange import GpuCall, download, upload
from trt_fancy_plugins.runtime.halves import Halves
from trt_fancy_plugins.runtime.loaded import LoadedProgram
from trt_fancy_plugins.runtime.memory import Stream, pinned_array
from trt_fancy_plugins.runtime.runner import Runner
from trt_fancy_plugins.runtime.slots import Slots
from trt_fancy_plugins.saved.program import Program
from trt_fancy_plugins.trt import signals
from trt_fancy_plugins.trt.layers import Layer


class GpuRunner(Runner):
    """A model on a GPU, from `load`. Close it, or use it in a `with`, to free its memory."""

    def __init__(
        self,
        program: Program | bytes,
        device: int | None = None,
        keep_all: bool = False,
        lineage: str = "",
    ) -> None:
        """`program` may be one serialized engine. `keep_all` lets plugins' tensors be read.

        Variants of one model that are given one `lineage` reuse each other's compiled kernels.
        """
        super().__init__()
        self.path = "one engine" if isinstance(program, bytes) else "staged"
        self._device = driver.current_gpu().index if device is None else device
        self._binding: Binding | None = None
        with self.on_device(), ExitStack() as unless_loaded, signals.deferred():
            self.stream = Stream(self._resources)
            unless_loaded.callback(self.close)
            stream, held = self.stream, self._resources
            load = partial(
                LoadedProgram, stream=stream, resources=held, keep_all=keep_all, lineage=lineage
            )
            self._slots: Slots | Halves
            if isinstance(program, Program) and program.data_length:
                self._slots = Halves(program, program.data_length, load, stream, held)
                self._programs, self.interface = self._slots.programs, program.interface
            else:
                self._programs = [whole := load(program)]
                self._slots, self.interface = Slots(whole, stream, held), whole.interface
            unless_loaded.pop_all()

    def on_device(self) -> AbstractContextManager[int]:
        return driver.on_device(self._device)

    @property
    def binding(self) -> Binding:
        """The stages and tensors of the latest run."""
        assert self._binding, "nothing has run yet"
        return self._binding

    @property
    def layers(self) -> list[Layer]:
        """What its engines launch."""
        engines = (engine for program in self._programs for engine in program.engines)
        return [layer for engine in engines for layer in engine.layers]

    def _chosen(self, feeds: Feeds, wait: bool = False) -> Binding:
        shapes = {name: array.shape for name, array in feeds.items()}
        self._binding = self._slots.binding(shapes, self.interface.values_in(feeds), wait)
        return self._binding

    def _infer(self, feeds: Feeds, out: Mapping[str, Any] | None = None) -> Feeds:
        with self.on_device():
            try:
                upload(binding := self._chosen(feeds), feeds, self.stream)
                binding.launch()
                return download(binding, out or {}, self.stream)
            except BaseException:
                self.stream.drain()  # it may still be reading the caller's arrays
                raise

    def infer(
        self, feeds: Mapping[str, Any], *, out: Mapping[str, Any] | None = None, stream: Any = None
    ) -> dict[str, Any]:
        """The outputs by name, which are the caller's to keep.

        With numpy arrays it waits for them. If any array is on the GPU, they are arrays of that
        library, which are ready in the order of `stream`, and it does not wait.

        Args:
            feeds: The inputs by name: numpy, torch, CuPy or pycuda arrays.
            out: Arrays to write outputs into, by name, in the outputs' types and shapes.
            stream: For GPU arrays. By default, the current stream of the library of the first.
        """
        out = {} if out is None else out
        if not isinstance(out, Mapping) or not out.keys() <= self.interface.outputs.keys():
            raise FancyError(
                "out must be a dict from output names to arrays. "
                f"The outputs are {', '.join(map(repr, self.interface.outputs))}."
            )
        arrays = (*feeds.values(), *out.values()) if isinstance(feeds, Mapping) else ()
        first = next(filter(is_on_gpu, arrays), None)
        if first is None and stream is not None:
            raise FancyError("stream= is for GPU arrays, and these are on the host. Leave it out.")
        with self._lock:
            if first is None:
                return self._infer(self._conformed(feeds), out)
            with self.on_device():
                call = GpuCall(first, stream, self.stream, self._device)
                conformed = self._conformed(call.described(feeds, self.interface))
                for note in call.notes:
                    warnings.warn(note, stacklevel=2)
                return call.run(self._chosen(conformed), feeds, conformed, out)

    def pinned(self, name: str, shape: Sequence[int]) -> np.ndarray:
        """An unfilled array of `shape`, in the type of the input or output `name`.

        The GPU reads and writes it directly, which saves `infer` a copy. It outlives the model.
        """
        tensors: dict[str, Any] = self.interface.inputs | self.interface.outputs
        if name not in tensors:
            raise FancyError(f"There is no {name!r}. There are {', '.join(map(repr, tensors))}.")
        with self.on_device():
            return pinned_array(numpy_type(tensors[name].dtype), tuple(shape))

    def _prepared(self, feeds: Mapping[str, Any]) -> Binding:
        arrays = self._conformed(feeds)
        self.stream.synchronize()  # an earlier call may still be reading the pinned mirrors
        upload(binding := self._chosen(arrays, wait=True), arrays, self.stream)
        for _ in range(2):
            binding.launch()
        self.stream.synchronize()
        return binding

    def prepare(self, feeds: Mapping[str, Any]) -> None:
        """Compiles the kernels and captures the graph for the shapes of the numpy arrays `feeds`.

        The next call at those shapes runs at full speed. The kernels are also saved in the cache.
        """
        with self._lock, self.on_device():
            self._prepared(feeds)
            for program in self._programs:
                program.groups.save_kernels()

    def time(self, feeds: Mapping[str, Any], repeats: int) -> list[float]:
        """The GPU time of each of `repeats` runs on `feeds` in milliseconds, without copies."""
        with self._lock, self.on_device():
            return self.stream.time(self._prepared(feeds).launch, repeats)

    def lasting_fault(self) -> str | None:
        """An illegal address and its like stay with the CUDA context until the process ends."""
        try:
            with self.on_device():
                driver.call("cuCtxSynchronize")
        except MachineError as error:
            return str(error)
        return None

    def _release(self) -> None:
        self._binding = None
        with self.on_device():
            self.stream.drain()
            super()._release()
