"""Times a model with our plugins beside plain TensorRT, at the same shapes and precision."""

import os
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
from onnx import ModelProto

from trt_fancy.engine.build import build_engine
from trt_fancy.execution.load import load_rewritten, load_staged
from trt_fancy.graph.files.io import Source, load_model
from trt_fancy.inputs.feeds import index_limits
from trt_fancy.inputs.seeded import random_feeds
from trt_fancy.inputs.shapes import Shapes, checked_range, usual_shapes, without_wildcards
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import plain_model, rewrite
from trt_fancy.timing.layers import LayerTiming, beside_copies, copy_speed, time_alone, time_layers
from trt_fancy.timing.traffic import Traffic
from trt_fancy.timing.turns import quiet_gpu
from trt_fancy_plugins import load
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.view import Shape, View
from trt_fancy_plugins.io.interface import Feeds, Interface
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import TensorInfo
from trt_fancy_plugins.runtime.gpu import GpuRunner
from trt_fancy_plugins.runtime.steps import PluginStep
from trt_fancy_plugins.saved.reading import ExecutionPath
from trt_fancy_plugins.trt.flavour import flavour

_ROUNDS, _BRIEF_MS = 5, 500
NOISE = 0.01
"""Differences in speed below this fraction are not told apart."""


@dataclass(frozen=True)
class Timing:
    """The latency and the throughput of repeated runs."""

    median_ms: float
    p99_ms: float
    samples_per_second: float

    @classmethod
    def of(cls, times: Sequence[float], batch: int) -> "Timing":
        return cls(
            statistics.median(times),
            float(np.percentile(times, 99)),
            1000 * batch / statistics.fmean(times),
        )


@dataclass(frozen=True)
class SiteTiming:
    """One plugin, timed alone."""

    name: str
    activation: str
    shape: list[int]
    format: str
    microseconds: float
    gigabytes_per_second: float


@dataclass(frozen=True)
class Benchmark:
    """The speed of a model with our plugins, beside plain TensorRT."""

    gpu: str
    tensorrt: str
    precision: str
    path: str
    plugin_nodes: int
    plain: Timing
    ours: Timing
    speedup: float
    """Plain TensorRT's median latency over ours."""
    verdict: str
    notes: list[str]
    sites: list[SiteTiming] = field(default_factory=list)
    layers: list[LayerTiming] = field(default_factory=list)
    plain_layers: list[LayerTiming] = field(default_factory=list)


@dataclass(frozen=True)
class EngineBenchmark:
    """The speed of an engine file."""

    gpu: str
    tensorrt: str
    shapes: dict[str, Shape]
    timing: Timing
    layers: list[LayerTiming]
    path: str = "one engine"


