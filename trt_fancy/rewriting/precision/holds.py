"""Decides which nodes stay in FP32 because 16 bits cannot hold what passes through them."""

from collections import deque
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trt_fancy.graph import walk, weights
from trt_fancy.graph.dtypes import float_info
from trt_fancy.graph.ops import categories, elementwise
from trt_fancy.graph.ops.einsum import equation_of
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.precision import operators as ops
from trt_fancy.rewriting.precision.demands import SQUARES, Demands
from trt_fancy.rewriting.precision.quantised import DEQUANTISE, QUANTISE, keep_patterns
from trt_fancy.rewriting.precision.roles import handovers
from trt_fancy_plugins.io.tensors import is_float

ASKED = "asked for"
RANGE = "constant outside the 16-bit range, such as a mask or an epsilon"
COUNTS = "arithmetic on whole numbers, such as positions"
STATISTICS = "batch norm whose statistics cannot be folded into 16 bits"
UNSUPPORTED = "TensorRT cannot import it in this precision"

_FP32_ONLY = {
    "float16": {"Celu", "MeanVarianceNormalization"},
    "bfloat16": {
        *("Celu", "ConvTranspose", "GlobalLpPool", "GRU", "HardSwish", "LpNormalization"),
        *("LpPool", "MeanVarianceNormalization", "Mish"),
    },
}
_CARRIERS = (
    ops.MOVES
    | categories.SUMS
    | categories.ARITHMETIC
    | {"ConstantOfShape", "ReduceMax", "ReduceMin"}
)
_AFTER_SQUARES = (
    ops.MOVES | categories.PRODUCTS | categories.SUMS | {"Add", "Clip", "Div", "Max", "Mul", "Sub"}
)
_LOOK_AHEAD = 6
_LOOK_BACK = 6


class _Mark(NamedTuple):
    """Why a value needs FP32. A rooted one is a norm: the node that applies it is the last held."""

    reason: str
    rooted: bool = False


@dataclass(frozen=True)
class Holds:
    nodes: dict[Node, str]
    wide: Set[str]
    """Values that must not be narrowed."""
    exact: dict[str, str]
    """Values whose every bit counts, with the reason."""
    quantised: Set[str]
    """Dequantised weights that must become 16-bit without a Cast."""


def _keeps_counts(node: Node) -> bool:
    if walk.is_plugin(node.proto):
        return ops.traits(node).keeps_counts
    return node.op in _CARRIERS or node.op in ("Ceil", "CumSum", "Floor", "Mod", "Round")


def _is_summed(node: Node, scope: Scope) -> bool:
    """Whether a square goes into a reduction, a root as in a length, or the log of a spectrum.

    Snake's square of a sine is bounded, and a squared activation before a layer is no norm.
    """
    base = scope.producer(node.sources[0])
    if base and base.op in ("Cos", "Sin"):
        return False
    front, seen = deque([(node, False, 0)]), {node}
    while front:
        current, multiplied, steps = front.popleft()
        for reader in scope.readers(current.output):
            op = ops.operator(reader)
            compresses = op == "Log" or 0 < abs(ops.power(reader, scope) or 0) < 1
            if compresses or (op in categories.SUMS and not multiplied):
                return True
            taken = steps + (op not in ops.MOVES or multiplied)
            is_operand = walk.is_plugin(reader.proto) and reader.sources[0] != current.output
            if (op in _AFTER_SQUARES or is_operand) and taken < _LOOK_AHEAD and reader not in seen:
                seen.add(reader)
                front.append((reader, multiplied or op in categories.PRODUCTS, taken))
    return False


def _sums_squares(node: Node, scope: Scope) -> bool:
    if node.op == "Einsum" and len(set(node.sources)) == 1:
        terms = equation_of(node).terms
        return len(terms) == 2 and terms[0] == terms[1]
    is_square = ops.power(node, scope) == 2
    return node.op == "ReduceSumSquare" or (is_square and _is_summed(node, scope))


