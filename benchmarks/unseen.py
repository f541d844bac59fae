"""Puts public architectures through the default `convert --fp16`, and says what the check did.

On a GPU, each written file is then compared with torch on other data.
"""

import os
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.turns import workers
from models.unseen import UNSEEN, Example
from trt_fancy import FancyError, Options, convert, load
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.runtime.runner import Runner


def _converted(source: Path, engine: Path) -> dict[str, Any]:
    start = time.perf_counter()
    convert(source, engine, Options("fp16"), check=False)
    unchecked, start = time.perf_counter() - start, time.perf_counter()
    check = convert(source, engine, Options("fp16")).check
    assert check
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "unchecked_seconds": round(unchecked, 1),
        "error": max((output.error or 0 for output in check.outputs), default=None),
        "varies": any(output.varies for output in check.outputs),
        "repair": str(check.repair or ""),
        "warnings": check.warnings,
    }


def _distance(got: np.ndarray, true: np.ndarray) -> float:
    return round(float(np.sqrt(np.mean((got - true) ** 2)) / true.std()), 5)


@dataclass(frozen=True)
class Witness:
    """An input, and torch's FP32 output for it."""

    example: np.ndarray
    true: np.ndarray
    torch_fp16_error: float

    def error_of(self, runner: Runner) -> float:
        (got,) = runner.infer(dict.fromkeys(runner.interface.inputs, self.example)).values()
        return _distance(got, self.true)


def exported(make: Callable[[], Example], file: Path, dynamo: bool) -> Witness | None:
    """Writes the model as ONNX. There is a witness only on a GPU."""
    import torch

    from trt_fancy.torch import export

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    module, example = make()
    if driver.why_no_gpu():
        export(module, example, file, dynamo=dynamo)
        return None
    module, given = module.cuda(), example.cuda()
    export(module, given, file, dynamo=dynamo)
    with torch.no_grad():
        true = module(given).cpu().numpy()
        with torch.autocast("cuda", torch.float16):
            half = module(given).float().cpu().numpy()
    torch.cuda.empty_cache()
    return Witness(example.numpy(), true, _distance(half, true))


def measure(name: str, batch: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        source, engine = Path(folder, "model.onnx"), Path(folder, "model.engine")
        try:
            witness = exported(partial(UNSEEN[name], batch), source, name[0].isupper())
            row = {"model": name, **_converted(source, engine)}
            if witness:
                with load(engine) as runner:
                    row["error_to_torch"] = witness.error_of(runner)
                row["torch_fp16_error"] = witness.torch_fp16_error
        except (FancyError, RuntimeError) as error:
            return {"model": name, "failure": str(error)[:500]}
    return row


def main() -> None:
    parser = report.arguments(__doc__, "unseen")
    parser.add_argument("models", nargs="*", default=list(UNSEEN))
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    given, rows = parser.parse_args(), []
    each = partial(measure, batch=given.batch)
    with workers(given.workers) as pool:
        for row in pool.imap_unordered(each, given.models):
            print(row, flush=True)
            rows.append(row)
            report.save(given.json, batch=given.batch, rows=sorted(rows, key=lambda r: r["model"]))


if __name__ == "__main__":
    main()
