"""Judges each result that is made, and tries the fixes on a wrong one."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from onnx import ModelProto

from trt_fancy.checking.answer import known_answer
from trt_fancy.checking.fixes import Attempt, Fixes, added_flags, dropped_flags
from trt_fancy.checking.reference import Reference, Verdict
from trt_fancy.checking.report import Check, Repair
from trt_fancy.comparison.case import in_tensorrt, on_cpu
from trt_fancy.comparison.keeping import narrow_work
from trt_fancy.comparison.windows import Opener
from trt_fancy.execution.rounding import has_float64
from trt_fancy.graph import walk
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import Rewrite
from trt_fancy.timing.bench import best_times
from trt_fancy_plugins.errors import FancyError, MachineError, WrongResult
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.runtime.gpu import GpuRunner
from trt_fancy_plugins.runtime.runner import Runner
from trt_fancy_plugins.saved.answer import Checked

_log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class CheckingGpu:
    name: str
    opener: Opener
    """Builds a model that has no plugins, and loads it."""

    @classmethod
    def current(cls, options: Options) -> "CheckingGpu | None":
        if driver.why_no_gpu():
            return None
        return cls(driver.current_gpu().name, partial(in_tensorrt, options=options))


@dataclass(frozen=True)
class Candidate(Generic[T]):
    """An engine, a runner or a rewritten model that awaits the check."""

    product: T
    rewrite: Rewrite
    runners: Sequence[Callable[[], AbstractContextManager[Runner]]] = ()
    """These load it in each way in which it will run on a GPU, the usual one last."""
    discard: Callable[[], object] = lambda: None


@dataclass(frozen=True)
class CheckedResult(Generic[T]):
    product: T
    options: Options
    """The options that it was made with, after any repair."""
    check: Check
    record: Checked | None = None
    """What is saved about the check in the engine's description."""


