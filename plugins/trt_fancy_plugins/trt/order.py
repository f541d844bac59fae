"""The order of a plugin's dimensions as TensorRT sees them.

TensorRT-RTX gives plugins only LINEAR tensors. To keep a convolution's channels-last memory, the
network shows such a tensor to the plugin transposed, as N x ... x C. Operators never see that:
they get N x C x ... with channels-last strides, as they do from the formats of full TensorRT.

Those formats take the third axis from the end for the channels. So the network shows full TensorRT
an N x C x L tensor as N x C x L x 1, and operators do not see that axis either.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from trt_fancy_plugins.gpu.view import Shape, View
from trt_fancy_plugins.ops.operator import BaseOperator, Value
from trt_fancy_plugins.ops.sizes import Size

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
    widened: the positions of the inputs that end in an extra axis of 1. Again the output follows
        the first. A plugin has either these or transposed ones.
    """

    transposed: tuple[int, ...] = ()
    channels: int = 0
    widened: tuple[int, ...] = ()

    # No parameter of an activation can have a hyphen in its name.
    FIELDS: ClassVar[dict[str, type]] = {
        "channels-last": list,
        "real-channels": int,
        "extra-axis": list,
    }

    def to_fields(self) -> dict[str, Value]:
        values: dict[str, Value] = {
            "channels-last": list(self.transposed),
            "real-channels": self.channels,
            "extra-axis": list(self.widened),
        }
        return {name: value for name, value in values.items() if value}

    @classmethod
    def from_fields(cls, values: Mapping[str, Any]) -> Self:
        transposed, channels, widened = (
            np.ravel(values.get(name, ())).tolist() for name in cls.FIELDS
        )
        return cls(tuple(transposed), channels[0] if channels else 0, tuple(widened))

    def for_operator(self, dims: Sequence[T], position: int, size: Callable[[int], T]) -> list[T]:
        """An input's dimensions as the operator knows them. `size` converts a number to one."""
        if position in self.widened:
            return list(dims[:-1])
        if position not in self.transposed:
            return list(dims)
        return channels_from_end([*dims[:-1], size(self.channels) if self.channels else dims[-1]])

    def for_tensorrt(self, dims: Sequence[T], x: Sequence[T]) -> list[T]:
        """The output's dimensions as TensorRT sees them. `x` has TensorRT's for the first input."""
        if self.widened:
            return [*dims, x[-1]]
        if not self.transposed:
            return list(dims)
        return [*channels_to_end(dims)[:-1], x[-1] if self.channels else dims[1]]

    def shapes(self, inputs: Iterable[Sequence[int]]) -> list[Shape]:
        return [tuple(self.for_operator(tuple(dims), i, int)) for i, dims in enumerate(inputs)]

    def output_sizes(self, op: BaseOperator, inputs: Sequence[Sequence[Size]]) -> list[list[Size]]:
        """The dimensions of the outputs from those of the inputs, both as TensorRT sees them."""
        given = [
            self.for_operator(dims, position, lambda size: inputs[0][0].constant(size))
            for position, dims in enumerate(inputs)
        ]
        return [self.for_tensorrt(sizes, inputs[0]) for sizes in op.sizes_of_outputs(given)]

    def output_shapes(self, op: BaseOperator, inputs: Sequence[Shape]) -> list[Shape]:
        """The same on numbers, which it checks."""
        shapes = op.output_shapes(self.shapes(inputs))
        return [tuple(self.for_tensorrt(shape, inputs[0])) for shape in shapes]

    def view(self, dtype: str, dims: Shape) -> View:
        """The operator's view of a transposed tensor."""
        shape = self.for_operator(dims, 0, int)
        return View.channels_last(dtype, shape, axis=1, multiple=PADDED_TO if self.channels else 1)

    def narrowed(self, view: View, position: int) -> View:
        """An input's view without the extra axis, if it has one."""
        if position not in self.widened:
            return view
        return replace(view, shape=view.shape[:-1], strides=view.strides[:-1])


UNCHANGED = Order()
