"""Finds the sequences of linear nodes that resample a signal, with one filter for all channels."""

from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

import numpy as np

from trt_fancy.families.arithmetic import data_readers
from trt_fancy.families.filtered.linear import LinearNode, bias_of, signal_of
from trt_fancy.families.filtered.resampling import NoMatchError, Resampling
from trt_fancy.families.filtered.state import SignalState
from trt_fancy.graph.ops.categories import CONVOLUTIONS
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.ops.filtered.fir import Mode

_REACH = 24
"""How many nodes a resampler may have on each side of its first convolution."""


@dataclass(frozen=True, eq=False)
class Resampler:
    """`nodes` compute `resampling` of `entry`, and then add `bias` to each channel.

    anchor: the convolution from which the search began.
    channels: their number in the result, if it splits batch x channels otherwise than `entry` does.
    work: how many of the nodes do more than move elements.
    """

    nodes: Sequence[Node]
    anchor: Node
    entry: str
    resampling: Resampling
    bias: np.ndarray | None
    channels: int | None
    work: int

    @property
    def output(self) -> str:
        return self.nodes[-1].output


def _steps_around(anchor: Node, scope: Scope, claimed: Set[Node]) -> list[LinearNode]:

    def step_at(node: Node | None) -> LinearNode | None:
        if not node or not (source := signal_of(node, scope)):
            return None
        step = LinearNode(node, source, scope)
        return step if claimed.isdisjoint(step.nodes) else None

    def is_sole_reader(step: LinearNode, name: str) -> bool:
        private = name not in scope.outputs and data_readers(name, scope) <= set(step.nodes)
        return private and step.source == name

    steps = [LinearNode(anchor, anchor.sources[0], scope)]
    for _ in range(_REACH):
        step = step_at(scope.producer(steps[0].source))
        if not step or not is_sole_reader(steps[0], step.output):
            break
        steps.insert(0, step)
    for _ in range(_REACH):
        name = steps[-1].output
        readers = filter(None, map(step_at, data_readers(name, scope)))
        if not (step := next((reader for reader in readers if is_sole_reader(reader, name)), None)):
            break
        steps.append(step)
    return steps


def _prefixes(
    steps: Sequence[LinearNode], anchor: Node, mode: Mode, scope: Scope
) -> Iterator[Resampler]:
    """Yields each prefix of `steps` that is a resampler, until a step raises NoMatchError."""
    entry = steps[0].source
    if (first := scope.optimistic.shape(entry)) is None or not 3 <= len(first) <= 5:
        return
    state, work, nodes = SignalState.of(first, mode), 0, []
    for step in steps:
        previous, state = state, step(state)
        work += state.resampling is not previous.resampling
        nodes += step.nodes
        bias, last = bias_of(step.node, scope), scope.optimistic.shape(step.output) or ()
        if bias is not None:
            bias = bias.reshape(-1, *[1] * (len(last) - 2))
        if anchor in nodes and state.is_resampled_signal:
            same = first[0] == last[0] or first[1] == last[1]
            channels = last[1] if not same and isinstance(last[1], int) else None
            if same or channels:
                yield Resampler(tuple(nodes), anchor, entry, state.resampling, bias, channels, work)
        if bias is not None:
            return


def _best_resampler(anchor: Node, scope: Scope, claimed: Set[Node]) -> Resampler | None:
    """Returns the resampler that does the most work, best with channels apart from the batch."""
    steps = _steps_around(anchor, scope, claimed)
    resamplers: list[Resampler] = []
    for start in range(1 + [step.node for step in steps].index(anchor)):
        for mode in get_args(Mode):
            with suppress(NoMatchError):
                for resampler in _prefixes(steps[start:], anchor, mode, scope):
                    resamplers.append(resampler)

    def merit(resampler: Resampler) -> tuple[int, bool, bool, int]:
        has_channels = (scope.optimistic.shape(resampler.output) or ())[1] != 1
        return resampler.work, has_channels, resampler.channels is None, len(resampler.nodes)

    ranked = sorted(resamplers, key=merit, reverse=True)
    return next((r for r in ranked if scope.shape_readers(r.nodes, r.output) is not None), None)


def find_resamplers(scope: Scope, claimed: Set[Node]) -> list[Resampler]:
    """Returns the resamplers in graph order. No two share a node."""
    resamplers, taken = [], set(claimed)
    for node in scope.nodes:
        if node not in taken and node.op in CONVOLUTIONS and signal_of(node, scope):
            if resampler := _best_resampler(node, scope, taken):
                resamplers.append(resampler)
                taken.update(resampler.nodes)
    return resamplers
