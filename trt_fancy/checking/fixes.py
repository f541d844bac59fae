"""Changes to the options that may make a wrong result right, the cheapest first."""

import logging
import math
import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from onnx import ModelProto

from trt_fancy.checking.reference import Reference, Verdict
from trt_fancy.comparison.blocks import Summary
from trt_fancy.comparison.case import on_cpu
from trt_fancy.comparison.keeping import Search
from trt_fancy.comparison.miscompiled import find_miscompiled
from trt_fancy.comparison.scales import mask_level, ordinary_values
from trt_fancy.comparison.windows import Opener, Windows
from trt_fancy.graph.inline import without_plugins
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import Rewrite, declared_precision, plain_model, rewrite
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.tensors import Precision

_log = logging.getLogger(__name__)
_LARGEST = float(np.finfo(np.float16).max)
_AT_RISK, _SAFE = _LARGEST / 2, _LARGEST / 16
"""A tensor that peaks above the first may overflow, and is rescaled to below the second."""
_SHARE_ON_CPU = 0.5
"""The precision is to blame, and not TensorRT, if the CPU shows this share of the error."""
_MAX_ROUNDING = 4
"""Up to this many times the limit, an error may be rounding that adds up."""


@dataclass(frozen=True)
class Attempt:
    """A rewrite, the options that it was made with, and the check's verdict on it."""

    options: Options
    rewrite: Rewrite
    verdict: Verdict


@dataclass(frozen=True)
class Fix:
    options: Options
    cause: str
    action: str
    """The report says: `cause`, so `action`."""
    starts_over: bool = False
    """It starts from the user's options, and not from those of the fixes before it."""


def _keeping(options: Options, names: Iterable[str]) -> Options:
    return replace(options, keep_fp32=tuple(dict.fromkeys((*options.keep_fp32, *names))))


def _with_sites_of(result: Rewrite, options: Options) -> Options:
    """`auto` may have chosen by measurement, and a rewrite alone would choose by the cost model."""
    if options.sites != "auto":
        return options
    return replace(options, tuned=frozenset(name for _, name in result.replaced))


def added_flags(given: Options, repaired: Options) -> str:
    words = ["--precision", repaired.precision] if repaired.precision != given.precision else []
    if (repaired.sites, repaired.tuned) != (given.sites, given.tuned):
        words += ["--sites", repaired.sites]
    for name, factor in repaired.rescale.items():
        words += ["--rescale", f"{name}={factor}"] if given.rescale.get(name) != factor else []
    for flag, field in (("--unfuse", "unfuse"), ("--keep-fp32", "keep_fp32")):
        added = [name for name in getattr(repaired, field) if name not in getattr(given, field)]
        words += [word for name in added for word in (flag, name)]
    return shlex.join(words)


def dropped_flags(given: Options, repaired: Options) -> str:
    """Names the given flags that would contradict `added_flags`."""
    changes = {
        "your own precision": repaired.precision != given.precision != "fp32",
        "--include": given.include != repaired.include,
        "--tuning": given.tuned != repaired.tuned,
    }
    return " and ".join(name for name, has_changed in changes.items() if has_changed)


