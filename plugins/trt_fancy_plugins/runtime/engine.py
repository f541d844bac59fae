"""A deserialized engine, and the kernels that TensorRT-RTX compiles for it."""

from contextlib import ExitStack

from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.io.interface import Interface
from trt_fancy_plugins.io.profiles import Profile, ShapeRange
from trt_fancy_plugins.io.tensors import TensorInfo
from trt_fancy_plugins.trt import layers, log
from trt_fancy_plugins.trt.flavour import flavour
from trt_fancy_plugins.trt.formats import DTYPES
from trt_fancy_plugins.trt.layers import Layer
from trt_fancy_plugins.trt.names import model_name
from trt_fancy_plugins.trt.registration import register_plugins


class Engine:
    """It is released with `resources`."""

    def __init__(self, plan: bytes, resources: ExitStack) -> None:
        driver.activate()
        register_plugins()
        log.begin()
        self._runtime = flavour().new_runtime(log.logger())
        self.handle = engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise log.failure(
                f"{flavour().label} cannot load the engine",
                "It is damaged, or was built by another TensorRT. Convert the ONNX model again.",
            )
        resources.callback(self._close)
        given = flavour().module.TensorIOMode.INPUT
        names = list(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        inputs = [name for name in names if engine.get_tensor_mode(name) == given]
        self.input_names = {model_name(n, set(names) - set(inputs)): n for n in inputs}
        """The engine's name for each input of the model."""
        self.is_dynamic = any(
            -1 in tuple(engine.get_tensor_shape(n)) or engine.is_shape_inference_io(n)
            for n in names
        )
        self.digest = files.digest(plan)
        self.cache: RuntimeCache | None = None

    def _close(self) -> None:
        del self.handle, self._runtime

    def reads_on_host(self, name: str) -> bool:
        """Whether the values of the model's input `name` decide a shape in this engine."""
        location = self.handle.get_tensor_location(self.input_names[name])
        return bool(location == flavour().module.TensorLocation.HOST)

    @property
    def interface(self) -> Interface:
        engine, trt = self.handle, flavour().module
        dtypes, outputs = {}, {}
        known_as = {tensor: name for name, tensor in self.input_names.items()}
        parts = [Profile() for _ in range(engine.num_optimization_profiles)]
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            dtype = DTYPES.get(engine.get_tensor_dtype(name).name)
            shape = tuple(engine.get_tensor_shape(name))
            is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
            on_host = engine.get_tensor_location(name) == trt.TensorLocation.HOST
            is_linear = flavour().is_linear(engine, name)
            if not dtype or not is_linear or (on_host and not is_input):
                raise FancyError(
                    f"The engine's tensor {name!r} is not a plain array on the device. "
                    "Build the engine with trt-fancy convert, or run it with TensorRT's own API."
                )
            if not is_input:
                outputs[name] = TensorInfo(dtype, tuple(n if n >= 0 else None for n in shape))
                continue
            dtypes[known_as[name]] = dtype
            for index, part in enumerate(parts):
                ends = engine.get_tensor_profile_shape(name, index) if -1 in shape else [shape] * 3
                part[known_as[name]] = ShapeRange(*map(tuple, ends))
                if on_host:  # the binding takes the index first, whatever its signature says
                    ends = engine.get_tensor_profile_values(index, name)
                    part.contents[known_as[name]] = ShapeRange(*map(tuple, ends))
        return Interface.within(Profile.around(parts), dtypes, outputs)

    @property
    def layers(self) -> list[Layer]:
        return layers.of_engine(self.handle)


class RuntimeCache:
    """The kernels that TensorRT-RTX has compiled for `engines`, kept in our cache on disk.

    Only one thread at a time may compile into it: TensorRT-RTX 1.6 has crashed with more.

    Engines with the same `lineage` are variants of one model. One that has no kernels of its own
    yet starts from those of the latest, and so compiles only the kernels that differ.
    """

    def __init__(self, engines: list[Engine], resources: ExitStack, lineage: str = "") -> None:
        digests = (engine.digest for engine in engines)
        self._name = f"runtime/{files.digest(*digests, flavour().label, driver.current_gpu().name)}"
        self._is_dynamic = any(engine.is_dynamic for engine in engines)
        saved = files.cache_get(self._name) or b""
        self._saved_size = len(saved)
        self._latest = lineage and f"runtime/{lineage}.latest"
        if not saved and self._latest and (name := files.cache_get(self._latest)):
            saved = files.cache_get(name.decode()) or b""
        self._config = engines[0].handle.create_runtime_config()
        self.handle = self._config.create_runtime_cache()
        if saved and not self.handle.deserialize(saved):
            self.handle.reset()
            self._saved_size = 0
        resources.callback(self._close)
        for engine in engines:
            engine.cache = self

    def save(self) -> None:
        # TensorRT-RTX 1.6 leaks about 150 kB in each serialize() and deserialize() of its cache.
        if self._is_dynamic or not self._saved_size:
            if len(data := bytes(self.handle.serialize() or b"")) > self._saved_size:
                files.cache_put(self._name, data)
                self._saved_size = len(data)
                if self._latest:
                    files.cache_put(self._latest, self._name.encode())

    def _close(self) -> None:
        self.save()
        del self.handle, self._config
