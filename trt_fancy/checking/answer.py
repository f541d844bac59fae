"""Makes the known answer: expected outputs that are saved with an engine, to check it at load."""

from collections.abc import Iterator

import numpy as np

from trt_fancy.checking.reference import Reference, Verdict
from trt_fancy.comparison.blocks import wide
from trt_fancy.comparison.distance import SMALL_PART_FACTOR, ErrorMeter
from trt_fancy.comparison.scales import is_ordinary
from trt_fancy_plugins.saved.answer import Excerpt, Recipe, packed

_IN_ALL, _LEAST = 2048, 64
"""How many values are kept of all outputs together, and at least of each."""
_TRIED = 32
"""How many places are drawn for each that is kept, since a part may hold few of them."""
_MARGIN = 1.5
"""An excerpt's error is only an estimate of the whole output's."""


def _excerpts(name: str, meter: ErrorMeter, limit: float, count: int) -> Iterator[Excerpt]:
    true, rng = meter.true, np.random.default_rng(0)
    places = rng.choice(true.size, min(true.size, _TRIED * count), replace=False)
    values, is_finite = wide(true.ravel()[places]), bool(np.isfinite(true).all())
    is_finite &= meter.mask == -np.inf  # a mask may become infinite
    if meter.has_labels and _LEAST <= (rare := np.flatnonzero(meter.rare)).size < true.size / 2:
        rare = rng.permutation(rare)[:count]
        picked = packed(rare), packed(true.ravel()[rare])
        yield Excerpt(
            name, list(meter.shape), *picked, 0, _MARGIN * SMALL_PART_FACTOR * limit, True
        )
    for part in meter.parts:
        usable = is_ordinary(values, meter.mask)
        if part.slices is not None:
            usable &= part.slices[np.unravel_index(places, true.shape)[part.axis]]
        if (kept := np.flatnonzero(usable)[:count]).size:
            spread = 0 if meter.has_labels else part.spread
            picked = packed(places[kept]), packed(values[kept])
            yield Excerpt(name, list(meter.shape), *picked, spread, _MARGIN * limit, is_finite)


def known_answer(reference: Reference, verdict: Verdict) -> tuple[dict[str, Recipe], list[Excerpt]]:
    """Picks excerpts of the original's outputs on random data, never on the user's. It keeps only
    those that the checked result agrees with."""
    sample = next((sample for sample in reference.samples if sample.recipes), None)
    if not (sample and verdict.known):
        return {}, []
    count = max(_IN_ALL // len(sample.true), _LEAST)
    excerpts = [
        excerpt
        for output in verdict.outputs
        if not output.is_inconclusive and output.name not in reference.sized_by_data
        for excerpt in _excerpts(
            output.name, reference.meters(sample)[output.name], output.limit, count
        )
        if not excerpt.fault(verdict.known[output.name])
    ]
    return sample.recipes if excerpts else {}, excerpts
