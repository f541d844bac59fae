"""ONNX model to TensorRT plan."""

import math
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from onnx import ModelProto

from trt_fancy.engine import layers, log
from trt_fancy.engine.layers import Layer
from trt_fancy.graph import walk
from trt_fancy.graph.dtypes import PRECISIONS
from trt_fancy.graph.inference import TensorInfo
from trt_fancy.graph.inline import inline_own_functions, without_plugins
from trt_fancy.graph.io import handed_over
from trt_fancy.inputs.shapes import Profile, spell, usual_shapes
from trt_fancy.rewriting.layout.transposing import transpose_plugins
from trt_fancy.rewriting.rewrite import Rewrite
from trt_fancy_plugins import files, register
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.trt.flavour import flavour
from trt_fancy_plugins.trt.formats import DTYPES

Progress = Callable[[str, int, int], None]
"""Called with a phase's name, the steps done and the steps in all."""


@dataclass(frozen=True)
class Built:
    """A serialized engine, and what is in it."""

    plan: bytes
    plugin_layers: int
    layer_types: dict[str, int]
    """How many layers give each float type."""
    outputs: dict[str, TensorInfo]
    layers: list[Layer] = field(default_factory=list)
    """What it launches."""
    gpus: str = ""
    """Those that it runs on, in words."""


def _monitor(progress: Progress) -> Any:
    trt = flavour().module

    class Monitor(trt.IProgressMonitor):  # type: ignore[name-defined,misc]
        """Python handles Ctrl-C inside these callbacks, where TensorRT would swallow it."""

        interrupted = False

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._totals: dict[str, int] = {}

        def _report(self, phase: str, done: int) -> bool:
            try:
                progress(phase, done, self._totals.get(phase, 0))
            except KeyboardInterrupt:
                self.interrupted = True
            return not self.interrupted

        def phase_start(self, phase: str, parent: str, steps: int) -> None:
            self._totals[phase] = steps
            self._report(phase, 0)

        def step_complete(self, phase: str, step: int) -> bool:
            return self._report(phase, step + 1)

        def phase_finish(self, phase: str) -> None:
            self._report(phase, self._totals.get(phase, 0))

    return Monitor()


def _parse_failure(parser: Any) -> BaseException:
    from trt_fancy_plugins.trt.plugin import take_error

    if cause := take_error():
        return cause
    if not parser.num_errors:
        return log.failure("TensorRT cannot import the model")
    error = parser.get_error(0)
    reason = " ".join(error.desc().split())
    if re.search("Plugin not found|[Nn]o importer registered", reason):
        reason = "it has no such operator"
    where = (
        f"{error.node_operator()} node {error.node_name()!r}"
        if error.node_operator()
        else "the model"
    )
    return FancyError(
        f"{flavour().label} cannot import {where}: {reason[:600].rstrip('.')}. "
        "Export the model without it, or with an equivalent that TensorRT supports."
    )


def _unname_unequal_dimensions(model: ModelProto, profile: Profile) -> None:
    """TensorRT takes dimensions of one name to be equal, but some exporters call them all "?"."""
    named = defaultdict(list)
    for value in walk.required_inputs(model.graph):
        shapes = [shape for part in profile.each for shape in part[value.name]]
        for dim, *sizes in zip(value.type.tensor_type.shape.dim, *shapes, strict=False):
            if dim.dim_param:
                named[dim.dim_param].append((dim, tuple(sizes)))
    for name, uses in named.items():
        if name == "?" or len({sizes for _, sizes in uses}) > 1:
            for dim, _ in uses:
                dim.Clear()


def for_parser(model: ModelProto, profile: Profile) -> ModelProto:
    """A copy in the layout that this TensorRT needs. Every node has a name of its own, and local
    functions are opened, so that plugins can be counted."""
    model = walk.copy_of(model)
    inline_own_functions(model)
    namer = walk.Namer(model)
    seen: set[str] = set()
    for node in walk.all_nodes(model.graph):
        name = walk.node_name(node)
        node.name = namer(name) if name in seen else name
        seen.add(node.name)
    if flavour().is_rtx:
        transpose_plugins(model, usual_shapes(profile))
    # The parser would use a function in place of a plugin that it cannot find, and not say so.
    del model.functions[:]
    return model


def _add_profile(builder: Any, network: Any, config: Any, profile: Profile) -> None:
    ranges = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        name = tensor.name
        if not tensor.is_shape_tensor:
            if name in profile.contents:
                raise FancyError(
                    f"{profile.contents[name]} is not the shape of input {name!r}, and its values "
                    "decide no shape. Leave it out."
                )
            ranges.set_shape(name, *profile[name])
        elif name in profile.contents:
            ranges.set_shape_input(name, *profile.contents[name])
        elif -1 in tuple(tensor.shape) or len(tensor.shape) > 1:
            raise FancyError(
                f"The values of input {name!r} decide a shape, so TensorRT needs it to be a scalar "
                "or a vector of a fixed length. Export the model that way."
            )
        else:
            example = ",".join(spell([size] * math.prod(tensor.shape)) for size in (8, 64, 256))
            raise FancyError(
                f"The values of input {name!r} decide a shape. Give their min, opt and max in "
                f"place of its shape, for example: --shape {shlex.quote(f'{name}:{example}')}"
            )
    config.add_optimization_profile(ranges)


