"""Finds the runs of linear nodes that resample a signal with one filter for all channels."""

from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

import numpy as np

from trt_fancy.families.filtered.linear import (
    CONVOLUTIONS,
    LinearNode,
    bias_of,
    filter_counts,
    is_scattered,
    shared_filters,
    signal_of,
)
from trt_fancy.families.filtered.resampling import NoMatchError, Resampling
from trt_fancy.families.filtered.trace import Trace
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.symbolic import Symbols, resolve
from trt_fancy_plugins.ops.filtered.fir import Mode

_REACH = 24
"""How many nodes a run may have on each side of its first convolution."""


@dataclass(frozen=True, eq=False)
class Run:
    """`nodes` compute `resampling` of `entry`, and then add `bias` to each channel.

    channels: set if the result divides its planes otherwise between the batch and the channels.
    work: how many of the nodes do more than move values about.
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


def _live_readers(name: str, scope: Scope) -> set[Node]:
    return {node for node in scope.readers(name) if not scope.is_static(node.output)}


def only_reader(name: str, scope: Scope) -> Node | None:
    """The one node that reads the value, besides any that measure it."""
    readers = _live_readers(name, scope)
    return readers.pop() if len(readers) == 1 and name not in scope.outputs else None


def _may_filter(node: Node, scope: Scope) -> bool:
    """A test cheap enough for every node of every model."""
    if node.op not in CONVOLUTIONS or scope.is_static(node.output):
        return False
    name = node.sources[1]
    if scope.stored(name):
        return shared_filters(node, scope) is not None
    count, depth, *_ = *scope.info(name).sizes, -1, -1
    depthwise = count in (-1, *filter_counts(node)) and depth in (-1, 1)
    return scope.is_static(name) and (depthwise or is_scattered(name, scope))


def _steps_around(anchor: Node, symbols: Symbols, claimed: Set[Node]) -> list[LinearNode]:
    scope = symbols.scope

    def step_at(node: Node | None) -> LinearNode | None:
        if not node or not (source := signal_of(node, symbols)):
            return None
        step = LinearNode(node, source, symbols)
        return step if claimed.isdisjoint(step.nodes) else None

    def alone_reads(step: LinearNode, name: str) -> bool:
        private = name not in scope.outputs and _live_readers(name, scope) <= set(step.nodes)
        return private and step.source == name

    steps = [LinearNode(anchor, anchor.sources[0], symbols)]
    for _ in range(_REACH):
        step = step_at(scope.producer(steps[0].source))
        if not step or not alone_reads(steps[0], step.output):
            break
        steps.insert(0, step)
    for _ in range(_REACH):
        name = steps[-1].output
        readers = filter(None, map(step_at, _live_readers(name, scope)))
        if not (step := next((own for own in readers if alone_reads(own, name)), None)):
            break
        steps.append(step)
    return steps


def _runs_from(
    steps: Sequence[LinearNode], anchor: Node, mode: Mode, symbols: Symbols
) -> Iterator[Run]:
    """Every run that starts with the first of `steps`. Raises NoMatchError where they end."""
    entry = steps[0].source
    if (first := symbols.shape(entry)) is None or not 3 <= len(first) <= 5:
        return
    trace, work, nodes = Trace.of(first, mode), 0, []
    for step in steps:
        previous, trace = trace, step(trace)
        work += trace.resampling is not previous.resampling
        nodes += step.nodes
        bias, last = bias_of(step.node, symbols.scope), symbols.shape(step.output) or ()
        if bias is not None:
            bias = bias.reshape(-1, *[1] * (len(last) - 2))
        if anchor in nodes and trace.is_whole:
            same = first[0] == last[0] or first[1] == last[1]
            channels = last[1] if not same and isinstance(last[1], int) else None
            if same or channels:
                yield Run(tuple(nodes), anchor, entry, trace.resampling, bias, channels, work)
        if bias is not None:
            return


def _best_run(anchor: Node, symbols: Symbols, claimed: Set[Node]) -> Run | None:
    """The one that does the most. Channels are better kept apart from the batch."""
    steps = _steps_around(anchor, symbols, claimed)
    runs: list[Run] = []
    for start in range(1 + [step.node for step in steps].index(anchor)):
        for mode in get_args(Mode):
            with suppress(NoMatchError):
                for run in _runs_from(steps[start:], anchor, mode, symbols):
                    runs.append(run)

    def merit(run: Run) -> tuple[int, bool, bool, int]:
        has_channels = (symbols.shape(run.output) or ())[1] != 1
        return run.work, has_channels, run.channels is None, len(run.nodes)

    ranked = sorted(runs, key=merit, reverse=True)
    return next((r for r in ranked if symbols.shape_readers(r.nodes, r.output) is not None), None)


def find_runs(scope: Scope, claimed: Set[Node]) -> list[Run]:
    """In graph order. No two share a node."""
    runs, taken = [], set(claimed)
    for node in scope.nodes:
        if node not in taken and _may_filter(node, scope):
            symbols = resolve(scope)
            if signal_of(node, symbols) and (run := _best_run(node, symbols, taken)):
                runs.append(run)
                taken.update(run.nodes)
    return runs
