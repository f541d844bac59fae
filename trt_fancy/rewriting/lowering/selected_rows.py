"""Proves that the rows which a NonZero selects are computed apart, and then scattered back.

The number of rows is an unknown of the scope's shapes. Each tensor that is computed from the
NonZero either has that length on exactly one axis, or is a list of sizes. The optimistic shapes
tell which axis that is. What they assume is about other lengths, which are compared strictly.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from trt_fancy.graph import walk
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.lengths import Length, Polynomial, product_of, unknowns
from trt_fancy.graph.shapes.rules import Lengths, NotKnownError, paddings
from trt_fancy.rewriting.lowering.derived import Declined

_TOLD_BY_SHAPE = ops.REDUCTIONS | set(
    """ArgMax ArgMin Gather MatMul ReduceL1 ReduceLogSumExp ReduceProd ReduceSumSquare Squeeze
    Transpose Unsqueeze""".split()
)
"""If one of these worked across the rows of its first input, its result would lack their axis."""
_ALONG_AN_AXIS = {"CumSum": 0, "LogSoftmax": -1, "Softmax": -1, "Split": 0, "TopK": -1}
_SIZE_INPUT = {"ConstantOfShape": 0, "Expand": 1, "Range": 1, "Reshape": 1, "Slice": 2}
_COPIES = {"Expand", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


class _Holds(Enum):
    """All but the first depend on how many rows are selected before this one."""

    VALUES = auto()
    ROW_NUMBERS = auto()
    PLACES = auto()
    """Index tuples that start with the row's number, and go on alike in every row."""
    ONLY_A_SHAPE = auto()


@dataclass(frozen=True)
class _Rows:
    axis: int
    shape: Lengths
    holds: _Holds = _Holds.VALUES

    @property
    def axes_behind(self) -> int:
        return len(self.shape) - 1 - self.axis


