"""Finds a model's real shapes at chosen points of a profile, and from those a size's bounds."""

import logging
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial

import numpy as np

from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shapes.propagator import Premises, Propagator
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.profiles import Profile

_log = logging.getLogger(__name__)
_FRACTIONS = (0, 0.07, 0.19, 0.38, 0.53, 0.77, 0.94, 1)
"""Unevenly spaced, because a profile's own shapes are often all multiples of a model's window."""

Bounds = tuple[int, int]


def _on_line(fraction: float, _: Hashable, low: int, high: int) -> int:
    return low + round((high - low) * fraction)


def _at_corner(chosen: Hashable, key: Hashable, low: int, high: int) -> int:
    return high if key == chosen else low


def _below_max(multiple: int, _: Hashable, low: int, high: int) -> int:
    return max(low, high - high % multiple) if high >= 2 * multiple else high


def size_at(name: str, axis: int, point: Propagator | None) -> int | None:
    """One size of a tensor at one point, if it is known there."""
    sizes = point.info(name).sizes if point else ()
    return sizes[axis] if axis < len(sizes) and sizes[axis] >= 0 else None


def facts_at(graph: Graph, part: Profile, point: Mapping[str, Shape]) -> Propagator:
    """The real shapes at one point, which has each input's shape, or a shape tensor's values."""
    shapes = {**point, **{name: part[name].opt for name in part.contents}}
    values = {n: np.array(point[n], graph.dtype(n)).reshape(shapes[n]) for n in part.contents}
    return graph.propagator(Premises(shapes, values, is_strict=True))


class Probes:
    """A propagator for each of several points of one profile, or None where a plugin cannot run.

    line: the points from the min shapes to the max shapes.
    all: those, the opt shapes, and each point with one dimension at its max and the rest at min.
    """

    def __init__(self, graph: Graph, part: Profile) -> None:
        inputs = model_inputs(graph.model)
        plugins = [node.output for node in graph.nodes if walk.is_plugin(node.proto)]
        ranges = {name: part.contents.get(name, part[name]) for name in inputs}
        keys: dict[str, list[Hashable]] = {
            name: [(name, axis) for axis in range(len(span.min))]
            if name in part.contents
            else [dim or (name, axis) for axis, dim in enumerate(inputs[name].shape or ())]
            for name, span in ranges.items()
        }

        @cache
        def propagate(*point: tuple[int, ...]) -> Propagator:
            facts = facts_at(graph, part, dict(zip(inputs, point, strict=True)))
            for name in plugins:
                facts.shape(name)  # raises if the plugin's inputs do not suit it
            return facts

        @cache
        def at(choose: Callable[..., int], setting: object) -> Propagator | None:
            spans = (zip(keys[name], r.min, r.max, strict=True) for name, r in ranges.items())
            try:
                return propagate(*(tuple(choose(setting, *dim) for dim in dims) for dims in spans))
            except FancyError as error:
                _log.info("The model cannot run at some shapes of its profile: %s", error)
                return None

        self._at = at
        self.opt = propagate(*(span.opt for span in ranges.values()))
        self.line = [at(_on_line, fraction) for fraction in _FRACTIONS]
        corners = [at(_at_corner, key) for dims in keys.values() for key in dims]
        self.all = list(dict.fromkeys([self.opt, *self.line, *corners]))

    def bounds(self, name: str, axis: int) -> Bounds | None:
        """The least and the greatest size, or None if it is not known at opt or near max."""
        size_in = partial(size_at, name, axis)
        if size_in(self.opt) is None:
            return None
        # TensorRT only warns of a max such as 1080 for a model that needs multiples of 32.
        tops = (size_in(self._at(_below_max, 2**power)) for power in range(8))
        if (top := next((size for size in tops if size is not None), None)) is None:
            return None
        line, seen = (
            [size for size in map(size_in, points) if size is not None]
            for points in (self.line, self.all)
        )
        line.append(top)
        if size_in(self.line[0]) is None:  # the min shapes are too small for the model
            line.insert(0, min(1, *seen))
        steady = line in (sorted(line), sorted(line, reverse=True))
        if steady and min(line) <= min(seen) and max(seen) <= max(line):
            return min(line), max(line)
        # A remainder or a difference has its extremes between the points, so it gets room.
        return 0, 2 * max(top, *seen)
