"""The values of a region while it is read, and their assembly into a program."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trt_fancy.families.region.axes import Axis, Dims, all_axes, leaves
from trt_fancy.graph.dataflow import reach
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy_plugins.ops.region.program import DYNAMIC, Operation, Output, Port, Program


@dataclass(frozen=True, eq=False)
class Input:
    """A tensor from outside, with its dimensions as they are stored. See Port for `slices`."""

    tensor: Operand
    dims: Dims
    slices: tuple[tuple[int, int, int], ...] = ()


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    arguments: tuple["Term", ...]


Term = Input | Step | float


class Value(NamedTuple):
    """A tensor of the graph: what it holds, and the dimensions under which it shows that.

    was_narrowed: it follows from a Cast to fewer bits, whose rounding a region leaves out.
    """

    term: Term
    dims: Dims
    was_narrowed: bool = False


class Steps:
    """Makes steps, each once, and in the form that the kernel computes best."""

    def __init__(self) -> None:
        self.made: dict[tuple[str, tuple[Term, ...]], Step] = {}

    def __call__(self, name: str, *arguments: Term) -> Term:
        match name, arguments:
            case (
                ("*", (x, 1.0) | (1.0, x)) | ("/", (x, 1.0)) | ("pow", (x, 1.0)) | ("linear", (x,))
            ):
                return x
            case ("+", (x, 0.0) | (0.0, x)) | ("-", (x, 0.0)):
                return x
            case "+", (x, Step("*", (-1.0, y) | (y, -1.0))) | (Step("*", (-1.0, y) | (y, -1.0)), x):
                return self("-", x, y)
            case "*", (x, y) if x is y:
                return self("square", x)
            case "clip", (x, least, math.inf):
                return self("max", x, least)
            case "pow", (x, 2.0):
                return self("square", x)
            case "pow", (x, 3.0):
                return self("*", self("square", x), x)
            case "/", (1.0, Step("sqrt", (x,))):
                return self("rsqrt", x)
            case "mean", (Step("square", (Step("-", (x, Step("mean", (y,)))),)),) if x is y:
                return self("variance", x)
        return self.made.setdefault((name, arguments), Step(name, arguments))


def _arguments(term: Term) -> Sequence[Term]:
    return term.arguments if isinstance(term, Step) else ()


class Assembly:
    """Numbers what `outputs` need. Each of those is a value with its type."""

    def __init__(self, steps: Steps, reduced: Sequence[Axis], outputs: Sequence[tuple[Value, str]]):
        needed = reach([value.term for value, _ in outputs], _arguments)
        self.steps = [step for step in steps.made.values() if step in needed]
        terms = [*(a for step in self.steps for a in step.arguments), *(v.term for v, _ in outputs)]
        inputs = dict.fromkeys(term for term in terms if isinstance(term, Input))
        self.inputs = sorted(inputs, key=self._precedence)
        numbers = tuple(dict.fromkeys(term for term in terms if isinstance(term, float)))
        forms = [*(given.dims for given in self.inputs), *(value.dims for value, _ in outputs)]
        shown = sorted(map(all_axes, forms), key=len, reverse=True)
        axes = dict.fromkeys([*(axis for own in shown for axis in own), *leaves(reduced)])
        self._axes: Mapping[Axis, int] = {axis: index for index, axis in enumerate(axes)}
        index = {term: at for at, term in enumerate((*self.inputs, *numbers, *self.steps))}
        self.program = Program(
            tuple(axis.length if isinstance(axis.length, int) else DYNAMIC for axis in axes),
            tuple(sorted(self._axes[axis] for axis in leaves(reduced))),
            tuple(Port(self._dims(given.dims), given.slices) for given in self.inputs),
            numbers,
            tuple(Operation(s.name, tuple(index[a] for a in s.arguments)) for s in self.steps),
            tuple(Output(self._dims(v.dims), (), index[v.term], dtype) for v, dtype in outputs),
        )

    @staticmethod
    def _precedence(given: Input) -> tuple[bool, int]:
        """The largest run-time tensor comes first."""
        return isinstance(given.tensor, np.ndarray), -len(all_axes(given.dims))

    def _dims(self, dims: Dims) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(self._axes[axis] for axis in leaves(dim)) for dim in dims)

    def small_statistics(self) -> Iterator[Step]:
        """Those that are not of a full-size value."""
        for step, (value, (_, arguments)) in zip(
            self.steps, self.program.numbered_steps, strict=True
        ):
            if value in self.program.statistics and not self.program.is_full(arguments[0]):
                yield step
