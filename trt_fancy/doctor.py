"""Finds out what this machine can do, by trying it."""

import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from trt_fancy.conversion.convert import convert
from trt_fancy.execution.load import load
from trt_fancy.graph.io import save_model
from trt_fancy.graph.nodes import make_node
from trt_fancy.inputs.feeds import save_arrays
from trt_fancy.options import Options
from trt_fancy.serving.triton import describe_triton
from trt_fancy_plugins import Op, __version__, files
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.compiler import find_nvcc
from trt_fancy_plugins.trt.flavour import flavour

_X = np.linspace(-4, 4, 2 * 8 * 5 * 5, dtype=np.float32).reshape(2, 8, 5, 5)
_VECTOR = np.linspace(0.5, 2, 8, dtype=np.float32)
_OPS = (
    Op("gelu"),
    Op("mish", operands=("bias",), axes=(1,), gain=1.5),
    Op("tanh", operands=("mean", "variance"), axes=(1,)),
)


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    """What was found or, if it is not ok, the cause and the fix."""


def _tiny_model(ops: tuple[Op, ...]) -> ModelProto:
    """Negation, then each plugin in turn."""
    nodes = [helper.make_node("Neg", ["x"], ["t0"])]
    nodes += [
        make_node(op, [f"t{i}", *["v"] * len(op.operands)], f"t{i + 1}") for i, op in enumerate(ops)
    ]
    x, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, _X.shape) for n in ("x", f"t{len(ops)}")
    )
    graph = helper.make_graph(nodes, "check", [x], [y], [numpy_helper.from_array(_VECTOR, "v")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


@cache
def why_no_engines() -> str | None:
    """Why the installed TensorRT cannot run even a plain engine on this GPU, if it cannot."""
    try:
        with load(_tiny_model(())) as runner:
            runner.infer({"x": _X})
    except FancyError as error:
        return str(error)
    return None


def _run_in_fresh_process(model: Path, *flags: str) -> str:
    inputs, outputs = model.with_name("in.npz"), model.with_name("out.npz")
    save_arrays(inputs, {"x": _X})
    command = [sys.executable, "-m", "trt_fancy", "run", model, "--inputs", inputs, "-o", outputs]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TRT_FANCY_TENSORRT": flavour().name,
    }
    try:
        done = subprocess.run(
            [*map(str, command), *flags],
            capture_output=True,
            text=True,
            env=environment,
            timeout=300,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise MachineError("A fresh process did not finish within five minutes.") from error
    if done.returncode:
        raise MachineError(
            f"A fresh process failed with code {done.returncode}: {done.stderr.strip()[-500:]}"
        )
    expected = -_X.astype(np.float64)
    for op in _OPS:
        expected = op.reference(expected, *[_VECTOR] * len(op.operands))
    with np.load(outputs) as results:
        error_size = float(np.abs(results[f"t{len(_OPS)}"] - expected).max())
    if not error_size < 1e-5:
        raise MachineError(
            f"The plugins gave wrong values, off by {error_size:.2g}. "
            "Use --path staged, and report this."
        )
    return f"three plugins ran in a fresh process, worst error {error_size:.1e}"


def check_one_engine() -> str:
    with tempfile.TemporaryDirectory() as folder:
        engine = Path(folder, "check.engine")
        convert(_tiny_model(_OPS), engine, Options())
        if reason := why_no_engines():
            raise MachineError(
                f"An engine with three plugin layers builds, but was not run. {reason}"
            )
        return _run_in_fresh_process(engine)


def check_staged() -> str:
    if reason := why_no_engines():
        raise MachineError(f"Not run. {reason}")
    with tempfile.TemporaryDirectory() as folder:
        save_model(_tiny_model(_OPS), Path(folder, "check.onnx"))
        return _run_in_fresh_process(Path(folder, "check.onnx"), "--path", "staged")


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
    text = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout
    if not (found := re.search(r"release ([\d.]+)", text)):
        raise MachineError(f"{path} does not run. Install the CUDA toolkit again.")
    return f"{found[1]} ({path})"


def _pycuda() -> str:
    if not importlib.util.find_spec("pycuda"):
        raise MachineError(
            "Not installed, so nvcc is called directly. With a driver present: pip install pycuda"
        )
    return importlib.metadata.version("pycuda")


def _tensorrt() -> str:
    ability = "hosts" if flavour().hosts_plugins else "cannot host"
    return f"{flavour().label}, which {ability} Python plugins"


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
