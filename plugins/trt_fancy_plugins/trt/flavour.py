"""Picks `tensorrt`, `tensorrt_rtx` or `tensorrt_lean`, and holds the differences between them."""

import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import threading
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

from trt_fancy_plugins.errors import MachineError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.trt import rtx_parser

_PRODUCTS = {
    "tensorrt": "TensorRT",
    "tensorrt_rtx": "TensorRT-RTX",
    "tensorrt_lean": "TensorRT-Lean",
}
MODULES = tuple(_PRODUCTS)
_FIRST_WITH_PLUGINS = {"tensorrt": (10, 7), "tensorrt_rtx": (1, 7), "tensorrt_lean": (10, 7)}
_lock = threading.Lock()

registry_lock = threading.RLock()
"""TensorRT's registry crashes when one thread reads it while the ONNX parser runs on another."""

TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
_tf32_pinned: set[bool] = set()


def tf32_overridden() -> bool:
    return os.environ.get(TF32_OVERRIDE) == "0"


@dataclass(frozen=True)
class Flavour:
    """The TensorRT in use: its Python `module`, and that module's `name`."""

    module: Any
    name: str

    @property
    def is_rtx(self) -> bool:
        return self.name == "tensorrt_rtx"

    @property
    def is_lean(self) -> bool:
        """The lean runtime loads version-compatible engines, and builds nothing."""
        return self.name == "tensorrt_lean"

    @property
    def label(self) -> str:
        return f"{_PRODUCTS[self.name]} {self.module.__version__}"

    @cached_property
    def cuda_major(self) -> int | None:
        """The CUDA version of its wheel. None without a wheel, or if both are installed."""
        found = []
        for major in driver.FIRST_DRIVER if f"{self.name}_libs" in sys.modules else ():
            with suppress(importlib.metadata.PackageNotFoundError):
                importlib.metadata.version(f"{self.name}_cu{major}_libs")
                found.append(major)
        return found[0] if len(found) == 1 else None

    @property
    def names_formats(self) -> bool:
        """The lean runtime's Python lacks TensorFormat, so reading any format raises."""
        return not self.is_lean

    @property
    def hosts_plugins(self) -> bool:
        version = tuple(map(int, re.findall(r"\d+", self.module.__version__)[:2]))
        return version >= _FIRST_WITH_PLUGINS[self.name]

    @property
    def has_half_hwc(self) -> bool:
        """Whether an engine's FP16 inputs and outputs can be channels-last without padding."""
        return self.is_rtx and self.hosts_plugins

    @property
    def builds_without_gpu(self) -> bool:
        return self.is_rtx

    @property
    def caches_at_build(self) -> bool:
        """TensorRT times kernels as it builds; RTX compiles them as it loads."""
        return not self.is_rtx

    @property
    def logs_layers(self) -> bool:
        """RTX lists an engine's kernels as it builds, so reading them needs no GPU."""
        return self.is_rtx

    def loads_plans_of(self, label: str) -> bool:
        """A plan loads only in the release that built it. The build number does not matter."""
        return label.split(".")[:3] == self.label.replace("-Lean", "").split(".")[:3]

    def require_plugins(self) -> None:
        if not self.hosts_plugins:
            raise MachineError(
                f"{self.label} cannot put Python plugins in an engine. Install TensorRT 10.7+ or "
                "TensorRT-RTX 1.7+; or run them staged (--path staged); or build an engine "
                "that needs none, with --no-python."
            )
        if self.is_rtx:
            rtx_parser.require_short_name()

    def require_driver(self) -> None:
        """On a driver that is too old for it, TensorRT gives no reason, or crashes."""
        if self.cuda_major:
            package = self.name.replace("_", "-")
            wheel = f"{package}-cu{self.cuda_major}"
            wheels = f"{package} {wheel} {wheel}-libs {wheel}-bindings"
            driver.require_cuda(
                self.cuda_major,
                self.label,
                f"pip uninstall {wheels} && pip install {package}-cu12 'cuda-bindings<13'",
            )

    def require_builder(self) -> None:
        if self.is_lean:
            raise MachineError(
                f"{self.label} only runs engines. To build one: pip install tensorrt. Or convert "
                "the model elsewhere with --version-compatible, and bring the engine here."
            )

    def _start(self, kind: str, logger: Any) -> Any:
        self.require_driver()
        if not self.is_lean:
            # The parser imports RoiAlign, DeformConv and others as NVIDIA's own plugins.
            with registry_lock:
                self.module.init_libnvinfer_plugins(logger, "")
        try:
            return getattr(self.module, kind)(logger)
        except TypeError as error:  # how the bindings report a null pointer
            raise MachineError(
                f"{self.label} could not start its {kind.lower()} on this GPU and driver. "
                "See what `trt-fancy doctor` advises."
            ) from error

    def new_builder(self, logger: Any) -> Any:
        """`logger` must live as long as the process."""
        self.require_builder()
        return self._start("Builder", logger)

    def new_runtime(self, logger: Any) -> Any:
        """`logger` must live as long as the process."""
        driver.activate()  # with no driver, deserializing crashes
        runtime = self._start("Runtime", logger)
        if not self.is_rtx:  # a version-compatible plan carries the runtime that reads it
            runtime.engine_host_code_allowed = True
        return runtime

    def is_linear(self, engine: Any, tensor: str) -> bool:
        if self.names_formats:
            return bool(engine.get_tensor_format(tensor) == self.module.TensorFormat.LINEAR)
        return "linear" in engine.get_tensor_format_desc(tensor).lower()

    def new_network(self, builder: Any) -> Any:
        # By its enum: the bit moved between TensorRT 10 and 11.
        return builder.create_network(
            1 << int(self.module.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        )

    def pin_tf32(self, architecture: int | None, override: bool, wants_exact: bool = False) -> None:
        """On Hopper, RTX uses TF32 whatever the builder's flag says, unless TF32_OVERRIDE is 0.

        It reads that variable once for the process, and an engine loads only under the value that
        it was built with. So the first build or load decides.
        """
        if self.is_rtx and architecture == 90:
            with _lock:
                if override and not _tf32_pinned:
                    os.environ.setdefault(TF32_OVERRIDE, "0")
                _tf32_pinned.add(True)
            if wants_exact and not tf32_overridden():
                warnings.warn(
                    f"FP32 layers use TF32 in this process. Set {TF32_OVERRIDE}=0.", stacklevel=2
                )

    def specialises_lazily(self, architecture: int) -> bool:
        """Whether a new shape can run on general kernels while its own are being compiled.

        On Hopper, TensorRT-RTX waits for the compiler under every strategy.
        """
        return self.is_rtx and architecture != 90

    def new_context(
        self, engine: Any, cached: Any, allocates: bool = True, lazy: bool = False
    ) -> tuple[Any, Any]:
        """An execution context and, for RTX, its runtime config, which must outlive it.

        `cached` is RTX's runtime cache, or None. If `allocates` is false, the caller must provide
        scratch memory. A `lazy` context runs general kernels while a new shape's are compiled.
        """
        ways = self.module.ExecutionContextAllocationStrategy
        allocation = ways.STATIC if allocates else ways.USER_MANAGED
        if not self.is_rtx:
            return engine.create_execution_context(allocation), None
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(allocation)
        strategies = self.module.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = (
            strategies.LAZY if lazy else strategies.EAGER
        )
        if cached is not None:
            config.set_runtime_cache(cached)
        return engine.create_execution_context(config), config


class PlanHeader(NamedTuple):
    size: int
    label: str


def rtx_plan_header(plan: bytes) -> PlanHeader | None:
    """The length and version at the start of a TensorRT-RTX plan, in the layout of 1.6 and 1.7."""
    if plan[:16] != b"vtrt\0\0\0\0\2\0\0\0\0\0\0\0" or len(plan) < 28 or plan[24] >= 10:
        return None
    version = ".".join(map(str, plan[24:28]))
    return PlanHeader(int.from_bytes(plan[16:24], "little"), f"TensorRT-RTX {version}")


def _candidates() -> list[str]:
    if chosen := os.environ.get("TRT_FANCY_TENSORRT"):
        if chosen not in MODULES:
            raise MachineError(
                f"TRT_FANCY_TENSORRT must be one of {', '.join(MODULES)}, not {chosen!r}."
            )
        return [chosen]
    if os.environ.get("POLYGRAPHY_USE_TENSORRT_RTX", "0") != "0":
        return ["tensorrt_rtx"]
    return sorted(MODULES, key=lambda name: name not in sys.modules)


@cache
def _load() -> Flavour:
    problem = "is not installed"
    for name in _candidates():
        if importlib.util.find_spec(name):
            try:
                if name == "tensorrt_rtx":
                    rtx_parser.linked_folder()
                return Flavour(importlib.import_module(name), name)
            except (ImportError, OSError) as error:
                problem = f"does not import ({error})"
    raise MachineError(
        f"TensorRT {problem}. Install trt-fancy with an extra, which also brings NVRTC and "
        'cuda-bindings: pip install ".[tensorrt]" (data-centre GPUs), or pip install ".[rtx]" '
        "(RTX GPUs, or building without a GPU)."
    )


def flavour() -> Flavour:
    """The TensorRT in use: $TRT_FANCY_TENSORRT, or one that is imported, or the first installed."""
    with _lock:
        return _load()
