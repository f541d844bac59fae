"""Finds the parts of an array that have scales of their own, such as scores beside boxes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from trt_fancy.comparison.blocks import Place, Stack, Summary, other_axes, pieces, values_of, wide

_STEP = 3.0
"""The least ratio between neighbouring sizes that sets a part off."""
_CHANCE = 1e-7
"""n values around zero lie a factor r below all others with a chance of r^-n."""
_MANY = 64
"""A slice with this many values other than 0 is not small by chance."""
_NOISE = 2e-6
"""Below this share of the peak, the FP32 reference may hold nothing but rounding."""
_MASK, _MASK_STEP = -100.0, 16.0
_OCTAVES = 2100
"""As many as float64 has, so that a negative exponent can index from the end."""


class _Octaves:
    """A histogram of magnitudes by power of two. It shows every gap of a factor of 2 or more."""

    def __init__(self) -> None:
        self._least, self._most = np.full(_OCTAVES, np.inf), np.zeros(_OCTAVES)
        self._counts = np.zeros(_OCTAVES)

    def add(self, sizes: np.ndarray, counts: np.ndarray | float = 1.0) -> None:
        octaves = np.frexp(sizes)[1]
        np.minimum.at(self._least, octaves, sizes)
        np.maximum.at(self._most, octaves, sizes)
        np.add.at(self._counts, octaves, counts)

    def ascending(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each octave's least and greatest magnitude, and the count of values up to it."""
        order = np.argsort(self._least)[: np.count_nonzero(self._counts)]
        return self._least[order], self._most[order], np.cumsum(self._counts[order])

    def tops(self) -> np.ndarray:
        """Returns the greatest magnitude below each gap that chance does not explain, then inf."""
        least, most, below = self.ascending()
        at = np.flatnonzero(least[1:] / _STEP >= most[:-1])
        unlikely = np.log(most[at] / least[at + 1]) * below[at] <= np.log(_CHANCE)
        return np.append(most[at[unlikely]], np.inf)


def mask_level(arrays: Sequence[np.ndarray]) -> float:
    """Finds the level up to which values are masks: large, negative, and far from the rest."""
    octaves, rest = _Octaves(), 0.0
    for values in values_of(arrays):
        finite = values[np.isfinite(values)]
        octaves.add(-finite[finite <= _MASK])
        rest = np.abs(finite[finite > _MASK]).max(initial=rest)
    least, most, _ = octaves.ascending()
    steps = np.flatnonzero(least / _MASK_STEP > np.maximum.accumulate(np.append(rest, most))[:-1])
    steps = steps if rest else steps[1:]
    return -float(least[steps[0]]) if steps.size else -np.inf


def is_ordinary(values: np.ndarray, mask: float) -> np.ndarray:
    """Marks the values that are finite, and above the level `mask`."""
    return (values > mask) & (values < np.inf)


def ordinary_values(arrays: Sequence[np.ndarray], mask: float) -> Iterator[np.ndarray]:
    return (values[is_ordinary(values, mask)] for values in values_of(arrays))


class Parts:
    """A part is a large slice along any axis, or slices or values far smaller than the rest."""

    def __init__(self, stack: Stack, mask: float) -> None:
        shape, size = stack.shape, math.prod(stack.shape)
        self.summary = Summary.of(v[v != 0] for v in ordinary_values(stack.arrays, mask))
        """It covers the finite values other than masks and 0."""
        self._noise = _NOISE * self.summary.peak
        # Stereo sound has half as many slices as values, so these are no wider than they must be.
        self._slices = {
            axis: (
                np.zeros(length, np.promote_types(stack.arrays[0].dtype, np.float16)),
                np.zeros(length, np.min_scalar_type(size // length)),
            )
            for axis, length in enumerate(shape)
            if 1 < length < size
        }
        singles = _Octaves()
        for place, block in stack:
            values = wide(block)
            sizes = np.where(is_ordinary(values, mask), np.abs(values), 0)
            singles.add(sizes[counted := sizes > self._noise])
            for axis, (peaks, counts) in self._slices.items():
                others, at = other_axes(axis, len(shape)), place[axis]
                peaks[at] = np.maximum(peaks[at], sizes.max(others))
                counts[at] += counted.sum(others, counts.dtype)
        self._tops = singles.tops()
        self._slice_tops = {axis: self._tiers(*pair) for axis, pair in self._slices.items()}

    @staticmethod
    def _tiers(peaks: np.ndarray, counts: np.ndarray) -> np.ndarray:
        octaves = _Octaves()
        for peak, count in zip(values_of([peaks]), pieces([counts]), strict=True):
            octaves.add(peak[count > 0], wide(count[count > 0]))
        return octaves.tops()

    def peaks(self, place: Place, sizes: np.ndarray) -> np.ndarray:
        """Returns the peak of the smallest part that each element of a block is in, or inf."""
        found = np.where(sizes > self._noise, self._tops[self._tops.searchsorted(sizes)], np.inf)
        for axis, tops in self._slice_tops.items():
            peaks, counts = (wide(array[place[axis]]) for array in self._slices[axis])
            tiers = np.where(counts > 0, tops[tops.searchsorted(peaks)], np.inf)
            along_axis = np.where(counts >= _MANY, peaks, tiers)
            found = np.minimum(found, np.expand_dims(along_axis, other_axes(axis, sizes.ndim)))
        return found
