"""What the proof knows of a tensor: its shape for each batch size, and where the rows lie in it."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from trt_fancy.graph.scope import Node
from trt_fancy.graph.shapes.propagator import Propagator
from trt_fancy_plugins.gpu.view import Shape


class Rows(NamedTuple):
    """Index i of `axis` belongs to row i // stride, modulo the number of rows. The elements of
    one row are exactly what the tensor holds when that row is run alone."""

    axis: int
    stride: int
    """0 if all slices along the axis are equal, so that any stride is true."""


class Tangled(NamedTuple):
    """The tensor depends on the batch in some other way, as a sum over the rows does."""

    by: Node


SHARED: Literal["shared"] = "shared"
"""The tensor is the same whatever the batch holds."""
Kind = Rows | Tangled | Literal["shared"]
Basis = frozenset[tuple[str, tuple[int, ...]]]


class Value:
    """One tensor in several runs, each with another batch size. The first run has one row.

    is_live: it depends on the values of the inputs, and not only on their shapes.
    basis: the sizes that it is computed from, by the names of the tensors that first hold them.
    """

    def __init__(
        self, name: str, runs: Sequence[Propagator], kind: Kind, is_live: bool = False
    ) -> None:
        self.kind, self.is_live, self._name, self._runs = kind, is_live, name, runs
        self.infos = [run.info(name) for run in runs]
        self.basis: Basis = frozenset()

    @property
    def shapes(self) -> list[Shape]:
        return [info.sizes for info in self.infos]

    @property
    def rank(self) -> int:
        return len(self.infos[0].sizes)

    @property
    def is_sized(self) -> bool:
        return all(info.count is not None and info.rank == self.rank for info in self.infos)

    def array(self, run: int = 0) -> np.ndarray | None:
        """The elements, or None if the tensor is live or too large."""
        return self._runs[0 if self.kind is SHARED else run].constant(self._name)

    def numbers(self) -> list[int] | None:
        """The elements for one row, if there are few and the tensor is not live."""
        return self._runs[0].values(self._name)

    def growing_axis(self, counts: Sequence[int]) -> int | None:
        """The axis whose size is in proportion to the number of rows, if no other one changes."""
        alone = self.shapes[0]
        for axis, size in enumerate(alone if self.is_sized else ()):
            grown = [(*alone[:axis], size * count, *alone[axis + 1 :]) for count in counts]
            if size and self.shapes == grown:
                return axis
        return None


def stacked(rows: Sequence[np.ndarray], layout: Rows) -> np.ndarray:
    """The tensor of a batch, from that of each row alone."""
    shape, axis = rows[0].shape, layout.axis
    inner = (layout.stride or 1) * math.prod(shape[axis + 1 :])
    blocks = np.stack([row.reshape(-1, inner or 1) for row in rows], 1)
    return blocks.reshape(*shape[:axis], shape[axis] * len(rows), *shape[axis + 1 :])


def layouts(value: Value, counts: Sequence[int]) -> Iterator[Rows]:
    """Every layout of the rows that the tensor's shapes allow."""
    if (axis := value.growing_axis(counts)) is not None:
        size = value.shapes[0][axis]
        yield from (Rows(axis, stride) for stride in range(size, 0, -1) if size % stride == 0)
