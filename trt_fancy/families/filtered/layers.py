"""Writes a filtered activation in standard operators, for a site and for a plugin's ONNX body."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from trt_fancy.families.filtered.moves import Moves, Tensor
from trt_fancy.families.filtered.tiles import Tiling
from trt_fancy_plugins.ops.filtered.fir import Fir
from trt_fancy_plugins.ops.filtered.op import FilteredOp
from trt_fancy_plugins.ops.step import Step

_ONE_PASS = 36
"""A separable filter with more products than this for each output runs one axis at a time."""

ApplySteps = Callable[[Sequence[Step], str], str]
"""Writes pointwise steps after a tensor, and names their result."""


def _passes(fir: Fir, upward: bool) -> Iterator[Fir]:
    products = math.prod(fir.sizes) / (math.prod(fir.factors) if upward else 1)
    if fir.full or fir.axes == 1 or products <= _ONE_PASS:
        yield fir
        return
    # The gain may be split in any way. The first pass must not amplify, or FP16 could overflow.
    _, exponent = math.frexp(sum(map(abs, fir.taps[0])))
    rows = [[math.ldexp(tap, sign * exponent) for tap in fir.taps[sign > 0]] for sign in (-1, 1)]
    for axis in (0, 1):
        own = zip(rows, fir.factors, fir.pads, strict=True)
        axes = [row if i == axis else ((1.0,), 1, (0, 0)) for i, row in enumerate(own)]
        taps, factors, pads = zip(*axes, strict=True)
        yield Fir(taps, factors, pads, fir.mode)


@dataclass(frozen=True)
class Form:
    """How both filters are applied.

    span: the samples of a tile along each axis, at the higher rate. 0 gives plain phases.
    group: as for `Tiling`.
    """

    span: int = 0
    group: int | None = None

    def tiling(self, fir: Fir, upward: bool) -> Tiling:
        return Tiling(fir, upward, [self.span // f or 1 for f in fir.factors], self.group)

    def resample(
        self, moves: Moves, x: Tensor, fir: Fir | None, upward: bool, dtype: str
    ) -> Tensor:
        if fir is None or fir == replace(Fir.identity(fir.axes), mode=fir.mode):
            return x
        for part in [fir] if self.span else _passes(fir, upward):
            x = self.tiling(part, upward).apply(moves, x, dtype)
        return x

    def stays_tiled(self, op: FilteredOp) -> bool:
        """Whether `down` can read the tiles that `up` writes. It must not pad them, and the
        activation must be the same for every channel."""
        if not (self.span and op.up and op.down) or any(s.tensors for s in op.pipeline.middle):
            return False
        fits = all(self.span % f == 0 < self.span - f for f in (*op.up.factors, *op.down.factors))
        return fits and max(map(max, op.down.pads)) <= 0

    def _through_tiles(
        self, op: FilteredOp, moves: Moves, x: Tensor, apply: ApplySteps, dtype: str
    ) -> Tensor:
        assert op.up and op.down
        pairs = list(zip(op.up.pads, op.down.pads, strict=True))
        pads = tuple((a + c, b + d) for (a, b), (c, d) in pairs)
        up = self.tiling(replace(op.up, pads=pads), upward=True)
        down = self.tiling(replace(op.down, pads=((0, 0),) * op.axes), upward=False)
        lengths = up.lengths(x.shape[2:])
        counts = down.counts(lengths)
        between = down.input_counts(counts)
        tiles = up.convolve(moves, up.cut(moves, x, between), between, dtype)
        tiles = Tensor(apply(op.pipeline.middle, tiles.name), tiles.shape)
        tiles = down.convolve(moves, tiles, counts, dtype)
        return down.join(moves, tiles, [*x.shape[:2], *down.lengths(lengths)])

    def emit(self, op: FilteredOp, moves: Moves, apply: ApplySteps, dtype: str) -> str:
        """Applies `op` to the entry of `moves`. `apply` writes its pointwise steps."""
        x = Tensor(apply(op.pipeline.pre, moves.entry.name), moves.entry.shape)
        if self.stays_tiled(op):
            x = self._through_tiles(op, moves, x, apply, dtype)
        else:
            x = self.resample(moves, x, op.up, True, dtype)
            x = Tensor(apply(op.pipeline.middle, x.name), x.shape)
            x = self.resample(moves, x, op.down, False, dtype)
        return apply(op.pipeline.post, x.name)
