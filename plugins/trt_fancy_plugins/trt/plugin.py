"""The IPluginV3 classes and their creators. Importing this module imports TensorRT."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, Self, TypeVar

import numpy as np

from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas import registry
from trt_fancy_plugins.gpu.launch import Launcher
from trt_fancy_plugins.gpu.view import Shape, View
from trt_fancy_plugins.ops import fields
from trt_fancy_plugins.ops.catalogue import PLUGINS
from trt_fancy_plugins.ops.operator import BaseOperator
from trt_fancy_plugins.ops.sizes import Size
from trt_fancy_plugins.trt import log, negotiation
from trt_fancy_plugins.trt.flavour import flavour, registry_lock
from trt_fancy_plugins.trt.formats import DTYPES, view_of
from trt_fancy_plugins.trt.order import UNCHANGED, Order

trt = flavour().module
_NAMES_FORMATS = flavour().names_formats

P = ParamSpec("P")
R = TypeVar("R")

_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_thread = threading.local()
_PLANS_KEPT = 16

layouts_planned: set[tuple[str, str]] = set()
"""Each plugin that this process has run, with "linear" or "channels-last" for its x."""


def _remembered(method: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            log.remember_error(error)
            raise

    return wrapper


@contextmanager
def owned_by_python() -> Iterator[None]:
    """Plugins created in this block belong to the caller, not to TensorRT, and can be collected."""
    _thread.owned_by_python = True
    try:
        yield
    finally:
        _thread.owned_by_python = False


def _given_away(plugin: R) -> R:
    """TensorRT deletes the C++ half of a plugin that it owns. Collecting the Python half would
    delete it again and corrupt the heap, so that half gets a reference which is never dropped."""
    if not getattr(_thread, "owned_by_python", False):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(plugin))
    return plugin


def _dtype(data_type: Any) -> str:
    return DTYPES.get(data_type.name, data_type.name)


def _offer(desc: Any) -> negotiation.Offer:
    return negotiation.Offer(_dtype(desc.type), desc.dims[:], desc.format.name)


def _described(descs: Sequence[Any]) -> list[tuple[Any, ...]]:
    """All that a plan depends on, except the tactic. Numbers compare quicker than enums."""
    if _NAMES_FORMATS:
        return [(desc.dims[:], desc.type.value, desc.format.value) for desc in descs]
    return [(desc.dims[:], desc.type.value) for desc in descs]


def _field_type(kind: type) -> Any:
    types = trt.PluginFieldType
    return {str: types.CHAR, float: types.FLOAT32}.get(kind, types.INT32)


class FieldCollection:
    """A PluginFieldCollection and the memory that it points into, which TensorRT does not hold."""

    def __init__(self, op: BaseOperator, order: Order = UNCHANGED) -> None:
        values = fields.encode(op) | order.to_fields()
        self._arrays = [
            np.frombuffer(value.encode() + b"\0", np.uint8)
            if isinstance(value, str)
            else np.array(value, np.float32 if isinstance(value, float) else np.int32, ndmin=1)
            for value in values.values()
        ]
        self._fields = [
            trt.PluginField(name, array, _field_type(type(value)))
            for (name, value), array in zip(values.items(), self._arrays, strict=True)
        ]
        self.collection = trt.PluginFieldCollection(self._fields)


class _Expression(Size):
    """A dimension as TensorRT's builder holds it."""

    def __init__(self, handle: Any, builder: Any) -> None:
        super().__init__(handle.get_constant_value() if handle.is_constant() else None)
        self.handle, self._builder = handle, builder

    def constant(self, value: int) -> Size:
        return _Expression(self._builder.constant(value), self._builder)

    def combine(self, operation: str, other: Size | int) -> Size:
        builder = self._builder
        right = other.handle if isinstance(other, _Expression) else builder.constant(other)
        kind = getattr(trt.DimensionOperation, operation)
        return _Expression(builder.operation(kind, self.handle, right), builder)


