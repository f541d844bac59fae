"""The sizes of a model's tensors over its profiles, as expressions and as ranges."""

import ast
import keyword
import re
from contextlib import suppress

from trt_fancy.engine.network import unname_unequal_dimensions
from trt_fancy.execution.staged.probing import Bounds, Probes, size_at
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shapes import lengths
from trt_fancy.graph.shapes.folding import fold_shape_arithmetic
from trt_fancy.graph.shapes.inference import info_of, type_proto
from trt_fancy.graph.shapes.lengths import Length
from trt_fancy.graph.shapes.propagator import Premises, Propagator
from trt_fancy.graph.shapes.rules import Lengths, fixed
from trt_fancy_plugins.io.profiles import Profile, ShapeRange
from trt_fancy_plugins.io.tensors import TensorInfo


class _NoValueError(Exception):
    """A size does not follow from the inputs' shapes."""


def _declare_inputs(graph: Graph, profile: Profile) -> None:
    """Makes a number of each size that the profile fixes, and a constant of each default."""
    unname_unequal_dimensions(graph.model, profile)
    walk.drop_named(graph.proto.input, {tensor.name for tensor in graph.proto.initializer})
    for value in graph.proto.input:
        info, (low, _, high) = info_of(value.type), profile[value.name]
        dims = zip(low, high, info.shape or [None] * len(low), strict=True)
        shape = tuple(a if a == b else name for a, b, name in dims)
        value.type.CopyFrom(type_proto(TensorInfo(info.dtype, shape)))
    graph.assume(None)


def _seen(name: str, axis: int, point: Propagator | None) -> int:
    if (size := size_at(name, axis, point)) is None:
        raise _NoValueError
    return size


def _combine_bounds(operation: str, a: Bounds, b: Bounds) -> Bounds:
    corners = [lengths.OPERATIONS[operation](left, right) for left in a for right in b]
    return min(corners), max(corners)


class Extents:
    """Edits `graph`, in which the shape arithmetic that the profile makes constant is folded.

    A size that varies is a polynomial in unknowns. Each unknown is one axis of one tensor: of an
    input or, where there is no formula, of the first tensor with that size. Every polynomial is
    checked against the model's real shapes at several points of each profile.

    facts: the types, shapes and constants for all the inputs of the profile.
    """

    def __init__(self, graph: Graph, profile: Profile) -> None:
        _declare_inputs(graph, profile)
        self._graph, self._probes = graph, [Probes(graph, part) for part in profile.each]
        self.facts = graph.propagator(Premises(is_optimistic=True), guide=self._probes[0].opt)
        self._shapes: dict[str, Lengths | None] = {}
        self._labels: dict[str, str] = {}
        # A size must not wait for a tensor that only gives it a type.
        casts = (n for n in graph.nodes if n.op == "CastLike" and graph.is_static(n.output))
        graph.detach_type_readers({node.input(1) for node in casts})
        fold_shape_arithmetic(graph, graph.propagator(Premises(is_strict=True)))

    def _value(self, length: Length, point: Propagator | None) -> int:
        return fixed(lengths.substitute(length, lambda n: _seen(*self.facts.places[n], point)))

    def _bounds(self, length: Length, probes: Probes) -> Bounds:
        def of_leaf(leaf: str | int) -> Bounds:
            if isinstance(leaf, int):
                return leaf, leaf
            if (bounds := probes.bounds(*self.facts.places[leaf])) is None:
                raise _NoValueError
            return bounds

        low, high = lengths.fold(length, of_leaf, _combine_bounds)
        return max(low, 0), high

    def _is_confirmed(self, length: Length, name: str, axis: int) -> bool:
        """Whether that axis has this length at every point where both are known."""
        for point in (point for part in self._probes for point in part.all):
            with suppress(_NoValueError):
                if self._value(length, point) != _seen(name, axis, point):
                    return False
        return True

    def _number_if_steady(self, name: str) -> Length:
        bounds = {part.bounds(*self.facts.places[name]) for part in self._probes}
        low, high = (len(bounds) == 1 and bounds.pop()) or (0, -1)
        return low if low == high else lengths.unknown(name)

    def _confirmed_shape(self, name: str) -> Lengths | None:
        node = self._graph.producer(name)
        # The two sides of a Transpose may be one boundary, so they must agree.
        if node and node.op == "Transpose" and (source := self.exact_shape(node.input(0))):
            return tuple(source[i] for i in node.attributes.get("perm", range(len(source))[::-1]))
        shape = self.facts.shape(name)
        return shape and tuple(
            length if self._is_confirmed(length, name, axis) else self.facts.unknown(name, axis)
            for axis, length in enumerate(shape)
        )

    def exact_shape(self, name: str) -> Lengths | None:
        """The tensor's lengths, or None if even its rank is not known."""
        if name not in self._shapes:
            self._shapes[name] = self._confirmed_shape(name)
        return self._shapes[name]

    def shape(self, name: str) -> Lengths | None:
        """The shape of a tensor at a cut.

        A size that never varies in the probes is a number, as TensorRT needs a convolution's
        channels to be. The runner checks each against the stage that makes it.
        """
        exact = self.exact_shape(name)
        return exact and tuple(lengths.substitute(n, self._number_if_steady) for n in exact)

    def has_formula(self, name: str) -> bool:
        """Whether all of the tensor's sizes are expressions of those of the model's inputs."""
        shape, given = self.shape(name), {value.name for value in self._graph.proto.input}
        unknowns = (unknown for length in shape or () for unknown in lengths.unknowns(length))
        return shape is not None and all(self.facts.places[n][0] in given for n in unknowns)

    def ranges(self, name: str) -> list[ShapeRange] | None:
        """The tensor's range in each profile, if that follows from the inputs' shapes."""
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

    def _label(self, unknown: str) -> str:
        """An identifier for an unknown: the name of the input's dimension, if that is one."""
        if unknown not in self._labels:
            wish, taken = unknown.partition("@")[0], self._labels.values()
            if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", wish) or keyword.iskeyword(wish):
                wish = "size"
            self._labels[unknown] = wish if wish not in taken else f"_{wish}_{len(taken)}"
        return self._labels[unknown]

    def expression(self, length: Length) -> int | str:
        """A length as a program stores it, such as "256 * frames"."""
        if isinstance(length, int):
            return length
        text = lengths.fold(
            length,
            lambda leaf: self._label(leaf) if isinstance(leaf, str) else str(leaf),
            lambda operation, a, b: f"({a} {operation} {b})",
        )
        return ast.unparse(ast.parse(text))
