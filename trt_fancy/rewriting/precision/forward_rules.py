"""Keeps in FP32 the nodes downstream of a value that does not fit in 16 bits.

Such a value starts at an out-of-range constant, a sum of squares, a spectrum or a count.
"""

from collections import deque
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from trt_fancy.graph import walk, weights
from trt_fancy.graph.dataflow import ForwardAnalysis, producer_op
from trt_fancy.graph.dtypes import float_info
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.ops.einsum import equation_of
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.signals.dft import gives_spectrum
from trt_fancy.rewriting.precision.operators import INTEGERS, is_fp32, main_op, power, traits
from trt_fancy.rewriting.precision.reasons import (
    COUNTS,
    RANGE,
    SPECTRA,
    SQUARES,
    STATISTICS,
    UNSUPPORTED,
)
from trt_fancy_plugins.io.tensors import is_float

_NO_FP16 = {"Celu", "MeanVarianceNormalization"}
_NO_BF16 = {
    "ConvTranspose",
    "GlobalLpPool",
    "GRU",
    "HardSwish",
    "LpNormalization",
    "LpPool",
    "Mish",
}
_MOVES_AND_SUMS = ops.DATA_MOVEMENT | ops.SUMS
_KEEP_RANGE = _MOVES_AND_SUMS | ops.ARITHMETIC | {"ConstantOfShape", "ReduceMax", "ReduceMin"}
_KEEP_COUNTS = _KEEP_RANGE | ops.ROUNDINGS | {"CumSum"}
_AFTER_SQUARES = _MOVES_AND_SUMS | ops.PRODUCTS | {"Add", "Clip", "Div", "Max", "Mul", "Sub"}
_MAX_STEPS = 6  # of a search from a square to its sum, or from an integer back to its counts


class _Need(NamedTuple):
    """Why a tensor needs FP32.

    is_norm: the tensor is a root or a reciprocal, such as 1 / sqrt(variance). Multiplying an
        activation by it gives an ordinary activation, so FP32 ends after that node.
    """

    reason: str
    is_norm: bool = False


def _keeps_counts(node: Node) -> bool:
    """Whether the node's result has whole numbers if its inputs do."""
    return node.op in _KEEP_COUNTS or traits(node).keeps_counts


def _sums_squares(node: Node, scope: Scope) -> bool:
    """Whether a node sums squares, or makes squares for a sum, a root or a logarithm nearby.

    Snake's square of a sine is bounded, and a squared activation before a layer is not a variance.
    Moving data is no step, so the answer is the same for a convolution in any of its forms.
    """
    if node.op == "Einsum" and len(set(node.sources)) == 1:
        terms, _ = equation_of(node)
        return len(terms) == 2 and terms[0] == terms[1]
    if power(node, scope) != 2 or producer_op(node.sources[0], scope) in ("Cos", "Sin"):
        return node.op == "ReduceSumSquare"
    front, seen = deque([(node, False, 0)]), {node}
    while front:
        current, after_product, steps = front.popleft()
        for reader in scope.readers(current.output):
            op = main_op(reader)
            compresses = op == "Log" or 0 < abs(power(reader, scope) or 0) < 1
            if compresses or (op in ops.SUMS and not after_product):
                return True
            taken = steps + (op not in ops.DATA_MOVEMENT)
            is_operand = walk.is_plugin(reader.proto) and reader.sources[0] != current.output
            if (op in _AFTER_SQUARES or is_operand) and taken < _MAX_STEPS and reader not in seen:
                seen.add(reader)
                front.append((reader, after_product or op in ops.PRODUCTS, taken))
    return False


def _peak(name: str, scope: Scope) -> float:
    """The largest finite magnitude in an FP32 constant, or 0 for any other tensor."""
    if not is_fp32(name, scope) or not scope.is_static(name):
        return 0
    stored, source = scope.stored(name), scope.producer(name)
    if source and source.op == "ConstantOfShape":
        stored = source.attributes.get("value")
    if (value := scope.constant(name) if stored is None else weights.to_array(stored)) is None:
        return 0
    finite = np.isfinite(value)
    return float(max(value.max(initial=0, where=finite), -value.min(initial=0, where=finite)))


