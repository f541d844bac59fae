"""Sequences of tensors. The nodes that read one are replaced, and those that make it fall away."""

from dataclasses import dataclass

from trt_fancy.graph import walk
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.derived import Declined, Derived, home_of

MAX_PIECES = 4096
_EDITS = ("Identity", "SequenceErase", "SequenceInsert")


@dataclass(frozen=True)
class _Piece:
    """One result of a SplitToSequence."""

    split: Node
    index: int


_Element = str | _Piece


def _maker(name: str, scope: Scope) -> Node:
    if not (node := home_of(name, scope).producer(name)):
        raise Declined(f"the sequence {name!r} is an input of the model or of a loop's body")
    return node


def _number(name: str, scope: Scope) -> int | None:
    value = scope.constant(name)
    return None if value is None or value.size != 1 else int(value.item())


def _lists_sizes(split: Node, scope: Scope) -> bool:
    if split.input(1) and scope.shape(split.input(1)) is None:
        raise Declined(f"the rank of {split.input(1)!r} is not known")
    return bool(split.input(1) and scope.shape(split.input(1)))


def _count(split: Node, scope: Scope) -> int | None:
    """How many pieces a SplitToSequence gives, if that is fixed."""
    if _lists_sizes(split, scope):
        (count,) = scope.shape(split.input(1)) or ()
        return count if isinstance(count, int) else None
    shape = scope.shape(split.input(0))
    length = shape[split.attributes.get("axis", 0)] if shape else None
    step = _number(split.input(1), scope) if split.input(1) else 1
    return -(-length // step) if isinstance(length, int) and step else None


def _first_elements(node: Node, scope: Scope) -> list[_Element]:
    if node.op in ("SequenceConstruct", "SequenceEmpty"):
        return list(node.proto.input)
    if node.op != "SplitToSequence":
        raise Declined(f"its sequence comes from {walk.label(node.proto)}")
    if (count := _count(node, scope)) is None or count > MAX_PIECES:
        raise Declined(
            f"{walk.label(node.proto)} does not give a fixed number of pieces, up to {MAX_PIECES:,}"
        )
    return [_Piece(node, index) for index in range(count)]


def _position(node: Node, place: int, scope: Scope, count: int, last: int) -> int:
    position = _number(node.input(place), scope) if node.input(place) else last
    if position is None:
        raise Declined(f"the position that {walk.label(node.proto)} takes is not a constant")
    if not -count <= position <= last:
        raise Declined(f"the position that {walk.label(node.proto)} takes is out of range")
    return position


def _elements(name: str, scope: Scope) -> list[_Element]:
    edits = []
    while (node := _maker(name, scope)).op in _EDITS:
        edits.append(node)
        name = node.input(0)
    elements = _first_elements(node, scope)
    for edit in reversed(edits):
        count = len(elements)
        if edit.op == "SequenceInsert":
            elements.insert(_position(edit, 2, scope, count, count), edit.input(1))
        elif edit.op == "SequenceErase":
            del elements[_position(edit, 1, scope, count, count - 1)]
    return elements


def _length_of(out: Derived, split: Node, scope: Scope) -> str:
    """Computes the number of pieces, of a split that has no list of sizes."""
    axis = out.constant(split.attributes.get("axis", 0))
    length = out.emit("Gather", out.emit("Shape", split.input(0)), axis)
    if not split.input(1):
        return length
    step = out.cast(split.input(1), "int64")
    return out.emit("Div", out.emit("Add", length, out.emit("Sub", step, out.constant(1))), step)


def _cut(out: Derived, split: Node, position: int | str, scope: Scope) -> str:
    """Takes one piece. With a list of sizes, the position is a number that is not negative."""
    data, given, axis = split.input(0), split.input(1), split.attributes.get("axis", 0)
    sizes = scope.constant(given) if given else None
    if given and sizes is not None and isinstance(position, int) and position >= 0:
        start = int(sizes[:position].sum() if sizes.ndim else position * sizes)
        end = start + int(sizes[position] if sizes.ndim else sizes)
        return out.emit("Slice", data, starts=[start], ends=[end], axes=[axis])
    if _lists_sizes(split, scope):
        assert isinstance(position, int)
        so_far = out.emit("Slice", out.cast(given, "int64"), starts=[0], ends=[position + 1])
        last, size = out.emit("ReduceSum", so_far), out.emit("Gather", so_far, out.constant([-1]))
        return out.emit("Slice", data, out.emit("Sub", last, size), last, axes=[axis])
    at = out.constant(position) if isinstance(position, int) else out.cast(position, "int64")
    if not given:
        shape = [1] * split.attributes.get("keepdims", 1)
        return out.emit("Gather", data, out.emit("Reshape", at, shape=shape), axis=axis)
    is_negative = out.emit("Less", at, out.constant([0]))
    at = out.emit("Where", is_negative, out.emit("Add", at, _length_of(out, split, scope)), at)
    first = out.emit("Mul", at, step := out.cast(given, "int64"))
    return out.emit("Slice", data, first, out.emit("Add", first, step), axes=[axis])


def _tensor(out: Derived, element: _Element, scope: Scope) -> str:
    return element if isinstance(element, str) else _cut(out, element.split, element.index, scope)


def _stacked(out: Derived, elements: list[_Element], axis: int, scope: Scope) -> list[str]:
    return [out.emit("Unsqueeze", _tensor(out, each, scope), axes=[axis]) for each in elements]


def _is_even_split(node: Node, scope: Scope) -> bool:
    return node.op == "SplitToSequence" and not _lists_sizes(node, scope)


def measure_sequence(node: Node, scope: Scope) -> bool:
    out, maker = Derived(node, scope), _maker(node.input(0), scope)
    if not _is_even_split(maker, scope):
        return out.replace(out.constant(len(_elements(node.input(0), scope))))
    count = _count(maker, scope)
    length = _length_of(out, maker, scope) if count is None else out.constant(count)
    return out.replace(length)


def take_element(node: Node, scope: Scope) -> bool:
    out, maker = Derived(node, scope), _maker(node.input(0), scope)
    position = _number(node.input(1), scope)
    if _is_even_split(maker, scope) and (position is None or _count(maker, scope) is None):
        at = node.input(1) if position is None else position
        return out.replace(_cut(out, maker, at, scope))
    elements = _elements(node.input(0), scope)
    shapes = {scope.shape(each) if isinstance(each, str) else None for each in elements}
    if position is None and len(shapes) == 1 and None not in shapes:
        stack = out.emit("Concat", *_stacked(out, elements, 0, scope), axis=0)
        at = out.emit("Reshape", node.input(1), shape=[])
        return out.replace(out.emit("Gather", stack, at))
    position = _position(node, 1, scope, len(elements), len(elements) - 1)
    return out.replace(_tensor(out, elements[position], scope))


def join_elements(node: Node, scope: Scope) -> bool:
    out, axis = Derived(node, scope), node.attributes["axis"]
    if not (elements := _elements(node.input(0), scope)):
        raise Declined("its sequence is empty")
    if node.attributes.get("new_axis"):
        tensors = _stacked(out, elements, axis, scope)
    else:
        tensors = [_tensor(out, each, scope) for each in elements]
    return out.replace(out.emit("Concat", *tensors, axis=axis))
