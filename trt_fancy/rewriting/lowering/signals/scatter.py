"""ScatterND and ScatterElements with a reduction, as gathers and reductions."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.lengths import Length, product_of
from trt_fancy.rewriting.lowering.derived import Declined, known_shape
from trt_fancy.rewriting.lowering.signals import reductions
from trt_fancy.rewriting.lowering.signals.frames import Frames, frames_of, stacked
from trt_fancy.rewriting.lowering.signals.overlap import MAX_OVERLAP, overlap_add
from trt_fancy.rewriting.lowering.signals.reductions import REDUCTIONS, Reduction
from trt_fancy.rewriting.lowering.terms import Size, Term, TermBuilder
from trt_fancy_plugins.io.tensors import is_float

T = TypeVar("T")


def _reduction(node: Node, scope: Scope) -> Reduction | None:
    if (reduction := node.attributes.get("reduction", b"none")) == b"none":
        return None
    if reduction not in REDUCTIONS:
        raise Declined(f"its reduction is {reduction.decode()}, and not add, mul, max or min")
    for name in node.sources:
        known_shape(name, scope)
    if not is_float(dtype := scope.dtype(node.input(0))) and dtype not in ("int32", "int64"):
        raise Declined(f"TensorRT has no reductions in {dtype}")
    return REDUCTIONS[reduction]


def _chain(node: Node, scope: Scope, read: Callable[[Node], T | None]) -> dict[Node, T]:
    """The scatters from `node` on, of which each updates the last, for as long as `read` can."""
    found: dict[Node, T] = {}
    link: Node | None = node
    while link and (value := read(link)) is not None:
        found[link], name = value, link.output
        while (link := scope.sole_reader(name)) and link.op == "Identity":
            name = link.output
        if link and (link.op, link.input(0), link.attributes) != (node.op, name, node.attributes):
            break
    return found


def _places(indices: np.ndarray | None, lengths: Sequence[Length]) -> np.ndarray | None:
    """Constant indices into the first axes, as indices into those axes merged."""
    if indices is None or not all(isinstance(n, int) for n in lengths[1:]):
        return None
    columns = indices.reshape(-1, len(lengths)).T.astype(np.int64)
    places = np.zeros(columns.shape[1], np.int64)
    for column, length in zip(columns, lengths, strict=True):
        if not isinstance(length, int):
            if (column < 0).any():
                return None
            places = column
        elif ((column < -length) | (column >= length)).any():
            raise Declined("one of its indices is out of range")
        else:
            places = places * length + column % length
    return places


def _combined(
    out: TermBuilder, how: Reduction, data: str, rows: Term, count: Size, depth: int
) -> Term:
    """Applies `count` reduced rows to `data`, of which `depth` axes together index them."""
    sizes = out.sizes(data)
    neutral, total = how.neutral(out.dtype), math.prod(sizes[:depth])
    rows = out.fit(rows, [count, *sizes[depth:]], 0, total, neutral)
    return out.op(how.binary, data, rows if depth == 1 else out.reshape(rows, *sizes))


def _at_constant_places(
    how: Reduction, links: dict[Node, np.ndarray], scope: Scope, depth: int
) -> bool:
    *earlier, last = links
    data, out = next(iter(links)).input(0), TermBuilder(last, scope, needs_floats=False)
    scope.remove(*earlier)
    places = np.concatenate(list(links.values()))
    if not places.size:
        return out.finish(data)
    values = [v for link in links if (v := scope.constant(link.input(2))) is not None]
    if len(values) == len(links) and (start := scope.constant(data)) is not None:
        result = start.reshape(-1, *start.shape[depth:]).copy()
        updates = np.concatenate([value.reshape(-1, *result.shape[1:]) for value in values])
        how.function.at(result, places, updates)
        return out.finish(out.constant(result.reshape(start.shape), start.dtype))
    rest = out.sizes(data)[depth:]
    parts = [out.reshape(link.input(2), len(at), *rest) for link, at in links.items()]
    rows = out.op("Concat", *parts, axis=0) if parts[1:] else parts[0]
    rows = reductions.by_table(out, how, rows, 1 + len(rest), places)
    return out.finish(_combined(out, how, data, rows, int(places.max()) + 1, depth))


def _frame_links(node: Node, scope: Scope) -> dict[Node, Frames]:
    """The scatters that add evenly spaced frames. Several must each add one sample of a frame."""
    if not (first := frames_of(node.input(1), scope)):
        return {}

    def sample(link: Node) -> Frames | None:
        shape, found = scope.shape(link.input(1)) or (), frames_of(link.input(1), scope)
        is_alike = found and found[:2] == first[:2] and found.offsets.size == 1
        return found if is_alike and shape[1:] == (1,) else None

    links = _chain(node, scope, sample) or {node: first}
    extent = np.ptp(np.concatenate([found.offsets for found in links.values()]))
    return links if extent < MAX_OVERLAP * first.stride else {}


def _add_frames(how: Reduction, links: dict[Node, Frames], scope: Scope) -> bool:
    *earlier, last = links
    first, out = next(iter(links)), TermBuilder(last, scope, needs_floats=False)
    scope.remove(*earlier)
    offsets = np.concatenate([found.offsets for found in links.values()])
    data, start, taps = first.input(0), int(offsets.min()), int(np.ptp(offsets)) + 1
    rest, updates = out.sizes(data)[1:], out.sizes(first.input(2))
    count, width = math.prod(updates[: len(updates) - len(rest)]), math.prod(rest)
    if len(links) == 1:
        frames = count // len(offsets)
        x = out.transpose(out.reshape(first.input(2), frames, len(offsets), width), 1, 0, 2)
    else:
        frames, x = count, stacked(out, [link.input(2) for link in links], len(updates))
        x = out.transpose(out.reshape(x, frames, width, len(offsets)), 2, 0, 1)
    x = out.transpose(reductions.by_table(out, how, x, 3, offsets - start), 2, 0, 1)
    x, length = overlap_add(out, x, [width], taps, frames, links[first].stride)
    x, length = out.pad(out.transpose(x, 1, 0), [0, 0], [start]), length + start
    return out.finish(_combined(out, how, data, out.reshape(x, length, *rest), length, 1))


def lower_nd(node: Node, scope: Scope) -> bool:
    if not (how := _reduction(node, scope)):
        return False
    data, indices, updates = node.proto.input
    shape, (*counts, depth) = known_shape(data, scope), known_shape(indices, scope)
    if not isinstance(depth, int) or not 0 < depth <= len(shape):
        raise Declined("it is not known how many axes its indices select")

    def constant_places(link: Node) -> np.ndarray | None:
        value = scope.constant(link.input(1))
        is_alike = value is not None and value.shape[-1:] == (depth,)
        return _places(value, shape[:depth]) if is_alike else None

    is_sum = how.binary == "Add" and depth == 1 and not scope.is_weight(updates)
    if is_sum and (frames := _frame_links(node, scope)):
        return _add_frames(how, frames, scope)
    if links := _chain(node, scope, constant_places):
        return _at_constant_places(how, links, scope, depth)
    reductions.check_pairs(product_of(shape[:depth]), product_of(counts), shape[depth:])

    out = TermBuilder(node, scope, needs_floats=False)
    sizes, count = out.sizes(data), math.prod(out.sizes(indices)[:-1])
    places, rest = reductions.from_start(out, indices, sizes[:depth]), sizes[depth:]
    if depth > 1:
        strides = out.vector(*(math.prod(sizes[axis + 1 : depth]) for axis in range(depth)))
        places = out.op("ReduceSum", places * strides, axes=[-1])
    places, total = out.reshape(places, count, *[1] * len(rest)), math.prod(sizes[:depth])
    rows = out.reshape(updates, count, *rest)
    rows = reductions.by_comparison(out, how, rows, 1 + len(rest), places, 0, total)
    return out.finish(out.op(how.binary, data, out.reshape(rows, *sizes)))


def _shared_indices(indices: str, scope: Scope, axis: int) -> np.ndarray | None:
    """The indices along `axis`, if they are constants that do not vary along the other axes."""
    shape, source = known_shape(indices, scope), scope.producer(indices)
    value = scope.constant(source.input(0) if source and source.op == "Expand" else indices)
    if value is None or not value.size:
        return None
    value = np.moveaxis(value.reshape((1,) * (len(shape) - value.ndim) + value.shape), axis, -1)
    line = value.reshape(-1, value.shape[-1])[0]
    return line if len(line) == shape[axis] and (value == line).all() else None


def lower_elements(node: Node, scope: Scope) -> bool:
    if not (how := _reduction(node, scope)):
        return False
    data, indices, updates = node.proto.input
    shape, given = known_shape(data, scope), known_shape(updates, scope)
    rank, out = len(shape), TermBuilder(node, scope, needs_floats=False)
    axis = node.attributes.get("axis", 0) % rank
    size: Size
    if (line := _places(_shared_indices(indices, scope, axis), [shape[axis]])) is not None:
        rows = reductions.by_table(out, how, out.move_axis(updates, rank, axis, 0), rank, line)
        reduced, size = out.move_axis(rows, rank, 0, axis), int(line.max()) + 1
    else:
        if (value := scope.constant(indices)) is not None:
            where = np.moveaxis(np.indices(value.shape), 0, -1)
            where[..., axis] = value
            if (places := _places(where, shape)) is not None:
                return _at_constant_places(how, {node: places}, scope, rank)
        reductions.check_pairs(shape[axis], given[axis], given[:axis] + given[axis + 1 :])
        size = out.sizes(data)[axis]
        at_start = reductions.from_start(out, indices, [size])
        reduced = reductions.by_comparison(out, how, out.term(updates), rank, at_start, axis, size)
    wanted, sizes = out.sizes(data), out.sizes(updates)
    for at in range(rank):  # the updates may be smaller than the data along any axis
        if at == axis or shape[at] != given[at]:
            sizes[at] = size if at == axis else sizes[at]
            reduced = out.fit(reduced, sizes, at, wanted[at], how.neutral(out.dtype))
    return out.finish(out.op(how.binary, data, reduced))
