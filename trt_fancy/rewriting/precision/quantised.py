"""Q/DQ patterns. TensorRT makes one INT8 or FP8 kernel of each, unless a Cast comes between.

From opset 19 on, a pattern takes the type of its scales. So it goes to FP16 as a whole, or stays.
"""

import numpy as np
from onnx import TensorProto

from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.precision import operators as ops

QUANTISED = "Q/DQ pattern"
OPSET = 19
QUANTISE, DEQUANTISE = "QuantizeLinear", "DequantizeLinear"

_LAYERS = ops.PRODUCTS | {"ConvTranspose"}
_SCALE_ERROR = 2.0**-8  # half a step of INT8, at its largest value


def _can_narrow(node: Node, scope: Scope, low: str) -> bool:
    """BF16 is too coarse for a scale, and one that is computed at run time may be tiny."""
    scale = scope.constant(node.sources[1])
    is_pinned = TensorProto.FLOAT in map(node.attributes.get, ("output_dtype", "precision"))
    if low != "float16" or scope.opset < OPSET or scale is None or is_pinned:
        return False
    with np.errstate(over="ignore"):
        return bool(np.all(np.abs(scale.astype(np.float16) - scale) <= _SCALE_ERROR * abs(scale)))


def _pattern(dequantise: Node, scope: Scope) -> list[Node]:
    """The node, the moves of its result, such as a Transpose of weights, and their readers."""
    members = [dequantise]
    for member in members:
        if member is dequantise or (member.op in ops.MOVES and scope.is_static(member.output)):
            members += [r for r in scope.readers(member.output) if r not in members]
    return members


def hold_patterns(scope: Scope, low: str, held: dict[tuple[Scope, int], str]) -> set[str]:
    """Adds to `held`. Returns the quantised weights, which change type where they are made."""
    for node in scope.nodes:
        if node.op == QUANTISE and not _can_narrow(node, scope, low):
            for member in filter(None, (node, scope.producer(node.sources[0]))):
                held.setdefault((scope, member.index), QUANTISED)
    patterns = [_pattern(node, scope) for node in scope.nodes if node.op == DEQUANTISE]
    stuck = [members for members in patterns if not _can_narrow(members[0], scope, low)]

    def has_held_layer(members: list[Node]) -> bool:
        layers = (m for m in members if m is members[0] or m.op in _LAYERS)
        return any((scope, layer.index) in held for layer in layers)

    while stuck := stuck or list(filter(has_held_layer, patterns)):
        members = stuck.pop()
        patterns.remove(members)
        for member in members:
            held.setdefault((scope, member.index), QUANTISED)
    return {m.output for members in patterns for m in members if scope.is_static(m.output)}
