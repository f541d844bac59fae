"""One number for how wrong an array is: its RMS error, as a share of its reference's spread.

`metrics` gives each element a tolerance. This only tells rounding from a plainly wrong result.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trt_fancy.comparison.blocks import Place, other_axes, places, wide
from trt_fancy.comparison.metrics import NEARLY_ZERO, default_tolerance
from trt_fancy.comparison.scales import is_ordinary, mask_level
from trt_fancy_plugins.io.tensors import Precision, is_float

LIMITS: dict[Precision, float] = {"fp32": 0.005, "fp16": 0.05, "bf16": 0.25}
"""Large models that are right reach 1 to 3% in FP16."""
FEW = 8
"""Fewer values than this have no spread to speak of, so their size stands in for it."""
_SLICE, _SMALLER, _SHARE = 64, 16, 0.05
"""A small part is made of slices of at least this many values, which are this many times smaller
than the whole's spread, and together hold this share of the values."""
SMALL_PART_FACTOR = 5
"""A small part gets this many times the limit, since it is often an exponential's inexact tail."""
_LEAST_RARE = 20
"""A mask with a smaller foreground than this is measured as if it had this many."""


@dataclass(frozen=True)
class Part:
    """Some slices of an array, whose error is measured against a spread of their own."""

    spread: float
    axis: int = 0
    slices: np.ndarray | None = None
    """Whether each slice along `axis` belongs to it. None for the whole array."""

    def contains(self, place: Place) -> np.ndarray | bool:
        if self.slices is None:
            return True
        return np.expand_dims(self.slices[place[self.axis]], other_axes(self.axis, len(place)))


class ErrorMeter:
    """Measures arrays against `true`. The error of labels, or indices, is the share that differs.

    Slices with a much smaller scale, such as scores beside boxes, are also measured by themselves,
    and so is the small foreground of a mask.
    """

    def __init__(self, true: np.ndarray, precision: Precision, is_rounded: bool = False) -> None:
        """`is_rounded`: these integers are measurements, such as pixels, and not labels."""
        self.true, self.shape = np.atleast_1d(true), true.shape
        self.has_labels = not (is_rounded or is_float(true.dtype.name))
        self.parts, self.mask = [Part(1)], -np.inf
        if not self.has_labels:
            self.mask = mask_level([self.true])
            self.parts = self._parts(precision)

    @property
    def spread(self) -> float:
        return self.parts[0].spread

    @cached_property
    def rare(self) -> np.ndarray:
        """Marks the labels that are not the background, which is taken to be the median label."""
        flat = self.true.ravel()
        return (
            flat != np.partition(flat, flat.size // 2)[flat.size // 2] if flat.size else flat != 0
        )

    def _least_spread(self, precision: Precision) -> float:
        """Keeps the noise of a nearly zero output, such as a saturated sigmoid, from counting."""
        floor = default_tolerance([self.true], precision).floor
        return floor if floor < NEARLY_ZERO["fp32"] else NEARLY_ZERO["fp16"]

    def _parts(self, precision: Precision) -> list[Part]:
        true, count, total, squares, peak = self.true, 0, 0.0, 0.0, 0.0
        axes = [axis for axis, size in enumerate(true.shape) if 1 < size <= true.size // _SLICE]
        slices = {axis: np.zeros((2, true.shape[axis])) for axis in axes}
        for place in places(true.shape):
            values = wide(true[place])
            values = np.where(ordinary := is_ordinary(values, self.mask), values, 0)
            powers, peak = np.square(values), np.abs(values).max(initial=peak)
            count, total = count + int(ordinary.sum()), total + float(values.sum())
            squares += float(powers.sum())
            for axis, sums in slices.items():
                others = other_axes(axis, true.ndim)
                sums[:, place[axis]] += np.count_nonzero(values, others), powers.sum(others)
        size = math.sqrt(squares / max(count, 1))
        spread = math.sqrt(max(size**2 - (total / max(count, 1)) ** 2, 0))
        if count < FEW:
            spread = size
        elif peak <= 1 or spread < 1e-5 * size:  # flat probabilities, and constants
            spread = max(spread, size / _SMALLER)
        least = self._least_spread(precision) if spread < NEARLY_ZERO["fp16"] else None
        parts = [Part(max(spread, least or 0))]
        for axis, (counts, sums) in slices.items():
            # A channel that a ReLU has nearly switched off is small only by chance.
            is_full = counts >= 0.9 * true.size / true.shape[axis]
            small = is_full & (sums <= counts * (spread / _SMALLER) ** 2)
            if (members := counts[small].sum()) >= _SHARE * count > 0:
                rms = max(math.sqrt(sums[small].sum() / members), NEARLY_ZERO["fp16"])
                parts.append(Part(SMALL_PART_FACTOR * rms, axis, small))
        return parts

    def error(self, got: np.ndarray) -> float:
        """The error is infinite for another shape, a lost mask, or a wrong NaN or infinity."""
        if got.shape != self.shape:
            return np.inf
        got = np.atleast_1d(got)
        if self.has_labels:
            differing, rare = int((got != self.true).sum()), int(self.rare.sum())
            return float(
                differing / max(min(got.size, SMALL_PART_FACTOR * max(rare, _LEAST_RARE)), 1)
            )
        sums = np.zeros((len(self.parts), 2))
        for place in places(got.shape):
            ours, true = wide(got[place]), wide(self.true[place])
            ordinary = is_ordinary(true, self.mask)
            is_unmasked = (true <= self.mask) & ~(ours <= max(self.mask, -1e4) / 2)
            if (is_unmasked | (ordinary & ~np.isfinite(ours))).any():
                return np.inf
            errors = np.square(np.subtract(ours, true, np.zeros(true.shape), where=ordinary))
            for row, part in zip(sums, self.parts, strict=True):
                counted = ordinary & part.contains(place)
                row += errors.sum(where=counted), counted.sum()
        spreads = np.array([part.spread for part in self.parts])
        return float((np.sqrt(sums[:, 0] / np.maximum(sums[:, 1], 1)) / spreads).max())
