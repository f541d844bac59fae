"""Finds the few nodes that TensorRT computes wrongly, and the fusion that is at fault."""

import logging
import time
from collections.abc import Container, Iterator, Set
from dataclasses import dataclass, field

from onnx import ModelProto

from trt_fancy.comparison.distance import LIMITS, ErrorMeter
from trt_fancy.comparison.windows import Opener, Run, Windows, run_window
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph, Node
from trt_fancy.graph.shields import add_shields
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import Precision, is_float

_log = logging.getLogger(__name__)
_OF_THE_LIMIT = 0.4
"""A few nodes have far less error than a model may have."""
_FAULTS_IN_A_WINDOW = 4


@dataclass(frozen=True)
class Fault:
    """A run of nodes that TensorRT computes wrongly when it is built alone."""

    span: str
    """Its first and its last node, in words."""
    values: list[str]
    """The first output of each of its nodes."""
    error: float
    unfuse: list[str]
    """It is right with a shield on the first of these tensors. The others stand in the same place
    in other blocks of the model. Empty if no shield helps."""
    window: ModelProto = field(repr=False)
    feeds: Feeds = field(repr=False)


class _Finder:
    def __init__(
        self, windows: Windows, opener: Opener, precision: Precision, nameable: Container[str]
    ) -> None:
        self._windows, self._opener, self._precision = windows, opener, precision
        self._nameable = nameable
        self._unfused: set[str] = set()
        self._hopeless: set[str] = set()

    def _window(self, run: Run, more: Set[str] = frozenset()) -> tuple[ModelProto, Feeds]:
        window, feeds = self._windows.cut(run)
        add_shields(graph := Graph(window), self._unfused | set(more), lasting=True)
        return graph.save(), feeds

    def _error(self, run: Run, more: Set[str] = frozenset()) -> float:
        """With `more` shields. 0 for a window that is right, or that cannot be built alone."""
        try:
            got = run_window(self._opener, *self._window(run, more))
        except FancyError as error:
            _log.info("The window from %s cannot be run: %s", walk.label(run[0].proto), error)
            return 0
        known = self._windows.known
        worst = max((ErrorMeter(known[n], self._precision).error(got[n]) for n in got), default=0)
        return worst if worst > _OF_THE_LIMIT * LIMITS[self._precision] else 0

    def _shrunk(self, run: Run, error: float) -> tuple[Run, float]:
        """The shortest part of a wrong run that is still wrong."""
        for from_the_end in (True, False):
            step = len(run) // 2
            while step:
                shorter = run[:-step] if from_the_end else run[step:]
                if shorter and (found := self._error(shorter)):
                    run, error = shorter, found
                else:
                    step //= 2
        return run, error

    def _place(self, node: Node) -> tuple[object, ...]:
        """Its operator, and those of its neighbours."""
        root = self._windows.root
        producers = (root.producer(name) for name in node.sources if not root.is_static(name))
        before = sorted(producer.op for producer in producers if producer)
        return node.op, before, sorted(reader.op for reader in root.readers(node.output))

    def _may_shield(self, node: Node) -> bool:
        is_new = node.output in self._nameable and node.output not in self._unfused
        return is_new and is_float(self._windows.root.dtype(node.output))

    def _fault(self, run: Run, error: float) -> Fault:
        """A network repeats its blocks, and so its faults, though not every window shows them."""
        run, error = self._shrunk(run, error)
        inner = filter(self._may_shield, reversed(run[:-1]))
        unfuse = []
        if fix := next((node for node in inner if not self._error(run, {node.output})), None):
            others = (node for node in self._windows.root.nodes if node is not fix)
            alike = (node for node in others if self._place(node) == self._place(fix))
            unfuse = [node.output for node in (fix, *filter(self._may_shield, alike))]
        ends = [walk.label(node.proto) for node in (run[0], run[-1])]
        span = f"from {ends[0]} to {ends[1]}" if len(run) > 1 else f"at {ends[0]}"
        return Fault(span, [node.output for node in run], error, unfuse, *self._window(run))

    def faults_in(self, run: Run) -> Iterator[Fault]:
        for _ in range(_FAULTS_IN_A_WINDOW):
            # What follows a fault that no shield fixes is built without it.
            places = [index for index, node in enumerate(run) if node.output in self._hopeless]
            run = run[places[-1] + 1 :] if places else run
            if not (run and (error := self._error(run))):
                return
            fault = self._fault(run, error)
            _log.info("TensorRT miscompiles the nodes %s.", fault.span)
            yield fault
            self._unfused.update(fault.unfuse)
            self._hopeless.update(() if fault.unfuse else fault.values)


def find_miscompiled(
    model: ModelProto,
    batch: Feeds,
    opener: Opener,
    precision: Precision,
    deadline: float,
    nameable: Container[str],
) -> Iterator[Fault]:
    """In the order of `model`, which has no plugins, until time.monotonic() is `deadline`.

    `opener` builds a window. Only values in `nameable` get shields.
    """
    windows = Windows(model, batch)
    finder = _Finder(windows, opener, precision, nameable)
    try:
        for run in windows.runs():
            if time.monotonic() > deadline:
                return
            yield from finder.faults_in(run)
    except FancyError as error:
        _log.info("The rest of the model cannot be cut into windows: %s", error)
