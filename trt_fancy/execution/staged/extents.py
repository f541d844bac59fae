"""The sizes of a model's tensors over its profiles, as expressions and as ranges."""

import ast
import keyword
import operator
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from onnx import GraphProto, ModelProto, helper

from trt_fancy.engine.network import unname_unequal_dimensions
from trt_fancy.execution.staged.probing import Bounds, Infos, Probes
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph, Scope
from trt_fancy.graph.shapes import lengths, symbolic
from trt_fancy.graph.shapes.fixed import FixedGraph
from trt_fancy.graph.shapes.inference import info_of, type_proto
from trt_fancy.graph.shapes.lengths import Length
from trt_fancy.graph.shapes.rules import Lengths
from trt_fancy_plugins.io.profiles import Profile, ShapeRange
from trt_fancy_plugins.io.tensors import TensorInfo

_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
}


class _NoValueError(Exception):
    """A size does not follow from the inputs' shapes."""


def _declare_inputs(model: ModelProto, profile: Profile) -> None:
    """A size that the profile does not let vary becomes a number."""
    unname_unequal_dimensions(model, profile)
    for value in walk.required_inputs(model.graph):
        info, (low, _, high) = info_of(value.type), profile[value.name]
        dims = zip(low, high, info.shape or [None] * len(low), strict=True)
        shape = tuple(a if a == b else name for a, b, name in dims)
        value.type.CopyFrom(type_proto(TensorInfo(info.dtype, shape)))


def _size_in(name: str, axis: int, infos: Infos) -> int | None:
    sizes = infos[name].sizes if name in infos else ()
    return sizes[axis] if axis < len(sizes) and sizes[axis] >= 0 else None


def _combine_bounds(operation: str, a: Bounds, b: Bounds) -> Bounds:
    corners = [_OPERATIONS[operation](left, right) for left in a for right in b]
    return min(corners), max(corners)


