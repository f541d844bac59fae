"""Compares a rewritten model, and a baseline without plugins, with the original in ONNX Runtime."""

import os
import platform
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import polygraphy

from trt_fancy.comparison import findings
from trt_fancy.comparison.case import Batches, prepare, shapes_text
from trt_fancy.comparison.criteria import ByOutput, Criteria
from trt_fancy.comparison.keeping import Search, SearchResult
from trt_fancy.comparison.metrics import measure
from trt_fancy.comparison.report import Comparison, OutputReport
from trt_fancy.comparison.runs import OURS, Runs
from trt_fancy.graph.files.io import Source, load_model
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import rewrite
from trt_fancy_plugins import __version__, load
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.io.tensors import Precision
from trt_fancy_plugins.runtime.runner import Runner
from trt_fancy_plugins.saved.reading import ExecutionPath, read_saved
from trt_fancy_plugins.trt.flavour import flavour

Progress = Callable[[int], None]


def _why_on_cpu(cpu: bool, path: ExecutionPath = "auto") -> str | None:
    reason = "--cpu was given" if cpu else driver.why_no_gpu() and "There is no GPU"
    if reason and path != "auto":
        error = FancyError if cpu else MachineError
        raise error(f"{reason}, and --path {path} needs one. Leave it out.")
    return reason


def _as_built(options: Options, engine: Path, path: ExecutionPath, runner: Runner) -> Options:
    """Returns `options` with the precision and the shapes that the engine was built for."""
    if manifest := read_saved(engine, path).manifest:
        options = replace(options, precision=manifest.precision)
        if manifest.kernels and options.sites == "auto":  # so that each of its kernels is checked
            options = replace(options, sites="all")
        if manifest.tf32:
            runner.notes.append(
                "The engine was built with TF32, which FP32 tolerances do not allow for."
            )
    return replace(options, shapes=runner.interface.profile)


def _versions(on_gpu: bool) -> dict[str, str]:
    versions = {"trt-fancy": __version__, "Python": platform.python_version()}
    versions |= {
        module.__name__: module.__version__ for module in (np, onnx, onnxruntime, polygraphy)
    }
    if on_gpu:
        versions |= {"TensorRT": flavour().label, "GPU": driver.current_gpu().name}
    return versions


def _judge(runs: Runs, precision: Precision, ours: Runner) -> Comparison:
    case, on_gpu = runs.case, not runs.why_on_cpu
    got, plain = runs.outputs(OURS) or {}, runs.outputs(runs.baseline)
    outputs = [
        OutputReport(
            name,
            tolerance,
            ours=measure(got[name], case.reference[name], tolerance),
            plain=measure(plain[name], case.reference[name], tolerance) if plain else None,
        )
        for name, tolerance in case.tolerances(precision, on_gpu).items()
    ]
    notes, warnings = findings.nearly_zero(case, outputs)
    for output in (output for output in outputs if output.ours.passed):
        warnings += findings.doubts(output, runs.baseline, not on_gpu and precision == "fp32")
    return Comparison(
        passed=all(o.ours.passed for o in outputs) and not any(s.wrong for s in runs.sites),
        path=ours.path,
        precision=precision,
        plugin_nodes=runs.result.plugin_nodes,
        batches=len(case.feeds),
        outputs=outputs,
        sites=runs.sites,
        suspect=None,
        overflow=None,
        findings=[],
        warnings=findings.weak_reference(case) + warnings,
        notes=[*ours.notes, *case.notes, *runs.notes, *findings.widened(case, outputs), *notes],
        results=runs.results,
        baseline=runs.baseline,
        on_gpu=on_gpu,
        seed=case.seed,
        shapes=list(dict.fromkeys(map(shapes_text, case.feeds))),
        versions=_versions(on_gpu),
    )


def _check_request(options: Options, has_engine: bool, cpu: bool) -> None:
    if has_engine and cpu:
        raise FancyError("An engine runs only on the GPU. Leave out --cpu or --engine.")
    if has_engine and options.searches:
        raise FancyError("An engine's precision is fixed. Leave out --keep-fp32 auto or --engine.")
    if options.searches and options.precision == "fp32":
        raise FancyError("--keep-fp32 auto goes with --precision fp16 or bf16. Add one of them.")


