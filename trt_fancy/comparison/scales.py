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


def _tiers(peaks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each slice, the peak of the lowest tier that holds it. `counts` are its values."""
    order = np.argsort(peaks)
    order = order[counts[order] > 0]
    sizes, below = peaks[order], np.cumsum(counts[order])
    steps = np.log(sizes[1:]) - np.log(sizes[:-1])
    tops = sizes[:-1][(steps >= np.log(_STEP)) & (steps * below[:-1] >= -np.log(_CHANCE))]
    tiers = np.append(tops, np.inf)[np.searchsorted(tops, peaks)]
    return np.where(counts >= _MANY, peaks, np.where(counts > 0, tiers, np.inf))


def part_peaks(sizes: np.ndarray) -> np.ndarray:
    """The peak of the smallest part that holds each of the magnitudes `sizes`; inf for none.

    A part is a large slice along any axis, or slices or single values a step below all others.
    """
    counted = sizes > _NOISE * sizes.max(initial=0)
    found = _tiers(sizes.ravel(), counted.ravel()).reshape(sizes.shape)
    for axis in range(sizes.ndim):
        if 1 < sizes.shape[axis] < sizes.size:
            others = tuple(other for other in range(sizes.ndim) if other != axis)
            tiers = _tiers(sizes.max(others), counted.sum(others))
            found = np.minimum(found, np.expand_dims(tiers, others))
    return found
