"""The IPluginV3 classes and their creators. Importing this module imports TensorRT."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec, Self, TypeVar

import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas import registry
from trt_fancy_plugins.gpu.launch import Launcher
from trt_fancy_plugins.gpu.view import View
from trt_fancy_plugins.ops import fields
from trt_fancy_plugins.ops.catalogue import PLUGINS
from trt_fancy_plugins.ops.operator import Operator
from trt_fancy_plugins.ops.sizes import Size
from trt_fancy_plugins.trt.flavour import flavour
from trt_fancy_plugins.trt.formats import DTYPES, supported_formats, view_of
from trt_fancy_plugins.trt.order import UNCHANGED, Order

trt = flavour().module

P = ParamSpec("P")
R = TypeVar("R")

_thread = threading.local()


def take_error() -> BaseException | None:
    """The first exception that a plugin raised on this thread since the last call.

    TensorRT reduces such an exception to a line on stderr and a false return value.
    """
    error: BaseException | None = vars(_thread).pop("error", None)
    return error


def _remembered(method: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            vars(_thread).setdefault("error", error)
            raise

    return wrapper


@contextmanager
def owned_by_python() -> Iterator[None]:
    """Within this, new plugins belong to the caller and not to TensorRT, so they can be
    collected."""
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


def _field_type(kind: type) -> Any:
    types = trt.PluginFieldType
    return {str: types.CHAR, float: types.FLOAT32}.get(kind, types.INT32)


class FieldCollection:
    """A PluginFieldCollection and the memory that it points into, which TensorRT does not hold."""

    def __init__(self, op: Operator, order: Order = UNCHANGED) -> None:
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

    def __init__(self, name: str, op: Operator, order: Order = UNCHANGED) -> None:
        trt.IPluginV3.__init__(self)
        trt.IPluginV3OneCore.__init__(self)
        trt.IPluginV3OneBuild.__init__(self)
        trt.IPluginV3OneRuntime.__init__(self)
        self.plugin_name = self._name = name
        self.plugin_namespace = fields.NAMESPACE
        self.plugin_version = fields.PLUGIN_VERSION
        self.num_outputs = 1
        self.op, self._order = op, order
        self._serialized: FieldCollection | None = None
        self._views: list[View] = []
        self._launch: Launcher | None = None

    def get_capability_interface(self, capability: Any) -> Self:
        return self

    def clone(self) -> Self:
        return _given_away(type(self)(self._name, self.op, self._order))

    def destroy(self) -> None:
        """TensorRT is done with this plugin. Leave as little as possible behind."""
        self.__dict__.clear()

    def _view(self, desc: Any, position: int) -> View:
        dtype, dims = _dtype(desc.type), tuple(desc.dims)
        if position in self._order.transposed:
            return self._order.view(dtype, dims)
        return view_of(dtype, dims, desc.format.name)

    # Building

    @_remembered
    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        self.op.check_types([_dtype(data_type) for data_type in input_types])
        return [input_types[0]]

    @_remembered
    def get_output_shapes(
        self, inputs: Sequence[Any], shape_inputs: Any, builder: Any
    ) -> list[Any]:
        self.op.check_shapes([(-1,) * len(shape) for shape in inputs])
        given = [[_Expression(shape[i], builder) for i in range(len(shape))] for shape in inputs]

        def constant(size: int) -> _Expression:
            return _Expression(builder.constant(size), builder)

        shapes = [self._order.for_operator(dims, i, constant) for i, dims in enumerate(given)]
        sizes: list[Any] = self._order.for_tensorrt(self.op.output_sizes(shapes), given[0])
        result = trt.DimsExprs(len(sizes))
        for axis, size in enumerate(sizes):
            result[axis] = size.handle
        return [result]

    @_remembered
    def supports_format_combination(self, pos: int, in_out: Sequence[Any], num_inputs: int) -> bool:
        """x and the output share a format. So do operands as large as x; the rest are LINEAR."""
        x, this = in_out[0].desc, in_out[pos].desc
        is_output = pos == num_inputs
        if is_output:
            return bool(this.format == x.format and this.type == x.type)
        if _dtype(this.type) not in ("float32", "float16", "bfloat16", "int8"):
            return False
        if pos == 0:
            ranks = [len(own.desc.dims) for own in in_out[:num_inputs]]
            if self.op.takes_channels_last(ranks) and not self._order.transposed:
                return this.format.name in supported_formats(_dtype(x.type), tuple(x.dims))
            return bool(this.format == trt.TensorFormat.LINEAR)
        like_x = this.type == x.type and tuple(this.dims) == tuple(x.dims)
        return bool(this.format == (x.format if like_x else trt.TensorFormat.LINEAR))

    @_remembered
    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.op.check_shapes(self._order.shapes(tensor.desc.dims for tensor in inputs))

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
        """There is one plan, so there is nothing to choose."""

    @_remembered
    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Compiles and plans here, so that `enqueue` only launches."""
        views = [*map(self._view, inputs, range(len(inputs))), self._view(outputs[0], 0)]
        if views != self._views:
            self._views, self._launch = [], None
            self.op.check_shapes([view.shape for view in views[:-1]])
            self._views, self._launch = views, self.op.launcher(views[:-1], views[-1])

    def enqueue(
        self,
        input_desc: Any,
        output_desc: Any,
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        try:  # not @_remembered: this is the hot path
            if self._launch is None:
                raise FancyError(f"{self._name}: enqueue was called before on_shape_change.")
            self._launch((*inputs, *outputs, workspace), stream)
        except BaseException as error:
            vars(_thread).setdefault("error", error)
            raise


class Creator(trt.IPluginCreatorV3One):  # type: ignore[name-defined,misc]
    def __init__(self, plugin: str) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self.name = self._plugin = plugin
        self.plugin_namespace = fields.NAMESPACE
        self.plugin_version = fields.PLUGIN_VERSION
        self.declare_fields()

    def declare_fields(self) -> None:
        """The parser drops attributes not declared here, so this follows the table as it grows."""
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

registry_lock = threading.RLock()
"""TensorRT's registry crashes when one thread reads it while the ONNX parser runs on another."""


def register_creators() -> None:
    with registry_lock:
        plugins = trt.get_plugin_registry()
        for name, creator in CREATORS.items():
            if not any(known is creator for known in plugins.all_creators):
                if not plugins.register_creator(creator, fields.NAMESPACE):
                    raise FancyError(
                        f"Another {name} plugin holds the namespace {fields.NAMESPACE}."
                    )
