"""The CUDA driver, through cuda-bindings, on the primary context that TensorRT and torch share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from trt_fancy_plugins.errors import MachineError

FIRST_DRIVER = {12: 525, 13: 580}
"""The first driver branch for each major version of CUDA."""


@cache
def api() -> Any:
    """The `cuda.bindings.driver` module, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise MachineError(
            "This step needs a GPU and cuda-bindings. Install it: pip install cuda-bindings"
        ) from error
    try:
        (status,) = driver.cuInit(0)
    except Exception as error:  # the type depends on the version of cuda-bindings
        raise MachineError(
            "This step needs an NVIDIA GPU, and no driver was found (libcuda.so.1). "
            "Run it on a machine where nvidia-smi works."
        ) from error
    if status:
        raise MachineError(
            f"This step needs an NVIDIA GPU, and the driver offers none ({status.name}). "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    return driver


def failure(name: str, status: Any) -> MachineError:
    advice = {
        "CUDA_ERROR_OUT_OF_MEMORY": " The GPU is out of memory: use smaller shapes or free some.",
        "CUDA_ERROR_NO_BINARY_FOR_GPU": " Convert the model on this GPU.",
    }
    return MachineError(f"{name} failed with {status.name}.{advice.get(status.name, '')}")


def call(name: str, *arguments: Any) -> Any:
    """Calls a driver function and returns its result, or raises."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise failure(name, status)
    return results[0] if len(results) == 1 else results


def why_no_gpu() -> str | None:
    try:
        api()
    except MachineError as error:
        return str(error)
    return None


def cuda_version() -> tuple[int, int] | None:
    """The latest CUDA that the driver supports. None without a GPU."""
    if why_no_gpu():
        return None
    version = call("cuDriverGetVersion")
    return version // 1000, version % 1000 // 10


def require_cuda(major: int, what: str, alternative: str) -> None:
    """Raises MachineError if `what`, made for that CUDA, is too new for the driver."""
    if (supported := cuda_version()) and supported[0] < major:
        branch = f"R{FIRST_DRIVER[major]} or later" if major in FIRST_DRIVER else "a later one"
        otherwise = f" Or: {alternative}" if supported[0] in FIRST_DRIVER else ""
        raise MachineError(
            f"{what} is for CUDA {major}, and this driver stops at CUDA "
            f"{supported[0]}.{supported[1]}. Update the driver to {branch}.{otherwise}"
        )


@cache
def _primary_context(device: int) -> Any:
    # Retained once and never released: unbalanced contexts crash at exit.
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device))


def context() -> int:
    """The handle of this thread's context, or 0."""
    return int(api().cuCtxGetCurrent()[1])


def activate() -> int:
    """Returns this thread's context. A worker thread starts with none, and gets GPU 0's."""
    if not context():
        call("cuCtxSetCurrent", _primary_context(0))
    return context()


@contextmanager
def on_device(index: int) -> Iterator[int]:
    """Makes a context of that GPU current, yields its handle, and restores the caller's."""
    if int(current := call("cuCtxGetCurrent")) and int(call("cuCtxGetDevice")) == index:
        yield int(current)
        return
    call("cuCtxSetCurrent", _primary_context(index))
    try:
        yield int(_primary_context(index))
    finally:
        if int(current):
            call("cuCtxSetCurrent", current)


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    architecture: int
    driver: str


@cache
def _describe(index: int) -> Gpu:
    attribute = api().CUdevice_attribute
    major, minor = (
        call("cuDeviceGetAttribute", key, index)
        for key in (
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = call("cuDeviceGetName", 128, index).split(b"\0")[0].decode()
    return Gpu(index, name, 10 * major + minor, "CUDA {}.{}".format(*cuda_version() or ()))


def current_device() -> int:
    """Returns the index of this thread's GPU, without creating a context."""
    return int(call("cuCtxGetDevice")) if context() else 0


def is_held_exclusively(index: int) -> bool:
    """Whether this process has a context on that GPU, and its mode admits only one process."""
    mode = call(
        "cuDeviceGetAttribute", api().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, index
    )
    _, is_active = call("cuDevicePrimaryCtxGetState", index)
    is_used = bool(is_active or context())
    return is_used and mode == api().CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS


def current_gpu() -> Gpu:
    activate()
    return _describe(current_device())