class _Analysis:
    def __init__(self, dtype: str, asked: Mapping[Node, str]) -> None:
        info = float_info(dtype)
        self._largest, self._smallest = float(info.max), float(info.smallest_normal)
        self._asked = asked
        self._unsupported = _FP32_ONLY[dtype]
        self._extremes: dict[tuple[Scope, str], float] = {}
        self._masks: set[str] = set()
        """Floats made from booleans. 16 bits hold them, but not their sums."""
        self._counts: set[str] = set()
        """Counts, even where an epsilon has given them another mark."""
        self.marks: dict[str, _Mark] = {}
        self.held: dict[Node, str] = {}

    def _extreme(self, name: str, scope: Scope) -> float:
        """The largest finite magnitude in an FP32 constant; 0 for anything else."""
        if scope.info(name).dtype != "float32" or not scope.is_static(name):
            return 0
        if (scope, name) not in self._extremes:
            stored, source = scope.stored(name), scope.producer(name)
            if source and source.op == "ConstantOfShape":
                stored = source.attributes.get("value")
            value = scope.constant(name) if stored is None else weights.to_array(stored)
            value = np.zeros(1) if value is None else value
            finite = np.isfinite(value)
            ends = value.max(initial=0, where=finite), -value.min(initial=0, where=finite)
            self._extremes[scope, name] = float(max(ends))
        return self._extremes[scope, name]

    def _is_in_range(self, name: str, scope: Scope) -> bool:
        """Whether it is a constant that shows no trace of an epsilon, like 1 / (beta + 1e-9)."""
        value = scope.constant(name)
        return value is not None and bool(
            np.all((self._smallest <= np.abs(value)) & (np.abs(value) <= self._largest))
        )

    def _reads_out_of_range(self, node: Node, scope: Scope) -> bool:
        """A bound beyond the range does not count: as an infinity, it bounds 16-bit
        values as well."""
        is_bound = node.op in (*elementwise.CLAMPS, *elementwise.COMPARISONS)
        names = node.proto.input[:2] if node.op in categories.PRODUCTS else node.proto.input
        numbers = [(self._extreme(name, scope), is_bound) for name in names if name]
        if walk.is_plugin(node.proto):  # it holds its constants in FP32, but its result shows them
            traits = ops.traits(node)
            numbers += [(value, False) for value in traits.factors]
            numbers += [(value, True) for value in traits.bounds]
        elif node.op in ("Clip", "Pad"):  # before opset 11
            numbers += [(v, is_bound) for v in node.attributes.values() if isinstance(v, float)]
        return any(
            0 < abs(value) < self._smallest or (self._largest < abs(value) < np.inf and not bound)
            for value, bound in numbers
        )

    def _onward(self, node: Node, scope: Scope, mark: _Mark) -> _Mark | None:
        """The mark on the output of a node that reads a marked value."""
        power = ops.power(node, scope)
        if power is not None:
            return _Mark(mark.reason, mark.rooted or power < 1)
        divisor = self.marks.get(node.sources[1]) if node.op == "Div" else None
        if divisor and divisor.reason != COUNTS:
            return _Mark(mark.reason, True) if scope.is_static(node.sources[0]) else None
        if walk.is_plugin(node.proto) and ops.traits(node).squashes:
            return None
        if mark.rooted and (node.op == "Mul" or walk.is_plugin(node.proto)):
            others = [name for name in node.sources if name not in self.marks]
            return mark if all(map(scope.is_static, others)) else None
        carried = node.op in _CARRIERS or (
            mark == _Mark(SQUARES) and node.op in categories.PRODUCTS
        )
        return mark if carried or walk.is_plugin(node.proto) else None

    def _judge(self, node: Node, scope: Scope) -> tuple[str | None, _Mark | None]:
        """Why the node is held, if it is, and the mark on its outputs."""
        if node.op in (QUANTISE, DEQUANTISE):
            return None, None
        sources = node.sources
        if walk.is_plugin(node.proto):  # it can apply an FP32 norm to a 16-bit x
            rooted = [n for n in sources[1:] if n in self.marks and self.marks[n].rooted]
            sources = [name for name in sources if name not in rooted or name == sources[0]]
        floats = [name for name in sources if scope.info(name).dtype == "float32"]
        marks = [self.marks[name] for name in floats if name in self.marks]
        wide = [mark for mark in marks if mark.reason != COUNTS]
        if not wide and self._reads_out_of_range(node, scope):
            wide = [_Mark(RANGE)]
        if _sums_squares(node, scope):
            return SQUARES, _Mark(SQUARES)
        if node.op == "ReduceL2":
            return SQUARES, _Mark(SQUARES, rooted=True)
        if wide:
            return wide[0].reason, self._onward(node, scope, wide[0])
        from_integers = (
            node.op in ("Cast", "CastLike") and scope.info(sources[0]).dtype in ops.INTEGERS
        )
        if from_integers or node.op == "Range":
            return COUNTS if node.op == "CastLike" else None, _Mark(COUNTS)
        if node.op in ("CumSum", "ReduceSum") and not self._masks.isdisjoint(floats):
            return COUNTS, _Mark(COUNTS)
        if marks and all(name in self.marks or scope.is_static(name) for name in floats):
            is_layer = node.op in categories.PRODUCTS and any(map(scope.stored, floats))
            if not is_layer:
                return COUNTS, marks[0] if _keeps_counts(
                    node
                ) or node.op in categories.PRODUCTS else None
        if node.op == "BatchNormalization" and any(scope.constant(n) is None for n in sources[1:]):
            return STATISTICS, None
        has_lengths = node.op in categories.RECURRENT and any(node.proto.input[4:5])
        return UNSUPPORTED if has_lengths or node.op in self._unsupported else None, None

    def _follow(self, node: Node, scope: Scope) -> None:
        """Masks and counts stay such through arithmetic with their own kind, or with constants."""
        sources = node.sources
        if not (sources and _keeps_counts(node) and is_float(scope.info(node.output).dtype)):
            return
        varying = {n for n in sources if is_float(scope.info(n).dtype) and not scope.is_static(n)}
        if not varying and scope.info(sources[0]).dtype == "bool":
            self._masks.add(node.output)
        for kind in (self._masks, self._counts):
            if varying and varying <= kind:
                kind.update(node.proto.output)

    def _hold_backwards(self, node: Node, scope: Scope) -> None:
        """A value that becomes an integer, or is divided by a count, was a count or a
        sum all along."""
        to_integer = node.op == "Cast" and scope.info(node.output).dtype in ops.INTEGERS
        by_count = node.op == "Div" and (
            node.sources[1] in self._counts or self.marks.get(node.sources[1]) == _Mark(COUNTS)
        )
        front = [node] if to_integer or by_count else []
        for _ in range(_LOOK_BACK):
            front = [
                n
                for n in front
                if _keeps_counts(n) and (n is node or scope.info(n.output).dtype == "float32")
            ]
            for member in front:
                self.held.setdefault(member, COUNTS)
            names = dict.fromkeys(name for member in front for name in member.sources)
            front = (
                list(filter(None, map(scope.producer, names)))
                if to_integer or front == [node]
                else []
            )

    def visit(self, scope: Scope) -> None:
        for node in scope.nodes:
            for child in scope.subgraphs(node):
                self.visit(child)
            reason, mark = self._judge(node, scope)
            if reason := self._asked.get(node, reason):
                self.held[node] = reason
            self._hold_backwards(node, scope)
            self._follow(node, scope)
            if mark == _Mark(COUNTS):
                self._counts.update(node.proto.output)
            if mark and not (mark.reason == RANGE and self._is_in_range(node.output, scope)):
                self.marks.update(dict.fromkeys(node.proto.output, mark))
            for inner, outer in handovers(node, scope):
                if inner in self.marks and outer in node.proto.output:
                    self.marks[outer] = self.marks[inner]


def find_holds(
    root: Scope, dtype: str, asked: Mapping[Node, str], recognised: Set[str], cast_io: bool
) -> Holds:
    """`asked` gives the nodes to hold whatever they compute, with the reasons.

    `recognised` names the values inside sites, whether or not a plugin took their place.
    """
    analysis = _Analysis(dtype, asked)
    analysis.visit(root)
    exact = Demands(root, dtype, analysis.held, recognised, cast_io).exact
    quantised = [keep_patterns(scope, dtype, analysis.held) for scope in root.walk()]
    return Holds(
        analysis.held,
        analysis.marks.keys() | {node.output for node in asked},
        exact,
        set().union(*quantised),
    )
