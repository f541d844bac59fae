"""Parses an ONNX model into a TensorRT network."""

import math
import re
import shlex
from collections.abc import Mapping
from typing import Any

from onnx import ModelProto

from trt_fancy.engine.faults import avoid_faults
from trt_fancy.engine.settings import BuildTarget
from trt_fancy.graph import walk
from trt_fancy.graph.dataflow import in_order
from trt_fancy.graph.files.io import handed_over
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.ops.categories import QUANTISATION
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shapes.inference import PLACEHOLDERS
from trt_fancy.graph.shields import strip_shields
from trt_fancy.inputs.dimensions import misleading_names, unname
from trt_fancy_plugins import register
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import shape_text
from trt_fancy_plugins.trt import log, signals
from trt_fancy_plugins.trt.flavour import flavour, registry_lock
from trt_fancy_plugins.trt.names import model_name

_NO_SUCH_OPERATOR = re.compile(
    "Plugin not found|[Nn]o importer registered|not found in plugin registry|^false$"
)


class NotImported(FancyError):
    """TensorRT's parser refused a model. `nodes` has its reason for each node that it named."""

    nodes: Mapping[str, str] = {}

    @classmethod
    def of(cls, reasons: Mapping[str, str]) -> "NotImported":
        failure = cls(
            f"{flavour().label} cannot import the model: {next(iter(reasons.values()))}. "
            "Export it again without what that names."
        )
        failure.nodes = reasons
        return failure


def _parse_failure(parser: Any) -> BaseException:
    if cause := log.take_error():
        return cause
    if not parser.num_errors:
        return log.failure("TensorRT cannot import the model")
    reasons: dict[str, str] = {}
    for error in map(parser.get_error, range(parser.num_errors)):
        reason = log.tidied(error.desc()).partition(" [checkMacros")[0][:600].rstrip(".")
        reason = re.sub(r'^Assertion failed: .*?(?<!:): (?=[A-Z"])', "", reason)
        is_unknown = _NO_SUCH_OPERATOR.search(reason)
        node = error.node_name() or log.node_being_parsed()
        reasons.setdefault(node, "it has no such operator" if is_unknown else reason)
    return NotImported.of(reasons)


def unname_unequal_dimensions(model: ModelProto, profile: Profile) -> None:
    """TensorRT takes dimensions of one name to be equal, but some exporters call them all "?"."""
    unname(model, {*PLACEHOLDERS, *misleading_names(model, profile)})


def fix_sizes(model: ModelProto, profile: Profile) -> None:
    """Writes the sizes into the inputs, if the profile allows only one set of them. TensorRT takes
    far longer over a graph whose sizes are open, whatever its profile."""
    if all(span.min == span.max for span in profile.values()):
        for value in (value for value in model.graph.input if value.name in profile):
            dims, sizes = value.type.tensor_type.shape.dim, profile[value.name].min
            for dim, size in zip(dims, sizes, strict=False):
                dim.dim_value = size


def for_parser(
    model: ModelProto, profile: Profile, gpu: driver.Gpu | None = None, plugins: bool = True
) -> ModelProto:
    """A copy that avoids the faults of the TensorRT in use. Its local functions are inlined and
    its nodes have distinct names, so that its plugin layers can be counted.

    Without `plugins`, standard operators stand in for the plugin nodes.
    """
    graph = Graph(walk.copy_of(model))
    strip_shields(graph)
    Inliner(graph, lambda node: not (plugins and walk.is_plugin(node)))
    seen: set[str] = set()
    for node in (node for scope in reversed(list(graph.walk())) for node in scope.nodes):
        node.proto.name = graph.new_name(node.name) if node.name in seen else node.name
        seen.add(node.proto.name)
    avoid_faults(graph, BuildTarget(flavour(), profile, gpu))
    # The parser would use a function in place of a plugin that it cannot find, and not say so.
    del graph.model.functions[:]
    return graph.model


def check_values_decide_shapes(network: Any, profile: Profile) -> None:
    for tensor in map(network.get_input, range(network.num_inputs)):
        name = model_name(tensor.name, profile)
        if name in profile.contents and not tensor.is_shape_tensor:
            raise FancyError(
                f"{profile.contents[name]} is not the shape of input {name!r}, and its values "
                "decide no shape. Leave it out."
            )


def add_profile(builder: Any, network: Any, config: Any, profile: Profile) -> None:
    ranges = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        name = model_name(tensor.name, profile)
        if not tensor.is_shape_tensor:
            ranges.set_shape(tensor.name, *profile[name])
        elif name in profile.contents:
            ranges.set_shape_input(tensor.name, *profile.contents[name])
        elif -1 in tuple(tensor.shape) or len(tensor.shape) > 1:
            raise FancyError(
                f"The values of input {name!r} decide a shape, so TensorRT needs it to be a scalar "
                "or a vector of a fixed length. Export the model that way."
            )
        else:
            example = ",".join(
                shape_text([size] * math.prod(tensor.shape)) for size in (8, 64, 256)
            )
            raise FancyError(
                f"The values of input {name!r} decide a shape. Give their min, opt and max in "
                f"place of its shape, for example: --shape {shlex.quote(f'{name}:{example}')}"
            )
    config.add_optimization_profile(ranges)


def _refuse_unsigned_levels(model: ModelProto) -> None:
    """The parser takes the UINT8 levels of a Q or DQ node for INT8 ones, and does not say so."""
    if not any(node.op_type in QUANTISATION for node in walk.all_nodes(model.graph)):
        return
    for node, scope in in_order(Graph(model)):
        if node.op in QUANTISATION and "uint8" in map(scope.dtype, (node.input(0), node.output)):
            raise NotImported.of({node.name: "it would take its UINT8 levels for INT8"})


def parse(model: ModelProto, builder: Any) -> tuple[Any, Any]:
    """Returns the network and its parser, which owns the weights and so must outlive the build."""
    _refuse_unsigned_levels(model)
    network = flavour().new_network(builder)
    with handed_over(model) as handle, registry_lock, signals.deferred():
        parser = flavour().module.OnnxParser(network, log.logger())
        read = parser.parse_from_file if isinstance(handle, str) else parser.parse
        if not read(handle):
            raise _parse_failure(parser)
    return network, parser


def new_builder(tf32: bool | None) -> tuple[Any, driver.Gpu | None]:
    """Returns a builder and this machine's GPU, if any. `tf32` is None for a trial build."""
    flavour().require_builder()
    no_gpu = driver.why_no_gpu()
    if no_gpu and not flavour().builds_without_gpu:
        raise MachineError(
            f"{no_gpu} Only TensorRT-RTX builds without one: pip install tensorrt-rtx"
        )
    gpu = None if no_gpu else driver.current_gpu()
    flavour().pin_tf32(
        gpu.architecture if gpu else None, override=not tf32, wants_exact=tf32 is False
    )
    register()
    log.begin()
    with signals.deferred():
        return flavour().new_builder(log.logger()), gpu
