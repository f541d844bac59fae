"""Compares ours, and plain TensorRT, with the original model in ONNX Runtime, through
Polygraphy."""

import os
import shlex
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto
from polygraphy.comparator import Comparator

from trt_fancy.comparison import locate, metrics
from trt_fancy.comparison.adapter import PolygraphyRunner, quiet
from trt_fancy.comparison.case import Batches, Case, prepare
from trt_fancy.comparison.metrics import Metrics, Tolerance
from trt_fancy.comparison.report import Comparison, OutputReport
from trt_fancy.engine.build import build_engine
from trt_fancy.engine.manifest import read_manifest
from trt_fancy.execution.load import ExecutionPath, load_engine, load_rewritten
from trt_fancy.execution.portable import PortableRunner
from trt_fancy.execution.rounding import NARROW
from trt_fancy.execution.runner import Runner
from trt_fancy.execution.single import EngineRunner
from trt_fancy.graph import walk
from trt_fancy.graph.dtypes import Precision
from trt_fancy.graph.io import Source, load_model
from trt_fancy.inputs.interface import without_bf16
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import Rewrite, rewrite
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver

ORIGINAL, OURS, PLAIN = "original", "trt-fancy", "plain TensorRT"
_RANDOM = ("RandomNormal", "RandomUniform", "Bernoulli", "Multinomial")


def _tolerances(
    reference: Mapping[str, list[np.ndarray]],
    precision: Precision,
    on_gpu: bool,
    atol: Mapping[str, float],
    rtol: Mapping[str, float],
) -> dict[str, Tolerance]:
    chosen = {}
    for name, arrays in reference.items():
        default = metrics.default_tolerance(arrays, precision, on_gpu)
        chosen[name] = Tolerance(
            atol.get(name, atol.get("", default.atol)), rtol.get(name, rtol.get("", default.rtol))
        )
    return chosen


def _weak_oracles(model: ModelProto, reference: Mapping[str, list[np.ndarray]]) -> list[str]:
    found = []
    operators = {
        node.op_type for body in (model.graph, *model.functions) for node in walk.all_nodes(body)
    }
    if random := sorted(op for op in operators if op.startswith(_RANDOM)):
        found.append(
            f"The model draws random numbers ({', '.join(random)}), which differ between runtimes. "
            "The result means little unless the inputs switch that noise off."
        )
    for name, arrays in reference.items():
        values = metrics.flat(arrays)
        finite = values[np.isfinite(values)]
        if len(values) != 1 and (not finite.size or np.ptp(finite) <= 1e-6 * np.abs(finite).max()):
            found.append(
                f"Output {name!r} is constant on these inputs, so agreeing on it proves nothing. "
                "Give real data with --inputs."
            )
        elif lost := int(np.isnan(values).sum()):
            found.append(
                f"The original gives {lost} NaN(s) in {name!r} on these inputs. "
                "Give real data with --inputs."
            )
    return found


def _worse_than_plain(outputs: list[OutputReport]) -> list[str]:
    return [
        f"Output {o.name!r} passes, but its error is over four times plain TensorRT's. "
        "Check it with --per-site."
        for o in outputs
        if o.plain
        and o.ours.passed
        and o.ours.max_abs > max(4 * o.plain.max_abs, o.tolerance.atol / 20)
    ]


def _blame(outputs: list[OutputReport], precision: Precision) -> list[str]:
    failed = [output for output in outputs if not output.ours.passed]
    findings = [f"Output {o.name!r}: {o.ours.problem}." for o in failed if o.ours.problem]
    if failed and all(output.plain and output.plain.passed for output in failed):
        findings.append("Plain TensorRT passes, so look at the plugins: add --per-site.")
    elif failed and all(output.plain for output in failed):
        findings.append(
            f"Plain TensorRT fails too, which points at {precision.upper()} itself and not at a "
            "plugin."
        )
    return findings


def _check_tolerances(model: ModelProto, *given: Mapping[str, float]) -> None:
    known = [value.name for value in model.graph.output]
    if unknown := [name for values in given for name in values if name and name not in known]:
        raise FancyError(
            f"There is no output {unknown[0]!r} to set a tolerance for. "
            f"Outputs: {', '.join(map(repr, known))}."
        )
    if not all(0 <= value < np.inf for values in given for value in values.values()):
        raise FancyError("A tolerance must be a finite number, 0 or more.")


def _why_on_cpu(cpu: bool, path: ExecutionPath) -> str | None:
    reason = "--cpu was given" if cpu else driver.why_no_gpu() and "There is no GPU"
    if reason and path != "auto":
        error = FancyError if cpu else MachineError
        raise error(f"{reason}, and --path {path} needs one. Leave it out.")
    return reason


def _as_built(options: Options, engine: Path, runner: Runner) -> Options:
    """`options` with the engine's own precision and shapes."""
    if manifest := read_manifest(engine, None):
        options = replace(options, precision=manifest.precision)
        if manifest.tf32:
            runner.notes.append(
                "The engine was built with TF32, which FP32 tolerances do not allow for."
            )
    return replace(options, shapes=runner.interface.profile)


def _load_ours(case: Case, result: Rewrite, on_cpu: str | None, path: ExecutionPath) -> Runner:
    if not on_cpu:
        return load_rewritten(result, case.profile, path=path)
    runner = PortableRunner(result.model, case.profile, NARROW)
    runner.notes += [
        f"{on_cpu}: this tests the graph surgery and the cast, not the kernels.",
        *result.notes,
    ]
    return runner