class ForwardRules(ForwardAnalysis[_Need]):
    """`kept` gives the `forced` nodes and those that the rules find, with the reasons."""

    def __init__(self, root: Scope, half: str, forced: Mapping[Node, str]) -> None:
        super().__init__()
        info = float_info(half)
        self._largest, self._smallest = float(info.max), float(info.smallest_normal)
        self._unsupported = _NO_FP16 if half == "float16" else _NO_FP16 | _NO_BF16
        self._peak = cache(_peak)
        self._masks: set[str] = set()
        """The floats that are made from booleans. They fit in 16 bits, but their sums may not."""
        self._counts: set[str] = set()
        """The counts, including those to which an epsilon has given another reason."""
        self.kept = dict(forced)
        self.run(root)

    def join(self, earlier: _Need | None, result: _Need | None) -> _Need | None:
        return result

    def visit(self, node: Node, scope: Scope) -> None:
        reason, need = self._apply_rules(node, scope)
        if reason:
            self.kept.setdefault(node, reason)
        self._keep_count_producers(node, scope)
        self._track_masks_and_counts(node, scope)
        if need == _Need(COUNTS):
            self._counts.update(node.proto.output)
        if need and not (need.reason == RANGE and self._is_in_range(node.output, scope)):
            self.facts.update(dict.fromkeys(node.proto.output, need))

    def _is_in_range(self, name: str, scope: Scope) -> bool:
        """Whether a tensor is a constant that fits in 16 bits, as 1 / (beta + 1e-9) does."""
        if (value := scope.constant(name)) is None:
            return False
        return bool(np.all((self._smallest <= np.abs(value)) & (np.abs(value) <= self._largest)))

    def _reads_out_of_range(self, node: Node, scope: Scope) -> bool:
        """A bound that is too large does not count, since an infinity does the same job."""
        is_bound = node.op in (*elementwise.CLAMPS, *elementwise.COMPARISONS)
        names = node.proto.input[:2] if node.op in ops.PRODUCTS else node.proto.input
        numbers = [(self._peak(name, scope), is_bound) for name in names if name]
        # A plugin has its constants in FP32, but its result can be as large or small as they are.
        numbers += [(value, False) for value in traits(node).factors]
        numbers += [(value, True) for value in traits(node).bounds]
        if node.op in ("Clip", "Pad"):  # before opset 11
            numbers += [(v, is_bound) for v in node.attributes.values() if isinstance(v, float)]
        return any(
            0 < abs(value) < self._smallest or (self._largest < abs(value) < np.inf and not bound)
            for value, bound in numbers
        )

    def _passed_on(self, node: Node, scope: Scope, need: _Need) -> _Need | None:
        """What a node's outputs need, given what one of its inputs needs."""
        if (exponent := power(node, scope)) is not None:
            return _Need(need.reason, need.is_norm or exponent < 1)
        divisor = self.facts.get(node.sources[1]) if node.op == "Div" else None
        if divisor and divisor.reason != COUNTS:
            return _Need(need.reason, is_norm=True) if scope.is_static(node.sources[0]) else None
        if traits(node).squashes:
            return None
        if need.is_norm and (node.op == "Mul" or walk.is_plugin(node.proto)):
            return (
                need if all(n in self.facts or scope.is_static(n) for n in node.sources) else None
            )
        stays = node.op in _KEEP_RANGE or (need == _Need(SQUARES) and node.op in ops.PRODUCTS)
        return need if stays or walk.is_plugin(node.proto) else None

    def _apply_rules(self, node: Node, scope: Scope) -> tuple[str | None, _Need | None]:
        """Returns the reason to keep the node in FP32, if there is one, and its outputs' need."""
        if node.op in ops.QUANTISATION:
            return None, None
        if node.op == "ReduceL2" or _sums_squares(node, scope):
            return SQUARES, _Need(SQUARES, is_norm=node.op == "ReduceL2")
        if gives_spectrum(node):
            return SPECTRA, _Need(SPECTRA)
        sources = node.sources
        if walk.is_plugin(node.proto):  # it can apply an FP32 norm to a 16-bit x
            norms = [n for n in sources[1:] if n in self.facts and self.facts[n].is_norm]
            sources = [name for name in sources if name not in norms or name == sources[0]]
        floats = [name for name in sources if is_fp32(name, scope)]
        needs = [self.facts[name] for name in floats if name in self.facts]
        first = next((need for need in needs if need.reason != COUNTS), None)
        if first or self._reads_out_of_range(node, scope):
            first = first or _Need(RANGE)
            return first.reason, self._passed_on(node, scope, first)
        if node.op == "Range" or (node.op in ops.CASTS and scope.dtype(sources[0]) in INTEGERS):
            return COUNTS if node.op == "CastLike" else None, _Need(COUNTS)
        if node.op in ("CumSum", "ReduceSum") and not self._masks.isdisjoint(floats):
            return COUNTS, _Need(COUNTS)
        if needs and all(name in self.facts or scope.is_static(name) for name in floats):
            if not (node.op in ops.PRODUCTS and any(map(scope.stored, floats))):  # not a layer
                return COUNTS, needs[0] if _keeps_counts(node) or node.op in ops.PRODUCTS else None
        if node.op == "BatchNormalization" and any(scope.constant(n) is None for n in sources[1:]):
            return STATISTICS, None
        has_lengths = node.op in ops.RECURRENT and node.input(4)
        return UNSUPPORTED if has_lengths or node.op in self._unsupported else None, None

    def _track_masks_and_counts(self, node: Node, scope: Scope) -> None:
        """Arithmetic on masks and constants gives a mask, and on counts and constants a count."""
        sources = node.sources
        if not (sources and _keeps_counts(node) and is_float(scope.dtype(node.output))):
            return
        varying = {n for n in sources if is_float(scope.dtype(n)) and not scope.is_static(n)}
        if not varying and scope.dtype(sources[0]) == "bool":
            self._masks.add(node.output)
        for kind in (self._masks, self._counts):
            if varying and varying <= kind:
                kind.update(node.proto.output)

    def _keep_count_producers(self, node: Node, scope: Scope) -> None:
        """A float that is cast to an integer was a count, and one divided by a count was a sum."""
        divisor = node.sources[1] if node.op == "Div" else ""
        if node.op == "Cast" and scope.dtype(node.output) in INTEGERS:
            steps = _MAX_STEPS
        else:
            steps = 2 if divisor in self._counts or self.facts.get(divisor) == _Need(COUNTS) else 0
        front = {node}
        for _ in range(steps):
            self.kept.update({member: COUNTS for member in front if member not in self.kept})
            producers = (scope.producer(name) for member in front for name in member.sources)
            front = {n for n in producers if n and _keeps_counts(n) and is_fp32(n.output, scope)}
