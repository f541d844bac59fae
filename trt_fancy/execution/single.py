"""Runs one TensorRT engine, with or without plugin layers, at any shapes in its profile."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

from trt_fancy.execution.context import Context
from trt_fancy.execution.gpu import GpuRunner, Program, Tensor
from trt_fancy_plugins.gpu.view import Shape


class EngineRunner(GpuRunner):
    path = "one engine"

    def __init__(self, plan: bytes, device: int | None = None) -> None:
        super().__init__(device)
        self._key: tuple[dict[str, Shape], ...] | None = None
        with self.on_device(), ExitStack() as unless_loaded:
            unless_loaded.callback(self.close)
            self.context = Context(plan, self._resources)
            self.interface = self.context.interface
            self._inputs, self._outputs = (
                {name: Tensor.mirrored(self._resources, spec.dtype) for name, spec in side.items()}
                for side in (self.interface.inputs, self.interface.outputs)
            )
            self._graphs = self._resources.enter_context(ExitStack())
            unless_loaded.pop_all()

    def output_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        """For inputs of these shapes, without a run. -1 is a size that depends on the data."""
        with self._lock, self.on_device():
            self._key = None
            self.context.set_shapes(shapes)
            return {name: self.context.output_shape(name) for name in self._outputs}

    def _program_for(self, shapes: dict[str, Shape], values: dict[str, Shape]) -> Program:
        if (shapes, values) == self._key and self.program:
            return self.program
        # A graph holds the context's state for its shapes, so it does not outlive a change.
        self._key = None
        self._graphs.close()
        self.context.use_profile(self.interface.choose(shapes, values), self.stream.handle)
        self.context.set_shapes(shapes)
        for name, tensor in self._inputs.items():
            tensor.resize(shapes[name])
            if name in values:  # TensorRT reads these on the host
                tensor.host.flat[:] = values[name]
            self.context.bind(name, tensor.buffer.host if name in values else tensor.buffer.address)
        capturable = True
        for name, tensor in self._outputs.items():
            if -1 in (shape := self.context.output_shape(name)):
                capturable = False
                self.context.bind_growing(name, tensor.buffer, partial(setattr, tensor, "shape"))
            else:
                tensor.resize(shape)
                self.context.bind(name, tensor.buffer.address)
        self._key = shapes, values
        enqueue = partial(self.context.enqueue, self.stream.handle)
        inputs = {name: tensor for name, tensor in self._inputs.items() if name not in values}
        return Program(self.stream, enqueue, inputs, self._outputs, self._graphs, capturable)
