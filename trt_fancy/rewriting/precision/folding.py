"""Folds batch norm's statistics in float64 before a cast, since variances can exceed
FP16's range."""

from collections import defaultdict

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from trt_fancy.graph import walk
from trt_fancy.graph.ops import batchnorm
from trt_fancy.graph.scope import Graph, Node, Scope

_EPSILON = 2.0**-30  # vanishes beside a variance of 1; some runtimes refuse 0


def _convolution_before(
    node: Node, scope: Scope, channels: int
) -> tuple[Node, np.ndarray, np.ndarray] | None:
    """The Conv that only this node reads, with its weights and bias."""
    conv = scope.producer(node.sources[0])
    if not conv or conv.op != "Conv" or scope.sole_reader(conv.output) is not node:
        return None
    kernel = scope.constant(conv.sources[1])
    bias = scope.constant(conv.sources[2]) if len(conv.sources) > 2 else np.zeros(channels)
    if (
        kernel is None
        or bias is None
        or kernel.shape[:1] != (channels,)
        or bias.shape != (channels,)
    ):
        return None
    return conv, kernel, bias


def fold_batch_norms(model: ModelProto, asked: set[str]) -> None:
    """Moves each into the Conv before it, or else leaves it with mean 0 and variance 1.

    A Conv that takes over a node's output is held if either of the two was in `asked`.
    """
    if not any(node.op_type == "BatchNormalization" for node in walk.all_nodes(model.graph)):
        return
    namer = walk.Namer(model)
    loose: dict[Scope | None, set[str]] = defaultdict(set)
    for scope in Graph(model).walk():
        merged = set()
        for node in scope.nodes:
            is_norm = node.op == "BatchNormalization" and scope.info(node.output).dtype == "float32"
            if not is_norm or not (folded := batchnorm.folded(node, scope)):
                continue
            scale, shift = folded
            if found := _convolution_before(node, scope, scale.size if scale.ndim == 1 else -1):
                target, kernel, bias = found
                column = scale.reshape(-1, *[1] * (kernel.ndim - 1))
                values = {"weight": kernel * column, "bias": bias * scale + shift}
                loose[scope].update(node.sources)
                target.proto.output[0] = node.output
                if target.output in asked:
                    asked.add(node.output)
                merged.add(node)
            elif batchnorm.epsilon(node) != _EPSILON or np.any(
                scope.constant(node.sources[4]) != 1
            ):
                target = node
                ones = np.ones_like(scale)
                values = {"scale": scale, "bias": shift, "mean": 0 * ones, "variance": ones}
                walk.drop_named(node.proto.attribute, {"epsilon"})
                node.proto.attribute.append(helper.make_attribute("epsilon", _EPSILON))
            else:
                continue
            loose[scope].update(target.sources[1:])
            del target.proto.input[1:]
            for role, value in values.items():
                tensor = numpy_helper.from_array(
                    value.astype(np.float32), namer(f"{node.output}.{role}")
                )
                scope.proto.initializer.append(tensor)
                target.proto.input.append(tensor.name)
        walk.replace_nodes(scope.proto, [node.proto for node in scope.nodes if node not in merged])
        loose[scope.parent] |= walk.prune(scope.proto, loose[scope])
