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
from trt_fancy.comparison.case import Case, expanded, on_cpu, outputs_of, shapes_of
from trt_fancy.execution.load import load_rewritten
from trt_fancy.graph.dataflow import in_order
from trt_fancy.graph.ops.categories import CONVOLUTIONS
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.options import Options
from trt_fancy.rewriting.precision.operators import HALF_TYPES
from trt_fancy.rewriting.rewrite import Rewrite, recaster
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds

_log = logging.getLogger(__name__)
MAX_TRIALS = 100
_MARGIN = 0.8
"""The share of the tolerance to aim for, which leaves room for other data."""
_GPU_ROUNDS = 3
_NOT_RUN = 1.5
"""The error ratio given to a cast that TensorRT refuses, so that the next round keeps more."""
_SHORTEST_RUN = 4

Scorer = Callable[[Rewrite, bool], float]
"""Gives a cast's error over the allowed error, on the GPU if told so and otherwise on the CPU."""


def as_flags(patterns: Iterable[str]) -> str:
    return " ".join(f"--keep-fp32 {shlex.quote(pattern)}" for pattern in patterns)


@dataclass(frozen=True)
class SearchResult:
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
    """Counts multiply-adds for a product, and otherwise elements. An unknown size counts as 1."""

    def sizes(name: str) -> list[int]:
        return [max(size, 1) for size in scope.info(name).sizes] or [1]

    output = sizes(node.output)
    if node.op in CONVOLUTIONS:
        each = math.prod(sizes(node.sources[1])[1:])
        return each * math.prod(output if node.op == "Conv" else sizes(node.sources[0]))
    if node.op in ("MatMul", "Gemm"):
        inner = sizes(node.sources[0])[0 if node.attributes.get("transA") else -1]
        return inner * math.prod(output)
    return 0 if node.op == "Cast" else math.prod(output)


def narrow_work(result: Rewrite, batch: Feeds) -> tuple[dict[str, int], float]:
    """Returns each 16-bit node's work by its output, and their share of all the work on floats."""
    narrow, total = {}, 0
    for node, scope in in_order(Graph(result.model, shapes_of(batch))):
        types = {scope.dtype(name) for name in (*node.sources, node.output)}
        if types & {"float32", *HALF_TYPES} and not scope.is_static(node.output):
            total += _work(node, scope)
            if types.intersection(HALF_TYPES) and not scope.subgraphs(node):
                narrow[result.stands_for.get(node.output, node.output)] = _work(node, scope)
    return narrow, sum(narrow.values()) / max(total, 1)


@dataclass(order=True)
class _Span:
    cost: float
    """The squared error that casting these nodes adds, over their weight, or a guess of that."""
    places: range = field(compare=False)
    measured: bool = field(default=False, compare=False)


