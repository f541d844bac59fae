"""Folds weight standardisation, which exporters write as a batch norm of the weights.

TorchScript's is in training mode, which TensorRT refuses. Dynamo's computes its statistics first.
"""

from collections import defaultdict

import numpy as np
from onnx import GraphProto, ModelProto, numpy_helper

from trt_fancy.graph import walk, weights
from trt_fancy.graph.ops import batchnorm
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.graph.shapes import constants

_DEEPEST = 6


def _weight(name: str, scope: Scope, depth: int = _DEEPEST) -> np.ndarray | None:
    """Like `scope.constant`, but also through means, and for stored weights of any size."""
    if tensor := scope.stored(name):
        return weights.to_array(tensor)
    node = scope.producer(name)
    if not depth or not node or node.op not in ("Mul", "ReduceMean", "Reshape", "Sub"):
        return scope.constant(name)
    given = (_weight(source, scope, depth - 1) for source in node.sources)
    if len(inputs := [value for value in given if value is not None]) < len(node.sources):
        return None
    if node.op == "Reshape" and inputs[0].size == scope.info(name).count:
        return inputs[0].reshape(scope.info(name).sizes)
    return constants.evaluate(node.proto, inputs, scope.opset)


def _standardised(node: Node, scope: Scope) -> np.ndarray | None:
    others = filter(None, node.proto.output[1:])
    if not scope.is_static(node.output) or any(
        n in scope.outputs or scope.readers(n) for n in others
    ):
        return None
    names = node.sources[:3] if batchnorm.is_training(node) else node.sources
    values = [value for name in names if (value := _weight(name, scope)) is not None]
    if len(values) < len(names) or {v.shape for v in values[1:]} != {values[0].shape[1:2]}:
        return None
    x, gamma, beta, *statistics = (value.astype(np.float64) for value in values)
    x, axes = np.moveaxis(x, 1, -1), tuple(range(x.ndim - 1))
    mean, variance = statistics or (x.mean(axes), x.var(axes))
    result = (x - mean) / np.sqrt(variance + batchnorm.epsilon(node)) * gamma + beta
    return np.moveaxis(result, -1, 1).astype(values[0].dtype)


def _may_standardise(graph: GraphProto) -> bool:
    """An ordinary batch norm has one output, and a stored mean."""
    means = {node.output[0] for node in walk.all_nodes(graph) if node.op_type == "ReduceMean"}
    return any(
        node.op_type == "BatchNormalization" and (node.output[1:] or means.intersection(node.input))
        for node in walk.all_nodes(graph)
    )


def fold_standardised_weights(model: ModelProto) -> int:
    """Edits `model`, and returns how many weights became constants."""
    count = 0
    loose: dict[Scope | None, set[str]] = defaultdict(set)
    for scope in Graph(model).walk() if _may_standardise(model.graph) else ():
        kept = []
        for node in scope.nodes:
            is_norm = node.op == "BatchNormalization"
            if is_norm and (value := _standardised(node, scope)) is not None:
                scope.proto.initializer.append(numpy_helper.from_array(value, node.output))
                loose[scope].update(node.sources)
                count += 1
            else:
                kept.append(node.proto)
        walk.replace_nodes(scope.proto, kept)
        loose[scope.parent] |= walk.prune(scope.proto, loose[scope])
    return count
