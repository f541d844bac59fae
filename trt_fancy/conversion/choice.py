"""Decides which replacements a model keeps. docs/choosing.md tells the whole story."""

import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto

from trt_fancy.conversion.attribution import attributed, stand_ins
from trt_fancy.conversion.candidates import Candidates, Tried
from trt_fancy.conversion.forecast import Forecast, offers_of
from trt_fancy.conversion.outcomes import Outcomes
from trt_fancy.conversion.search import Search
from trt_fancy.conversion.verdict import Choice
from trt_fancy.engine.build import Built, Progress
from trt_fancy.engine.support import Refused
from trt_fancy.execution.isolation import Worker
from trt_fancy.execution.staged.building import Staged
from trt_fancy.inputs.shapes import usual_shapes
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import Rewrite
from trt_fancy.timing.layers import beside_copies, scaled_to, total_us
from trt_fancy.timing.traffic import Traffic
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.saved.reading import ExecutionPath

_log = logging.getLogger(__name__)
_SKIPPED = (
    "A faster engine without Python may exist, but would take several times as long to build as "
    "the plain one, and was not tried. Convert with --no-python to get it."
)


class Chosen(NamedTuple):
    rewrite: Rewrite
    """The model that `load` will run."""
    built: Built
    """Its engine or, beside a program, the best engine that needs no Python."""
    staged: Staged | None = None
    choice: Choice | None = None
    plain: Built | None = None
    no_python: Built | None = None
    """The plain engine and the best that needs no Python, if `auto` timed them."""


