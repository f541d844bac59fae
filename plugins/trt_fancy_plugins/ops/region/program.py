"""A region's program: its axes, the way in which each tensor lies along them, and its steps.

The values are numbered: first the inputs, then the numbers, then the result of each step.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import msgspec

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import FLOAT_TYPES
from trt_fancy_plugins.ops.region.steps import POINTWISE, STATISTICS

Axes = tuple[int, ...]
LIMITS = {"axes": 8, "inputs": 12, "outputs": 4, "numbers": 64, "steps": 96, "statistics": 4}
DYNAMIC = -1


@dataclass(frozen=True)
class Port:
    """How a tensor lies along the program's axes.

    dims: for each dimension, the axes that it merges, outermost first. One of length 1 has none.
    slices: (dimension, start, stored length) for each dimension of which only a part is read.
    """

    dims: tuple[Axes, ...]
    slices: tuple[tuple[int, int, int], ...] = ()

    @property
    def axes(self) -> Axes:
        """In the order of memory."""
        return tuple(axis for dim in self.dims for axis in dim)

    def transposed(self, order: Sequence[int]) -> Self:
        slices = tuple((order.index(dim), *rest) for dim, *rest in self.slices)
        return replace(self, dims=tuple(self.dims[dim] for dim in order), slices=slices)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Output(Port):
    """The tensor to which `value` is written."""

    value: int = 0
    dtype: str = "float32"


class Operation(NamedTuple):
    """One of POINTWISE or STATISTICS, applied to earlier values."""

    name: str
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Program:
    """`axes` has the length of each axis, or DYNAMIC. All statistics run over the `reduced` ones.

    Along a dynamic axis, an input may have length 1 where others do not, and then broadcasts.
    """

    axes: tuple[int, ...]
    reduced: Axes
    inputs: tuple[Port, ...]
    numbers: tuple[float, ...]
    steps: tuple[Operation, ...]
    outputs: tuple[Output, ...]

    def to_text(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> Self:
        try:
            program = msgspec.convert(json.loads(text), cls)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            fault = str(error)[:200]
        else:
            fault = program.fault()
        if fault:
            raise FancyError(f"Its program is damaged ({fault}). Convert the original model again.")
        return program

    @property
    def ports(self) -> tuple[Port, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def first_step(self) -> int:
        """The number of the first step's value."""
        return len(self.inputs) + len(self.numbers)

    @property
    def numbered_steps(self) -> Iterator[tuple[int, Operation]]:
        return enumerate(self.steps, self.first_step)

    @cached_property
    def statistics(self) -> dict[int, Operation]:
        return {value: step for value, step in self.numbered_steps if step.name in STATISTICS}

    @cached_property
    def spans(self) -> list[frozenset[int]]:
        """The axes along which each value varies."""
        spans = [frozenset(port.axes) for port in self.inputs]
        spans += [frozenset()] * len(self.numbers)
        for name, arguments in self.steps:
            span = frozenset[int]().union(*(spans[value] for value in arguments))
            spans.append(span.difference(self.reduced) if name in STATISTICS else span)
        return spans

    @cached_property
    def depths(self) -> list[int]:
        """How many statistics, one after another, each value has to wait for."""
        depths = [0] * self.first_step
        for name, arguments in self.steps:
            depths.append(max(depths[value] for value in arguments) + (name in STATISTICS))
        return depths

    def is_full(self, value: int) -> bool:
        return len(self.spans[value]) == len(self.axes)

    @property
    def largest(self) -> int:
        """The position of the first input that has the most axes."""
        return max(range(len(self.inputs)), key=lambda position: len(self.spans[position]))

    @property
    def passes(self) -> int:
        """How often the kernel goes over the inputs, for statistics and for full-size outputs."""
        full = (self.depths[out.value] + 1 for out in self.outputs if self.is_full(out.value))
        return max(*self.depths, *full)

    def without_variances(self) -> Self:
        """The same, with each variance as the mean of the squared distances from the mean."""
        steps: dict[Operation, int] = {}
        values = list(range(self.first_step))

        def add(name: str, *arguments: int) -> int:
            return steps.setdefault(Operation(name, arguments), self.first_step + len(steps))

        for name, arguments in self.steps:
            x, *others = (values[argument] for argument in arguments)
            if name == "variance":
                name, x = "mean", add("square", add("-", x, add("mean", x)))
            values.append(add(name, x, *others))
        outputs = tuple(replace(out, value=values[out.value]) for out in self.outputs)
        return replace(self, steps=tuple(steps), outputs=outputs)

    def shown_axis(self, dim: Axes) -> int | None:
        """The dynamic axis whose length follows from that of an input's dimension, if one does."""
        dynamic = [axis for axis in dim if self.axes[axis] == DYNAMIC]
        return dynamic[0] if len(dynamic) == 1 else None

    def fixed_length(self, dim: Axes) -> int:
        """The product of those of the axes that are not dynamic."""
        return math.prod(self.axes[axis] for axis in dim if self.axes[axis] != DYNAMIC)

    def _port_fault(self, port: Port) -> str:
        if len(port.dims) > 8 or not set(port.axes) <= set(range(len(self.axes))):
            return "a tensor has an unknown axis"
        if len(set(port.axes)) < len(port.axes):
            return "a tensor has one axis twice"
        for dim, start, length in port.slices:
            if isinstance(port, Output) or not 0 <= dim < len(port.dims):
                return "a slice is not of an input's dimension"
            if any(self.axes[axis] == DYNAMIC for axis in port.dims[dim]):
                return "a slice has a dynamic length"
            if not 0 <= start <= length - self.fixed_length(port.dims[dim]):
                return "a slice lies outside its tensor"
        return ""

    def _form_fault(self) -> str:
        for kind, limit in LIMITS.items():
            if len(getattr(self, kind)) > limit:
                return f"it has more than {limit} {kind}"
        if not (self.axes and self.inputs and self.outputs):
            return "it lacks axes, inputs or outputs"
        if any(length != DYNAMIC and not 0 < length < 2**31 for length in self.axes):
            return "an axis has an impossible length"
        if not set(self.reduced) <= set(range(len(self.axes))):
            return "it reduces an unknown axis"
        if bool(self.reduced) != bool(self.statistics):
            return "its statistics and its reduced axes disagree"
        for value, (name, arguments) in self.numbered_steps:
            if name not in POINTWISE and name not in STATISTICS:
                return f"it has the unknown operation {name[:40]!r}"
            count = 1 if name in STATISTICS else len(POINTWISE[name].arguments)
            if len(arguments) != count or not all(0 <= earlier < value for earlier in arguments):
                return f"{name} has the wrong arguments"
        return next(filter(None, map(self._port_fault, self.ports)), "")

    def can_write(self, out: Output) -> bool:
        """Whether it has the axes of its value, which is full-size or shaped like a statistic."""
        span, kept = self.spans[out.value], set(range(len(self.axes))).difference(self.reduced)
        return span == set(out.axes) and (self.is_full(out.value) or span == kept)

    def fault(self) -> str:
        """Why no kernel can be made of it, or "" if one can."""
        if fault := self._form_fault():
            return fault
        shown = {self.shown_axis(dim) for port in self.inputs for dim in port.dims}
        if any(length == DYNAMIC and axis not in shown for axis, length in enumerate(self.axes)):
            return "the length of a dynamic axis does not follow from its inputs"
        if not all(self.is_full(step.arguments[0]) for step in self.statistics.values()):
            return "a statistic is not of a full-size value"
        for out in self.outputs:
            if out.dtype not in FLOAT_TYPES or not 0 <= out.value < len(self.spans):
                return "an output has an unknown type or value"
            if not self.can_write(out):
                return "an output is neither full-size nor a statistic"
        return ""