class Checker(Generic[T]):
    def __init__(self, model: ModelProto, reference: Reference, gpu: CheckingGpu | None) -> None:
        self._model, self._reference, self._gpu = model, reference, gpu
        self.warnings = list(reference.warnings)
        self._has_inputs = not all(sample.is_random for sample in reference.samples)
        self._first_random = next((s for s in reference.samples if s.is_random), None)
        self._milliseconds: list[float] = []
        self._is_repairing = False

    @property
    def _advice_on_data(self) -> str:
        advice = "If random data does not suit the model, give real data with --inputs. "
        return "" if self._has_inputs else advice

    def _on_gpu(self, runner: Runner) -> list[Verdict]:
        reference, found = self._reference, list[Verdict]()
        for index, sample in enumerate(list(reference.samples)):
            try:
                found += [] if index else [reference.judge(runner, sample)]
                found.append(reference.judge_replay(runner, sample))
            except FancyError as error:
                if fault := runner.lasting_fault():
                    raise WrongResult(
                        f"The engine crashes on the GPU at {sample.shapes}, so nothing was "
                        f"written. {fault} Try --sites none, or other shapes."
                    ) from error
                is_needed = not (index and sample.is_random)
                if self._is_repairing or (is_needed and isinstance(error, MachineError)):
                    raise
                if is_needed:
                    raise WrongResult(
                        f"The engine fails at {sample.shapes}, where the original runs, so nothing "
                        f"was written. {error} Try --sites none. {self._advice_on_data}--no-check "
                        "skips this check."
                    ) from error
                self.warnings.append(f"It does not run at {sample.shapes}. {error}")
                reference.samples.remove(sample)
        return found

    def _counted(self, found: list[Verdict], result: Rewrite) -> list[Verdict]:
        """Drops the failures on random data if there is real data, and the precision cannot take
        the random data even at the opt shapes. A failure that only TensorRT has still counts."""
        reference, failed = self._reference, [v.sample for v in found if not v.passed]
        doubtful = [sample for sample in dict.fromkeys(failed) if sample.is_random]
        if not (self._has_inputs and doubtful):
            return found
        if self._gpu:
            emulated = reference.judge_model(result.model, on_cpu, doubtful)
            doubtful = [verdict.sample for verdict in emulated if verdict.error_ratio > 0.5]
        if self._first_random not in doubtful:
            return found
        reference.samples = [sample for sample in reference.samples if sample not in doubtful]
        return [verdict for verdict in found if verdict.sample not in doubtful]

    def verdict(self, candidate: Candidate[T]) -> Verdict:
        result, reference = candidate.rewrite, self._reference
        # Nothing can end a loop on the GPU, so the CPU shows first that it ends by itself.
        if not self._gpu or walk.has_loop(result.model):
            emulated = reference.judge_model(result.model, on_cpu, reference.samples)
            verdict = Verdict.worst(self._counted(emulated, result))
            if not self._gpu or verdict.error_ratio == math.inf:
                return verdict
        found = []
        for opened in candidate.runners:
            with opened() as runner:
                found += self._on_gpu(runner)
                needs_timing = self._milliseconds or not all(verdict.passed for verdict in found)
                is_usual = opened is candidate.runners[-1]
                if needs_timing and is_usual and isinstance(runner, GpuRunner):
                    feeds = runner.interface.conform(self._reference.samples[0].feeds)[0]
                    self._milliseconds += best_times([runner], feeds)
        found = reference.with_upstream(found, result.model, self._gpu.opener)
        return Verdict.worst(self._counted(found, result))

    def first_verdict(self, candidate: Candidate[T]) -> Verdict:
        """Falls back to the CPU if the engine is for another GPU, or too large for this one."""
        if self._gpu:
            try:
                return self.verdict(candidate)
            except WrongResult:
                raise
            except FancyError as error:
                self.warnings.append(f"It does not run here, so the CPU checks it. {error}")
                self._gpu = None
        return self.verdict(candidate)

    def _cost(self, result: Rewrite) -> str:
        if len(self._milliseconds) > 1:
            ratio = self._milliseconds[0] / self._milliseconds[-1]
            return f"It runs at {ratio:.2f} times the wrong engine's speed."
        _, share = narrow_work(result, self._reference.samples[0].feeds)
        return f"{share:.0%} of the arithmetic is 16-bit."

    def _refusal(self, first: Attempt) -> WrongResult:
        data = "your inputs" if self._has_inputs else "random data"
        advice = "Run trt-fancy compare with the same flags to see where it goes wrong."
        if first.options.cast_io:
            advice = f"Leave out --cast-io, in case the inputs or outputs need FP32. {advice}"
        if has_float64(self._model):
            advice = f"The model has FP64 values, which TensorRT computes in FP32. {advice}"
        return WrongResult(
            f"The result is wrong, and no repair helped, so nothing was written. On {data}, "
            f"{first.verdict.fault}. {advice} {self._advice_on_data}--no-check skips this check."
        )

    def repaired(
        self, first: Attempt, make: Callable[[Options], Candidate[T]], deadline: float
    ) -> CheckedResult[T]:
        """Tries the fixes in turn. Raises WrongResult if none helps."""
        attempt, steps, self._is_repairing = first, dict[str, str](), True
        opener = self._gpu.opener if self._gpu else None
        fixes = Fixes(self._model, self._reference, opener, deadline)
        for fix in fixes.in_turn(lambda: attempt):  # noqa: B023
            _log.info("Trying a fix: %s", step := f"{fix.cause}, so {fix.action}.")
            with ExitStack() as unless_right:
                try:
                    unless_right.callback((candidate := make(fix.options)).discard)
                    attempt = Attempt(fix.options, candidate.rewrite, self.verdict(candidate))
                except WrongResult:
                    raise
                except FancyError as error:
                    _log.info("It cannot be built or run: %s", error)
                    continue
                steps = ({} if fix.starts_over else steps) | {fix.cause: step}
                if attempt.verdict.passed:
                    unless_right.pop_all()
                    flags = (f(first.options, fix.options) for f in (added_flags, dropped_flags))
                    done = first.verdict.fault, [*steps.values()], self._cost(attempt.rewrite)
                    return self.outcome(candidate.product, attempt, Repair(*done, *flags))
        raise self._refusal(first)

    def outcome(self, product: T, attempt: Attempt, repair: Repair | None) -> CheckedResult[T]:
        reference, gpu = self._reference, self._gpu.name if self._gpu else ""
        self.warnings += [
            f"Output {name!r} is constant on this data, so its agreeing proves nothing. "
            "Give real data with --inputs."
            for name in reference.constant_outputs()
        ]
        self.warnings += [
            f"Output {output.name!r} varies so much by itself that only its spread, and the values "
            "that it is ranked or sampled from, could be checked."
            if output.error is not None
            else f"The data or chance decides the length of output {output.name!r}, and a length "
            "differed from the original's, so its values could not be compared one by one."
            for output in attempt.verdict.outputs
            if output.is_inconclusive
        ]
        shapes = list(dict.fromkeys(sample.shapes for sample in reference.samples))
        is_random, outputs = not self._has_inputs, attempt.verdict.outputs
        check = Check(gpu, is_random, shapes, outputs, repair, self.warnings, reference.left_out)
        answer = known_answer(reference, attempt.verdict)
        record = Checked(gpu, repair.flags if repair else "", *answer)
        return CheckedResult(product, attempt.options, check, record)
