"""Shares a traversal's elements among threads and blocks. The figures decide only the speed."""

import math
from typing import NamedTuple

from trt_fancy_plugins.ops.region.traversal import THREADS, Mode, Traversal

MOST_PARTIALS = 1 << 18
"""The partial results that the workspace has room for, of each accumulator."""

_PROCESSORS = 132
_SEGMENT = 4  # the fewest neighbouring vectors that memory serves well
_MOST_CHUNKS = 256  # of one thread, which sums them one after another
_MOST_GATHERED = 4  # the partial results that a thread adds up for itself, to save a launch
# Times, in units of one chunk of one block. They are fitted to an H200.
_JOINING, _LAUNCH, _NARROW = 2, 6, 0.5
_ALONE = 1.6  # a block that has a processor to itself cannot keep it busy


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
        return ceil_div(extent.rows, self.rows) if extent.rows else 1

    def merges(self, extent: Extent) -> bool:
        """Whether a launch of its own adds up the partial results."""
        return self.splits(extent) > _MOST_GATHERED * self.height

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


def _time(shape: Tiling, mode: Mode, extent: Extent, depth: int, passes: int) -> float:
    splits, chunks = shape.splits(extent), ceil_div(shape.rows, shape.height * depth)
    blocks = max(ceil_div(shape.teams(extent, mode) * splits, _PROCESSORS), _ALONE)
    work = passes * chunks * (1 + _NARROW / (shape.height if mode is Mode.ALONG else shape.width))
    if splits == 1:
        return blocks * (work + _JOINING)
    if shape.merges(extent):
        return blocks * (work + _JOINING) + _LAUNCH * min(passes, 2)
    return blocks * (work + _JOINING * passes) + _LAUNCH


def choose(traversal: Traversal, extent: Extent, depth: int, passes: int) -> Tiling:
    """`passes` over the rows are needed for statistics, and 0 if there are none."""
    if not extent.rows:  # the statistics of nothing are written all the same
        return shapes(traversal, extent._replace(rows=1), depth)[0]
    options, mode = shapes(traversal, extent, depth), traversal.mode
    options = [shape for shape in options if shape.width <= 64] or options[-1:]

    def chunks(shape: Tiling) -> int:
        return shape.teams(extent, mode) * ceil_div(extent.rows, shape.height * depth)

    if mode is Mode.ACROSS or not passes:
        return split(
            options[0], traversal, extent, depth, max(8 * _PROCESSORS, chunks(options[0]) // 4)
        )
    sets = extent.outers * extent.columns * (traversal.lanes if mode is Mode.DOWN else 1)
    candidates = [
        split(
            shape, traversal, extent, depth, min(max(blocks, chunks(shape) // _MOST_CHUNKS), most)
        )
        for shape in options
        for most in [MOST_PARTIALS // sets * shape.teams(extent, mode)]
        for blocks in (1, 2 * _PROCESSORS, 4 * _PROCESSORS, 8 * _PROCESSORS)
    ]
    return min(candidates, key=lambda shape: _time(shape, mode, extent, depth, passes))


def for_merging(tiling: Tiling, traversal: Traversal, extent: Extent) -> Tiling:
    """The blocks that add up the partial results: narrow ones, which have few for each thread."""
    parts = tiling.splits(extent)
    if traversal.mode is Mode.ALONG:
        return tiling._replace(height=min(_power_of_two(parts), THREADS))
    widths = _widths(traversal, extent)
    width = max([widths[0], *(width for width in widths if width * parts <= THREADS)])
    return tiling._replace(width=width, height=min(THREADS // width, parts))
