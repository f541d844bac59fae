"""Reads BatchNormalization nodes."""

import numpy as np

from trt_fancy.graph.scope import Node, Scope

INPUTS = ("gamma", "beta", "mean", "variance")


def is_training(node: Node) -> bool:
    return bool(node.attributes.get("training_mode")) or any(node.proto.output[1:])


def epsilon(node: Node) -> float:
    return float(node.attributes.get("epsilon", 1e-5))


def folded(node: Node, scope: Scope) -> tuple[np.ndarray, np.ndarray] | None:
    """The equivalent scale and bias in float64, if they are constant and finite."""
    given = [scope.constant(name) for name in node.proto.input[1:]]
    values = [value.astype(np.float64) for value in given if value is not None]
    if is_training(node) or len(values) != 4 or len({value.shape for value in values}) > 1:
        return None
    gamma, beta, mean, variance = values
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + epsilon(node))
        bias = beta - mean * scale
    return (scale, bias) if scale.ndim and np.isfinite([scale, bias]).all() else None
