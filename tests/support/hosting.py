"""Takes a plugin through the life cycle that TensorRT would, without an engine around it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from trt_fancy_plugins import register
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.ops import fields
from trt_fancy_plugins.ops.operator import Operator
from trt_fancy_plugins.trt.flavour import flavour, registry_lock
from trt_fancy_plugins.trt.formats import DTYPES
from trt_fancy_plugins.trt.order import UNCHANGED, Order

_DATA_TYPES = {dtype: name for name, dtype in DTYPES.items()}


def describe(dtype: str, shape: Shape, format_name: str = "LINEAR") -> Any:
    trt = flavour().module
    desc = trt.PluginTensorDesc()
    desc.dims = trt.Dims(shape)
    desc.type = getattr(trt.DataType, _DATA_TYPES[dtype])
    desc.format = getattr(trt.TensorFormat, format_name)
    desc.scale = 1.0
    return desc


def create(name: str, collection: Any, phase: str) -> Any:
    """A plugin from TensorRT's registry, for the phase "BUILD" or "RUNTIME". Python owns it."""
    from trt_fancy_plugins.trt.plugin import owned_by_python

    register()
    trt = flavour().module
    with registry_lock:
        registry = trt.get_plugin_registry()
        creator = registry.get_creator(name, fields.PLUGIN_VERSION, fields.NAMESPACE)
    with owned_by_python():
        plugin = creator.create_plugin(name, collection, getattr(trt.TensorRTPhase, phase))
        return plugin.clone() if phase == "BUILD" else plugin.attach_to_context(None)


def bounded(desc: Any, largest: Shape | None = None) -> Any:
    """A tensor as the builder describes it."""
    trt = flavour().module
    tensor = trt.DynamicPluginTensorDesc()
    tensor.desc = desc
    tensor.min = tensor.opt = tensor.max = desc.dims if largest is None else trt.Dims(largest)
    return tensor


def host_plugin(
    plugin_name: str,
    op: Operator,
    descs: Sequence[Any],
    addresses: Sequence[int],
    stream: int,
    *,
    order: Order = UNCHANGED,
    workspace: Callable[[int], int] = lambda nbytes: 0,
) -> Callable[[], None]:
    """The plugin's `enqueue`, ready to call. The last description and address are the output's.

    `workspace` gives the address of that many bytes of scratch memory.
    """
    from trt_fancy_plugins.trt.plugin import FieldCollection

    given, tensors = FieldCollection(op, order), [bounded(desc) for desc in descs]
    built = create(plugin_name, given.collection, "BUILD")
    built.get_output_data_types([desc.type for desc in descs[:-1]])
    if not all(
        built.supports_format_combination(i, tensors, len(descs) - 1) for i in range(len(descs))
    ):
        raise FancyError(f"{plugin_name} does not take this combination of formats.")
    built.configure_plugin(tensors[:-1], tensors[-1:])
    scratch = workspace(built.get_workspace_size(tensors[:-1], tensors[-1:]))
    plugin = create(plugin_name, built.get_fields_to_serialize(), "RUNTIME")
    plugin.set_tactic(max(built.get_valid_tactics(), default=0))
    inputs, outputs = list(descs[:-1]), list(descs[-1:])
    plugin.on_shape_change(inputs, outputs)
    return partial(
        plugin.enqueue, inputs, outputs, list(addresses[:-1]), list(addresses[-1:]), scratch, stream
    )
