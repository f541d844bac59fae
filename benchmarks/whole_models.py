"""Times the files that `convert` writes in FP16, beside plain TensorRT and torch.compile.

A model in which `auto` takes no site is plain TensorRT's own, so its row has no times.
"""

import os
import statistics
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from benchmarks import report
from benchmarks.model_cases import CASES, FORCED
from benchmarks.turns import gpu_turn, workers
from models import entry, model_path
from trt_fancy import Options, convert, load, rewrite
from trt_fancy.graph.files.io import load_model
from trt_fancy.inputs.feeds import index_limits
from trt_fancy.inputs.seeded import random_feeds
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.runtime.gpu import GpuRunner

_MOST_ROUNDS = 8
Timer = Callable[[int], list[float]]
"""Gives the milliseconds of each of that many runs."""


def medians(timers: Mapping[str, Timer]) -> dict[str, float]:
    """The sides take turns, until three rounds agree: a paused process may have work queued."""
    rounds: dict[str, list[float]] = {side: [] for side in timers}
    with gpu_turn():
        repeats = {side: min(int(100 / min(timer(1))) + 1, 20) for side, timer in timers.items()}
        for count in range(1, _MOST_ROUNDS + 1):
            for side, timer in timers.items():
                rounds[side] = [*rounds[side][-2:], statistics.median(timer(repeats[side]))]
            if count >= 3 and all(max(own) < 1.03 * min(own) for own in rounds.values()):
                break
    return {side: round(statistics.median(own), 4) for side, own in rounds.items()}


def saved_files(
    model: ModelProto, options: Options, stack: ExitStack
) -> tuple[GpuRunner, GpuRunner]:
    """Plain TensorRT and ours. Beside a staged program, the engine is usually the plain one."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    ours = plain = folder / "ours.engine"
    if convert(model, ours, options, timed=False, check=False).built.plugin_layers:
        convert(
            model,
            plain := folder / "plain.engine",
            replace(options, sites="none", include=()),
            check=False,
        )
    return stack.enter_context(load(plain, path="engine")), stack.enter_context(load(ours))


def compiled(
    name: str, model: ModelProto, feeds: Feeds, runner: GpuRunner, channels_last: bool
) -> tuple[Timer, Any]:
    """torch.compile in its default mode, replayed as a CUDA graph, and its first output."""
    import torch

    from benchmarks.torch_peer import torch_model

    shapes = {key: array.shape for key, array in feeds.items()}
    module = torch_model(name, model, shapes, channels_last=channels_last)
    options = {"layout_optimization": channels_last}
    function = torch.compile(module, fullgraph=True, dynamic=False, options=options)
    graph = torch.cuda.CUDAGraph()
    inputs = [torch.tensor(array, device="cuda") for array in feeds.values()]
    with torch.no_grad():
        first = function(*inputs)[0].cpu().numpy()
        with torch.cuda.graph(graph):
            outputs = function(*inputs)

    def timer(repeats: int, held: object = (module, inputs, outputs)) -> list[float]:
        with torch.cuda.stream(torch.cuda.ExternalStream(runner.stream.handle)):
            return runner.stream.time(graph.replay, repeats, warm_up=1)

    return timer, first


def forget_torch() -> None:
    """Dynamo compiles one function only a few times."""
    import torch

    torch.compiler.reset()
    torch.cuda.empty_cache()


def distance(got: np.ndarray, plain: np.ndarray) -> float:
    return round(float(np.linalg.norm(got - plain) / np.linalg.norm(plain)), 5)


def measure(case: tuple[str, int], with_torch: bool) -> dict[str, Any]:
    name, batch = case
    model = load_model(model_path(name))
    options = Options("fp16", "auto", entry(name).shapes(batch), include=FORCED.get(name, ()))
    row: dict[str, Any] = {"model": name, "batch": batch}
    row["plugins"] = rewrite(model, options).plugin_nodes
    if not row["plugins"]:
        return row
    with ExitStack() as stack:
        plain, ours = saved_files(model, options, stack)
        feeds = random_feeds(ours.interface, limits=index_limits(model))
        results, timers = {}, {}
        for side, runner in {"plain": plain, "ours": ours}.items():
            runner.prepare(feeds)
            results[side] = next(iter(runner.infer(feeds).values()))
            timers[side] = partial(runner.stream.time, runner.binding.launch, warm_up=1)
        # Depthwise filters may be faster with their channels first.
        layouts = {"compile": True} | ({"compile_nchw": False} if "stylegan" in name else {})
        try:
            for side, last in layouts.items() if with_torch else ():
                timers[side], results[side] = compiled(name, model, feeds, ours, last)
        except Exception as error:  # the other two sides are still worth having
            print(f"torch.compile failed on {name}: {str(error)[:500]}", flush=True)
        row |= {"path": ours.path, **medians(timers)}
    if with_torch:
        timers.clear()
        forget_torch()
    row["distances"] = {
        s: distance(own, results["plain"]) for s, own in results.items() if s != "plain"
    }
    return row


def main() -> None:
    parser = report.arguments(__doc__, "whole_models")
    parser.add_argument("cases", nargs="*", metavar="NAME:BATCH")
    parser.add_argument("--no-torch", action="store_true")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    given = parser.parse_args()
    cases = [(case.rpartition(":")[0], int(case.rpartition(":")[2])) for case in given.cases]
    cases, rows = cases or CASES, []
    with workers(given.workers) as pool:
        for row in pool.imap_unordered(partial(measure, with_torch=not given.no_torch), cases):
            print(row, flush=True)
            rows.append(row)
            rows.sort(key=lambda row: cases.index((row["model"], row["batch"])))
            report.save(given.json, rows=rows)


if __name__ == "__main__":
    main()
