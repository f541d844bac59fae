"""Follows a wrong output back to the node where its error grows."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

from trt_fancy.comparison import metrics
from trt_fancy.comparison.blocks import Summary, values_of
from trt_fancy.comparison.case import Case, as_reference
from trt_fancy.comparison.sites import drift
from trt_fancy.comparison.values import Values
from trt_fancy.comparison.windows import Opener
from trt_fancy.graph import walk
from trt_fancy.graph.dataflow import reach
from trt_fancy.graph.dtypes import float_info
from trt_fancy.rewriting.rewrite import Rewrite
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import PRECISIONS, Precision, is_float

_QUIET = 0.1
"""The trace ends at a tensor that uses less than this share of the tolerance."""
_LOST = 0.5
"""An overflow or an underflow that does any harm leaves at least this drift."""
_DISCRETE = {"Ceil", "Floor", "Hardmax", "QuantizeLinear", "Round", "Sign", "TopK"}


@dataclass(frozen=True)
class Overflow:
    """Where values leave the range of the 16-bit type."""

    node: str
    magnitude: float
    """The largest value, or for an underflow the smallest."""
    keep: list[str]
    """The nodes that make or read any value beyond the range."""


@dataclass(frozen=True)
class Origin:
    node: str
    op_type: str
    before: float
    """RMS error over RMS value in the node's worst input."""
    after: float
    near_ties: bool
    """The node chooses among values that are within tolerance, and chose otherwise."""
    overflow: Overflow | None
    unfinished: bool = False
    """The time ran out, so this is only how far back the error was followed."""


class Failure(NamedTuple):
    output: str
    batch: Feeds
    got: np.ndarray


class _Error(NamedTuple):
    error_ratio: float
    """The share of the tolerance that it uses, which tells whether it matters."""
    drift: float
    """RMS error over RMS value, at most 1, which tells steadily how it grows."""
    size: float = 0
    """RMS error."""


_Step = tuple[str, _Error, _Error]


class _Trace:
    """Compares the tensors inside our model with those inside the original."""

    def __init__(self, truth: Values, ours: Values, precision: Precision) -> None:
        self._truth, self._ours, self._precision = truth, ours, precision
        self._info = float_info(PRECISIONS[precision])
        self._errors: dict[str, _Error | None] = {}

    def _is_padded(self, name: str) -> bool:
        """Whether the rewrite gave the tensor another shape, as when it pads channels."""
        if name not in self._truth.makers or name not in self._ours.makers:
            return False
        true, ours = (each.makers[name][1].info(name) for each in (self._truth, self._ours))
        return any(a != b and min(a, b) >= 0 for a, b in zip(true.sizes, ours.sizes, strict=False))

    def measure(self, name: str, got: np.ndarray | None) -> _Error | None:
        if got is None or (true := self._truth.get(name)) is None:
            return None
        if got.shape != true.shape and self._is_padded(name):
            return None
        tolerance = metrics.Tolerance(0, 0)
        if is_float(self._truth.dtype(name)):
            tolerance = metrics.default_tolerance([true], self._precision)
        ratio = metrics.measure([got], [true], tolerance).error_ratio
        if ratio == np.inf:
            return _Error(ratio, 1, np.inf)
        share = drift(got, true)[0]
        return _Error(ratio, min(share, 1), share * Summary.of(values_of([true])).typical)

    def error(self, name: str) -> _Error | None:
        """Returns None for a tensor that only one of the two models has."""
        if name not in self._errors:
            self._errors[name] = self.measure(name, self._ours.get(name))
        return self._errors[name]

    def sources(self, name: str) -> list[tuple[_Error, str]]:
        """Finds the nearest tensors before `name` that both models have: a plugin hides some."""

        def before(tensor: str) -> list[str]:
            node, scope = self._truth.makers[tensor]
            if tensor != name and (self.error(tensor) or scope.is_static(tensor)):
                return []
            back = list(node.proto.output)[::-1].index(tensor) + 1
            results = (inner.proto.output for inner in scope.subgraphs(node))
            paired = [outputs[-back].name for outputs in results if back <= len(outputs)]
            return [source for source in (*paired, *node.sources) if source in self._truth.makers]

        return [(error, n) for n in reach([name], before)[1:] if (error := self.error(n))]

    def steps_back(self, output: str, deadline: float) -> list[_Step] | str:
        """Lists the tensors that lead to `output`, last first, with the error before and after.

        If the trace goes on past `deadline`, it returns only the tensor that it has reached.
        """
        steps, name, after = [], output, self.error(output) or _Error(np.inf, 1)
        while True:
            before, source = max(self.sources(name), default=(_Error(0, 0), ""))
            steps.append((name, before, after))
            # A large offset can hide an error, which then shows again when the offset is taken off.
            hidden = after.error_ratio > 1 and before.size > after.size / 2
            if before.error_ratio < _QUIET and not hidden:
                return steps
            if time.monotonic() >= deadline:
                return source
            name, after = source, before

    def steep(self, steps: list[_Step]) -> list[_Step]:
        """Picks the first step where the error grows steeply, and later ones that lose values."""
        least = float(self._info.eps) / 4
        growths = [after.drift / max(before.drift, least) for _, before, after in steps]
        steep = max(growths) ** 0.8 if max(growths) > 1 else max(growths)
        first = max(index for index, growth in enumerate(growths) if growth >= steep)
        later = [step for step in reversed(steps[:first]) if step[1].drift <= _LOST < step[2].drift]
        return [steps[first], *later]

    def _beyond(self, name: str, small: bool) -> float | None:
        """Returns an FP32 tensor's largest or smallest magnitude, if that is out of range."""
        true = self._truth.get(name) if self._truth.dtype(name) == "float32" else None
        sizes = np.zeros(0) if true is None else np.abs(true[np.isfinite(true) & (true != 0)])
        if small:
            sizes = sizes[sizes < float(self._info.smallest_subnormal)]
            return float(sizes.min()) if sizes.size else None
        return float(sizes.max()) if (sizes > float(self._info.max)).any() else None

    def overflow(self, name: str, small: bool) -> Overflow | None:
        """Finds the connected tensors around `name` that are too large, or too `small`."""
        makers = self._truth.makers
        found: dict[str, float] = {}

        def neighbours(tensor: str) -> Iterator[str]:
            if size := self._beyond(tensor, small):
                found[tensor] = size
                yield from makers[tensor][0].sources if tensor in makers else ()
                yield from (made for made, (node, _) in makers.items() if tensor in node.sources)

        node, scope = makers[name]
        # A loop carries an overflow back to the start of its body.
        body = [other.output for other in scope.nodes] if scope.owner in ("Loop", "Scan") else []
        reach([name, *node.sources, *body], neighbours)
        keep = [n.name for made, (n, _) in makers.items() if {made, *n.sources} & found.keys()]
        extreme = (min if small else max)(found.values(), default=0)
        return Overflow(keep[0], extreme, list(dict.fromkeys(keep))) if keep else None


