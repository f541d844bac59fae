"""ONNX file in, engine file out."""

import os
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from onnx import ModelProto

from trt_fancy.checking.checked import checked
from trt_fancy.checking.checker import Candidate, CheckingGpu
from trt_fancy.checking.report import Check
from trt_fancy.comparison.case import Batches
from trt_fancy.conversion.choice import choose
from trt_fancy.conversion.verdict import Choice
from trt_fancy.engine import settings
from trt_fancy.engine.build import Built, Progress, build_notes
from trt_fancy.engine.kernels import kernels_of
from trt_fancy.graph.files.filetypes import refuse_overwriting
from trt_fancy.graph.files.io import Source, data_files, load_model
from trt_fancy.inputs.feeds import copied
from trt_fancy.inputs.interface import interface_of
from trt_fancy.options import Options, with_shapes_of
from trt_fancy.rewriting.rewrite import Rewrite
from trt_fancy.rows.proof import why_not_batched
from trt_fancy_plugins import files
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.compiler import compile_for
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import Precision
from trt_fancy_plugins.runtime.loading import on_gpu
from trt_fancy_plugins.saved.answer import Checked
from trt_fancy_plugins.saved.manifest import (
    BATCHING_PROOF,
    Manifest,
    companion_path,
    files_of,
    kernel_sources,
)
from trt_fancy_plugins.saved.program import Program
from trt_fancy_plugins.saved.reading import ExecutionPath, check_path
from trt_fancy_plugins.saved.runnable import Runnable
from trt_fancy_plugins.saved.writing import write_engine
from trt_fancy_plugins.trt.flavour import flavour, tf32_overridden


@dataclass(frozen=True)
class Conversion:
    """The model that was built, its engine, and the description saved beside that."""

    rewrite: Rewrite
    built: Built
    """The engine. Beside a program, it is the best that needs no Python."""
    manifest: Manifest
    choice: Choice | None = None
    """None if nothing was timed or decided."""
    program: Path | None = None
    """The staged program, if one was written. `load` then runs that."""
    check: Check | None = None
    """How it fared beside the original. None if the check was switched off."""
    plain: Built | None = field(default=None, repr=False)
    """Plain TensorRT's engine, if `auto` timed it."""
    no_python: Built | None = field(default=None, repr=False)
    """The fastest engine that needs no Python, if `auto` timed the candidates."""


Made = tuple[Conversion, Runnable, Runnable | None]
"""The report, the engine and perhaps the program, with nothing written yet."""


def _with_kernels(work: Program | bytes, manifest: Manifest, options: Options) -> Runnable:
    gpu = None if driver.why_no_gpu() else driver.current_gpu()
    targets = settings.architectures(options.builder, gpu)
    return Runnable(work, manifest, compile_for(kernel_sources(manifest.kernels), targets))


def _made(
    model: ModelProto,
    options: Options,
    progress: Progress | None,
    timed: bool,
    path: ExecutionPath,
    given: list[Feeds],
    choices: dict[Precision, Choice | None],
) -> Candidate[Made]:
    """`choices` keeps the first for each precision, so that a repair does not search again."""
    profile, earlier = options.profile(model), choices.get(options.precision)
    chosen = choose(
        model, options, profile, progress, path, timed, earlier, next(iter(given), None)
    )
    result, built, staged = chosen.rewrite, chosen.built, chosen.staged
    choices.setdefault(options.precision, chosen.choice)
    result = replace(result, notes=[*result.notes, *build_notes(result, built)])
    interface = replace(interface_of(result.model, profile), outputs=built.outputs)
    kernels = kernels_of(result.model, profile)
    manifest = Manifest(
        digest=files.digest(built.plan),
        tensorrt=flavour().label,
        precision=result.precision,
        tf32=options.tf32,
        interface=interface,
        kernels=kernels if built.plugin_layers or not staged else [],
        tf32_override=tf32_overridden(),
        why_not_batched=why_not_batched(result.model, profile),
        batching_proof=BATCHING_PROOF,
        layers=built.layers,
        gpus=built.gpus,
        builder=built.settings,
    )
    program = None
    if staged:
        described = replace(manifest, kernels=kernels, layers=staged.layers)
        program = _with_kernels(replace(staged.program, interface=interface), described, options)
    engine = _with_kernels(built.plan, manifest, options)
    runners = [partial(on_gpu, saved) for saved in (engine, program) if saved]
    done = Conversion(
        result, built, manifest, chosen.choice, plain=chosen.plain, no_python=chosen.no_python
    )
    return Candidate((done, engine, program), result, runners)


def _recorded(saved: Runnable, record: Checked | None) -> Runnable:
    assert saved.manifest
    return replace(saved, manifest=replace(saved.manifest, checked=record))


def converted(
    model: ModelProto,
    options: Options,
    progress: Progress | None = None,
    timed: bool = True,
    path: ExecutionPath = "auto",
    inputs: Batches = (),
    check: bool = True,
) -> Made:
    check_path(path)
    given = copied(inputs)
    make = partial(_made, model, progress=progress, timed=timed, path=path, given=given, choices={})
    if not check:
        return make(with_shapes_of(options, model, given)).product
    outcome = checked(model, options, given, make, CheckingGpu.current(options))
    (done, engine, program), record = outcome.product, outcome.record
    done = replace(done, check=outcome.check)
    return done, _recorded(engine, record), program and _recorded(program, record)


def convert(
    source: Source,
    output: str | os.PathLike[str],
    options: Options | None = None,
    progress: Progress | None = None,
    timed: bool = True,
    path: ExecutionPath = "auto",
    *,
    inputs: Batches = (),
    check: bool = True,
) -> Conversion:
    """Writes a plain TensorRT plan to `output`, and its description to `output`.json.

    A staged program goes to `output`.program, and the kernels of plugin layers to `output`.kernels.

    Args:
        source: An ONNX model, or its path.
        output: The engine's path.
        options: How to rewrite and build it.
        progress: Called during a build with a phase's name, the steps done and the steps in all.
        timed: Where the machine can, choose the sites of `auto` from a profile of the plain engine,
            and time the candidates. Plugins stay only if they are at least 3% faster.
        path: Whether plugins run in one "engine" or "staged". "auto" writes a staged program
            where this TensorRT cannot host plugins, or their engine fails its trial or is slower.
        inputs: Batches of real data for the check, as arrays by input name. By default, random.
        check: Run the result beside the original, and repair it if it is wrong. If nothing helps,
            WrongResult is raised and nothing is written.
    """
    options, output = options or Options(), Path(output)
    model = load_model(source)
    read = [
        *([Path(source)] if isinstance(source, str | os.PathLike) else []),
        *data_files(model),
    ]
    for file in files_of(output):
        refuse_overwriting(file, read)
    done, engine, program = converted(model, options, progress, timed, path, inputs, check)
    manifest = write_engine(output, engine, program)
    return replace(
        done, manifest=manifest, program=companion_path(output, "program") if program else None
    )
