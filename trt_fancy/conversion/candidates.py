"""Builds a model's candidates, and has each tried beside the plain engine in another process."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import onnx
from onnx import ModelProto

from trt_fancy.conversion.trial import PlainProfile, TrialResult, TrialRun, profile_plain
from trt_fancy.engine.build import Built, Progress, build_engine
from trt_fancy.engine.support import Refused
from trt_fancy.execution.isolation import Worker
from trt_fancy.execution.staged.building import Staged, build_program
from trt_fancy.graph import walk
from trt_fancy.graph.files.io import save_model
from trt_fancy.graph.inline import without_plugins
from trt_fancy.inputs.feeds import index_limits
from trt_fancy.inputs.seeded import SeededData
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import Rewrite, as_built, for_onnx_runtime, rewrite
from trt_fancy.timing.bench import NOISE
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.compiler import describe_compiler
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.saved.reading import ExecutionPath
from trt_fancy_plugins.trt.flavour import flavour

_log = logging.getLogger(__name__)
_PATIENCE_SECONDS, _PATIENCE_BUILDS = 900, 20
"""A trial hangs if it outlasts the two together, the latter in builds of the plain engine."""

_FEW_NODES, _BUILD_GROWTH = 2000, 1.5
"""Beyond a few nodes, the time of one engine's build grows with this power of their number."""
_AFFORDABLE_SECONDS, _AFFORDABLE_BUILDS = 45, 3
"""An engine that is only a second choice may take the longer of these two to build."""

_SLACK = 0.001
"""A few values at the edge of the tolerance do not count against plugins that must stay, nor
against native forms, which round as often as the plain engine does but at other places."""


class Tried(NamedTuple):
    """A rewrite, and how it fared on the faster of its paths."""

    rewrite: Rewrite
    result: TrialResult
    why_staged: str = ""


@contextmanager
def _logged(what: str) -> Iterator[None]:
    start = time.monotonic()
    yield
    _log.info("%s took %.1f s.", what, time.monotonic() - start)


