"""What a comparison's numbers mean, in words: warnings, causes and fixes."""

import logging
import shlex
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from trt_fancy.comparison import metrics
from trt_fancy.comparison.blocks import Summary, values_of
from trt_fancy.comparison.case import Case, expanded, in_tensorrt, on_cpu, outputs_of
from trt_fancy.comparison.criteria import Outputs
from trt_fancy.comparison.keeping import Search, as_flags
from trt_fancy.comparison.miscompiled import Fault, find_miscompiled
from trt_fancy.comparison.origin import Failure, Origin, find_origin
from trt_fancy.comparison.report import Comparison, OutputReport
from trt_fancy.comparison.runs import OURS, Runs
from trt_fancy.comparison.sites import SiteError, first_to_drift, original_name
from trt_fancy.execution.rounding import has_float64
from trt_fancy.graph import walk
from trt_fancy.rewriting.rewrite import Rewrite
from trt_fancy_plugins.errors import FancyError

_log = logging.getLogger(__name__)
_FEW_NODES, _FEW_BYTES = 24, 2**22
"""In a model and data this small, the search takes moments, so it runs without being asked for."""
_ADDS_UP = (
    "No node, and no run of nodes that is built alone, shows the error, on the CPU or in TensorRT. "
    "It probably adds up over many layers, as from 16-bit accumulators."
)
_NO_FP64 = (
    "The model has FP64 values, which TensorRT computes in FP32, as this comparison does. If they "
    "need more than 7 digits, as a Unix time does, take their offset off outside the model."
)
_CLOSE = {"--min-cosine": 0.99, "--min-top1": 0.95, "--min-share": 0.9}
"""A flag is suggested only if the output reaches this value of its measure."""
_SAME_SIZE = 0.1
_REAL_DATA = "Give real data with --inputs."


def weak_reference(case: Case) -> list[str]:
    found = []
    nodes = walk.model_nodes(case.model)
    if random := sorted({node.op_type for node in nodes if walk.is_random(node)}):
        found.append(
            f"The model draws random numbers ({', '.join(random)}), which differ between runtimes. "
            "The result means little unless the inputs switch that noise off."
        )
    for name, arrays in case.reference.items():
        finite, total = Summary.of(values_of(arrays)), sum(array.size for array in arrays)
        if total != 1 and finite.high - finite.low <= 1e-6 * finite.peak:
            found.append(
                f"Output {name!r} is constant on these inputs, so agreeing on it proves nothing. "
                + _REAL_DATA
            )
        elif lost := sum(int(np.isnan(values).sum()) for values in values_of(arrays)):
            found.append(
                f"The original gives {lost} NaN(s) in {name!r} on these inputs. {_REAL_DATA}"
            )
    return found


def nearly_zero(case: Case, outputs: list[OutputReport]) -> tuple[list[str], list[str]]:
    """Notes the outputs whose tolerance is the floor, and warns where that hides a whole output."""
    notes, warnings = [], []
    for output in outputs:
        summary, floor = Summary.of(values_of(case.reference[output.name])), output.tolerance.floor
        peak = summary.peak
        if peak and output.tolerance.atol == floor > 0:
            notes.append(
                f"Output {output.name!r} is nearly zero (RMS {summary.typical:.1e}), "
                f"so any error below {floor:.1e} passes."
            )
            if output.ours.passed and output.ours.max_abs > peak / 2:
                warnings.append(
                    f"The error in {output.name!r} is as large as that nearly zero output itself, "
                    "so its passing proves nothing. If such values matter, set --atol."
                )
    return notes, warnings


def widened(case: Case, outputs: list[OutputReport]) -> Iterator[str]:
    """Notes the outputs whose tolerance the model's quantisers have set."""
    for name, tolerance in ((output.name, output.tolerance) for output in outputs):
        if tolerance.part and tolerance.rtol == case.quantisation_rtol.get(name):
            yield (
                "The model is quantised, so rounding moves some values by a whole step in any "
                f"runtime. To allow for that, {name!r} has a tolerance of "
                f"{tolerance.rtol:.2g}, and a smaller fault in it goes unseen."
            )


