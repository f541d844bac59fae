"""Ways to reduce the updates of a scatter that go to the same place."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trt_fancy.graph.shapes.lengths import Length
from trt_fancy.rewriting.lowering.derived import Declined
from trt_fancy.rewriting.lowering.terms import Size, Term, TermBuilder

MAX_PAIRS = 1 << 26
"""The most elements in a comparison of every update with every place."""
_ASSUMED_LENGTH = 4096
_GROUP = 8


@dataclass(frozen=True)
class Reduction:
    """The operators that do it between two tensors and along an axis, and numpy's function."""

    binary: str
    along_axis: str
    function: np.ufunc

    def neutral(self, dtype: str) -> float:
        """The value that changes nothing."""
        if self.function.identity is not None:
            return int(self.function.identity)
        if "int" not in dtype:
            return -np.inf if self.binary == "Max" else np.inf
        return np.iinfo(dtype).min if self.binary == "Max" else np.iinfo(dtype).max


REDUCTIONS = {
    b"add": Reduction("Add", "ReduceSum", np.add),
    b"mul": Reduction("Mul", "ReduceProd", np.multiply),
    b"max": Reduction("Max", "ReduceMax", np.maximum),
    b"min": Reduction("Min", "ReduceMin", np.minimum),
}


def by_table(out: TermBuilder, how: Reduction, rows: Term, rank: int, places: np.ndarray) -> Term:
    """Reduces row i into row places[i] of a result that ends with the last such row.

    Each round gathers the rows of one place in small groups, and reduces those. So one crowded
    place adds rounds, and does not widen the table for all the others.
    """

    def gather(table: np.ndarray) -> Term:
        padded = rows
        if (table == len(places)).any():
            padded = out.pad(rows, [1, *[0] * (rank - 1)], fill=how.neutral(out.dtype))
        return out.op("Gather", padded, out.constant(table, np.int32), axis=0)

    while (counts := np.bincount(places)).max() > 1:
        width, order = min(counts.max(), _GROUP), np.argsort(places, kind="stable")
        groups, ordered = -(-counts // width), places[order]
        turn = np.arange(len(places)) - (counts.cumsum() - counts)[ordered]
        table = np.full(groups.sum() * width, len(places))
        table[(groups.cumsum() - groups)[ordered] * width + turn] = order
        rows = out.op(how.along_axis, gather(table.reshape(-1, width)), axes=[1], keepdims=0)
        places = np.repeat(np.arange(len(counts)), groups)
    table = np.full(len(counts), len(places))
    table[places] = np.arange(len(places))
    return rows if np.array_equal(table, np.arange(len(places))) else gather(table)


def check_pairs(places: Length, updates: Length, others: Sequence[Length]) -> None:
    """Declines a comparison that is too large. Of the `others`, only the fixed lengths count."""
    if not isinstance(places, int) and not isinstance(updates, int):
        raise Declined(
            "its indices are not constants, and neither their number nor the length of the axis "
            "that they index is fixed"
        )
    pairs = 1
    for length, assumed in ((places, _ASSUMED_LENGTH), (updates, _ASSUMED_LENGTH)):
        pairs *= length if isinstance(length, int) else assumed
    for length in others:
        pairs *= length if isinstance(length, int) else 1
    if pairs > MAX_PAIRS:
        raise Declined(
            f"its indices are not constants, and comparing each update with each place takes "
            f"{pairs:,} steps, where the limit is {MAX_PAIRS:,}"
        )


def from_start(out: TermBuilder, indices: str, lengths: Sequence[Size]) -> Term:
    """Makes negative indices count from the start. `lengths` is broadcast along the last axis."""
    wide = out.typed(indices, "int64")
    return out.op("Where", wide < 0, wide + out.vector(*lengths), wide)


def by_comparison(
    out: TermBuilder, how: Reduction, updates: Term, rank: int, indices: Term, axis: int, size: Size
) -> Term:
    """Reduces along `axis` into `size` places. `indices` has the rank of `updates`."""
    places = out.count(out.term(size).in_graph()).followed_by(rank - axis)
    is_hit = out.op("Equal", out.op("Unsqueeze", indices, axes=[axis]), places)
    neutral = out.like_input(how.neutral(out.dtype))
    spread = out.op("Where", is_hit, out.op("Unsqueeze", updates, axes=[axis]), neutral)
    return out.op(how.along_axis, spread, axes=[axis + 1], keepdims=0)
