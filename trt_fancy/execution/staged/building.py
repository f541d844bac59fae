"""Builds the pieces of a partition, which makes it a program. TensorRT-RTX needs no GPU."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from onnx import ModelProto

from trt_fancy.engine.build import Progress, build_engine
from trt_fancy.execution.staged.partition import Piece, partition
from trt_fancy.execution.staged.widening import with_formats
from trt_fancy.graph import walk
from trt_fancy.inputs.interface import interface_of
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy.options import Options
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.io.profiles import Profile, ShapeRange
from trt_fancy_plugins.saved.program import EngineStage, PluginStage, Program, Stage
from trt_fancy_plugins.trt.flavour import flavour
from trt_fancy_plugins.trt.layers import Layer

_MAX_BUILDERS = 8


@dataclass(frozen=True)
class Staged:
    """A staged program, with what it launches and what the user should know of it."""

    program: Program
    layers: list[Layer]
    notes: list[str]


def _fitted(profile: Profile, model: ModelProto) -> Profile:
    """The profile with the axis that `with_formats` may have added to the model's inputs."""
    ranks = {name: len(info.sizes) for name, info in model_inputs(model).items()}

    def fitted(part: Profile) -> Profile:
        shapes = {n: ShapeRange(*((*s, 1)[:rank] for s in part[n])) for n, rank in ranks.items()}
        return Profile(shapes, part.contents)

    return Profile.around([fitted(part) for part in profile.each])


def _on_this_gpu() -> Callable[[], AbstractContextManager[object]]:
    """A context in which a new thread builds on the current GPU, and not on GPU 0."""
    if driver.why_no_gpu():
        return nullcontext
    index = driver.current_gpu().index
    return lambda: driver.on_device(index)


def _workspace(options: Options) -> float:
    """Unless it is given, TensorRT takes the GPU's whole memory for its limit."""
    if options.builder.workspace is not None:
        return options.builder.workspace
    if driver.why_no_gpu():
        return math.inf
    return int(driver.call("cuDeviceTotalMem", driver.current_gpu().index))


def _notes(model: ModelProto, program: Program) -> list[str]:
    notes = []
    if inner := len(walk.plugin_nodes(model)) - sum(map(walk.is_plugin, model.graph.node)):
        notes.append(
            f"{inner} plugin node(s) inside loops or branches run on TensorRT's own kernels."
        )
    if length := program.data_length:
        notes.append(
            f"The data decides the length {length.name!r}. The program takes {length.low:,} to "
            f"{length.high:,}."
        )
    return notes


def build_program(
    model: ModelProto,
    profile: Profile,
    options: Options | None = None,
    progress: Progress | None = None,
) -> Staged:
    """Each stage is built once, for all the shapes of `profile`."""
    cut = partition(model, profile, flavour().has_half_hwc, _workspace(options or Options()))
    on_this_gpu = _on_this_gpu()

    def build(stage: Piece | PluginStage) -> tuple[Stage, list[Layer]]:
        if isinstance(stage, PluginStage):
            return stage, [Layer(stage.name, "plugin", [stage.name])]
        piece = with_formats(stage.model, cut.formats)
        with on_this_gpu():
            built = build_engine(piece, _fitted(stage.profile, piece), options, cut.formats)
        return EngineStage(built.plan, stage.inputs, stage.outputs), built.layers or []

    # Builders that time their kernels would disturb each other.
    cores = len(os.sched_getaffinity(0))
    pool = ThreadPoolExecutor(1 if flavour().caches_at_build else min(_MAX_BUILDERS, cores))
    made = []
    try:
        for done, result in enumerate(pool.map(build, cut.stages), 1):
            made.append(result)
            if progress:
                progress("Stages", done, len(cut.stages))
    finally:
        pool.shutdown(cancel_futures=True)
    interface = interface_of(model, profile)
    outputs = {
        name: replace(info, shape=tuple(n if isinstance(n, int) else None for n in last.shape))
        if (last := cut.tensors.get(name))
        else info
        for name, info in interface.outputs.items()
    }
    program = Program(
        replace(interface, outputs=outputs),
        [stage for stage, _ in made],
        cut.tensors,
        {name: value.tobytes() for name, value in cut.constants.items()},
        cut.data_length,
    )
    return Staged(
        program, [layer for _, layers in made for layer in layers], _notes(model, program)
    )