def doubts(output: OutputReport, baseline: str, rounds_alike: bool) -> Iterator[str]:
    """Yields warnings about an output that passes.

    `rounds_alike`: the baseline runs as the reference does, so its error is too small to go by.
    """
    ours, plain, tolerance = output.ours, output.plain, output.tolerance
    passes = f"Output {output.name!r} passes, but"
    usual = plain.max_abs if plain and not rounds_alike else 0
    if usual and ours.max_abs > max(4 * usual, tolerance.atol / 20, tolerance.floor):
        yield (
            f"{passes} its error is over four times the baseline's ({baseline}). "
            "Check it with --per-site."
        )
    by_direction = tolerance.min_cosine is not None or tolerance.min_top1 is not None
    if (
        by_direction
        and ours.mismatched
        and ours.scale is not None
        and abs(ours.scale - 1) > _SAME_SIZE
    ):
        yield (
            f"{passes} it is {ours.scale:.3g} times the original's size, which --min-cosine and "
            "--min-top1 do not see. Compare without them to find the cause."
        )
    if ours.top1 is not None and ours.top1 < 0.5 and tolerance.min_top1 is None:
        yield (
            f"{passes} only {ours.top1:.0%} of its rows keep their largest entry. "
            "If they are class scores, set --min-top1."
        )


def _wrong_kernel(site: SiteError) -> str:
    return (
        f"The {site.activation} kernel at {site.name!r} disagrees with its own formula, by "
        f"{site.kernel_error:.3g} times what rounding explains. Check its `cuda` expression, "
        f"or leave such sites out with --exclude {site.activation}."
    )


def _blame(failed: list[OutputReport], report: Comparison, result: Rewrite) -> list[str]:
    findings = [f"Output {o.name!r}: {o.ours.problem}." for o in failed if o.ours.problem]
    is_plain = report.plugin_nodes == 0 and not result.replaced
    if is_plain or not all(output.plain for output in failed):
        return findings
    if _plain_passes(failed):
        culprits = {None: "the engine", 0: "the layers that replaced the sites"}
        culprit = culprits.get(report.plugin_nodes, "the plugins")
        return [*findings, f"The baseline ({report.baseline}) passes, which points at {culprit}."]
    culprit = f"{report.precision.upper()} itself"
    if report.on_gpu:
        culprit = (
            "TensorRT's own kernels" if report.precision == "fp32" else f"{culprit}, or TensorRT,"
        )
    return [
        *findings,
        f"The baseline ({report.baseline}) fails too, which points at {culprit} "
        "and not at a plugin.",
    ]


def _lost_by_reference(case: Case, failed: list[OutputReport], got: Outputs) -> Iterator[str]:
    for name in (output.name for output in failed if not output.ours.problem):
        pairs = zip(values_of(got[name]), values_of(case.reference[name]), strict=True)
        if lost := sum(int((np.isfinite(a) & ~np.isfinite(b)).sum()) for a, b in pairs):
            yield (
                f"The original gives {lost:,} infinite or NaN value(s) in {name!r} where ours are "
                "finite. Unless they are meant, ONNX Runtime is itself inexact on these inputs, as "
                f"in the log of a sigmoid far below zero. {_REAL_DATA}"
            )


def _lost_columns(case: Case, failed: list[OutputReport], got: Outputs) -> Iterator[str]:
    for output in (output for output in failed if output.tolerance.column):
        name, lenient = output.name, replace(output.tolerance, column=0)
        if metrics.measure(got[name], case.reference[name], lenient).passed:
            yield (
                f"A column of {name!r} has lost its values: it is tiny, or it varies little around "
                "a large offset, and the error is about as large as its variation. If that "
                "variation does not matter, set --atol."
            )


