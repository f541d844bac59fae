"""ONNX model to TensorRT plan."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from onnx import ModelProto

from trt_fancy.engine import log
from trt_fancy.graph import walk
from trt_fancy.graph.dtypes import PRECISIONS
from trt_fancy.graph.inference import TensorInfo
from trt_fancy.graph.inline import inline_own_functions
from trt_fancy.graph.io import handed_over
from trt_fancy.inputs.shapes import Profile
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
    plan: bytes
    plugin_layers: int
    layer_types: dict[str, int]
    """How many layers give each float type."""
    outputs: dict[str, TensorInfo]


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
        for dim, *sizes in zip(
            value.type.tensor_type.shape.dim, *profile[value.name], strict=False
        ):
            if dim.dim_param:
                named[dim.dim_param].append((dim, tuple(sizes)))
    for name, uses in named.items():
        if name == "?" or len({sizes for _, sizes in uses}) > 1:
            for dim, _ in uses:
                dim.Clear()


def _for_parser(model: ModelProto) -> ModelProto:
    """With a name of its own for every node and local functions opened, so plugins can
    be counted."""
    model = walk.copy_of(model)
    inline_own_functions(model)
    namer = walk.Namer(model)
    seen: set[str] = set()
    for node in walk.all_nodes(model.graph):
        name = walk.node_name(node)
        node.name = namer(name) if name in seen else name
        seen.add(node.name)
    # The parser would use a function in place of a plugin that it cannot find, and not say so.
    del model.functions[:]
    return model


def _add_profile(builder: Any, network: Any, config: Any, profile: Profile) -> None:
    ranges = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise FancyError(
                f"The values of input {tensor.name!r} decide a shape, which trt-fancy cannot put "
                "in "
                "a profile. Export the model with that input as a constant."
            )
        ranges.set_shape(tensor.name, *profile[tensor.name])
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


def build_engine(
    model: ModelProto,
    profile: Profile,
    tf32: bool = False,
    formats: Mapping[str, str] | None = None,
    progress: Progress | None = None,
) -> Built:
    """A strongly typed engine. `formats` gives inputs or outputs a layout other than LINEAR."""
    trt, model = flavour().module, _for_parser(model)
    _unname_unequal_dimensions(model, profile)
    expected = len(walk.plugin_nodes(model))
    if expected:
        flavour().require_plugins()
    no_gpu = driver.why_no_gpu()
    if no_gpu and not flavour().builds_without_gpu:
        raise MachineError(
            f"{no_gpu} Only TensorRT-RTX builds without one: pip install tensorrt-rtx"
        )
    architecture = None if no_gpu else driver.current_gpu().architecture
    flavour().pin_tf32(architecture, override=not tf32, wants_exact=not tf32)
    register()
    log.begin()
    builder = trt.Builder(log.logger())
    network = flavour().new_network(builder)
    parser = trt.OnnxParser(network, log.logger())
    with handed_over(model) as handle:
        if not (
            parser.parse_from_file(handle) if isinstance(handle, str) else parser.parse(handle)
        ):
            raise _parse_failure(parser)

    layers = [network.get_layer(index) for index in range(network.num_layers)]
    # The parser has plugins of its own for some standard operators.
    ours = {node.name for node in walk.plugin_nodes(model)}
    plugins = sum(layer.type == trt.LayerType.PLUGIN_V3 and layer.name in ours for layer in layers)
    if plugins != expected:
        raise FancyError(
            f"The model has {expected} plugin nodes, but TensorRT made {plugins} plugin layers of "
            "them. Build with --sites none, and report this."
        )
    layer_types: dict[str, int] = {}
    for layer in layers:
        dtype = DTYPES.get(layer.get_output(0).dtype.name, "") if layer.num_outputs else ""
        if "float" in dtype and layer.type not in (trt.LayerType.CONSTANT, trt.LayerType.CAST):
            layer_types[dtype] = layer_types.get(dtype, 0) + 1

    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    for tensor in inputs + outputs:
        if formats and tensor.name in formats:
            tensor.allowed_formats = 1 << int(getattr(trt.TensorFormat, formats[tensor.name]))
    config = builder.create_builder_config()
    (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    flavour().target_gpu(config, architecture)
    _add_profile(builder, network, config, profile)
    monitor = _monitor(progress) if progress else None
    if monitor:
        config.progress_monitor = monitor
    plan = _build(builder, network, config)
    if monitor and monitor.interrupted:
        raise KeyboardInterrupt
    if plan is None:
        advice = "Check that the shapes suit the model" + (
            ", or try --sites none." if expected else "."
        )
        raise log.failure("TensorRT could not build the engine", advice)
    infos = {
        t.name: TensorInfo(
            DTYPES.get(t.dtype.name, ""), tuple(n if n >= 0 else None for n in t.shape)
        )
        for t in outputs
    }
    return Built(bytes(plan), plugins, layer_types, infos)


def build_checked(
    result: Rewrite, profile: Profile, tf32: bool, progress: Progress | None = None
) -> Built:
    """Builds, and makes sure that the network computes in the precision that the graph
    was cast to."""
    built = build_engine(result.model, profile, tf32, progress=progress)
    wanted = PRECISIONS[result.precision]
    if result.narrowed and built.layer_types and wanted not in built.layer_types:
        raise FancyError(
            f"The graph was cast to {wanted}, but no layer of TensorRT's network computes in it. "
            "Use --precision fp32."
        )
    return built