class Fixes:
    """Proposes fixes. `opener` builds a model in TensorRT, if there is a GPU."""

    def __init__(
        self, model: ModelProto, reference: Reference, opener: Opener | None, deadline: float
    ) -> None:
        """The searches end once time.monotonic() is `deadline`."""
        self._model, self._reference = model, reference
        self._opener, self._deadline = opener, deadline

    def _error_ratio(self, result: Rewrite, on_gpu: bool = False) -> float:
        reference, opener = self._reference, self._opener if on_gpu else None
        model = without_plugins(result.model) if opener else result.model
        verdicts = reference.judge_model(model, opener or on_cpu, reference.samples)
        return Verdict.worst(verdicts).error_ratio

    def _passes_on_cpu(self, fix: Fix, attempt: Attempt) -> bool:
        options = _with_sites_of(attempt.rewrite, fix.options)
        try:
            return self._error_ratio(rewrite(self._model, options)) <= 1
        except FancyError as error:
            _log.info("A fix cannot be applied: %s", error)
            return False

    def _peaks(self, attempt: Attempt) -> dict[str, float]:
        """Finds the peaks of the 16-bit tensors that are too large for FP16, or nearly so."""
        windows = Windows(self._reference.graph.model, attempt.verdict.sample.feeds)
        peaks: dict[str, float] = {}
        with suppress(FancyError):  # the search finds what this does not reach
            for run in windows.runs():
                for name in {node.output for node in run} & attempt.rewrite.narrowed.keys():
                    if name not in peaks and np.abs(windows.known[name]).max(initial=0) > _AT_RISK:
                        arrays = [windows.known[name]]
                        peaks[name] = Summary.of(ordinary_values(arrays, mask_level(arrays))).peak
                if time.monotonic() > self._deadline:
                    break
        return {name: peak for name, peak in peaks.items() if peak > _AT_RISK}

    def _for_overflow(self, attempt: Attempt) -> Iterator[Fix]:
        peaks = self._peaks(attempt) if attempt.rewrite.precision == "fp16" else {}
        if not peaks:
            return
        options, peak = attempt.options, max(peaks.values())
        nodes = self._reference.graph.proto.node
        makers = [node for node in nodes if node.output[0] in peaks]
        first = [node.output[0] for node in makers if peaks.keys().isdisjoint(node.input)]
        cause = f"Values reach {peak:.3g} from {first[0]!r} on, where FP16 ends at 65,504"
        if (factor := 2 ** math.ceil(math.log2(peak / _SAFE))) <= 2**30:
            rescaled = replace(options, rescale={**options.rescale, **dict.fromkeys(first, factor)})
            yield Fix(rescaled, cause, f"they are divided by {factor} up to the next norm")
        near = [n.output[0] for n in nodes if not peaks.keys().isdisjoint((*n.input, *n.output))]
        yield Fix(_keeping(options, near), cause, f"{len(near)} node(s) stay in FP32")

    def _searched(self, attempt: Attempt, on_gpu: bool) -> Iterator[Fix]:
        options, batch, score = attempt.options, attempt.verdict.sample.feeds, self._error_ratio
        as_made = _with_sites_of(attempt.rewrite, options)
        search = Search(self._model, as_made, attempt.rewrite, batch, score, self._deadline)
        found = search.run(on_gpu)
        if found.passed and 0 < found.nodes < found.of_nodes:
            cause = f"The error comes from 16-bit arithmetic{' on the GPU' if on_gpu else ''}"
            action = f"a search kept {found.nodes} of its {found.of_nodes} 16-bit nodes in FP32"
            yield Fix(_keeping(options, found.keep), cause, action)

    def _for_a_16_bit_file(self, attempt: Attempt) -> Iterator[Fix]:
        if (precision := attempt.rewrite.precision) != "fp32" == attempt.options.precision:
            options = replace(attempt.options, precision=precision)
            cause = f"The file computes in {precision.upper()}"
            yield Fix(options, cause, "its statistics move to FP32")

    def _for_the_precision(self, attempt: Attempt) -> Iterator[Fix]:
        """Fixes a fault that 16-bit arithmetic shows on the CPU too, where trials are cheap."""
        if not attempt.rewrite.narrowed:
            return
        least = _SHARE_ON_CPU * min(attempt.verdict.error_ratio, 2)
        if self._opener and self._error_ratio(attempt.rewrite) < least:
            return
        fixes = (fix for fix in self._for_overflow(attempt) if self._passes_on_cpu(fix, attempt))
        if fix := next(fixes, None):
            yield fix
        else:
            yield from self._searched(attempt, on_gpu=False)

    def _for_tensorrt(self, attempt: Attempt) -> Iterator[Fix]:
        if not self._opener:
            return
        options, narrowed = attempt.options, attempt.rewrite.narrowed
        plain, batch = plain_model(self._model, options), attempt.verdict.sample.feeds
        nameable = {node.output for node in self._reference.graph.nodes}
        precision = self._reference.precision
        faults = list(
            find_miscompiled(plain, batch, self._opener, precision, self._deadline, nameable)
        )
        if not faults:
            return
        cause = f"TensorRT miscompiles {len(faults)} run(s) of nodes, the first {faults[0].span}"
        unfused = [name for fault in faults for name in fault.unfuse]
        options = replace(options, unfuse=tuple(dict.fromkeys((*options.unfuse, *unfused))))
        keepable = nameable & narrowed.keys()
        every = [name for fault in faults for name in fault.values if name in keepable]
        still_wrong = [n for f in faults if not f.unfuse for n in f.values if n in keepable]
        if unfused:
            rest = f", and {len(still_wrong)} node(s) stay in FP32" if still_wrong else ""
            action = f"it is kept from fusing at {len(unfused)} value(s){rest}"
            yield Fix(_keeping(options, still_wrong), cause, action)
        if len(every) > (len(still_wrong) if unfused else 0):
            yield Fix(_keeping(options, every), cause, "they stay in FP32")

    def _without_plugins(self, attempt: Attempt) -> Iterator[Fix]:
        if attempt.rewrite.plugin_nodes or attempt.rewrite.replaced:
            options = replace(attempt.options, sites="none", include=(), tuned=None)
            which = "plugins" if attempt.rewrite.plugin_nodes else "respelled layers"
            yield Fix(options, f"The {which} may be at fault", "they are left out")

    def _for_the_gpu(self, attempt: Attempt) -> Iterator[Fix]:
        may_be_rounding = attempt.verdict.error_ratio < _MAX_ROUNDING
        if self._opener and attempt.rewrite.narrowed and may_be_rounding:
            yield from self._searched(attempt, on_gpu=True)

    def _in_fp32(self, given: Options, precision: Precision) -> Fix:
        """Only the cast can keep --cast-io's input and output types, or widen a 16-bit file."""
        options = replace(given, precision="fp32")
        if given.cast_io or declared_precision(self._reference.graph) != "fp32":
            options = _keeping(replace(given, precision=precision), ["*"])
        return Fix(options, "Nothing cheaper helped", "it runs in FP32 throughout", True)

    def in_turn(self, latest: Callable[[], Attempt]) -> Iterator[Fix]:
        """`latest` gives the last attempt, which has the fixes that were tried before."""
        first = latest()
        searches = (self._for_the_precision, self._for_tensorrt, self._for_the_gpu)
        for kind in (self._for_a_16_bit_file, *searches, self._without_plugins):
            try:
                if kind not in searches or time.monotonic() < self._deadline:
                    yield from kind(latest())
            except FancyError as error:
                _log.info("The search for a fix failed: %s", error)
        if first.rewrite.precision != "fp32":
            yield self._in_fp32(first.options, first.rewrite.precision)
            if latest().rewrite.precision == "fp32":
                yield from self._for_tensorrt(latest())
            yield from self._without_plugins(latest())
