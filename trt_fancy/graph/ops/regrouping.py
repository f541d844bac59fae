"""Moves neighbouring positions of a tensor's last axis into its channels, or back out of them.

That is a Reshape between two Transposes. TensorRT keeps the tensors around a convolution as
N x ... x C, and in that order the three nodes move no data.
"""

from trt_fancy.graph.builder import NodeBuilder
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.lengths import Length
from trt_fancy_plugins.trt.order import channels_from_end, channels_to_end


def regroup(
    out: NodeBuilder, x: str, rank: int, channels: int, length: Length, output: str = ""
) -> str:
    """`channels` and `length`, which is that of the last axis, describe the result."""
    x = out.emit("Transpose", x, perm=channels_to_end(range(rank)))
    kept = [0] * (rank - 2)
    x = out.emit("Reshape", x, shape=[*kept, length if isinstance(length, int) else -1, channels])
    return out.emit("Transpose", x, output=output, perm=channels_from_end(range(rank)))


def regrouping(node: Node, scope: Scope) -> list[Node]:
    """The three nodes of `regroup`, if `node` is the last of them. Otherwise none."""
    perm = node.attributes.get("perm", []) if node.op == "Transpose" else []
    reshape = scope.producer(node.input(0)) if len(perm) > 2 else None
    if not reshape or reshape.op != "Reshape" or reshape.attributes.get("allowzero"):
        return []
    first, axes = scope.producer(reshape.input(0)), range(len(perm))
    if not first or first.op != "Transpose":
        return []
    if (first.attributes.get("perm"), perm) != (channels_to_end(axes), channels_from_end(axes)):
        return []
    target = scope.values(reshape.input(1)) if scope.stored(reshape.input(1)) else None
    return [first, reshape, node] if (target or [])[:-2] == [0] * (len(perm) - 2) else []
