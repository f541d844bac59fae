"""Times a model with our plugins beside plain TensorRT, at the same shapes and precision."""

import math
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from trt_fancy.engine.build import build_engine
from trt_fancy.execution.gpu import GpuRunner
from trt_fancy.execution.load import ExecutionPath, load_rewritten
from trt_fancy.execution.single import EngineRunner
from trt_fancy.execution.staged.runner import StagedProgram, StagedRunner
from trt_fancy.graph import nodes, walk
from trt_fancy.graph.dtypes import numpy_type
from trt_fancy.graph.io import Source, load_model
from trt_fancy.inputs.feeds import index_limits, random_feeds
from trt_fancy.inputs.interface import Feeds
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import plain_model, rewrite
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.trt.flavour import flavour

_ROUNDS = 5
_LAUNCHES_IN_A_GRAPH = 10
NOISE = 0.01
"""Differences in speed below this fraction are not told apart."""


@dataclass(frozen=True)
class Timing:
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
    name: str
    activation: str
    shape: list[int]
    format: str
    microseconds: float
    gigabytes_per_second: float


@dataclass(frozen=True)
class Benchmark:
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


def time_together(runners: Sequence[GpuRunner], feeds: Feeds, repeats: int) -> list[list[float]]:
    """Runners take turns, so that a drift in clock speed touches all of them alike."""
    times: list[list[float]] = [[] for _ in runners]
    for _ in range(_ROUNDS):
        for runner, own in zip(runners, times, strict=True):
            own += runner.time(feeds, -(-repeats // _ROUNDS))
    return times


def _time_sites(runner: StagedRunner, feeds: Feeds) -> list[SiteTiming]:
    runner.infer(feeds)
    program, timings = runner.program, []
    assert isinstance(program, StagedProgram)
    for stage, step in zip(program.cut.stages, program.steps, strict=True):
        if isinstance(stage.work, NodeProto):

            def repeated(step=step) -> None:  # type: ignore[no-untyped-def]
                for _ in range(_LAUNCHES_IN_A_GRAPH):
                    step()

            with runner.on_device(), ExitStack() as resources:
                replay = runner.stream.capture(repeated, resources)
                microseconds = 1000 * runner.stream.median_time(replay, 10) / _LAUNCHES_IN_A_GRAPH
            infos = [program.cut.infos[name] for name in (*stage.inputs, *stage.outputs)]
            moved = sum(math.prod(i.sizes) * numpy_type(i.dtype).itemsize for i in infos)
            timings.append(
                SiteTiming(
                    walk.node_name(stage.work),
                    nodes.op_of(stage.work).activation,
                    list(infos[-1].sizes),
                    program.cut.formats.get(stage.outputs[0], "LINEAR"),
                    microseconds,
                    moved / microseconds / 1000,
                )
            )
    return timings


def _verdict(speedup: float, plugins: int) -> str:
    if not plugins:
        return "No site was rewritten, so both are plain TensorRT."
    if speedup < 1 - NOISE:
        return (
            f"Ours is SLOWER than plain TensorRT, by {1 / speedup - 1:.0%}. "
            "Try --sites tuned, or --sites none."
        )
    if speedup > 1 + NOISE:
        return f"Ours is {speedup:.2f} times as fast as plain TensorRT."
    return "Ours is as fast as plain TensorRT."


def bench(
    source: Source,
    options: Options | None = None,
    repeats: int = 200,
    per_site: bool = False,
    path: ExecutionPath = "auto",
) -> Benchmark:
    """GPU time under graph replay at the opt shapes, without copies to and from the host."""
    options, model = options or Options(), load_model(source)
    profile = resolve_profile(model, options.shapes)
    # Both sides get the one shape: a range would handicap the engine against the staged path.
    profile = resolve_profile(model, {name: shapes.opt for name, shapes in profile.items()})
    result = rewrite(model, options)
    with ExitStack() as stack:
        ours = stack.enter_context(load_rewritten(result, profile, options.tf32, path))
        plain = stack.enter_context(
            EngineRunner(build_engine(plain_model(model, options), profile, options.tf32).plan)
        )
        feeds = random_feeds(ours.interface, limits=index_limits(model))
        batch = next((array.shape[0] for array in feeds.values() if array.ndim), 1)
        theirs, own = (
            Timing.of(times, batch) for times in time_together([plain, ours], feeds, repeats)
        )
        sites = []
        if per_site and result.plugin_nodes:
            staged = stack.enter_context(
                StagedRunner(result.model, profile, options.tf32, keep_all=True)
            )
            sites = _time_sites(staged, feeds)
    speedup = theirs.median_ms / own.median_ms
    return Benchmark(
        driver.current_gpu().name,
        flavour().label,
        result.precision,
        ours.path,
        result.plugin_nodes,
        theirs,
        own,
        speedup,
        _verdict(speedup, result.plugin_nodes),
        ours.notes,
        sites,
    )
