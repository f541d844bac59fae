"""Embeds a user's activations in models and engines, as JSON.

Only formulas are embedded, and they are parsed, never executed. C++ stays in the user's own file.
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


def write(activations: Iterable[Activation]) -> list[dict[str, Any]]:
    return [
        {
            "name": activation.name,
            "forward": _written(activation.formula()),
            "params": {name: float(value) for name, value in activation.params.items()},
            "cost": activation.cost,
            **{flag: True for flag in _FLAGS if getattr(activation, flag)},
            **{
                key: [_written(Formula(f) if isinstance(f, str) else f) for f in derivatives]
                for key in _DERIVATIVES
                if (derivatives := getattr(activation, key))
            },
        }
        for activation in activations
    ]


def _powers(node: ast.AST) -> int:
    is_power = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)
    return is_power + max(map(_powers, ast.iter_child_nodes(node)), default=0)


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
    more |= {key: [_formula(entry) for entry in data.get(key, ())] for key in _DERIVATIVES}
    params = {name: float(value) for name, value in data["params"].items()}
    forward = _formula(data["forward"])
    activation = Activation(data["name"], forward, params, cost=data["cost"], **more)
    activation.reference(np.ones(1))
    check_derivatives(activation)
    return activation


def add(written: list[dict[str, Any]]) -> None:
    """Registers what `write` returned, unless the user has loaded an activation of that name."""
    for data in written:
        if registry.add_embedded(_read(json.dumps(data))) and '"had_cuda"' in json.dumps(data):
            warnings.warn(
                f"The activation {data['name']} was declared with C++, which files do not carry. "
                "Its formula is compiled instead, and may be slower or less exact. "
                "To use the C++, give its file with --activations.",
                stacklevel=2,
            )
