"""Where the rows lie in the results of one node, given where they lie in its operands."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from trt_fancy.graph.builder import input_position
from trt_fancy.graph.ops.categories import RESHAPES
from trt_fancy.graph.shapes import constants
from trt_fancy.graph.shapes.rules import NotKnownError
from trt_fancy.rows.axes import RULES, SIZES, Use
from trt_fancy.rows.values import SHARED, Kind, Rows, Tangled, Value, layouts, stacked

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
    """The layout of a shared tensor that is spread over the batch, as a class token is."""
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
        rows = {at: value.kind for at, value in data.items() if isinstance(value.kind, Rows)}
        (label,) = {axes.inputs[at][value.axis] for at, value in rows.items()}
        axis = axes.outputs[index].index(label)
    except (LookupError, NotKnownError, ValueError):
        return None
    strides = {value.stride for value in rows.values()} - {0}
    if label is None or len(strides) > 1 or result.growing_axis(counts) != axis:
        return None
    for at, value in data.items():
        if label in (labels := axes.inputs.get(at, [])):
            if value.shapes[0][labels.index(label)] != (
                result.shapes[0][axis] if at in rows else 1
            ):
                return None
    return Rows(axis, max(strides, default=0))


def _by_numbers(use: Use, result: Value, counts: Sequence[int]) -> Rows | None:
    """Moves numbered elements as the node would, if its indices do not depend on the data."""
    operands, carried = use.operands, _CARRIED.get(use.node.op, ())
    moved = {at: value for at, value in enumerate(operands) if value and at in carried}
    if not moved or use.node.attributes.get("reduction", b"none") != b"none":
        return None
    if any(isinstance(value.kind, Tangled) or not value.is_sized for value in moved.values()):
        return None
    infos = zip(*(value.infos for value in (result, *filter(None, operands))), strict=True)
    largest = (max(info.count or 0 for info in of_run) for of_run in infos)
    runs = [run for run, count in enumerate(largest) if count <= constants.MAX_ELEMENTS]
    if len(runs) < min(len(counts), 3):
        return None

    def numbers(at: int, count: int) -> np.ndarray:
        value = moved[at]
        alone = at * constants.MAX_ELEMENTS + np.arange(value.infos[0].count or 0).reshape(
            value.shapes[0]
        )
        if not isinstance(value.kind, Rows):
            return alone
        return stacked([alone + _ROW * (row + 1) for row in range(count)], value.kind)

    found = []
    for run in runs:
        given = [
            numbers(at, counts[run]) if at in moved else value.array(run)
            for at, value in enumerate(operands)
            if value
        ]
        arrays = [array for array in given if array is not None]
        if (
            len(arrays) < len(given)
            or (array := constants.evaluate(use.node.proto, arrays, use.opset)) is None
        ):
            return None
        found.append(array)
    return _layout_of(
        layouts(result, counts), found, [counts[run] for run in runs], found[0] >= _ROW
    )


def _layout_of(
    choices: Iterable[Rows],
    arrays: Sequence[np.ndarray],
    counts: Sequence[int],
    from_row: np.ndarray | None,
) -> Rows | None:
    """The layout under which each batch repeats the array of one row. Where `from_row` is set,
    each row adds its own number."""
    alone = arrays[0]
    rows = [
        alone if from_row is None else alone + from_row * _ROW * row for row in range(max(counts))
    ]
    for layout in choices:
        batches = (stacked(rows[:count], layout) for count in counts)
        if all(map(np.array_equal, batches, arrays)):
            is_even = from_row is None and (alone == alone.take([0], layout.axis)).all()
            return Rows(layout.axis, 0) if is_even else layout
    return None


def _by_value(result: Value, counts: Sequence[int]) -> Kind | None:
    """Judges a tensor that follows from weights and shapes alone by its elements."""
    arrays = [a for a in map(result.array, range(len(counts))) if a is not None]
    if len(arrays) < len(counts):
        return None
    if all(np.array_equal(arrays[0], array) for array in arrays):
        return SHARED
    return _layout_of(layouts(result, counts), arrays, counts, None)


def kind_of(use: Use, index: int, result: Value, counts: Sequence[int]) -> Kind:
    """The kind of the output `index`: tangled, unless the node is known to keep the rows apart."""
    op, operands = use.node.op, {at: value for at, value in enumerate(use.operands) if value}
    if all(value.kind is SHARED for value in operands.values()):
        return SHARED
    # A size may count the rows, since the result's shape is checked, but not depend on the data.
    size = input_position(op, SIZES[op], use.opset) if op in SIZES else None
    data = {at: value for at, value in operands.items() if at != size}
    is_sized_by_data = op != "CastLike" and size in operands and operands[size].is_live
    is_sized = result.is_sized and all(value.is_sized for value in data.values())
    tangled = [value for value in data.values() if isinstance(value.kind, Tangled)]
    found: Kind | None = None
    if is_sized and not (is_sized_by_data or tangled):
        if all(value.kind is SHARED for value in data.values()):
            is_same = op != "Resize" and len(set(result.shapes)) == 1
            found = SHARED if is_same else _repeated(use, result, counts)
        elif op in RESHAPES and all(value.kind is SHARED for at, value in data.items() if at):
            found = _reshaped(data[0], result, counts)
        else:
            found = _along_axes(use, data, index, result, counts)
    if not found and result.is_sized and not index:
        found = _by_numbers(use, result, counts) if result.is_live else _by_value(result, counts)
    earlier = (
        value.kind
        for value in operands.values()
        if value.is_live and isinstance(value.kind, Tangled)
    )
    return found or next(earlier, Tangled(use.node))
