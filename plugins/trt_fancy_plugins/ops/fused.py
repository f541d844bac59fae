"""The base class of operators that fuse an activation with scales, sums and a clamp."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas.registry import activations, get_activation
from trt_fancy_plugins.gpu.view import FLOAT_TYPES
from trt_fancy_plugins.ops.operator import Operator, Value
from trt_fancy_plugins.ops.step import Step

_NAME_LISTS = ("operands", "tensor_params")

SHARED_SCALARS = ("addend_gain", "gain", "clamp_min", "clamp_max")
SHARED_FIELDS: dict[str, type] = {
    **dict.fromkeys(("activation", *_NAME_LISTS), str),
    **dict.fromkeys(SHARED_SCALARS, float),
}


class FusedOperator(Operator):
    """An operator whose inputs are x, its `operands`, then its activation's `tensor_params`.

    Each family's dataclass declares the attributes below as its fields.
    """

    OPERANDS: ClassVar[tuple[str, ...]]
    """The terms that may be tensors."""

    FULL_SIZE: ClassVar[tuple[str, ...]]
    """The operands that may be as large as x."""

    FIELDS: ClassVar[Mapping[str, type]]
    """The type of each plugin field, apart from the activation's parameters."""

    ALWAYS_WRITTEN: ClassVar[tuple[str, ...]] = ("activation",)
    """The fields that are stored even at their defaults, as the activation's parameters are."""

    params: Mapping[str, float]
    operands: tuple[str, ...]
    tensor_params: tuple[str, ...]
    addend_gain: float
    gain: float
    clamp_min: float
    clamp_max: float

    @classmethod
    def clashes(cls, activation: str) -> set[str]:
        """Returns the parameters of a user's `activation` that are named like one of FIELDS."""
        return get_activation(activation).params.keys() & cls.FIELDS.keys()

    def _check_names(self) -> None:
        if unknown := set(self.operands) - set(self.OPERANDS):
            known = ", ".join(self.OPERANDS)
            raise FancyError(f"Unknown operand {min(unknown)!r}. Known: {known}.")
        for names in (self.operands, self.tensor_params):
            if len(set(names)) < len(names):
                raise FancyError(f"{list(names)} holds a duplicate. Name each once.")
        if taken := self.clashes(self.activation):
            raise FancyError(
                f"{self.plugin_name} has a field {min(taken)!r} of its own. "
                f"Rename that parameter of {self.activation}."
            )

    @property
    def input_names(self) -> tuple[str, ...]:
        return ("x", *self.operands, *self.tensor_params)

    def may_be_full_size(self, position: int) -> bool:
        return position == 0 or (
            position <= len(self.operands) and self.operands[position - 1] in self.FULL_SIZE
        )

    @property
    def clamped(self) -> bool:
        return (self.clamp_min, self.clamp_max) != (-math.inf, math.inf)

    def _renumbered(self, steps: Sequence[Step], operands: Sequence[str]) -> tuple[Step, ...]:
        """Maps the `steps` of an operator with only some `operands` to this operator's inputs."""
        positions = [0, *(1 + self.operands.index(name) for name in operands)]
        positions += range(1 + len(self.operands), len(self.input_names))
        return tuple(
            replace(step, tensors={name: positions[i] for name, i in step.tensors.items()})
            for step in steps
        )

    @classmethod
    def field_kinds(cls) -> dict[str, type]:
        params = (name for activation in activations().values() for name in activation.params)
        return {**cls.FIELDS, **{name: float for name in params if name not in cls.FIELDS}}

    def to_fields(self) -> dict[str, Value]:
        """A subclass must add any field that is not named after one of its attributes."""
        fields: dict[str, Value] = {"activation": self.activation, **self.params}
        for name, kind in self.FIELDS.items():
            value, default = getattr(self, name, None), getattr(type(self), name, None)
            if value != default or name in self.ALWAYS_WRITTEN:
                fields[name] = ",".join(value or ()) if name in _NAME_LISTS else kind(value)
        return fields

    @classmethod
    def _arguments(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        arguments = {name: value for name, value in values.items() if name in cls.FIELDS}
        for name in arguments.keys() & _NAME_LISTS:
            arguments[name] = tuple(filter(None, arguments[name].split(",")))
        return arguments | {"params": {k: v for k, v in values.items() if k not in cls.FIELDS}}

    @classmethod
    def from_fields(cls, values: Mapping[str, Any]) -> Self:
        return cls(**cls._arguments(values))

    def _accepted_types(self, x: str) -> Sequence[str]:
        """Returns the types that the inputs may have when the first has the type `x`."""
        return FLOAT_TYPES

    def check_types(self, dtypes: Sequence[str]) -> None:
        if len(dtypes) != len(self.input_names):
            raise FancyError(
                f"It has {len(dtypes)} inputs, but its attributes call for "
                f"{len(self.input_names)}: {', '.join(self.input_names)}."
            )
        accepted = self._accepted_types(dtypes[0])
        for name, dtype in zip(self.input_names, dtypes, strict=True):
            if dtype not in accepted:
                raise FancyError(f"Input {name} is {dtype}. Cast it to {' or '.join(accepted)}.")
