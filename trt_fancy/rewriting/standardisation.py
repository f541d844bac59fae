"""Folds weight standardisation, which exporters write as a batch norm in training mode."""

from collections import defaultdict

import numpy as np
from onnx import ModelProto, numpy_helper

from trt_fancy.graph import batchnorm, walk, weights
from trt_fancy.graph.scope import Node, Scope


def _weight(name: str, scope: Scope) -> np.ndarray | None:
    """A constant, also one that is too large for the scope to hold."""
    if tensor := scope.stored(name):
        return weights.to_array(tensor)
    node = scope.producer(name)
    if node and node.op == "Reshape" and (tensor := scope.stored(node.sources[0])):
        target = scope.constant(node.sources[1])
        if target is not None and target.all():
            return weights.to_array(tensor).reshape(target)
    return scope.constant(name)


def _standardised(node: Node, scope: Scope) -> np.ndarray | None:
    if any(
        name in scope.outputs or scope.readers(name) for name in filter(None, node.proto.output[1:])
    ):
        return None
    x, gamma, beta = (_weight(name, scope) for name in node.proto.input[:3])
    if x is None or gamma is None or beta is None or not gamma.shape == beta.shape == x.shape[1:2]:
        return None
    wide = np.moveaxis(x.astype(np.float64), 1, -1)
    axes = tuple(range(x.ndim - 1))
    result = (wide - wide.mean(axes)) / np.sqrt(wide.var(axes) + batchnorm.epsilon(node))
    return np.moveaxis(result * gamma + beta, -1, 1).astype(x.dtype)


def fold_standardised_weights(model: ModelProto) -> int:
    """Edits `model`, and returns how many weights became constants."""
    if not any(
        n.op_type == "BatchNormalization" and n.output[1:] for n in walk.all_nodes(model.graph)
    ):
        return 0
    count = 0
    loose: dict[Scope | None, set[str]] = defaultdict(set)
    for scope in Scope.of(model).walk():
        kept = []
        for node in scope.nodes:
            training = node.op == "BatchNormalization" and batchnorm.is_training(node)
            if training and (value := _standardised(node, scope)) is not None:
                scope.graph.initializer.append(numpy_helper.from_array(value, node.output))
                loose[scope].update(node.sources)
                count += 1
            else:
                kept.append(node.proto)
        walk.replace_nodes(scope.graph, kept)
        loose[scope.parent] |= walk.prune(scope.graph, loose[scope])
    return count
