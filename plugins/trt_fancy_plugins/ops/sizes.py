"""Arithmetic on dimensions, so that an output's shape is written once.

The same code then runs on numbers, on dimensions not known yet, and on TensorRT's expressions.
"""

import operator
from collections.abc import Callable

ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "SUM": operator.add,
    "SUB": operator.sub,
    "PROD": operator.mul,
    "FLOOR_DIV": operator.floordiv,
    "MIN": min,
    "MAX": max,
}


class Size:
    """One dimension. `value` is None while it is not known."""

    def __init__(self, value: int | None) -> None:
        self.value = value

    def constant(self, value: int) -> "Size":
        """A known size of the same kind as this one."""
        return type(self)(value)

    def combine(self, operation: str, other: "Size | int") -> "Size":
        """`operation` is the name of one of TensorRT's DimensionOperations."""
        number = other if isinstance(other, int) else other.value
        if self.value is None or number is None:
            return Size(None)
        return Size(ARITHMETIC[operation](self.value, number))

    def __add__(self, other: "Size | int") -> "Size":
        return self.combine("SUM", other)

    def __sub__(self, other: "Size | int") -> "Size":
        return self.combine("SUB", other)

    def __mul__(self, other: "Size | int") -> "Size":
        return self.combine("PROD", other)

    def __floordiv__(self, other: "Size | int") -> "Size":
        return self.combine("FLOOR_DIV", other)


def broadcast(a: Size, b: Size) -> Size:
    if a == b or a.value == 1 or b.value not in (None, 1):
        return b
    if b.value == 1 or a.value is not None:
        return a
    # max(a, b) would be wrong for 0 and 1, so multiply it by min(a, b, 1).
    return a.combine("MAX", b) * a.combine("MIN", b).combine("MIN", 1)
