"""What ONNX's pointwise operators mean: as activations, and as float64 functions."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trt_fancy.graph.dtypes import type_name
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.formula import FUNCTIONS
from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.formulas.table import BUILT_IN

Operand = str | np.ndarray
"""A run-time tensor by name, or a constant."""

CLAMPS = ("Relu", "Clip", "Min", "Max")
CLIPS = ("relu", "relu6", "hard_tanh", "clip")
_ACTIVATION_OF = {a.onnx_op: a.name for a in reversed(BUILT_IN) if a.onnx_op}


@dataclass(frozen=True)
class Match:
    """What some nodes were found to compute: gain * activation(pre_gain * x) + offset."""

    activation: str
    params: dict[str, float | Operand] = field(default_factory=dict)
    pre_gain: float = 1.0
    gain: float = 1.0
    offset: float = 0.0


def clip_match(lo: float, hi: float) -> Match:
    named: dict[tuple[float, float], str] = {
        (0, math.inf): "relu",
        (0, 6): "relu6",
        (-1, 1): "hard_tanh",
    }
    return Match(named[lo, hi]) if (lo, hi) in named else Match("clip", {"lo": lo, "hi": hi})


def clip_bounds(match: Match) -> tuple[float, float] | None:
    """The bounds of a match that is a clip with constant bounds, such as relu or relu6."""
    if match.activation not in CLIPS:
        return None
    if not all(isinstance(value, float) for value in match.params.values()):
        return None
    lo, hi = get_activation(match.activation).reference([-math.inf, math.inf], **match.params)
    return float(lo), float(hi)


def _from_attributes(node: Node) -> Match:
    if node.op == "Gelu":
        return Match("gelu_tanh" if node.attributes.get("approximate") == b"tanh" else "gelu")
    if node.op == "Swish":
        return Match("swish", {"beta": node.attributes.get("alpha", 1.0)})
    return Match(_ACTIVATION_OF[node.op], dict(node.attributes))


def _limits(clip: Node) -> list[Any]:
    """A Clip's lower and upper limit, each as the name of its input or else as a number."""
    lo, hi = clip.attributes.get("min", -math.inf), clip.attributes.get("max", math.inf)
    return [clip.input(1) or lo, clip.input(2) or hi]


def native(node: Node, scope: Scope) -> tuple[str, Match] | None:
    """The input and the activation, if this one standard node computes an activation."""
    x, inputs = node.input(0), node.proto.input
    if node.op in ("Min", "Max"):
        variables = [name for name in inputs if scope.constant(name) is None]
        if len(variables) != 1 or len(inputs) < 2:
            return None
        bounds = [scope.scalar(name, variables[0]) for name in inputs if name != variables[0]]
        numbers = [bound for bound in bounds if bound is not None]
        if len(numbers) < len(bounds):
            return None
        lo, hi = (max(numbers), math.inf) if node.op == "Max" else (-math.inf, min(numbers))
        return variables[0], clip_match(lo, hi)
    if node.op not in _ACTIVATION_OF or scope.is_static(x):
        return None
    if node.op == "Clip":
        limits = dict(zip(("lo", "hi"), _limits(node), strict=True))
        for key, limit in limits.items():
            value = scope.constant(limit) if isinstance(limit, str) else None
            limits[key] = float(value.item()) if value is not None and value.size == 1 else limit
        fixed = all(isinstance(limit, float) for limit in limits.values())
        return x, clip_match(**limits) if fixed else Match("clip", limits)
    if node.op == "PRelu":
        slopes = (scope.scalar(inputs[1], x), scope.constant(inputs[1]), inputs[1])
        return x, Match("prelu", {"alpha": next(slope for slope in slopes if slope is not None)})
    if node.op == "Pow":
        if (factor := scope.scalar(inputs[1], x)) is None:
            return None
        return x, Match("square") if factor == 2 else Match("pow", {"factor": factor})
    return x, _from_attributes(node)


def _variadic(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(function, values)


COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": lambda x: x * 1.0,
    "CastLike": lambda x: x * 1.0,
    "Cos": np.cos,
    "Div": np.divide,
    "Erf": FUNCTIONS["erf"][1],
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Identity": lambda x: x,
    "Log1p": np.log1p,
    "Max": _variadic(np.maximum),
    "Min": _variadic(np.minimum),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "PRelu": lambda x, slope: np.where(x > 0, x, slope * x),
    "Pow": np.power,
    "Reciprocal": lambda x: 1 / x,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sub": np.subtract,
    "Sum": _variadic(np.add),
    "Where": np.where,
}


def is_pointwise(node: Node, scope: Scope) -> bool:
    """Floor and Ceil do not count: no set of probes covers all their jumps."""
    if node.op in ("Cast", "CastLike"):
        source = scope.dtype(node.sources[0])
        target = type_name(node.attributes["to"]) if node.op == "Cast" else scope.dtype(node.output)
        return (
            len(node.sources) == 1 and "float" in target and ("float" in source or source == "bool")
        )
    return node.op in _PRIMITIVES or (
        node.op in _ACTIVATION_OF and node.op not in ("Floor", "Ceil")
    )


def _bounds(node: Node, inputs: Sequence[Any]) -> list[Any]:
    given = iter(inputs[1:])
    return [next(given) if isinstance(limit, str) else limit for limit in _limits(node)]


def evaluate(node: Node, inputs: Sequence[Any]) -> Any:
    if node.op in _PRIMITIVES:
        return _PRIMITIVES[node.op](*inputs)
    if node.op == "Clip":
        return FUNCTIONS["clip"][1](inputs[0], *_bounds(node, inputs))
    match = _from_attributes(node)
    activation = get_activation(match.activation)
    return activation.formula().evaluate({**activation.params, **match.params, "x": inputs[0]})


_KINKED_AT_ZERO = ("Abs", "Celu", "Elu", "LeakyRelu", "PRelu", "Relu", "Selu", "Sign")
KINKED = (*_KINKED_AT_ZERO, "HardSigmoid", "HardSwish", "ThresholdedRelu")
"""These operators are piecewise, with breakpoints at fixed values of their first input."""


def switches(node: Node, inputs: Sequence[Any]) -> list[Any]:
    """Returns quantities that change sign at the breakpoints of a piecewise node."""
    x = inputs[0] * 1.0
    if node.op in COMPARISONS or node.op in ("Min", "Max"):
        return [a * 1.0 - b for a, b in itertools.combinations(inputs, 2)]
    if node.op == "Clip":
        return [x - bound for bound in _bounds(node, inputs)]
    if node.op == "HardSigmoid":
        line = x * node.attributes.get("alpha", 0.2) + node.attributes.get("beta", 0.5)
        return [line, line - 1]
    if node.op == "HardSwish":
        return [x + 3, x - 3]
    if node.op == "ThresholdedRelu":
        return [x - node.attributes.get("alpha", 1.0)]
    return [x] if node.op in _KINKED_AT_ZERO else []
