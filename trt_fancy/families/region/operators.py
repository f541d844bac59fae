"""What ONNX's pointwise operators, reductions and norms compute, as steps of a region."""

from trt_fancy.graph.ops import batchnorm, elementwise
from trt_fancy.graph.ops.categories import CASTS, RESHAPES
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.gpu.view import FLOAT_TYPES

POINTWISE = {
    **{"Add": "a + b", "Sub": "a - b", "Mul": "a * b", "Div": "a / b", "Pow": "pow(a, b)"},
    **{"Sum": "a + b", "Max": "max(a, b)", "Min": "min(a, b)", "Neg": "-a", "Reciprocal": "1 / a"},
    **{name: f"{name.lower()}(a)" for name in ("Cos", "Erf", "Exp", "Sin")},
    **{"Less": "a < b", "LessOrEqual": "a <= b", "Greater": "a > b", "GreaterOrEqual": "a >= b"},
    **{"And": "a * b", "Or": "max(a, b)", "Not": "1 - a", "Where": "where(a, b, c)"},
    "Sign": "(a > 0) - (a < 0)",
}
"""Formulas in the inputs a, b and c. One with two is repeated over any further inputs."""

REDUCTIONS = {
    "GlobalAveragePool": ("x", "mean", "x"),
    "GlobalMaxPool": ("x", "largest", "x"),
    "ReduceL1": ("abs(x)", "sum", "x"),
    "ReduceL2": ("square(x)", "sum", "sqrt(x)"),
    "ReduceMax": ("x", "largest", "x"),
    "ReduceMean": ("x", "mean", "x"),
    "ReduceMin": ("x", "smallest", "x"),
    "ReduceSum": ("x", "sum", "x"),
    "ReduceSumSquare": ("square(x)", "sum", "x"),
}
"""The formula before the statistic, the statistic, and the formula after it."""

NORMS = ("GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization")
VIEWS = RESHAPES | {"Identity", "Transpose"}
SLICES = ("Slice", "Split")


def data_inputs(node: Node) -> list[str]:
    """The inputs whose values it computes with, without those that give axes or a shape."""
    takes_one = node.op in (*VIEWS, *SLICES, *CASTS, *REDUCTIONS, "Expand")
    return [name for name in node.sources[: 1 if takes_one else None] if name]


def _is_loose_batch_norm(node: Node, scope: Scope) -> bool:
    """One that follows a convolution may become part of that."""
    source = scope.producer(node.input(0))
    follows_conv = source and source.op == "Conv"
    return (
        node.op == "BatchNormalization" and not follows_conv and bool(batchnorm.folded(node, scope))
    )


def computes(node: Node, scope: Scope) -> bool:
    """Whether a region can compute the node's result, as far as its operator and types tell."""
    if scope.is_static(node.output) or any(node.proto.output[1:]):
        return False
    is_known = (
        node.op in (*POINTWISE, *REDUCTIONS, *NORMS)
        or (elementwise.is_pointwise(node, scope) and node.op in CASTS)
        or (elementwise.is_pointwise(node, scope) and elementwise.native(node, scope) is not None)
        or _is_loose_batch_norm(node, scope)
    )
    names = [node.output, *data_inputs(node)[: 1 if node.op == "Pow" else None]]
    return is_known and all(scope.dtype(name) in (*FLOAT_TYPES, "bool") for name in names)
