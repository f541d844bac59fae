"""An execution context of a TensorRT engine."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.tensors import shape_text
from trt_fancy_plugins.runtime.engine import Engine
from trt_fancy_plugins.runtime.memory import Buffer, Stream
from trt_fancy_plugins.trt import log
from trt_fancy_plugins.trt.flavour import flavour


class Context:
    """One that `shares_scratch` must be given that memory, and take turns with its other users.

    A `lazy` one runs general kernels while TensorRT-RTX compiles those for a new shape.
    """

    def __init__(
        self, engine: Engine, resources: ExitStack, shares_scratch: bool = False, lazy: bool = False
    ) -> None:
        log.begin()
        self.engine = engine
        self._context, self._config = flavour().new_context(
            engine.handle, engine.cache and engine.cache.handle, not shares_scratch, lazy
        )
        if self._context is None:
            raise log.failure("TensorRT could not create an execution context")
        self._allocators: list[Any] = []
        resources.callback(self._close)

    def _close(self) -> None:
        del self._context, self._config

    def scratch_needed(self) -> int:
        """The bytes of scratch memory for the shapes that are set. TensorRT may be unable to tell,
        if the data decides a shape inside the engine, and then its bound for all shapes counts."""
        log.begin()
        nbytes = self._context.update_device_memory_size_for_shapes()
        return int(self.engine.handle.device_memory_size_v2 if log.has_errors() else nbytes)

    def use_scratch(self, scratch: Buffer) -> None:
        log.begin()
        self._context.set_device_memory(scratch.address, scratch.capacity)
        if log.has_errors():
            raise log.failure("TensorRT refused its scratch memory")

    def time_layers(self, stream: int) -> dict[str, float]:
        """Runs once, and gives each layer's milliseconds. The context then stays slower."""
        trt, times = flavour().module, defaultdict[str, float](float)

        class Profiler(trt.IProfiler):  # type: ignore[name-defined,misc]
            def report_layer_time(self, layer: str, milliseconds: float) -> None:
                times[layer] += milliseconds

        self._context.profiler = self._profiler = Profiler()
        self.enqueue(stream)
        return dict(times)

    def use_profile(self, index: int, stream: int) -> None:
        """Shapes and addresses must be set again after a change."""
        if self.engine.handle.num_optimization_profiles == 1:
            return
        if index != self._context.active_optimization_profile:
            log.begin()
            if not self._context.set_optimization_profile_async(index, stream):
                raise log.failure(f"TensorRT could not switch to profile {index}")

    def set_shapes(self, shapes: Mapping[str, Shape]) -> None:
        """An input gains the axis of length 1 that the engine may have after its own."""
        log.begin()
        for name, shape in shapes.items():
            tensor = self.engine.input_names[name]
            added = len(self.engine.handle.get_tensor_shape(tensor)) - len(shape)
            if not self._context.set_input_shape(tensor, (*shape, *[1] * added)):
                raise log.failure("TensorRT refused the input shapes")

    def output_shape(self, name: str) -> Shape:
        """It holds -1 where the size depends on the data."""
        shape = self._context.get_tensor_shape(name)
        if shape.__len__() < 0:
            inputs = self.engine.input_names.values()
            given = (shape_text(self._context.get_tensor_shape(n)) for n in inputs)
            raise log.failure(f"The input shapes {', '.join(given)} do not fit together")
        return tuple(shape)

    def bind(self, name: str, address: int) -> None:
        if not self._context.set_tensor_address(name, address):
            raise log.failure(f"TensorRT refused the address of {name!r}")

    def bind_growing(self, name: str, buffer: Buffer, on_shape: Callable[[Shape], None]) -> None:
        """For an output whose size only the run can tell."""
        trt = flavour().module

        class Allocator(trt.IOutputAllocator):  # type: ignore[name-defined,misc]
            def reallocate_output_async(self, name: str, memory: int, size: int, *rest: int) -> int:
                try:
                    buffer.reserve(size)
                except FancyError as error:  # TensorRT would report only that it got no memory
                    log.logger().log(trt.ILogger.ERROR, str(error))
                return buffer.address

            def notify_shape(self, name: str, shape: Any) -> None:
                on_shape(tuple(shape))

        self._allocators = [
            *(pair for pair in self._allocators if pair[0] != name),
            (name, Allocator()),
        ]
        self._context.set_output_allocator(*self._allocators[-1])

    def enqueue(self, stream: int) -> None:
        if not self._context.execute_async_v3(stream):
            raise log.failure("TensorRT could not run the engine")

    def compile(self, stream: Stream) -> None:
        """Has TensorRT-RTX compile the kernels for the current shapes into the engine's cache.

        It does that only in `enqueue`, so `stream` must be discarding its work. The context then
        believes that it has run, so it must not be used for real runs.
        """
        self._context.execute_async_v3(stream.handle)
