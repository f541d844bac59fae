"""Finds integer outputs that are rounded measurements, such as pixels, and not labels or counts."""

import numpy as np
from onnx import ModelProto

from trt_fancy.comparison.criteria import Outputs
from trt_fancy.graph.scope import Graph, Scope
from trt_fancy.rewriting.precision import operators as ops
from trt_fancy.rewriting.precision.quantised import QUANTISE
from trt_fancy_plugins.io.tensors import is_float

_CARRIERS = ops.MOVES | {"Ceil", "Clip", "Floor", "Round", QUANTISE}
_LEAST_PEAK = 32
"""Below this, as in ratings or durations, one level is a different answer."""


def _has_levels(arrays: list[np.ndarray]) -> bool:
    """A wide type counts only up to 255: beyond that it may hold an index that FP16 has spoilt."""
    if arrays[0].dtype.kind not in "iu":
        return False
    peak = max(max(int(array.max(initial=0)), -int(array.min(initial=0))) for array in arrays)
    return peak >= _LEAST_PEAK and (arrays[0].dtype.itemsize <= 2 or peak <= 255)


def _is_rounded(root: Scope, output: str) -> bool:
    """Whether all that is carried into `output` was computed in floats."""
    pending, seen = [output], {output}
    while pending:
        if not (node := root.producer(pending.pop())):
            return False
        if node.op in _CARRIERS:
            sources = node.sources if node.op == "Concat" else node.sources[:1]
            pending += [name for name in sources if name not in seen and not root.is_static(name)]
            seen.update(sources)
        elif not is_float(root.info(node.output).dtype):
            return False
    return not root.is_static(output)


def rounded_outputs(model: ModelProto, reference: Outputs) -> frozenset[str]:
    names = [name for name, arrays in reference.items() if _has_levels(list(arrays))]
    root = Graph(model) if names else None
    return frozenset(name for name in names if root and _is_rounded(root, name))