class FancyPlugin(
    trt.IPluginV3,  # type: ignore[name-defined,misc]
    trt.IPluginV3OneCore,  # type: ignore[name-defined,misc]
    trt.IPluginV3OneBuild,  # type: ignore[name-defined,misc]
    trt.IPluginV3OneRuntime,  # type: ignore[name-defined,misc]
):
    """Runs one operator. It owns no device memory: parameter tensors arrive as inputs."""

    def __init__(self, name: str, op: BaseOperator, order: Order = UNCHANGED) -> None:
        trt.IPluginV3.__init__(self)
        trt.IPluginV3OneCore.__init__(self)
        trt.IPluginV3OneBuild.__init__(self)
        trt.IPluginV3OneRuntime.__init__(self)
        self.plugin_name = self._name = name
        self.plugin_namespace = fields.NAMESPACE
        self.plugin_version = fields.PLUGIN_VERSION
        self.num_outputs = op.output_count
        self.op, self._order = op, order
        self._serialized: FieldCollection | None = None
        self.timing_cache_id = files.digest(name, repr(fields.encode(op)), repr(order))
        self._declared: set[negotiation.Signature] = set()
        self._tactic = 0
        self._shapes: list[Shape] | None = None
        """The input shapes that `_launch` was planned for. None while there is no valid plan."""
        self._planned_for: list[tuple[Any, ...]] = []
        self._launch: Launcher
        self._launcher = functools.lru_cache(_PLANS_KEPT)(op.launcher)

    def get_capability_interface(self, capability: Any) -> Self:
        return self

    def clone(self) -> Self:
        twin = type(self)(self._name, self.op, self._order)
        twin._declared, twin._tactic = set(self._declared), self._tactic
        return _given_away(twin)

    def destroy(self) -> None:
        """TensorRT is done with this plugin. Leave as little as possible behind."""
        self.__dict__.clear()

    # Building

    @_remembered
    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        dtypes = tuple(map(_dtype, input_types))
        self.op.check_types(dtypes)
        self._declared.add(dtypes)
        return [getattr(trt.DataType, _TYPE_NAMES[dtype]) for dtype in self.op.output_types(dtypes)]

    @_remembered
    def get_output_shapes(
        self, inputs: Sequence[Any], shape_inputs: Any, builder: Any
    ) -> list[Any]:
        self.op.check_shapes(self._order.shapes((-1,) * len(shape) for shape in inputs))
        given = [[_Expression(shape[i], builder) for i in range(len(shape))] for shape in inputs]
        outputs: list[list[Any]] = self._order.output_sizes(self.op, given)
        results = [trt.DimsExprs(len(sizes)) for sizes in outputs]
        for result, sizes in zip(results, outputs, strict=True):
            for axis, size in enumerate(sizes):
                result[axis] = size.handle
        return results

    @_remembered
    def supports_format_combination(self, pos: int, in_out: Sequence[Any], num_inputs: int) -> bool:
        """The entries after `pos` hold nothing valid yet."""
        offers = [_offer(tensor.desc) for tensor in in_out[: pos + 1]]
        dtypes = tuple(offer.dtype for offer in offers)
        if pos >= num_inputs:
            dtype = self.op.output_types(dtypes[:num_inputs])[pos - num_inputs]
            return (offers[pos].dtype, offers[pos].format) == (dtype, offers[0].format)
        typed = negotiation.accepts_types(self.op, self._declared, dtypes)
        return typed and negotiation.accepts_format(self.op, self._order, offers)

    @_remembered
    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.op.check_shapes(self._order.shapes(tensor.desc.dims for tensor in inputs))
        self._shapes = None
        if _NAMES_FORMATS:
            self._tactic = negotiation.tactic_for([tensor.desc.format.name for tensor in inputs])

    def get_valid_tactics(self) -> list[int]:
        """There is one plan. Its tactic only records the formats that were configured."""
        return [self._tactic] if self._tactic else []

    @_remembered
    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        return self.op.workspace(self._order.shapes(tensor.max for tensor in inputs))

    def get_fields_to_serialize(self) -> Any:
        self._serialized = self._serialized or FieldCollection(self.op, self._order)
        return self._serialized.collection

    # Running

    def attach_to_context(self, context: Any) -> Self:
        return self.clone()

    def set_tactic(self, tactic: int) -> None:
        if tactic != self._tactic:
            self._tactic, self._shapes = tactic, None

    def _view(self, desc: Any, dims: Shape, position: int) -> View:
        dtype = _dtype(desc.type)
        if position in self._order.transposed:
            return self._order.view(dtype, dims)
        name = desc.format.name if _NAMES_FORMATS else negotiation.format_in(self._tactic, position)
        return self._order.narrowed(view_of(dtype, dims, name), position)

    def _plan(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._shapes = None
        shapes = [desc.dims[:] for desc in inputs]
        if any(size < 0 for shape in shapes for size in shape):
            raise FancyError(
                f"TensorRT ran {self._name} on inputs of unknown sizes, {shapes}. "
                "Leave that node to TensorRT with --exclude."
            )
        written = []
        for desc, shape in zip(outputs, self._order.output_shapes(self.op, shapes), strict=True):
            given = desc.dims[:]
            if any(0 <= theirs != ours for theirs, ours in zip(given, shape, strict=True)):
                raise FancyError(
                    f"{self._name} makes {list(shape)} of its inputs, but TensorRT has room for "
                    f"{list(given)}. Leave that node to TensorRT with --exclude, and report this."
                )
            written.append(self._view(desc, shape, 0))
        views = tuple(map(self._view, inputs, shapes, range(len(inputs))))
        self._launch = self._launcher(views, *written)
        self._shapes, self._planned_for = shapes, _described([*inputs, *outputs])
        is_last = views[0].strides != view_of(views[0].dtype, views[0].shape, "LINEAR").strides
        layouts_planned.add((self._name, "channels-last" if is_last else "linear"))

    @_remembered
    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Compiles and plans here if it can, so that `enqueue` only launches.

        TensorRT also calls this whenever an input has only moved to another address.
        """
        if self._shapes is not None and _described([*inputs, *outputs]) == self._planned_for:
            return
        self._shapes = None
        if all(size >= 0 for desc in inputs for size in desc.dims[:]):
            self._plan(inputs, outputs)

    def enqueue(
        self,
        input_desc: Any,
        output_desc: Any,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        """Sizes that depend on data, as after NonZero, change with no `on_shape_change`."""
        try:  # not @_remembered: this is the hot path
            # Slicing Dims is five times as quick as iterating over it.
            if [desc.dims[:] for desc in input_desc] != self._shapes:
                self._plan(input_desc, output_desc)
            self._launch((*inputs, *outputs, workspace), stream)
        except BaseException as error:
            log.remember_error(error)
            raise


class Creator(trt.IPluginCreatorV3One):  # type: ignore[name-defined,misc]
    def __init__(self, plugin: str) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.name = self._plugin = plugin
        self.plugin_namespace = fields.NAMESPACE
        self.plugin_version = fields.PLUGIN_VERSION
        self.declare_fields()

    def declare_fields(self) -> None:
        """The parser drops attributes not declared here, so each new activation calls this."""
        self._declared = [
            trt.PluginField(name, np.array([]), _field_type(kind))
            for name, kind in (fields.field_kinds(self._plugin) | Order.FIELDS).items()
        ]
        self.field_names = trt.PluginFieldCollection(self._declared)

    @_remembered
    def create_plugin(self, name: str, collection: Any, phase: Any) -> FancyPlugin:
        try:
            given = (collection[index] for index in range(len(collection)))
            values = {field.name: field.data for field in given}
            op = fields.decode(
                self._plugin, {n: v for n, v in values.items() if n not in Order.FIELDS}
            )
        except FancyError as error:
            raise FancyError(f"Plugin {name!r}: {error}") from error
        return _given_away(FancyPlugin(self._plugin, op, Order.from_fields(values)))


CREATORS = {name: Creator(name) for name in PLUGINS}
registry.listeners.extend(creator.declare_fields for creator in CREATORS.values())


def register_creators() -> None:
    with registry_lock:
        plugins = trt.get_plugin_registry()
        for name, creator in CREATORS.items():
            if not any(known is creator for known in plugins.all_creators):
                if not plugins.register_creator(creator, fields.NAMESPACE):
                    raise FancyError(
                        f"Another {name} plugin holds the namespace {fields.NAMESPACE}."
                    )
