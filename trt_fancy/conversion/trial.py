"""Runs a candidate, in one engine or staged, beside the plain engine. This is the child's side."""

import pickle
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from trt_fancy.comparison import metrics
from trt_fancy.comparison.case import open_reference
from trt_fancy.engine.build import Built, build_engine
from trt_fancy.execution.staged.building import Staged
from trt_fancy.graph.files.io import load_model
from trt_fancy.inputs.seeded import SeededData
from trt_fancy.options import Options
from trt_fancy.timing.bench import best_times
from trt_fancy.timing.layers import LayerTiming, copy_speed, time_layers
from trt_fancy.timing.traffic import CopySpeed
from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import Precision
from trt_fancy_plugins.runtime.gpu import GpuRunner
from trt_fancy_plugins.runtime.runner import Runner
from trt_fancy_plugins.trt.flavour import flavour


@dataclass(frozen=True)
class PlainProfile:
    layers: list[LayerTiming]
    speed: CopySpeed


def _pin_tf32(options: Options) -> None:
    flavour().pin_tf32(driver.current_gpu().architecture, override=not options.tf32)


def profile_plain(plan: bytes, options: Options, data: SeededData) -> PlainProfile:
    """Times each kernel of the plain engine at the opt shapes, and a copy."""
    _pin_tf32(options)
    with GpuRunner(plan, lineage=files.digest(plan)) as plain:
        layers = time_layers(plain, data.draw(plain.interface))
    return PlainProfile(layers, copy_speed())


@dataclass(frozen=True)
class TrialResult:
    work: Built | Staged
    """The candidate's engine, or its staged program."""
    speedup: float | None = None
    obstacle: str = ""
    """Why nothing was timed."""
    difference: str = ""
    """How the two sides' values differ, if they do and the candidate is not clearly the worse."""
    plain_ms: float | None = None
    layers: list[LayerTiming] = field(default_factory=list)
    """The candidate's profile, if one was asked for and could be made."""
    remarks: list[str] = field(default_factory=list)
    """Lines for the log."""


@dataclass(frozen=True)
class TrialRun:
    """One candidate against the plain engine.

    Args:
        original: The model as the user gave it. Its answers are kept beside it, for later trials.
        baseline: The plan to beat.
        profile: The ranges of the inputs.
        precision: The candidate's.
        options: Of these, only `tf32` and `builder` are read.
        work: What to try, or the ONNX file of which the trial builds one engine.
        data: What to run it on.
        slack: The share of an output's values that may be off before the candidate counts as wrong.
        profiles: Also time each of the candidate's kernels.
        to_beat: At this speed-up or less it cannot be kept, and runs only at the opt shapes.
    """

    original: Path
    baseline: bytes
    profile: Profile
    precision: Precision
    options: Options
    work: Built | Staged | Path
    data: SeededData = field(default_factory=SeededData)
    slack: float = 0
    profiles: bool = False
    to_beat: float = 0

    def _misses(self, got: Feeds, true: Feeds) -> dict[str, int]:
        def count(name: str) -> int:
            tolerance = metrics.default_tolerance([true[name]], self.precision, on_gpu=True)
            return metrics.measure([got[name]], [true[name]], tolerance).mismatched

        return {name: count(name) for name in true}

    def _true(self, feeds: Feeds) -> Feeds:
        parts = (part for array in feeds.values() for part in (str(array.shape), array.tobytes()))
        kept = self.original.with_name(f"{files.digest(*parts)}.answer")
        if not kept.exists():
            with open_reference(load_model(self.original), self.profile)[1] as original:
                true = original.infer(original.interface.conform(feeds)[0])
            files.write_file(kept, pickle.dumps(true))
        return dict(pickle.loads(kept.read_bytes()))

    def check(self, got: Feeds, plain: Runner, feeds: Feeds) -> str:
        """Where the two differ, either may be the less exact one, so the original decides.

        Returns how they differ, if they do. Raises FancyError if `got` is clearly the worse.
        """
        theirs = plain.infer(feeds)
        apart = self._misses(got, theirs)
        if not any(apart.values()):
            return ""
        true = self._true(feeds)
        counts, allowed = self._misses(got, true), self._misses(theirs, true)
        worse = [
            name for name in true if counts[name] > 2 * allowed[name] + self.slack * true[name].size
        ]
        name = worse[0] if worse else max(apart, key=apart.__getitem__)
        finding = (
            f"Output {name!r} is wrong in {counts[name]:,} of {true[name].size:,} values, and "
            f"in the plain engine in {allowed[name]:,}."
        )
        if worse:
            raise FancyError(finding)
        return finding if counts[name] or allowed[name] else ""

    def check_at(self, end: str, ours: Runner, plain: Runner) -> str:
        """The first run at a shape is direct. Later ones replay a graph, so that gets new data.

        The direct run stands if it agrees with a replay, which spares the original a second run.
        Where the data decides a length, new data would be a new shape, and not a replay.
        """
        seeds = (
            (0, 0) if isinstance(self.work, Staged) and self.work.program.data_length else (0, 1)
        )
        first, later = (self.data.draw(plain.interface, seed, end) for seed in seeds)
        direct = ours.infer(first)
        ours.prepare(first)
        difference = self.check(ours.infer(later), plain, later)
        if any(self._misses(direct, ours.infer(first)).values()):
            return self.check(direct, plain, first) or difference
        return difference

    def _check_ends(self, ours: Runner, plain: Runner, remarks: list[str]) -> str:
        ranges, difference = (*self.profile.values(), *self.profile.contents.values()), ""
        for end in ("min", "max") if any(shapes.min != shapes.max for shapes in ranges) else ():
            try:
                plain.infer(self.data.draw(plain.interface, end=end))
            except FancyError as error:
                remarks.append(f"The model itself cannot run at its {end} shapes: {error}")
            else:
                difference = self.check_at(end, ours, plain) or difference
        return difference

    def run(self) -> TrialResult:
        """Raises FancyError if the candidate fails, or gives wrong values."""
        _pin_tf32(self.options)
        if isinstance(work := self.work, Path):
            work = build_engine(load_model(work), self.profile, self.options)
        lineage, remarks, clock = files.digest(self.baseline), list[str](), [time.monotonic()]

        def lap(what: str) -> None:
            clock.append(time.monotonic())
            remarks.append(f"{what} took {clock[-1] - clock[-2]:.1f} s.")

        with ExitStack() as stack:
            try:
                plain = stack.enter_context(GpuRunner(self.baseline, lineage=lineage))
                plain.infer(feeds := self.data.draw(plain.interface))
            except FancyError as error:
                return TrialResult(work, obstacle=str(error))
            lap("Loading and running the plain engine")
            program = work.plan if isinstance(work, Built) else work.program
            ours = stack.enter_context(GpuRunner(program, lineage=lineage))
            lap("Loading the candidate")
            difference = self.check_at("opt", ours, plain)
            lap("Running and checking it")
            plain_ms, our_ms = best_times([plain, ours], feeds)
            lap("Timing both")
            if plain_ms / our_ms > self.to_beat:
                difference = self._check_ends(ours, plain, remarks) or difference
            try:
                layers = time_layers(ours, feeds) if self.profiles else []
            except FancyError as error:
                if ours.lasting_fault():
                    raise
                layers = []
                remarks.append(f"It could not be profiled: {error}")
            lap("Its other shapes and its profile")
        return TrialResult(work, plain_ms / our_ms, "", difference, plain_ms, layers, remarks)
