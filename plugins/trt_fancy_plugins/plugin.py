"""The IPluginV3 classes and their creators. Importing this module imports TensorRT."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, ParamSpec, Self, TypeVar

import numpy as np

from trt_fancy_plugins import fields, registry
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.flavour import flavour
from trt_fancy_plugins.formats import DTYPES, supported_formats, view_of
from trt_fancy_plugins.launch import Launch
from trt_fancy_plugins.layout import View
from trt_fancy_plugins.op import Op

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


def _view(desc: Any) -> View:
    return view_of(_dtype(desc.type), tuple(desc.dims), desc.format.name)


def _field_type(kind: type) -> Any:
    types = trt.PluginFieldType
    return {str: types.CHAR, float: types.FLOAT32}.get(kind, types.INT32)


class FieldCollection:
    """A PluginFieldCollection and the memory that it points into, which TensorRT does not hold."""

    def __init__(self, values: Mapping[str, fields.Value]) -> None:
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


class FancyPlugin(
    trt.IPluginV3,  # type: ignore[name-defined,misc]
    trt.IPluginV3OneCore,  # type: ignore[name-defined,misc]
    trt.IPluginV3OneBuild,  # type: ignore[name-defined,misc]
    trt.IPluginV3OneRuntime,  # type: ignore[name-defined,misc]
):
    """Runs one Op. It owns no device memory: parameter tensors arrive as inputs."""

    NAME: ClassVar[str]

    def __init__(self, op: Op) -> None:
        trt.IPluginV3.__init__(self)
        trt.IPluginV3OneCore.__init__(self)
        trt.IPluginV3OneBuild.__init__(self)
        trt.IPluginV3OneRuntime.__init__(self)
        self.plugin_name = self.NAME
        self.plugin_namespace = fields.NAMESPACE
        self.plugin_version = fields.PLUGIN_VERSION
        self.num_outputs = 1
        self.op = op
        self._serialized: FieldCollection | None = None
        self._views: list[View] = []
        self._launch: Launch | None = None

    def get_capability_interface(self, capability: Any) -> Self:
        return self

    def clone(self) -> Self:
        return _given_away(type(self)(self.op))

    def destroy(self) -> None:
        """TensorRT is done with this plugin. Leave as little as possible behind."""
        self.__dict__.clear()

    # Building

    @_remembered
    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        self.op.check_types([_dtype(data_type) for data_type in input_types])
        return [input_types[0]]

    @_remembered
    def get_output_shapes(
        self, inputs: Sequence[Any], shape_inputs: Any, builder: Any
    ) -> list[Any]:
        operations = trt.DimensionOperation

        def is_one(size: Any) -> bool:
            return bool(size.is_constant() and size.get_constant_value() == 1)

        def broadcast(a: Any, b: Any) -> Any:
            if is_one(a) or (b.is_constant() and not is_one(b)):
                return b
            if is_one(b) or a.is_constant():
                return a
            # max(a, b) would be wrong for 0 and 1, so multiply it by min(a, b, 1).
            least = builder.operation(operations.MIN, a, b)
            present = builder.operation(operations.MIN, least, builder.constant(1))
            return builder.operation(
                operations.PROD, builder.operation(operations.MAX, a, b), present
            )

        placements = self.op.placements([len(shape) for shape in inputs])
        sizes: dict[int, Any] = {}
        for position, (shape, placement) in enumerate(zip(inputs, placements, strict=True)):
            for index, axis in enumerate(() if self.op.is_per_axis(position) else placement):
                sizes[axis] = (
                    broadcast(sizes[axis], shape[index]) if axis in sizes else shape[index]
                )
        result = trt.DimsExprs(len(sizes))
        for axis, size in sizes.items():
            result[axis] = size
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
            same_rank = len(x.dims) == len(in_out[num_inputs].desc.dims)
            formats = supported_formats(_dtype(x.type), tuple(x.dims)) if same_rank else ["LINEAR"]
            return this.format.name in formats
        like_x = this.type == x.type and tuple(this.dims) == tuple(x.dims)
        return bool(this.format == (x.format if like_x else trt.TensorFormat.LINEAR))

    @_remembered
    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.op.output_shape([tuple(tensor.desc.dims) for tensor in inputs])

    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        return 0

    def get_fields_to_serialize(self) -> Any:
        self._serialized = self._serialized or FieldCollection(fields.encode(self.op))
        return self._serialized.collection

    # Running

    def attach_to_context(self, context: Any) -> Self:
        return self.clone()

    def set_tactic(self, tactic: int) -> None:
        """There is one kernel, so there is nothing to choose."""

    @_remembered
    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Compiles and plans here, so that `enqueue` only launches."""
        views = [_view(desc) for desc in (*inputs, *outputs)]
        if views != self._views:
            self._views, self._launch = [], None
            self.op.output_shape([view.shape for view in views[:-1]])
            self._views, self._launch = views, Launch(self.op, views[:-1], views[-1])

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
                raise FancyError(f"{self.NAME}: enqueue was called before on_shape_change.")
            self._launch((*inputs, *outputs), stream)
        except BaseException as error:
            vars(_thread).setdefault("error", error)
            raise


class FancyActivation(FancyPlugin):
    """y = f(x)"""

    NAME = fields.ACTIVATION


class FusedBiasAct(FancyPlugin):
    """y = clamp(gain * f(x * scale + bias + addend) * gate + offset)"""

    NAME = fields.BIAS_ACT


class FancyBatchNorm(FancyPlugin):
    """y = f((x - mean) / sqrt(variance + epsilon) * gamma + beta), or its folded form"""

    NAME = fields.BATCH_NORM


class FusedBiasActGrad(FancyPlugin):
    """y = grad * gain * f'(x + bias), or the same with f''"""

    NAME = fields.GRADIENT


class Creator(trt.IPluginCreatorV3One):  # type: ignore[name-defined,misc]
    def __init__(self, plugin_class: type[FancyPlugin]) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self._plugin_class = plugin_class
        self.name = plugin_class.NAME
        self.plugin_namespace = fields.NAMESPACE
        self.plugin_version = fields.PLUGIN_VERSION
        self.declare_fields()

    def declare_fields(self) -> None:
        """The parser drops attributes not declared here, so this follows the table as it grows."""
        self._declared = [
            trt.PluginField(name, np.array([]), _field_type(kind))
            for name, kind in fields.field_kinds().items()
        ]
        self.field_names = trt.PluginFieldCollection(self._declared)

    @_remembered
    def create_plugin(self, name: str, collection: Any, phase: Any) -> FancyPlugin:
        try:
            given = (collection[index] for index in range(len(collection)))
            op = fields.decode({field.name: field.data for field in given})
        except FancyError as error:
            raise FancyError(f"Plugin {name!r}: {error}") from error
        return _given_away(self._plugin_class(op))


CREATORS = {
    cls.NAME: Creator(cls)
    for cls in (FancyActivation, FusedBiasAct, FancyBatchNorm, FusedBiasActGrad)
}
registry.listeners.extend(creator.declare_fields for creator in CREATORS.values())
_registering = threading.Lock()


def register_creators() -> None:
    plugins = trt.get_plugin_registry()
    with _registering:
        for name, creator in CREATORS.items():
            if not any(known is creator for known in plugins.all_creators):
                if not plugins.register_creator(creator, fields.NAMESPACE):
                    raise FancyError(
                        f"Another {name} plugin holds the namespace {fields.NAMESPACE}."
                    )
