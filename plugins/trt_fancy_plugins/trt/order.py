"""The order of a plugin's dimensions as TensorRT sees them.

TensorRT-RTX gives plugins only LINEAR tensors. To keep a convolution's channels-last memory, the
network shows such a tensor to the plugin transposed, as N x ... x C. Operators never see that:
they get N x C x ... with channels-last strides, as they do from the formats of full TensorRT.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from trt_fancy_plugins.gpu.view import Shape, View
from trt_fancy_plugins.ops.operator import Operator, Value

PADDED_TO = 8

T = TypeVar("T")


def channels_to_end(dims: Sequence[T]) -> list[T]:
    return [dims[0], *dims[2:], dims[1]]


def channels_from_end(dims: Sequence[T]) -> list[T]:
    return [dims[0], dims[-1], *dims[1:-1]]


@dataclass(frozen=True)
class Order:
    """How a plugin's tensors differ from its operator's.

    transposed: the positions of the inputs whose channels come last. The output follows the first.
    channels: unless 0, those tensors have this many channels, padded to a multiple of PADDED_TO.
    """

    transposed: tuple[int, ...] = ()
    channels: int = 0

    # No parameter of an activation can have a hyphen in its name.
    FIELDS: ClassVar[dict[str, type]] = {"channels-last": list, "real-channels": int}

    def to_fields(self) -> dict[str, Value]:
        values: dict[str, Value] = {
            "channels-last": list(self.transposed),
            "real-channels": self.channels,
        }
        return {name: value for name, value in values.items() if value}

    @classmethod
    def from_fields(cls, values: Mapping[str, Any]) -> Self:
        transposed, channels = (np.ravel(values.get(name, ())).tolist() for name in cls.FIELDS)
        return cls(tuple(transposed), *channels)

    def for_operator(self, dims: Sequence[T], position: int, size: Callable[[int], T]) -> list[T]:
        """An input's dimensions as the operator knows them. `size` makes one of a number."""
        if position not in self.transposed:
            return list(dims)
        return channels_from_end([*dims[:-1], size(self.channels) if self.channels else dims[-1]])

    def for_tensorrt(self, dims: Sequence[T], x: Sequence[T]) -> list[T]:
        """The operator's output as TensorRT sees it, given how that sees `x`."""
        if not self.transposed:
            return list(dims)
        return [*channels_to_end(dims)[:-1], x[-1] if self.channels else dims[1]]

    def shapes(self, inputs: Iterable[Sequence[int]]) -> list[Shape]:
        return [tuple(self.for_operator(tuple(dims), i, int)) for i, dims in enumerate(inputs)]

    def output_shape(self, op: Operator, inputs: Sequence[Shape]) -> Shape:
        return tuple(self.for_tensorrt(op.output_shape(self.shapes(inputs)), inputs[0]))

    def view(self, dtype: str, dims: Shape) -> View:
        """The memory of a transposed tensor."""
        shape = self.for_operator(dims, 0, int)
        return View.channels_last(dtype, shape, axis=1, multiple=PADDED_TO if self.channels else 1)


UNCHANGED = Order()
