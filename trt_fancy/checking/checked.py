"""Makes a result, checks it against the original, and makes it again until it is right."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from onnx import ModelProto

from trt_fancy.checking.checker import Candidate, CheckedResult, Checker, CheckingGpu, T
from trt_fancy.checking.fixes import Attempt
from trt_fancy.checking.reference import Reference
from trt_fancy.checking.report import Check
from trt_fancy.comparison.case import Batches, open_reference
from trt_fancy.graph import walk
from trt_fancy.graph.files.io import data_files
from trt_fancy.inputs.feeds import copied
from trt_fancy.inputs.interface import interface_of
from trt_fancy.options import Options, with_shapes_of
from trt_fancy.rewriting.rewrite import Rewrite, rewrite
from trt_fancy_plugins.errors import FancyError, WrongResult
from trt_fancy_plugins.io.interface import Feeds

_LEAST_SECONDS, _OF_A_BUILD = 2.0, 0.25
"""The min or max shapes are checked if the original runs them within the longer of these two."""
_SEARCH_SECONDS, _SEARCH_BUILDS = 300, 5
"""The searches for a repair end after the longer of these two."""


class _BadInputs(FancyError):
    """The original does not run on the user's data."""


def _reference(
    model: ModelProto,
    options: Options,
    given: list[Feeds],
    build_seconds: Future[float],
    resources: ExitStack,
) -> Reference:
    def affords(seconds: float) -> bool:
        return seconds <= _LEAST_SECONDS or seconds <= _OF_A_BUILD * build_seconds.result()

    original, runner = open_reference(model, options.profile(model))
    reference = Reference(original, resources.enter_context(runner), options.precision)
    try:
        reference.add(given)
    except FancyError as error:
        raise _BadInputs(str(error)) from error
    try:
        reference.add_random(affords)
    except FancyError as error:
        if not given:
            raise FancyError(f"{str(error).rstrip('.')}. Give data with --inputs.") from error
    return reference


@contextmanager
def _coming_reference(
    model: ModelProto, options: Options, given: list[Feeds]
) -> Iterator[Callable[[float], Reference]]:
    """Runs the original on another thread meanwhile, and yields a function that takes the seconds
    of the build and waits for it. A model with external data may not fit into memory twice, and
    nothing could stop one that loops, so those are run only when they are waited for."""
    build_seconds, resources = Future[float](), ExitStack()
    work = partial(_reference, model, options, given, build_seconds, resources)
    pool = ThreadPoolExecutor(1)
    early = None if data_files(model) or walk.has_loop(model) else pool.submit(work)

    def wait(seconds: float) -> Reference:
        build_seconds.set_result(seconds)
        return early.result() if early else work()

    try:
        yield wait
    finally:
        build_seconds.cancel()
        pool.shutdown(wait=False)
        if early:
            early.add_done_callback(lambda _: resources.close())
        else:
            resources.close()


def _judged(
    model: ModelProto,
    options: Options,
    candidate: Candidate[T],
    reference: Callable[[], Reference],
    repair: Callable[[Checker[T], Attempt], CheckedResult[T]],
    gpu: CheckingGpu | None,
) -> CheckedResult[T]:
    precision = candidate.rewrite.precision
    with ExitStack() as unless_right:
        unless_right.callback(candidate.discard)
        try:
            ready = reference()
            ready.precision = "fp16" if options.tf32 and precision == "fp32" else precision
            checker = Checker[T](model, ready, gpu)
            attempt = Attempt(options, candidate.rewrite, checker.first_verdict(candidate))
        except (WrongResult, _BadInputs):
            raise
        except FancyError as error:
            unless_right.pop_all()
            check = Check(warnings=[f"The check could not be made. {error}"])
            return CheckedResult(candidate.product, options, check)
        if attempt.verdict.passed:
            unless_right.pop_all()
            return checker.outcome(candidate.product, attempt, None)
    return repair(checker, attempt)


def checked(
    model: ModelProto,
    options: Options,
    inputs: Batches,
    make: Callable[[Options], Candidate[T]],
    gpu: CheckingGpu | None = None,
) -> CheckedResult[T]:
    """Returns what `make` gives for `options`, after the cheapest repair that it needs.

    Without `gpu`, the rewrite is checked on the CPU, where every 16-bit tensor is really rounded.
    """
    begun = time.monotonic()
    options = with_shapes_of(options, model, given := copied(inputs))
    interface = interface_of(model, options.profile(model)) if given else None
    given = [interface.conform(batch)[0] for batch in given] if interface else []

    def repair(checker: Checker[T], attempt: Attempt) -> CheckedResult[T]:
        deadline = time.monotonic() + max(_SEARCH_SECONDS, _SEARCH_BUILDS * seconds)
        return checker.repaired(attempt, make, deadline)

    with _coming_reference(model, options, given) as reference, ExitStack() as unless_usable:
        start, candidate = time.monotonic(), make(options)
        seconds = time.monotonic() - start
        unless_usable.callback(candidate.discard)
        if given and options.cast_io:
            cast = interface_of(candidate.rewrite.model, options.profile(model))
            for batch in given:
                cast.conform(batch)  # refuses values that the type cannot hold
        unless_usable.pop_all()
        outcome = _judged(model, options, candidate, partial(reference, seconds), repair, gpu)
    added = time.monotonic() - begun - seconds
    return replace(outcome, check=replace(outcome.check, seconds=added))


def checked_rewrite(model: ModelProto, options: Options, inputs: Batches) -> CheckedResult[Rewrite]:
    """Rewrites a model that is to be saved as ONNX, and checks it on the CPU."""

    def make(chosen: Options) -> Candidate[Rewrite]:
        return Candidate(result := rewrite(model, chosen), result)

    return checked(model, options, inputs, make)
