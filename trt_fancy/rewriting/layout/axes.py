"""Respells an operator that names axes, for inputs whose channels have moved to the end."""

from collections.abc import Callable

from onnx import NodeProto, helper

from trt_fancy.graph import walk
from trt_fancy.graph.scope import Node
from trt_fancy.rewriting.layout.editor import Editor
from trt_fancy_plugins.trt.order import channels_from_end, channels_to_end

Respell = Callable[[Node, Editor, int], bool]
"""Edits a node whose data has that rank. Returns False, and changes nothing, if it cannot."""


def _moved(axes: list[int], rank: int) -> list[int]:
    return [channels_from_end(range(rank))[axis] for axis in axes]


def set_attribute(node: NodeProto, name: str, value: object) -> None:
    walk.drop_named(node.attribute, {name})
    node.attribute.append(helper.make_attribute(name, value))


def _input(node: Node, position: int) -> str:
    return node.proto.input[position] if position < len(node.proto.input) else ""


def _one_axis(node: Node, graph: Editor, rank: int) -> bool:
    set_attribute(node.proto, "axis", *_moved([node.attributes.get("axis", 0)], rank))
    return True


def _listed_axes(node: Node, graph: Editor, rank: int, position: int) -> bool:
    if "axes" in node.attributes:
        set_attribute(node.proto, "axes", _moved(node.attributes["axes"], rank))
        return True
    axes = graph.scope.constant(_input(node, position)) if _input(node, position) else None
    if axes is None:
        return False
    node.proto.input[position] = graph.constant(_moved(axes.tolist(), rank), axes.dtype.type)
    return True


def _slice(node: Node, graph: Editor, rank: int) -> bool:
    return _listed_axes(node, graph, rank, position=3)


def _reduction(node: Node, graph: Editor, rank: int) -> bool:
    """One that drops axes must drop all the positions, which leaves N x C in either order."""
    listed = graph.scope.constant(_input(node, 1)) if _input(node, 1) else None
    axes = node.attributes.get("axes", () if listed is None else listed.tolist())
    fits = node.attributes.get("keepdims", 1) or {a % rank for a in axes} == set(range(2, rank))
    return bool(fits) and _listed_axes(node, graph, rank, position=1)


def _global_pool(node: Node, graph: Editor, rank: int) -> bool:
    node.proto.op_type = "ReduceMax" if node.op == "GlobalMaxPool" else "ReduceMean"
    positions = list(range(1, rank - 1))
    if graph.scope.opset < 18:
        set_attribute(node.proto, "axes", positions)
    else:
        node.proto.input.append(graph.constant(positions))
    return True


def _reorder(node: Node, graph: Editor, position: int, indices: list[int]) -> None:
    """Permutes an input that has an entry for each axis."""
    name = node.proto.input[position]
    if (value := graph.scope.constant(name)) is None:
        node.proto.input[position] = graph.emit("Gather", name, graph.constant(indices))
    elif value.size:
        node.proto.input[position] = graph.constant(value[indices], value.dtype.type)


def _pad(node: Node, graph: Editor, rank: int) -> bool:
    if not _input(node, 1):
        return False
    if _input(node, 3):
        return _listed_axes(node, graph, rank, position=3)
    _reorder(
        node, graph, 1, [*channels_to_end(range(rank)), *channels_to_end(range(rank, 2 * rank))]
    )
    return True


def _resize(node: Node, graph: Editor, rank: int) -> bool:
    """TensorRT interpolates only the last three axes linearly, and the last two cubically."""
    mode = node.attributes.get("mode", b"nearest")
    cropped = node.attributes.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    supported = mode == b"nearest" or (mode == b"linear" and rank < 5)
    if not supported or cropped or "axes" in node.attributes or graph.scope.opset < 11:
        return False
    _reorder(node, graph, 3 if _input(node, 3) else 2, channels_to_end(range(rank)))
    return True


RESPELLINGS: dict[str, Respell] = {
    **dict.fromkeys(("Concat", "Split"), _one_axis),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _global_pool),
    **dict.fromkeys(("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), _reduction),
    "Pad": _pad,
    "Resize": _resize,
    "Slice": _slice,
}
