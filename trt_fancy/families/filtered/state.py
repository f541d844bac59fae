"""Tracks a signal through linear nodes: the resampling so far, and where its axes now lie.

Zeros are often inserted, and channels folded into the batch, by Reshape and Transpose. So each
dimension of a tensor is represented by the factors whose product it is.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from trt_fancy.families.filtered.resampling import NoMatchError, Resampling
from trt_fancy.graph.shapes.lengths import Length
from trt_fancy.graph.shapes.rules import Lengths, Window
from trt_fancy_plugins.ops.filtered.fir import Mode


@dataclass(frozen=True)
class _Plane:
    """A factor of batch x channels. Every plane is filtered alike."""

    size: Length
    order: int


@dataclass(frozen=True)
class _Signal:
    """One of the axes that are resampled."""

    size: Length
    axis: int


@dataclass(frozen=True, eq=False)
class _Copies:
    """A new dimension, with a copy of the signal for each row of `taps`, filtered by that row.

    `axis` is the one that the rows lie along. Rows of one tap have none.
    """

    taps: np.ndarray
    axis: int | None = None

    @property
    def size(self) -> int:
        return len(self.taps)


_Factor = _Plane | _Signal | _Copies
_Dimension = tuple[_Factor, ...]
_MAX_COPIES = 64


def _planes(sizes: Sequence[Length]) -> list[_Dimension]:
    return [() if size == 1 else (_Plane(size, order),) for order, size in enumerate(sizes)]


def _are_planes_in_order(factors: Sequence[_Factor]) -> bool:
    orders = [factor.order for factor in factors if isinstance(factor, _Plane)]
    return len(orders) == len(factors) and orders == sorted(orders)


@dataclass(frozen=True)
class SignalState:
    """Each method returns the state after one more operation, or raises NoMatchError."""

    dimensions: tuple[_Dimension, ...]
    resampling: Resampling

    @classmethod
    def of(cls, shape: Lengths, mode: Mode) -> Self:
        """Starts from a tensor whose dimensions are a batch, channels, and the signal's axes."""
        signal = [(_Signal(size, axis),) for axis, size in enumerate(shape[2:])]
        return cls((*_planes(shape[:2]), *signal), Resampling.identity(len(signal), mode))

    @property
    def is_resampled_signal(self) -> bool:
        """Whether the tensor is the resampled signal, laid out as it began."""
        axes = [self._axis(index) for index in range(2, len(self.dimensions))]
        if axes != list(range(len(self.resampling.axes))):
            return False
        return self.resampling.is_exact and _are_planes_in_order(sum(self.dimensions[:2], ()))

    def _axis(self, index: int) -> int | None:
        """Returns the signal's axis, if dimension `index` consists of that alone."""
        match self.dimensions[index]:
            case (_Signal(axis=axis),):
                return axis
        return None

    def _free_axis(self, index: int) -> int:
        """Returns the signal's axis in a dimension, unless pending copies have yet to filter it."""
        pending = [f.axis for factors in self.dimensions for f in factors if isinstance(f, _Copies)]
        if (axis := self._axis(index)) is None or axis in pending:
            raise NoMatchError
        return axis

    def along(self, index: int, step: Callable[..., Resampling], *arguments: Any) -> Self:
        """Applies `step` to the signal's axis in a dimension. Call `with_lengths` afterwards."""
        return replace(self, resampling=step(self.resampling, self._free_axis(index), *arguments))

    def with_lengths(self, shape: Lengths) -> Self:
        """Updates the lengths of the signal's axes from the tensor's new `shape`."""
        dimensions = (
            factors if (axis := self._axis(index)) is None else (_Signal(size, axis),)
            for index, (factors, size) in enumerate(zip(self.dimensions, shape, strict=True))
        )
        return replace(self, dimensions=tuple(dimensions))

    def transposed(self, order: Sequence[int]) -> Self:
        return replace(self, dimensions=tuple(self.dimensions[index] for index in order))

    def copied(self, index: int, weights: Sequence[float]) -> Self:
        """Expands a dimension of size 1 into one weighted copy of the signal for each weight."""
        if self.dimensions[index] or len(weights) > _MAX_COPIES:
            raise NoMatchError
        dimensions = list(self.dimensions)
        dimensions[index] = (_Copies(np.reshape(weights, (-1, 1))),)
        return replace(self, dimensions=tuple(dimensions))

    def padded(self, index: int, before: int, after: int, fill: Mode = "zero") -> Self:
        if not before and not after:
            return self
        if self.dimensions[index]:
            return self.along(index, Resampling.padded, before, after, fill)
        if min(before, after) < 0 or before + after > _MAX_COPIES:
            raise NoMatchError
        weight = 1.0 if fill == "edge" else 0.0
        return self.copied(index, [weight] * before + [1.0] + [weight] * after)

    def strided(self, index: int, step: int) -> Self:
        return self if step == 1 else self.along(index, Resampling.strided, step)

    def _filtered(self, kernel: np.ndarray, windows: Sequence[Window]) -> Self:
        """`kernel` has one dimension for each of the tensor's after the first two."""
        rank = len(self.resampling.axes)
        shape, dilations, axes = [1] * rank, [1] * rank, []
        for index, (size, window) in enumerate(zip(kernel.shape, windows, strict=True), 2):
            if size > 1:
                axis = self._free_axis(index)
                shape[axis], dilations[axis] = size, window.dilation
                axes.append(axis)
        placed = kernel.squeeze().transpose(np.argsort(axes)).reshape(shape)
        return replace(self, resampling=self.resampling.filtered(placed, dilations))

    def _check_windows(self, windows: Sequence[Window]) -> None:
        for index, window in enumerate(windows, 2):
            if self._axis(index) is None and (window.before or window.after or window.stride > 1):
                raise NoMatchError

    def convolved(self, kernel: np.ndarray, windows: Sequence[Window]) -> Self:
        self._check_windows(windows)
        state = self
        for index, window in enumerate(windows, 2):
            state = state.padded(index, window.before, window.after)
        state = state._filtered(kernel, windows)
        for index, window in enumerate(windows, 2):
            state = state.strided(index, window.stride)
        return state

    def phased(self, kernels: np.ndarray, windows: Sequence[Window]) -> Self:
        """Applies a polyphase Conv, which makes a channel for each of `kernels` along one axis."""
        long = [index for index, window in enumerate(windows, 2) if window.extent > 1]
        if len(long) != 1 or any(window.stride > 1 or window.dilation > 1 for window in windows):
            raise NoMatchError
        state = self.convolved(np.ones([1] * len(windows)), windows)
        batch, channels, *rest = state.dimensions
        copies = _Copies(kernels.reshape(len(kernels), -1), state._free_axis(long[0]))
        return replace(state, dimensions=(batch, (*channels, copies), *rest))

    def shuffled(self, kernels: np.ndarray, windows: Sequence[Window]) -> Self:
        """Applies a 2-D polyphase Conv and the pixel shuffle that interleaves its channels."""
        if any(window.stride > 1 or window.dilation > 1 for window in windows):
            raise NoMatchError
        factor, (_, height, width) = math.isqrt(len(kernels)), kernels.shape
        phases = kernels[:, ::-1, ::-1].reshape(factor, factor, height, width)
        kernel = phases.transpose(2, 0, 3, 1).reshape(height * factor, width * factor)
        strided = [Window(n, factor, 1, n - factor, n - factor) for n in kernel.shape]
        return self.convolved(np.ones((1, 1)), windows).deconvolved(kernel, strided)

    def deconvolved(self, kernel: np.ndarray, windows: Sequence[Window]) -> Self:
        """Applies a ConvTranspose."""
        self._check_windows(windows)
        state = self
        for index, (extent, stride, _, before, after) in enumerate(windows, 2):
            if stride > 1:
                state = state.along(index, Resampling.zero_stuffed, stride)
            state = state.padded(index, extent - 1 - before, extent - stride - after)
        return state._filtered(np.flip(kernel), windows)

    def reshaped(self, shape: Lengths) -> Self:
        """Applies a Reshape, by assigning the factors to the new dimensions from the last on."""
        left = list(sum(self.dimensions, ()))
        pending = [f for f in left if isinstance(f, _Copies) and f.axis is not None]
        resampling, dimensions = self.resampling, list[_Dimension]()
        for index, size in reversed(list(enumerate(shape))):
            if _are_planes_in_order(left) and not any(
                isinstance(factor, _Plane) for factors in dimensions for factor in factors
            ):
                return type(self)((*_planes(shape[: index + 1]), *dimensions), resampling)
            resampling, factors = _interleaved(resampling, _take(left, size), pending)
            dimensions.insert(0, factors)
        if left:
            raise NoMatchError
        return type(self)(tuple(dimensions), resampling)


