"""Searches for a small set of nodes to keep in FP32, so that a 16-bit model passes."""

import heapq
import logging
import math
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from onnx import ModelProto

from trt_fancy.comparison import metrics
from trt_fancy.comparison.case import Case, outputs_of, spelled_out
from trt_fancy.comparison.criteria import Criteria
from trt_fancy.comparison.values import in_order
from trt_fancy.execution.load import load_rewritten
from trt_fancy.execution.rounding import NARROW
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import Rewrite, recaster
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import Precision

_log = logging.getLogger(__name__)
MAX_TRIALS = 100
_MARGIN = 0.8
"""The share of the tolerance to aim for, which leaves room for other data."""
_GPU_ROUNDS = 3
_NOT_RUN = 1.5
"""The usage of a cast that TensorRT refuses: it fails, and the next round keeps more."""
_SHORTEST_RUN = 4

Trial = Callable[[Rewrite, bool], float]
"""How much of the allowed error a cast uses: on the GPU if told so, and otherwise on the CPU."""


def as_flags(patterns: Iterable[str]) -> str:
    return " ".join(f"--keep-fp32 {shlex.quote(pattern)}" for pattern in patterns)


@dataclass(frozen=True)
class Cure:
    """What the search for nodes to keep in FP32 found.

    Args:
        passed: Whether the model passes with `keep`. If not, no choice of nodes was enough.
        keep: The patterns, for `Options.keep_fp32`. They start with those that were given.
        nodes: How many of the 16-bit nodes the search moved to FP32.
        of_nodes: How many nodes were 16-bit before.
        narrow_share: The share of the multiply-adds and other arithmetic that stays 16-bit.
        trials: How many casts were run.
        seconds: How long that took.
        on_gpu: Whether the result was confirmed on the GPU.
    """

    passed: bool
    keep: list[str]
    nodes: int
    of_nodes: int
    narrow_share: float
    trials: int
    seconds: float
    on_gpu: bool

    def __str__(self) -> str:
        if not self.passed:
            return "No choice of nodes to keep in FP32 makes the model pass."
        if not self.nodes:
            return "The model passes as it is, so --keep-fp32 auto keeps no more nodes in FP32."
        return (
            f"With {self.nodes} of {self.of_nodes} nodes kept in FP32 the model passes on the "
            f"{'GPU' if self.on_gpu else 'CPU'}, and {self.narrow_share:.0%} of the arithmetic "
            f"stays 16-bit ({self.trials} trials, {self.seconds:.0f} s). Use: {as_flags(self.keep)}"
        )


def _work(node: Node, scope: Scope) -> int:
    """Multiply-adds for a product, and otherwise elements. An unknown size counts as 1."""

    def sizes(name: str) -> list[int]:
        return [max(size, 1) for size in scope.info(name).sizes] or [1]

    made = sizes(node.output)
    if node.op in ("Conv", "ConvTranspose"):
        each = math.prod(sizes(node.sources[1])[1:])
        return each * math.prod(made if node.op == "Conv" else sizes(node.sources[0]))
    if node.op in ("MatMul", "Gemm"):
        return math.prod(made) * sizes(node.sources[0])[0 if node.attributes.get("transA") else -1]
    return 0 if node.op == "Cast" else math.prod(made)


def _arithmetic(result: Rewrite, batch: Feeds) -> tuple[dict[str, int], int]:
    """The work behind each value that a 16-bit node makes, and all the work on floats."""
    shapes = {name: array.shape for name, array in batch.items()}
    narrow, total = {}, 0
    for node, scope in in_order(Graph(result.model, shapes)):
        types = {scope.info(name).dtype for name in (*node.sources, node.output)}
        if types & {"float32", *NARROW} and not scope.is_static(node.output):
            total += _work(node, scope)
            if types.intersection(NARROW) and not scope.subgraphs(node):
                narrow[node.output] = _work(node, scope)
    return narrow, total


def narrow_share(result: Rewrite, batch: Feeds) -> float:
    """The share of the multiply-adds and other arithmetic on `batch` that is 16-bit."""
    narrow, total = _arithmetic(result, batch)
    return sum(narrow.values()) / max(total, 1)


def by_tolerances(case: Case, criteria: Criteria, precision: Precision) -> Trial:
    """The trial of `compare`."""

    def trial(result: Rewrite, on_gpu: bool) -> float:
        runner = load_rewritten(result, case.profile) if on_gpu else case.on_cpu(result.model)
        got = outputs_of(runner, case.feeds)
        tolerances = case.tolerances(criteria, precision, on_gpu).items()
        return max(metrics.measure(got[n], case.reference[n], own).usage for n, own in tolerances)

    return trial


@dataclass(order=True)
class _Block:
    price: float
    """The error that releasing it adds, squared, over its weight. At first, a guess."""
    places: range = field(compare=False)
    measured: bool = field(default=False, compare=False)


