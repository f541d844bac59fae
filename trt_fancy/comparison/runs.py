"""Runs our model and the baseline through Polygraphy, and checks the kernels on the way."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from polygraphy.comparator import Comparator, RunResults

from trt_fancy.comparison.adapter import PolygraphyRunner, quiet
from trt_fancy.comparison.case import Case, in_tensorrt, on_cpu
from trt_fancy.comparison.criteria import Outputs
from trt_fancy.comparison.sites import SiteError, check_sites, worst_kernel_error
from trt_fancy.execution.load import load_rewritten, load_staged
from trt_fancy.graph import walk
from trt_fancy.rewriting.rewrite import Rewrite
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import without_bf16
from trt_fancy_plugins.runtime.gpu import GpuRunner
from trt_fancy_plugins.runtime.runner import Runner
from trt_fancy_plugins.saved.reading import ExecutionPath

_log = logging.getLogger(__name__)
ORIGINAL, OURS = "original", "trt-fancy"


@dataclass
class Runs:
    """`why_on_cpu` says why the GPU is not used, if it is not."""

    case: Case
    result: Rewrite
    why_on_cpu: str | None
    results: Any = field(default_factory=RunResults)
    sites: list[SiteError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _readable: GpuRunner | None = None
    """Our model, if it runs staged and keeps the tensors of its plugins."""

    def __post_init__(self) -> None:
        batches = zip(*(reference := self.case.reference).values(), strict=True)
        runs = [dict(zip(reference, batch, strict=True)) for batch in batches]
        with quiet():
            self.results.add(runs, runner_name=ORIGINAL)

    @property
    def baseline(self) -> str:
        return "no plugins" if self.why_on_cpu else "plain TensorRT"

    def outputs(self, who: str) -> Outputs | None:
        if who not in self.results:
            return None
        return {name: [run[name] for run in self.results[who]] for name in self.case.reference}

    def _run(self, who: str, load: Callable[[], Runner]) -> None:
        feeds = [{n: without_bf16(a) for n, a in batch.items()} for batch in self.case.feeds]
        with quiet():
            found = Comparator.run([PolygraphyRunner(load, who, self.case.interface)], feeds)
        self.results.append((who, found[who]))

    def load(self, path: ExecutionPath) -> Runner:
        """Loads our model. A staged one keeps its tensors, and so serves to check the kernels."""
        if self.why_on_cpu:
            runner = on_cpu(self.result.model, self.case.profile)
            caveat = (
                f"{self.why_on_cpu}: this tests the graph surgery and the cast, not the kernels."
            )
            runner.notes += [caveat, *self.result.notes]
            return runner
        ours = load_rewritten(self.result, self.case.profile, path=path, keep_all=True)
        self._readable = ours if ours.path == "staged" else None
        return ours

    def _staged(self) -> GpuRunner:
        return load_staged(self.result, self.case.profile, keep_all=True)

    def _check_kernels(self, per_site: bool) -> None:
        case, result = self.case, self.result
        with ExitStack() as resources:
            staged = self._readable or resources.enter_context(self._staged())
            first = case.feeds[:1]
            if per_site or worst_kernel_error(staged, first[0]) > 1:
                self.sites = check_sites(case, result, staged, case.feeds if per_site else first)
        if not any(site.wrong for site in self.sites):
            self.notes.append("The kernels agree with float64 on the tensors that they met.")
        if inner := result.plugin_nodes - sum(map(walk.is_plugin, result.model.graph.node)):
            self.notes.append(f"{inner} plugin(s) in loops or branches were not checked.")

    def check_plugins(self, per_site: bool) -> None:
        if not self.result.plugin_nodes:
            if per_site:
                advice = "" if self.case.options.no_python else " Add --sites all."
                self.notes.append(f"There are no plugin sites to check.{advice}")
        elif self.why_on_cpu:
            self.sites = check_sites(
                self.case, self.result, None, self.case.feeds if per_site else []
            )
        else:
            try:
                self._check_kernels(per_site)
            except FancyError as error:  # one engine can run models that cannot be staged
                if per_site or self._readable:
                    raise
                self.notes.append(f"The kernels could not be checked one by one. {error}")

    def every_site(self) -> list[SiteError]:
        """Checks all sites, to locate a failure that shows only on the GPU and with plugins."""
        try:
            with self._staged() as staged:
                return check_sites(self.case, self.result, staged, self.case.feeds)
        except FancyError as error:
            _log.info("The sites could not be run staged: %s", error)
            return []

    def run_ours(self, ours: Runner) -> None:
        if missing := [name for name in self.case.reference if name not in ours.interface.outputs]:
            raise FancyError(
                f"The engine has no output {missing[0]!r}, so it was not built from this model."
            )
        self._run(OURS, lambda: ours)

    def run_baseline(self, is_ours: bool) -> None:
        """`is_ours`: the baseline is the very model that has run already."""
        case, opener = self.case, on_cpu if self.why_on_cpu else in_tensorrt
        if is_ours:
            self.results.append((self.baseline, self.results[OURS]))
            return
        try:
            self._run(self.baseline, lambda: opener(case.baseline(self.result), case.profile))
        except FancyError as error:
            self.notes.append(f"The baseline ({self.baseline}) could not be run. {error}")
