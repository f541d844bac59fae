"""What one plugin node computes, as a list of steps that every back end reads.

y = clamp(gain * f(pre_gain * norm(x) * scale + bias + addend_gain * addend) * gate + offset)
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from trt_fancy_plugins.activation import Saved
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formula import Formula
from trt_fancy_plugins.registry import get_activation

MAX_RANK = 8
FLOAT_TYPES = ("float32", "float16", "bfloat16")

STATISTICS = ("mean", "variance", "gamma", "beta")
PER_AXIS = (*STATISTICS, "scale", "bias", "grad_bias")
FULL_SIZE = ("addend", "gate", "grad", "offset")
OPERANDS = (*PER_AXIS, *FULL_SIZE)
SCALARS = ("pre_gain", "addend_gain", "gain", "clamp_min", "clamp_max", "epsilon")

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Step:
    """x = formula(x, ...). Its other names are inputs of the node, by position, or scalars."""

    formula: Formula
    tensors: Mapping[str, int]
    scalars: Mapping[str, float]


@dataclass(frozen=True)
class Op:
    """The attributes of a plugin node, whose inputs are x, `operands`, then `tensor_params`.

    Inputs broadcast as in numpy. With `axes`, the per-axis operands and the tensor parameters
    instead have one dimension for each listed axis of x.

    With `order` 1 or 2, f is that derivative, x is the tensor saved by the forward pass (its input
    or its output, as `saved` says), and the incoming gradient is the operand "grad".
    """

    activation: str = "linear"
    params: Mapping[str, float] = field(default_factory=dict)
    operands: tuple[str, ...] = ()
    tensor_params: tuple[str, ...] = ()
    axes: tuple[int, ...] = ()
    pre_gain: float = 1.0
    addend_gain: float = 1.0
    gain: float = 1.0
    clamp_min: float = -math.inf
    clamp_max: float = math.inf
    epsilon: float = 1e-5
    order: int = 0
    saved: Saved = "input"

    def __post_init__(self) -> None:
        declared = get_activation(self.activation)
        if unknown := {*self.params, *self.tensor_params} - declared.params.keys():
            known = ", ".join(declared.params) or "none"
            raise FancyError(
                f"{self.activation} has no parameter {min(unknown)!r}; it has {known}."
            )
        if unknown := set(self.operands) - set(OPERANDS):
            raise FancyError(f"Unknown operand {min(unknown)!r}. Known: {', '.join(OPERANDS)}.")
        for names in (self.operands, self.tensor_params, self.axes):
            if len(set(names)) < len(names):
                raise FancyError(f"{list(names)} holds a duplicate. Name each once.")
        params = {**declared.params, **self.params}
        scalars = {k: float(v) for k, v in params.items() if k not in self.tensor_params}
        object.__setattr__(self, "params", scalars)
        for name, value in [*scalars.items(), *((name, getattr(self, name)) for name in SCALARS)]:
            if math.isnan(value):
                raise FancyError(f"{name} is NaN. Give a number.")
        if self.clamp_min > self.clamp_max:
            raise FancyError("clamp_min is above clamp_max. Swap them.")
        self._check_gradient()
        declared.formula(self.order, self.saved)

    def _check_gradient(self) -> None:
        if self.order not in (0, 1, 2) or self.saved not in ("input", "output"):
            raise FancyError("order must be 0, 1 or 2, and saved must be 'input' or 'output'.")
        if not self.order:
            if {"grad", "grad_bias"} & set(self.operands) or self.saved == "output":
                raise FancyError("An incoming gradient or a saved output needs order 1 or 2.")
            return
        allowed = {"grad", "grad_bias"} | ({"bias"} if self.saved == "input" else set())
        if "grad" not in self.operands or not allowed.issuperset(self.operands):
            raise FancyError(
                "A gradient takes the operand 'grad', and 'bias' only with a saved input "
                "(a saved output already holds it)."
            )
        if self.clamped or self.pre_gain != 1:
            raise FancyError("A gradient takes neither a clamp nor a pre_gain.")
        if self.saved == "output" and any(value < 0 for value in self.params.values()):
            raise FancyError(
                f"With a negative parameter, the output of {self.activation} does not tell the "
                "sign of its input. Save the input instead."
            )

    @property
    def clamped(self) -> bool:
        return (self.clamp_min, self.clamp_max) != (-math.inf, math.inf)

    @property
    def input_names(self) -> tuple[str, ...]:
        return ("x", *self.operands, *self.tensor_params)

    def is_per_axis(self, position: int) -> bool:
        """Whether the input at `position` is laid along `axes`."""
        if not self.axes or position == 0:
            return False
        return position > len(self.operands) or self.operands[position - 1] in PER_AXIS

    def may_be_full_size(self, position: int) -> bool:
        return position == 0 or (
            position <= len(self.operands) and self.operands[position - 1] in FULL_SIZE
        )

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        position = {name: 1 + index for index, name in enumerate(self.operands)}
        steps = []

        def add(*spellings: str, when: bool = True) -> None:
            """Appends the first spelling all of whose operands are present."""
            for formula in map(Formula, spellings if when else ()):
                names = sorted(formula.variables - {"x"})
                if all(name in position or name in SCALARS for name in names):
                    tensors = {name: position[name] for name in names if name in position}
                    scalars = {name: getattr(self, name) for name in names if name in SCALARS}
                    steps.append(Step(formula, tensors, scalars))
                    return

        add("x - mean")
        add("x * rsqrt(variance + epsilon)")
        add("x * gamma + beta", "x * gamma", "x + beta")
        add("x * pre_gain", when=self.pre_gain != 1)
        add("x * scale + bias", "x * scale", "x + bias")
        add("x + addend_gain * addend")
        add("x / gain", when=self.saved == "output" and self.gain not in (0, 1))
        first = 1 + len(self.operands)
        steps.append(
            Step(
                get_activation(self.activation).formula(self.order, self.saved),
                {name: first + index for index, name in enumerate(self.tensor_params)},
                self.params,
            )
        )
        add("x * gain", when=self.gain != 1)
        add("x * (grad + grad_bias)", "x * grad", "x * gate")
        add("x + offset")
        add("clip(x, clamp_min, clamp_max)", when=self.clamped)
        return tuple(steps)

    def check_types(self, dtypes: Sequence[str]) -> None:
        if len(dtypes) != len(self.input_names):
            raise FancyError(
                f"It has {len(dtypes)} inputs, but its attributes call for "
                f"{len(self.input_names)}: {', '.join(self.input_names)}."
            )
        if dtypes[0] == "int8":
            if not get_activation(self.activation).int8 or len(self.steps) > 1 or len(dtypes) > 1:
                raise FancyError("INT8 is for plain relu and clip only. Cast the input to a float.")
            return
        allowed = ("float64",) if dtypes[0] == "float64" else FLOAT_TYPES
        for name, dtype in zip(self.input_names, dtypes, strict=True):
            if dtype not in allowed:
                raise FancyError(f"Input {name} is {dtype}. Cast it to {' or '.join(allowed)}.")

    def placements(self, ranks: Sequence[int]) -> list[tuple[int, ...]]:
        """For each input, the axis of the output on which each of its dimensions lies."""
        rank = max(r for position, r in enumerate(ranks) if not self.is_per_axis(position))
        if rank > MAX_RANK:
            raise FancyError(f"Rank {rank} is above the limit of {MAX_RANK}. Reshape the input.")
        for axis in self.axes:
            if not -ranks[0] <= axis < ranks[0]:
                raise FancyError(f"Axis {axis} is out of range for an input of rank {ranks[0]}.")
        axes = tuple(axis % ranks[0] + rank - ranks[0] for axis in self.axes)
        if list(axes) != sorted(set(axes)):
            raise FancyError(f"List the axes {list(self.axes)} once each, in increasing order.")
        placements = []
        for position, own in enumerate(ranks):
            if self.is_per_axis(position) and own != len(axes):
                raise FancyError(
                    f"Input {self.input_names[position]} has rank {own}, but needs one dimension "
                    f"for each of the axes {list(self.axes)}."
                )
            placements.append(
                axes if self.is_per_axis(position) else tuple(range(rank - own, rank))
            )
        return placements

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        """Checks that the inputs fit together. A negative dimension is one not known yet."""
        placements = self.placements([len(shape) for shape in shapes])
        result = [1] * max(map(len, placements))
        for position in sorted(range(len(shapes)), key=self.is_per_axis):
            for axis, size in zip(placements[position], shapes[position], strict=True):
                stretches = not self.is_per_axis(position) and 1 in (size, result[axis])
                if not stretches and size != result[axis] and min(size, result[axis]) >= 0:
                    raise FancyError(
                        f"Input {self.input_names[position]} has length {size} on axis {axis}, "
                        f"where x, of shape {list(shapes[0])}, needs {result[axis]}."
                    )
                if result[axis] == 1 or (result[axis] < 0 and size > 1):
                    result[axis] = size
        return tuple(result)

    def reference(self, *inputs: Any) -> np.ndarray:
        """The result in float64."""
        arrays = [np.asarray(array).astype(np.float64) for array in inputs]
        shape = self.output_shape([array.shape for array in arrays])
        placements = self.placements([array.ndim for array in arrays])
        arrays = [
            np.expand_dims(array, tuple(set(range(len(shape))) - set(placement)))
            for array, placement in zip(arrays, placements, strict=True)
        ]
        x = np.broadcast_to(arrays[0], shape)
        for step in self.steps:
            tensors = {name: arrays[position] for name, position in step.tensors.items()}
            x = step.formula.reference(x, {**step.scalars, **tensors})
        return x