class Search:
    """Starts with every node in FP32, and releases runs of them, the least harmful first.

    A run that cannot be released is halved. Runs, unlike scattered nodes, add few casts.
    """

    def __init__(
        self,
        model: ModelProto,
        options: Options,
        result: Rewrite,
        batch: Feeds,
        trial: Trial,
        deadline: float = math.inf,
    ) -> None:
        """`result` is the rewrite with `options`. Nodes are weighed by their work on `batch`.

        Once time.monotonic() is `deadline`, the nodes that have not been released stay in FP32.
        """
        self._model, self._options, self._first = model, options, result
        self._batch, self._trial, self._deadline = batch, trial, deadline
        self._usages: dict[tuple[bool, tuple[str, ...]], float] = {}
        self._report: Callable[[int], None] | None = None
        work, _ = _arithmetic(result, batch)
        every = list(in_order(Graph(spelled_out(model))))
        uses = Counter(name for node, _ in every for name in {node.name, node.output})
        self._nodes = [(node, scope) for node, scope in every if node.output in work]
        self._names = [n.name if uses[n.name] == 1 else n.output for n, _ in self._nodes]
        total = sum(work[node.output] for node, _ in self._nodes) or 1
        self._weights = [
            0.8 * work[node.output] / total + 0.2 / len(self._nodes) for node, _ in self._nodes
        ]

    @classmethod
    def of(cls, case: Case, criteria: Criteria, result: Rewrite) -> "Search":
        """For `compare` to pass."""
        trial = by_tolerances(case, criteria, result.precision)
        return cls(case.model, case.options, result, case.feeds[0], trial)

    @property
    def size(self) -> int:
        return len(self._nodes)

    def _patterns(self, kept: Set[int]) -> tuple[str, ...]:
        patterns = list(self._options.keep_fp32)
        for (held, _), places in groupby(
            range(self.size), lambda i: (i in kept, self._nodes[i][1])
        ):
            names = [self._names[place] for place in places] if held else []
            is_run = len(names) >= _SHORTEST_RUN and ".." not in f"{names[0]}."
            patterns += [f"{names[0]}..{names[-1]}"] if is_run else names
        return tuple(patterns)

    @cached_property
    def _recast(self) -> Callable[[Sequence[str]], Rewrite]:
        return recaster(self._model, self._options)

    def _rewritten(self, kept: Set[int]) -> Rewrite:
        return self._recast(self._patterns(kept)) if kept else self._first

    def _usage(self, kept: Set[int], on_gpu: bool = False) -> float:
        key = (on_gpu, self._patterns(kept))
        if key not in self._usages:
            try:
                self._usages[key] = min(self._trial(self._rewritten(kept), on_gpu), 1e3)
            except FancyError as error:
                if not (on_gpu and 0 < len(kept) < self.size):
                    raise
                _log.info("TensorRT cannot run this mix of types: %s", error)
                self._usages[key] = _NOT_RUN
            if self._report:
                self._report(len(self._usages))
        return self._usages[key]

    def _release(self, target: float) -> frozenset[int]:
        """The nodes that must stay in FP32 for the usage to be at most `target`."""
        kept, blocks = frozenset(range(self.size)), [_Block(0, range(self.size))]
        last = len(self._usages) + MAX_TRIALS
        while blocks and len(self._usages) < last and time.monotonic() < self._deadline:
            block = heapq.heappop(blocks)
            rest, places = kept.difference(block.places), block.places
            usage, weight = self._usage(rest), sum(self._weights[place] for place in places)
            price = (usage**2 - self._usage(kept) ** 2) / weight
            if usage <= target and (block.measured or price <= target**2):
                kept = rest
            elif usage <= target:  # others may make better use of the tolerance
                heapq.heappush(blocks, _Block(price, places, measured=True))
            elif half := len(places) // 2:
                # Large runs are looked into early: the harm may lie in one node of them.
                guess = min(price, target**2 / weight)
                heapq.heappush(blocks, _Block(guess, places[:half]))
                heapq.heappush(blocks, _Block(guess, places[half:]))
        return kept

    def _choose(self, on_gpu: bool) -> frozenset[int]:
        kept: frozenset[int] = frozenset()
        everything, target = frozenset(range(self.size)), _MARGIN
        for _ in range(_GPU_ROUNDS):
            if (usage := self._usage(kept, on_gpu)) <= 1:
                return kept
            # The CPU does the searching. Where the GPU is the less exact, it aims that much lower.
            target = min(target, self._usage(kept) * _MARGIN / usage)
            if (least := self._usage(everything)) > 1:
                break
            kept = self._release(max(target, least))
        return kept if self._usage(kept, on_gpu) <= 1 else everything

    def run(self, on_gpu: bool, report: Callable[[int], None] | None = None) -> Cure:
        """`report` gets the number of trials after each."""
        self._report, start = report, time.perf_counter()
        kept = self._choose(on_gpu)
        passed = self._usage(kept, on_gpu) <= 1
        kept = kept if passed else frozenset()
        narrow, total = _arithmetic(self._rewritten(kept), self._batch)
        return Cure(
            passed=passed,
            keep=list(self._patterns(kept)),
            nodes=max(len(kept), sum(node.output not in narrow for node, _ in self._nodes)),
            of_nodes=self.size,
            narrow_share=sum(narrow.values()) / max(total, 1),
            trials=len(self._usages),
            seconds=time.perf_counter() - start,
            on_gpu=on_gpu,
        )
