"""Proposes the few sets of replacements that are worth building, one after another."""

import logging
import math
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from trt_fancy.conversion.attribution import Kernel
from trt_fancy.conversion.forecast import Forecast, Offer, Plan
from trt_fancy.timing.bench import NOISE

_log = logging.getLogger(__name__)
MAX_BUILDS = 3
_WORTH_A_BUILD, _WORTH_PYTHON_US = 1.02, 10
"""Plugins are built if the forecast has them this many times as fast as the best without, and this
much sooner done."""
_MAX_SURPRISE = 2
"""A forecast of this many times what was measured is no guide. That happens where the stages can
be replayed as graphs and the plain engine cannot."""


class Proposal(NamedTuple):
    plan: Plan
    with_python: bool

    @property
    def names(self) -> frozenset[str]:
        return frozenset(offer.name for offer in self.plan)


class Search:
    """First the native forms, then the plugins, and then whichever the profiles of those improve
    the most. Report each proposal's outcome with `learn` or `failed` before taking the next.

    Args:
        forecast: It is corrected as the search goes on.
        trusted: The names of the replacements that are known to gain, which are always tried.
        may_use_python: Whether plugins may be proposed.
        needs_python: The model has plugins in any case.
    """

    def __init__(
        self, forecast: Forecast, trusted: Set[str], may_use_python: bool, needs_python: bool
    ) -> None:
        self._forecast, self._trusted = forecast, trusted
        self._may_use_python, self._needs_python = may_use_python, needs_python
        self._tried: list[Proposal] = []
        self._failed: list[Proposal] = []
        self._banned: set[Offer] = set()
        self._only_with_python = False
        self._measured_us = {True: math.inf, False: math.inf}
        """The least time of a candidate with Python, and of one without."""

    def _best(self, with_python: bool, explores: bool) -> Proposal:
        """Unless it `explores`, it has no native form whose gain is a mere hope."""

        def is_allowed(offer: Offer) -> bool:
            if offer.is_plugin:
                return with_python
            return explores or offer in self._forecast.measured or offer.name in self._trusted

        offers = (offer for offer in self._forecast.costs if offer not in self._banned)
        return Proposal(self._forecast.best(filter(is_allowed, offers)), with_python)

    def _to_beat(self, with_python: bool) -> float:
        worked = (one for one in self._tried if one not in self._failed)
        plans = [one.plan for one in worked if one.with_python == with_python]
        return min(map(self._forecast.microseconds, [frozenset(), *plans]))

    def _promise(self, proposal: Proposal) -> float:
        """The share of time that it may save, over the best of its kind. 0 if it is not worth a
        build."""
        plan, with_python = proposal
        has_plugins = self._needs_python or any(offer.is_plugin for offer in plan)
        if not plan or proposal in self._tried or (with_python and not has_plugins):
            return 0
        time = max(self._forecast.microseconds(plan), 1)
        if time > _MAX_SURPRISE * self._measured_us[with_python]:
            return 0
        gain = self._to_beat(with_python) / time - 1
        untested = (
            offer for offer in plan - self._forecast.measured if offer.name in self._trusted
        )
        if any(offer.is_plugin == with_python for offer in untested):
            return max(gain, NOISE)
        handicapped = max(_WORTH_A_BUILD * time, time + _WORTH_PYTHON_US)
        if with_python and not self._needs_python and handicapped > self._to_beat(False):
            return 0
        return gain if gain >= NOISE else 0

    def _next(self, builds_left: int) -> Proposal | None:
        if self._only_with_python:
            is_first = not any(one.with_python for one in self._tried)
            return next(filter(self._promise, [self._best(True, explores=is_first)]), None)
        kinds = {one.with_python for one in self._tried}
        native = self._best(False, explores=builds_left > 1 or not kinds)
        if not kinds and self._promise(native):
            return native
        proposals = [native]
        if self._may_use_python:
            plugins = self._best(True, explores=False)
            # What `load` will run matters more than the engine beside it.
            leads = self._forecast.microseconds(plugins.plan) * _WORTH_A_BUILD
            if True not in kinds or leads < self._forecast.microseconds(native.plan):
                proposals.insert(0, plugins)
            else:
                proposals.append(plugins)
        return next(filter(self._promise, [*proposals, self._best(False, explores=True)]), None)

    def __iter__(self) -> Iterator[Proposal]:
        self._log_offers("estimated", self._forecast.costs.keys())
        while len(self._tried) < MAX_BUILDS:
            if not (proposal := self._next(MAX_BUILDS - len(self._tried))):
                break
            times = map(self._forecast.microseconds, (proposal.plan, frozenset[Offer]()))
            _log.info("Forecast: %.0f us, from %.0f, with %s", *times, sorted(proposal.names))
            self._tried.append(proposal)
            yield proposal

    def _log_offers(self, how: str, offers: Set[Offer]) -> None:
        for offer in (offer for offer in self._forecast.costs if offer in offers):
            freed, cost = self._forecast.freed(offer), self._forecast.costs[offer]
            _log.info("%s frees %.1f us, and costs %.1f (%s)", offer.name, freed, cost, how)

    def learn(self, kernels: Sequence[Kernel]) -> None:
        """Takes the profile of the latest proposal. With none, the estimates stand."""
        plan, with_python = self._tried[-1]
        if kernels:
            whole_us = sum(kernel.microseconds for kernel in kernels)
            self._measured_us[with_python] = min(self._measured_us[with_python], whole_us)
            self._forecast.learn(plan, kernels)
            self._log_offers("measured", plan)
        self._forecast.measured |= plan

    def plugins_lead(self) -> bool:
        """Whether the forecast has plugins ahead of the latest proposal."""
        plans = (self._best(True, explores=True).plan, self._tried[-1].plan)
        ours, theirs = map(self._forecast.microseconds, plans)
        return self._may_use_python and _WORTH_A_BUILD * ours < theirs

    def skip_native(self) -> None:
        """Gives up on an engine without Python. Native forms are then tried beside the plugins."""
        self._tried[-1], self._only_with_python = Proposal(frozenset(), False), True

    def failed(self) -> None:
        """The latest proposal did not build or run, or was wrong. Generated kernels and untried
        native forms are the first suspects, so that they do not cost the other plugins' gain."""
        self._failed.append(proposal := self._tried[-1])
        untested = proposal.plan - self._forecast.measured
        offers = self._forecast.costs.keys() - self._forecast.measured
        if not proposal.with_python:
            self._banned |= untested
        elif any(offer.is_region or not offer.is_plugin for offer in untested):
            self._banned |= {offer for offer in offers if offer.is_region or not offer.is_plugin}
        else:
            self._banned |= {offer for offer in offers if offer.is_plugin}

    def why_left(self) -> dict[str, str]:
        """For the key of each site, the reason to give if it is left."""
        reasons, forecast = dict[str, str](), self._forecast
        for offer in forecast.costs:
            if offer.is_plugin and not self._may_use_python:
                continue
            if offer in forecast.measured:
                reasons[offer.key] = "timing showed too little gain"
            elif any(offer in one.plan for one in self._failed):
                reasons[offer.key] = "its replacement could not be used"
            elif forecast.is_fused(offer):
                reasons.setdefault(offer.key, "TensorRT fuses it into a convolution or product")
            elif offer in self._banned:
                reasons.setdefault(offer.key, "it was not tried, since others of its kind failed")
            else:
                reasons.setdefault(offer.key, "the profile shows too little to gain")
        return reasons