def _take(left: list[_Factor], size: Length) -> list[_Factor]:
    """Removes the last factors, whose product is `size`."""
    taken: list[_Factor] = []
    product: Length = 1
    while product != size or (not taken and left and left[-1].size == 1):
        if not left:
            raise NoMatchError
        taken.insert(0, left.pop())
        product = product * taken[0].size
    return taken


def _interleaved(
    resampling: Resampling, factors: Sequence[_Factor], pending: Sequence[_Copies]
) -> tuple[Resampling, _Dimension]:
    """Merges copies into the signal's axis just before them, which upsamples that axis."""
    merged: list[_Factor] = []
    for factor in factors:
        if isinstance(factor, _Copies) and merged and isinstance(last := merged[-1], _Signal):
            others = [copies.axis for copies in pending if copies is not factor]
            if factor.axis not in (None, last.axis) or last.axis in others:
                raise NoMatchError
            shape = [-1 if axis == last.axis else 1 for axis in range(len(resampling.axes))]
            stuffed = resampling.zero_stuffed(last.axis, factor.size)
            padded = stuffed.padded(last.axis, factor.size - 1, 0)
            resampling = padded.filtered(factor.taps[::-1].T.reshape(shape), [1] * len(shape))
            merged[-1] = _Signal(last.size * factor.size, last.axis)
        else:
            merged.append(factor)
    return resampling, tuple(merged)
