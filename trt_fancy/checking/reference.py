"""Compares a model's outputs with the original's, and says whether they are plainly wrong."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

from trt_fancy.checking.report import OutputCheck
from trt_fancy.checking.samples import Sample, Sampler
from trt_fancy.checking.variation import ending_at, last_steady, variants
from trt_fancy.comparison.case import as_reference, run_on
from trt_fancy.comparison.distance import FEW, LIMITS, ErrorMeter
from trt_fancy.comparison.levels import rounded_outputs
from trt_fancy.comparison.windows import Opener
from trt_fancy.execution.portable import LoopTimeout
from trt_fancy.graph import walk
from trt_fancy.graph.inline import without_plugins
from trt_fancy.graph.scope import Graph
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import Precision, is_float, shape_text
from trt_fancy_plugins.runtime.runner import Runner

_log = logging.getLogger(__name__)
_PERTURBATION = 0.1
"""The share of the limit by which the original's inputs are perturbed. That is a few roundings."""
_GENTLER = (0.01, 0.1)
"""Where the data decides a size, these shares of it come first. They may leave the size alone."""
_MARGIN = 2
"""A result may be this many times as far off as the original is from itself, and its spread this
many times as large or as small."""
_MORE_DRAWS, _DRAW_MARGIN = 16, 1.25
"""A random output may lie this factor outside the range of so many runs of the original."""
_TRIES = 2
_TIMEOUT = 5


@dataclass(frozen=True, eq=False)
class Verdict:
    outputs: list[OutputCheck]
    """The worst result of each output."""
    sample: Sample
    """The sample on which the worst of those results occurred."""
    known: Feeds = field(default_factory=dict, repr=False)
    """The outputs for the sample that has recipes, if it passed."""

    @property
    def error_ratio(self) -> float:
        return max((output.error_ratio for output in self.outputs), default=0)

    @property
    def passed(self) -> bool:
        return self.error_ratio <= 1

    @property
    def worst_output(self) -> OutputCheck:
        return max(self.outputs, key=lambda output: output.error_ratio)

    @property
    def fault(self) -> str:
        where = f" at {self.sample.shapes}" if self.sample.feeds else ""
        return f"output {self.worst_output}{where}"

    def failed_by(self, upstream: OutputCheck) -> "Verdict":
        """Fails the inconclusive outputs, because the tensor `upstream` of them is wrong."""
        problem = f"is made from a wrong value: {upstream}"
        outputs = [replace(o, problem=problem) if o.is_inconclusive else o for o in self.outputs]
        return Verdict(outputs, self.sample)

    @classmethod
    def worst(cls, verdicts: Sequence["Verdict"]) -> "Verdict":
        columns = zip(*(verdict.outputs for verdict in verdicts), strict=True)
        return cls(
            [max(column, key=lambda output: output.error_ratio) for column in columns],
            max(verdicts, key=lambda verdict: verdict.error_ratio).sample,
            next((verdict.known for verdict in verdicts if verdict.known), {}),
        )


Verdicts = list[Verdict]


class _Variant(NamedTuple):
    error: float
    spread: float


def _other_shape(got: np.ndarray, true: np.ndarray) -> str:
    return f"has the shape {shape_text(got.shape)} and not {shape_text(true.shape)}"