class SelectedRows:
    """Raises Declined unless computing further rows would leave the selected ones as they are.

    rows: the tensors that have an axis of rows.
    scatters: the ScatterND nodes that write the rows into a tensor of another size.
    fallible: the nodes that could fail on the second input of a row that is not selected.
    """

    def __init__(self, nonzero: Node, scope: Scope) -> None:
        self._scope, self._sizes = scope, set[str]()
        shape = scope.optimistic.shape(nonzero.output)
        if not shape or not isinstance(shape[1], Polynomial):
            raise Declined("the rank of its input is not known")
        self._count = shape[1]
        self.rows = {nonzero.output: _Rows(1, shape)}
        self.scatters: list[Node] = []
        self.fallible: list[Node] = []
        for node in scope.current_nodes():
            if any(name in self.rows or name in self._sizes for name in node.sources):
                self._visit(node)
        if leaving := sorted(scope.outputs & {*self.rows, *self._sizes}):
            raise Declined(f"the output {leaving[0]!r} depends on how many elements it selects")

    def _values(self, name: str) -> list[Any] | None:
        return self._scope.optimistic.values(name) if self._scope.is_static(name) else None

    def _depends(self, length: object) -> bool:
        return isinstance(length, Polynomial) and any(
            name in unknowns(self._count) for name in unknowns(length)
        )

    def _visit(self, node: Node) -> None:
        if len(node.proto.output) == 1 and (sizes := self._values(node.output)) is not None:
            self._sizes.update([node.output] if any(map(self._depends, sizes)) else [])
        elif self._scatters_back(node):
            self.scatters.append(node)
        else:
            for name in filter(None, node.proto.output):
                self.rows[name] = self._result(node, name)

    def _scatters_back(self, node: Node) -> bool:
        if node.op != "ScatterND" or node.input(0) in self._sizes:
            return False
        data, at, updates = map(self.rows.get, node.proto.input)
        if data or not at or not updates or self._scope.shape(node.input(0)) is None:
            return False
        are_values = at.holds is updates.holds is _Holds.VALUES
        is_tuple = at.axes_behind > 0 and isinstance(at.shape[-1], int)
        return are_values and is_tuple and at.axis == updates.axis

    def _result(self, node: Node, name: str) -> _Rows:
        shape = self._scope.optimistic.shape(name) or ()
        axes = [axis for axis, length in enumerate(shape) if self._depends(length)]
        try:
            if len(axes) == 1 and shape[axes[0]] == self._count:
                result = _Rows(axes[0], shape)
                if self._takes_count_as_size(node, result) and self._keeps_apart(node, result):
                    return _Rows(axes[0], shape, self._holds(node))
        except NotKnownError:
            pass
        raise Declined(f"{walk.label(node.proto)} may not treat each selected row by itself")

    def _takes_count_as_size(self, node: Node, result: _Rows) -> bool:
        """Whether the number of rows, if the node reads it, only sizes the axis of the rows."""
        places = [place for place, name in enumerate(node.proto.input) if name in self._sizes]
        if not places or places != [_SIZE_INPUT.get(node.op)]:
            return not places
        sizes, rank = self._values(node.input(places[0])) or [], len(result.shape)
        axes = list(range(rank - len(sizes), rank))
        if node.op == "Slice":
            axes = self._scope.call(node).numbers("axes", range(len(sizes)))
        pairs = zip(axes, sizes, strict=True)
        return [axis % rank for axis, size in pairs if self._depends(size)] == [result.axis]

    def _keeps_apart(self, node: Node, result: _Rows) -> bool:
        op, call, rank = node.op, self._scope.call(node), len(result.shape)
        given = [self.rows.get(name) for name in node.sources]
        first, *others = given
        if op in ops.POINTWISE:
            is_whole = "int" in self._scope.dtype(node.output)
            self.fallible += [node] if op in ("Div", "Mod") and is_whole and others[0] else []
            return all(rows.axes_behind == result.axes_behind for rows in filter(None, given))
        if op == "Concat":
            return all(rows and rows.axis == result.axis for rows in given)
        if op == "ScatterND":
            return bool(first) and self._scatters_within_rows(node)
        if op in ("Gather", "GatherElements", "GatherND") and others[0]:
            self.fallible.append(node)
            return self._looks_up(node, first, others[0])
        if any(others):
            return False
        if op in ("ConstantOfShape", "Expand"):
            return not first or (op == "Expand" and first.axes_behind == result.axes_behind)
        if not first:
            return op == "Range" and call.argument("start") + call.argument("delta") == [0, 1]
        if op in ("Flatten", "Reshape"):
            return self._ahead(node.input(0), first) == self._ahead(node.output, result)
        if op == "LayerNormalization" or ("Softmax" in op and self._scope.opset < 13):
            axis = node.attributes.get("axis", 1 if "Softmax" in op else -1)
            return bool(first.axis < axis % rank) and all(
                len(call.shape(place)) <= first.axes_behind for place in range(1, len(given))
            )
        if op in _ALONG_AN_AXIS:
            return call.numbers("axis", [_ALONG_AN_AXIS[op]])[0] % rank != first.axis
        if op == "Pad":
            return paddings(call).get(first.axis, (0, 0)) == (0, 0)
        if op == "Slice":
            return all(step > 0 for step in call.numbers("steps", ())) and first.axis == result.axis
        if op == "Gemm":
            return not node.input(2) or len(call.shape(2)) < 2
        return op in _TOLD_BY_SHAPE

    def _ahead(self, name: str, rows: _Rows) -> Length:
        """The product of the lengths in front of the rows."""
        if (shape := self._scope.shape(name)) is None and rows.axis:
            raise NotKnownError
        return product_of((shape or ())[: rows.axis])

    def _looks_up(self, node: Node, data: _Rows | None, at: _Rows) -> bool:
        """Whether each row of indices reads a common table, or its own row of the data."""
        if node.op == "GatherElements":
            along_rows = node.attributes.get("axis", 0) % len(at.shape) == at.axis
            return data.axis == at.axis and not along_rows if data else along_rows
        is_tuple = at.axes_behind > 0 and not node.attributes.get("batch_dims")
        return not data and (node.op == "Gather" or is_tuple)

    def _scatters_within_rows(self, node: Node) -> bool:
        data, at, updates = map(self.rows.get, node.proto.input)
        if not data or not updates:
            return False
        if at:
            return at.holds is _Holds.PLACES and data.axis == 0 and at.axis == updates.axis
        (*_, width) = self._scope.call(node).shape(1)
        is_behind = isinstance(width, int) and width <= data.axis
        return is_behind and data.axes_behind == updates.axes_behind

    def _holds(self, node: Node) -> _Holds:
        """A row's number changes when rows are added, so it may only address that same row."""
        held = [self.rows[n].holds if n in self.rows else _Holds.VALUES for n in node.sources]
        if node.op == "Range":
            return _Holds.ROW_NUMBERS
        if set(held[::2] if node.op == "ScatterND" else held) == {_Holds.VALUES}:
            return _Holds.VALUES
        if node.op in _COPIES and held[0] is _Holds.ROW_NUMBERS:
            return _Holds.ROW_NUMBERS
        if node.op == "Concat" and held[0] is _Holds.ROW_NUMBERS:
            shape = self.rows[node.input(0)].shape
            is_tuple = node.attributes["axis"] % len(shape) == len(shape) - 1 and shape[-1] == 1
            are_alike = all(map(self._scope.is_static, node.sources[1:]))
            if is_tuple and are_alike and set(held[1:]) <= {_Holds.VALUES}:
                return _Holds.PLACES
        return _Holds.ONLY_A_SHAPE
