"""Follows the axes of tensors through reshapes and broadcasts.

Each dimension is a list of axes that it merges. A Reshape may split an axis, and a broadcast finds
two axes to be one. Both rest on lengths that hold for every input of the model.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from trt_fancy.graph.shapes.lengths import Length, exact_quotient, product_of


class Cut(Exception):
    """The node that is being read cannot be in one region with those before it."""


@dataclass(eq=False)
class Axis:
    """parts: what it was found to be: another axis, or two that it merges.

    is_loose: its length may be 1 in some tensors at run time, so it cannot be split.
    is_exact: it must have the same length wherever it occurs.
    """

    length: Length
    is_exact: bool = False
    is_loose: bool = False
    parts: Sequence["Axis"] = ()


Dim = Sequence[Axis]
Dims = Sequence[Dim]


def leaves(axes: Iterable[Axis]) -> list[Axis]:
    """The axes as they are known now, outermost first."""
    return [leaf for axis in axes for leaf in (leaves(axis.parts) if axis.parts else [axis])]


def all_axes(dims: Dims) -> list[Axis]:
    return leaves(axis for dim in dims for axis in dim)


def length_of(dim: Dim) -> Length:
    return product_of(axis.length for axis in leaves(dim))


def new_dims(shape: Sequence[Length], is_exact: bool = False) -> Dims:
    if any(isinstance(length, int) and length < 1 for length in shape):
        raise Cut
    return [[] if length == 1 else [Axis(length, is_exact)] for length in shape]


def _split(axis: Axis, outer: Length) -> Dim:
    if axis.is_loose or (inner := exact_quotient(axis.length, outer)) is None:
        raise Cut
    axis.parts = [Axis(outer, is_exact=True), Axis(inner, is_exact=True)]
    return axis.parts


def has_repeats(dims: Dims) -> bool:
    return len(axes := all_axes(dims)) > len(set(axes))


def reshaped(dims: Dims, old: Sequence[Length], new: Sequence[Length]) -> Dims:
    """`dims` have the lengths `old`. Those that keep their lengths at either end pass whole."""
    sources = [(dim, length) for dim, length in zip(dims, old, strict=True) if length != 1]
    targets = [axis for axis, length in enumerate(new) if length != 1]
    result: dict[int, Dim] = {}
    for end in (0, -1):
        while sources and targets and sources[end][1] == new[targets[end]]:
            result[targets.pop(end)] = sources.pop(end)[0]
    middle = regrouped([dim for dim, _ in sources], [new[axis] for axis in targets])
    result.update(zip(targets, middle, strict=True))
    return [result.get(axis, ()) for axis in range(len(new))]


def expanded(dims: Dims, old: Sequence[Length], new: Sequence[Length]) -> Dims:
    missing = len(new) - len(old)
    given = zip([*[()] * missing, *dims], [*[1] * missing, *old], new, strict=True)
    result: list[Dim] = []
    for dim, before, after in given:
        if before not in (1, after):
            raise Cut
        result += [dim] if before == after else new_dims([after], is_exact=True)
    return result


def repeated(dims: Dims, counts: Sequence[int]) -> Dims:
    """Each dimension gains an innermost axis, along which its elements are repeated."""
    inner = new_dims(counts, is_exact=True)
    return [[*dim, *more] for dim, more in zip(dims, inner, strict=True)]


def regrouped(dims: Dims, shape: Sequence[Length]) -> Dims:
    pending, result = all_axes(dims), []
    for length in shape:
        dim: list[Axis] = []
        while length != 1:
            if not pending or length == 0:
                raise Cut
            if (rest := exact_quotient(length, pending[0].length)) is None:
                pending[:1] = _split(pending[0], length)
                rest = 1
            dim.append(pending.pop(0))
            length = rest
        result.append(dim)
    if pending:
        raise Cut
    return result


def _join(a: Axis, b: Axis, length: Length) -> None:
    if a is not b:
        a.is_loose |= b.is_loose or a.length != b.length
        a.is_exact |= b.is_exact or isinstance(a.length, int) or isinstance(b.length, int)
        if a.is_loose and a.is_exact:
            raise Cut
        a.length, b.parts = length, [a]


def _unify(first: Dim, second: Dim, length: Length) -> None:
    """`length` is that of their broadcast."""
    if len(leaves(first)) == len(leaves(second)) == 1:
        _join(leaves(first)[0], leaves(second)[0], length)
        return
    if length_of(first) != length_of(second):
        raise Cut
    while (first := leaves(first)) and (second := leaves(second)):
        a, b = first[0], second[0]
        if a.length == b.length:
            _join(a, b, a.length)
            first, second = first[1:], second[1:]
        elif exact_quotient(a.length, b.length) is None:
            _split(b, a.length)
        else:
            _split(a, b.length)


def broadcast(operands: Sequence[Dims], shape: Sequence[Length] | None = None) -> Dims:
    """`shape` is that of the result, which matters only where the operands' lengths differ."""
    result: list[Dim] = []
    for back, dims in enumerate(zip_longest(*map(reversed, operands), fillvalue=()), 1):
        first, *others = [dim for dim in dims if dim] or [()]
        for other in others:
            is_same = shape is None or length_of(first) == length_of(other)
            _unify(first, other, length_of(first) if is_same or not shape else shape[-back])
        result.append(first)
    return result[::-1]
