"""Loads, times and profiles the files that a benchmark compares."""

import faulthandler
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.jobs import detail, record
from benchmarks.turns import gpu_turn
from trt_fancy import Options, convert
from trt_fancy.conversion.convert import Conversion
from trt_fancy.graph.files.io import Source
from trt_fancy.timing.layers import time_layers
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.runtime.gpu import GpuRunner

_MOST_ROUNDS, _ROUND_MS, _MOST_TURN_SECONDS = 8, 50, 60
_SCRIPT = Path(__file__).parents[1] / "examples/plain_engine.py"
Timer = Callable[[int], list[float]]
"""Gives the milliseconds of each of that many runs."""


@contextmanager
def _bounded_turn() -> Iterator[None]:
    """Ends the process if it hangs, since all the others are paused meanwhile."""
    with gpu_turn():
        faulthandler.dump_traceback_later(_MOST_TURN_SECONDS, exit=True, file=sys.__stderr__)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


def medians(timers: Mapping[str, Timer]) -> dict[str, float]:
    """The sides take turns, until three rounds agree: a paused process may have work queued.

    If they never do, each side's best round counts, and the row says so.
    """
    rounds: dict[str, list[float]] = {side: [] for side in timers}
    with _bounded_turn():
        first = {side: min(timer(1)) for side, timer in timers.items()}
        for count in range(1, _MOST_ROUNDS + 1):
            for side, timer in timers.items():
                repeats = min(int(_ROUND_MS / first[side]) + 1, 20)
                rounds[side].append(statistics.median(timer(repeats)))
            if agree := count >= 3 and all(max(r[-3:]) < 1.03 * min(r) for r in rounds.values()):
                break
    record(unsteady=not agree)
    return {
        side: round(statistics.median(own[-3:]) if agree else min(own), 4)
        for side, own in rounds.items()
    }


def started(runner: GpuRunner, feeds: Feeds) -> tuple[Timer, np.ndarray]:
    """Its timer, and its first output from a replay of its graph."""
    runner.prepare(feeds)
    first = next(iter(runner.infer(feeds).values()))
    return partial(runner.stream.time, runner.binding.launch, warm_up=1), first


def distance(got: np.ndarray, true: np.ndarray) -> float:
    """The RMS error over the spread of `true`, which is how `convert`'s check measures it."""
    return round(float(np.sqrt(np.mean((got - true) ** 2)) / true.std()), 5)


def noted(done: Conversion) -> bool:
    """Records what `convert` did. Returns whether its file differs from plain TensorRT's."""
    native = sum(site.form is not None for site in done.rewrite.sites)
    record(plugins=done.rewrite.plugin_nodes, native=native, checked=bool(done.check))
    if done.check:
        record(repair=str(done.check.repair or ""), warnings=done.check.warnings)
    detail(sites=[asdict(site) for site in done.rewrite.sites], notes=done.rewrite.notes)
    detail(choice=done.choice and asdict(done.choice))
    return bool(done.rewrite.plugin_nodes or native)


def rival(side: str, done: Conversion, source: Source, options: Options, folder: Path) -> Path:
    """The engine of "plain" or "no_python". It is built only if the conversion did not build it."""
    path = folder / f"{side}.engine"
    if built := getattr(done, side):
        path.write_bytes(built.plan)
    else:
        changes: Any = {"sites": "none"} if side == "plain" else {"no_python": True}
        convert(source, path, replace(options, include=(), **changes), check=False)
    return path


def profile(done: Conversion, runners: Mapping[str, GpuRunner], feeds: Feeds) -> None:
    """Adds each side's kernels to the dump. The runners are slower afterwards."""
    found = {"plain": done.choice.plain_layers} if done.choice and done.choice.plain_layers else {}
    with _bounded_turn():
        found |= {side: time_layers(runners[side], feeds) for side in runners.keys() - found.keys()}
    detail(profiles={side: [asdict(layer) for layer in own] for side, own in found.items()})


class Standalone:
    """An engine in the example script, which imports nothing of ours. It starts at once."""

    def __init__(self, engine: Path, feeds: Feeds, resources: ExitStack) -> None:
        inputs, self._outputs = engine.with_name("inputs.npz"), engine.with_name("outputs.npz")
        np.savez(inputs, **feeds)
        command = [sys.executable, _SCRIPT, engine, inputs, self._outputs, "--repeats", "-"]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = resources.enter_context(subprocess.Popen(command, text=True, **pipes))
        resources.callback(self._process.kill)

    def _time(self, repeats: int) -> list[float]:
        print(repeats, file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith('{"ms"'):  # TensorRT may log there too
                return json.loads(line)["ms"]
        raise RuntimeError(f"{_SCRIPT.name} ended with code {self._process.wait()}.")

    def started(self) -> tuple[Timer, np.ndarray]:
        self._time(1)
        with np.load(self._outputs) as outputs:
            return self._time, outputs[outputs.files[0]]
