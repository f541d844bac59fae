"""Chooses the tile of the output that one thread computes, as it moves down a strip of columns."""

import math
from dataclasses import dataclass

from trt_fancy_plugins.ops.filtered.fir import Fir

Y, X = 0, 1

THREADS = 128

_REGISTER_BUDGET = 200
_WIDE_REGISTER_BUDGET = 120
_LIGHT = 10  # multiplications for each value read or written
_LONGEST_UNROLLED = 6000  # multiplications; beyond it a compiler takes many seconds


@dataclass(frozen=True)
class Tile:
    """A strip of `lanes` channels by `columns` outputs. One pass makes `rows_out` rows of it.

    flat: the signal is 1-D, so there is one row.
    """

    up: Fir
    down: Fir
    flat: bool
    lanes: int
    columns: int

    def before(self, axis: int) -> int:
        """How far the first tap for output 0 lies before x, at the higher rate."""
        return self.up.pads[axis][0] + self.down.pads[axis][0]

    def phase(self, axis: int) -> int:
        return self.before(axis) % self.up.factors[axis]

    def _inputs_for(self, samples: int, axis: int) -> int:
        last_tap = samples - 1 + self.up.sizes[axis] - 1 - self.phase(axis)
        return max(1, last_tap // self.up.factors[axis] + 1)

    @property
    def middle(self) -> int:
        """The width of the strip between the filters."""
        return (self.columns - 1) * self.down.factors[X] + self.down.sizes[X]

    @property
    def sources(self) -> int:
        """The width of the strip in x."""
        return self._inputs_for(self.middle, X)

    @property
    def period(self) -> int:
        """The rows between the filters that one pass makes."""
        return math.lcm(self.up.factors[Y], self.down.factors[Y])

    @property
    def rows_in(self) -> int:
        return self.period // self.up.factors[Y]

    @property
    def rows_out(self) -> int:
        return self.period // self.down.factors[Y]

    @property
    def window(self) -> int:
        """The rows of x that one pass needs."""
        return max(self.rows_in, self._inputs_for(self.period, Y))

    @property
    def lag(self) -> int:
        """The output rows that a pass leaves unfinished."""
        return (self.down.sizes[Y] - 1) // self.down.factors[Y]

    @property
    def registers(self) -> int:
        """About how many values stay alive from one pass to the next."""
        rows = (self.window - self.rows_in + 1) * self.sources + (self.lag + 1) * self.columns
        return self.lanes * (rows + self.rows_in * self.sources)

    @property
    def fits(self) -> bool:
        return self.registers <= _REGISTER_BUDGET and self.unrolled

    @property
    def multiplications(self) -> int:
        """How many multiplications the filters need in one pass."""
        up_y, up_x = (-(-n // f) for n, f in zip(self.up.sizes, self.up.factors, strict=True))
        down_y, down_x = -(-self.down.sizes[Y] // self.down.factors[Y]), self.down.sizes[X]
        up = up_y * up_x * self.middle if self.up.full else up_y * self.sources + up_x * self.middle
        down = down_y * down_x if self.down.full else down_y + down_x
        return self.lanes * self.period * (up + down * self.columns)

    @property
    def is_light(self) -> bool:
        """Whether memory, and not arithmetic, sets its speed."""
        read = self.rows_in * self.down.factors[X] / self.up.factors[X]
        return self.multiplications < _LIGHT * self.lanes * self.columns * (read + self.rows_out)

    @property
    def resident_blocks(self) -> int:
        """How many thread blocks must fit on a multiprocessor, which limits their registers."""
        is_small = not self.flat and self.registers <= _WIDE_REGISTER_BUDGET
        return 4 if is_small and self.is_light else 1

    @property
    def unrolled(self) -> bool:
        """Whether the loops over rows are unrolled. If not, the rows live in local memory."""
        return self.multiplications <= _LONGEST_UNROLLED


def choose_tiles(up: Fir, down: Fir, flat: bool, itemsize: int) -> list[Tile]:
    """Returns a tile of several channels, if one fits in registers, and then one for any layout."""
    # Every strip must start at the same phase of `up`.
    multiple = up.factors[X] // math.gcd(up.factors[X], down.factors[X])

    def fitting(lanes: int, widths: tuple[int, ...], budget: int) -> list[Tile]:
        tiles = (Tile(up, down, flat, lanes, -(-n // multiple) * multiple) for n in widths)
        return [tile for tile in tiles if tile.registers <= budget][:1]

    if flat:
        wide, narrow = fitting(2, (16, 8), _REGISTER_BUDGET), fitting(1, (16, 8), _REGISTER_BUDGET)
    else:
        wide = fitting(8 // itemsize, (4, 2), _WIDE_REGISTER_BUDGET)
        narrow = fitting(1, (8, 4, 2), _REGISTER_BUDGET)
    return wide + (narrow or fitting(1, (4,), 2**31))