@dataclass
class Candidates:
    """`worker` runs the trials, and `folder` holds their files."""

    model: ModelProto
    options: Options
    profile: Profile
    folder: Path
    worker: Worker
    progress: Progress | None = None
    path: ExecutionPath = "auto"
    timed: bool = True
    batch: Feeds = field(default_factory=dict)
    """A batch of the user's data, if there is any."""
    profiles: bool = field(default=False, init=False)
    """Each trial also times its candidate's kernels."""
    _needed: Rewrite | None = field(default=None, init=False)
    _fastest: dict[bool, float] = field(default_factory=dict, init=False)
    """The best speed-up so far with plugins, under True, and without."""
    _plain_seconds: float = field(default=0, init=False)

    def rewritten(self, **changes: Any) -> Rewrite:
        with _logged("A rewrite"):
            return as_built(rewrite(self.model, replace(self.options, **changes)))

    def build(self, result: Rewrite) -> Built:
        with _logged("Building an engine"):
            return build_engine(result.model, self.profile, self.options, progress=self.progress)

    @cached_property
    def bare(self) -> Rewrite:
        """The rewrite that replaces only the nodes that TensorRT cannot import."""
        return self.rewritten(tuned=frozenset(), include=())

    @cached_property
    def _plain_or_error(self) -> Built | FancyError:
        """The engine without any plugin: even those of `bare` run as their ONNX functions."""
        bare, start = self.bare, time.monotonic()
        if bare.plugin_nodes:
            bare = replace(bare, model=without_plugins(bare.model))
        try:
            built = self.build(bare)
        except FancyError as error:
            return error
        self._plain_seconds = time.monotonic() - start
        return built

    @property
    def plain(self) -> Built:
        if isinstance(built := self._plain_or_error, FancyError):
            raise built
        return built

    @property
    def _patience(self) -> float:
        return _PATIENCE_SECONDS + _PATIENCE_BUILDS * self._plain_seconds

    def is_slow_to_build(self, result: Rewrite) -> bool:
        """TensorRT's compiler cannot be interrupted, so this goes by the plain engine's time."""
        if (nodes := len(result.model.graph.node)) <= _FEW_NODES:
            return False
        growth = (nodes / max(len(self.bare.model.graph.node), 1)) ** _BUILD_GROWTH
        plain = self._plain_seconds if isinstance(self._plain_or_error, Built) else 0
        return bool(growth * plain > max(_AFFORDABLE_SECONDS, _AFFORDABLE_BUILDS * plain))

    @property
    def could_run(self) -> bool:
        return self.timed and not driver.why_no_gpu()

    @cached_property
    def obstacle(self) -> str:
        """Why nothing can be timed."""
        if not self.timed:
            return "timing was switched off."
        if driver.why_no_gpu():
            return "there is no GPU."
        if isinstance(error := self._plain_or_error, FancyError):
            return f"the model cannot be built without them. {error}"
        return ""

    @cached_property
    def _data(self) -> SeededData:
        return SeededData(index_limits(self.bare.model), self.batch)

    @property
    def _trial_options(self) -> Options:
        return Options(tf32=self.options.tf32, builder=replace(self.options.builder, hook=None))

    @cached_property
    def _original(self) -> Path:
        """The trial does not know what the user has mapped, so custom operators are read here."""
        nodes = walk.model_nodes(self.model)
        is_standard = all(not node.domain and onnx.defs.has(node.op_type) for node in nodes)
        file = self.folder / "original.onnx"
        save_model(self.model if is_standard else for_onnx_runtime(self.model), file)
        return file

    def profile_plain(self) -> PlainProfile:
        work = partial(profile_plain, self.plain.plan, self._trial_options, self._data)
        with _logged("The first run and the profile of the plain engine"):
            return self.worker.run(work, self._patience)

    def _to_beat(self, result: Rewrite) -> float:
        """What must stay may be slower than the plain engine, and so may what improves on it."""
        has_plugins = bool(result.plugin_nodes)
        least = 0 if result is self._needed or (self._needed and has_plugins) else 1
        return max(self._fastest.get(has_plugins, 0), least)

    def _try(self, result: Rewrite, work: Built | Staged | None) -> TrialResult:
        """Runs the trial in another process, since a fault in a plugin can take this one down."""
        if not work:
            save_model(result.model, self.folder / "candidate.onnx")
        has_forms = any(site.form is not None for site in result.sites)
        trial = TrialRun(
            original=self._original,
            baseline=self.plain.plan,
            profile=self.profile,
            precision=result.precision,
            options=self._trial_options,
            work=work or self.folder / "candidate.onnx",
            data=self._data,
            slack=_SLACK if has_forms or result is self._needed else 0,
            profiles=self.profiles,
            to_beat=self._to_beat(result),
        )
        with _logged("A trial"):
            outcome = self.worker.run(trial.run, self._patience)
        _log.info("Its speed over plain: %s. %s", outcome.speedup, " ".join(outcome.remarks))
        return outcome

    def _as_one_engine(self, result: Rewrite) -> TrialResult:
        if self.obstacle:
            return TrialResult(self.build(result), obstacle=self.obstacle)
        # The builder of full TensorRT runs the plugins, but a hook cannot be sent to the trial.
        runs_plugins = result.plugin_nodes and flavour().caches_at_build
        builds_here = self.options.builder.hook or not runs_plugins
        return self._try(result, self.build(result) if builds_here else None)

    def _as_stages(self, result: Rewrite) -> TrialResult:
        with _logged("Building a program"):
            staged = build_program(result.model, self.profile, self.options, self.progress)
        if self.obstacle:
            return TrialResult(staged, obstacle=self.obstacle)
        return self._try(result, staged)

    def _both_ways(self, result: Rewrite) -> Tried:
        try:
            engine = self._as_one_engine(result)
        except Refused:
            raise
        except FancyError as error:
            try:
                why = f"The engine with plugins failed, so they run staged. {error}"
                return Tried(result, self._as_stages(result), why)
            except FancyError as also:
                _log.info("The staged path failed too: %s", also)
                raise error from None
        try:
            staged = self._as_stages(result) if engine.speedup else engine
        except FancyError as error:
            _log.info("The staged path failed, and the engine with plugins did not: %s", error)
            staged = engine
        if staged.speedup and engine.speedup and staged.speedup > (1 + NOISE) * engine.speedup:
            ratio = staged.speedup / engine.speedup
            why = f"The plugins run staged, which is {ratio:.2f} times as fast as in one engine."
            return Tried(result, staged, why)
        return Tried(result, engine)

    def _on_its_path(self, result: Rewrite, like: Tried | None) -> Tried:
        if not result.plugin_nodes:
            return Tried(result, self._as_one_engine(result))
        describe_compiler()
        if self.path == "engine" or (like and isinstance(like.result.work, Built)):
            return Tried(result, self._as_one_engine(result))
        if self.path == "staged" or like:
            return Tried(result, self._as_stages(result), like.why_staged if like else "")
        if not flavour().hosts_plugins:
            why = f"{flavour().label} cannot put plugins in an engine, so they run staged."
            return Tried(result, self._as_stages(result), why)
        return self._both_ways(result)

    def tried(self, result: Rewrite, like: Tried | None = None) -> Tried:
        """Raises FancyError if it works in no way that `path` allows.

        `like` is an earlier candidate with plugins, whose path this one takes too.
        """
        tried, kind = self._on_its_path(result, like), bool(result.plugin_nodes)
        self._fastest[kind] = max(self._fastest.get(kind, 0), tried.result.speedup or 0)
        return tried

    def required(self, result: Rewrite) -> Tried:
        """For what was asked for, or stands for nodes which TensorRT cannot import."""
        self._needed = result
        if result.plugin_nodes:
            describe_compiler()
            if self.path == "engine":
                flavour().require_plugins()
        try:
            return self.tried(result)
        except FancyError as error:
            self.plain  # noqa: B018  (if the model itself is at fault, this says why)
            if self.obstacle or not result.plugin_nodes:
                raise
            raise type(error)(
                "The plugins that were asked for, or that TensorRT needs for this model, failed, "
                f"so nothing was written. {error} trt-fancy compare --per-site checks each one, "
                "and convert --no-timing --no-check keeps them without running them."
            ) from error