class Extents:
    """Edits `model`, in which whatever the profile makes constant is folded.

    A size that varies is a polynomial in unknowns. Each unknown is one axis of one tensor: of an
    input or, where shape inference has no formula, of the first tensor with that size. Every
    polynomial is checked against the model's real shapes at several points of each profile.
    """

    def __init__(self, model: ModelProto, profile: Profile) -> None:
        _declare_inputs(model, profile)
        self._model, self._profile = model, profile
        fixed, graph = FixedGraph(model, {}), model.graph
        self._declared = fixed.infos
        had = {tensor.name for tensor in graph.initializer}
        walk.replace_nodes(graph, fixed.nodes)
        walk.drop_named(graph.input, had)
        graph.initializer.extend(t for name, t in fixed.stored.items() if name not in had)
        self._transposes = {
            n.output[0]: n for n in graph.node if walk.standard_op(n) == "Transpose"
        }
        self._shapes: dict[str, Lengths | None] = {}
        self._spellings: dict[str, str] = {}

    @cached_property
    def _probes(self) -> list[Probes]:
        return [Probes(self._model, part) for part in self._profile.each]

    def info(self, name: str) -> TensorInfo:
        """Its type and rank, and those sizes that no input changes."""
        declared = self._declared.get(name, TensorInfo())
        usual = self._probes[0].opt.get(name, declared)
        if usual.shape is None or usual.rank == declared.rank:
            return declared if declared.dtype else usual
        return TensorInfo(usual.dtype, (None,) * len(usual.shape))

    @cached_property
    def scope(self) -> Scope:
        graph = self._model.graph
        typed = GraphProto(node=graph.node)
        for name in dict.fromkeys([*self._declared, *self._probes[0].opt]):
            if (info := self.info(name)).dtype:
                typed.value_info.append(helper.make_value_info(name, type_proto(info)))
        return Graph(self._model).with_types(typed)

    @cached_property
    def places(self) -> dict[str, tuple[str, int]]:
        """The tensor and the axis that each unknown stands for."""
        graph, symbols = self._model.graph, symbolic.resolve(self.scope)
        found: dict[str, tuple[str, int]] = {}
        for name in (
            *(v.name for v in graph.input),
            *(n for own in graph.node for n in own.output),
        ):
            for axis, length in enumerate(symbols.shape(name) or ()):
                if unknown := lengths.name_of(length):
                    found.setdefault(unknown, (name, axis))
        return found

    def _seen(self, name: str, axis: int, infos: Infos) -> int:
        if (size := _size_in(name, axis, infos)) is None:
            raise _NoValueError
        return size

    def _value(self, length: Length, infos: Infos) -> int:
        return lengths.fold(
            length,
            lambda leaf: leaf if isinstance(leaf, int) else self._seen(*self.places[leaf], infos),
            lambda operation, a, b: _OPERATIONS[operation](a, b),
        )

    def _bounds(self, length: Length, probes: Probes) -> Bounds:
        def of_leaf(leaf: str | int) -> Bounds:
            if isinstance(leaf, int):
                return leaf, leaf
            if (bounds := probes.bounds(partial(_size_in, *self.places[leaf]))) is None:
                raise _NoValueError
            return bounds

        low, high = lengths.fold(length, of_leaf, _combine_bounds)
        return max(low, 0), high

    def _holds(self, length: Length, name: str, axis: int) -> Iterator[bool]:
        for infos in (infos for part in self._probes for infos in part.all):
            try:
                yield self._value(length, infos) == self._seen(name, axis, infos)
            except _NoValueError:
                continue

    def _with_numbers(self, length: Length, number: Callable[[str], int | None]) -> Length:
        """Each unknown for which there is a `number` becomes that."""

        def of_leaf(leaf: str | int) -> Length:
            own = leaf if isinstance(leaf, int) else number(leaf)
            return lengths.unknown(str(leaf)) if own is None else own

        return lengths.fold(length, of_leaf, lambda operation, a, b: _OPERATIONS[operation](a, b))

    def _if_proven(self, unknown: str) -> int | None:
        name, axis = self.places[unknown]
        return _size_in(name, axis, {name: self.info(name)})

    def _if_steady(self, unknown: str) -> int | None:
        try:
            own = lengths.unknown(unknown)
            ends = {end for part in self._probes for end in self._bounds(own, part)}
        except _NoValueError:
            return None
        return ends.pop() if len(ends) == 1 else None

    def _length(self, name: str, axis: int) -> Length:
        if (size := self.info(name).sizes[axis]) >= 0:
            return size
        node = self._transposes.get(name)
        if node and (source := self.exact_shape(node.input[0])):  # the two may be one boundary
            return source[int(walk.attributes(node).get("perm", range(len(source))[::-1])[axis])]
        shape = symbolic.resolve(self.scope).shape(name) or ()
        if len(shape) == self.info(name).rank and all(self._holds(shape[axis], name, axis)):
            return self._with_numbers(shape[axis], self._if_proven)
        self.places[own := f"?{name}:{axis}"] = (name, axis)
        return lengths.unknown(own)

    def exact_shape(self, name: str) -> Lengths | None:
        """None if even the rank is not known."""
        if name not in self._shapes:
            rank = self.info(name).rank
            self._shapes[name] = (
                None if rank is None else tuple(self._length(name, axis) for axis in range(rank))
            )
        return self._shapes[name]

    def shape(self, name: str) -> Lengths | None:
        """For a boundary. A size that never varies in the probes is a number, as TensorRT needs a
        convolution's channels to be. The runner checks each against the stage that makes it."""
        if (exact := self.exact_shape(name)) is None:
            return None
        return tuple(self._with_numbers(length, self._if_steady) for length in exact)

    def ranges(self, name: str) -> list[ShapeRange] | None:
        """Its shapes in each profile. None if they do not follow from those of the inputs."""
        if (shape := self.shape(name)) is None:
            return None
        try:
            return [
                ShapeRange(
                    tuple(self._bounds(length, part)[0] for length in shape),
                    tuple(self._value(length, part.opt) for length in shape),
                    tuple(self._bounds(length, part)[1] for length in shape),
                )
                for part in self._probes
            ]
        except _NoValueError:
            return None

    def _spelling(self, unknown: str) -> str:
        """The name of the input's dimension, if Python would take that for a name."""
        if unknown not in self._spellings:
            wish, taken = unknown.partition("@")[0], self._spellings.values()
            if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", wish) or keyword.iskeyword(wish):
                wish = "size"
            self._spellings[unknown] = wish if wish not in taken else f"_{wish}_{len(taken)}"
        return self._spellings[unknown]

    def expression(self, length: Length) -> int | str:
        """As a program stores it."""
        if isinstance(length, int):
            return length
        text = lengths.fold(
            length,
            lambda leaf: self._spelling(leaf) if isinstance(leaf, str) else str(leaf),
            lambda operation, a, b: f"({a} {operation} {b})",
        )
        return ast.unparse(ast.parse(text))
