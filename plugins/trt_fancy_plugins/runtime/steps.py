"""A program's stages as they run: an execution context, or a plugin's launches."""

from collections.abc import Callable, Mapping
from functools import partial

from trt_fancy_plugins.gpu.launch import Launcher
from trt_fancy_plugins.gpu.view import Shape, View
from trt_fancy_plugins.runtime.context import Context
from trt_fancy_plugins.runtime.tensor import Tensor
from trt_fancy_plugins.saved.program import Boundary, PluginStage

Planner = Callable[..., Launcher]
"""Gives an operator's launches for the views of its inputs, and then that of each output."""


class EngineStep:
    workspace = 0
    """The context has its scratch memory already."""

    def __init__(self, context: Context, outputs: list[str]) -> None:
        self.context, self.outputs = context, outputs
        self.inputs = list(context.engine.input_names)
        self.enqueue = context.enqueue

    def set_shapes(
        self, shapes: Mapping[str, Shape], values: Mapping[str, Tensor]
    ) -> dict[str, Shape]:
        """Returns the outputs' shapes. `values` has the inputs whose values decide a shape."""
        context, engine = self.context, self.context.engine
        context.set_shapes(shapes)
        for name in filter(engine.reads_on_host, self.inputs):
            context.bind(engine.input_names[name], values[name].buffer.host)
        return {name: context.output_shape(name) for name in self.outputs}

    def bind(self, reads: list[Tensor], writes: list[Tensor], workspace: int) -> None:
        context, engine = self.context, self.context.engine
        for name, tensor in zip(self.inputs, reads, strict=True):
            if not engine.reads_on_host(name):
                context.bind(engine.input_names[name], tensor.address)
        for name, tensor in zip(self.outputs, writes, strict=True):
            if -1 in tensor.shape:
                context.bind_growing(name, tensor.buffer, partial(setattr, tensor, "shape"))
            else:
                context.bind(name, tensor.address)


class PluginStep:
    views: list[View]
    """Those of the inputs and then the outputs."""
    tensors: list[Tensor]
    _launch: Launcher

    def __init__(
        self, stage: PluginStage, boundaries: Mapping[str, Boundary], planner: Planner
    ) -> None:
        self.stage, self._boundaries, self._planner = stage, boundaries, planner
        self.inputs, self.outputs = stage.inputs, stage.outputs
        self.workspace = 0

    def set_shapes(
        self, shapes: Mapping[str, Shape], values: Mapping[str, Tensor]
    ) -> dict[str, Shape]:
        stage, given = self.stage, [shapes[name] for name in self.inputs]
        self.views = stage.views(self._boundaries, given)
        inputs = tuple(self.views[: len(given)])
        self._launch = self._planner(inputs, *self.views[len(given) :])
        self.workspace = stage.op.workspace([view.shape for view in inputs])
        return dict(zip(self.outputs, stage.order.output_shapes(stage.op, given), strict=True))

    def bind(self, reads: list[Tensor], writes: list[Tensor], workspace: int) -> None:
        self.tensors = [*reads, *writes]
        self._addresses = (*(tensor.address for tensor in self.tensors), workspace)

    def enqueue(self, stream: int) -> None:
        self._launch(self._addresses, stream)


Step = EngineStep | PluginStep
