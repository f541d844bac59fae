"""Decides which nodes stay in FP32 because 16 bits cannot hold what passes through them."""

from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trt_fancy.dtypes import float_info
from trt_fancy.graph import nodes, pointwise, walk, weights
from trt_fancy.graph.scope import Node, Scope

ASKED = "asked for"
SQUARES = "sum of squares, as in normalisation or demodulation"
RANGE = "constant outside the 16-bit range, such as a mask or an epsilon"
COUNTS = "arithmetic on whole numbers, such as positions"
QUANTISED = "Q/DQ pattern"
STATISTICS = "batch norm whose statistics cannot be folded into 16 bits"
UNSUPPORTED = "TensorRT has no BF16 version"

_NO_BF16 = {
    *("ConvTranspose", "GlobalLpPool", "HardSwish", "LpNormalization", "LpPool"),
    *("MeanVarianceNormalization", "Mish"),
}
_MOVES = {
    *("Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "ScatterND"),
}
_SUMS = {"ReduceMean", "ReduceSum", "GlobalAveragePool", "AveragePool"}
_PRODUCTS = {"MatMul", "Gemm", "Einsum", "Conv"}
_ARITHMETIC = {
    "Abs",
    "Add",
    "Clip",
    "Div",
    "Max",
    "Min",
    "Mul",
    "Neg",
    "Relu",
    "Sub",
    "Sum",
    "Where",
}
_CARRIERS = _MOVES | _SUMS | _ARITHMETIC | {"ConstantOfShape", "ReduceMax", "ReduceMin"}


class _Mark(NamedTuple):
    """Why a value needs FP32. A rooted one is a norm: the node that applies it is the last held."""

    reason: str
    rooted: bool = False


@dataclass(frozen=True)
class Holds:
    nodes: dict[tuple[Scope, int], str]
    wide: Set[str]
    """Values that must not be narrowed."""


def _power(node: Node, scope: Scope) -> float | None:
    """The exponent, if the node raises its input to a power."""
    if walk.is_plugin(node.proto):
        op = nodes.op_of(node.proto)
        return {"square": 2, "sqrt": 0.5}.get(op.activation, op.params.get("factor"))
    if node.op == "Pow":
        exponent = scope.constant(node.sources[1])
        return float(exponent.item()) if exponent is not None and exponent.size == 1 else None
    if node.op == "Mul" and node.sources[0] == node.sources[1]:
        return 2
    return {"Sqrt": 0.5, "Reciprocal": -1}.get(node.op)


def _is_summed(node: Node, scope: Scope) -> bool:
    """Whether a square goes into a reduction, or through a product into a root."""
    front = [(node, False)]
    for _ in range(6):
        following = []
        for current, multiplied in front[:16]:
            for reader in scope.readers(current.output):
                if reader.op in _SUMS or (multiplied and _power(reader, scope) in (0.5, -0.5)):
                    return True
                if reader.op in _MOVES | _PRODUCTS | {"Add", "Mul"}:
                    following.append((reader, multiplied or reader.op in _PRODUCTS))
        front = following
    return False


class _Analysis:
    def __init__(self, dtype: str, asked: Set[str]) -> None:
        info = float_info(dtype)
        self._largest, self._smallest = float(info.max), float(info.smallest_normal)
        self._asked = asked
        self._unsupported = _NO_BF16 if dtype == "bfloat16" else set()
        self._extremes: dict[tuple[Scope, str], float] = {}
        self.marks: dict[str, _Mark] = {}
        self.held: dict[tuple[Scope, int], str] = {}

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

    def _reads_out_of_range(self, node: Node, scope: Scope) -> bool:
        if walk.is_plugin(node.proto):
            return False  # its constants stay in FP32 anyway
        # A bound beyond the range becomes infinite, which bounds 16-bit values just as well.
        is_bound = node.op in (*pointwise.CLAMPS, *pointwise.COMPARISONS)
        for position, name in enumerate(node.proto.input):
            extreme = self._extreme(name, scope) if name else 0
            is_bias = node.op in _PRODUCTS and position == 2
            if (0 < extreme < self._smallest and not is_bias) or (
                extreme > self._largest and not is_bound
            ):
                return True
        return node.op == "Clip" and 0 < abs(node.attributes.get("min", 0)) < self._smallest

    def _onward(self, node: Node, scope: Scope, mark: _Mark) -> _Mark | None:
        """The mark on the output of a node that reads a marked value."""
        power = _power(node, scope)
        if power is not None:
            return _Mark(mark.reason, mark.rooted or power < 1)
        if node.op == "Div" and node.sources[1] in self.marks:
            return _Mark(mark.reason, True) if scope.is_static(node.sources[0]) else None
        if mark.rooted and node.op == "Mul":
            others = [name for name in node.sources if name not in self.marks]
            return mark if all(map(scope.is_static, others)) else None
        carried = node.op in _CARRIERS or (mark == _Mark(SQUARES) and node.op in _PRODUCTS)
        return mark if carried or (walk.is_plugin(node.proto) and not mark.rooted) else None

    def _judge(self, node: Node, scope: Scope) -> tuple[str | None, _Mark | None]:
        """Why the node is held, if it is, and the mark on its outputs."""
        sources = node.sources[:1] if walk.is_plugin(node.proto) else node.sources
        floats = [name for name in sources if scope.info(name).dtype == "float32"]
        marks = [self.marks[name] for name in floats if name in self.marks]
        wide = [mark for mark in marks if mark.reason != COUNTS]
        if not wide and self._reads_out_of_range(node, scope):
            wide = [_Mark(RANGE)]
        if (_power(node, scope) == 2 and _is_summed(node, scope)) or node.op == "ReduceSumSquare":
            return SQUARES, _Mark(SQUARES)
        if node.op == "ReduceL2":
            return SQUARES, _Mark(SQUARES, rooted=True)
        if wide:
            return wide[0].reason, self._onward(node, scope, wide[0])
        if node.op == "Cast" and scope.info(sources[0]).dtype in ("int32", "int64"):
            return None, _Mark(COUNTS)
        if node.op == "Range":
            return None, _Mark(COUNTS)
        if marks and all(name in self.marks or scope.is_static(name) for name in floats):
            is_layer = node.op in _PRODUCTS and any(map(scope.stored, floats))
            if not is_layer:
                return COUNTS, marks[0] if node.op in _CARRIERS | _PRODUCTS else None
        producers = filter(None, map(scope.producer, sources))
        if any(source.op == "DequantizeLinear" for source in producers) or any(
            other.op in ("QuantizeLinear", "DequantizeLinear")
            for other in (node, *scope.readers(node.output))
        ):
            return QUANTISED, None
        if node.op == "BatchNormalization" and any(scope.constant(n) is None for n in sources[1:]):
            return STATISTICS, None
        return UNSUPPORTED if node.op in self._unsupported else None, None

    def visit(self, scope: Scope) -> None:
        for node in scope.nodes:
            for child in scope.children.get(node.index, ()):
                self.visit(child)
            reason, mark = self._judge(node, scope)
            if reason := ASKED if node.output in self._asked else reason:
                self.held[scope, node.index] = reason
            if mark:
                self.marks.update(dict.fromkeys(node.proto.output, mark))


def find_holds(root: Scope, dtype: str, asked: Set[str]) -> Holds:
    """`asked` names the first outputs of nodes to hold whatever they compute."""
    analysis = _Analysis(dtype, asked)
    analysis.visit(root)
    return Holds(analysis.held, analysis.marks.keys() | asked)
