"""Finds integer outputs that are rounded measurements, such as pixels, and not labels or counts."""

import numpy as np
from onnx import ModelProto

from trt_fancy.comparison.criteria import Outputs
from trt_fancy.graph.dataflow import reach
from trt_fancy.graph.ops.categories import DATA_MOVEMENT
from trt_fancy.graph.scope import Graph, Scope
from trt_fancy_plugins.io.tensors import is_float

_MOVES_OR_ROUNDS = DATA_MOVEMENT | {"Ceil", "Clip", "Floor", "QuantizeLinear", "Round"}
_LEAST_PEAK = 32
"""Below this, as in ratings or durations, one level is a different answer."""


def _has_levels(arrays: list[np.ndarray]) -> bool:
    """An int32 or int64 counts only up to 255: beyond, it may be an index that FP16 has spoilt."""
    if arrays[0].dtype.kind not in "iu":
        return False
    peak = max(max(int(array.max(initial=0)), -int(array.min(initial=0))) for array in arrays)
    return peak >= _LEAST_PEAK and (arrays[0].dtype.itemsize <= 2 or peak <= 255)


def _is_rounded(root: Scope, output: str) -> bool:
    """Whether every element of `output` was computed as a float, and then only moved or rounded."""

    def moved_into(name: str) -> list[str]:
        if not (node := root.producer(name)) or node.op not in _MOVES_OR_ROUNDS:
            return []
        sources = node.sources if node.op == "Concat" else node.sources[:1]
        return [source for source in sources if not root.is_static(source)]

    return not root.is_static(output) and all(
        node and (node.op in _MOVES_OR_ROUNDS or is_float(root.dtype(node.output)))
        for node in map(root.producer, reach([output], moved_into))
    )


def rounded_outputs(model: ModelProto, reference: Outputs) -> frozenset[str]:
    names = [name for name, arrays in reference.items() if _has_levels(list(arrays))]
    root = Graph(model) if names else None
    return frozenset(name for name in names if root and _is_rounded(root, name))
