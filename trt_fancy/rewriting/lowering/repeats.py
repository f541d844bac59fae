"""`repeat_interleave` with a count for each item, as in a speech model's length regulator.

TorchScript exports it as a Loop that expands one item at a time, and collects them in a sequence.
"""

from trt_fancy.graph import weights
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.derived import Declined, Derived, home_of

MAX_ITEMS = 1 << 14
"""Each position of the result is compared with each item."""


class _OtherLoop(Exception):
    """The loop does something else."""


def _require(condition: object) -> None:
    if not condition:
        raise _OtherLoop


def _made_by(op: str, name: str, scope: Scope) -> Node:
    if not (node := home_of(name, scope).producer(name)) or node.op != op:
        raise _OtherLoop
    return node


def _values(name: str, scope: Scope) -> set[int]:
    """The numbers in a tensor whose size need not be known. Empty if they are not known."""
    node = home_of(name, scope).producer(name)
    if node and node.op == "ConstantOfShape" and "value" in node.attributes:
        return {weights.to_array(node.attributes["value"]).item()}
    if node and node.op == "Mul":
        first, second = (_values(source, scope) for source in node.sources)
        return {a * b for a in first for b in second}
    return set() if (value := scope.constant(name)) is None else set(value.ravel().tolist())


def _split(name: str, axis: int, body: Scope) -> Node:
    """The split ahead of the loop of which `name` is the slice along `axis` for this iteration."""
    item = _made_by("SequenceAt", name, body)
    split = _made_by("SplitToSequence", item.input(0), body)
    _require(item.input(1) == body.proto.input[0].name and not body.producer(split.output))
    _require(split.input(1) and split.attributes.get("axis", 0) == axis)
    _require(_values(split.input(1), body) == {1})
    return split


def _before_widening(name: str, body: Scope) -> str:
    """Sees through the Cast that INT32 counts get."""
    cast = body.producer(name)
    is_widened = cast and cast.op == "Cast" and body.dtype(cast.input(0)) == "int32"
    return cast.input(0) if cast and is_widened else name


def _unless_minus_one(name: str, body: Scope) -> str:
    """Sees through the Where with which `expand` turns a size of -1 into 1."""
    if not (where := body.producer(name)) or where.op != "Where":
        return name
    test, sizes = _made_by("Equal", where.input(0), body), where.input(2)
    _require(test.input(0) == sizes)
    _require([_values(name, body) for name in (test.input(1), where.input(1))] == [{-1}, {1}])
    return sizes


def _read_body(body: Scope, axis: int) -> tuple[str, str]:
    """The items and their counts, if the body appends `item.unsqueeze().expand().reshape()`."""
    inputs, outputs = ([v.name for v in side] for side in (body.proto.input, body.proto.output))
    _require(len(inputs) == 3 and len(outputs) == 2 and body.values(outputs[0]) == [True])
    append = _made_by("SequenceInsert", outputs[1], body)
    _require(append.input(0) == inputs[2] and not append.input(2))
    reshape = _made_by("Reshape", append.input(1), body)
    expand = _made_by("Expand", reshape.input(0), body)
    unsqueeze = _made_by("Unsqueeze", expand.input(0), body)
    _require(body.values(unsqueeze.input(1)) == [axis + 1])
    sizes = _made_by("Concat", _unless_minus_one(expand.input(1), body), body).sources
    _require(len(sizes) in (2, 3))
    first = _split(unsqueeze.input(0), axis, body)
    second = _split(_before_widening(sizes[1], body), 0, body)
    _require(body.shape(first.input(1)) == body.shape(second.input(1)))
    items, counts = first.input(0), second.input(0)
    head, tail = body.values(sizes[0]) or [], body.values(sizes[2]) if sizes[2:] else []
    shape, target = body.shape(items) or (), body.values(reshape.input(1)) or []
    _require(len(head) == axis + 1 and len(head + (tail or [])) == len(shape) == len(target))
    _require(not reshape.attributes.get("allowzero") and head[axis] == 1 and target[axis] == -1)
    for place, (size, wide, last) in enumerate(
        zip(shape, head + (tail or []), target, strict=True)
    ):
        is_kept = last == size or (last == 0 and place < axis)
        _require(place == axis or (wide in (-1, 1, size) and is_kept))
    return items, counts


def _read_loop(node: Node, scope: Scope) -> tuple[str, str]:
    loop, axis = _made_by("Loop", node.input(0), scope), node.attributes["axis"]
    _require(scope.contains(loop) and axis >= 0 and not node.attributes.get("new_axis"))
    _require(loop.input(0) and loop.input(1) and scope.values(loop.input(1)) == [True])
    _made_by("SequenceEmpty", loop.input(2), scope)
    items, counts = _read_body(scope.subgraphs(loop)[0], axis)
    _require(scope.values(loop.input(0)) == [(scope.shape(items) or ())[axis]])
    return items, counts


def as_gather(node: Node, scope: Scope) -> bool:
    """The item at a position is the number of items that end at or before it."""
    try:
        items, counts = _read_loop(node, scope)
    except _OtherLoop:
        return False
    axis = node.attributes["axis"]
    if scope.info(items).sizes[axis] > MAX_ITEMS:
        raise Declined(f"it repeats more than {MAX_ITEMS:,} items")
    out = Derived(node, scope)
    counts = counts if scope.dtype(counts) == "int64" else out.cast(counts, "int64")
    ends = out.emit("CumSum", counts, zero := out.constant(0))
    # A plain sum goes to the host, where an input of counts would need a range for each value.
    op, source = ("ReduceSum", counts) if scope.is_static(counts) else ("ReduceMax", ends)
    total = out.emit(op, source, keepdims=0)
    positions = out.emit("Unsqueeze", out.emit("Range", zero, total, out.constant(1)), axes=[1])
    is_past = out.emit("GreaterOrEqual", positions, ends)
    index = out.emit("ReduceSum", out.cast(is_past, "int32"), axes=[1], keepdims=0)
    return out.replace(out.emit("Gather", items, index, axis=axis))
