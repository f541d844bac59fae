"""Compares ours, and plain TensorRT, with the original model in ONNX Runtime, through
Polygraphy."""

import os
import shlex
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto
from polygraphy.comparator import Comparator

from trt_fancy.comparison import locate, metrics
from trt_fancy.comparison.adapter import PolygraphyRunner, quiet
from trt_fancy.comparison.metrics import Metrics, Tolerance
from trt_fancy.engine.build import build_engine
from trt_fancy.engine.manifest import read_manifest
from trt_fancy.execution.load import ExecutionPath, load_engine, load_rewritten
from trt_fancy.execution.portable import PortableRunner
from trt_fancy.execution.runner import Runner
from trt_fancy.execution.single import EngineRunner
from trt_fancy.graph import walk
from trt_fancy.graph.dtypes import Precision
from trt_fancy.graph.io import Source, load_model
from trt_fancy.inputs.feeds import index_limits, random_feeds
from trt_fancy.inputs.interface import Interface
from trt_fancy.inputs.shapes import Profile, resolve_profile
from trt_fancy.options import Options, with_shapes_of
from trt_fancy.rewriting.rewrite import plain_model, rewrite
from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver

ORIGINAL, OURS, PLAIN = "original", "trt-fancy", "plain TensorRT"
_RANDOM = ("RandomNormal", "RandomUniform", "Bernoulli", "Multinomial")


@dataclass(frozen=True)
class OutputReport:
    name: str
    tolerance: Tolerance
    ours: Metrics
    plain: Metrics | None


@dataclass(frozen=True)
class Comparison:
    passed: bool
    path: str
    precision: Precision
    plugin_nodes: int | None
    """None for a ready-made engine."""
    batches: int
    outputs: list[OutputReport]
    sites: list[locate.SiteError]
    suspect: str | None
    overflow: locate.Overflow | None
    findings: list[str]
    warnings: list[str]
    notes: list[str]
    results: Any = field(repr=False)
    """Polygraphy's RunResults."""

    def save_results(self, path: str | os.PathLike[str]) -> None:
        """In Polygraphy's format, for `polygraphy run --load-outputs`."""
        with quiet():
            files.write_file(Path(path), self.results.to_json().encode())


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


def _plain_runner(model: ModelProto, options: Options, profile: Profile) -> Runner:
    return EngineRunner(build_engine(plain_model(model, options), profile).plan)


