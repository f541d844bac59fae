"""What a call costs beyond its GPU work: `infer` with each kind of array, and the array API."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

import trt_fancy
import trt_fancy.torch as fancy
from benchmarks import report
from benchmarks.turns import gpu_turn
from models import exports
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy_plugins import arrays
from trt_fancy_plugins.runtime.gpu import GpuRunner

IMAGE = (3, 224, 224)
ROUNDS = 25


def side_by_side(calls: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """Wall-clock milliseconds a call, with one wait after `repeats`: the best of the rounds."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for call in [*calls.values()] * 4:
        call()
    with gpu_turn():
        for name, call in [*calls.items()] * ROUNDS:
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            torch.cuda.synchronize()
            times[name].append(1000 * (time.perf_counter() - start) / repeats)
    return {name: round(min(own), 5) for name, own in times.items()}


def kinds_of_array(runner: GpuRunner, batch: int) -> dict[str, float]:
    (name,), (output,) = runner.interface.inputs, runner.interface.outputs
    x = np.random.default_rng(0).standard_normal((batch, *IMAGE), np.float32)
    pinned = runner.pinned(name, x.shape)
    pinned[...] = x
    y = runner.pinned(output, runner.infer({name: x})[output].shape)
    binding = runner.binding

    def transfers() -> None:
        runner.stream.copy(binding.inputs[name].buffer.address, pinned.ctypes.data, x.nbytes)
        runner.stream.copy(y.ctypes.data, binding.outputs[output].buffer.address, y.nbytes)

    calls = {
        "engine": binding.launch,
        "transfers": transfers,
        "gpu tensors": partial(runner.infer, {name: torch.tensor(x, device="cuda")}),
        "pinned": partial(runner.infer, {name: pinned}, out={output: y}),
        "numpy": partial(runner.infer, {name: x}),
    }
    return side_by_side(calls, 10)


def alternating(runner: GpuRunner, batches: Iterable[int]) -> dict[str, float]:
    """The same numpy calls, in runs of one shape and with a new shape at each call."""
    (name,) = runner.interface.inputs
    feeds = [{name: np.ones((batch, *IMAGE), np.float32)} for batch in batches]
    orders = {"steady": [own for own in feeds for _ in range(6)], "alternating": feeds * 6}

    def run(order: list[Any]) -> None:
        for own in order:
            runner.infer(own)

    times = side_by_side({key: partial(run, order) for key, order in orders.items()}, 1)
    return {key: round(total / len(orders[key]), 5) for key, total in times.items()}


def array_calls() -> dict[str, float]:
    """On tensors so small that only the host's time counts."""
    x, bias = torch.randn(2, 16, 8, 8, device="cuda").half(), torch.randn(16, device="cuda")
    y, learned = torch.empty_like(x), bias.clone().requires_grad_()
    calls = {
        "torch: x + y": lambda: x + y,
        "torch: leaky_relu": lambda: torch.nn.functional.leaky_relu(x, 0.2),
        "torch: both": lambda: torch.nn.functional.leaky_relu(x + y, 0.2),
        "arrays.activation": lambda: arrays.activation(x, "leaky_relu", alpha=0.2),
        "arrays.bias_act": lambda: arrays.bias_act(x, bias, "leaky_relu", alpha=0.2),
        "arrays.bias_act, out=": lambda: arrays.bias_act(x, bias, "leaky_relu", alpha=0.2, out=y),
        "trt_fancy.torch.bias_act": lambda: fancy.bias_act(x, bias, "leaky_relu", alpha=0.2),
        "trt_fancy.torch.bias_act, recording": lambda: fancy.bias_act(x, learned, "tanh"),
    }
    return side_by_side(calls, 100)


def main() -> None:
    parser = report.arguments(__doc__, "calls")
    parser.add_argument("--model", default="resnet18", help="one of torchvision's")
    given = parser.parse_args()
    results = {"array calls": array_calls()}
    print(results, flush=True)
    model = exports.vision(given.model, dynamo=False)
    shapes = {name: [(n, *IMAGE) for n in (1, 32, 32)] for name in model_inputs(model)}
    with ExitStack() as stack:
        options = trt_fancy.Options("fp16", "none", shapes)
        runner = stack.enter_context(trt_fancy.load(model, options))
        for key, measure in {
            "batch 32": partial(kinds_of_array, runner, 32),
            "batch 1": partial(kinds_of_array, runner, 1),
            "batches 1, 2": partial(alternating, runner, (1, 2)),
            "batches 1, 2, 3, 4": partial(alternating, runner, (1, 2, 3, 4)),
        }.items():
            results[key] = measure()
            print(key, results[key], flush=True)
    report.save(given.json, model=given.model, torch=torch.__version__, milliseconds=results)


if __name__ == "__main__":
    main()
