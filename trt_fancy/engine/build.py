"""Builds a TensorRT plan from an ONNX model."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

from onnx import ModelProto

from trt_fancy.engine import forms, settings, support
from trt_fancy.engine.kernels import kernels_of
from trt_fancy.engine.network import (
    NotImported,
    add_profile,
    check_values_decide_shapes,
    fix_sizes,
    for_parser,
    new_builder,
    parse,
    unname_unequal_dimensions,
)
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import Rewrite
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.compiler import precompile
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import PRECISIONS, TensorInfo
from trt_fancy_plugins.saved.manifest import kernel_sources
from trt_fancy_plugins.trt import layers, log, signals
from trt_fancy_plugins.trt.flavour import flavour
from trt_fancy_plugins.trt.formats import DTYPES
from trt_fancy_plugins.trt.layers import Layer

Progress = Callable[[str, int, int], None]
"""Called with a phase's name, the steps done and the steps in all."""

_log = logging.getLogger(__name__)
_NOT_FOR_THAT_GPU = re.compile(r"Cannot compile (for target|operation .* for Turing)")


@dataclass(frozen=True)
class Built:
    """A serialized engine, and what is in it."""

    plan: bytes
    plugin_layers: int
    layer_types: dict[str, int]
    """How many layers have an output of each float type."""
    outputs: dict[str, TensorInfo]
    layers: list[Layer] | None = None
    """The kernels that it launches. None if TensorRT's list could not be read."""
    gpus: str = ""
    """The GPUs that it runs on, in words."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that the builder's config held."""
    unfit: dict[str, str] = field(default_factory=dict)
    """Why it cannot run at its "min", "opt" or "max" shapes. TensorRT only warns of that."""


def _monitor(progress: Progress | None, pending: Sized) -> Any:
    trt = flavour().module

    class Monitor(trt.IProgressMonitor):  # type: ignore[name-defined,misc]
        """Ends the build once signals are `pending`, or `progress` has been interrupted."""

        interrupted = False

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._totals: dict[str, int] = {}

        def _report(self, phase: str, done: int) -> bool:
            try:
                if progress:
                    progress(phase, done, self._totals.get(phase, 0))
            except KeyboardInterrupt:
                self.interrupted = True
            return not (self.interrupted or pending)

        def phase_start(self, phase: str, parent: str, steps: int) -> None:
            self._totals[phase] = steps
            self._report(phase, 0)

        def step_complete(self, phase: str, step: int) -> bool:
            return self._report(phase, step + 1)

        def phase_finish(self, phase: str) -> None:
            self._report(phase, self._totals.get(phase, 0))

    return Monitor()


def _count_layers(model: ModelProto, network: Any) -> tuple[int, dict[str, int]]:
    """The number of our plugin layers, and how many layers have an output of each float type."""
    kinds = flavour().module.LayerType
    # The parser has plugins of its own for some standard operators.
    ours = {node.name for node in walk.plugin_nodes(model)}
    found = ours & {layer.name for layer in network if layer.type == kinds.PLUGIN_V3}
    # It also drops a branch that it knows never runs.
    branches = (
        g for n in walk.all_nodes(model.graph) if n.op_type == "If" for g in walk.subgraphs(n)
    )
    if ours - found - {node.name for branch in branches for node in walk.all_nodes(branch)}:
        raise FancyError(
            f"The model has {len(ours)} plugin nodes, but TensorRT made {len(found)} plugin layers "
            "of them. Build with --sites none, and report this."
        )
    types = Counter(
        DTYPES.get(layer.get_output(0).dtype.name, "")
        for layer in network
        if layer.num_outputs and layer.type not in (kinds.CONSTANT, kinds.CAST)
    )
    return len(found), {dtype: count for dtype, count in types.items() if "float" in dtype}


def _has_fp8(network: Any) -> bool:
    return any(layer.num_outputs and layer.get_output(0).dtype.name == "FP8" for layer in network)


@signals.deferred()
def _layers_of(plan: Any, listing: str) -> list[Layer] | None:
    if flavour().logs_layers:
        return layers.from_log(listing)
    runtime = flavour().new_runtime(log.logger())
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise log.failure("TensorRT cannot load the engine that it has just built")
    try:
        return layers.of_engine(engine)
    except MachineError as error:
        _log.info("%s", error)
        return None


def _compile_plugins(model: ModelProto, gpu: driver.Gpu | None) -> None:
    """Full TensorRT runs each plugin as it builds, and would compile their kernels one by one."""
    if gpu and flavour().caches_at_build:
        precompile(kernel_sources(kernels_of(model)), gpu.architecture)


