"""NonZero and Compress, which select as many elements as the data says."""

import logging
from collections.abc import Hashable

import numpy as np

from trt_fancy.graph import walk
from trt_fancy.graph.dataflow import origin
from trt_fancy.graph.ops.elementwise import COMPARISONS
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.rules import Lengths
from trt_fancy.rewriting.lowering.derived import Declined, Derived, require_opset_11
from trt_fancy.rewriting.lowering.selected_rows import SelectedRows

_log = logging.getLogger(__name__)
_LOGIC = {*COMPARISONS, "And", "Not", "Or", "Xor"}
_MAX_DEPTH = 4


def _formula(name: str, scope: Scope, depth: int = _MAX_DEPTH) -> Hashable:
    """Tensors with equal formulas have equal values."""
    if (value := scope.constant(name)) is not None and value.size == 1:
        return value.shape, value.dtype.name, value.item()
    if not depth or not (node := scope.producer(name)):
        return name
    if node.op in _LOGIC:
        return node.op, *(_formula(source, scope, depth - 1) for source in node.sources)
    if node.op in ("Cast", "Expand", "Identity"):
        before, after = ((scope.dtype(n), scope.shape(n)) for n in (node.input(0), name))
        if before == after and after[1] is not None:
            return _formula(node.input(0), scope, depth)
    return name


def compress_by_indices(node: Node, scope: Scope) -> bool:
    out, (data, condition) = Derived(node, scope), node.proto.input
    if "axis" not in node.attributes:
        data = out.emit("Reshape", data, shape=[-1])
    places = out.emit("Gather", out.emit("NonZero", condition), out.constant(0))
    return out.replace(out.emit("Gather", data, places, axis=node.attributes.get("axis", 0)))


def share_nonzero(node: Node, scope: Scope) -> bool:
    """Exporters repeat the NonZero for each use of a mask, which hides that the counts agree."""
    for earlier in scope.nodes[: node.index]:
        if earlier.op == "NonZero":
            if _formula(earlier.input(0), scope) == _formula(node.input(0), scope):
                node.set_op("Identity")
                node.set_inputs([earlier.output])
                return True
    return False


def fold_nonzero(node: Node, scope: Scope) -> bool:
    if (value := scope.constant(node.input(0))) is None or not value.ndim:
        return False
    out = Derived(node, scope)
    return out.replace(out.constant(np.nonzero(value)))


def _mask_shape(node: Node, scope: Scope) -> Lengths:
    require_opset_11(scope)
    if not (shape := scope.shape(node.input(0))):
        raise Declined("its input is a scalar, or its rank is not known")
    return shape


def _as_mask(out: Derived, tensor: str, scope: Scope) -> str:
    return tensor if scope.dtype(tensor) == "bool" else out.cast(tensor, "bool")


def _positions(out: Derived, tensor: str) -> str:
    return out.emit("Range", out.constant(0), out.emit("Size", tensor), out.constant(1))


def _unravel(out: Derived, positions: str, tensor: str, rank: int) -> str:
    """Turns positions in the flattened tensor into one row of coordinates for each axis."""
    rest, rows = out.emit("Unsqueeze", positions, axes=[0]), []
    for axis in range(rank - 1, 0, -1):
        length = out.emit("Gather", out.emit("Shape", tensor), out.constant(axis))
        is_empty = out.cast(out.emit("Equal", length, out.constant(0)), "int64")
        whole = out.emit("Div", rest, out.emit("Add", length, is_empty))
        rows.append(out.emit("Sub", rest, out.emit("Mul", whole, length)))
        rest = whole
    return out.emit("Concat", rest, *rows[::-1], axis=0)


