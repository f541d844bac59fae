"""The activations beside a normalisation, found by the pointwise family's recogniser."""

from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace
from typing import Any

from trt_fancy.families.norm.block import Block
from trt_fancy.families.pointwise.chains import Chain
from trt_fancy.families.pointwise.cores import Core, CoreFinder
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.ops.norm.op import Norm
from trt_fancy_plugins.ops.pointwise.op import Op


def _is_clamp(core: Core) -> bool:
    match = core.match
    plain = (match.pre_gain, match.gain, match.offset) == (1, 1, 0)
    return plain and elementwise.clip_bounds(match) is not None


def _with_tail(block: Block, op: Op, inputs: list[Operand]) -> Block | None:
    """The block, finished by a pointwise Op."""
    if Norm.clashes(op.activation):
        return None
    given = dict(zip(op.operands, inputs, strict=False))
    if given and block.opening:  # they would be laid out as the opened tensor is
        return None
    for name, value in given.items():
        if name not in ("gate", "offset") or not (
            isinstance(value, str) and block.is_full_size(value)
        ):
            return None
    params: dict[str, Any] = {
        name: None if isinstance(value, str) else block.vector(value)
        for name, value in zip(op.tensor_params, inputs[len(given) :], strict=True)
    }
    scaled = block if op.pre_gain == 1 else block.scaled(op.pre_gain)
    if not scaled or any(value is None for value in params.values()):
        return None
    names = ("activation", "params", "gain", "clamp_min", "clamp_max")
    finished = scaled.adding(**given).setting(**{name: getattr(op, name) for name in names})
    return replace(finished, tensor_params=params)


class Activations:
    def __init__(self, scope: Scope, taken: Set[Node]) -> None:
        """`taken` is left alone, also as it grows."""
        self._scope, self._taken = scope, taken
        cores = [core for core in CoreFinder(scope, {}, taken) if not core.refusal]
        self._clamps = {core.nodes[0]: core for core in cores if _is_clamp(core)}
        self._ending_at = {core.nodes[-1].output: core for core in cores}
        self._reading: dict[str, list[Core]] = defaultdict(list)
        for core in cores:
            self._reading[core.entry].append(core)

    def _chains(self, core: Core) -> Iterator[tuple[Chain, Op, list[Operand]]]:
        """`core` with the terms after it: all of them first, then ever fewer."""
        barred: set[Node] = set()
        while self._taken.isdisjoint(core.nodes):
            chain = Chain(core, self._scope, {*self._taken, *barred, *core.nodes})
            free = {
                n: c for n, c in self._clamps.items() if n not in barred and n not in self._taken
            }
            chain.grow_forwards(free)
            try:
                yield chain, *chain.terms.build()
            except FancyError:  # the pointwise family reports why
                return
            if not (grown := set(chain.nodes) - set(core.nodes) - barred):
                return
            last = max(grown, key=lambda node: node.index)
            barred |= {last, *(n for n, core in free.items() if last in core.nodes)}

    def after(self, block: Block) -> Iterator[Block]:
        """`block` with the activation that reads its output, the longest first."""
        for core in self._reading.get(block.output, ()):
            for chain, op, inputs in self._chains(core):
                if finished := _with_tail(block, op, inputs):
                    nodes = [*block.nodes, *chain.nodes]
                    yield replace(finished, nodes=nodes, output=chain.output)

    def before(self, block: Block) -> Block | None:
        """`block` with the bare activation that makes its entry."""
        # GELU's last factor of a half is no part of its core.
        source = self._scope.producer(block.entry)
        names = [block.entry, *(source.sources if source else ())]
        for core in filter(None, map(self._ending_at.get, names)):
            for chain, op, _ in self._chains(core):
                if chain.output == block.entry and len(op.steps) == 1:
                    if not op.params and not op.tensor_params:
                        nodes = [*chain.nodes, *block.nodes]
                        moved = replace(block, nodes=nodes, entry=core.entry)
                        return moved.setting(before=op.activation)
        return None
