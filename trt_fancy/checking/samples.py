"""The data of a check, with the original's outputs for it."""

import logging
import math
import os
import time
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import ModelProto

from trt_fancy.comparison.case import run_on
from trt_fancy.graph.scope import Graph
from trt_fancy.inputs.feeds import index_limits
from trt_fancy.inputs.seeded import random_feeds
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import is_float, spell
from trt_fancy_plugins.runtime.runner import Runner
from trt_fancy_plugins.saved.answer import Recipe, feeds_from

_log = logging.getLogger(__name__)
_GROWTH = 1.5
"""A run's time grows with this power of its size, between a convolution's and attention's."""
_MOSTLY_SETUP = 0.05
"""A first run that is shorter than this tells little of the next ones."""
_BYTES_AT_THE_PEAK = 16
"""For each element of a model's largest value: an operand, a result and their copies, in FP32."""


@dataclass(frozen=True, eq=False)
class Sample:
    feeds: Feeds
    true: Feeds
    seconds: float
    """How long the original took."""
    is_random: bool = True
    recipes: dict[str, Recipe] = field(default_factory=dict)
    """How to make `feeds` again, for the one sample that becomes the known answer."""

    @classmethod
    def of(cls, runner: Runner, feeds: Feeds) -> "Sample":
        start = time.monotonic()
        return cls(feeds, run_on(runner, feeds), time.monotonic() - start)

    @property
    def shapes(self) -> str:
        return ", ".join(f"{name}:{spell(array.shape)}" for name, array in self.feeds.items())


def _has_nan(outputs: Feeds) -> bool:
    return any(is_float(own.dtype.name) and np.isnan(own).any() for own in outputs.values())


class Sampler:
    """Draws seeded data for `model`, which `runner` runs. It has no calls or fused operators."""

    def __init__(self, model: ModelProto, runner: Runner) -> None:
        self._model, self._runner, self._limits = model, runner, index_limits(model)
        self._is_positive = False
        self.left_out: list[str] = []
        """The ends of the range that would have taken too long."""

    def _require_memory(self, feeds: Feeds) -> None:
        root = Graph(self._model, {name: array.shape for name, array in feeds.items()})
        largest = max((root.info(node.output).count or 0 for node in root.nodes), default=0)
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if largest * _BYTES_AT_THE_PEAK > memory / 2:
            raise MachineError("At these shapes the original needs more memory than there is here.")

    def drawn(
        self, seed: int, end: str = "opt", profile: int = 0, is_known: bool = False
    ) -> Sample:
        """`is_known`: from recipes. If normal values give NaN, as under a logarithm, positive
        ones are tried."""
        whole = self._runner.interface
        interface = replace(whole, profiles=whole.profiles[profile:]) if end == "opt" else whole
        feeds = random_feeds(interface, seed, self._limits, end)
        self._require_memory(feeds)
        if self._is_positive:
            feeds = {n: abs(own) if is_float(own.dtype.name) else own for n, own in feeds.items()}
        recipes = {name: Recipe.like(own) for name, own in feeds.items()} if is_known else {}
        sample = Sample.of(self._runner, feeds_from(recipes, whole) if is_known else feeds)
        if _has_nan(sample.true) and not self._is_positive:
            self._is_positive = True
            return self.drawn(seed, end, profile, is_known)
        return replace(sample, recipes=recipes)

    def _expected_seconds(self, first: Sample, end: str) -> float:
        profile, seconds = self._runner.interface.profile, first.seconds
        ranges = (profile | profile.contents).values()
        usual, size = (max(math.prod(getattr(r, at)) for r in ranges) for at in ("opt", end))
        if seconds < _MOSTLY_SETUP:
            seconds = min(Sample.of(self._runner, first.feeds).seconds for _ in range(3))
        return float(seconds * (size / max(usual, 1)) ** _GROWTH)

    def across_the_range(self, seconds: float) -> list[Sample]:
        """At the opt shapes of each profile, and at each end that can be run within `seconds`.

        Raises FancyError if the original runs at none of them.
        """
        profile, samples, failure = self._runner.interface.profile, list[Sample](), None
        ranges = (*profile.values(), *profile.contents.values())
        places = [("opt", index) for index in range(len(profile.each))]
        places += [(at, 0) for at in ("min", "max") if any(getattr(r, at) != r.opt for r in ranges)]
        for seed, (end, index) in enumerate(places):
            if samples and end != "opt" and self._expected_seconds(samples[0], end) > seconds:
                self.left_out.append(end)
                continue
            try:
                samples.append(self.drawn(seed, end, index, is_known=not samples))
            except FancyError as error:
                _log.info("The original does not run on random data at %s: %s", end, error)
                failure = failure or error
        if failure and not samples:
            raise failure
        return samples