class Search:
    """Starts with every node in FP32, and casts spans of neighbours, the least harmful first.

    A span that adds too much error is halved. Spans, unlike scattered nodes, add few Cast nodes.
    """

    def __init__(
        self,
        model: ModelProto,
        options: Options,
        result: Rewrite,
        batch: Feeds,
        score: Scorer,
        deadline: float = math.inf,
    ) -> None:
        """`result` is the rewrite with `options`. Nodes are weighed by their work on `batch`.

        Once time.monotonic() is `deadline`, the nodes that have not been cast stay in FP32.
        """
        self._model, self._options, self._first = model, options, result
        self._batch, self._score, self._deadline = batch, score, deadline
        self._ratios: dict[tuple[bool, tuple[str, ...]], float] = {}
        self._report: Callable[[int], None] | None = None
        work, _ = narrow_work(result, batch)
        every = list(in_order(expanded(model)))
        uses = Counter(name for node, _ in every for name in {node.name, node.output})
        self._nodes = [(node, scope) for node, scope in every if node.output in work]
        self._size = len(self._nodes)
        self._names = [n.name if uses[n.name] == 1 else n.output for n, _ in self._nodes]
        total = sum(work[node.output] for node, _ in self._nodes) or 1
        self._weights = [0.8 * work[n.output] / total + 0.2 / self._size for n, _ in self._nodes]

    @classmethod
    def of(cls, case: Case, result: Rewrite) -> "Search":
        """Returns the search that makes `compare` pass."""
        profile = case.profile

        def score(cast: Rewrite, on_gpu: bool) -> float:
            runner = load_rewritten(cast, profile) if on_gpu else on_cpu(cast.model, profile)
            got = outputs_of(runner, case.feeds)
            tolerances = case.tolerances(result.precision, on_gpu).items()
            errors = (metrics.measure(got[n], case.reference[n], limit) for n, limit in tolerances)
            return max(error.error_ratio for error in errors)

        return cls(case.model, case.options, result, case.feeds[0], score)

    def _patterns(self, kept: Set[int]) -> tuple[str, ...]:
        patterns = list(self._options.keep_fp32)
        groups = groupby(range(self._size), lambda place: (place in kept, self._nodes[place][1]))
        for (is_kept, _), places in groups:
            names = [self._names[place] for place in places] if is_kept else []
            is_run = len(names) >= _SHORTEST_RUN and ".." not in f"{names[0]}."
            patterns += [f"{names[0]}..{names[-1]}"] if is_run else names
        return tuple(patterns)

    @cached_property
    def _recast(self) -> Callable[[Sequence[str]], Rewrite]:
        return recaster(self._model, self._options)

    def _rewritten(self, kept: Set[int]) -> Rewrite:
        return self._recast(self._patterns(kept)) if kept else self._first

    def _error_ratio(self, kept: Set[int], on_gpu: bool = False) -> float:
        key = (on_gpu, self._patterns(kept))
        if key not in self._ratios:
            try:
                self._ratios[key] = min(self._score(self._rewritten(kept), on_gpu), 1e3)
            except FancyError as error:
                if not (on_gpu and 0 < len(kept) < self._size):
                    raise
                _log.info("TensorRT cannot run this mix of types: %s", error)
                self._ratios[key] = _NOT_RUN
            if self._report:
                self._report(len(self._ratios))
        return self._ratios[key]

    def _fewest_kept(self, target: float) -> frozenset[int]:
        """Finds the nodes that must stay in FP32 for the error ratio to be at most `target`."""
        kept, spans = frozenset(range(self._size)), [_Span(0, range(self._size))]
        last = len(self._ratios) + MAX_TRIALS
        while spans and len(self._ratios) < last and time.monotonic() < self._deadline:
            span = heapq.heappop(spans)
            rest, places = kept.difference(span.places), span.places
            ratio, weight = self._error_ratio(rest), sum(self._weights[place] for place in places)
            cost = (ratio**2 - self._error_ratio(kept) ** 2) / weight
            if ratio <= target and (span.measured or cost <= target**2):
                kept = rest
            elif ratio <= target:  # others may make better use of the tolerance
                heapq.heappush(spans, _Span(cost, places, measured=True))
            elif half := len(places) // 2:
                # Long spans are looked into early: the harm may lie in one node of them.
                guess = min(cost, target**2 / weight)
                heapq.heappush(spans, _Span(guess, places[:half]))
                heapq.heappush(spans, _Span(guess, places[half:]))
        return kept

    def _choose(self, on_gpu: bool) -> frozenset[int]:
        kept: frozenset[int] = frozenset()
        everything, target = frozenset(range(self._size)), _MARGIN
        for _ in range(_GPU_ROUNDS):
            if (ratio := self._error_ratio(kept, on_gpu)) <= 1:
                return kept
            # The CPU does the searching. Where the GPU is the less exact, it aims that much lower.
            target = min(target, self._error_ratio(kept) * _MARGIN / ratio)
            if (least := self._error_ratio(everything)) > 1:
                break
            kept = self._fewest_kept(max(target, least))
        return kept if self._error_ratio(kept, on_gpu) <= 1 else everything

    def run(self, on_gpu: bool, report: Callable[[int], None] | None = None) -> SearchResult:
        """`report` gets the number of trials after each."""
        self._report, start = report, time.perf_counter()
        kept = self._choose(on_gpu)
        passed = self._error_ratio(kept, on_gpu) <= 1
        kept = kept if passed else frozenset()
        narrow, share = narrow_work(self._rewritten(kept), self._batch)
        return SearchResult(
            passed=passed,
            keep=list(self._patterns(kept)),
            nodes=max(len(kept), sum(node.output not in narrow for node, _ in self._nodes)),
            of_nodes=self._size,
            narrow_share=share,
            trials=len(self._ratios),
            seconds=time.perf_counter() - start,
            on_gpu=on_gpu,
        )