def compare(
    source: Source,
    options: Options | None = None,
    *,
    engine: str | os.PathLike[str] | None = None,
    inputs: Sequence[Mapping[str, np.ndarray]] = (),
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
    options, model = replace(options or Options(), tf32=False), load_model(source)
    atol, rtol = atol or {}, rtol or {}
    known = [value.name for value in model.graph.output]
    if unknown := [name for name in (*atol, *rtol) if name and name not in known]:
        raise FancyError(
            f"There is no output {unknown[0]!r} to set a tolerance for. Outputs: "
            f"{', '.join(map(repr, known))}."
        )
    if not all(0 <= value < np.inf for value in (*atol.values(), *rtol.values())):
        raise FancyError("A tolerance must be a finite number, 0 or more.")
    given = [{name: np.asarray(array) for name, array in batch.items()} for batch in inputs]
    notes: list[str] = []

    ours: Runner | None = None
    if engine is not None:
        if cpu:
            raise FancyError("An engine runs only on the GPU. Leave out --cpu or --engine.")
        ours = load_engine(Path(engine))
        if manifest := read_manifest(Path(engine), None):
            options = replace(options, precision=manifest.precision)
            notes += [
                "The engine was built with TF32, which FP32 tolerances do not allow for."
            ] * manifest.tf32
        options = replace(options, shapes=ours.interface.profile)
    try:
        options = with_shapes_of(options, model, given)
        profile = resolve_profile(model, options.shapes)
        result = rewrite(model, options)
        # ONNX Runtime cannot run imported or bare plugin nodes until they have their functions.
        original = rewrite(model, Options(tuned=frozenset())).model
        interface = Interface.of(original, profile)
        if not given:
            limits = index_limits(model)
            given = [
                random_feeds(interface, seed + i, limits, ("opt", "min", "max")[i % 3])
                for i in range(batches)
            ]
        conformed = [interface.conform(batch) for batch in given]
        feeds = [batch for batch, _ in conformed]
        notes += dict.fromkeys(note for _, own in conformed for note in own)

        no_gpu = "--cpu was given" if cpu else driver.why_no_gpu() and "There is no GPU"
        if no_gpu and path != "auto":
            raise (FancyError if cpu else MachineError)(
                f"{no_gpu}, and --path {path} needs one. Leave it out."
            )
        if no_gpu:
            if result.precision == "bf16":
                raise FancyError(
                    f"{no_gpu}, and ONNX Runtime has no BF16 on the CPU. "
                    "Compare on a GPU, or in fp16."
                )
            ours = PortableRunner(result.model, profile)
            ours.notes += [
                f"{no_gpu}: this tests the graph surgery and the cast, not the kernels.",
                *result.notes,
            ]
        elif ours is None:
            ours = load_rewritten(result, profile, path=path)
        if missing := [name for name in known if name not in ours.interface.outputs]:
            raise FancyError(
                f"The engine has no output {missing[0]!r}, so it was not built from this model."
            )
        loaders: dict[str, Callable[[], Runner]] = {
            ORIGINAL: partial(PortableRunner, original, profile),
            OURS: partial(lambda runner: runner, ours),
        }
        if not no_gpu:
            loaders[PLAIN] = partial(_plain_runner, model, options, profile)
        with quiet():
            results = Comparator.run(
                [PolygraphyRunner(load, name, interface) for name, load in loaders.items()], feeds
            )
    finally:
        if ours:
            ours.close()

    arrays = {who: {name: [run[name] for run in results[who]] for name in known} for who in loaders}
    tolerances = _tolerances(arrays[ORIGINAL], result.precision, not no_gpu, atol, rtol)

    def measured(who: str, name: str) -> Metrics:
        return metrics.measure(arrays[who][name], arrays[ORIGINAL][name], tolerances[name])

    def verdicts(got: Any, true: Any) -> dict[str, bool]:
        return OrderedDict(
            (n, metrics.measure([got[n]], [true[n]], tolerances[n]).passed) for n in known
        )

    with quiet(), np.errstate(all="ignore"):
        passed = bool(
            Comparator.compare_accuracy(results, comparisons=[(1, 0)], compare_func=verdicts)
        )
    outputs = [
        OutputReport(n, tolerances[n], measured(OURS, n), None if no_gpu else measured(PLAIN, n))
        for n in known
    ]

    findings = _blame(outputs, result.precision)
    sites = locate.check_sites(original, result, profile, feeds, not no_gpu) if per_site else []
    suspect = locate.first_suspect(sites, result)
    if suspect:
        findings = [*(f for f in findings if "--per-site" not in f), suspect[1]]
    if any(site.kernel_error and site.kernel_error > 1 for site in sites):
        passed = False
    if per_site and not sites:
        notes.append("There are no plugin sites to check. Add --sites all.")
    # ONNX Runtime's CPU kernels compute FP16 graphs in FP32, so there an overflow must
    # be looked for.
    overflow = None
    if result.narrowed and (per_site or no_gpu or not passed):
        overflow = locate.find_overflow(original, result, profile, feeds)
    if overflow:
        flags = " ".join(f"--keep-fp32 {shlex.quote(name)}" for name in overflow.keep)
        findings.append(
            f"{result.precision.upper()} overflows at {overflow.node!r}, where values reach "
            f"{overflow.magnitude:.3g}. Add: {flags}"
        )
        passed = passed and not no_gpu
    return Comparison(
        passed,
        ours.path,
        result.precision,
        None if engine else result.plugin_nodes,
        len(feeds),
        outputs,
        sites,
        suspect[0] if suspect else None,
        overflow,
        findings,
        _weak_oracles(model, arrays[ORIGINAL]) + _worse_than_plain(outputs),
        [*ours.notes, *notes],
        results,
    )
