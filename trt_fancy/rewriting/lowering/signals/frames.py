"""Recognises the indices of evenly spaced frames, however many frames there are.

torch.istft is exported with two such scatters: one for the signal, and for the window's envelope a
chain with one ScatterND for each sample of the window.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trt_fancy.graph.dataflow import origin
from trt_fancy.graph.ops.categories import RESHAPES
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.terms import Term, TermBuilder

_MAX_DEPTH = 16


class Frames(NamedTuple):
    """A tensor whose element [t, ...] is t * stride + offsets[...].

    counter: the output of the Range that has one element for each frame.
    """

    counter: str
    stride: int
    offsets: np.ndarray


def _of_range(node: Node, scope: Scope) -> Frames | None:
    start, step = (scope.constant(node.input(position)) for position in (0, 2))
    if start is None or step is None or step.item() < 1:
        return None
    return Frames(node.output, step.item(), np.array(start.item()))


def _of_arithmetic(node: Node, scope: Scope, depth: int) -> Frames | None:
    for name, other in (node.sources, node.sources[::-1]):
        if (value := scope.constant(other)) is None or not (found := _of(name, scope, depth)):
            continue
        if value.ndim == found.offsets.ndim + 1 and len(value) == 1:
            value = value[0]
        if value.ndim > found.offsets.ndim:
            continue
        if node.op == "Add":
            return found._replace(offsets=found.offsets + value)
        if value.size == 1 and (factor := value.item()) > 0:
            return Frames(found.counter, found.stride * factor, found.offsets * factor)
    return None


def _of(name: str, scope: Scope, depth: int) -> Frames | None:
    node = scope.producer(name)
    if not node or not depth or scope.dtype(name) not in ("int32", "int64"):
        return None
    if node.op == "Range":
        return _of_range(node, scope)
    if node.op in ("Add", "Mul"):
        return _of_arithmetic(node, scope, depth - 1)
    if not (found := _of(node.input(0), scope, depth - 1)) or node.op in ("Cast", "Identity"):
        return found
    if node.op == "Unsqueeze" and (axes := scope.argument(node, "axes")):
        inner = [axis % (found.offsets.ndim + 1 + len(axes)) - 1 for axis in axes]
        return None if -1 in inner else found._replace(offsets=np.expand_dims(found.offsets, inner))
    if node.op == "Gather" and found.stride == 1 and found.offsets.tolist() == 0:
        picked = _of(node.input(1), scope, depth - 1)  # element i of 0, 1, 2, ... is i
        return picked if picked and (picked.offsets >= 0).all() else None
    return None


def frames_of(indices: str, scope: Scope) -> Frames | None:
    """The offsets are flat, and none is negative."""
    found = _of(origin(indices, scope, RESHAPES | {"Identity"}), scope, _MAX_DEPTH)
    if not found or not found.offsets.size or found.offsets.min() < 0:
        return None
    return found._replace(offsets=found.offsets.ravel())


def _column(name: str, scope: Scope) -> tuple[tuple[str, str, tuple[int, ...]], int] | None:
    """For Transpose(Expand(table[..., i], shape)): the table, shape and permutation, and i."""
    order: tuple[int, ...] = ()
    if (node := scope.producer(name)) and node.op == "Transpose" and "perm" in node.attributes:
        order, node = tuple(node.attributes["perm"]), scope.producer(node.input(0))
    pick = scope.producer(node.input(0)) if node and node.op == "Expand" else None
    if not node or not pick or pick.op != "Gather" or pick.attributes.get("axis") != -1:
        return None
    if (index := scope.constant(pick.input(1))) is None or index.ndim:
        return None
    return (pick.input(0), node.input(1), order), index.item()


def stacked(out: TermBuilder, names: Sequence[str], rank: int) -> Term:
    """Stacks tensors of this rank on a new last axis. Columns of one table are picked at once."""
    columns = [column for name in names if (column := _column(name, out.scope))]
    if len(columns) < len(names) or len({source for source, _ in columns}) > 1:
        return out.op("Concat", *(out.op("Unsqueeze", n, axes=[rank]) for n in names), axis=-1)
    table, shape, order = columns[0][0]
    picked = out.op("Gather", table, [index for _, index in columns], axis=-1)
    picked = out.op("Expand", picked, out.op("Concat", shape, [1], axis=0))
    return out.transpose(picked, *order, len(order))
