"""Runs the model with its plugins, in one engine or staged, beside the engine that lacks them."""

import logging
import statistics
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from trt_fancy.comparison import metrics
from trt_fancy.engine.build import Built, build_engine
from trt_fancy.execution.portable import PortableRunner
from trt_fancy.execution.staged.building import Staged
from trt_fancy.graph.files.io import load_model
from trt_fancy.inputs.feeds import index_limits
from trt_fancy.inputs.seeded import random_feeds
from trt_fancy.options import Options
from trt_fancy.timing.bench import time_together
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import Precision
from trt_fancy_plugins.runtime.gpu import GpuRunner
from trt_fancy_plugins.runtime.runner import Runner
from trt_fancy_plugins.trt.flavour import flavour

_log = logging.getLogger(__name__)
_REPEATS = 100


@dataclass(frozen=True)
class TrialResult:
    work: Built | Staged
    """The engine with the plugins, or the staged program."""
    speedup: float | None = None
    obstacle: str = ""
    """Why nothing was timed."""
    difference: str = ""
    """How the two sides' values differ, if they do and the plugins are not clearly the worse."""


@dataclass(frozen=True)
class TrialRun:
    """original, candidate: ONNX files, as the user gave it and with the plugins.

    baseline: the plan to beat. work: what to try. Without it, the trial builds one engine.
    """

    original: Path
    candidate: Path
    baseline: bytes
    profile: Profile
    precision: Precision
    options: Options
    work: Built | Staged | None = None
    slack: float = 0
    """The share of an output's values that may be off before the plugins count as wrong."""

    def _misses(self, got: Feeds, true: Feeds) -> dict[str, int]:
        def count(name: str) -> int:
            tolerance = metrics.default_tolerance([true[name]], self.precision, on_gpu=True)
            return metrics.measure([got[name]], [true[name]], tolerance).mismatched

        return {name: count(name) for name in true}

    def check(self, ours: Runner, plain: Runner, feeds: Feeds) -> str:
        """Where the two differ, either may be the less exact one, so the original decides.

        Returns how they differ, if they do. Raises FancyError if ours is clearly the worse.
        """
        got, theirs = ours.infer(feeds), plain.infer(feeds)
        apart = self._misses(got, theirs)
        if not any(apart.values()):
            return ""
        with PortableRunner(load_model(self.original), self.profile) as original:
            true = original.infer(original.interface.conform(feeds)[0])
        counts, allowed = self._misses(got, true), self._misses(theirs, true)
        worse = [
            name for name in true if counts[name] > 2 * allowed[name] + self.slack * true[name].size
        ]
        name = worse[0] if worse else max(apart, key=apart.__getitem__)
        finding = (
            f"Output {name!r} is wrong in {counts[name]:,} of {true[name].size:,} values, and "
            f"without the plugins in {allowed[name]:,}."
        )
        if worse:
            raise FancyError(finding)
        return finding if counts[name] or allowed[name] else ""

    def check_at(self, end: str, ours: Runner, plain: Runner, limits: Mapping[str, int]) -> str:
        """The first run at a shape is direct. Later ones replay a graph, so that gets new data."""
        first, later = (random_feeds(plain.interface, seed, limits, end) for seed in (0, 1))
        direct = self.check(ours, plain, first)
        ours.prepare(first)
        return self.check(ours, plain, later) or direct

    def run(self) -> TrialResult:
        """Raises FancyError if the plugins fail, or give wrong values."""
        model = load_model(self.candidate)
        flavour().pin_tf32(driver.current_gpu().architecture, override=not self.options.tf32)
        work = self.work or build_engine(model, self.profile, self.options)
        with ExitStack() as stack:
            try:
                plain = stack.enter_context(GpuRunner(self.baseline))
                limits = index_limits(model)
                feeds = random_feeds(plain.interface, limits=limits)
                plain.infer(feeds)
            except FancyError as error:
                return TrialResult(work, obstacle=str(error))
            ours = stack.enter_context(
                GpuRunner(work.plan if isinstance(work, Built) else work.program)
            )
            difference = self.check_at("opt", ours, plain, limits)
            theirs, our_ms = map(statistics.median, time_together([plain, ours], feeds, _REPEATS))
            ranges = (*self.profile.values(), *self.profile.contents.values())
            for end in ("min", "max") if any(shapes.min != shapes.max for shapes in ranges) else ():
                try:
                    plain.infer(random_feeds(plain.interface, 0, limits, end))
                except FancyError as error:
                    _log.info("The model itself cannot run at its %s shapes: %s", end, error)
                else:
                    difference = self.check_at(end, ours, plain, limits) or difference
        return TrialResult(work, theirs / our_ms, difference=difference)
