"""Times the file that `convert --fp16` writes, beside plain TensorRT, the engine that needs no
Python, and torch.compile. Each side's error is against torch in FP32."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import jobs, sides
from benchmarks.jobs import Job, Sheet, optional, phase, record
from benchmarks.model_cases import CASES, FORCED, NO_PYTHON
from models import entry, model_path
from models.exports import at_fixed_size
from models.public import NETWORKS
from trt_fancy import Options, convert, load
from trt_fancy.graph.files.io import load_model
from trt_fancy.inputs.feeds import index_limits
from trt_fancy.inputs.seeded import random_feeds
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.runtime.gpu import GpuRunner


@dataclass(frozen=True)
class Settings:
    with_compile: bool = True
    check: bool = True
    profiles: bool = False


class Measurement:
    """One model's row. A side that would be the same engine as another takes its figures."""

    def __init__(self, name: str, batch: int, resources: ExitStack) -> None:
        from benchmarks import torch_sides

        self._name, self._resources, self._torch = name, resources, torch_sides
        self._folder = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        self._options = Options(
            "fp16", "auto", entry(name).shapes(batch), include=FORCED.get(name, ())
        )
        self._module: Any = None
        self._runners: dict[str, GpuRunner] = {}
        self._started: dict[str, tuple[sides.Timer, np.ndarray]] = {}
        self._twins: dict[str, str] = {}
        self._true: np.ndarray | None = None
        self._feeds: Feeds = {}
        if name in NETWORKS:
            make = partial(NETWORKS[name].example, batch)
            self._module, self._model = torch_sides.traced(make, at_fixed_size)
        else:
            self._model = load_model(model_path(name))

    def convert(self, check: bool) -> None:
        self._files = {"ours": self._folder / "ours.engine"}
        self._done = convert(self._model, self._files["ours"], self._options, check=check)
        self._is_changed = sides.noted(self._done)

    def build_rivals(self) -> None:
        done = self._done
        rival = partial(
            sides.rival, done=done, source=self._model, options=self._options, folder=self._folder
        )
        self._files["plain"] = rival("plain") if self._is_changed else self._files["ours"]
        self._files["no_python"] = (
            rival("no_python") if done.rewrite.plugin_nodes else self._files["ours"]
        )
        if done.rewrite.plugin_nodes and self._plan("no_python") == self._plan("plain"):
            self._files["no_python"] = self._files["plain"]

    def _plan(self, side: str) -> bytes:
        return self._files[side].read_bytes()

    def load(self) -> None:
        for side, file in self._files.items():
            if twin := next((s for s in self._runners if self._files[s] == file), None):
                self._twins[side] = twin
                continue
            runner = self._runners[side] = self._resources.enter_context(load(file))
            self._feeds = self._feeds or random_feeds(
                runner.interface, limits=index_limits(self._model)
            )
            self._started[side] = sides.started(runner, self._feeds)
        record(path=self._runners["ours"].path, same=self._twins)

    def load_standalone(self) -> None:
        script = sides.Standalone(self._files["no_python"], self._feeds, self._resources)
        self._started["no_python"] = script.started()
        self._twins.pop("no_python", None)
        record(standalone=True)

    def _translated(self, **choices: bool) -> Any:
        from benchmarks.torch_peer import torch_model

        shapes = {key: array.shape for key, array in self._feeds.items()}
        return torch_model(self._name, self._model, shapes, **choices)

    def find_answer(self) -> None:
        module = self._module or self._translated(half=False, channels_last=False)
        self._true = self._torch.answer(module, self._feeds)

    def compile(self) -> None:
        last = "stylegan" not in self._name  # their depthwise filters are faster channels-first
        if self._module:
            module = self._torch.in_half(self._module)
        else:
            module = self._translated(channels_last=last)
        stream = self._runners["ours"].stream
        self._started["compile"] = self._torch.compiled(module, self._feeds, stream, last)

    def _with_twins(self, figures: dict[str, float]) -> dict[str, float]:
        return figures | {side: figures[twin] for side, twin in self._twins.items()}

    def time(self) -> None:
        times = sides.medians({side: timer for side, (timer, _) in self._started.items()})
        record(**self._with_twins(times))
        if self._true is not None:
            errors = {s: sides.distance(got, self._true) for s, (_, got) in self._started.items()}
            record(errors=self._with_twins(errors))

    def profile(self) -> None:
        sides.profile(self._done, self._runners, self._feeds)


def _measure(name: str, batch: int, settings: Settings) -> None:
    with ExitStack() as resources:
        with phase("export"):
            measurement = Measurement(name, batch, resources)
        with phase("convert"):
            measurement.convert(settings.check)
        with phase("rivals"):
            measurement.build_rivals()
        with phase("load"):
            measurement.load()
        with optional("answer"):
            measurement.find_answer()
        with phase("time"):  # now, in case what follows never ends
            measurement.time()
        if (name, batch) in NO_PYTHON:
            with optional("standalone"):
                measurement.load_standalone()
        if settings.with_compile:
            with optional("compile"):
                measurement.compile()
        if settings.with_compile or (name, batch) in NO_PYTHON:
            with phase("time again"):
                measurement.time()
        if settings.profiles:
            with optional("profile"):
                measurement.profile()


def measure(name: str, batch: int, settings: Settings) -> None:
    from benchmarks import torch_sides

    _measure(name, batch, settings)
    torch_sides.forget()


def jobs_for(cases: Iterable[tuple[str, int]], sheet: Sheet, settings: Settings) -> list[Job]:
    return [
        Job(sheet, {"model": name, "batch": batch}, partial(measure, name, batch, settings))
        for name, batch in cases
    ]


def _case(text: str) -> tuple[str, int]:
    name, _, batch = text.partition(":")
    batches = [own for known, own in CASES if known == name]
    if not batches:
        raise ValueError(name)
    return name, int(batch or batches[0])


def main() -> None:
    parser = jobs.arguments(__doc__, "whole_models")
    names = ", ".join(dict(CASES))
    parser.add_argument("cases", nargs="*", type=_case, metavar="NAME[:BATCH]", help=names)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--no-check", action="store_true", help="skip convert's own check")
    given = parser.parse_args()
    settings = Settings(not given.no_compile, not given.no_check, bool(given.dump))
    work = jobs_for(given.cases or CASES, Sheet(given.json, given.dump), settings)
    jobs.run(work, given.workers, given.patience, given.seconds)


if __name__ == "__main__":
    main()