def _plain_passes(failed: list[OutputReport]) -> bool:
    return all(output.plain and output.plain.passed for output in failed)


def _worst_batch(case: Case, output: OutputReport, got: Outputs) -> tuple[float, Failure]:
    pairs = zip(got[output.name], case.reference[output.name], strict=True)
    ratios = [metrics.measure([a], [b], output.tolerance).error_ratio for a, b in pairs]
    worst = int(np.argmax(ratios))
    return ratios[worst], Failure(output.name, case.feeds[worst], got[output.name][worst])


def _trace(
    case: Case, result: Rewrite, report: Comparison, got: Outputs, seconds: float
) -> Origin | Fault | None:
    """Traces the failure on the CPU if it shows there, or in TensorRT if it needs no plugin."""
    output = max(report.outputs, key=lambda output: output.ours.error_ratio)
    where, deadline = _worst_batch(case, output, got)[1], time.monotonic() + seconds
    find = partial(find_origin, case, result, where=where, deadline=deadline)
    try:
        if report.on_gpu:
            emulated = outputs_of(on_cpu(result.model, case.profile), case.feeds)
            shows = _worst_batch(case, output, emulated)[0] > 0.5
            origin = find(result.model, on_cpu) if shows else None
            if origin or not output.plain or output.plain.passed:
                return origin
            plain, nameable = case.baseline(result), {n.output for n in expanded(case.model).nodes}
            faults = find_miscompiled(
                plain, where.batch, in_tensorrt, result.precision, deadline, nameable
            )
            return next(faults, None) or find(plain, in_tensorrt)
        return find(result.model, on_cpu)
    except FancyError as error:
        _log.info("The error could not be traced: %s", error)
        return None


def _cause(origin: Origin, precision: str) -> str:
    node = f"{origin.op_type} node {origin.node!r}"
    if origin.unfinished:
        return (
            f"The error was followed back as far as {node}, where it is {origin.after:.1e} of the "
            "values' size. To go further, raise --trace-seconds or give smaller shapes."
        )
    if overflow := origin.overflow:
        kind, reach = ("over", "reach") if overflow.magnitude > 1 else ("under", "fall to")
        return (
            f"{precision.upper()} {kind}flows at {overflow.node!r}, "
            f"where values {reach} {overflow.magnitude:.3g}. Add: {as_flags(overflow.keep)}"
        )
    if origin.near_ties:
        return (
            f"Near-ties swapped at {node}: its inputs are within tolerance, but some lie so close "
            "to each other, or to a threshold, that rounding decides."
        )
    growth = f"from {origin.before:.1e} to {origin.after:.1e} of the values' size"
    return f"The error first grows at {node}, {growth}."


def _miscompiled(fault: Fault) -> str:
    error = f"{fault.error:.0%} off" if np.isfinite(fault.error) else "not finite"
    fix = f" They are right with --unfuse {shlex.quote(fault.unfuse[0])}." if fault.unfuse else ""
    return (
        f"TensorRT miscompiles {len(fault.values)} node(s), {fault.span}: built alone, their "
        f"result is {error}.{fix} convert repairs this by itself, and --save-window FILE.onnx "
        "saves these nodes for a report to NVIDIA."
    )


def _is_small(case: Case) -> bool:
    data = sum(array.nbytes for batch in case.feeds for array in batch.values())
    weights = sum(4 * np.prod(tensor.dims) for tensor in walk.all_tensors(case.model))
    return len(list(walk.all_nodes(case.model.graph))) <= _FEW_NODES and data + weights < _FEW_BYTES


def _close_by(ours: metrics.Metrics) -> set[str]:
    """Returns the --min- flags by whose measures an output is nearly right."""
    if ours.non_finite or ours.problem:
        return set()
    reached = {"--min-top1": ours.top1, "--min-share": 1 - ours.mismatched / max(ours.total, 1)}
    if ours.cosine is not None and ours.cosine < _CLOSE["--min-cosine"]:
        del reached["--min-share"]  # the few values that are off are the ones that matter
    elif ours.scale is not None and abs(ours.scale - 1) <= _SAME_SIZE:
        reached["--min-cosine"] = ours.cosine
    return {flag for flag, got in reached.items() if got is not None and got >= _CLOSE[flag]}


