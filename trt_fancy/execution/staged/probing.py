"""Finds a model's real shapes at chosen points of a profile, and from those a size's bounds."""

import logging
from collections.abc import Callable, Hashable
from functools import cache

import numpy as np
from onnx import ModelProto, numpy_helper

from trt_fancy.graph import walk
from trt_fancy.graph.shapes.fixed import FixedGraph
from trt_fancy.graph.shapes.inference import info_of
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import TensorInfo

_log = logging.getLogger(__name__)
_FRACTIONS = (0, 0.07, 0.19, 0.38, 0.53, 0.77, 0.94, 1)
"""Unevenly spaced, because a profile's own shapes are often all multiples of a model's window."""

Infos = dict[str, TensorInfo]
Bounds = tuple[int, int]


def _on_line(fraction: float, _: Hashable, low: int, high: int) -> int:
    return low + round((high - low) * fraction)


def _at_corner(chosen: Hashable, key: Hashable, low: int, high: int) -> int:
    return high if key == chosen else low


def _below_max(multiple: int, _: Hashable, low: int, high: int) -> int:
    return max(low, high - high % multiple) if high >= 2 * multiple else high


class Probes:
    """Every value's type and shape at each point. One at which the model cannot run has none.

    line: from the min shapes to the max shapes.
    corners: with one dimension at its max and the others at their min.
    """

    def __init__(self, model: ModelProto, part: Profile) -> None:
        inputs = {value.name: info_of(value.type) for value in walk.required_inputs(model.graph)}
        ranges = {name: part.contents.get(name, part[name]) for name in inputs}
        keys: dict[str, list[Hashable]] = {
            name: [(name, axis) for axis in range(len(own.min))]
            if name in part.contents
            else [dim or (name, axis) for axis, dim in enumerate(inputs[name].shape or ())]
            for name, own in ranges.items()
        }

        @cache
        def infer(*point: tuple[int, ...]) -> Infos:
            given = dict(zip(inputs, point, strict=True))
            shapes = given | {name: part[name].opt for name in part.contents}
            values = [
                numpy_helper.from_array(np.array(given[n], inputs[n].dtype).reshape(shapes[n]), n)
                for n in part.contents
            ]
            return FixedGraph(model, shapes, values).infos

        @cache
        def at(choose: Callable[..., int], setting: object) -> Infos:
            spans = (zip(keys[name], own.min, own.max, strict=True) for name, own in ranges.items())
            try:
                return infer(*(tuple(choose(setting, *span) for span in own) for own in spans))
            except FancyError as error:
                _log.info("The model cannot run at some shapes of its profile: %s", error)
                return {}

        self._at = at
        self.opt = infer(*(own.opt for own in ranges.values()))
        self.line = [at(_on_line, fraction) for fraction in _FRACTIONS]
        self.corners = [at(_at_corner, key) for own in keys.values() for key in own]
        self.all = list({id(p): p for p in (self.opt, *self.line, *self.corners)}.values())

    def bounds(self, size_in: Callable[[Infos], int | None]) -> Bounds | None:
        """None if the size is not known at the opt shapes, or anywhere near the max shapes."""
        if size_in(self.opt) is None:
            return None
        # TensorRT only warns of a max such as 1080 for a model that needs multiples of 32.
        tops = (size_in(self._at(_below_max, 2**power)) for power in range(8))
        if (top := next((size for size in tops if size is not None), None)) is None:
            return None
        line, seen = (
            [size for size in map(size_in, own) if size is not None]
            for own in (self.line, self.all)
        )
        line.append(top)
        if size_in(self.line[0]) is None:  # the min shapes are too small for the model
            line.insert(0, min(1, *seen))
        steady = line in (sorted(line), sorted(line, reverse=True))
        if steady and min(line) <= min(seen) and max(seen) <= max(line):
            return min(line), max(line)
        # A remainder or a difference has its extremes between the points, so it gets room.
        return 0, 2 * max(top, *seen)
