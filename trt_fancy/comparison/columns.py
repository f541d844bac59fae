"""Finds slices in units of their own, such as a longitude, whose values can be lost whole.

The error of such a loss is tiny beside the output, so the other limits let it pass.
"""

import math

import numpy as np

from trt_fancy.comparison.blocks import Place, Stack, other_axes, wide
from trt_fancy.comparison.scales import is_ordinary

_ENOUGH = 8
"""Fewer values than this can lie close together by chance."""
_FEW = 4
"""Up to this many slices are separate quantities, and not the classes or channels of one."""
_TABLE, _FAR = 16, 16.0
"""A table has at most this many other columns, and offsets beyond those of logits."""
_OF_RANGE, _OF_PEAK = 1 / 8, 1 / 2
_ROUNDINGS = 64
"""A constant can vary by this many roundings in the reference."""


def is_precise(values: np.ndarray) -> np.ndarray:
    """Marks values of over 16 significant bits. A cancellation, as in a sigmoid, leaves fewer."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.ldexp(np.frexp(values)[0], 16) % 1 > 0)


class _Slices:
    """Statistics of each slice along one axis, over its finite values but for masks and 0."""

    def __init__(self, length: int) -> None:
        self.low, self.high = np.full(length, np.inf), np.full(length, -np.inf)
        self.counts, self.precise = np.zeros(length, np.uint32), np.zeros(length, np.uint32)

    def offset_limits(self, narrow: float, noise: float) -> np.ndarray:
        """Limits the error of slices that vary by less than the share `narrow` of their size."""
        spread, size = self.high - self.low, np.maximum(self.low, -self.high)
        # Up to 1 lie probabilities and tanh, which are narrow wherever they saturate.
        offset = (self.counts >= _ENOUGH) & (size > (1 if size.size <= _FEW else _FAR))
        offset &= spread < narrow * size
        judged = offset & (spread > noise * size) & (np.count_nonzero(~offset) <= _TABLE)
        return np.where(judged, _OF_RANGE * spread, np.inf)

    def rate_limits(self) -> np.ndarray:
        """Limits the error of slices with one sign and all their digits, unlike rounding noise."""
        judged = (self.precise >= _ENOUGH) & (2 * self.precise > self.counts)
        judged &= ((self.low > 0) | (self.high < 0)) & (self.low.size <= _FEW)
        return np.where(judged, _OF_PEAK * np.maximum(self.high, -self.low), np.inf)


class Columns:
    """Limits for the slices along every axis, and for the whole array as one slice."""

    def __init__(self, stack: Stack, mask: float, narrow: float, has_rates: bool) -> None:
        shape = (1, *stack.shape)
        slices = {
            axis: _Slices(length)
            for axis, length in enumerate(shape)
            if (length > 1 or not axis) and math.prod(shape) >= _ENOUGH * length
        }
        exact: type[np.floating] = np.float32
        for place, block in stack:
            values = wide(block)[None]
            counted = is_ordinary(values, mask) & (values != 0)
            precise = counted & is_precise(values)
            lows, highs = np.where(counted, values, np.inf), np.where(counted, values, -np.inf)
            with np.errstate(over="ignore"):
                if (counted & (values.astype(np.float32) != values)).any():
                    exact = np.float64
            for axis, stats in slices.items():
                others, at = other_axes(axis, len(shape)), (slice(1), *place)[axis]
                stats.low[at] = np.minimum(stats.low[at], lows.min(others))
                stats.high[at] = np.maximum(stats.high[at], highs.max(others))
                stats.counts[at] += counted.sum(others, np.uint32)
                stats.precise[at] += precise.sum(others, np.uint32)
        dtype = stack.arrays[0].dtype
        noise = _ROUNDINGS * float(np.finfo(exact).eps) if dtype.itemsize >= 4 else np.inf
        self._limits = {}
        for axis, stats in slices.items():
            limits = stats.offset_limits(narrow, noise)
            limits = np.minimum(limits, stats.rate_limits()) if has_rates else limits
            if np.isfinite(limits).any():
                self._limits[axis] = limits

    def limit(self, place: Place) -> np.ndarray:
        """Returns the error that each element of a block may have, or inf if no slice limits it."""
        found = np.full((1,) * (len(place) + 1), np.inf)
        for axis, limits in self._limits.items():
            along_axis = limits[(slice(1), *place)[axis]]
            found = np.minimum(found, np.expand_dims(along_axis, other_axes(axis, found.ndim)))
        return np.asarray(found[0])
