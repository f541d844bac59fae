"""Folds weight standardisation, which exporters write as a batch norm of the weights.

TorchScript's is in training mode, which TensorRT refuses. Dynamo's computes its statistics first.
"""

import numpy as np
from onnx import GraphProto, numpy_helper

from trt_fancy.graph import walk, weights
from trt_fancy.graph.ops import batchnorm
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.graph.shapes.constants import FOLDABLE, MAX_ELEMENTS
from trt_fancy.graph.shapes.propagator import Premises


def _standardised(node: Node, scope: Scope, premises: Premises) -> np.ndarray | None:
    others = filter(None, node.proto.output[1:])
    if not scope.is_static(node.output) or any(
        n in scope.outputs or scope.readers(n) for n in others
    ):
        return None
    names = node.sources[:3] if batchnorm.is_training(node) else node.sources
    values = [v for v in map(scope.propagator(premises).constant, names) if v is not None]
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


def fold_standardised_weights(graph: Graph) -> int:
    """Edits `graph`, and returns how many weights became constants."""
    if not _may_standardise(graph.proto):
        return 0
    largest = max([MAX_ELEMENTS, *map(weights.element_count, walk.all_tensors(graph.model))])
    premises, count = Premises(operators=FOLDABLE | {"ReduceMean"}, limit=largest), 0
    for scope in graph.walk():
        for node in (node for node in scope.nodes if node.op == "BatchNormalization"):
            if (value := _standardised(node, scope, premises)) is not None:
                scope.remove(node)
                scope.at_start().initializer(numpy_helper.from_array(value, node.output))
                count += 1
    graph.tidy()
    return count
