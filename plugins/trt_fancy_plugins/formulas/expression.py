"""The expression language in which activations are declared.

A formula is a Python expression over `x` and named parameters. The same text is evaluated in
float64, printed as CUDA and lowered to ONNX, so the three cannot drift apart.
"""

import ast
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formula import FUNCTIONS

T = TypeVar("T")


_OPERATORS: dict[type[ast.AST], tuple[str, Callable[..., Any]]] = {
    ast.Add: ("+", np.add),
    ast.Sub: ("-", np.subtract),
    ast.Mult: ("*", np.multiply),
    ast.Div: ("/", np.divide),
    ast.USub: ("neg", np.negative),
    ast.Lt: ("<", np.less),
    ast.LtE: ("<=", np.less_equal),
    ast.Gt: (">", np.greater),
    ast.GtE: (">=", np.greater_equal),
    ast.And: ("&&", np.logical_and),
}
_FLOAT64 = {name: run for name, (_, run) in FUNCTIONS.items()} | dict(_OPERATORS.values())

# A number, a name, or (operator, *arguments).
Tree = float | str | tuple[Any, ...]


def _power(base: Tree, exponent: Tree) -> Tree:
    """Small whole powers are products, which are faster and closer than pow."""
    square = ("square", base)
    products: dict[Tree, Tree] = {2.0: square, 3.0: ("*", square, base), 4.0: ("square", square)}
    return products.get(exponent, ("pow", base, exponent))


def _tree(node: ast.expr) -> Tree:
    match node:
        case ast.Constant(int(value) | float(value)) if math.isfinite(value):
            return float(value)
        case ast.Name(name):
            return math.pi if name == "pi" else name
        case ast.BinOp(left, ast.Pow(), right):
            return _power(_tree(left), _tree(right))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return (_OPERATORS[type(op)][0], _tree(left), _tree(right))
        case ast.UnaryOp(ast.USub(), operand):
            return ("neg", _tree(operand))
        case ast.Compare(left, [test], [right]) if type(test) in _OPERATORS:
            return (_OPERATORS[type(test)][0], _tree(left), _tree(right))
        case ast.BoolOp(ast.And(), [left, right]):
            return ("&&", _tree(left), _tree(right))
        case ast.Call(ast.Name(name), arguments, []) if name in FUNCTIONS:
            if len(arguments) == FUNCTIONS[name][0]:
                return (name, *map(_tree, arguments))
    raise FancyError(
        f"A formula cannot hold `{ast.unparse(node)}`. Use numbers, pi, + - * / ^, < <= > >=, "
        f"`and`, and these functions: {', '.join(FUNCTIONS)}."
    )


@cache
def parse(text: str) -> Tree:
    try:
        # Python's own ^ binds more loosely than +.
        return _tree(ast.parse(text.strip().replace("^", "**"), mode="eval").body)
    except SyntaxError as error:
        raise FancyError(f"The formula `{text}` is not a Python expression.") from error


def fold(tree: Tree, leaf: Callable[[float | str], T], apply: Callable[..., T]) -> T:
    """Interprets a tree bottom-up: `apply(operator, *arguments)` over `leaf(number or name)`."""
    if isinstance(tree, tuple):
        return apply(tree[0], *(fold(argument, leaf, apply) for argument in tree[1:]))
    return leaf(tree)


@cache
def _symbols(text: str) -> frozenset[str]:
    return fold(
        parse(text),
        lambda leaf: frozenset([leaf] if isinstance(leaf, str) else []),
        lambda name, *arguments: frozenset([name]).union(*arguments),
    )


def _cuda_call(name: str, *arguments: str) -> str:
    if name in FUNCTIONS:
        return f"{name}({', '.join(arguments)})"
    return f"(-{arguments[0]})" if name == "neg" else f"({arguments[0]} {name} {arguments[1]})"


@dataclass(frozen=True)
class Formula:
    """One pointwise function.

    Args:
        text: Its definition, which is also the float64 reference and the ONNX body.
        cuda: A faster or more accurate C++ expression for it, if printing `text` will not do.
        keeps_nan: `cuda` gives NaN for NaN by itself, so the kernel need not test for it.
        ill_conditioned: Rounding the argument moves the result by many ULP in places, so accuracy
            is judged relative to the conditioning.
    """

    text: str
    cuda: str | None = None
    keeps_nan: bool = False
    ill_conditioned: bool = False

    @property
    def symbols(self) -> frozenset[str]:
        """Every name, function and operator in the text."""
        return _symbols(self.text)

    @property
    def variables(self) -> frozenset[str]:
        return frozenset(name for name in self.symbols if name not in _FLOAT64)

    def evaluate(self, values: Mapping[str, Any]) -> np.ndarray:
        """Evaluates the text in float64, operation by operation.

        Args:
            values: A number or an array for each variable, `x` included.
        """
        with np.errstate(all="ignore"):
            result = fold(
                parse(self.text),
                lambda leaf: values[leaf] if isinstance(leaf, str) else leaf,
                lambda name, *arguments: _FLOAT64[name](*arguments),
            )
        return np.asarray(result, np.float64)

    def reference(self, x: np.ndarray, values: Mapping[str, Any]) -> np.ndarray:
        """Evaluates in float64, giving NaN for NaN, and at an infinity the limit if there is one.

        Args:
            x: The argument.
            values: A number or an array for each parameter.
        """
        y = np.where(np.isnan(x), np.nan, self.evaluate({**values, "x": x}))
        undecided = np.isinf(x) & np.isnan(y)
        if undecided.any():
            far, farther = (self.evaluate({**values, "x": np.copysign(m, x)}) for m in (1e80, 3e80))
            limit = np.where(np.isclose(far, farther, rtol=1e-12, atol=1e-60), far, np.nan)
            y = np.where(
                undecided, np.where(np.abs(far) > 1e60, np.copysign(np.inf, far), limit), y
            )
        return y

    def to_cuda(self) -> str:
        """Returns the C++ expression that kernels use."""
        code = self.cuda or fold(
            parse(self.text),
            lambda leaf: leaf if isinstance(leaf, str) else f"Real({leaf!r})",
            _cuda_call,
        )
        plain = "x" in self.symbols and not self.symbols & {"where", "times", "pow"}
        return code if self.keeps_nan or (plain and not self.cuda) else f"where(x != x, x, {code})"
