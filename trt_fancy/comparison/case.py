"""What every run of a comparison shares: the model, the data, and the reference's answers."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import ModelProto

from trt_fancy.comparison.criteria import Criteria, Outputs
from trt_fancy.comparison.doubles import without_float64
from trt_fancy.comparison.levels import rounded_outputs
from trt_fancy.comparison.metrics import Tolerance
from trt_fancy.comparison.nudging import needed_shares, nudged_copies
from trt_fancy.engine.build import build_engine
from trt_fancy.execution.portable import PortableRunner
from trt_fancy.execution.rounding import NARROW
from trt_fancy.graph import walk
from trt_fancy.graph.inline import Inliner, without_plugins
from trt_fancy.graph.scope import Graph
from trt_fancy.inputs.feeds import copied, index_limits
from trt_fancy.inputs.seeded import random_feeds
from trt_fancy.options import Options, with_shapes_of
from trt_fancy.rewriting.precision.doubles import without_float64_ends
from trt_fancy.rewriting.prepare import prepare as prepare_for_rewrite
from trt_fancy.rewriting.rewrite import Rewrite, plain_model, rewrite
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds, Interface, without_bf16
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import Precision
from trt_fancy_plugins.runtime.gpu import GpuRunner
from trt_fancy_plugins.runtime.runner import Runner

_log = logging.getLogger(__name__)
_NOT_IN_ONNX_RUNTIME = ("bfloat16",)

Batches = Sequence[Mapping[str, np.ndarray]]


def as_reference(model: ModelProto, profile: Profile) -> Runner:
    return PortableRunner(model, profile, _NOT_IN_ONNX_RUNTIME)


def on_cpu(model: ModelProto, profile: Profile) -> Runner:
    """With the types of an engine: no FP64, and 16-bit values that are really rounded."""
    return PortableRunner(without_float64(model), profile, NARROW)


def in_tensorrt(model: ModelProto, profile: Profile, options: Options | None = None) -> Runner:
    return GpuRunner(build_engine(without_float64_ends(model), profile, options).plan)


def run_on(runner: Runner, batch: Feeds, patience: float = 600) -> Feeds:
    """With no warning about types, and no BF16 in the result. On the CPU, a model with a Loop has
    `patience` seconds, since one that waits for a value to shrink never ends on an infinity."""
    if isinstance(runner, PortableRunner):
        runner.patience = patience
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
    original: ModelProto
    """The model as ONNX Runtime runs it for the reference."""
    interface: Interface
    feeds: list[Feeds]
    seed: int | None
    """None if the data is the user's."""
    reference: Outputs
    step_noise: dict[str, float]
    """In a quantised model, the relative tolerance that each output needs in any precision."""
    rounded: frozenset[str]
    """The integer outputs that are rounded floats, such as pixels."""
    notes: list[str]

    @property
    def profile(self) -> Profile:
        return self.interface.profile

    def tolerances(
        self, criteria: Criteria, precision: Precision, on_gpu: bool
    ) -> dict[str, Tolerance]:
        return criteria.tolerances(self.reference, self.step_noise, self.rounded, precision, on_gpu)

    def as_reference(self, model: ModelProto) -> Runner:
        return as_reference(model, self.profile)

    def on_cpu(self, model: ModelProto) -> Runner:
        return on_cpu(model, self.profile)

    def in_tensorrt(self, model: ModelProto) -> Runner:
        return in_tensorrt(model, self.profile)

    def baseline(self, result: Rewrite) -> ModelProto:
        """The same cast as `result`, without plugins."""
        if not result.plugin_nodes:
            return result.model
        if self.options.precision == "fp32" and self.original is not self.model:
            return without_plugins(self.original)
        return plain_model(self.model, self.options)


def open_reference(model: ModelProto, profile: Profile) -> tuple[ModelProto, Runner]:
    """The model itself if ONNX Runtime loads it, and otherwise with functions for what it lacks."""
    try:
        return model, as_reference(model, profile)
    except FancyError as error:
        _log.info("The reference needs a rewrite. %s", error)
    model = rewrite(model, Options(tuned=frozenset())).model
    return model, as_reference(model, profile)


def spelled_out(model: ModelProto) -> ModelProto:
    """A copy with the nodes that the rewrite sees: no calls, and no fused foreign operators."""
    model = walk.copy_of(model)
    prepare_for_rewrite(model)
    Inliner(Graph(model))
    return model


def _own_reading(original: ModelProto) -> list[str]:
    if not (plugins := walk.plugin_nodes(original)):
        return []
    return [
        f"The reference for {len(plugins)} node(s), first {walk.node_name(plugins[0])!r}, is "
        "trt-fancy's own reading of them: ONNX Runtime has no such operator. Check that reading "
        "against the framework that made the model."
    ]


def prepare(model: ModelProto, options: Options, inputs: Batches, batches: int, seed: int) -> Case:
    """Without `inputs`, draws `batches` from `seed`, at the opt, min and max shapes in turn."""
    given = copied(inputs)
    if not given and batches < 1:
        raise FancyError("There is nothing to compare. Give inputs, or one batch or more.")
    options = with_shapes_of(replace(options, tf32=False), model, given)
    original, runner = open_reference(model, options.profile(model))
    with runner:
        interface, limits = runner.interface, {} if given else index_limits(spelled_out(model))
        batches_fed = given or [
            random_feeds(interface, seed + i, limits, ("opt", "min", "max")[i % 3])
            for i in range(batches)
        ]
        conformed = [interface.conform(batch) for batch in batches_fed]
        feeds = [batch for batch, _ in conformed]
        reference = outputs_of(runner, feeds)
    nudged = [
        outputs_of(as_reference(copy, interface.profile), feeds) for copy in nudged_copies(original)
    ]
    conversions = dict.fromkeys(note for _, own in conformed for note in own)
    return Case(
        model=model,
        options=options,
        original=original,
        interface=interface,
        feeds=feeds,
        seed=None if given else seed,
        reference=reference,
        step_noise=needed_shares(reference, nudged),
        rounded=rounded_outputs(original, reference),
        notes=[*conversions, *_own_reading(original)],
    )
