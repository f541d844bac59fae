"""Matches edge padding that is written without Pad, for runtimes whose Pad lacks that mode."""

from typing import NamedTuple

import numpy as np

from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.lengths import Length
from trt_fancy.graph.shapes.rules import NotKnownError, fixed, slices


class Border(NamedTuple):
    """`parts` cut the ends off `source` and repeat them, for a Concat to put on either side."""

    source: str
    parts: list[Node]
    before: int
    after: int


def _repeated_end(name: str, source: str, axis: int, last: bool, scope: Scope) -> list[Node]:
    """Returns the nodes that produce `name`, if it holds only copies of one end of `source`."""
    nodes = []
    while (node := scope.producer(name)) and node.op in ("Expand", "Tile"):
        nodes.append(node)
        name = node.sources[0]
    if not node or node.op != "Slice" or node.sources[0] != source:
        raise NotKnownError
    call = scope.call(node)
    start = call.shape()[axis] - 1 if last else 0
    cuts = {i: bounds for i, bounds in slices(call).items() if bounds != (0, call.shape()[i], 1)}
    if cuts != {axis: (start, start + 1, 1)}:
        raise NotKnownError
    return [node, *nodes]


def joined_border(concat: Node, scope: Scope) -> Border | None:
    """Matches a Concat that pads one of its inputs with copies of that input's edges."""
    call, names = scope.call(concat), concat.sources
    for position, source in enumerate(names if len(set(names)) > 1 else ()):
        try:
            axis = concat.attributes["axis"] % len(call.shape(position))
            others = [i for i in range(len(names)) if i != position]
            parts = [_repeated_end(names[i], source, axis, i > position, scope) for i in others]
            sizes = [fixed(call.shape(i)[axis]) for i in others]
        except NotKnownError:
            continue
        nodes = sorted({node for part in parts for node in part}, key=lambda node: node.index)
        return Border(source, nodes, sum(sizes[:position]), sum(sizes[position:]))
    return None


def gathered_border(indices: str, length: Length, scope: Scope) -> tuple[int, int]:
    """Returns the padding before and after, if `indices` are a range clamped to an axis."""
    if (known := scope.constant(indices)) is not None:
        count, before = fixed(length), int(np.count_nonzero(known == 0)) - 1
        after = known.size - count - before
        expected = np.arange(-before, count + after).clip(0, count - 1)
        if min(before, after) < 0 or not np.array_equal(known.ravel(), expected):
            raise NotKnownError
        return before, after
    clip = scope.producer(indices)
    clip = scope.producer(clip.sources[0]) if clip and clip.op == "Unsqueeze" else clip
    counter = scope.producer(clip.sources[0]) if clip and clip.op == "Clip" else None
    if not clip or not counter or counter.op != "Range":
        raise NotKnownError
    (start,), (end,), step = map(scope.call(counter).argument, ("start", "limit", "delta"))
    if [*map(scope.call(clip).argument, ("min", "max")), step] != [[0], [length - 1], [1]]:
        raise NotKnownError
    return -fixed(start), fixed(end - length)
