"""Offers the other families the activations and the arithmetic next to their blocks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from trt_fancy.families.arithmetic import read_arithmetic, sole_data_reader
from trt_fancy.families.pointwise.chains import Chain, Clamps
from trt_fancy.families.pointwise.patterns import ActivationPattern, PatternFinder
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.ops.pointwise.op import Op

_MAX_DISTANCE = 8
"""How many nodes may lie between a block and its activation."""


class Fusion(NamedTuple):
    """`nodes` compute `output` from `entry`, as `op` does with these further inputs."""

    nodes: list[Node]
    entry: str
    output: str
    op: Op
    operands: dict[str, elementwise.Operand]
    tensor_params: dict[str, elementwise.Operand]


def _built(chains: Iterable[Chain]) -> Iterator[Fusion]:
    """Skips the chains with unfolded batch norm statistics, for which no block has a place."""
    for chain in chains:
        if not chain.terms.statistics:
            with suppress(FancyError):  # the pointwise family meets the same nodes, and says why
                yield Fusion(chain.nodes, chain.entry, chain.output, *chain.terms.build())


class Neighbours:
    """The pointwise nodes of one scope that a block may absorb.

    Each method yields the longest chain at a tensor first, and then ever shorter ones, so a block
    takes the first that its kernel has a place for. No chain contains a node that is `taken`.
    """

    def __init__(self, scope: Scope, taken: Iterable[Node]) -> None:
        self._scope, self.taken = scope, set(taken)
        patterns = [found for found in PatternFinder(scope, {}, self.taken) if not found.refusal]
        self._in_patterns = {node for pattern in patterns for node in pattern.nodes}
        self._clamps = {pattern.nodes[0]: pattern for pattern in patterns if pattern.is_clamp}
        self._reading = {pattern.entry: pattern for pattern in patterns}
        self._leading_to: dict[str, list[ActivationPattern]] = defaultdict(list)
        for pattern in reversed(patterns):
            for name in self._path_from(pattern.nodes[-1].output):
                self._leading_to[name].append(pattern)

    def _path_from(self, name: str) -> Iterator[str]:
        """Yields the tensor, and those that follow from it through single pointwise readers."""
        for _ in range(_MAX_DISTANCE):
            yield name
            node = sole_data_reader(name, self._scope)
            if not node or node in self.taken:
                return
            if not (
                elementwise.is_pointwise(node, self._scope)
                or read_arithmetic(node, name, self._scope)
            ):
                return
            name = node.output

    def _chains(
        self,
        pattern: ActivationPattern,
        grow: Callable[[Chain, Clamps], None],
        path: Sequence[str] = (),
    ) -> Iterator[Chain]:
        """Grows a chain from `pattern` again and again, each time without the last node taken.

        Backwards, it follows `path` and stops at that path's first tensor.
        """
        barred = self.taken.union(filter(None, map(self._scope.producer, path[:1])))
        while barred.isdisjoint(pattern.nodes):
            chain = Chain(pattern, self._scope, barred | self._in_patterns, set(path))
            grow(chain, {n: c for n, c in self._clamps.items() if barred.isdisjoint(c.nodes)})
            yield chain
            if len(chain.nodes) == len(pattern.nodes):
                return
            barred.add(chain.nodes[-1])

    def activation_after(self, name: str, bias: np.ndarray | None = None) -> Iterator[Fusion]:
        """Yields the activation that follows a tensor, to which `bias` has yet to be added."""

        def grow(chain: Chain, clamps: Clamps) -> None:
            chain.grow_backwards()
            chain.grow_forwards(clamps)

        path = list(self._path_from(name))
        pattern = next(filter(None, map(self._reading.get, path)), None)
        return _built(
            chain
            for chain in (self._chains(pattern, grow, path) if pattern else ())
            if chain.entry == name and (bias is None or chain.terms.absorb_affine_before(1.0, bias))
        )

    def activation_before(self, name: str) -> Iterator[Fusion]:
        """Yields the activations that lead to a tensor."""

        def grow(chain: Chain, clamps: Clamps) -> None:
            chain.grow_forwards(clamps)
            chain.grow_backwards()

        for pattern in self._leading_to.get(name, ()):
            yield from _built(c for c in self._chains(pattern, grow) if c.output == name)

    def arithmetic_before(self, name: str) -> Iterator[Fusion]:
        """Yields the scales and sums that produce a tensor. The last chain has no nodes."""
        return _built(self._chains(ActivationPattern([], name), lambda c, _: c.grow_backwards()))

    def arithmetic_after(self, name: str, bias: np.ndarray | None = None) -> Iterator[Fusion]:
        """Yields the scales and sums that follow a tensor. The last chain only adds `bias`."""

        def grow(chain: Chain, _: Clamps) -> None:
            chain.terms.offset = 0.0 if bias is None else bias
            chain.grow_forwards({})

        return _built(self._chains(ActivationPattern([], name), grow))
