"""A finite impulse response filter, and the two ways to resample with it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from operator import index
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.ops.sizes import Size

MAX_FACTOR = 4
MAX_TAPS = 32
MAX_PAD = 2**20

Mode = Literal["zero", "edge"]
Length = TypeVar("Length", int, Size)


@dataclass(frozen=True)
class Fir:
    """One resampling of the last axis, or of the last two. On each axis, with K taps:

        up      y[m] = sum(taps[k] * z[m + k - before])
                for n * factor + before + after - K + 1 values of m
        down    y[m] = sum(taps[k] * x[m * factor + k - before])
                for (n + before + after - K) // factor + 1 values of m

    z[i * factor] is x[i], with zeros between. The taps correlate, as those of ONNX's Conv do.

    Args:
        taps: One row for each axis, or with `full` the rows of a 2-D filter. They are kept in FP32.
        factors: For each axis, from 1 to 4.
        pads: For each axis, (before, after), counted at the higher rate. A negative one crops.
        mode: What x holds beyond its ends: "zero", or the value at the nearer "edge".
        full: Whether `taps` is one 2-D filter, and not a product of 1-D ones.
    """

    taps: tuple[tuple[float, ...], ...]
    factors: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]
    mode: Mode = "zero"
    full: bool = False

    def __post_init__(self) -> None:
        try:
            with np.errstate(over="ignore"):
                taps = tuple(tuple(float(np.float32(tap)) for tap in row) for row in self.taps)
            object.__setattr__(self, "taps", taps)
            object.__setattr__(self, "factors", tuple(map(index, self.factors)))
            object.__setattr__(self, "pads", tuple((index(a), index(b)) for a, b in self.pads))
        except (TypeError, ValueError) as error:
            raise FancyError(
                "A filter takes rows of taps, and for each axis a whole factor and two whole pads."
            ) from error
        self._check()

    def _check(self) -> None:
        ragged = self.full and len({len(row) for row in self.taps}) != 1
        if ragged or self.axes not in (1, 2) or not len(self.sizes) == len(self.pads) == self.axes:
            raise FancyError("A filter has one axis or two. Give taps, a factor and pads for each.")
        if not all(1 <= factor <= MAX_FACTOR for factor in self.factors):
            raise FancyError(f"The factors {list(self.factors)} must be from 1 to {MAX_FACTOR}.")
        if not all(1 <= size <= MAX_TAPS for size in self.sizes):
            raise FancyError(
                f"The filter has {list(self.sizes)} taps, and an axis takes from 1 to {MAX_TAPS}."
            )
        if not all(np.isfinite(row).all() for row in self.taps):
            raise FancyError("A tap of the filter is not finite in FP32. Check the filter.")
        if any(abs(pad) > MAX_PAD for pair in self.pads for pad in pair):
            raise FancyError(f"The pads {list(self.pads)} must be within {MAX_PAD} of zero.")
        if self.mode not in ("zero", "edge"):
            raise FancyError(f"The padding mode is {self.mode!r}. Use 'zero' or 'edge'.")

    @classmethod
    def of(
        cls,
        kernel: Any,
        factor: int | Sequence[int] = 1,
        pads: Any = 0,
        mode: Mode = "zero",
        axes: int | None = None,
    ) -> Self:
        """Makes a filter from an array of taps. A separable 2-D array becomes two 1-D filters.

        Args:
            kernel: The taps, in one dimension or two.
            factor: One for all axes, or one for each.
            pads: One number, one (before, after), or such a pair for each axis.
            mode: "zero" or "edge".
            axes: With 2, a 1-D kernel filters both axes.
        """
        try:
            taps = np.asarray(kernel, np.float64)
            axes = axes or taps.ndim
            factors = np.broadcast_to(factor, axes).tolist()
            pairs = np.broadcast_to(pads, (axes, 2)).tolist()
        except (TypeError, ValueError) as error:
            raise FancyError(
                "A filter takes an array of taps on the host, a factor (or one for each axis) "
                "and (before, after) pads (or a pair for each axis)."
            ) from error
        if taps.ndim != 2:
            return cls((taps.tolist(),) * axes, factors, pairs, mode)
        return cls(taps.tolist(), factors, pairs, mode, full=True)._separated()

    def _separated(self) -> Self:
        taps = np.array(self.taps)
        # Dividing by the smallest tap keeps binomial filters exact.
        row, column = np.unravel_index(np.where(taps, abs(taps), np.inf).argmin(), taps.shape)
        rows = (taps[:, column] / (taps[row, column] or 1), taps[row])
        # A product that was rounded to FP32 is off by up to four roundings.
        if np.allclose(np.outer(*rows), taps, rtol=2**-22, atol=0):
            return replace(self, taps=tuple(map(tuple, rows)), full=False)
        return self

    @classmethod
    def identity(cls, axes: int) -> Self:
        """The filter that changes nothing, over this many `axes`."""
        return cls(((1.0,),) * axes, (1,) * axes, ((0, 0),) * axes)

    def to_text(self) -> str:
        return _as_text(self)

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Reads the `text` of `to_text`."""
        try:
            return cls(**json.loads(text))
        except (TypeError, ValueError) as error:
            raise FancyError(f"{text[:40]!r} is not a filter. Convert the model again.") from error

    @property
    def axes(self) -> int:
        return len(self.factors)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of taps on each axis."""
        return (len(self.taps), len(self.taps[0])) if self.full else tuple(map(len, self.taps))

    @property
    def kernels(self) -> list[np.ndarray]:
        """Arrays with a dimension for each axis, to correlate with one after the other."""
        if self.full:
            return [np.array(self.taps)]
        *vertical, horizontal = map(np.array, self.taps)
        return [*(row[:, None] for row in vertical), np.array(horizontal, ndmin=self.axes)]

    @property
    def flipped(self) -> Self:
        """The filter that convolves with these taps."""
        rows = self.taps[::-1] if self.full else self.taps
        return replace(self, taps=tuple(row[::-1] for row in rows))

    @property
    def absolute(self) -> Self:
        """The filter whose taps are the absolute values of these."""
        return replace(self, taps=tuple(tuple(map(abs, row)) for row in self.taps))

    def up_lengths(self, lengths: Sequence[Length]) -> list[Length]:
        """Returns the lengths of the filtered axes after `upsample`, given their `lengths`."""
        axes = zip(lengths, self.factors, self.pads, self.sizes, strict=True)
        return [n * factor + (sum(pads) - size + 1) for n, factor, pads, size in axes]

    def down_lengths(self, lengths: Sequence[Length]) -> list[Length]:
        """Returns the lengths of the filtered axes after `downsample`, given their `lengths`."""
        axes = zip(lengths, self.factors, self.pads, self.sizes, strict=True)
        return [(n + (sum(pads) - size + factor)) // factor for n, factor, pads, size in axes]

    def upsample(self, x: np.ndarray) -> np.ndarray:
        """Upsamples `x` with numpy, in its own type."""
        return self._resample(x, self.factors, (1,) * self.axes)

    def downsample(self, x: np.ndarray) -> np.ndarray:
        """Downsamples `x` with numpy, in its own type."""
        return self._resample(x, (1,) * self.axes, self.factors)

    def _resample(self, x: np.ndarray, ups: Sequence[int], downs: Sequence[int]) -> np.ndarray:
        sizes = zip(x.shape[-self.axes :], ups, downs, self.pads, self.sizes, strict=True)
        lengths = [(n * up + sum(pads) - size) // down + 1 for n, up, down, pads, size in sizes]
        if not x.size or 0 in lengths:
            return np.zeros((*x.shape[: -self.axes], *lengths), x.dtype)
        # 1. Insert zeros, and pad or crop.
        for axis, up, (before, after) in zip(range(-self.axes, 0), ups, self.pads, strict=True):
            source, phase = np.divmod(np.arange(-before, x.shape[axis] * up + after), up)
            nearest = source.clip(0, x.shape[axis] - 1)
            kept = (phase == 0) & ((source == nearest) | (self.mode == "edge"))
            x = np.where(np.expand_dims(kept, tuple(range(1, -axis))), x.take(nearest, axis), 0)
        # 2. Correlate, at one sample in `down`. A separable pass steps along its own axis.
        steps = [downs] if self.full else np.where(np.eye(self.axes), downs, 1)
        for kernel, step in zip(self.kernels, steps, strict=True):
            axes: Any = tuple(range(-self.axes, 0))  # numpy's stubs allow only one
            windows = sliding_window_view(x, kernel.shape, axes)
            windows = windows[(np.s_[:],) * (x.ndim - self.axes) + tuple(np.s_[::n] for n in step)]
            x = np.einsum("...ij,ij" if self.axes == 2 else "...i,i", windows, kernel)
        return x


@lru_cache(maxsize=256)  # the array API asks on every call
def _as_text(fir: Fir) -> str:
    taps = [[float(str(np.float32(tap))) for tap in row] for row in fir.taps]
    return json.dumps(asdict(fir) | {"taps": taps}, separators=(",", ":"))
