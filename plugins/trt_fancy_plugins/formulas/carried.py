"""A user's activations as the data that models and engines carry.

Only formulas travel, and they are parsed, never run. C++ stays behind in the user's own file.
"""

import ast
import json
import warnings
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from trt_fancy_plugins.formulas import registry
from trt_fancy_plugins.formulas.activation import Activation, check_derivatives
from trt_fancy_plugins.formulas.expression import Formula

_FLAGS = ("per_channel", "int8", "brittle")
_DERIVATIVES = ("derivatives", "derivatives_from_output")
_LONGEST_FORMULA = 20_000
_DEEPEST_POWERS = 6
"""Each power within a power can double the code."""


def _written(formula: Formula) -> dict[str, Any]:
    marks = {"ill_conditioned": formula.ill_conditioned, "had_cuda": bool(formula.cuda)}
    return {"text": formula.text, **{name: True for name, is_set in marks.items() if is_set}}


def write(rows: Iterable[Activation]) -> list[dict[str, Any]]:
    return [
        {
            "name": row.name,
            "forward": _written(row.formula()),
            "params": {name: float(value) for name, value in row.params.items()},
            "cost": row.cost,
            **{flag: True for flag in _FLAGS if getattr(row, flag)},
            **{
                key: [_written(Formula(f) if isinstance(f, str) else f) for f in getattr(row, key)]
                for key in _DERIVATIVES
                if getattr(row, key)
            },
        }
        for row in rows
    ]


def _powers(node: ast.AST) -> int:
    own = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)
    return own + max(map(_powers, ast.iter_child_nodes(node)), default=0)


def _formula(data: dict[str, Any]) -> Formula:
    text = data["text"]
    if (
        len(text) > _LONGEST_FORMULA
        or _powers(ast.parse(text.strip().replace("^", "**"), mode="eval")) > _DEEPEST_POWERS
    ):
        raise ValueError("a formula is too large")
    return Formula(text, ill_conditioned=bool(data.get("ill_conditioned")))


@lru_cache(64)
def _read(text: str) -> Activation:
    data = json.loads(text)
    if data["cost"] not in ("cheap", "moderate", "heavy"):
        raise ValueError("its cost is unknown")
    more: dict[str, Any] = {flag: bool(data.get(flag)) for flag in _FLAGS}
    more |= {key: [_formula(own) for own in data.get(key, ())] for key in _DERIVATIVES}
    params = {name: float(value) for name, value in data["params"].items()}
    row = Activation(data["name"], _formula(data["forward"]), params, cost=data["cost"], **more)
    row.reference(np.ones(1))
    check_derivatives(row)
    return row


def adopt(rows: list[dict[str, Any]]) -> None:
    """Puts what `write` gave into the table. A row that the user has loaded comes first."""
    for data in rows:
        if registry.add_carried(_read(json.dumps(data))) and '"had_cuda"' in json.dumps(data):
            warnings.warn(
                f"The activation {data['name']} was declared with C++, which files do not carry. "
                "Its formula is compiled instead, and may be slower or less exact. "
                "To use the C++, give its file with --activations.",
                stacklevel=2,
            )
