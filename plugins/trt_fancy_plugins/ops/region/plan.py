"""Plans a program's launches for given views, and packs the Params of tables.cuh."""

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.divisor import pack_divisor
from trt_fancy_plugins.gpu.launch import Launch, Plan
from trt_fancy_plugins.gpu.view import ITEMSIZE, Shape, View
from trt_fancy_plugins.ops.region import source, tiling
from trt_fancy_plugins.ops.region.lengths import known_lengths, sum_divisors
from trt_fancy_plugins.ops.region.program import Axes, Port, Program
from trt_fancy_plugins.ops.region.tiling import Extent, Tiling
from trt_fancy_plugins.ops.region.traversal import THREADS, Mode, Traversal

FOUND_BYTES = 8


def _axis_strides(port: Port, view: View, own: dict[int, int]) -> dict[int, int]:
    """A tensor's stride along each of its axes. It is 0 where the tensor broadcasts."""
    return {
        axis: stride * math.prod(own[inner] for inner in dim[at + 1 :]) if own[axis] > 1 else 0
        for dim, stride in zip(port.dims, view.strides, strict=True)
        for at, axis in enumerate(dim)
    }


@dataclass(frozen=True)
class Planner:
    """`views` are those of the inputs and then the outputs. `lengths` are those of the axes."""

    program: Program
    traversal: Traversal
    views: Sequence[View]
    lengths: Shape

    @cached_property
    def _dtypes(self) -> list[str]:
        return [view.dtype for view in self.views[: len(self.program.inputs)]]

    @cached_property
    def _shapes(self) -> list[Shape]:
        return [view.shape for view in self.views[: len(self.program.inputs)]]

    @cached_property
    def depth(self) -> int:
        return source.depth(self.program, self.traversal, self._dtypes)

    @cached_property
    def _starts(self) -> list[int]:
        pairs = zip(self.program.ports, self.views, strict=True)
        return [sum(at * view.strides[dim] for dim, at, _ in port.slices) for port, view in pairs]

    def _length(self, run: Axes) -> int:
        return math.prod(self.lengths[axis] for axis in run)

    def _run_stride(self, run: Axes, strides: dict[int, int]) -> int | None:
        """None if one index cannot serve the axes of the run."""
        axes = [axis for axis in run if self.lengths[axis] > 1]
        step = strides.get(axes[-1], 0) if axes else 0
        needed = (step * self._length(tuple(axes[at + 1 :])) for at in range(len(axes)))
        return step if [strides.get(axis, 0) for axis in axes] == list(needed) else None

    @cached_property
    def _strides(self) -> list[list[int]] | None:
        """Each tensor's, along the outer runs, the rows and the columns. None if one has none."""
        program, way = self.program, self.traversal
        lengths = known_lengths(program, self._shapes)
        owns = [*lengths[: len(program.inputs)], *(lengths[out.value] for out in program.outputs)]
        table = []
        for port, view, own in zip(program.ports, self.views, owns, strict=True):
            strides = _axis_strides(port, view, own)
            found = [self._run_stride(run, strides) for run in (*way.outer, *way.rows, way.columns)]
            if None in found:
                return None
            table.append([stride or 0 for stride in found])
        return table

    def _is_vector(self, port: Port) -> bool:
        return self.traversal.columns[-1] in port.axes

    @property
    def suits(self) -> bool:
        """Whether the traversal can be used for these views, at aligned addresses."""
        lanes = self.traversal.lanes
        if self._strides is None or self._length(self.traversal.columns) % lanes:
            return False
        return lanes == 1 or all(
            strides[-1] == 1 and math.gcd(start, *strides[:-1]) % lanes == 0
            for port, start, strides in zip(
                self.program.ports, self._starts, self._strides, strict=True
            )
            if self._is_vector(port)
        )

    @cached_property
    def extent(self) -> Extent:
        way = self.traversal
        outers, rows = (math.prod(map(self._length, runs)) for runs in (way.outer, way.rows))
        columns = self._length(way.columns) // way.lanes
        if way.mode is Mode.ALONG:
            rows, columns = rows * columns, 1
        if max(outers, rows, columns, *chain(*self._strides or ())) >= 2**31:
            raise FancyError(
                f"Tensors of shapes {self._shapes} are too large for a region's kernel. "
                "Use a smaller batch, or leave the region to TensorRT with --exclude."
            )
        return Extent(outers, rows, columns)

    @cached_property
    def _geometry(self) -> bytes:
        """The part of Params that all launches share, up to the shape of a block."""
        way, count, table = self.traversal, len(self.traversal.outer), self._strides or []
        outer, rows = [s[:count] or [0] for s in table], [s[count:-1] for s in table]
        columns = [s[-1] * way.lanes for s in table]
        row_runs = list(map(self._length, way.rows))
        if way.mode is Mode.ALONG:
            rows = [[*own, column] for own, column in zip(rows, columns, strict=True)]
            row_runs.append(self._length(way.columns) // way.lanes)
        strides = [*chain(*outer), *chain(*(own or [0] for own in rows)), *columns]
        runs = [*(list(map(self._length, way.outer)) or [1]), *(row_runs or [1])]
        addresses = bytes(8 * len(self._alignments))
        packed = struct.pack(f"<{len(table)}Q{len(strides)}I", *self._starts, *strides)
        return addresses + packed + b"".join(pack_divisor(run or 1) for run in runs)

    @cached_property
    def _alignments(self) -> tuple[int, ...]:
        lanes = [self.traversal.lanes if self._is_vector(p) else 1 for p in self.program.ports]
        sizes = (min(16, n * ITEMSIZE[v.dtype]) for n, v in zip(lanes, self.views, strict=True))
        return (*sizes, *([FOUND_BYTES] if self.program.statistics else []))

    def _launch(self, shape: Tiling, phases: tuple[int, int, bool], backwards: bool) -> Launch:
        """`phases` has the fields `gathered`, `swept` and `merging`."""
        program, way, extent = self.program, self.traversal, self.extent
        parts = shape.splits(extent)
        splits = 1 if phases[-1] else parts
        divisors = (shape.width, shape.height, shape.tiles(extent), splits, way.group)
        numbers = [
            *(program.numbers or [0]),
            *(sum_divisors(program, self._shapes, self.lengths) or [0]),
        ]
        with np.errstate(over="ignore"):
            params = b"".join(
                [
                    self._geometry,
                    *map(pack_divisor, divisors),
                    struct.pack("<9I", *extent, shape.rows, parts, *phases, backwards),
                    np.array(numbers, np.float32).tobytes(),
                ]
            )
        kernel = source.kernel_source(program, way, self._dtypes)
        blocks = shape.teams(extent, way.mode) * splits
        return Launch(kernel, blocks, THREADS, params + bytes(-len(params) % 8), early=True)

    def _launches(self, shape: Tiling) -> Iterator[Launch]:
        """The first pass goes back to front: what the layer before wrote last is still in L2."""
        phases, parts = max(self.program.depths), shape.splits(self.extent)
        if parts == 1 or not phases or self.traversal.mode is Mode.ACROSS:
            yield self._launch(shape, (0, 0, False), backwards=True)
            return
        merger = tiling.for_merging(shape, self.traversal, self.extent)
        merges, applies = shape.merges(self.extent), self.program.passes > phases
        for phase in range(phases + applies):
            yield self._launch(shape, (phase * merges, phase, False), backwards=phase % 2 == 0)
            if phase < phases and (merges or phase + 1 == phases + applies):
                yield self._launch(merger, (phase * merges, phase + 1, True), backwards=False)

    def plan(self, shape: Tiling | None = None) -> Plan:
        passes = self.program.passes if self.program.statistics else 0
        shape = shape or tiling.choose(self.traversal, self.extent, self.depth, passes)
        return Plan(tuple(self._launches(shape)), self._alignments)
