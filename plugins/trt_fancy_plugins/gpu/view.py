"""A tensor's layout in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]

FLOAT_TYPES = ("float32", "float16", "bfloat16")
ITEMSIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}


@dataclass(frozen=True)
class View:
    """A tensor without its address. Strides count elements.

    padding: (axis, length in memory) where the innermost axis is padded with zeros.
    """

    dtype: str
    shape: Shape
    strides: Shape
    padding: tuple[int, int] | None = None

    @classmethod
    def linear(cls, dtype: str, shape: Sequence[int]) -> "View":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(dtype, tuple(shape), strides)

    @classmethod
    def channels_last(cls, dtype: str, shape: Sequence[int], axis: int, multiple: int) -> "View":
        padded = -(-shape[axis] // multiple) * multiple
        *others, _ = cls.linear(dtype, [*shape[:axis], *shape[axis + 1 :], padded]).strides
        padding = (axis, padded) if padded != shape[axis] else None
        return cls(dtype, tuple(shape), (*others[:axis], 1, *others[axis:]), padding)

    @property
    def stored_shape(self) -> Shape:
        axis, length = self.padding or (-1, 0)
        return tuple(length if i == axis else size for i, size in enumerate(self.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape) * ITEMSIZE[self.dtype]