def time_together(runners: Sequence[GpuRunner], feeds: Feeds, repeats: int) -> list[list[float]]:
    """Times the runners in turns, so that a drift in clock speed affects them all alike."""
    times: list[list[float]] = [[] for _ in runners]
    for runner in runners:
        runner.prepare(feeds)
    with quiet_gpu():
        for _ in range(_ROUNDS):
            for runner, samples in zip(runners, times, strict=True):
                samples += runner.time(feeds, -(-repeats // _ROUNDS))
    return times


def best_times(runners: Sequence[GpuRunner], feeds: Feeds) -> list[float]:
    """The least milliseconds of each runner, in as many turns as take about half a second.

    Other work on the GPU can only add to a time, so the least is the most telling.
    """

    def turn(runner: GpuRunner, runs: int) -> list[float]:
        with runner.on_device():
            return runner.stream.time(runner.binding.launch, runs, warm_up=int(runs > 1))

    for runner in runners:
        runner.prepare(feeds)
    with quiet_gpu():
        affordable = int(_BRIEF_MS / max(sum(turn(runner, 1)[0] for runner in runners), 1e-3))
        rounds, runs = min(max(affordable, 3), _ROUNDS), min(max(affordable // _ROUNDS, 1), 20)
        turns = [[turn(runner, runs) for runner in runners] for _ in range(rounds)]
    return [min(chain(*side)) for side in zip(*turns, strict=True)]


def format_name(view: View, is_channels_last: bool) -> str:
    """TensorRT's name for the layout of a plugin's tensor."""
    if not is_channels_last:
        return "LINEAR"
    by_eights = view.dtype != "float32" and view.stored_shape[1] % 8 == 0
    return f"{'D' if len(view.shape) == 5 else ''}HWC{'8' if by_eights else ''}"


def _time_sites(runner: GpuRunner, feeds: Feeds) -> list[SiteTiming]:
    runner.prepare(feeds)
    timings = []
    for step in runner.binding.steps:
        if isinstance(step, PluginStep):
            microseconds, stage = time_alone(runner, step), step.stage
            names = (*step.inputs, *step.outputs)  # two slices of one tensor count once
            moved = sum(view.nbytes for view in dict(zip(names, step.views, strict=True)).values())
            output = step.views[len(step.inputs)]
            timings.append(
                SiteTiming(
                    name=stage.name,
                    activation=stage.op.activation,
                    shape=list(output.shape),
                    format=format_name(output, bool(stage.order.transposed)),
                    microseconds=microseconds,
                    gigabytes_per_second=moved / microseconds / 1000,
                )
            )
    return timings


def _per_layer(
    runner: GpuRunner, feeds: Feeds, model: ModelProto, profile: Profile
) -> list[LayerTiming]:
    traffic = Traffic(model, usual_shapes(profile))
    return beside_copies(time_layers(runner, feeds), traffic, copy_speed())


def _verdict(speedup: float, is_rewritten: bool) -> str:
    if not is_rewritten:
        return "No site was rewritten, so both are plain TensorRT."
    if speedup < 1 - NOISE:
        return (
            f"Ours is SLOWER than plain TensorRT, by {1 / speedup - 1:.0%}. "
            "Try --sites tuned, or --sites none."
        )
    if speedup > 1 + NOISE:
        return f"Ours is {speedup:.2f} times as fast as plain TensorRT."
    return "Ours is as fast as plain TensorRT."


def _batch_size(feeds: Feeds) -> int:
    return next((array.shape[0] for array in feeds.values() if array.ndim), 1)


def bench(
    source: Source,
    options: Options | None = None,
    repeats: int = 200,
    per_site: bool = False,
    path: ExecutionPath = "auto",
    per_layer: bool = False,
) -> Benchmark:
    """Measures GPU time under graph replay at the opt shapes, without host transfers.

    Args:
        source: An ONNX model, or its path. For an engine, call `bench_engine`.
        options: How to rewrite it.
        repeats: How many runs of each side are timed.
        per_site: Also time each plugin alone.
        path: Whether ours runs as one "engine" or "staged". "auto" takes the first where it can.
        per_layer: Also time each layer of both sides.
    """
    options, model = options or Options(), load_model(source)
    profile = options.profile(model)
    result, bare = rewrite(model, options), plain_model(model, options)
    with ExitStack() as stack:
        ours = stack.enter_context(load_rewritten(result, profile, options, path))
        plain = stack.enter_context(GpuRunner(build_engine(bare, profile, options).plan))
        feeds = random_feeds(ours.interface, limits=index_limits(model))
        times = time_together([plain, ours], feeds, repeats)
        plain_timing, our_timing = (Timing.of(side, _batch_size(feeds)) for side in times)
        sites = []
        if per_site and result.plugin_nodes:
            staged = load_staged(result, profile, options, keep_all=True)
            sites = _time_sites(stack.enter_context(staged), feeds)
        speedup = plain_timing.median_ms / our_timing.median_ms
        return Benchmark(
            gpu=driver.current_gpu().name,
            tensorrt=flavour().label,
            precision=result.precision,
            path=ours.path,
            plugin_nodes=result.plugin_nodes,
            plain=plain_timing,
            ours=our_timing,
            speedup=speedup,
            verdict=_verdict(speedup, bool(result.plugin_nodes or result.replaced)),
            notes=ours.notes,
            sites=sites,
            layers=_per_layer(ours, feeds, result.model, profile) if per_layer else [],
            plain_layers=_per_layer(plain, feeds, bare, profile) if per_layer else [],
        )


def bench_engine(
    engine: str | os.PathLike[str],
    shapes: Shapes | None = None,
    repeats: int = 200,
    per_layer: bool = False,
    path: ExecutionPath = "auto",
) -> EngineBenchmark:
    """Measures an engine's GPU time under graph replay, without host transfers.

    Args:
        engine: Its path.
        shapes: The shapes of its inputs, by name. By default, the opt shapes that it was built for.
        repeats: How many runs are timed.
        per_layer: Also time each layer.
        path: "auto" times the staged program that is beside the engine, if it has one.
    """
    with load(engine, path) as runner:
        inputs = dict(runner.interface.inputs)
        for name, shape in without_wildcards(shapes or {}, inputs).items():
            if name not in inputs:
                raise FancyError(
                    f"The engine has no input {name!r}. Its inputs: {', '.join(inputs)}."
                )
            spec, given = inputs[name], checked_range(name, shape, TensorInfo())
            inputs[name] = (
                replace(spec, values=given) if spec.values else replace(spec, shapes=given)
            )
        feeds = random_feeds(Interface(inputs, {}))
        (times,) = time_together([runner], feeds, repeats)
        return EngineBenchmark(
            gpu=driver.current_gpu().name,
            tensorrt=flavour().label,
            shapes={name: array.shape for name, array in feeds.items()},
            timing=Timing.of(times, _batch_size(feeds)),
            layers=time_layers(runner, feeds) if per_layer else [],
            path=runner.path,
        )
