"""Decides whether a model keeps its plugins, and whether they run in one engine or staged."""

import logging
import tempfile
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from onnx import ModelProto

from trt_fancy.conversion.trial import TrialResult, TrialRun
from trt_fancy.conversion.verdict import MIN_SPEEDUP, Choice, judge
from trt_fancy.engine.build import Built, Progress, build_engine
from trt_fancy.engine.support import Refused
from trt_fancy.execution.isolation import in_fresh_process
from trt_fancy.execution.staged.building import Staged, build_program
from trt_fancy.graph.files.io import save_model
from trt_fancy.graph.inline import without_plugins
from trt_fancy.options import Options
from trt_fancy.rewriting.policy import tuned_name
from trt_fancy.rewriting.rewrite import Rewrite, as_built, for_onnx_runtime, rewrite
from trt_fancy.timing.bench import NOISE
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.compiler import describe_compiler
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.saved.reading import ExecutionPath
from trt_fancy_plugins.trt.flavour import flavour

_log = logging.getLogger(__name__)
_PATIENCE_SECONDS, _PATIENCE_BUILDS = 900, 20
"""A trial hangs if it outlasts the two together, the latter in builds of the plain engine."""

_REQUIRED_SLACK = 0.001
"""Plugins that must stay are not refused for a few values at the edge of the tolerance."""


class Chosen(NamedTuple):
    rewrite: Rewrite
    """The model that `load` will run."""
    built: Built
    """The best single engine. Beside a program, it may have no plugins."""
    staged: Staged | None
    choice: Choice | None


class _Ways(NamedTuple):
    """The faster path for a model's plugins. If that is staged, `engine` may work too."""

    best: TrialResult
    engine: TrialResult | None = None
    why_staged: str = ""


def _reported(baseline: Rewrite, candidate: Rewrite, choice: Choice) -> Rewrite:
    """The baseline, with `auto`'s own reasons for the sites that it left."""
    taken = baseline.replaced
    slow = choice.speedup is not None and choice.speedup < MIN_SPEEDUP
    reason = "timed as no faster" if slow else "its plugin could not be used"
    sites = [
        replace(site, rewritten=False, reason=reason, optional=True)
        if site.rewritten and (site.scope, tuned_name(site.key, site.form)) not in taken
        else site
        for site in candidate.sites
    ]
    return replace(baseline, sites=sites, notes=candidate.notes)