class Reference(Sampler):
    """Judges other models on the original's samples. `precision` sets the limits."""

    def __init__(self, original: ModelProto, runner: Runner, precision: Precision) -> None:
        super().__init__(original, runner)
        self.precision = precision
        self.meters, self._variation = cache(self._meters), cache(self._measure_variation)
        self._draws = cache(self._run_again)

    def constant_outputs(self) -> list[str]:
        """Finds the float outputs that repeat one number, or hold none, in every sample."""

        def is_constant(array: np.ndarray) -> bool:
            if array.dtype.kind != "f" or array.size < FEW:
                return False
            return not np.nanmax(array, initial=-np.inf) > np.nanmin(array, initial=np.inf)

        names = self.samples[0].true
        return [n for n in names if all(is_constant(sample.true[n]) for sample in self.samples)]

    def _meters(self, sample: Sample) -> dict[str, ErrorMeter]:
        rounded = rounded_outputs(self.original, {n: [a] for n, a in sample.true.items()})
        return {n: ErrorMeter(a, self.precision, n in rounded) for n, a in sample.true.items()}

    def _measure_variation(self, sample: Sample, step: float) -> dict[str, list[_Variant]]:
        found: dict[str, list[_Variant]] = {name: [] for name in sample.true}
        for outputs in variants(self.original, self._runner, sample.feeds, step):
            for name, meter in self.meters(sample).items():
                got = outputs[name]  # if it is empty or NaN, its spread would excuse any zeros
                spread = self._spread(got) if np.isfinite(got).sum() >= FEW else math.nan
                found[name].append(_Variant(meter.error(got), spread))
        return found

    def _variants(self, sample: Sample, name: str) -> Iterator[list[_Variant]]:
        """The original's outputs under each size of perturbation, the gentlest first."""
        for share in (*(_GENTLER if name in self.sized_by_data else ()), 1):
            yield self._variation(sample, share * _PERTURBATION * LIMITS[self.precision])[name]

    def _raised_limit(self, sample: Sample, name: str, error: float) -> float:
        limit, meter = LIMITS[self.precision], self.meters(sample)[name]
        if meter.true.size < FEW and not meter.has_labels:  # near zero by chance
            usual = np.median([self.meters(peer)[name].spread for peer in self.peers])
            limit *= max(float(usual) / meter.spread, 1)
        for runs in self._variants(sample, name):
            variation = max((run.error for run in runs if math.isfinite(run.error)), default=0)
            if error <= (limit := max(limit, _MARGIN * variation)):
                break
        return limit

    def _run_again(self, sample: Sample) -> list[Feeds]:
        """Other outputs that the original might as well have given, if it is random."""
        is_random = any(map(walk.is_random, walk.model_nodes(self.original)))
        return [self._run(sample.feeds).true for _ in range(_MORE_DRAWS if is_random else 0)]

    def _spread(self, array: np.ndarray) -> float:
        return ErrorMeter(array, self.precision, is_rounded=True).spread

    def _unlike(self, sample: Sample, name: str, got: np.ndarray) -> str:
        """Compares only the sizes and the spread, with those of any run of the original."""
        meter, true = self.meters(sample)[name], sample.true[name]

        def is_among_draws(measure: Callable[[np.ndarray], float]) -> bool:
            seen = [measure(outputs[name]) for outputs in self._draws(sample)] or [math.nan]
            return min(seen) / _DRAW_MARGIN <= measure(got) <= max(seen) * _DRAW_MARGIN

        sizes = zip(got.shape, true.shape, strict=False)
        is_near = all(abs(a - b) <= 2 + b / 4 for a, b in sizes)
        if got.ndim != true.ndim or not (is_near or is_among_draws(np.size)):
            return _other_shape(got, true)
        if meter.has_labels or min(got.size, true.size) < FEW:
            return ""
        spread = self._spread(got)
        runs = chain.from_iterable(self._variants(sample, name))
        own = chain([meter.spread], (run.spread for run in runs))
        is_close = (other / _MARGIN <= spread <= other * _MARGIN for other in own)
        is_usual = any(is_close) or is_among_draws(self._spread)
        return "" if is_usual else f"has {spread / meter.spread:.2g} times its true spread"

    def _has_random_length(self, sample: Sample, name: str) -> bool:
        draws = self._draws(sample) if name in self.sized_by_data else []
        return any(outputs[name].shape != sample.true[name].shape for outputs in draws)

    def _check(self, sample: Sample, name: str, got: np.ndarray) -> OutputCheck:
        limit, meter, true = LIMITS[self.precision], self.meters(sample)[name], sample.true[name]
        if (error := meter.error(got)) <= limit:
            return OutputCheck(name, error, limit)
        if math.isfinite(error):
            if error <= (raised := self._raised_limit(sample, name, error)):
                return OutputCheck(name, error, raised, True, self._unlike(sample, name, got))
            if self._has_random_length(sample, name):  # the two lengths are equal by chance
                return OutputCheck(name, None, limit, problem=self._unlike(sample, name, got))
            return OutputCheck(name, error, raised, raised > limit)
        is_lost = is_float(got.dtype.name) and not np.isfinite(got).all()
        if got.shape == true.shape or (is_lost and np.isfinite(true).all()):
            problem = "has NaN or infinite values" if is_lost else "has lost its mask"
            return OutputCheck(name, error, limit, problem=problem)
        if name in self.sized_by_data:
            return OutputCheck(name, None, limit, problem=self._unlike(sample, name, got))
        return OutputCheck(name, error, limit, problem=_other_shape(got, true))

    def judge(self, runner: Runner, sample: Sample, tries: int = _TRIES) -> Verdict:
        """A random model gets several `tries`, if only a spread or a length is unusual."""
        try:
            got = run_on(runner, sample.feeds, _TIMEOUT * (1 + 5 * sample.seconds))
        except LoopTimeout:
            problem = "never comes, because a loop does not end"
            outputs = [OutputCheck(name, math.inf, 1, problem=problem) for name in sample.true]
            return Verdict(outputs, sample)
        verdict = Verdict([self._check(sample, name, got[name]) for name in sample.true], sample)
        may_be_chance = all((output.error or 0) <= output.limit for output in verdict.outputs)
        if not verdict.passed and may_be_chance and tries > 1 and self._draws(sample):
            return self.judge(runner, sample, tries - 1)
        return replace(verdict, known=got) if sample.recipes and verdict.passed else verdict

    def judge_replay(self, runner: Runner, sample: Sample) -> Verdict:
        """Judges a warm run, which has the kernels for these very shapes, and replays a CUDA graph
        that was captured on other data. Where the data decides a shape, other data would only have
        kernels compiled for another shape, if the model takes it at all."""
        feeds, inputs = runner.interface.conform(sample.feeds)[0], runner.interface.inputs
        free = [name for name in feeds if not (inputs[name].values or self.sized_by_data)]
        names = [name for name in free if is_float(inputs[name].dtype)] or free
        try:
            runner.prepare(feeds | {name: np.roll(feeds[name], 1) for name in names})
        except FancyError:  # it may decide a shape inside the model too
            runner.prepare(feeds)
        return self.judge(runner, sample)

    def judge_model(self, model: ModelProto, opener: Opener, on: Sequence[Sample]) -> Verdicts:
        """Loads a rewritten model with `opener`, and judges it on these samples, upstream too."""
        with opener(model, self.profile) as runner:
            verdicts = [self.judge(runner, sample) for sample in on]
        return self.with_upstream(verdicts, model, opener)

    def with_upstream(self, found: Verdicts, model: ModelProto, opener: Opener) -> Verdicts:
        """An output that is ranked or sampled may vary so much that any result passes. This fails
        such an output of `model` if a tensor that it is ranked or sampled from is wrong."""
        loose = [v for v in found if v.passed and any(o.is_inconclusive for o in v.outputs)]
        if not loose:
            return found
        plain, faults, profile = Graph(without_plugins(model)), {}, self.profile
        if not (names := [name for name in last_steady(self.graph) if plain.producer(name)]):
            return found
        head = ending_at(Graph(walk.copy_of(self.graph.model)), names)
        our_head = ending_at(plain, names)
        try:
            with as_reference(head, profile) as true, opener(our_head, profile) as ours:
                inner = Reference(head, true, self.precision)
                for sample in dict.fromkeys(verdict.sample for verdict in loose):
                    inner.add([sample.feeds])
                    if not (upstream := inner.judge(ours, inner.samples[-1])).passed:
                        faults[sample] = upstream.worst_output
        except FancyError as error:
            _log.info("The tensors inside the model could not be checked: %s", error)
        failed = {v: v.failed_by(faults[v.sample]) for v in loose if v.sample in faults}
        return [failed.get(verdict, verdict) for verdict in found]
