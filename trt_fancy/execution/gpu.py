"""What the GPU paths share: pinned buffers, one stream, and CUDA graph replay."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from trt_fancy.execution.memory import Buffer, Stream
from trt_fancy.execution.runner import Runner
from trt_fancy.graph.dtypes import numpy_type
from trt_fancy.inputs.interface import Feeds
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.view import Shape


@dataclass
class Tensor:
    buffer: Buffer
    dtype: np.dtype[Any]
    shape: Shape

    @classmethod
    def mirrored(cls, resources: ExitStack, dtype: str, shape: Shape = (0,)) -> "Tensor":
        tensor = cls(Buffer(resources, mirrored=True), numpy_type(dtype), shape)
        tensor.resize(shape)
        return tensor

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def host(self) -> np.ndarray:
        return self.buffer.host_array(self.dtype, self.shape)

    def resize(self, shape: Shape) -> None:
        self.shape = shape
        self.buffer.reserve(self.nbytes)


class Program:
    """Work that is ready to run at one set of input shapes."""

    def __init__(
        self,
        stream: Stream,
        enqueue: Callable[[], None],
        inputs: dict[str, Tensor],
        outputs: dict[str, Tensor],
        resources: ExitStack,
        capturable: bool = True,
    ) -> None:
        self.inputs, self.outputs, self.resources = inputs, outputs, resources
        self._stream, self._enqueue, self._capturable = stream, enqueue, capturable
        self._replay: Callable[[], None] | None = None
        self._has_run = False

    @property
    def replays(self) -> bool:
        return self._replay is not None

    def launch(self) -> None:
        """The first run is direct, since it may still compile and allocate.

        The second is captured.
        """
        if self._has_run and self._capturable:
            self._capturable = False
            try:
                self._replay = self._stream.capture(self._enqueue, self.resources)
            except FancyError:  # loops and branches wait for the GPU; a real fault recurs below
                self._replay = None
        (self._replay or self._enqueue)()
        self._has_run = True


class GpuRunner(Runner):
    """A model on a GPU, from `load`. Close it, or use it in a `with`, to free its memory."""

    def __init__(self, device: int | None) -> None:
        super().__init__()
        self._device = driver.current_gpu().index if device is None else device
        self.program: Program | None = None
        """The one used last."""
        with self.on_device():
            self.stream = Stream(self._resources)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        with driver.on_device(self._device):
            yield

    @abstractmethod
    def _program_for(self, shapes: dict[str, Shape], values: dict[str, Shape]) -> Program:
        """`values` are those of the inputs that decide a shape. No program uploads them."""

    def _upload(self, feeds: Feeds) -> Program:
        shapes = {name: array.shape for name, array in feeds.items()}
        self.program = program = self._program_for(shapes, self.interface.values_in(feeds))
        for name, tensor in program.inputs.items():
            if tensor.nbytes:
                tensor.host[...] = feeds[name]
                driver.call(
                    "cuMemcpyHtoDAsync",
                    tensor.buffer.address,
                    tensor.buffer.host,
                    tensor.nbytes,
                    self.stream.handle,
                )
        return program

    def _infer(self, feeds: Feeds) -> Feeds:
        with self.on_device():
            try:
                program = self._upload(feeds)
                program.launch()
                for tensor in program.outputs.values():
                    if tensor.nbytes:
                        driver.call(
                            "cuMemcpyDtoHAsync",
                            tensor.buffer.host,
                            tensor.buffer.address,
                            tensor.nbytes,
                            self.stream.handle,
                        )
            finally:
                self.stream.synchronize()
            return {name: tensor.host.copy() for name, tensor in program.outputs.items()}

    def time(self, feeds: Mapping[str, Any], repeats: int) -> list[float]:
        """The GPU time of each of `repeats` runs on `feeds` in milliseconds, without copies."""
        with self._lock, self.on_device():
            return self.stream.time(self._upload(self._conformed(feeds)).launch, repeats)

    def _release(self) -> None:
        self.program = None
        with self.on_device():
            super()._release()
