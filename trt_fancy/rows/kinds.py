"""Where the rows lie in the results of one node, given where they lie in its operands."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from onnx import NodeProto

from trt_fancy.graph.shapes import constants
from trt_fancy.rows.axes import RULES, SIZES, Unknown, Use
from trt_fancy.rows.values import SHARED, Kind, Rows, Tangled, Value, layouts, stacked

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_CARRIED = {
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "Slice", "Tile"), (0,)),
    **dict.fromkeys(("ScatterElements", "ScatterND"), (0, 2)),
    "Concat": range(2**31),
}
"""Operators that only move elements, with the operands whose elements they move."""
_ROW = 2**40
"""The part of an element's number that tells its row."""


def _reshaped(source: Value, result: Value, counts: Sequence[int]) -> Rows | None:
    if not isinstance(rows := source.kind, Rows) or (axis := result.growing_axis(counts)) is None:
        return None
    before, after = source.shapes[0], result.shapes[0]
    step = (rows.stride or before[rows.axis]) * math.prod(before[rows.axis + 1 :])
    stride, rest = divmod(step, math.prod(after[axis + 1 :]) or step + 1)
    return Rows(axis, stride) if stride and not rest and after[axis] % stride == 0 else None


def _repeated(use: Use, result: Value, counts: Sequence[int]) -> Rows | None:
    """A shared value that is spread over the batch, as a class token is."""
    if (axis := result.growing_axis(counts)) is None:
        return None
    if use.node.op == "Tile":
        return Rows(axis, result.shapes[0][axis])
    return Rows(axis, 0) if use.node.op in ("ConstantOfShape", "Expand") else None


def _along_axes(
    use: Use, data: dict[int, Value], index: int, result: Value, counts: Sequence[int]
) -> Rows | None:
    try:
        axes = RULES[use.node.op](use)
        rows = {at: own.kind for at, own in data.items() if isinstance(own.kind, Rows)}
        (label,) = {axes.inputs[at][own.axis] for at, own in rows.items()}
        axis = axes.outputs[index].index(label)
    except (LookupError, Unknown, ValueError):
        return None
    strides = {own.stride for own in rows.values()} - {0}
    if label is None or len(strides) > 1 or result.growing_axis(counts) != axis:
        return None
    for at, own in data.items():
        if label in (labels := axes.inputs.get(at, [])):
            if own.shapes[0][labels.index(label)] != (result.shapes[0][axis] if at in rows else 1):
                return None
    return Rows(axis, max(strides, default=0))


def _by_numbers(use: Use, result: Value, counts: Sequence[int]) -> Rows | None:
    """Moves numbered elements as the node would, if nothing that steers it depends on the data."""
    operands, carried = use.operands, _CARRIED.get(use.node.op, ())
    moved = {at: own for at, own in enumerate(operands) if own and at in carried}
    if not moved or use.node.attributes.get("reduction", b"none") != b"none":
        return None
    if any(isinstance(own.kind, Tangled) or not own.is_sized for own in moved.values()):
        return None
    sizes = zip(*(own.infos for own in (result, *filter(None, operands))), strict=True)
    runs = [
        run
        for run, own in enumerate(sizes)
        if all((i.count or 0) <= constants.MAX_ELEMENTS for i in own)
    ]
    if len(runs) < min(len(counts), 3):
        return None

    def numbers(at: int, count: int) -> np.ndarray:
        own = moved[at]
        alone = at * constants.MAX_ELEMENTS + np.arange(own.infos[0].count or 0).reshape(
            own.shapes[0]
        )
        if not isinstance(own.kind, Rows):
            return alone
        return stacked([alone + _ROW * (row + 1) for row in range(count)], own.kind)

    proto, found = NodeProto(), []
    proto.CopyFrom(use.node.proto)
    proto.input[:] = [f"operand {at}" if own else "" for at, own in enumerate(operands)]
    for run in runs:
        given = [
            numbers(at, counts[run]) if at in moved else own.array(run)
            for at, own in enumerate(operands)
            if own
        ]
        arrays = [array for array in given if array is not None]
        if (
            len(arrays) < len(given)
            or (own := constants.evaluate(proto, arrays, use.opset)) is None
        ):
            return None
        found.append(own)
    return _layout_of(
        layouts(result, counts), found, [counts[run] for run in runs], found[0] >= _ROW
    )


def _layout_of(
    choices: Iterable[Rows],
    arrays: Sequence[np.ndarray],
    counts: Sequence[int],
    is_own: np.ndarray | None,
) -> Rows | None:
    """The one under which each batch repeats the lone row, plus its number where `is_own`."""
    alone = arrays[0]
    rows = [alone if is_own is None else alone + is_own * _ROW * row for row in range(max(counts))]
    for layout in choices:
        batches = (stacked(rows[:count], layout) for count in counts)
        if all(map(np.array_equal, batches, arrays)):
            is_even = is_own is None and (alone == alone.take([0], layout.axis)).all()
            return Rows(layout.axis, 0) if is_even else layout
    return None


def _by_value(result: Value, counts: Sequence[int]) -> Kind | None:
    """For what is computed from weights and shapes alone."""
    arrays = [own for run in range(len(counts)) if (own := result.array(run)) is not None]
    if len(arrays) < len(counts):
        return None
    if all(np.array_equal(arrays[0], own) for own in arrays):
        return SHARED
    return _layout_of(layouts(result, counts), arrays, counts, None)


def kind_of(use: Use, index: int, result: Value, counts: Sequence[int]) -> Kind:
    """Of the output `index`. It is tangled unless the node is known to keep the rows apart."""
    op, operands = use.node.op, {at: own for at, own in enumerate(use.operands) if own}
    if all(own.kind is SHARED for own in operands.values()):
        return SHARED
    # A size may count the rows, since the result's shape is checked, but not depend on the data.
    sizes = [at for at in SIZES.get(op, ()) if at in operands]
    data = {at: own for at, own in operands.items() if at not in sizes}
    is_steered = op != "CastLike" and any(operands[at].is_live for at in sizes)
    is_sized = result.is_sized and all(own.is_sized for own in data.values())
    tangled = [own for own in data.values() if isinstance(own.kind, Tangled)]
    found: Kind | None = None
    if is_sized and not (is_steered or tangled):
        if all(own.kind is SHARED for own in data.values()):
            is_same = op != "Resize" and len(set(result.shapes)) == 1
            found = SHARED if is_same else _repeated(use, result, counts)
        elif op in _RESHAPES and data.keys() - {0} <= {
            at for at, own in data.items() if own.kind is SHARED
        }:
            found = _reshaped(data[0], result, counts)
        else:
            found = _along_axes(use, data, index, result, counts)
    if not found and result.is_sized and not index:
        found = _by_numbers(use, result, counts) if result.is_live else _by_value(result, counts)
    earlier = (
        own.kind for own in operands.values() if own.is_live and isinstance(own.kind, Tangled)
    )
    return found or next(earlier, Tangled(use.node))
