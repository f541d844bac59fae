"""Updates the axes that an operator names, for an input that was transposed or unsqueezed."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trt_fancy.graph.ops.categories import REDUCTIONS
from trt_fancy.graph.scope import Node, Scope


class Move(NamedTuple):
    """`order` has the old place of each axis. In it, `rank` stands for a new axis of length 1."""

    rank: int
    order: list[int]

    @property
    def adds_axis(self) -> bool:
        return len(self.order) > self.rank

    def moved(self, axes: list[int]) -> list[int]:
        return [self.order.index(axis % self.rank) for axis in axes]


Update = Callable[[Node, Scope, Move], bool]
"""Edits a node whose input moves like that. Returns False, and changes nothing, if it cannot."""


def _one_axis(node: Node, scope: Scope, move: Move) -> bool:
    node.set_attributes(axis=move.moved([node.attributes.get("axis", 0)])[0])
    return True


def _listed_axes(node: Node, scope: Scope, move: Move) -> bool:
    """The axes keep their type, which for a Slice must be that of its bounds."""
    if axes := scope.argument(node, "axes"):
        is_int32 = node.op == "Slice" and node.input(1) and scope.dtype(node.input(1)) == "int32"
        node.set_argument("axes", move.moved(axes), np.int32 if is_int32 else np.int64)
    return bool(axes)


def _reduction(node: Node, scope: Scope, move: Move) -> bool:
    """One that drops axes must drop all the positions, which leaves N x C in either order."""
    axes = {axis % move.rank for axis in scope.argument(node, "axes") or ()}
    pools = axes == set(range(2, move.rank)) and not move.adds_axis
    return bool(node.attributes.get("keepdims", 1) or pools) and _listed_axes(node, scope, move)


def _global_pool(node: Node, scope: Scope, move: Move) -> bool:
    node.set_op("ReduceMax" if node.op == "GlobalMaxPool" else "ReduceMean")
    node.set_argument("axes", move.moved(list(range(2, move.rank))))
    return True


def _reorder(
    node: Node, scope: Scope, move: Move, position: int, new: np.generic, rows: int = 1
) -> None:
    """Permutes an input that has `rows` entries for each axis. A new axis gets the entry `new`."""
    name, rank, out = node.input(position), move.rank, scope.before(node)
    indices = [r * rank + a if a < rank else rows * rank for r in range(rows) for a in move.order]
    if (value := scope.constant(name)) is None:
        if move.adds_axis:
            name = out.emit("Concat", name, out.constant([new], new.dtype), axis=0)
        node.set_input(position, out.emit("Gather", name, indices=indices))
    elif value.size:
        node.set_input(position, out.constant(np.append(value, new)[indices], value.dtype))


def _pad(node: Node, scope: Scope, move: Move) -> bool:
    if not node.input(1):
        return False
    if node.input(3):
        return _listed_axes(node, scope, move)
    _reorder(node, scope, move, 1, np.int64(0), rows=2)
    return True


def _resize(node: Node, scope: Scope, move: Move) -> bool:
    """TensorRT interpolates only the last three axes linearly, and the last two cubically."""
    mode = node.attributes.get("mode", b"nearest")
    cropped = node.attributes.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    supported = mode == b"nearest" or (mode == b"linear" and len(move.order) < 5)
    if not supported or cropped or "axes" in node.attributes or scope.opset < 11:
        return False
    if move.adds_axis and node.attributes.get("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        return False
    position, unchanged = (3, np.int64(1)) if node.input(3) else (2, np.float32(1))
    _reorder(node, scope, move, position, unchanged)
    return True


AXIS_UPDATES: dict[str, Update] = {
    **dict.fromkeys(("Concat", "Split"), _one_axis),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _global_pool),
    **dict.fromkeys(REDUCTIONS, _reduction),
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _listed_axes,
}
