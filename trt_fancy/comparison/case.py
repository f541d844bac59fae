"""What every run of a comparison shares: the model, the data, and the reference's answers."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import ModelProto

from trt_fancy.comparison.criteria import Criteria, Outputs
from trt_fancy.comparison.levels import rounded_outputs
from trt_fancy.comparison.metrics import Tolerance, default_tolerance
from trt_fancy.comparison.perturbation import quantisation_tolerances
from trt_fancy.engine.build import build_engine
from trt_fancy.execution.portable import PortableRunner
from trt_fancy.execution.rounding import without_float64
from trt_fancy.graph import walk
from trt_fancy.graph.inline import Inliner, without_plugins
from trt_fancy.graph.scope import Graph
from trt_fancy.inputs.feeds import copied, index_limits
from trt_fancy.inputs.seeded import random_feeds
from trt_fancy.options import Options, with_shapes_of
from trt_fancy.rewriting.precision.io_types import with_engine_io
from trt_fancy.rewriting.precision.operators import HALF_TYPES
from trt_fancy.rewriting.rewrite import Rewrite, decomposed, for_onnx_runtime, plain_model
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds, Interface, without_bf16
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import Precision, shape_text
from trt_fancy_plugins.runtime.gpu import GpuRunner
from trt_fancy_plugins.runtime.runner import Runner

_log = logging.getLogger(__name__)

Batches = Sequence[Mapping[str, np.ndarray]]


def shapes_of(batch: Feeds) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in batch.items()}


def shapes_text(batch: Feeds) -> str:
    return ", ".join(f"{name}:{shape_text(array.shape)}" for name, array in batch.items())


def as_reference(model: ModelProto, profile: Profile) -> Runner:
    return PortableRunner(model, profile, ["bfloat16"])  # ONNX Runtime has no kernels for it


def on_cpu(model: ModelProto, profile: Profile) -> Runner:
    """Loads the model with an engine's types: no FP64, and 16-bit tensors really rounded."""
    return PortableRunner(without_float64(model), profile, HALF_TYPES)


def in_tensorrt(model: ModelProto, profile: Profile, options: Options | None = None) -> Runner:
    return GpuRunner(build_engine(with_engine_io(model), profile, options).plan)


def run_on(runner: Runner, batch: Feeds, timeout: float = 600, limit: float | None = None) -> Feeds:
    """Runs a batch with no warning about types, and widens BF16 outputs. On the CPU, a Loop gets
    `timeout` seconds, since one that waits for a value to shrink never ends on an infinity.
    `limit` holds for any model."""
    if isinstance(runner, PortableRunner):
        runner.loop_timeout, runner.time_limit = timeout, limit
    outputs = runner.infer(runner.interface.conform(batch)[0])
    return {name: without_bf16(array) for name, array in outputs.items()}


def outputs_of(runner: Runner, feeds: Sequence[Feeds]) -> Outputs:
    """Runs every batch, and closes `runner`."""
    with runner:
        runs = [run_on(runner, batch) for batch in feeds]
    return {name: [run[name] for run in runs] for name in runs[0]}


@dataclass(frozen=True)
class Case:
    model: ModelProto
    options: Options
    criteria: Criteria
    original: ModelProto
    """The model as ONNX Runtime runs it for the reference."""
    interface: Interface
    feeds: list[Feeds]
    seed: int | None
    """None if the data is the user's."""
    reference: Outputs
    quantisation_rtol: dict[str, float]
    """In a quantised model, the relative tolerance that each output needs in any precision."""
    rounded: frozenset[str]
    """The integer outputs that are rounded floats, such as pixels."""
    notes: list[str]

    @property
    def profile(self) -> Profile:
        return self.interface.profile

    def tolerances(self, precision: Precision, on_gpu: bool) -> dict[str, Tolerance]:
        """Returns each output's default tolerance, with the user's criteria laid over it."""
        chosen = {}
        for name, arrays in self.reference.items():
            given, least = self.criteria.for_output(name), self.quantisation_rtol.get(name, 0)
            is_rounded = name in self.rounded
            if "atol" in given or "rtol" in given:  # then their formula is the whole rule
                given, is_rounded = given | {"part": 0, "column": 0}, False
            default = default_tolerance(arrays, precision, on_gpu, least, is_rounded)
            chosen[name] = replace(default, **given)
        return chosen

    def baseline(self, result: Rewrite) -> ModelProto:
        """Returns the model with the same cast as `result`, and with no site replaced."""
        if not (result.plugin_nodes or result.replaced):
            return result.model
        if self.options.precision == "fp32" and self.original is not self.model:
            return without_plugins(self.original)
        return plain_model(self.model, self.options)


def open_reference(model: ModelProto, profile: Profile) -> tuple[ModelProto, Runner]:
    """Loads the model in ONNX Runtime, with functions for any operators that it lacks."""
    try:
        return model, as_reference(model, profile)
    except FancyError as error:
        _log.info("The reference needs a rewrite. %s", error)
    model = for_onnx_runtime(model)
    return model, as_reference(model, profile)


def expanded(model: ModelProto) -> Graph:
    """Returns a copy with the nodes that a rewrite sees: no calls or fused foreign operators."""
    Inliner(graph := decomposed(model))
    return graph


def _notes_on_foreign_nodes(original: ModelProto) -> list[str]:
    if not (plugins := walk.plugin_nodes(original)):
        return []
    return [
        f"The reference for {len(plugins)} node(s), first {walk.node_name(plugins[0])!r}, is "
        "trt-fancy's own reading of them: ONNX Runtime has no such operator. Check that reading "
        "against the framework that made the model."
    ]


def prepare(
    model: ModelProto, options: Options, criteria: Criteria, inputs: Batches, count: int, seed: int
) -> Case:
    """Runs the reference on `inputs`, or on `count` batches at the opt, min and max shapes."""
    given = copied(inputs)
    if not given and count < 1:
        raise FancyError("There is nothing to compare. Give inputs, or one batch or more.")
    options = with_shapes_of(replace(options.without_search(), tf32=False), model, given)
    original, runner = open_reference(model, options.profile(model))
    with runner:
        interface, limits = runner.interface, {} if given else index_limits(expanded(model).model)
        batches = given or [
            random_feeds(interface, seed + i, limits, ("opt", "min", "max")[i % 3])
            for i in range(count)
        ]
        conformed = [interface.conform(batch) for batch in batches]
        feeds = [batch for batch, _ in conformed]
        reference = outputs_of(runner, feeds)
    criteria.check(reference)
    conversions = dict.fromkeys(note for _, notes in conformed for note in notes)

    def run(copy: ModelProto) -> Outputs:
        return outputs_of(as_reference(copy, interface.profile), feeds)

    return Case(
        model=model,
        options=options,
        criteria=criteria,
        original=original,
        interface=interface,
        feeds=feeds,
        seed=None if given else seed,
        reference=reference,
        quantisation_rtol=quantisation_tolerances(original, reference, run),
        rounded=rounded_outputs(original, reference),
        notes=[*conversions, *_notes_on_foreign_nodes(original)],
    )