def acceptance(failed: list[OutputReport]) -> str:
    """Advises accepting these outputs, if they are all nearly right by one measure."""
    flags = [flag for flag in _CLOSE if all(flag in _close_by(output.ours) for output in failed)]
    return f"If errors of this size are harmless, accept by {' or '.join(flags)}." if flags else ""


def _suggested_fix(case: Case, result: Rewrite, report: Comparison) -> str:
    """Returns "" if there is no fix to suggest."""
    failed = [output for output in report.outputs if not output.ours.passed]
    if _plain_passes(failed) and report.plugin_nodes is None:
        return "Build the engine again from this model, and compare that."
    if _plain_passes(failed) and report.plugin_nodes:
        for node in walk.plugin_nodes(result.model):
            if walk.node_name(node) == report.suspect:
                site = shlex.quote(original_name(node, result))
                return f"Leave that site to TensorRT with --exclude {site}"
        return "Check each site with --per-site, or leave them all to TensorRT with --sites none."
    if _plain_passes(failed) and result.replaced:
        return "Leave those sites as they are with --exclude, or all of them with --sites none."
    if not result.narrowed and report.precision != "fp32":
        return (
            f"The file is already in {report.precision.upper()}. Give the FP32 model with "
            f"--precision {report.precision}, so that nodes can be kept in FP32."
        )
    if not result.narrowed or (report.search and not report.search.passed):
        return ""
    if _is_small(case) and not report.on_gpu:
        found = Search.of(case, result).run(on_gpu=False)
        return str(found) if found.passed else ""
    return "Add --keep-fp32 auto, with your --inputs, to find the nodes that need FP32."


def explained(report: Comparison, runs: Runs, seconds: float) -> Comparison:
    """Adds the place, the cause and the fix of a failure to `report`, as far as `seconds` allow."""
    case, result = runs.case, runs.result
    failed = [output for output in report.outputs if not output.ours.passed]
    origin, got = None, runs.outputs(OURS) or {}
    if failed and not any(site.wrong for site in report.sites):
        traced = _trace(case, result, report, got, seconds)
        if isinstance(traced, Fault):
            found = [*_blame(failed, report, result), _miscompiled(traced)]
            suspect = (traced.unfuse or traced.values)[0]
            return replace(report, suspect=suspect, findings=found, miscompiled=traced)
        origin = traced
        if not origin and report.on_gpu and report.plugin_nodes and not report.sites:
            report = replace(report, sites=runs.every_site())
    if wrong := next((site for site in report.sites if site.wrong), None):
        return replace(report, suspect=wrong.name, findings=[_wrong_kernel(wrong)])
    lost = list(_lost_columns(case, failed, got))
    findings = [*_lost_by_reference(case, failed, got), *lost]
    findings += _blame(failed, report, result) if failed else []
    findings += [_NO_FP64] if failed and has_float64(case.model) else []
    findings += [_cause(origin, report.precision)] if origin else []
    if origin and not origin.unfinished:
        report = replace(report, suspect=origin.node, overflow=origin.overflow)
    elif drifting := first_to_drift(report.sites, report.precision):
        report = replace(report, suspect=drifting[0])
        findings.append(drifting[1])
    elif not origin and report.on_gpu and any(o.plain and not o.plain.passed for o in failed):
        findings.append(_ADDS_UP)
    if failed and not report.overflow:
        # A lost column leaves every measure of the whole output near 1.
        accept = "" if lost or _plain_passes(failed) else acceptance(failed)
        findings += filter(None, [accept, _suggested_fix(case, result, report)])
    return replace(report, findings=findings)
