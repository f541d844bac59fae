"""Where a normalisation plugin beats TensorRT. docs/normalisation.md has the measurements."""

from trt_fancy.families.family import Worth
from trt_fancy.families.site import Site
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.ops.categories import CONVOLUTIONS, POOLS
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.ops.norm.op import Norm

_SAVES = {"response": 4.0, "group": 1.5, "layer": 1.0, "l2": 1.0, "rms": 1.0}
"""The time that a plugin saves for each kind of norm, in copies of the tensor."""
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


def worth(site: Site, dtype: str) -> Worth:
    op = site.op
    assert isinstance(op, Norm)
    if op.kind == "layer" and op.activation == "linear":
        return Worth(False, "a plugin would make as many passes over memory")
    if dtype == "float32":
        return Worth(False, "in FP32, no gain was measured")
    if op.kind != "response":
        if not is_among_convolutions(str(site.inputs[0]), site.output, site.scope):
            return Worth(False, "away from convolutions, no gain was measured")
    return Worth(True, "TensorRT takes more passes over the tensor", _SAVES[op.kind])
