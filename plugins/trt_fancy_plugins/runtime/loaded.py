"""A program on the GPU: its engines, and the memory that all its runs share."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache

import numpy as np

from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.compiler import precompile
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.runtime import arena
from trt_fancy_plugins.runtime.binding import Binding
from trt_fancy_plugins.runtime.compiling import EngineGroups
from trt_fancy_plugins.runtime.context import Context
from trt_fancy_plugins.runtime.engine import Engine
from trt_fancy_plugins.runtime.memory import Buffer, Stream
from trt_fancy_plugins.runtime.steps import EngineStep, Planner, PluginStep, Step
from trt_fancy_plugins.runtime.tensor import Tensor
from trt_fancy_plugins.saved.program import EngineStage, PluginStage, Program
from trt_fancy_plugins.saved.sizes import ProgramSizes

_PLANS_KEPT = 64


class LoadedProgram:
    """Stages and runs take turns, so all contexts share one scratch memory, and all shapes share
    the inputs, the outputs and the block that holds the tensors between stages.

    `keep_all` gives each of those tensors memory of its own, so that it can be read after a run.

    A program that runs `after` another reads that one's inputs and outputs where they are. The
    data decides its sizes, within a very wide range, so its scratch memory grows only as needed.
    """

    def __init__(
        self,
        program: Program | bytes,
        stream: Stream,
        resources: ExitStack,
        keep_all: bool,
        lineage: str,
        after: "LoadedProgram | None" = None,
    ) -> None:
        self._stream, self._keep_all, self._grows_scratch = stream, keep_all, after is not None
        plans = [program] if isinstance(program, bytes) else program.plans
        self.engines = [Engine(plan, resources) for plan in plans]
        if isinstance(program, bytes):
            interface = self.engines[0].interface
            program = Program(
                interface, [EngineStage(program, [*interface.inputs], [*interface.outputs])]
            )
        self.interface, self._tensors = program.interface, program.tensors
        self._stages = [
            stage if isinstance(stage, PluginStage) else replace(stage, plan=b"")
            for stage in program.stages
        ]
        self._planners: dict[str, Planner] = {}
        precompile(program.sources, driver.current_gpu().architecture)
        self.groups = EngineGroups(program, self.engines, resources, lineage)
        scratch = max((engine.handle.device_memory_size_v2 for engine in self.engines), default=0)
        self._scratch = Buffer(resources, 0 if self._grows_scratch else scratch)
        self._between = Buffer(resources)
        self._inputs: dict[str, Buffer]
        self._outputs: dict[str, Buffer]
        self._inputs, self._outputs = (
            {name: Buffer(resources, mirrored=True) for name in side}
            for side in (self.interface.inputs, self.interface.outputs)
        )
        if after:
            self._inputs |= after._outputs | after._inputs
        self._constants: dict[str, Buffer] = {}
        for name, data in program.constants.items():
            self._constants[name] = self._outputs.get(name) or Buffer(resources)
            self._constants[name].write(np.frombuffer(data, np.uint8))

    @property
    def addresses(self) -> list[int]:
        """A buffer that grows moves, and a binding to its old address is then of no use."""
        buffers = (self._scratch, self._between, *self._inputs.values(), *self._outputs.values())
        return [buffer.address for buffer in buffers]

    def _planner(self, stage: PluginStage) -> Planner:
        """Layers that are alike share their plans, which shortens the stall at a new shape."""
        key = repr((stage.plugin, stage.fields))
        return self._planners.setdefault(key, lru_cache(_PLANS_KEPT)(stage.op.launcher))

    def new_steps(self, resources: ExitStack, lazy: bool) -> list[Step]:
        """With an execution context for each engine. TensorRT-RTX compiles as it makes those."""
        held = {engine: resources.enter_context(ExitStack()) for engine in self.engines}

        def context_for(engine: Engine) -> Context:
            context = Context(engine, held[engine], shares_scratch=True, lazy=lazy)
            if not self._grows_scratch:
                context.use_scratch(self._scratch)
            return context

        made = self.groups.side_by_side(context_for)
        contexts = (made[engine] for engine in self.engines)
        return [
            PluginStep(stage, self._tensors, self._planner(stage))
            if isinstance(stage, PluginStage)
            else EngineStep(next(contexts), stage.outputs)
            for stage in self._stages
        ]

    def sizes(
        self, steps: list[Step], shapes: Mapping[str, Shape], values: Mapping[str, Tensor]
    ) -> ProgramSizes:
        """Gives `steps` the shapes that follow from those of the inputs."""
        sizes = ProgramSizes(self._tensors)
        for name, shape in shapes.items():
            sizes.settle(name, shape)
        for step in steps:
            given = {name: sizes.shape(name) for name in step.inputs}
            for name, shape in step.set_shapes(given, values).items():
                sizes.settle(name, shape)
        return sizes

    def _memory_of(self, name: str) -> str:
        return self._tensors[name].memory if name in self._tensors else name

    def _place_between(
        self, steps: list[Step], sizes: ProgramSizes
    ) -> tuple[dict[str, Tensor], list[int]]:
        """The tensors that only stages see, and the address of each step's workspace."""
        made = {
            name: Tensor(self._between, numpy_type(self._tensors[name].dtype), sizes.shape(name))
            for step in steps
            for name in step.outputs
            if name not in self._outputs
        }
        nbytes: dict[str | int, int] = {name: tensor.nbytes for name, tensor in made.items()}
        nbytes |= {index: step.workspace for index, step in enumerate(steps) if step.workspace}
        uses: list[list[str | int]] = [
            [*map(self._memory_of, step.inputs), *step.outputs, index]
            for index, step in enumerate(steps)
        ]
        offsets, total = arena.place([*uses, list(made)] if self._keep_all else uses, nbytes)
        self._between.reserve(total)
        for name, tensor in made.items():
            tensor.offset = offsets[name]
        return made, [self._between.address + offsets.get(i, 0) for i in range(len(steps))]

    def bind(
        self,
        steps: list[Step],
        shapes: Mapping[str, Shape],
        values: Mapping[str, Shape],
        resources: ExitStack,
        capturable: bool,
    ) -> Binding:
        """`values` are those of the inputs that decide a shape. No earlier run may be under way."""
        interface, inputs, fixed = self.interface, {}, {}
        profile = interface.choose(shapes, values)
        contexts = [step.context for step in steps if isinstance(step, EngineStep)]
        for context in contexts:
            context.use_profile(profile, self._stream.handle)
        for name, shape in shapes.items():
            buffer = Buffer(resources, mirrored=True) if name in values else self._inputs[name]
            tensor = Tensor(
                buffer, numpy_type((interface.inputs.get(name) or self._tensors[name]).dtype), shape
            )
            buffer.reserve(tensor.nbytes)
            if name in values:  # one stage may read them on the host, and another on the GPU
                tensor.host.flat[:] = values[name]
                buffer.write(tensor.host)
                fixed[name] = tensor
            else:
                inputs[name] = tensor
        sizes = self.sizes(steps, shapes, fixed)
        if self._grows_scratch:
            self._scratch.reserve(max(context.scratch_needed() for context in contexts))
            for context in contexts:
                context.use_scratch(self._scratch)
        for name, buffer in self._constants.items():
            fixed[name] = Tensor(buffer, numpy_type(self._tensors[name].dtype), sizes.shape(name))
        made, workspaces = self._place_between(steps, sizes)
        for name in (n for step in steps for n in step.outputs if n in self._outputs):
            dtype = numpy_type(interface.outputs[name].dtype)
            made[name] = tensor = Tensor(self._outputs[name], dtype, sizes.shape(name))
            if -1 in tensor.shape:
                capturable = False
            else:
                tensor.buffer.reserve(tensor.nbytes)
        given = inputs | fixed
        readable, results = made | given, given | made  # an input may also be an output
        for step, workspace in zip(steps, workspaces, strict=True):
            reads = [readable[self._memory_of(name)] for name in step.inputs]
            step.bind(reads, [made[name] for name in step.outputs], workspace)
        outputs = {name: results[name] for name in interface.outputs}
        return Binding(self._stream, steps, inputs, outputs, resources, capturable)
