"""Runs a program in which the data decides a length, as two programs with a wait between them."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.interface import Input, Inputs
from trt_fancy_plugins.io.profiles import ShapeRange
from trt_fancy_plugins.io.tensors import TensorInfo
from trt_fancy_plugins.runtime.binding import Binding
from trt_fancy_plugins.runtime.loaded import LoadedProgram
from trt_fancy_plugins.runtime.memory import Stream
from trt_fancy_plugins.runtime.slots import Slots
from trt_fancy_plugins.saved.program import DataLength, Program, Stage


def halves(program: Program, length: DataLength) -> tuple[Program, Program]:
    """The first outputs the length and whatever else the second reads from it.

    The second begins with the first stage that reads the length, which is one of its inputs.
    """
    whole, tensors = program.interface, program.tensors
    start = next(i for i, stage in enumerate(program.stages) if length.name in stage.inputs)
    early, late = program.stages[:start], program.stages[start:]

    def half(stages: list[Stage], outputs: dict[str, TensorInfo], extra: Inputs) -> Program:
        used = {*outputs, *(name for stage in stages for name in stage.inputs)}
        profiles = [part | extra for part in whole.profiles]
        interface = replace(whole, inputs=whole.inputs | extra, outputs=outputs, profiles=profiles)
        constants = {name: data for name, data in program.constants.items() if name in used}
        return Program(interface, stages, tensors, constants)

    read = {length.source, *(tensors[name].memory for stage in late for name in stage.inputs)}
    handed = {
        n: TensorInfo(tensors[n].dtype) for stage in early for n in stage.outputs if n in read
    }
    made_late = {length.name, *(name for stage in late for name in stage.outputs)}
    last = {name: info for name, info in whole.outputs.items() if name in made_late}
    others = {name: info for name, info in whole.outputs.items() if name not in last}
    shape = (1,) * len(tensors[length.name].shape)
    span = ShapeRange((length.low,), (length.low,), (length.high,))
    number = Input(tensors[length.name].dtype, ShapeRange(shape, shape, shape), span)
    return half(early, handed | others, {}), half(late, last, {length.name: number})


class _Relay(Binding):
    """Each launch binds the second half anew. Only then does it have `outputs` and all `steps`."""

    def __init__(self, first: Binding, bind_second: Callable[[], Binding], outputs: list[str]):
        self._first = self._second = first
        self._bind_second, self._names = bind_second, outputs
        self.steps, self.inputs, self.outputs = first.steps, first.inputs, {}

    @property
    def replays(self) -> bool:
        return self._first.replays and self._second.replays

    def launch(self) -> None:
        self._first.launch()
        self._second = self._bind_second()
        self._second.launch()
        made = self._first.outputs | self._second.outputs
        self.steps = [*self._first.steps, *self._second.steps]
        self.outputs = {name: made[name] for name in self._names}


class Halves:
    """Stands in for `Slots`. Each half has slots of its own, and so its own CUDA graphs."""

    def __init__(
        self,
        program: Program,
        length: DataLength,
        load: Callable[..., LoadedProgram],
        stream: Stream,
        resources: ExitStack,
    ) -> None:
        self._length, self._stream, self._outputs = length, stream, list(program.interface.outputs)
        early, late = halves(program, length)
        self.programs = [first := load(early), load(late, after=first)]
        self._first, self._second = (Slots(half, stream, resources) for half in self.programs)

    def _bind_second(
        self, first: Binding, shapes: Mapping[str, Shape], values: Mapping[str, Shape], wait: bool
    ) -> Binding:
        length, number = self._length, first.outputs[self._length.source]
        self._stream.copy(number.buffer.host, number.address, number.nbytes)
        self._stream.synchronize()
        if not length.low <= (value := number.host.item()) <= length.high:
            raise FancyError(
                f"These inputs give {length.name!r} the value {value:,}, and the staged program "
                f"takes {length.low:,} to {length.high:,}. Check the inputs that set this length. "
                "If they are right, run the engine beside the program, with --path engine."
            )
        handed = {name: tensor.shape for name, tensor in first.outputs.items()}
        shapes = {**handed, **shapes, length.name: number.shape}
        return self._second.binding(shapes, {**values, length.name: (value,)}, wait)

    def binding(
        self, shapes: Mapping[str, Shape], values: Mapping[str, Shape], wait: bool = False
    ) -> Binding:
        first = self._first.binding(shapes, values, wait)
        return _Relay(first, partial(self._bind_second, first, shapes, values, wait), self._outputs)