class _Chooser(Outcomes):
    """Has the candidates built and tried, and settles on one."""

    def _is_skipped(self, native: Rewrite) -> bool:
        """Whether to do without an engine that would only stand beside the plugins."""
        self._has_skipped |= self._candidates.is_slow_to_build(native)
        return self._has_skipped

    def _attempt(
        self, result: Rewrite | None = None, is_spare: bool = False, **changes: Any
    ) -> Tried | None:
        """Tries `result`, or the rewrite with those changes to the options, and records it.

        One that `is_spare` is not expected to win, and is skipped if it is slow to build.
        """
        candidates, has_plugins = self._candidates, not changes.get("no_python")
        try:
            result = result or candidates.rewritten(**changes)
            if is_spare and self._is_skipped(result):
                return None
            has_plugins = bool(result.plugin_nodes)
            tried = candidates.tried(result, self._plugins[-1] if self._plugins else None)
            if self._plain_layers and not tried.result.speedup:  # nothing else speaks for it
                raise MachineError(f"It could not be timed: {tried.result.obstacle}")
        except FancyError as error:
            if isinstance(error, Refused):
                candidates.plain  # noqa: B018  (if the model itself is at fault, this says why)
            self._errors.setdefault(has_plugins, error)
            _log.info("The candidate failed: %s", error)
            return None
        (self._plugins if has_plugins else self._native).append(tried)
        return tried

    def _measure(self) -> None:
        """Raises FancyError if the plain engine cannot be profiled."""
        candidates, given = self._candidates, self._given
        profile = candidates.profile_plain()
        traffic = Traffic(candidates.bare.model, usual_shapes(candidates.profile))
        self._plain_layers = beside_copies(profile.layers, traffic, profile.speed)
        kernels = attributed(profile.layers, traffic)
        if not any(kernel.nodes for kernel in kernels):
            raise FancyError("TensorRT's profile names none of the model's nodes.")
        _log.info("A copy moves %.0f GB/s.", profile.speed.bytes_per_us / 1000)
        trusted = {
            site.replacement for site in given.sites if site.rewritten and not site.is_region
        }
        offers = offers_of(self._needed.sites, traffic)
        forecast = Forecast(traffic, profile.speed, kernels, offers, trusted)
        may_use_python = self._can_host and not self._options.no_python
        search = Search(forecast, trusted, may_use_python, bool(self._needed.plugin_nodes))
        candidates.profiles = True
        for proposal in search:
            no_python = not proposal.with_python
            is_spare = no_python and search.plugins_lead()
            if tried := self._attempt(None, is_spare, tuned=proposal.names, no_python=no_python):
                taken = [site for site in tried.rewrite.sites if site.replacement in proposal.names]
                new = stand_ins(tried.rewrite.model, taken, traffic)
                # The two profiles were made at different times, and the trial's ratio at one.
                whole_us = total_us(profile.layers) / (tried.result.speedup or 1)
                search.learn(attributed(scaled_to(tried.result.layers, whole_us), traffic, new))
            elif is_spare and self._has_skipped:
                search.skip_native()
            else:
                search.failed()
        self._reasons = search.why_left()

    def _follow(self, **changes: Any) -> None:
        """Tries what the cost model chooses, or what the options name after those changes."""
        candidates, needed = self._candidates, self._needed
        chosen = candidates.rewritten(**changes) if changes else self._given
        if chosen.plugin_nodes and not candidates.obstacle and any(s.forms for s in chosen.sites):
            native = candidates.rewritten(no_python=True, **changes)
            if any(site.form is not None for site in native.sites):
                self._attempt(native, is_spare=self._can_host)
        if chosen.replaced != needed.replaced and (self._can_host or not chosen.plugin_nodes):
            self._attempt(chosen)
        self._given = chosen

    def _seek(self, earlier: Choice | None) -> None:
        candidates = self._candidates
        is_bare = not self._options.include
        self._needed = candidates.bare if is_bare else candidates.rewritten(tuned=frozenset())
        if self._needed.plugin_nodes or self._needed.replaced != candidates.bare.replaced:
            self._least = candidates.required(self._needed)
        self._has_sought_native = not candidates.obstacle
        if earlier and earlier.plain_layers:
            self._follow(tuned=frozenset(earlier.sites))
            return
        if not candidates.obstacle and any(site.optional for site in self._needed.sites):
            try:
                self._measure()
            except FancyError as error:
                _log.info("The profile failed, so the cost model chooses: %s", error)
            else:
                return
        self._follow()

    def _beside_a_program(self, native: Tried | None) -> Built:
        if native and isinstance(native.result.work, Built):
            return native.result.work
        candidates = self._candidates
        if not self._has_sought_native and any(site.forms for site in self._given.sites):
            sites = "auto" if self._options.sites == "all" else self._options.sites
            result = candidates.rewritten(no_python=True, sites=sites)
            try:
                if any(s.form is not None for s in result.sites) and not self._is_skipped(result):
                    return candidates.build(result)
            except FancyError as error:
                _log.info("The engine beside the program is the plain one: %s", error)
        return candidates.plain

    def choose(self, earlier: Choice | None) -> Chosen:
        candidates, given = self._candidates, self._given
        is_auto = self._options.sites == "auto" and self._options.tuned is None
        may_gain = candidates.could_run and any(site.optional for site in given.sites)
        if not given.plugin_nodes and not (is_auto and (given.replaced or may_gain)):
            return Chosen(given, candidates.build(given))
        if is_auto:
            self._seek(earlier)
        else:
            self._least = candidates.required(given)
        native, least = self._without_python(), self._least
        base = least if least and least.rewrite.plugin_nodes else native
        best = self._with_plugins()
        choice = self._verdict(base, best)
        winner = best if best and choice and choice.kept else base
        with_plugins = best or (base if base is not native else None)
        choice = choice and self._with_figures(choice, winner, native, with_plugins)
        result = self._reported(winner.rewrite if winner else self._needed)
        work = winner.result.work if winner else candidates.plain
        staged = None if isinstance(work, Built) else work
        built = work if isinstance(work, Built) else self._beside_a_program(native)
        notes = [*(staged.notes if staged else ()), *([_SKIPPED] if self._has_skipped else ())]
        return Chosen(
            replace(result, notes=[*result.notes, *notes]),
            built,
            staged,
            choice,
            candidates.plain if self._has_sought_native else None,
            self._beside_a_program(native) if self._is_best_known else None,
        )


def choose(
    model: ModelProto,
    options: Options,
    profile: Profile,
    progress: Progress | None = None,
    path: ExecutionPath = "auto",
    timed: bool = True,
    earlier: Choice | None = None,
    batch: Feeds | None = None,
) -> Chosen:
    """Sites that TensorRT cannot run, or that were asked for, stay whatever the timing.

    `earlier` is the choice for nearly the same options. Its sites are timed with no new search.
    `batch` is some of the user's data.
    """
    with tempfile.TemporaryDirectory(prefix="trt-fancy-") as folder, Worker() as worker:
        candidates = Candidates(
            model, options, profile, Path(folder), worker, progress, path, timed, batch or {}
        )
        return _Chooser(candidates, candidates.rewritten()).choose(earlier)