def _overflows(
    trace: _Trace, steps: list[_Step], result: Rewrite
) -> Iterator[tuple[_Step, Overflow]]:
    """Yields the overflows at `steps` that keeping more nodes in FP32 would end."""
    kept = {name for names in result.kept_fp32.values() for name in names}
    for step in steps:
        name, _, after = step
        if result.narrowed and after.drift > _LOST:
            found = trace.overflow(name, small=False) or trace.overflow(name, small=True)
            if found and not kept.issuperset(found.keep):
                yield step, found


def find_origin(
    case: Case, result: Rewrite, model: ModelProto, opener: Opener, where: Failure, deadline: float
) -> Origin | None:
    """Traces the failure in `model`, a rewrite like `result`. Returns None if it does not show.

    Large tensors take a run of both models each, so it stops once time.monotonic() is `deadline`.
    """
    output, batch, got = where
    truth = Values(case.original, batch, as_reference, case.profile)
    ours = Values(model, batch, opener, case.profile)
    if output not in truth.makers:
        return None
    trace = _Trace(truth, ours, result.precision)
    seen, traced = trace.measure(output, got.astype(np.float32, copy=False)), trace.error(output)
    if seen and traced and traced.drift < seen.drift / 8:
        return None
    steps = trace.steps_back(output, deadline)
    if isinstance(steps, str):
        node, reached = truth.makers[steps][0], trace.error(steps) or _Error(np.inf, 1)
        return Origin(node.name, node.op, reached.drift, reached.drift, False, None, True)
    steps = trace.steep(steps)
    # An overflow outweighs what comes before it, such as a few swapped near-ties.
    (name, before, after), overflow = next(_overflows(trace, steps, result), (steps[0], None))
    node = truth.makers[name][0]
    rewritten = ours.makers.get(name, (node,))[0]
    if (
        rewritten.op == "Cast" and rewritten.sources[0] in ours.makers
    ):  # as the cast puts before an output
        rewritten = ours.makers[rewritten.sources[0]][0]
    is_plugin = walk.is_plugin(rewritten.proto)
    chooses = node.op in _DISCRETE or not is_float(truth.dtype(name))
    return Origin(
        node=rewritten.name if is_plugin else node.name,
        op_type=(rewritten if is_plugin else node).proto.op_type,
        before=before.drift,
        after=after.drift,
        near_ties=chooses and before.error_ratio <= 1,
        overflow=overflow,
    )