class _EveryRow:
    """Makes the nodes behind a NonZero compute every row, and keep only the selected ones."""

    def __init__(self, nonzero: Node, scope: Scope) -> None:
        self._nonzero, self._scope, self._shape = nonzero, scope, _mask_shape(nonzero, scope)
        self._found = SelectedRows(nonzero, scope)
        self._mask = _as_mask(Derived(nonzero, scope), nonzero.input(0), scope)

    def edit(self) -> None:
        nonzero, scope, found = self._nonzero, self._scope, self._found
        for node in found.fallible:
            (self._flatten if self._covers_data(node) else self._guard)(node)
        for node in found.scatters:
            is_plain = node.attributes.get("reduction", b"none") == b"none"
            (self._select if is_plain and self._covers_data(node) else self._divert)(node)
        walk.drop_named(scope.proto.value_info, set(found.rows))
        out = Derived(nonzero, scope)
        out.replace(_unravel(out, _positions(out, self._mask), self._mask, len(self._shape)))

    def _covers_data(self, node: Node) -> bool:
        """Whether the indices are the NonZero's own, and the data's first axes are the mask's."""
        scope, turn = self._scope, self._scope.producer(node.input(1))
        if node.op not in ("GatherND", "ScatterND") or not turn or turn.op != "Transpose":
            return False
        return (
            turn.attributes.get("perm", [1, 0]) == [1, 0]
            and origin(turn.input(0), scope, {"Identity"}) == self._nonzero.output
            and (scope.shape(node.input(0)) or ())[: len(self._shape)] == self._shape
        )

    def _is_selected(self, out: Derived, rows: str) -> str:
        """The mask, laid along the rows of that tensor."""
        return out.emit(
            "Reshape", self._mask, shape=[-1] + [1] * self._found.rows[rows].axes_behind
        )

    def _flatten(self, gather: Node) -> None:
        out, data, rank = Derived(gather, self._scope), gather.input(0), len(self._shape)
        full = len(self._scope.shape(data) or ())
        sizes = out.constant([-1])
        if full > rank:
            inner = out.emit("Slice", out.emit("Shape", data), starts=[rank], ends=[full])
            sizes = out.emit("Concat", sizes, inner, axis=0)
        out.replace(out.emit("Reshape", data, sizes))

    def _guard(self, node: Node) -> None:
        """A row that is not selected reads at index 0, or divides by 1."""
        out, given = Derived(node, self._scope), node.input(1)
        safe = out.constant(node.op in ("Div", "Mod"), self._scope.dtype(given))
        node.set_input(1, out.emit("Where", self._is_selected(out, given), given, safe))

    def _select(self, scatter: Node) -> None:
        out, (data, _, updates) = Derived(scatter, self._scope), scatter.proto.input
        mask, added = self._mask, range(len(self._shape), len(self._scope.shape(data) or ()))
        if added:
            mask = out.emit("Unsqueeze", mask, axes=list(added))
        everywhere = out.emit("Reshape", updates, out.emit("Shape", data))
        out.replace(out.emit("Where", mask, everywhere, data))

    def _divert(self, scatter: Node) -> None:
        """The rows that are not selected go to a spare slice behind the data, which is cut off."""
        out, (data, at, updates) = Derived(scatter, self._scope), scatter.proto.input
        width = self._found.rows[at].shape[-1]
        assert isinstance(width, int)
        sizes = out.emit("Slice", out.emit("Shape", data), starts=[0], ends=[width])
        spare = out.emit("Mul", sizes, out.constant([1] + [0] * (width - 1)))
        is_negative = out.emit("Less", at, out.constant(0))
        from_start = out.emit("Where", is_negative, out.emit("Add", at, sizes), at)
        places = out.emit("Where", self._is_selected(out, at), from_start, spare)
        first = out.emit("Slice", data, starts=[0], ends=[1], axes=[0])
        longer = out.emit("Concat", data, first, axis=0)
        written = out.emit("ScatterND", longer, places, updates, **scatter.attributes)
        out.replace(out.emit("Slice", written, starts=[0], ends=[-1], axes=[0]))


def compute_every_row(node: Node, scope: Scope) -> bool:
    """Lowers `y[mask] = f(x[mask])`, so that no size depends on the data."""
    try:
        every_row = _EveryRow(node, scope)
    except Declined as reason:
        _log.info("%s is left to the running count, because %s.", walk.label(node.proto), reason)
        return False
    every_row.edit()
    return True


def _true_positions(out: Derived, mask: str) -> str:
    """Each true element writes its position at its running count. The others write at 0."""
    ones = out.cast(out.emit("Reshape", mask, shape=[-1]), "int64")
    ones = out.emit("Concat", out.constant([0]), ones, axis=0)
    counts = out.emit("CumSum", ones, out.constant(0))
    positions = out.emit("Sub", _positions(out, ones), out.constant(1))
    packed = out.emit("ScatterElements", ones, out.emit("Mul", counts, ones), positions)
    end = out.emit("Add", out.emit("Gather", counts, out.constant([-1])), out.constant(1))
    return out.emit("Slice", packed, out.constant([1]), end, axes=[0])


def count_nonzero(node: Node, scope: Scope) -> bool:
    """The size of the result still depends on the data."""
    out, rank = Derived(node, scope), len(_mask_shape(node, scope))
    mask = _as_mask(out, node.input(0), scope)
    return out.replace(_unravel(out, _true_positions(out, mask), mask, rank))
