"""Works out a program's boundary sizes from the sizes of its inputs."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.tensors import shape_text
from trt_fancy_plugins.saved.program import Boundary

_OPERATIONS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


@lru_cache(maxsize=4096)
def _parsed(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def _value(node: ast.expr, known: Mapping[str, int]) -> int | None:
    match node:
        case ast.Name(name):
            return known.get(name)
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return -number
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATIONS:
            a, b = _value(left, known), _value(right, known)
            return None if a is None or b is None else _OPERATIONS[type(operation)](a, b)
    raise ValueError(f"{ast.unparse(node)!r} is not a size")


def evaluate(size: int | str, known: Mapping[str, int]) -> int | None:
    """Evaluates an expression of names, integers, +, * and //. None if a name is not `known`."""
    if isinstance(size, int):
        return size
    return known[size] if size in known else _value(_parsed(size), known)


class ProgramSizes:
    """The shapes of a program's tensors in one run.

    An input gives each name in its shape a value. A size that has no formula in those, such as
    that of a pooling which rounds up, takes its value from the first stage that makes it.
    """

    def __init__(self, tensors: Mapping[str, Boundary]) -> None:
        self._tensors = tensors
        self._known: dict[str, int] = {}
        self._shapes: dict[str, Shape] = {}

    def settle(self, name: str, shape: Shape) -> None:
        """Records the `shape` that the caller or a stage gave to the tensor `name`."""
        if tensor := self._tensors.get(name):
            shape = shape[: len(tensor.shape)]  # an engine may have added an axis of length 1
            for size, actual in zip(tensor.shape, shape, strict=True):
                if (expected := evaluate(size, self._known)) is None:
                    self._known[str(size)] = actual
                elif expected != actual:
                    raise FancyError(
                        f"The input shapes do not fit together: {name!r} is {shape_text(shape)}, "
                        f"where the model needs {expected} in place of {actual}."
                    )
        self._shapes[name] = shape

    def shape(self, name: str) -> Shape:
        """Returns the shape of a tensor that is recorded or constant, or of its transpose."""
        if name not in self._shapes:
            sizes = (evaluate(size, self._known) for size in self._tensors[name].shape)
            self._shapes[name] = tuple(size for size in sizes if size is not None)
        return self._shapes[name]
