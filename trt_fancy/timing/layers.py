"""Where a model's time goes."""

import statistics
from contextlib import ExitStack
from dataclasses import dataclass

from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.runtime.context import Context
from trt_fancy_plugins.runtime.gpu import GpuRunner
from trt_fancy_plugins.runtime.steps import EngineStep, Step
from trt_fancy_plugins.trt.layers import Layer

_LAUNCHES_IN_A_GRAPH = 10
_PROFILED_RUNS = 7


@dataclass(frozen=True)
class LayerTiming:
    """The GPU time of one launch."""

    name: str
    kind: str
    """One of "kernel", "copy" or "plugin"."""
    nodes: list[str]
    microseconds: float


def time_alone(runner: GpuRunner, step: Step) -> float:
    """Times one stage, in microseconds, with a CUDA graph that repeats it."""

    def repeated() -> None:
        for _ in range(_LAUNCHES_IN_A_GRAPH):
            step.enqueue(runner.stream.handle)

    with runner.on_device(), ExitStack() as resources:
        replay = runner.stream.capture(repeated, resources)
        return 1000 * runner.stream.median_time(replay, 10) / _LAUNCHES_IN_A_GRAPH


def _profiled(runner: GpuRunner, context: Context) -> list[LayerTiming]:
    with runner.on_device():
        runs = [context.time_layers(runner.stream.handle) for _ in range(_PROFILED_RUNS)]
        listed = {layer.name: layer for layer in context.engine.layers}
    timings = []
    for name in runs[-1]:
        layer = listed.get(name, Layer(name, "kernel", []))
        microseconds = 1000 * statistics.median(run.get(name, 0) for run in runs)
        if name in listed or microseconds >= 1:  # it also reports waits between streams
            timings.append(LayerTiming(name, layer.kind, layer.nodes, microseconds))
    return timings


def time_layers(runner: GpuRunner, feeds: Feeds) -> list[LayerTiming]:
    """Times each layer, in running order. TensorRT's profiler stays on afterwards."""
    runner.prepare(feeds)
    timings = []
    for step in runner.binding.steps:
        if isinstance(step, EngineStep):
            timings += _profiled(runner, step.context)
        else:
            name = step.stage.name
            timings.append(LayerTiming(name, "plugin", [name], time_alone(runner, step)))
    return timings
