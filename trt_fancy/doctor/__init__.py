"""Finds out what this machine can do, by trying it."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from trt_fancy.conversion.convert import convert
from trt_fancy.conversion.load import load
from trt_fancy.doctor import specimen
from trt_fancy.execution.isolation import in_fresh_process
from trt_fancy.serving.triton import describe_triton
from trt_fancy_plugins import __version__, files
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.compiler import describe_compiler, why_no_compiler
from trt_fancy_plugins.saved.reading import ExecutionPath
from trt_fancy_plugins.trt.flavour import flavour

_SECONDS_ALLOWED = 600


@dataclass(frozen=True)
class MachineCheck:
    name: str
    ok: bool
    detail: str
    """What was found or, if it is not ok, the cause and the fix."""


@cache
def why_no_engines() -> str | None:
    """Why the installed TensorRT cannot run even a plain engine on this GPU, if it cannot."""
    try:
        with load(specimen.model(()), specimen.OPTIONS, check=False) as runner:
            runner.infer(specimen.inputs()[0])
    except FancyError as error:
        return str(error)
    return None


def _check_path(path: ExecutionPath) -> str:
    """Converts the model of all plugins, and runs the saved file in a fresh process."""
    if path == "staged" and (reason := why_no_engines()):
        raise MachineError(f"Not run. {reason}")
    with tempfile.TemporaryDirectory() as folder:
        model, engine = specimen.model(specimen.branches()), Path(folder, "check.engine")
        built = convert(model, engine, specimen.OPTIONS, timed=False, path=path, check=False).built
        if reason := why_no_engines():
            raise MachineError(
                f"An engine with {built.plugin_layers} plugin layers builds, but was not run. "
                f"{reason}"
            )
        return in_fresh_process(partial(specimen.check, engine, path), _SECONDS_ALLOWED)


def check_one_engine_once() -> str | None:
    """Checks the one-engine path, once for each TensorRT and GPU. Returns a note for the user."""
    if driver.why_no_gpu() or why_no_compiler():
        return None
    gpu = driver.current_gpu()
    mark = f"checked/{files.digest(__version__, flavour().label, gpu.name, gpu.driver)}"
    if files.cache_get(mark):
        return None
    if reason := why_no_engines():
        return f"This machine cannot run the engine. {reason}"
    result = _check_path("engine")
    files.cache_put(mark, b"passed")
    return f"Checked plugin engines on this GPU and TensorRT: {result}."


def _gpu() -> str:
    gpu = driver.current_gpu()
    return f"{gpu.name}, compute capability {gpu.architecture // 10}.{gpu.architecture % 10}"


def _tensorrt() -> str:
    flavour().require_driver()
    ability = "hosts" if flavour().hosts_plugins else "cannot host"
    wheel = f" for CUDA {flavour().cuda_major}" if flavour().cuda_major else ""
    return f"{flavour().label}{wheel}, which {ability} Python plugins"


def diagnose() -> list[MachineCheck]:
    probes: dict[str, Callable[[], str]] = {
        "GPU": _gpu,
        "driver": lambda: driver.current_gpu().driver,
        "compiler": describe_compiler,
        "TensorRT": _tensorrt,
        "Triton": describe_triton,
        "one-engine path": partial(_check_path, "engine"),
        "staged path": partial(_check_path, "staged"),
    }
    checks = []
    for name, probe in probes.items():
        try:
            checks.append(MachineCheck(name, True, probe()))
        except FancyError as error:
            checks.append(MachineCheck(name, False, str(error)))
    return checks
