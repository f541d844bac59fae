"""Tells whether a normalisation is among convolutions, where TensorRT uses channels-last."""

from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.ops.categories import CONVOLUTIONS, POOLS
from trt_fancy.graph.scope import Node, Scope

_KEEP_THE_AXES = POOLS | {"Concat", "Pad", "Resize", "Slice", "Split"}
_FURTHEST = 24


def _keeps_the_axes(node: Node, scope: Scope) -> bool:
    return node.op in _KEEP_THE_AXES or elementwise.is_pointwise(node, scope)


def is_among_convolutions(entry: str, output: str, scope: Scope) -> bool:
    """Whether a convolution comes before `entry` or after `output`, with no change of axes."""
    before = [scope.producer(entry)]
    after = list(scope.readers(output))
    for _ in range(_FURTHEST):
        if any(node and node.op in CONVOLUTIONS for node in (*before[-1:], *after[-1:])):
            return True
        if before and (node := before.pop()) and _keeps_the_axes(node, scope):
            before[:0] = [scope.producer(n) for n in node.sources if not scope.is_static(n)]
        if after and _keeps_the_axes(reader := after.pop(), scope):
            after[:0] = scope.readers(reader.output)
    return False
