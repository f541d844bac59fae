"""Finds the parts of an array that have scales of their own, such as scores beside boxes."""

import numpy as np

_STEP = 3.0
"""The least ratio between neighbouring sizes that sets a part off."""
_CHANCE = 1e-7
"""n values around zero lie a factor r below all others with a chance of r^-n."""
_MANY = 64
"""A slice with this many values other than 0 is not small by chance."""
_NOISE = 2e-6
"""Below this share of the peak, the FP32 reference may hold nothing but rounding."""
_MASK, _MASK_STEP = -100.0, 16.0


def masked(values: np.ndarray) -> np.ndarray:
    """Where `values` has stand-ins for minus infinity: large, negative, and far from the rest."""
    low = (values <= _MASK) & np.isfinite(values)
    if low.any():
        rest = np.abs(values[~low & np.isfinite(values)]).max(initial=0)
        sizes = np.concatenate([[rest], np.sort(-values[low])])
        steps = np.flatnonzero(sizes[1:] / _MASK_STEP > np.maximum.accumulate(sizes)[:-1])
        if steps.size and (rest or steps[-1]):
            return low & (values <= -sizes[steps[0 if rest else 1] + 1])
    return np.zeros(values.shape, bool)


def _tier_peaks(peaks: np.ndarray, ascending: np.ndarray, below: np.ndarray) -> np.ndarray:
    """The top of the tier that holds each of `peaks`; inf for the highest tier.

    `ascending` are the peaks that count, and `below` the number of values up to each.
    """
    at = np.flatnonzero(ascending[1:] / _STEP >= ascending[:-1])
    tops = ascending[at[np.log(ascending[at] / ascending[at + 1]) * below[at] <= np.log(_CHANCE)]]
    return np.append(tops, np.inf)[np.searchsorted(tops, peaks)]


def _slice_peaks(peaks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each slice, the peak of its part. `counts` are the slices' values other than 0."""
    order = np.argsort(peaks)
    order = order[counts[order] > 0]
    tiers = _tier_peaks(peaks, peaks[order], np.cumsum(counts[order]))
    return np.where(counts >= _MANY, peaks, np.where(counts > 0, tiers, np.inf))


def part_peaks(sizes: np.ndarray) -> np.ndarray:
    """The peak of the smallest part that holds each of the magnitudes `sizes`; inf for none.

    A part is a large slice along any axis, or slices or single values a step below all others.
    """
    counted = sizes > _NOISE * sizes.max(initial=0)
    ascending = np.sort(sizes[counted])
    found = np.where(counted, _tier_peaks(sizes, ascending, np.arange(ascending.size) + 1), np.inf)
    for axis in range(sizes.ndim):
        if 1 < sizes.shape[axis] < sizes.size:
            others = tuple(other for other in range(sizes.ndim) if other != axis)
            tiers = _slice_peaks(sizes.max(others), counted.sum(others))
            found = np.minimum(found, np.expand_dims(tiers, others))
    return found
