"""The operations that a region's program may use."""

from typing import NamedTuple

from trt_fancy_plugins.formula import FUNCTIONS
from trt_fancy_plugins.formulas.expression import Formula
from trt_fancy_plugins.formulas.table import BUILT_IN


class Function(NamedTuple):
    """A formula, and the names that its `arguments` have in it."""

    formula: Formula
    arguments: tuple[str, ...]


def _function(text: str, count: int) -> Function:
    return Function(Formula(text, keeps_nan=True), tuple("xyz"[:count]))


POINTWISE = {
    **{
        name: _function(f"{name}({', '.join('xyz'[:count])})", count)
        for name, (count, _) in FUNCTIONS.items()
        if name != "where"
    },
    **{sign: _function(f"x {sign} y", 2) for sign in "+-*/"},
    "neg": _function("-x", 1),
    # A truth value is 0 or 1.
    **{sign: _function(f"where(x {sign} y, 1, 0)", 2) for sign in ("<", "<=", ">", ">=")},
    "where": _function("where(x > 0, y, z)", 3),
    **{f.name: Function(f.formula(), ("x", *f.params)) for f in BUILT_IN},
}
"""The operators and functions of the expression language, and the built-in activations. An
activation takes x and then its parameters."""

STATISTICS = ("mean", "sum", "variance", "largest", "smallest")
"""Each reduces its one argument over the program's `reduced` axes. A variance divides by n."""
