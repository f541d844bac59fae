"""Resamples with one ordinary convolution, at the lower of the two sample rates.

The signal is cut into tiles, and the samples of a tile become channels. The filter is then a
convolution from tiles to tiles, whose weights are the blocks of its banded matrix. With tiles of
one sample, those channels are the filter's phases. No zeros are inserted into the signal.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trt_fancy.families.filtered.moves import Moves, Tensor
from trt_fancy.graph.shapes.lengths import Length, product_of, substitute
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.ops.filtered.fir import Fir


@dataclass(frozen=True)
class _Axis:
    """One axis of a filter. Each tile takes `reads` samples further, and makes `writes` of them."""

    taps: int
    up: int
    down: int
    before: int
    after: int
    tile: int

    @property
    def reads(self) -> int:
        return self.tile * self.down

    @property
    def writes(self) -> int:
        return self.tile * self.up

    @property
    def depth(self) -> int:
        """How many input samples become channels. Between single samples, a stride does the job."""
        return self.reads if self.tile > 1 else 1

    @property
    def first(self) -> int:
        """The first input sample that the first output reads."""
        return -(self.before // self.up)

    @cached_property
    def selection(self) -> np.ndarray:
        """Is 1 at [k, m, j, i] if tap k joins output m of a tile to sample i of its j-th input."""
        places = np.add.outer(np.arange(self.taps), np.arange(self.writes) * self.down)
        places -= self.before + self.first * self.up
        kernel = places.max() // self.up // self.depth + 1
        samples = np.arange(kernel * self.depth).reshape(kernel, self.depth)
        return np.equal.outer(places, samples * self.up).astype(np.float64)

    @property
    def kernel(self) -> int:
        return int(self.selection.shape[2])

    def length(self, n: Length) -> Length:
        return (n * self.up + (self.before + self.after - self.taps + self.down)) // self.down


@dataclass(frozen=True)
class Tiling:
    """One way to apply `fir`.

    tiles: for each axis, the size of a tile at the lower rate.
    group: how many channels a group of the convolution holds. With None, the channels join the
        batch, so their number need not be known.
    """

    fir: Fir
    upward: bool
    tiles: Sequence[int]
    group: int | None

    @cached_property
    def _axes(self) -> list[_Axis]:
        fir = self.fir
        return [
            _Axis(size, *((factor, 1) if self.upward else (1, factor)), *pads, tile)
            for size, factor, pads, tile in zip(
                fir.sizes, fir.factors, fir.pads, self.tiles, strict=True
            )
        ]

    def lengths(self, lengths: Sequence[Length]) -> list[Length]:
        return [axis.length(n) for axis, n in zip(self._axes, lengths, strict=True)]

    def counts(self, lengths: Sequence[Length]) -> list[Length]:
        """Returns how many tiles hold the result. A convolution cannot make none at all."""
        counts = []
        for axis, n in zip(self._axes, lengths, strict=True):
            shortest = n if isinstance(n, int) else int(self.fir.mode == "edge")
            spare = int(_at(axis.length(shortest), 0) < 1)
            counts.append((axis.length(n) + spare + axis.writes - 1) // axis.writes)
        return counts

    def input_counts(self, counts: Sequence[Length]) -> list[Length]:
        """Returns the lengths of the convolution's input, given those of its output."""
        return [
            (count - 1) * (axis.reads // axis.depth) + axis.kernel
            for axis, count in zip(self._axes, counts, strict=True)
        ]

    def _grouped(self, shape: Sequence[Length]) -> tuple[Length, Length, int]:
        """Returns the convolution's batch, its groups, and the signal's channels in each."""
        batch, channels = shape[:2]
        return (
            (batch, channels // self.group, self.group) if self.group else (batch * channels, 1, 1)
        )

    def _padded(self, moves: Moves, x: Tensor, counts: Sequence[Length]) -> Tensor:
        """Pads and crops `x` to the samples that `counts` tiles of output read."""
        pads, lengths = [], []
        for axis, n, inputs in zip(self._axes, x.shape[2:], self.input_counts(counts), strict=True):
            after = inputs * axis.depth + axis.first - n
            # It repeats with the period of a tile.
            amounts = [_at(after, 2**20 + offset) for offset in range(axis.reads)]
            if axis.depth == 1:  # a stride leaves out what is left over
                after = max(amounts)
            lengths.append(n + after - axis.first)
            pads.append((max(-axis.first, 0), after - min(*amounts, 0)))
        starts = [max(axis.first, 0) for axis in self._axes]
        return moves.crop(moves.pad(x, pads, self.fir.mode), starts, lengths)

    def cut(self, moves: Moves, x: Tensor, counts: Sequence[Length]) -> Tensor:
        """Returns the convolution's input, for `counts` tiles of output."""
        x, (batch, groups, group) = self._padded(moves, x, counts), self._grouped(x.shape)
        depths = [axis.depth for axis in self._axes]
        inputs = [n // depth for n, depth in zip(x.shape[2:], depths, strict=True)]
        split = [
            batch,
            groups,
            group,
            *(n for pair in zip(inputs, depths, strict=True) for n in pair),
        ]
        x = moves.permute(x, split, [0, 1, *range(4, len(split), 2), 2, *range(3, len(split), 2)])
        return moves.reshape(x, batch, groups * math.prod(depths) * group, *inputs)

    @cached_property
    def blocks(self) -> np.ndarray:
        """The weights for one channel, as [outputs of a tile, its inputs, *kernel]."""
        fir, selections = self.fir, [axis.selection for axis in self._axes]
        if fir.axes == 1:
            return np.einsum("k,kmji->mij", fir.taps[0], *selections)
        taps = np.array(fir.taps) if fir.full else np.outer(fir.taps[0], fir.taps[1])
        blocks = np.einsum("kl,kmji,lnqp->mnipjq", taps, *selections, optimize=True)
        return blocks.reshape(math.prod(blocks.shape[:2]), -1, *blocks.shape[4:])

    def convolve(self, moves: Moves, x: Tensor, counts: Sequence[Length], dtype: str) -> Tensor:
        outputs, inputs, *kernel = self.blocks.shape
        group = self.group or 1
        groups = _at(x.shape[1], 0) // (inputs * group)
        weights = np.einsum("mi...,cd,g->gmcid...", self.blocks, np.eye(group), np.ones(groups))
        name = moves.out.emit(
            "Conv",
            x.name,
            moves.out.constant(weights.reshape(-1, inputs * group, *kernel), numpy_type(dtype)),
            group=groups,
            strides=[axis.reads // axis.depth for axis in self._axes],
        )
        return Tensor(name, [x.shape[0], groups * outputs * group, *counts])

    def join(self, moves: Moves, x: Tensor, shape: Sequence[Length]) -> Tensor:
        """Turns the convolution's output into a signal of this `shape`."""
        counts, writes = x.shape[2:], [axis.writes for axis in self._axes]
        (batch, groups, group), axes = self._grouped(shape), len(counts)
        order = [0, 1, 2 + axes, *(i for axis in range(axes) for i in (3 + axes + axis, 2 + axis))]
        x = moves.permute(x, [batch, groups, *writes, group, *counts], order)
        x = moves.reshape(x, *shape[:2], *map(product_of, zip(counts, writes, strict=True)))
        return moves.crop(x, [0] * axes, shape[2:])

    def apply(self, moves: Moves, x: Tensor, dtype: str) -> Tensor:
        counts = self.counts(x.shape[2:])
        tiles = self.convolve(moves, self.cut(moves, x, counts), counts, dtype)
        return self.join(moves, tiles, [*x.shape[:2], *self.lengths(x.shape[2:])])


def _at(length: Length, value: int) -> int:
    """Returns `length` where every unknown has this `value`."""
    result = substitute(length, lambda _: value)
    assert isinstance(result, int)
    return result
