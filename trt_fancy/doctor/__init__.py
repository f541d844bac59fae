"""Finds out what this machine can do, by trying it."""

import importlib.metadata
import importlib.util
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from trt_fancy.conversion.convert import convert
from trt_fancy.doctor import specimen
from trt_fancy.execution.isolation import in_fresh_process
from trt_fancy.execution.load import load
from trt_fancy.serving.triton import describe_triton
from trt_fancy_plugins import __version__, files
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.compiler import find_nvcc, nvcc_for_this_driver
from trt_fancy_plugins.trt.flavour import flavour

_SECONDS_ALLOWED = 600


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    """What was found or, if it is not ok, the cause and the fix."""


@cache
def why_no_engines() -> str | None:
    """Why the installed TensorRT cannot run even a plain engine on this GPU, if it cannot."""
    try:
        with load(specimen.model(()), specimen.OPTIONS) as runner:
            runner.infer(specimen.inputs()[0])
    except FancyError as error:
        return str(error)
    return None


def check_one_engine() -> str:
    with tempfile.TemporaryDirectory() as folder:
        engine = Path(folder, "check.engine")
        built = convert(specimen.model(specimen.branches()), engine, specimen.OPTIONS).built
        if reason := why_no_engines():
            raise MachineError(
                f"An engine with {built.plugin_layers} plugin layers builds, but was not run. "
                f"{reason}"
            )
        return in_fresh_process(partial(specimen.check, engine, "engine"), _SECONDS_ALLOWED)


def check_staged() -> str:
    if reason := why_no_engines():
        raise MachineError(f"Not run. {reason}")
    model = specimen.model(specimen.branches())
    return in_fresh_process(partial(specimen.check, model, "staged"), _SECONDS_ALLOWED)


def check_one_engine_once() -> str | None:
    """The same check, once for each TensorRT and GPU that can run plugin engines.

    Returns a note.
    """
    if driver.why_no_gpu() or not find_nvcc():
        return None
    gpu = driver.current_gpu()
    mark = f"checked/{files.digest(__version__, flavour().label, gpu.name, gpu.driver)}"
    if files.cache_get(mark):
        return None
    if reason := why_no_engines():
        return f"This machine cannot run the engine. {reason}"
    result = check_one_engine()
    files.cache_put(mark, b"passed")
    return f"Checked plugin engines on this GPU and TensorRT: {result}."


def _gpu() -> str:
    gpu = driver.current_gpu()
    return f"{gpu.name}, compute capability {gpu.architecture // 10}.{gpu.architecture % 10}"


def _nvcc() -> str:
    if not (path := find_nvcc()):
        raise MachineError(
            "Not found. Install the CUDA toolkit (12 or later) and put nvcc on PATH."
        )
    return f"{nvcc_for_this_driver(path)} ({path})"


def _pycuda() -> str:
    if not importlib.util.find_spec("pycuda"):
        raise MachineError(
            "Not installed, so nvcc is called directly. With a driver present: pip install pycuda"
        )
    return importlib.metadata.version("pycuda")


def _tensorrt() -> str:
    flavour().require_driver()
    ability = "hosts" if flavour().hosts_plugins else "cannot host"
    wheel = f" for CUDA {flavour().cuda_major}" if flavour().cuda_major else ""
    return f"{flavour().label}{wheel}, which {ability} Python plugins"


def diagnose() -> list[Check]:
    probes: dict[str, Callable[[], str]] = {
        "GPU": _gpu,
        "driver": lambda: driver.current_gpu().driver,
        "nvcc": _nvcc,
        "pycuda": _pycuda,
        "TensorRT": _tensorrt,
        "Triton": describe_triton,
        "one-engine path": check_one_engine,
        "staged path": check_staged,
    }
    checks = []
    for name, probe in probes.items():
        try:
            checks.append(Check(name, True, probe()))
        except FancyError as error:
            checks.append(Check(name, False, str(error)))
    return checks
