"""Reads large arrays a block at a time, so that no statistic needs a float64 copy of one."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

_BLOCK = 2**15
_SENTINEL = 1e8

Place = tuple[slice, ...]
"""Where a block lies, with a slice for every axis."""


def wide(array: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return np.asarray(array).astype(np.float64)


def other_axes(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(other for other in range(rank) if other != axis)


def places(shape: Sequence[int], whole: int | None = None) -> Iterator[Place]:
    """Yields blocks that cover an array of this shape. None of them splits the axis `whole`."""
    if not math.prod(shape):
        return
    steps, room = list(shape), _BLOCK // (1 if whole is None else shape[whole])
    for axis in reversed(range(len(shape))):
        if axis != whole:
            steps[axis] = max(min(shape[axis], room), 1)
            room //= steps[axis]
    cuts = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, steps, strict=True)
    )
    yield from product(*cuts)


def pieces(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields every block of the arrays, with its type unchanged."""
    for array in map(np.atleast_2d, arrays):
        yield from (array[place] for place in places(array.shape))


def values_of(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields every block of the arrays, in float64."""
    return map(wide, pieces(arrays))


@dataclass(frozen=True)
class Stack:
    """Arrays that differ only in their length, read as if they were joined."""

    arrays: Sequence[np.ndarray]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(map(len, self.arrays)), *self.arrays[0].shape[1:]

    def __iter__(self) -> Iterator[tuple[Place, np.ndarray]]:
        start = 0
        for array in self.arrays:
            for rows, *rest in places(array.shape):
                yield (slice(start + rows.start, start + rows.stop), *rest), array[(rows, *rest)]
            start += len(array)


def stacks(arrays: Iterable[np.ndarray]) -> list[Stack]:
    groups: dict[tuple[int, ...], list[np.ndarray]] = {}
    for array in map(np.atleast_2d, arrays):
        groups.setdefault(array.shape[1:], []).append(array)
    return [Stack(group) for group in groups.values()]


@dataclass
class Summary:
    """The extent and the typical size of the finite values that were added."""

    low: float = np.inf
    high: float = -np.inf
    count: int = 0
    _squares: float = 0.0
    _sentinels: int = 0
    _sentinel_squares: float = 0.0

    @classmethod
    def of(cls, blocks: Iterable[np.ndarray]) -> "Summary":
        summary = cls()
        for block in blocks:
            summary.add(block)
        return summary

    def add(self, block: np.ndarray) -> None:
        values = block[np.isfinite(block)]
        self.low = float(values.min(initial=self.low))
        self.high = float(values.max(initial=self.high))
        self.count += values.size
        huge = np.abs(values) >= _SENTINEL
        self._squares += float(np.square(values[~huge]).sum())
        self._sentinels += int(huge.sum())
        self._sentinel_squares += float(np.square(values[huge]).sum())

    @property
    def peak(self) -> float:
        return max(-self.low, self.high, 0.0)

    @property
    def typical(self) -> float:
        """The root mean square, without values such as -1e9, which would excuse any error."""
        if self._squares:
            return math.sqrt(self._squares / (self.count - self._sentinels))
        return math.sqrt(self._sentinel_squares / max(self.count, 1))
