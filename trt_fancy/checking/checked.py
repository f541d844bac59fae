"""Makes a result, checks it against the original, and makes it again until it is right."""

import time
from collections.abc import Callable
from contextlib import ExitStack

from onnx import ModelProto

from trt_fancy.checking.checker import Candidate, CheckedResult, Checker, CheckingGpu, T
from trt_fancy.checking.fixes import Attempt
from trt_fancy.checking.reference import Reference
from trt_fancy.checking.report import Check
from trt_fancy.comparison.case import Batches, open_reference
from trt_fancy.inputs.feeds import copied
from trt_fancy.inputs.interface import interface_of
from trt_fancy.options import Options, with_shapes_of
from trt_fancy.rewriting.rewrite import Rewrite, rewrite
from trt_fancy_plugins.errors import FancyError, WrongResult
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import Precision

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
    precision: Precision,
    build_seconds: float,
    resources: ExitStack,
) -> Reference:
    original, runner = open_reference(model, options.profile(model))
    reference = Reference(original, resources.enter_context(runner), precision)
    try:
        reference.add(given)
    except FancyError as error:
        raise _BadInputs(str(error)) from error
    try:
        reference.add_random(max(_LEAST_SECONDS, _OF_A_BUILD * build_seconds))
    except FancyError as error:
        if not given:
            raise FancyError(f"{str(error).rstrip('.')}. Give data with --inputs.") from error
    return reference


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
    options = with_shapes_of(options, model, given := copied(inputs))
    interface = interface_of(model, options.profile(model)) if given else None
    given = [interface.conform(batch)[0] for batch in given] if interface else []
    start, candidate = time.monotonic(), make(options)
    seconds, precision = time.monotonic() - start, candidate.rewrite.precision
    with ExitStack() as resources, ExitStack() as unless_right:
        unless_right.callback(candidate.discard)
        if given and options.cast_io:
            cast = interface_of(candidate.rewrite.model, options.profile(model))
            for batch in given:
                cast.conform(batch)  # refuses values that the type cannot hold
        precision = "fp16" if options.tf32 and precision == "fp32" else precision
        try:
            reference = _reference(model, options, given, precision, seconds, resources)
            checker = Checker[T](model, reference, gpu)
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
        unless_right.close()
        deadline = time.monotonic() + max(_SEARCH_SECONDS, _SEARCH_BUILDS * seconds)
        return checker.repaired(attempt, make, deadline)


def checked_rewrite(model: ModelProto, options: Options, inputs: Batches) -> CheckedResult[Rewrite]:
    """Rewrites a model that is to be saved as ONNX, and checks it on the CPU."""

    def make(chosen: Options) -> Candidate[Rewrite]:
        return Candidate(result := rewrite(model, chosen), result)

    return checked(model, options, inputs, make)