@dataclass
class Chooser:
    model: ModelProto
    options: Options
    profile: Profile
    progress: Progress | None
    path: ExecutionPath = "auto"
    timed: bool = True
    _needed: Rewrite | None = field(default=None, init=False)
    _patience: float = field(default=_PATIENCE_SECONDS, init=False)

    def _build(self, result: Rewrite) -> Built:
        return build_engine(result.model, self.profile, self.options, progress=self.progress)

    def _rewritten(self, **changes: object) -> Rewrite:
        return as_built(rewrite(self.model, replace(self.options, **changes)))  # type: ignore[arg-type]

    @cached_property
    def _bare(self) -> Rewrite:
        """The rewrite with no plugins but those for nodes that TensorRT cannot import."""
        return self._rewritten(tuned=frozenset(), include=())

    @cached_property
    def _plain_or_error(self) -> Built | FancyError:
        """The engine without any plugin: even those of `_bare` run as their ONNX functions."""
        start, bare = time.monotonic(), self._bare
        if bare.plugin_nodes:
            bare = replace(bare, model=without_plugins(bare.model))
        try:
            built = self._build(bare)
        except FancyError as error:
            return error
        self._patience += _PATIENCE_BUILDS * (time.monotonic() - start)
        return built

    @property
    def _plain(self) -> Built:
        if isinstance(built := self._plain_or_error, FancyError):
            raise built
        return built

    @cached_property
    def _obstacle(self) -> str:
        """Why nothing can be timed."""
        if not self.timed:
            return "timing was switched off."
        if driver.why_no_gpu():
            return "there is no GPU."
        if isinstance(error := self._plain_or_error, FancyError):
            return f"the model cannot be built without them. {error}"
        return ""

    def _try(self, result: Rewrite, work: Built | Staged | None) -> TrialResult:
        """Runs the trial in another process, since a fault in a plugin can take this one down."""
        with tempfile.TemporaryDirectory(prefix="trt-fancy-") as folder:
            trial = TrialRun(
                original=Path(folder, "original.onnx"),
                candidate=Path(folder, "candidate.onnx"),
                baseline=self._plain.plan,
                profile=self.profile,
                precision=result.precision,
                options=Options(
                    tf32=self.options.tf32, builder=replace(self.options.builder, hook=None)
                ),
                work=work,
                slack=_REQUIRED_SLACK if result is self._needed else 0,
            )
            # ONNX Runtime cannot run imported nodes until they have their functions.
            save_model(for_onnx_runtime(self.model), trial.original)
            save_model(result.model, trial.candidate)
            return in_fresh_process(trial.run, self._patience)

    def _as_one_engine(self, result: Rewrite) -> TrialResult:
        if self._obstacle:
            return TrialResult(self._build(result), obstacle=self._obstacle)
        # The builder of full TensorRT runs the plugins, but a hook cannot be sent to the trial.
        builds_here = self.options.builder.hook or not flavour().caches_at_build
        return self._try(result, self._build(result) if builds_here else None)

    def _as_stages(self, result: Rewrite) -> TrialResult:
        staged = build_program(result.model, self.profile, self.options, self.progress)
        return (
            TrialResult(staged, obstacle=self._obstacle)
            if self._obstacle
            else self._try(result, staged)
        )

    def _ways(self, result: Rewrite) -> _Ways:
        """Raises FancyError if the plugins work in no way that `path` allows."""
        describe_compiler()
        if self.path == "engine":
            return _Ways(self._as_one_engine(result))
        if self.path == "staged":
            return _Ways(self._as_stages(result))
        if not flavour().hosts_plugins:
            why = f"{flavour().label} cannot put plugins in an engine, so they run staged."
            return _Ways(self._as_stages(result), None, why)
        try:
            engine = self._as_one_engine(result)
        except Refused:
            raise
        except FancyError as error:
            try:
                why = f"The engine with plugins failed, so they run staged. {error}"
                return _Ways(self._as_stages(result), None, why)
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
            return _Ways(staged, engine, why)
        return _Ways(engine)

    def _kept(self, result: Rewrite, ways: _Ways, choice: Choice | None) -> Chosen:
        if choice and ways.why_staged:
            choice = replace(choice, message=f"{choice.message} {ways.why_staged}")
        if isinstance(work := ways.best.work, Built):
            return Chosen(result, work, None, choice)
        other = (
            ways.engine.work if ways.engine and (ways.engine.speedup or 0) >= MIN_SPEEDUP else None
        )
        built = other if isinstance(other, Built) else self._plain
        return Chosen(replace(result, notes=[*result.notes, *work.notes]), built, work, choice)

    def _required(self, result: Rewrite) -> _Ways:
        """For plugins that were asked for, or that stand for nodes which TensorRT cannot import."""
        self._needed = result
        describe_compiler()
        if self.path == "engine":
            flavour().require_plugins()
        try:
            return self._ways(result)
        except FancyError as error:
            self._plain  # noqa: B018  (if the model itself is at fault, this says why)
            if self._obstacle:
                raise
            raise type(error)(
                "The plugins that were asked for, or that TensorRT needs for this model, failed, "
                f"so nothing was written. {error} trt-fancy compare --per-site checks each one, "
                "and convert --no-timing --no-check keeps them without running them."
            ) from error

    def choose(self) -> Chosen:
        """Sites that TensorRT cannot run, or that were asked for, stay whatever the timing."""
        options = self.options
        candidate = needed = self._rewritten()
        if not candidate.plugin_nodes:
            return Chosen(candidate, self._build(candidate), None, None)
        if options.sites == "auto" and options.tuned is None:
            needed = self._rewritten(tuned=frozenset()) if options.include else self._bare
        least = self._required(needed) if needed.plugin_nodes else None
        if least and needed.replaced == candidate.replaced:
            could_run = self.timed and not driver.why_no_gpu()
            is_news = could_run or least.why_staged
            return self._kept(candidate, least, judge(least.best, None) if is_news else None)
        if self.path == "engine" and not flavour().hosts_plugins:
            message = (
                f"{flavour().label} cannot put plugins in an engine, so this one is built without "
                "those that auto chose. Leave out --path engine to run them staged."
            )
            choice = Choice(False, message)
            return Chosen(_reported(needed, candidate, choice), self._plain, None, choice)
        try:
            ways = self._ways(candidate)
            choice = judge(ways.best, (least and least.best.speedup) or 1)
            if choice.kept:
                return self._kept(candidate, ways, choice)
        except Refused:
            raise
        except FancyError as error:
            which = "The plugins that auto chose" if least else "The plugins"
            message = f"{which} failed, so the model is built without them. {error}"
            choice = Choice(False, message, failed=True)
        result = _reported(needed, candidate, choice)
        if not least:
            return Chosen(result, self._plain, None, choice)
        rest = f"The other {needed.plugin_nodes} plugin(s) stay. {least.best.difference}".strip()
        return self._kept(result, least, replace(choice, message=f"{choice.message} {rest}"))
