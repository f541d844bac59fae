"""An engine file, or an ONNX model that is built in memory, checked and ready to run."""

import os
import warnings
from contextlib import nullcontext
from pathlib import Path

from trt_fancy.checking.checked import checked
from trt_fancy.checking.checker import Candidate, CheckingGpu
from trt_fancy.comparison.case import Batches
from trt_fancy.execution.load import load_rewritten
from trt_fancy.graph.files.filetypes import is_engine
from trt_fancy.graph.files.io import Source, load_model
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import rewrite
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.runtime.gpu import GpuRunner
from trt_fancy_plugins.runtime.loading import load as load_saved
from trt_fancy_plugins.saved.reading import ExecutionPath, check_path


def load(
    source: Source,
    options: Options | None = None,
    path: ExecutionPath = "auto",
    device: int | None = None,
    *,
    inputs: Batches = (),
    check: bool = True,
) -> GpuRunner:
    """An engine file, or an ONNX model that is rewritten and built in memory, ready to `infer`.

    Args:
        source: The path of an engine or of an ONNX model, or the model itself.
        options: The precision, the sites and the shapes. Not for an engine.
        path: "engine" for one engine, or "staged" for plain engines with the plugins between
            them. "auto" takes the program that `convert` put beside an engine, if there is one.
            For an ONNX model, it takes one engine wherever this TensorRT can host the plugins.
        device: The number of the GPU. By default, the current one.
        inputs: Batches of real data on which to check an ONNX model. By default, random ones.
        check: Check an ONNX model against the original, and repair it with a warning. Check an
            engine against its known answer. What stays wrong raises WrongResult.
    """
    options = options or Options()
    if isinstance(source, str | os.PathLike) and is_engine(Path(source)):
        if options != Options():
            raise FancyError(
                f"{source} is already built, so its precision, sites and shapes are fixed. "
                "Leave those options out, or give the ONNX model."
            )
        return load_saved(source, path, device, check)
    model = load_model(source)

    def make(chosen: Options) -> Candidate[GpuRunner]:
        profile, result = chosen.profile(model), rewrite(model, chosen)
        runner = load_rewritten(result, profile, chosen, path, device)
        return Candidate(runner, result, [lambda: nullcontext(runner)], runner.close)

    check_path(path)
    if not check or driver.why_no_gpu():  # the model's own faults are reported first
        return make(options).product
    with driver.on_device(driver.current_gpu().index if device is None else device):
        outcome = checked(model, options, inputs, make, CheckingGpu.current(options))
    for doubt in outcome.check.doubts:
        warnings.warn(doubt, stacklevel=2)
    outcome.product.notes.append(str(outcome.check))
    return outcome.product
