"""The data of a check, with the original's outputs for it."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
from onnx import ModelProto

from trt_fancy.checking.variation import sized_by_data
from trt_fancy.comparison.case import expanded, run_on, shapes_of, shapes_text
from trt_fancy.execution.portable import LoopTimeout
from trt_fancy.graph.scope import Graph
from trt_fancy.inputs.feeds import index_limits
from trt_fancy.inputs.seeded import SeededData, random_feeds
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import is_float
from trt_fancy_plugins.runtime.runner import Runner
from trt_fancy_plugins.saved.answer import Recipe, feeds_from

_log = logging.getLogger(__name__)
_GROWTH = 1.5
"""A run's time grows with this power of its size, between a convolution's and attention's."""
_MOSTLY_SETUP = 0.05
"""A first run that is shorter than this tells little of the next ones."""
_GRACE_SECONDS = 2
_MORE_SEEDS = range(100, 104)
_BYTES_AT_THE_PEAK = 16
"""The memory for each element of the largest tensor: an FP32 input, output and their copies."""


@dataclass(frozen=True, eq=False)
class Sample:
    feeds: Feeds
    true: Feeds
    seconds: float
    """How long the original took."""
    is_random: bool = True
    recipes: dict[str, Recipe] = field(default_factory=dict)
    """How to make `feeds` again, for the one sample that becomes the known answer."""

    @property
    def shapes(self) -> str:
        return shapes_text(self.feeds)


def _has_nan(outputs: Feeds) -> bool:
    return any(is_float(array.dtype.name) and np.isnan(array).any() for array in outputs.values())


def _growth(profile: Profile, end: str) -> float:
    """Estimates the time of a run at the "min" or "max" shapes over that at the opt shapes."""
    ranges = (profile | profile.contents).values()
    usual, size = (max(math.prod(getattr(r, at)) for r in ranges) for at in ("opt", end))
    return float((size / max(usual, 1)) ** _GROWTH)


class Sampler:
    """Runs the original, which `runner` has loaded, on the user's data and on seeded data."""

    def __init__(self, original: ModelProto, runner: Runner) -> None:
        self.original, self._runner, self.profile = original, runner, runner.interface.profile
        self.samples: list[Sample] = []
        self.left_out: list[str] = []
        """Which of the "min" and "max" shapes would have taken too long."""
        self.warnings: list[str] = []
        self._is_positive = False
        self._fitting: dict[str, tuple[int, ...]] = {}

    @cached_property
    def graph(self) -> Graph:
        """The original with the nodes and names that a rewrite sees. Edit only copies of it."""
        return expanded(self.original)

    @cached_property
    def sized_by_data(self) -> frozenset[str]:
        feeds = self.samples[0].feeds if self.samples else random_feeds(self._runner.interface)
        return sized_by_data(self.graph, feeds, self.profile.contents)

    @property
    def _has_known_answer(self) -> bool:
        return not self.sized_by_data >= self._runner.interface.outputs.keys()

    @cached_property
    def _data(self) -> SeededData:
        """The user's settings are left out where they would get into the known answer."""
        given = (sample.feeds for sample in self.samples if not sample.is_random)
        feeds = {} if self._has_known_answer else next(given, {})
        return SeededData(index_limits(self.graph.model), feeds)

    def _run(self, feeds: Feeds, limit: float | None = None) -> Sample:
        start = time.monotonic()
        return Sample(feeds, run_on(self._runner, feeds, limit=limit), time.monotonic() - start)

    def add(self, given: Iterable[Feeds]) -> None:
        self.samples += [replace(self._run(batch), is_random=False) for batch in given]

    def _require_memory(self, shapes: dict[str, tuple[int, ...]]) -> None:
        if self._fitting and all(np.less_equal(shapes[n], self._fitting[n]).all() for n in shapes):
            return
        (graph := self.graph).assume(shapes)
        largest = max((graph.info(node.output).count or 0 for node in graph.nodes), default=0)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if largest * _BYTES_AT_THE_PEAK > memory / 2:
            raise MachineError("At these shapes the original needs more memory than there is here.")
        self._fitting = shapes

    def _draw(
        self,
        seed: int,
        end: str = "opt",
        index: int = 0,
        is_known: bool = False,
        limit: float | None = None,
    ) -> Sample:
        """Draws from the profile `index`, with recipes if the sample is for the known answer. If
        normal values give NaN, as under a logarithm, it takes positive ones."""
        whole = self._runner.interface
        interface = replace(whole, profiles=whole.profiles[index:]) if end == "opt" else whole
        feeds, is_known = self._data.draw(interface, seed, end), is_known and self._has_known_answer
        self._require_memory(shapes_of(feeds))
        if self._is_positive:
            feeds = {n: abs(a) if is_float(a.dtype.name) else a for n, a in feeds.items()}
        recipes = {name: Recipe.like(array) for name, array in feeds.items()} if is_known else {}
        sample = self._run(feeds_from(recipes, whole) if is_known else feeds, limit)
        if _has_nan(sample.true) and not self._is_positive:
            self._is_positive = True
            return self._draw(seed, end, index, is_known, limit)
        return replace(sample, recipes=recipes)

    def _warm_seconds(self, first: Sample) -> float:
        if first.seconds >= _MOSTLY_SETUP:
            return first.seconds
        return min(self._run(first.feeds).seconds for _ in range(3))

    def _add_end(self, end: str, seconds: float) -> None:
        """Draws at the "min" or "max" shapes, which should take that many `seconds`."""
        # A random voice can make a speech model talk for minutes, and fill the memory.
        limit = 2 * seconds + _GRACE_SECONDS if self.sized_by_data else None
        try:
            self.samples.append(self._draw(0, end, limit=limit))
        except FancyError as error:
            if limit and isinstance(error, LoopTimeout):
                self.left_out.append(end)
            else:
                self.warnings.append(
                    f"The {end} shapes were not checked, since the original does not run on "
                    f"random data there. {error}"
                )

    def add_random(self, affords: Callable[[float], bool]) -> None:
        """Draws at the opt shapes of each profile, and at the min and max shapes if the check
        `affords` their seconds. Raises FancyError if the original runs on none of them."""
        profile, warm_seconds = self.profile, cache(self._warm_seconds)
        ranges = (*profile.values(), *profile.contents.values())
        places = [("opt", index) for index in range(len(profile.each))]
        places += [(at, 0) for at in ("min", "max") if any(getattr(r, at) != r.opt for r in ranges)]
        first: Sample | None = None
        failure = None
        for end, index in places:
            if not first or end == "opt":
                try:
                    self.samples.append(self._draw(index, end, index, is_known=not first))
                    first = first or self.samples[-1]
                except FancyError as error:
                    _log.info("The original does not run on random data at %s: %s", end, error)
                    failure = failure or error
            elif affords(seconds := warm_seconds(first) * _growth(profile, end)):
                self._add_end(end, seconds)
            else:
                self.left_out.append(end)
        if failure and not first:
            raise failure

    @cached_property
    def peers(self) -> list[Sample]:
        """These samples are enough to show the usual size of an output that has few values."""
        if given := [sample for sample in self.samples if not sample.is_random]:
            return given
        try:
            return [*self.samples, *map(self._draw, _MORE_SEEDS)]
        except FancyError as error:
            _log.info("The original does not run on more random data: %s", error)
            return self.samples
