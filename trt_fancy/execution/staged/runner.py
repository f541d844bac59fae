"""Runs a rewritten model as plain TensorRT engines with the plugins between them."""

import math
import os
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
from onnx import ModelProto, NodeProto

from trt_fancy.engine.build import build_engine
from trt_fancy.execution.context import Context
from trt_fancy.execution.gpu import GpuRunner, Program, Tensor
from trt_fancy.execution.memory import Buffer
from trt_fancy.execution.staged.hosting import describe, host_plugin
from trt_fancy.execution.staged.partition import Partition, Stage, partition
from trt_fancy.graph import nodes, walk, weights
from trt_fancy.graph.dtypes import numpy_type
from trt_fancy.inputs.interface import Interface
from trt_fancy.inputs.shapes import Profile, resolve_profile
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.compiler import precompile
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.trt.formats import view_of

MAX_PROGRAMS = 12
"""How many sets of input shapes stay built."""


class StagedProgram(Program):
    cut: Partition
    steps: list[Callable[[], None]]
    """One for each stage."""
    buffers: dict[str, Buffer]

    def read(self, name: str) -> np.ndarray:
        """A boundary tensor after a run. The runner must have been made with `keep_all`."""
        info = self.cut.infos[name]
        dtype = numpy_type(info.dtype)
        view = view_of(info.dtype, info.sizes, self.cut.formats.get(name, "LINEAR"))
        flat = self.buffers[name].read(dtype, (math.prod(view.stored_shape),))
        return np.ndarray(
            view.shape, dtype, flat.view(np.uint8), 0, [s * dtype.itemsize for s in view.strides]
        )


class StagedRunner(GpuRunner):
    """Builds for each new set of input shapes.

    `keep_all` gives every boundary tensor its own memory.
    """

    path = "staged"

    def __init__(
        self,
        model: ModelProto,
        profile: Profile,
        tf32: bool = False,
        device: int | None = None,
        keep_all: bool = False,
    ) -> None:
        self.interface = Interface.of(model, profile)
        super().__init__(device)
        self._model, self._tf32, self._keep_all = model, tf32, keep_all
        self._programs: OrderedDict[tuple[Shape, ...], StagedProgram] = OrderedDict()
        self._resources.callback(self._evict, 0)
        if inner := len(walk.plugin_nodes(model)) - sum(map(walk.is_plugin, model.graph.node)):
            self.notes.append(
                f"{inner} plugin node(s) inside loops or branches run on TensorRT's own kernels."
            )

    def _evict(self, keep: int) -> None:
        while len(self._programs) > keep:
            self._programs.popitem(last=False)[1].resources.close()

    def _program_for(self, shapes: dict[str, Shape]) -> Program:
        key = tuple(shapes.values())
        if key not in self._programs:
            self._evict(MAX_PROGRAMS - 1)
            with ExitStack() as unless_built:
                resources = unless_built.enter_context(ExitStack())
                self._programs[key] = self._build(partition(self._model, shapes), resources)
                unless_built.pop_all()
        self._programs.move_to_end(key)
        return self._programs[key]

    def _allocate(self, cut: Partition, buffers: dict[str, Buffer], resources: ExitStack) -> None:
        """A tensor's memory goes to a later one of the same size after its last reader."""
        last_use = {name: index for index, stage in enumerate(cut.stages) for name in stage.inputs}
        sizes: dict[str, int] = {}
        free: dict[int, list[Buffer]] = defaultdict(list)
        for index, stage in enumerate(cut.stages):
            for name in stage.outputs:
                if name not in buffers:
                    info = cut.infos[name]
                    sizes[name] = size = math.prod(info.sizes) * numpy_type(info.dtype).itemsize
                    buffers[name] = free[size].pop() if free[size] else Buffer(resources, size)
            for name in dict.fromkeys(stage.inputs):
                if last_use[name] == index and name in sizes and not self._keep_all:
                    free[sizes[name]].append(buffers[name])

    def _build(self, cut: Partition, resources: ExitStack) -> StagedProgram:
        ends = {
            name: Tensor.mirrored(resources, cut.infos[name].dtype, cut.infos[name].sizes)
            for name in {**self.interface.inputs, **self.interface.outputs}
        }
        buffers = {name: tensor.buffer for name, tensor in ends.items()}
        for name, tensor in cut.constants.items():
            if name not in buffers:
                buffers[name] = Buffer(resources)
            buffers[name].write(weights.to_array(tensor))
        self._allocate(cut, buffers, resources)

        def prepare(stage: Stage, own: ExitStack) -> Callable[[], None]:
            names = [*stage.inputs, *stage.outputs]
            with self.on_device():
                if isinstance(stage.work, NodeProto):
                    descs = [
                        describe(
                            cut.infos[n].dtype, cut.infos[n].sizes, cut.formats.get(n, "LINEAR")
                        )
                        for n in names
                    ]
                    addresses = [buffers[name].address for name in names]
                    return host_plugin(
                        stage.work.op_type,
                        nodes.op_of(stage.work),
                        descs,
                        addresses,
                        self.stream.handle,
                    )
                built = build_engine(
                    stage.work, resolve_profile(stage.work, None), self._tf32, cut.formats
                )
                context = Context(built.plan, own)
                for name in names:
                    context.bind(name, buffers[name].address)
                return partial(context.enqueue, self.stream.handle)

        sources = [
            source
            for stage in cut.stages
            if isinstance(stage.work, NodeProto)
            for source in nodes.op_of(stage.work).sources(
                [cut.infos[n].dtype for n in stage.inputs]
            )
        ]
        precompile(sources, driver.current_gpu().architecture)
        stacks = [resources.enter_context(ExitStack()) for _ in cut.stages]
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            steps = list(pool.map(prepare, cut.stages, stacks))

        def enqueue() -> None:
            for step in steps:
                step()

        inputs, outputs = (
            {n: ends[n] for n in side} for side in (self.interface.inputs, self.interface.outputs)
        )
        program = StagedProgram(self.stream, enqueue, inputs, outputs, resources)
        program.cut, program.steps, program.buffers = cut, steps, buffers
        return program
