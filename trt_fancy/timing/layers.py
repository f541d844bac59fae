"""Where a model's time goes."""

import logging
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from trt_fancy.timing.traffic import CopySpeed, Traffic
from trt_fancy.timing.turns import quiet_gpu
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.runtime.context import Context
from trt_fancy_plugins.runtime.gpu import GpuRunner
from trt_fancy_plugins.runtime.memory import Buffer, Stream
from trt_fancy_plugins.runtime.steps import EngineStep, Step
from trt_fancy_plugins.trt.layers import Layer

_log = logging.getLogger(__name__)
_MAX_LAUNCHES, _MAX_PROFILED_RUNS = 10, 7
_PROFILING_US = 3e5
"""About this long is spent on each way of timing the layers, unless three runs take longer."""
_LEAST_SHARE = 0.25
"""At least this much of the time that the profiler gives a kernel is the kernel's own."""
_COPIED_BYTES = 1 << 27
"""Several times any GPU's L2 cache, counting the source and the target."""


@dataclass(frozen=True)
class LayerTiming:
    """The GPU time of one launch."""

    name: str
    kind: str
    """One of "kernel", "copy" or "plugin"."""
    nodes: list[str]
    microseconds: float
    over_copy: float | None = None
    """Its time over that of a copy of the bytes that its nodes read and write, if that is known."""


def time_alone(
    runner: GpuRunner, step: Step, launches: int = _MAX_LAUNCHES, repeats: int = 10
) -> float:
    """Times one stage, in microseconds, with a CUDA graph that has it `launches` times."""

    def repeated() -> None:
        for _ in range(launches):
            step.enqueue(runner.stream.handle)

    with runner.on_device(), ExitStack() as resources:
        replay = runner.stream.capture(repeated, resources)
        return 1000 * min(runner.stream.time(replay, repeats, 1)) / launches


def copy_speed() -> CopySpeed:
    """Times a large copy on the current GPU."""
    with ExitStack() as resources:
        stream = Stream(resources)
        source, target = (Buffer(resources, _COPIED_BYTES).address for _ in range(2))
        with quiet_gpu():
            times = stream.time(lambda: stream.copy(target, source, _COPIED_BYTES), 20)
    return CopySpeed(2 * _COPIED_BYTES / (1000 * statistics.median(times)))


def total_us(layers: Sequence[LayerTiming]) -> float:
    return sum(layer.microseconds for layer in layers)


def scaled_to(layers: Sequence[LayerTiming], whole_us: float) -> list[LayerTiming]:
    scale = whole_us / (total_us(layers) or 1)
    return [replace(layer, microseconds=scale * layer.microseconds) for layer in layers]


def fitted_to(layers: Sequence[LayerTiming], whole_us: float) -> list[LayerTiming]:
    """Makes the times add up to `whole_us`. The profiler adds about the same to every kernel."""
    given = [layer.microseconds for layer in layers]
    low, high = 0.0, max(given, default=0.0)
    for _ in range(30):
        middle = (low + high) / 2
        is_too_little = sum(max(us - middle, _LEAST_SHARE * us) for us in given) > whole_us
        low, high = (middle, high) if is_too_little else (low, middle)
    own = (max(us - low, _LEAST_SHARE * us) for us in given)
    pairs = zip(layers, own, strict=True)
    return scaled_to([replace(layer, microseconds=us) for layer, us in pairs], whole_us)


def _profiled(runner: GpuRunner, context: Context, count: int) -> list[LayerTiming]:
    runs = [context.time_layers(runner.stream.handle) for _ in range(count)]
    listed = {layer.name: layer for layer in context.engine.layers}
    timings = []
    for name in runs[-1]:
        layer = listed.get(name, Layer(name, "kernel", []))
        microseconds = 1000 * min(run[name] for run in runs if name in run)
        if name in listed or microseconds >= 1:  # it also reports waits between streams
            timings.append(LayerTiming(name, layer.kind, layer.nodes, microseconds))
    return timings


def _of_stage(runner: GpuRunner, step: Step, whole_us: float) -> list[LayerTiming]:
    affordable = int(_PROFILING_US / max(whole_us, 1))
    launches, runs = min(max(affordable // 4, 2), _MAX_LAUNCHES), max(affordable, 3)
    if not isinstance(step, EngineStep):
        name = step.stage.name
        return [LayerTiming(name, "plugin", [name], time_alone(runner, step, launches, 3))]
    alone_us = whole_us if len(runner.binding.steps) == 1 else None
    if alone_us is None and runner.binding.replays:
        try:
            alone_us = time_alone(runner, step, launches, 3)
        except FancyError as error:
            _log.info("A stage cannot be timed alone: %s", error)
    layers = _profiled(runner, step.context, min(runs, _MAX_PROFILED_RUNS))
    return layers if alone_us is None else fitted_to(layers, alone_us)


def time_layers(runner: GpuRunner, feeds: Feeds) -> list[LayerTiming]:
    """Times each layer, in running order, so that the times add up to that of a whole run.

    TensorRT's profiler stays on afterwards.
    """
    runner.prepare(feeds)
    with quiet_gpu(), runner.on_device():
        (once_ms,) = runner.stream.time(launch := runner.binding.launch, 1, warm_up=0)
        runs = min(max(int(_PROFILING_US / 3000 / max(once_ms, 1e-3)), 2), 30)
        whole_us = 1000 * min(runner.stream.time(launch, runs, warm_up=0))
        layers = [one for step in runner.binding.steps for one in _of_stage(runner, step, whole_us)]
    return scaled_to(layers, whole_us)


def beside_copies(
    layers: Sequence[LayerTiming], traffic: Traffic, speed: CopySpeed
) -> list[LayerTiming]:
    """Sets each layer's time against that of its bytes."""

    def compared(layer: LayerTiming) -> LayerTiming:
        if not (nbytes := traffic.moved({node for node in layer.nodes if node in traffic})):
            return layer
        return replace(layer, over_copy=layer.microseconds / speed.microseconds(nbytes))

    return [compared(layer) for layer in layers]
