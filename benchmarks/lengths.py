"""BigVGAN v2 in FP16, saved once for 16 to 1,024 frames: its values, speed, stalls and memory.

Each side is loaded from its file in a fresh process, with an empty cache and a quiet GPU.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from benchmarks import report
from benchmarks.turns import gpu_turn, workers
from models import model_path
from trt_fancy import Options, convert, load, rewrite
from trt_fancy.comparison import metrics
from trt_fancy.execution.isolation import in_fresh_process
from trt_fancy.execution.load import load_staged
from trt_fancy.execution.portable import PortableRunner
from trt_fancy.graph.files.io import load_model
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.io.interface import Feeds

TIMED = (1024, 512, 256)
OTHERS = (16, 17, 33, 64, 101, 127, 333)
RANGE = Options("fp16", shapes={"mel": [(1, 100, frames) for frames in (16, 512, 1024)]})


def network() -> ModelProto:
    return load_model(model_path("bigvgan"))


def mel(frames: int) -> Feeds:
    return {"mel": np.random.default_rng(frames).standard_normal((1, 100, frames), np.float32)}


def seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return round(time.perf_counter() - start, 2), result


def save(engine: Path) -> None:
    convert(network(), engine, RANGE, timed=False, path="staged", check=False)


def reference(lengths: tuple[int, ...]) -> dict[int, np.ndarray]:
    model = network()
    with PortableRunner(model, RANGE.profile(model)) as runner:
        return {frames: runner.infer(mel(frames))["audio"] for frames in lengths}


def for_one_length(frames: int) -> float:
    model, options = network(), Options("fp16", shapes={"mel": (1, 100, frames)})
    with load_staged(rewrite(model, options), options.profile(model)) as runner:
        runner.prepare(mel(frames))
        with gpu_turn():
            return round(statistics.median(runner.time(mel(frames), 50)), 3)


def measure(file: Path, others: tuple[int, ...] = ()) -> dict[str, Any]:
    """The values are those of a graph replay. The `others` are lengths that are not timed."""
    os.environ["TRT_FANCY_CACHE"] = f"{file}.cache"
    path: Any = "staged" if file.suffix == ".program" else "engine"
    driver.activate()
    stalls, ms, values = [], {}, {}

    def first_runs(frames: int) -> None:
        stalls.append(seconds(partial(runner.infer, {"mel": -mel(frames)["mel"]}))[0])
        values[frames] = runner.infer(mel(frames))["audio"]

    with ExitStack() as resources:
        with gpu_turn():
            free, _ = driver.call("cuMemGetInfo")
            load_s, runner = seconds(lambda: resources.enter_context(load(file, path=path)))
            for frames in TIMED:
                first_runs(frames)
                ms[frames] = round(statistics.median(runner.time(mel(frames), 30)), 3)
            gpu_mib = (free - driver.call("cuMemGetInfo")[0]) >> 20
            cached_s, _ = seconds(partial(runner.infer, mel(TIMED[0])))
        for frames in others:
            first_runs(frames)
    return {
        "load_s": load_s,
        "stalls_s": stalls[: len(TIMED)],
        # The first run also loads what never changes.
        "new_s": round(statistics.fmean(stalls[1 : len(TIMED)]), 2),
        "cached_s": cached_s,
        "ms": ms,
        "file_mib": round(file.stat().st_size / 2**20),
        "gpu_mib": gpu_mib,
        "values": values,
    }


def errors(got: np.ndarray, true: np.ndarray) -> dict[str, Any]:
    tolerance = metrics.default_tolerance([true], "fp16", on_gpu=True)
    return {
        "passed": metrics.measure([got], [true], tolerance).passed,
        "relative": round(float(np.linalg.norm(got - true) / np.linalg.norm(true)), 5),
    }


def main() -> None:
    given = report.arguments(__doc__, "lengths").parse_args()
    model_path("bigvgan")
    with tempfile.TemporaryDirectory() as folder:
        engine = Path(folder, "bigvgan.engine")
        with workers(len(TIMED) + 2) as pool:
            saved, true = (
                pool.apply_async(save, [engine]),
                pool.apply_async(reference, [TIMED + OTHERS]),
            )
            fixed = dict(zip(TIMED, pool.map(for_one_length, TIMED, chunksize=1), strict=True))
            _, expected = saved.get(), true.get()
        os.environ["CUDA_CACHE_DISABLE"] = "1"  # the driver would remember what those compiled
        sides = {
            "ours": in_fresh_process(partial(measure, Path(f"{engine}.program"), OTHERS)),
            "plain": in_fresh_process(partial(measure, engine)),
        }
    for side in sides.values():
        side["errors"] = {n: errors(got, expected[n]) for n, got in side.pop("values").items()}
    report.save(given.json, fixed=fixed, **sides)
    print(fixed, sides)
    raise SystemExit(not all(own["passed"] for own in sides["ours"]["errors"].values()))


if __name__ == "__main__":
    from benchmarks.lengths import main as by_its_module_name

    by_its_module_name()  # so that a fresh process can find `measure`
