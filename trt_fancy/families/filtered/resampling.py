"""Composes pads, crops, zero insertions, filters and strides into one linear map.

On each axis it is kept in one form, whatever the length n of x:

    y[m] = sum(taps[k] * z[m * down + k - before])
    for (n * up + before + after - K) // down + 1 values of m

z[i * up] is x[i], with zeros between, and `mode` says what x holds beyond its ends. A step that the
form cannot express, such as padding with zeros what was cropped, makes the values at that end
invalid. The form equals the graph's map exactly once a later crop has removed every invalid value.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy.signal import convolve

from trt_fancy_plugins.ops.filtered.fir import MAX_TAPS, Fir, Mode

_MAX_LENGTH = 1024
"""Far past the kernel's limit, so that a filter between the two is refused with a reason."""


class NoMatchError(Exception):
    """The nodes compute something else, or cannot be proved not to."""


@dataclass(frozen=True)
class AxisMap:
    """The form's parameters on one axis.

    invalid: how many values at each end differ from the form's.
    overcropped: a Slice may have cropped more than there was, which gives an empty signal where the
    form has a negative length. The form holds again after a step that refuses an empty signal.
    shortest: the least length of x. It is 1 once an edge of x has been repeated.
    """

    up: int = 1
    down: int = 1
    before: int = 0
    after: int = 0
    invalid: tuple[int, int] = (0, 0)
    overcropped: bool = False
    shortest: int = 0


def _dilated(taps: np.ndarray, axis: int, step: int) -> np.ndarray:
    shape = list(taps.shape)
    shape[axis] = (shape[axis] - 1) * step + 1
    if shape[axis] > _MAX_LENGTH:
        raise NoMatchError
    dilated = np.zeros(shape)
    dilated[(slice(None),) * axis + (slice(None, None, step),)] = taps
    return dilated


@dataclass(frozen=True, eq=False)
class Resampling:
    axes: tuple[AxisMap, ...]
    taps: np.ndarray
    mode: Mode

    @classmethod
    def identity(cls, rank: int, mode: Mode) -> Self:
        return cls((AxisMap(),) * rank, np.ones((1,) * rank), mode)

    @property
    def is_exact(self) -> bool:
        return not any(any(axis.invalid) or axis.overcropped for axis in self.axes)

    @property
    def upsamples(self) -> bool:
        return any(axis.up > 1 for axis in self.axes)

    @property
    def downsamples(self) -> bool:
        return any(axis.down > 1 for axis in self.axes)

    def _with(self, index: int, axis: AxisMap) -> Self:
        return replace(self, axes=(*self.axes[:index], axis, *self.axes[index + 1 :]))

    def _reproducible(self, index: int, fill: Mode) -> tuple[float, float]:
        """Counts, at each end, how many values of `fill` padding the form gives by extending."""
        axis, size = self.axes[index], self.taps.shape[index]
        plain = size == axis.down == 1
        if fill == "edge":
            same = self.mode == "edge" and plain and axis.up == 1
            beyond, inserted = (same and axis.before >= 0, same and axis.after >= 0), (0, 0)
        else:
            zero = self.mode == "zero"
            beyond = zero and axis.before >= size - axis.down, zero and axis.after >= size - axis.up
            inserted = ((-1 - axis.before) % axis.up, -axis.after % axis.up) if plain else (0, 0)
        return np.inf if beyond[0] else inserted[0], np.inf if beyond[1] else inserted[1]

    def padded(self, index: int, before: int, after: int, fill: Mode = "zero") -> Self:
        """Pads one axis. A negative number crops."""
        if not before and not after:
            return self
        axis = self.axes[index]
        if axis.overcropped and max(before, after) > 0:
            if fill == "zero":
                raise NoMatchError
            axis = replace(axis, overcropped=False)
        first, last = (
            int(max(invalid + added if invalid else added - same, 0))
            for invalid, added, same in zip(
                axis.invalid, (before, after), self._reproducible(index, fill), strict=True
            )
        )
        if fill == "edge" and any(self._reproducible(index, fill)):
            axis = replace(axis, shortest=1)
        pads: Any = {
            "before": axis.before + before * axis.down,
            "after": axis.after + after * axis.down,
        }
        return self._with(index, replace(axis, invalid=(first, last), **pads))

    def sliced(self, index: int) -> Self:
        """Records that the last crop was a Slice, which removes no more than there is."""
        axis = self.axes[index]
        reach = axis.shortest * axis.up + axis.before + axis.after - self.taps.shape[index]
        return self._with(index, replace(axis, overcropped=reach // axis.down + 1 < 0))

    def zero_stuffed(self, index: int, factor: int) -> Self:
        """Inserts `factor` - 1 zeros after each value."""
        if factor == 1:
            return self
        axis = self.axes[index]
        if axis.down > 1 or axis.overcropped:
            raise NoMatchError
        invalid = (axis.invalid[0] * factor, axis.invalid[1] * factor)
        pads: Any = {"before": axis.before * factor, "after": axis.after * factor}
        wider = replace(axis, up=axis.up * factor, invalid=invalid, **pads)
        return replace(self, taps=_dilated(self.taps, index, factor))._with(index, wider)

    def strided(self, index: int, step: int) -> Self:
        if step == 1:
            return self
        axis = self.axes[index]
        invalid = (-(-axis.invalid[0] // step), -(-axis.invalid[1] // step))
        return self._with(index, replace(axis, down=axis.down * step, invalid=invalid))

    def scaled(self, factor: float) -> Self:
        return replace(self, taps=self.taps * factor)

    def filtered(self, kernel: np.ndarray, dilations: list[int]) -> Self:
        """Correlates with `kernel`, which has a dimension for each axis, without padding."""
        axes = tuple(
            replace(axis, overcropped=axis.overcropped and size == 1)
            for axis, size in zip(self.axes, kernel.shape, strict=True)
        )
        for index, (axis, dilation) in enumerate(zip(self.axes, dilations, strict=True)):
            kernel = _dilated(kernel, index, axis.down * dilation)
        pairs = zip(self.taps.shape, kernel.shape, strict=True)
        if any(min(a, b) > 1 and a + b - 1 > MAX_TAPS for a, b in pairs):
            raise NoMatchError  # each may fit the kernel by itself
        return replace(
            self, axes=axes, taps=convolve(self.taps, kernel, method="direct")
        )._trimmed()

    def _trimmed(self) -> Self:
        """Drops the taps of zero at the filter's ends."""
        if not self.taps.any() or not np.isfinite(self.taps).all():
            raise NoMatchError
        kept = [slice(int(at.min()), int(at.max()) + 1) for at in np.nonzero(self.taps)]
        axes = tuple(
            replace(axis, before=axis.before - part.start, after=axis.after - size + part.stop)
            for axis, part, size in zip(self.axes, kept, self.taps.shape, strict=True)
        )
        return replace(self, axes=axes, taps=self.taps[tuple(kept)])

    def _fir(self, factors: list[int]) -> Fir:
        pads = [(axis.before, axis.after) for axis in self.axes]
        return Fir.of(self.taps, factors, pads, self.mode)

    def as_up(self) -> Fir:
        """Returns the map without its final stride. Raises FancyError past the kernel's limits."""
        return self._fir([axis.up for axis in self.axes])

    def as_down(self) -> Fir:
        """Returns the whole map, or only its final stride if it also upsamples."""
        factors = [axis.down for axis in self.axes]
        return Fir.of([1], factors, axes=len(factors)) if self.upsamples else self._fir(factors)
