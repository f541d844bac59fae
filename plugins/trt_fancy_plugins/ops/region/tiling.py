"""Shares a traversal's elements among threads and blocks. The figures decide only the speed."""

import math
from typing import NamedTuple

from trt_fancy_plugins.ops.region.traversal import THREADS, Mode, Traversal

MOST_PARTIALS = 1 << 18
"""The partial results that the workspace has room for, of each accumulator."""

_PROCESSORS = 132
_SEGMENT = 4  # the fewest neighbouring vectors that memory serves well
_MOST_CHUNKS = 256  # of one thread, which sums them one after another


class Extent(NamedTuple):
    """How many outer places, rows and vectors of columns there are."""

    outers: int
    rows: int
    columns: int


class Tiling(NamedTuple):
    """A block has `width` by `height` threads, and takes `rows` of the rows."""

    width: int
    height: int
    rows: int

    def splits(self, extent: Extent) -> int:
        return ceil_div(extent.rows, self.rows)

    def tiles(self, extent: Extent) -> int:
        return ceil_div(extent.columns, self.width)

    def teams(self, extent: Extent, mode: Mode) -> int:
        """The blocks that work on different statistics."""
        outers = ceil_div(extent.outers, THREADS // self.height if mode is Mode.ALONG else 1)
        return outers * self.tiles(extent)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _widths(traversal: Traversal, extent: Extent) -> range:
    """Those at which no group of columns is cut."""
    step = math.lcm(traversal.group, traversal.lanes) // traversal.lanes
    return range(step, min(extent.columns, THREADS) + 1, step)


def shapes(traversal: Traversal, extent: Extent, depth: int) -> list[Tiling]:
    """The shapes of a block that waste few threads, the widest first. Each takes all the rows."""
    if traversal.mode is Mode.ACROSS:
        width = _power_of_two(extent.columns)
        return [Tiling(width, THREADS // width, extent.rows)]
    if traversal.mode is Mode.ALONG:
        height = _power_of_two(max(ceil_div(extent.rows, depth), min(extent.rows, _SEGMENT)))
        return [Tiling(1, min(height, THREADS), extent.rows)]

    def used(shape: Tiling) -> float:
        chunks = ceil_div(extent.rows, shape.height * depth)
        return extent.rows * extent.columns / (shape.tiles(extent) * chunks * depth * THREADS)

    widths = _widths(traversal, extent)
    wide = [width for width in widths if width % 2 == 0 and width >= _SEGMENT] + [widths[-1]]
    found = [
        Tiling(width, THREADS // width, extent.rows) for width in sorted({*wide}, reverse=True)
    ]
    best = max(map(used, found))
    return [shape for shape in found if used(shape) >= 0.85 * best]


def split(shape: Tiling, traversal: Traversal, extent: Extent, depth: int, blocks: int) -> Tiling:
    """Splits the rows, so that there are about that many `blocks`."""
    chunk = shape.height * depth
    splits = max(blocks // shape.teams(extent, traversal.mode), 1)
    return shape._replace(rows=chunk * ceil_div(ceil_div(extent.rows, chunk), splits))


def choose(traversal: Traversal, extent: Extent, depth: int, has_statistics: bool) -> Tiling:
    options, mode = shapes(traversal, extent, depth), traversal.mode
    if mode is Mode.ACROSS or not has_statistics:
        shape = next((shape for shape in options if shape.width <= 64), options[-1])
        chunks = shape.teams(extent, mode) * ceil_div(extent.rows, shape.height * depth)
        each = 1 if mode is Mode.ALONG else 4
        return split(shape, traversal, extent, depth, max(16 * _PROCESSORS, chunks // each))
    for shape in options:  # one launch, if its blocks fill the GPU or have little to do
        chunks, teams = ceil_div(extent.rows, shape.height * depth), shape.teams(extent, mode)
        is_last = shape is options[-1]
        if (teams >= 1.9 * _PROCESSORS and chunks <= _MOST_CHUNKS) or (is_last and chunks <= 4):
            return shape
    shape = next((shape for shape in options if shape.width <= 16), options[-1])
    chunks = shape.teams(extent, mode) * ceil_div(extent.rows, shape.height * depth)
    blocks = max(8 * _PROCESSORS, chunks // _MOST_CHUNKS)
    lanes = traversal.lanes if mode is Mode.DOWN else 1
    most = MOST_PARTIALS // (extent.outers * extent.columns * lanes) * shape.teams(extent, mode)
    return split(shape, traversal, extent, depth, min(blocks, most))


def for_merging(tiling: Tiling, traversal: Traversal, extent: Extent) -> Tiling:
    """The blocks that add up the partial results: narrow ones, which have few for each thread."""
    parts = tiling.splits(extent)
    if traversal.mode is Mode.ALONG:
        return tiling._replace(height=min(_power_of_two(parts), THREADS))
    widths = _widths(traversal, extent)
    width = max([widths[0], *(width for width in widths if width * parts <= THREADS)])
    return tiling._replace(width=width, height=min(THREADS // width, parts))