def _failure(
    model: ModelProto, profile: Profile, options: Options, plugins: int, is_stage: bool
) -> BaseException:
    otherwise = ", or try --sites none" if plugins else ""
    advice = f"Check that the shapes suit the model{otherwise}."
    if options.builder.hook:
        advice = f"Check what the builder hook sets: some of it may need a GPU. Or: {advice}"
    if options.builder.workspace is not None:
        advice = f"Give a larger --workspace, or check that the shapes suit the model{otherwise}."
    failure = log.failure("TensorRT could not build the engine", advice)
    if isinstance(failure, FancyError) and _NOT_FOR_THAT_GPU.search(str(failure)):
        remedy = "Leave that GPU out of --arch, or use a precision that it has, such as --fp16."
        return FancyError(str(failure).removesuffix(advice) + remedy)
    if isinstance(failure, FancyError) and support.fault_of_a_node(str(failure)):
        return support.refusal(support.unbuildable(model, profile), is_stage) or failure
    return failure


def _build(
    model: ModelProto,
    profile: Profile,
    options: Options,
    formats: Mapping[str, str] | None,
    progress: Progress | None,
) -> tuple[Built, list[str]]:
    """The engine, and the outputs that TensorRT-RTX's list of layers does not show as written."""
    trt = flavour().module
    builder, gpu = new_builder(options.tf32)
    settings.check(options.builder, gpu, has_plugins=bool(walk.plugin_nodes(model)))
    original, model = model, for_parser(model, profile, gpu)
    unname_unequal_dimensions(model, profile)
    fix_sizes(model, profile)
    if walk.plugin_nodes(model):
        flavour().require_plugins()
    is_stage = formats is not None
    try:
        network, _parser = parse(model, builder)
    except NotImported as refused:
        found = support.unimportable(original, profile)
        raise support.refusal(found, is_stage) or refused from None
    plugins, layer_types = _count_layers(model, network)
    if plugins:
        _compile_plugins(original, gpu)

    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    for tensor in inputs + outputs:
        if formats and tensor.name in formats:
            tensor.allowed_formats = 1 << int(getattr(trt.TensorFormat, formats[tensor.name]))
    config = builder.create_builder_config()
    if not is_stage:  # in a program, the shape that an input decides may be in another stage
        check_values_decide_shapes(network, profile)
    for part in profile.each:
        add_profile(builder, network, config, part)
    pending: list[int] = []
    config.progress_monitor = monitor = _monitor(progress, pending)
    settings.configure(config, options, gpu)
    with settings.timing_cache(config, options.builder, gpu):
        with signals.deferred(pending):
            plan = builder.build_serialized_network(network, config)
        if monitor.interrupted:
            raise KeyboardInterrupt
        if plan is None:
            raise _failure(original, profile, options, plugins, is_stage)
        if error := log.take_error():  # a builder goes on past a tactic whose plugin has raised
            raise error
    infos = {
        t.name: TensorInfo(
            DTYPES.get(t.dtype.name, ""), tuple(n if n >= 0 else None for n in t.shape)
        )
        for t in outputs
    }
    listing = log.take_listing()
    built = Built(
        plan=bytes(plan),
        plugin_layers=plugins,
        layer_types=layer_types,
        outputs=infos,
        layers=_layers_of(plan, listing),
        gpus=settings.serves(options.builder, gpu, _has_fp8(network)),
        settings=settings.recorded(config, options.builder),
        unfit=log.take_unfit_shapes(),
    )
    return built, layers.unwritten(listing, infos)


def build_engine(
    model: ModelProto,
    profile: Profile,
    options: Options | None = None,
    formats: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> Built:
    """Builds a strongly typed engine. Of `options`, only `tf32` and `builder` are read.

    `formats` is for a stage of a program, and gives inputs or outputs a layout other than LINEAR.
    """
    options = options or Options()
    built, unwritten = _build(model, profile, options, formats, progress)
    if unwritten and len(built.outputs) > 1:
        _log.info("TensorRT would leave %s unwritten, so the engine is built again.", unwritten)
        graph = Graph(walk.copy_of(model))
        forms.separate_outputs(graph, {name: built.outputs[name].dtype for name in unwritten})
        built, _ = _build(graph.save(), profile, options, formats, progress)
    return built


def build_notes(result: Rewrite, built: Built) -> list[str]:
    """Notes on shapes that the engine cannot run, and on a cast that had no effect."""
    notes = [
        f"Warning: the engine cannot run at its {end} shapes. {reason}"
        for end, reason in built.unfit.items()
    ]
    wanted = PRECISIONS[result.precision]
    if result.narrowed and built.layer_types and wanted not in built.layer_types:
        notes.append(
            f"No layer computes in {result.precision.upper()}: TensorRT runs this model's "
            "operators in FP32. --precision fp32 is as fast, and more exact."
        )
    return notes