def _build(builder: Any, network: Any, config: Any) -> Any:
    if not flavour().caches_at_build:
        return builder.build_serialized_network(network, config)
    name = f"timing/{files.digest(flavour().label, driver.current_gpu().name)}"
    timings = config.create_timing_cache(files.cache_get(name) or b"")
    config.set_timing_cache(timings, False)
    plan = builder.build_serialized_network(network, config)
    if plan is not None:
        files.cache_put(name, bytes(timings.serialize()))
    return plan


def _parse(model: ModelProto, builder: Any) -> tuple[Any, Any]:
    """The network, and the parser that holds its weights."""
    from trt_fancy_plugins.trt.plugin import registry_lock

    network = flavour().new_network(builder)
    with handed_over(model) as handle, registry_lock:
        parser = flavour().module.OnnxParser(network, log.logger())
        parse = parser.parse_from_file if isinstance(handle, str) else parser.parse
        if not parse(handle):
            raise _parse_failure(parser)
    return network, parser


def _census(model: ModelProto, network: Any) -> tuple[int, dict[str, int]]:
    """The number of our plugin layers, and how many layers give each float type."""
    kinds = flavour().module.LayerType
    made = [network.get_layer(index) for index in range(network.num_layers)]
    # The parser has plugins of its own for some standard operators.
    ours = {node.name for node in walk.plugin_nodes(model)}
    found = ours & {layer.name for layer in made if layer.type == kinds.PLUGIN_V3}
    # It also drops a branch that it knows never runs.
    branches = (
        g for n in walk.all_nodes(model.graph) if n.op_type == "If" for g in walk.subgraphs(n)
    )
    plugins = len(found)
    if ours - found - {node.name for branch in branches for node in walk.all_nodes(branch)}:
        raise FancyError(
            f"The model has {len(ours)} plugin nodes, but TensorRT made {plugins} plugin layers of "
            "them. Build with --sites none, and report this."
        )
    types = Counter(
        DTYPES.get(layer.get_output(0).dtype.name, "")
        for layer in made
        if layer.num_outputs and layer.type not in (kinds.CONSTANT, kinds.CAST)
    )
    return plugins, {dtype: count for dtype, count in types.items() if "float" in dtype}


def _layers_of(plan: Any) -> list[Layer]:
    if flavour().logs_layers:
        return layers.from_log(log.take_listing())
    runtime = flavour().new_runtime(log.logger())
    engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise log.failure("TensorRT cannot load the engine that it has just built")
    return layers.of_engine(engine)


def _target() -> driver.Gpu | None:
    flavour().require_builder()
    no_gpu = driver.why_no_gpu()
    if no_gpu and not flavour().builds_without_gpu:
        raise MachineError(
            f"{no_gpu} Only TensorRT-RTX builds without one: pip install tensorrt-rtx"
        )
    return None if no_gpu else driver.current_gpu()


def check_imports(model: ModelProto, profile: Profile, tf32: bool) -> None:
    """Raises FancyError if TensorRT cannot import a model's operators. Nothing is built."""
    gpu = _target()
    flavour().pin_tf32(gpu.architecture if gpu else None, override=not tf32)
    log.begin()
    _parse(for_parser(without_plugins(model), profile), flavour().new_builder(log.logger()))


def build_engine(
    model: ModelProto,
    profile: Profile,
    tf32: bool = False,
    formats: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> Built:
    """A strongly typed engine. `formats` gives inputs or outputs a layout other than LINEAR."""
    trt, model = flavour().module, for_parser(model, profile)
    _unname_unequal_dimensions(model, profile)
    if walk.plugin_nodes(model):
        flavour().require_plugins()
    gpu = _target()
    architecture = gpu.architecture if gpu else None
    flavour().pin_tf32(architecture, override=not tf32, wants_exact=not tf32)
    register()
    log.begin()
    builder = flavour().new_builder(log.logger())
    network, _parser = _parse(model, builder)
    plugins, layer_types = _census(model, network)

    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    for tensor in inputs + outputs:
        if formats and tensor.name in formats:
            tensor.allowed_formats = 1 << int(getattr(trt.TensorFormat, formats[tensor.name]))
    config = builder.create_builder_config()
    (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    flavour().target_gpu(config, architecture)
    for part in profile.each:
        _add_profile(builder, network, config, part)
    monitor = _monitor(progress) if progress else None
    if monitor:
        config.progress_monitor = monitor
    plan = _build(builder, network, config)
    if monitor and monitor.interrupted:
        raise KeyboardInterrupt
    if plan is None:
        otherwise = ", or try --sites none" if plugins else ""
        advice = f"Check that the shapes suit the model{otherwise}."
        raise log.failure("TensorRT could not build the engine", advice)
    infos = {
        t.name: TensorInfo(
            DTYPES.get(t.dtype.name, ""), tuple(n if n >= 0 else None for n in t.shape)
        )
        for t in outputs
    }
    return Built(
        plan=bytes(plan),
        plugin_layers=plugins,
        layer_types=layer_types,
        outputs=infos,
        layers=_layers_of(plan),
        gpus=flavour().serves(gpu),
    )


def build_checked(
    result: Rewrite, profile: Profile, tf32: bool, progress: Progress | None = None
) -> Built:
    """Builds, and adds a note to `result` if no layer computes in the precision of the cast."""
    built = build_engine(result.model, profile, tf32, progress=progress)
    wanted = PRECISIONS[result.precision]
    if result.narrowed and built.layer_types and wanted not in built.layer_types:
        result.notes.append(
            f"No layer computes in {result.precision.upper()}: TensorRT runs this model's "
            "operators in FP32. --precision fp32 is as fast, and more exact."
        )
    return built
