"""Evaluates a pointwise subgraph in float64, and chooses the x values (probes) to test it at."""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cached_property, partial
from typing import Any

import numpy as np

from trt_fancy.families.pointwise import breakpoints
from trt_fancy.graph.dtypes import float_info, ulp
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.io.tensors import is_float

_SIZES = np.concatenate(
    [np.geomspace(1e-8, 0.1, 15), np.arange(0.13, 12, 0.23), np.geomspace(13, 1e30, 60)]
)
_GRID = np.concatenate([-_SIZES[::-1], [0.0], _SIZES])
_LINE = np.array([0.0, 1.0, -2.5, 700.0])


def _typing_error(constant: np.ndarray) -> float:
    """Returns half a unit in the last digit of a number of four digits or more, such as 0.7979."""
    if constant.size != 1 or constant.dtype != np.float32 or not np.isfinite(constant).all():
        return 0.0
    _, digits, exponent = Decimal(str(constant.ravel()[0])).as_tuple()
    return 0.5 * 10.0 ** int(exponent) if len(digits) >= 4 else 0.0


class PointwiseFunction:
    """The function that `nodes` apply to the tensor `entry`.

    Its results have one row for each probe, and one column for each channel of the constants.
    """

    def __init__(self, nodes: Sequence[Node], entry: str, scope: Scope) -> None:
        self.nodes, self.entry = nodes, entry
        self.dtype = scope.dtype(entry)
        names = dict.fromkeys(name for node in nodes for name in node.sources)
        self._given = {n: value for n in names if (value := scope.constant(n)) is not None}
        shapes = [v.shape for n, v in self._given.items() if scope.scalar(n, entry) is None]
        self.per_channel = bool(shapes)
        self.shape = np.broadcast_shapes(*shapes)

    @property
    def signature(self) -> tuple[Any, ...]:
        """A key that is equal for subgraphs that differ only in their tensors' names."""
        ids: dict[str, Any] = {
            n: (v.dtype.name, v.shape, v.tobytes()) for n, v in self._given.items()
        }
        ids |= {self.entry: -1, "": None} | {node.output: i for i, node in enumerate(self.nodes)}
        steps = (
            (node.op, *map(ids.get, node.proto.input), *node.attributes.items())
            for node in self.nodes
        )
        return (self.dtype, self.per_channel, *steps)

    @cached_property
    def constants(self) -> dict[str, np.ndarray]:
        return {
            name: (value if value.size == 1 else np.broadcast_to(value, self.shape))
            .reshape(1, -1)
            .astype(np.float64)
            for name, value in self._given.items()
        }

    def tensors(self, x: Any, changed: Mapping[str, np.ndarray] | None = None) -> dict[str, Any]:
        """Evaluates every tensor at the probes `x`. `changed` overrides some of the constants."""
        x = np.asarray(x, np.float64)
        values = {
            **self.constants,
            **(changed or {}),
            self.entry: x if x.ndim == 2 else x.reshape(-1, 1),
        }
        for node in self.nodes:
            values[node.output] = elementwise.evaluate(
                node, [values[name] for name in node.sources]
            )
        return values

    def __call__(self, x: Any, changed: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        return self.tensors(x, changed)[self.nodes[-1].output] * 1.0

    @cached_property
    def lines(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The slope and intercept of each inner tensor that is an affine function of x."""
        values, found = self.tensors(_LINE), [(np.ones(1), np.zeros(1))]
        for node in self.nodes:
            y = values[node.output] * 1.0
            slope = y[1] - y[0]
            if (
                slope.any()
                and (np.abs(y[0] + slope * _LINE[:, None] - y) <= 1e-9 * np.abs(y)).all()
            ):
                found.append((slope, y[0]))
        return found

    def _switch(self, node: Node, index: int, x: np.ndarray) -> np.ndarray:
        values = self.tensors(x.ravel())
        switch = elementwise.switches(node, [values[name] for name in node.sources])[index]
        return np.broadcast_to(switch, np.broadcast_shapes(np.shape(switch), (x.size, 1)))

    @cached_property
    def breakpoints(self) -> list[float] | None:
        """Every x at which a node changes formula. None if unproven, or if channels differ."""
        if not breakpoints.switches_are_monotonic(self.nodes, self.entry):
            return None
        values, found = self.tensors([0.0]), list[float]()
        for node in self.nodes:
            for index, _ in enumerate(
                elementwise.switches(node, [values[n] for n in node.sources])
            ):
                roots = breakpoints.roots(partial(self._switch, node, index), _GRID, found)
                if roots is None:
                    return None
                found = sorted({*found, *roots})
        return found

    def _near_zeros(self) -> list[float]:
        """Finds where the argument of each smooth function is nearest 0, where a steep one acts."""
        names = {name for node in self.nodes for name in breakpoints.smooth_arguments(node)}
        values = {} if self.per_channel else self.tensors(_GRID)

        def size(name: str, x: np.ndarray) -> np.ndarray:
            return np.abs(self.tensors(x.ravel())[name][:, 0]).reshape(x.shape)

        return [
            point
            for name in sorted(names & values.keys() - self._given.keys())
            for point in breakpoints.minima(partial(size, name), _GRID, np.abs(values[name][:, 0]))
        ]

    @cached_property
    def numbers(self) -> list[float]:
        """The finite scalar constants."""
        found = {float(value[0, 0]) for value in self.constants.values() if value.size == 1}
        return sorted(filter(math.isfinite, found))

    @cached_property
    def probes(self) -> np.ndarray:
        """A wide grid, and points at, beside and between the constants, zeros and breakpoints."""
        zeros = [-intercept[0] / slope[0] for slope, intercept in self.lines]
        marks = np.unique(
            [*self.numbers, *(-n for n in self.numbers), *zeros, *(self.breakpoints or [])]
        )
        marks = marks[np.abs(marks) < 1e39]
        beside = np.outer(marks, [1, 1 - 1e-7, 1 + 1e-7, 0.999, 1.001, 3]).ravel()
        return np.concatenate([_GRID, beside, (marks[1:] + marks[:-1]) / 2, self._near_zeros()])

    @cached_property
    def samples(self) -> tuple[np.ndarray, np.ndarray]:
        """The results at the probes, and a mask of those that only an overflow in Exp spoiled."""
        values = self.tensors(self.probes)
        y = values[self.nodes[-1].output] * 1.0
        overflowed = np.zeros(y.shape, bool)
        for node in self.nodes:
            if node.op in ("Exp", "Expm1"):
                overflowed |= (values[node.output] > 1e100) | (values[node.output] < 1e-100)
        return y, overflowed & ~np.isfinite(y)

    @cached_property
    def uncertainty(self) -> np.ndarray:
        """How far the values could move if each rounded constant, such as 1.4141, were exact.

        Bounds and thresholds count as exact, and so do short numbers such as 0.5 and 6.
        """
        y = self.samples[0]
        selecting = (*elementwise.CLAMPS, *elementwise.COMPARISONS)
        exact = {name for node in self.nodes if node.op in selecting for name in node.sources}
        total = np.zeros(y.shape)
        for name, value in self.constants.items():
            if name in exact or not is_float(self._given[name].dtype.name):
                continue
            rounded = np.frexp(value)[0] * 64 % 1 > 0
            if rounded.any():
                step = np.maximum(ulp(value, self.dtype), 1e-6 * np.abs(value))
                step = np.where(rounded, np.maximum(step, _typing_error(self._given[name])), 0)
                total += np.nan_to_num(np.abs(self(self.probes, {name: value + step}) - y))
        cap = 8 * max(float(float_info(self.dtype).eps), 1e-6) * (np.abs(y) + 1)
        return np.fmin(total, cap)