def _run(case: Case, result: Rewrite, ours: Runner, on_gpu: bool) -> Any:
    """Polygraphy's RunResults."""
    if missing := [name for name in case.interface.outputs if name not in ours.interface.outputs]:
        raise FancyError(
            f"The engine has no output {missing[0]!r}, so it was not built from this model."
        )
    loaders: dict[str, Callable[[], Runner]] = {
        ORIGINAL: lambda: PortableRunner(case.original, case.profile, ["bfloat16"]),
        OURS: lambda: ours,
    }
    if on_gpu:
        loaders[PLAIN] = lambda: EngineRunner(
            build_engine(case.baseline(result), case.profile).plan
        )
    runners = [PolygraphyRunner(load, name, case.interface) for name, load in loaders.items()]
    with quiet():
        return Comparator.run(
            runners, [{n: without_bf16(a) for n, a in batch.items()} for batch in case.feeds]
        )


def _arrays(results: Any, who: str) -> dict[str, list[np.ndarray]]:
    return {name: [run[name] for run in results[who]] for name, _ in results[who][0].items()}


def _judge(results: Any, tolerances: Mapping[str, Tolerance]) -> tuple[bool, list[OutputReport]]:
    arrays = {who: _arrays(results, who) for who, _ in results}

    def measured(who: str, name: str) -> Metrics:
        return metrics.measure(arrays[who][name], arrays[ORIGINAL][name], tolerances[name])

    def verdicts(got: Any, true: Any) -> dict[str, bool]:
        return OrderedDict(
            (n, metrics.measure([got[n]], [true[n]], own).passed) for n, own in tolerances.items()
        )

    with quiet(), np.errstate(all="ignore"):
        passed = Comparator.compare_accuracy(results, comparisons=[(1, 0)], compare_func=verdicts)
    return bool(passed), [
        OutputReport(n, own, measured(OURS, n), measured(PLAIN, n) if PLAIN in arrays else None)
        for n, own in tolerances.items()
    ]


def _with_sites(report: Comparison, case: Case, result: Rewrite, on_gpu: bool) -> Comparison:
    sites = locate.check_sites(case.original, result, case.profile, case.feeds, on_gpu)
    if not sites:
        note = "There are no plugin sites to check. Add --sites all."
        return replace(report, notes=[*report.notes, note])
    wrong = any(site.kernel_error and site.kernel_error > 1 for site in sites)
    report = replace(report, sites=sites, passed=report.passed and not wrong)
    if suspect := locate.first_suspect(sites, result):
        findings = [finding for finding in report.findings if "--per-site" not in finding]
        return replace(report, suspect=suspect[0], findings=[*findings, suspect[1]])
    return report


def _with_overflow(report: Comparison, case: Case, result: Rewrite) -> Comparison:
    overflow = locate.find_overflow(case.original, result, case.profile, case.feeds)
    if not overflow:
        return report
    flags = " ".join(f"--keep-fp32 {shlex.quote(name)}" for name in overflow.keep)
    finding = (
        f"{result.precision.upper()} overflows at {overflow.node!r}, "
        f"where values reach {overflow.magnitude:.3g}. Add: {flags}"
    )
    return replace(report, overflow=overflow, findings=[*report.findings, finding])


def compare(
    source: Source,
    options: Options | None = None,
    *,
    engine: str | os.PathLike[str] | None = None,
    inputs: Batches = (),
    batches: int = 2,
    seed: int = 0,
    atol: Mapping[str, float] | None = None,
    rtol: Mapping[str, float] | None = None,
    per_site: bool = False,
    path: ExecutionPath = "auto",
    cpu: bool = False,
) -> Comparison:
    """`atol` and `rtol` are by output name; the name "" stands for all others.

    Without `inputs`, `batches` are drawn at random, at the opt, min and max shapes in turn.
    """
    options, model = options or Options(), load_model(source)
    atol, rtol = atol or {}, rtol or {}
    _check_tolerances(model, atol, rtol)
    if engine is not None and cpu:
        raise FancyError("An engine runs only on the GPU. Leave out --cpu or --engine.")
    with ExitStack() as runners:
        ours: Runner | None = None
        if engine is not None:
            ours = runners.enter_context(load_engine(Path(engine)))
            options = _as_built(options, Path(engine), ours)
        case = prepare(model, options, inputs, batches, seed)
        result = rewrite(model, case.options)
        on_cpu = _why_on_cpu(cpu, path)
        ours = ours or runners.enter_context(_load_ours(case, result, on_cpu, path))
        results = _run(case, result, ours, not on_cpu)
    reference = _arrays(results, ORIGINAL)
    tolerances = _tolerances(reference, result.precision, not on_cpu, atol, rtol)
    passed, outputs = _judge(results, tolerances)
    report = Comparison(
        passed=passed,
        path=ours.path,
        precision=result.precision,
        plugin_nodes=None if engine else result.plugin_nodes,
        batches=len(case.feeds),
        outputs=outputs,
        sites=[],
        suspect=None,
        overflow=None,
        findings=_blame(outputs, result.precision),
        warnings=_weak_oracles(model, reference) + _worse_than_plain(outputs),
        notes=[*ours.notes, *case.notes],
        results=results,
    )
    if per_site:
        report = _with_sites(report, case, result, not on_cpu)
    if result.narrowed and not report.passed:
        report = _with_overflow(report, case, result)
    return report
