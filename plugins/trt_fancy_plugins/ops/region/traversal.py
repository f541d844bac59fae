"""Decides how a kernel goes over a program's axes. That needs no dynamic length.

Every axis gets one of three roles. A thread keeps its place along the outer axes, and loops over
the rows. The columns are the innermost axes in memory, which it reads as vectors. A run is some
axes that every tensor stores together, so that one index serves them all.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum

from trt_fancy_plugins.ops.region.program import DYNAMIC, Axes, Port, Program

THREADS = 256
_FEW_ROWS = 16
_Runs = tuple[Axes, ...]


class Mode(Enum):
    """What the threads of a block share. The values are kernel.cuh's names for them."""

    DOWN = "kDown"
    """Each thread keeps its columns, and what belongs to them. Statistics run down the rows."""
    ACROSS = "kAcross"
    """The same, but a statistic is of one row, and is found while that is in registers."""
    ALONG = "kAlong"
    """The columns count as the innermost rows. Statistics run over all rows."""


@dataclass(frozen=True)
class Traversal:
    """`outer` and `rows` are runs, outermost first.

    lanes: the elements of a vector. With 1, the columns may have any stride.
    group: how many neighbouring columns share their statistics, in the mode DOWN.
    """

    mode: Mode
    outer: tuple[Axes, ...]
    rows: tuple[Axes, ...]
    columns: Axes
    lanes: int = 1
    group: int = 1


def _adjoin(port: Port, outer: int, inner: int) -> bool:
    """Whether the tensor has neither axis, or has `outer` directly around `inner` in memory."""
    axes = port.axes
    if outer not in axes or inner not in axes:
        return outer not in axes and inner not in axes
    place = {axis: dim for dim, own in enumerate(port.dims) for axis in own}
    has_gap = any(place[outer] < dim <= place[inner] for dim, *_ in port.slices)
    return axes.index(inner) == axes.index(outer) + 1 and not has_gap


def _runs(program: Program, merges: bool) -> list[Axes]:
    """All the axes, in the order of the first full-size tensor."""
    ports, reduced = program.ports, program.reduced
    order = max(ports, key=lambda port: len(port.axes)).axes
    runs: list[Axes] = []
    for axis in (*(axis for axis in range(len(program.axes)) if axis not in order), *order):
        last = runs[-1][-1] if runs and merges else None
        is_alike = last is not None and (last in reduced) == (axis in reduced)
        if last is not None and is_alike and all(_adjoin(port, last, axis) for port in ports):
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
    return runs


def _is_fixed(program: Program, run: Axes) -> bool:
    return all(program.axes[axis] != DYNAMIC for axis in run)


def _most_lanes(program: Program, columns: Axes, widest: int) -> int:
    """The widest vector at which every tensor can be accessed, if the dynamic lengths suit it."""
    multiples = [widest, program.fixed_length(columns) if _is_fixed(program, columns) else 0]
    for port in program.ports:
        if columns[-1] in port.axes:
            inner = next(dim for dim, own in enumerate(port.dims) if columns[-1] in own)
            if port.axes[-1] != columns[-1] or any(dim > inner for dim, *_ in port.slices):
                return 1
            multiples += [n for dim, *rest in port.slices if dim == inner for n in rest]
    return math.gcd(*multiples)


def _outer_and_rows(program: Program, kept: _Runs) -> tuple[_Runs, _Runs]:
    """The rows are the innermost run. If that is too short to occupy a block, as the repeats of an
    upsampling are, they are all the runs."""
    if kept and _is_fixed(program, kept[-1]) and program.fixed_length(kept[-1]) <= _FEW_ROWS:
        return (), kept
    return kept[:-1], kept[-1:]


def _with_roles(program: Program, runs: list[Axes], widest: int) -> Traversal:
    *others, columns = runs
    rows = tuple(run for run in others if run[0] in program.reduced)
    kept = tuple(run for run in others if run not in rows)
    lanes = _most_lanes(program, columns, widest)
    if not program.reduced:
        spans = program.spans[: len(program.inputs)]
        if others and any(columns[0] in span and others[-1][0] not in span for span in spans):
            return Traversal(Mode.DOWN, *_outer_and_rows(program, kept), columns, lanes)
        return Traversal(Mode.ALONG, kept, (), columns, lanes)
    if columns[0] not in program.reduced:
        return Traversal(Mode.DOWN, kept, rows, columns, lanes)
    length = program.fixed_length(columns) if _is_fixed(program, columns) else math.inf
    if not rows and length <= THREADS * lanes:
        return Traversal(Mode.ACROSS, *_outer_and_rows(program, kept), columns, lanes)
    if rows and others[-1] in kept:
        groups = others[-1]
        lanes_of_all = _most_lanes(program, groups + columns, widest)
        fits = length < math.inf and math.lcm(int(length), lanes_of_all) <= THREADS * lanes_of_all
        if fits and all(_adjoin(port, groups[-1], columns[0]) for port in program.ports):
            return Traversal(
                Mode.DOWN, kept[:-1], rows, groups + columns, lanes_of_all, int(length)
            )
    return Traversal(Mode.ALONG, kept, rows, columns, lanes)


def traversals(program: Program, widest: int) -> list[Traversal]:
    """The fastest first. The last suits any strides and addresses. `widest` bounds the lanes."""
    merged = _runs(program, merges=True)
    found = [_with_roles(program, merged, widest)]
    if not _is_fixed(program, found[0].columns):
        found.append(_with_roles(program, merged, 1))
    general = _with_roles(program, _runs(program, merges=False), 1)
    if general.group > 1:
        outer, columns = (*general.outer, general.columns[:1]), general.columns[1:]
        general = replace(general, mode=Mode.ALONG, outer=outer, columns=columns, group=1)
    return list(dict.fromkeys([*found, general]))