def find_keep_fp32(
    source: Source,
    options: Options,
    *,
    inputs: Batches = (),
    cpu: bool = False,
    progress: Progress | None = None,
    **tolerances: ByOutput,
) -> SearchResult:
    """Searches for a small set of nodes to keep in FP32, so that `compare` passes.

    Args:
        source: An ONNX file, or a model.
        options: How to rewrite it, with a 16-bit precision. Nodes that it keeps stay kept.
        inputs: Batches of real data, as arrays by input name. Without any, they are random.
        cpu: Do not confirm the result on the GPU. The search itself always runs on the CPU.
        progress: Gets the number of trials after each.
        tolerances: Any of `compare`'s `atol`, `rtol`, `min_cosine`, `min_top1` and `min_share`.
    """
    _check_request(replace(options, keep_fp32="auto"), has_engine=False, cpu=cpu)
    model = load_model(source)
    criteria = Criteria.of([value.name for value in model.graph.output], **tolerances)
    case = prepare(model, options, criteria, inputs, count=3, seed=0)
    return Search.of(case, rewrite(model, case.options)).run(not _why_on_cpu(cpu), progress)


def compare(
    source: Source,
    options: Options | None = None,
    *,
    engine: str | os.PathLike[str] | None = None,
    inputs: Batches = (),
    batches: int = 3,
    seed: int = 0,
    atol: ByOutput = None,
    rtol: ByOutput = None,
    per_site: bool = False,
    path: ExecutionPath = "auto",
    cpu: bool = False,
    min_cosine: ByOutput = None,
    min_top1: ByOutput = None,
    min_share: ByOutput = None,
    progress: Progress | None = None,
    trace_seconds: float = 120,
) -> Comparison:
    """Checks a rewritten model, or an engine, against the original in ONNX Runtime.

    A tolerance is one number, or a dict by output name in which "" stands for all others.

    Args:
        source: The original: an ONNX file, or a model.
        options: How to rewrite it. With "auto" in `keep_fp32`, `find_keep_fp32` runs first.
        engine: An engine file to check, instead of building one. Its staged program, if it has
            one, runs in its place.
        inputs: Batches of data, as arrays by input name.
        batches: Without `inputs`, how many to draw, at the opt, min and max shapes in turn.
        seed: The seed to draw them from.
        atol: The absolute tolerance.
        rtol: The relative tolerance.
        per_site: Check every plugin on every batch, and list each one's error.
        path: Whether to run as one engine or staged.
        cpu: Run in ONNX Runtime, even if there is a GPU.
        min_cosine: Accept an output whose cosine similarity is at least this.
        min_top1: Accept an output if at least this share of its rows has the same largest entry.
        min_share: Accept an output if at least this share of its elements is within tolerance.
        progress: Gets the number of trials after each, during a search.
        trace_seconds: For about how long to follow a failure back to its cause.
    """
    options, model = options or Options(), load_model(source)
    accepting = {"min_cosine": min_cosine, "min_top1": min_top1, "min_share": min_share}
    criteria = Criteria.of([v.name for v in model.graph.output], atol=atol, rtol=rtol, **accepting)
    _check_request(options, engine is not None, cpu)
    with ExitStack() as runners:
        built = None if engine is None else runners.enter_context(load(engine, path, check=False))
        if engine is not None and built:
            options = _as_built(options, Path(engine), path, built)
        why_on_cpu = _why_on_cpu(cpu, path)
        case = prepare(model, options, criteria, inputs, batches, seed)
        result, found = rewrite(model, case.options), None
        precision = result.precision
        if options.searches:
            found = Search.of(case, result).run(not why_on_cpu, progress)
            case = replace(case, options=replace(case.options, keep_fp32=found.keep))
            result = rewrite(model, case.options) if found.nodes else result
        runs = Runs(case, result, why_on_cpu)
        ours = built or runners.enter_context(runs.load(path))
        runs.check_plugins(per_site)
        runs.run_ours(ours)
    runs.run_baseline(is_ours=not (built or result.plugin_nodes or result.replaced))
    report = replace(_judge(runs, precision, ours), search=found)
    report = replace(report, plugin_nodes=None) if built else report
    return findings.explained(report, runs, trace_seconds)
