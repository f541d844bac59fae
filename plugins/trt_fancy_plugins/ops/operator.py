"""What an operator family provides at run time."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, ClassVar, Self

import numpy as np

from trt_fancy_plugins.gpu.launch import Launcher, Plan
from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.gpu.view import Shape, View
from trt_fancy_plugins.ops.sizes import Size, broadcast

Value = str | int | float | list[int]
"""The value of a plugin field."""
Permutation = list[int] | None
"""The `perm` of a Transpose, or None where there is none."""


class BaseOperator(ABC):
    """The attributes of one plugin node. Each family subclasses this with a frozen dataclass."""

    PLUGINS: ClassVar[tuple[str, ...]]
    """The names of the family's plugins, which are also the op types of their ONNX nodes."""

    activation: str
    """The name of the activation that it applies."""

    @property
    def plugin_name(self) -> str:
        """The plugin among PLUGINS that suits these attributes."""
        return self.PLUGINS[0]

    @property
    @abstractmethod
    def input_names(self) -> tuple[str, ...]:
        """The role of each input, in order."""

    @property
    def output_count(self) -> int:
        return 1

    def may_be_full_size(self, position: int) -> bool:
        """Whether the input at `position` is data that may take the type of the first input."""
        return False

    # Fields

    @classmethod
    @abstractmethod
    def field_kinds(cls) -> dict[str, type]:
        """Returns the type of every field that a plugin may have: str, int, float or list."""

    @abstractmethod
    def to_fields(self) -> dict[str, Value]:
        """Returns the attributes as plugin fields."""

    @classmethod
    @abstractmethod
    def from_fields(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `to_fields`. Each of `values` has its field's type, or is a tuple."""

    # Types, layouts and shapes

    @abstractmethod
    def check_types(self, dtypes: Sequence[str]) -> None:
        """Raises FancyError unless the inputs may have the types `dtypes`."""

    @abstractmethod
    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        """Raises FancyError unless the inputs' `shapes` fit together. Negative means not known."""

    @property
    def needs_rank(self) -> bool:
        """Whether the attributes mean nothing until the rank of x is known."""
        return True

    def takes_channels_last(self, ranks: Sequence[int]) -> bool:
        """Whether the first input and the output may be channels-last, for inputs of `ranks`."""
        return False

    @property
    def shaped_by(self) -> tuple[int, ...]:
        """The positions of the inputs whose broadcast is the output's shape, if it is one."""
        return ()

    @abstractmethod
    def output_types(self, dtypes: Sequence[str]) -> list[str]:
        """Returns the type of each output, for inputs of `dtypes`."""

    @abstractmethod
    def sizes_of_outputs(self, shapes: Sequence[Sequence[Size]]) -> list[list[Size]]:
        """Computes the dimensions of each output from the inputs' `shapes`."""

    def output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Checks the inputs' `shapes`, and returns the outputs'. Negative means not known."""
        self.check_shapes(shapes)
        outputs = self.sizes_of_outputs([[Size(n if n >= 0 else None) for n in s] for s in shapes])
        return [tuple(-1 if n.value is None else n.value for n in sizes) for sizes in outputs]

    # Kernels

    def workspace(self, shapes: Sequence[Shape]) -> int:
        """Returns the bytes of scratch memory for inputs of `shapes`, or for any smaller ones."""
        return 0

    @abstractmethod
    def sources(self, dtypes: Sequence[str]) -> list[Source]:
        """Returns every kernel that may be launched for inputs of `dtypes`, whatever the shapes."""

    @abstractmethod
    def plan_for(self, inputs: Sequence[View], outputs: Sequence[View], aligned: bool) -> Plan:
        """Plans the launches for `inputs` and `outputs`, at any address unless `aligned`."""

    def launcher(self, inputs: Sequence[View], *outputs: View) -> Launcher:
        """Plans for `inputs` and `outputs`, and loads the compiled kernels on the current GPU."""
        return Launcher(self.plan_for(inputs, outputs, True), self.plan_for(inputs, outputs, False))

    # Checking

    @abstractmethod
    def expected(self, inputs: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each output for `inputs` in float64, with how far each element may be from it."""

    def excerpt(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Cuts matching parts out of `arrays` (inputs, then outputs), for a quicker check."""
        return arrays


class Operator(BaseOperator):
    """An operator whose first input is called x, and that has one output, of the same type."""

    IN_PLACE: ClassVar[bool] = True
    """Whether the output may be one of the inputs."""

    def takes_channels_last(self, ranks: Sequence[int]) -> bool:
        return ranks[0] == max(ranks)

    @property
    def shaped_by(self) -> tuple[int, ...]:
        """A family whose output has another shape gives none, and overrides `output_sizes`."""
        return (0,)

    def output_sizes(self, shapes: Sequence[Sequence[Size]]) -> list[Size]:
        """Computes the output's dimensions from the inputs' `shapes`."""
        shaping = [shapes[position] for position in self.shaped_by]
        return [
            reduce(broadcast, (shape[-back] for shape in shaping if len(shape) >= back))
            for back in range(max(map(len, shaping)), 0, -1)
        ]

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        """Checks the inputs' `shapes`, and returns the output's. Negative means not known."""
        return self.output_shapes(shapes)[0]

    @abstractmethod
    def plan(self, inputs: Sequence[View], output: View, aligned: bool = True) -> Plan:
        """Plans the launches for `inputs` and `output`, at any address unless `aligned`."""

    @abstractmethod
    def reference(self, *inputs: Any) -> np.ndarray:
        """Computes the result in float64, from numpy `inputs`."""

    @abstractmethod
    def error_bound(self, inputs: Sequence[np.ndarray], expected: np.ndarray) -> np.ndarray:
        """Returns how far each element may be from `expected`, the reference for `inputs`."""

    def output_types(self, dtypes: Sequence[str]) -> list[str]:
        return [dtypes[0]]

    def sizes_of_outputs(self, shapes: Sequence[Sequence[Size]]) -> list[list[Size]]:
        return [self.output_sizes(shapes)]

    def plan_for(self, inputs: Sequence[View], outputs: Sequence[View], aligned: bool) -> Plan:
        return self.plan(inputs, outputs[0], aligned)

    def expected(self, inputs: Sequence[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        result = self.reference(*inputs)
        yield result, self.error_bound(inputs, result)


class GeneratedOperator(BaseOperator):
    """An operator whose kernel is generated, for tensors of any types and in any order of axes."""

    @property
    @abstractmethod
    def dimensions(self) -> list[Sequence[Hashable]]:
        """Labels the dimensions of each input, and then of each output. Equal ones correspond, and
        those of length 1 are falsy."""

    @abstractmethod
    def reordered(self, channels_last: Sequence[bool]) -> tuple[Self, list[Permutation]]:
        """Returns the operator that runs fastest if these of its tensors are channels-last, and
        the Transpose that leads from each tensor to that operator's."""

    @abstractmethod
    def with_output_types(self, dtypes: Sequence[str]) -> Self: ...
