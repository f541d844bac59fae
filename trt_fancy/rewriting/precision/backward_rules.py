"""Keeps in FP32 the arithmetic upstream of a node that needs every bit of its input.

A sine needs its phase to a fraction of a turn, however many turns there are, and a sampler needs
its coordinates to a fraction of a pixel. Each rule goes back from such a node, for as long as the
tensors are of the kind in question, and stops at a layer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

from trt_fancy.graph import walk
from trt_fancy.graph.dataflow import BackwardSearch, in_order, origin, producer_op
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.signals.dft import gives_spectrum
from trt_fancy.rewriting.precision import io_arithmetic, reasons, speech
from trt_fancy.rewriting.precision.estimates import (
    LARGE,
    VERY_LONG_SUM,
    Estimates,
    Exp,
    TensorEstimate,
)
from trt_fancy.rewriting.precision.explicit_casts import explicit_fp32_nodes
from trt_fancy.rewriting.precision.operators import (
    is_fp32,
    main_op,
    makes_integers,
    operands,
    power,
)
from trt_fancy_plugins.io.tensors import is_float

_COORDINATE_INPUTS = {
    "EfficientNMS_TRT": slice(0, 1),
    "GridSample": slice(1, 2),
    "MaxRoiPool": slice(1, 2),
    "NonMaxSuppression": slice(0, 1),
    "Range": slice(0, 3),
    "Resize": slice(1, 3),
    "RoiAlign": slice(1, 2),
}
_GEOMETRY = ops.SELECTIONS | ops.ARITHMETIC | ops.PRODUCTS | {"AffineGrid", "Exp", "Resize"}


class _Rule(NamedTuple):
    reason: str
    keeps: Callable[[str, TensorEstimate], bool]
    """Whether it keeps a node and goes on to its inputs, by its operator and its result."""


_COORDINATES = _Rule(
    reasons.COORDINATES, lambda op, e: op in _GEOMETRY or e.is_raw or e.is_position
)
_POSITIONS = _Rule(reasons.COORDINATES, lambda _, e: e.is_raw or e.is_position or e.is_large)
_PHASES = _Rule(reasons.PHASES, _POSITIONS.keeps)
_DIFFERENCES = _Rule(reasons.DIFFERENCES, lambda _, e: e.is_raw)
_EXPONENTIALS = _Rule(reasons.EXPONENTIALS, lambda _, e: e.exp != Exp.NONE)
_MOMENTS = _Rule(reasons.SQUARES, lambda _, e: e.is_raw or e.moment > 0)
_SIGNALS = _Rule(reasons.SPECTRA, _DIFFERENCES.keeps)
_SUMS = _Rule(reasons.SUMS, lambda _, e: e.is_long_sum)
_INPUTS = _Rule(reasons.INPUTS, _DIFFERENCES.keeps)
_OVERFLOWING_OUTPUTS = _Rule(reasons.OUTPUTS, lambda _, e: e.exp == Exp.OVERFLOWS)


def _is_input(name: str, scope: Scope) -> bool:
    """Whether a tensor is an input of the model, or a slice, reshape or cast of one."""
    name = origin(name, scope, ops.DATA_MOVEMENT)
    return not (scope.producer(name) or scope.parent or scope.is_static(name))


def _is_mask(name: str, scope: Scope) -> bool:
    """Whether a tensor is a comparison of floats, as 0 or 1. Times an infinity, it gives NaN."""
    test = scope.producer(origin(name, scope, ops.CASTS | {"Not", "Sub"}, position=-1))
    if not test or test.op not in elementwise.COMPARISONS:
        return False
    return is_float(scope.dtype(test.sources[0]))


def _selected_from(node: Node, scope: Scope, _: str) -> list[str]:
    return operands(node, scope) if node.op in ops.SELECTIONS else []


class BackwardRules:
    """Adds to `kept`. `exact` gives the tensors whose every bit counts, with the reasons."""

    def __init__(
        self, root: Scope, half: str, kept: dict[Node, str], site_tensors: Set[str], cast_io: bool
    ) -> None:
        self._can_overflow = half == "float16"  # BF16 has the range of FP32
        self._estimates, self._kept, self._site_tensors = Estimates(root), kept, site_tensors
        self._search = BackwardSearch(
            (n, s) for n, s in in_order(root) if not s.is_static(n.output)
        )
        self._seen: dict[_Rule, set[str]] = defaultdict(set)
        self._found: dict[Node, str] = {}
        self.exact: dict[str, str] = {}
        for node, scope in self._search.nodes:
            self._start_at_node(node, scope)
        outputs = {value.name: self._estimates.of(value.name, root) for value in root.proto.output}
        for name, estimate in outputs.items():
            self._start_at_output(name, estimate)
        for node in explicit_fp32_nodes(self._search.nodes, self._estimates):
            self._found.setdefault(node, reasons.EXPLICIT)
        for node in (*speech.duration_nodes(self._search), *speech.pitch_nodes(self._search)):
            self._found.setdefault(node, reasons.SPEECH)
        without_io = dict(self._found)
        self._keep_io_arithmetic(outputs)
        # With `cast_io`, inputs and outputs are rounded anyway, and `exact` only serves a note.
        self._commit(without_io if cast_io else self._found)

    def _apply(self, rule: _Rule, names: Iterable[str]) -> None:
        def follow(node: Node, scope: Scope, name: str) -> list[str]:
            e = self._estimates.of(name, scope)
            enters_layer = e.moment or e.exp or rule is _SUMS or (rule is _PHASES and e.is_large)
            if scope.subgraphs(node) or (node in self._estimates.layers and not enters_layer):
                return []
            # A plugin with operands may add one of them after its activation.
            op = "Add" if walk.is_plugin(node.proto) and node.sources[1:] else main_op(node)
            if not is_fp32(name, scope) or not rule.keeps(op, e):
                return []
            self._found.setdefault(node, rule.reason)
            source = scope.producer(node.sources[0]) if rule is _MOMENTS else None
            if source and (source.op == "Mul" or power(source, scope) == 2):
                self._found.setdefault(source, rule.reason)  # the x * y in mean(x * y)
            return operands(node, scope)

        for name in self._search.upstream(names, follow, self._seen[rule]):
            self.exact.setdefault(name, rule.reason)

    def _keep(self, node: Node, rule: _Rule, names: Iterable[str]) -> None:
        self._found.setdefault(node, rule.reason)
        self._apply(rule, names)

    def _start_at_node(self, node: Node, scope: Scope) -> None:
        if inputs := _COORDINATE_INPUTS.get(node.proto.op_type):
            self._apply(_COORDINATES, filter(None, node.proto.input[inputs]))
            if node.op != "Resize":  # its coordinates have a type of their own
                self._found.setdefault(node, reasons.COORDINATES)
        elif node.op == "ReduceLogSumExp" and self._can_overflow:
            self._found.setdefault(node, reasons.EXPONENTIALS)
        elif rule := self._rule_for(node, scope):
            self._keep(node, rule, operands(node, scope))
        if self._can_overflow and self._shrinks_long_sum(node, scope):
            sums = [n for n in operands(node, scope) if self._estimates.of(n, scope).is_long_sum]
            self._keep(node, _SUMS, sums)

    def _start_at_output(self, name: str, estimate: TensorEstimate) -> None:
        if not self._seen[_COORDINATES].isdisjoint(self._search.upstream([name], _selected_from)):
            self._apply(_COORDINATES, [name])  # such as the boxes that NMS has picked
        elif estimate.is_position and estimate.is_large:
            self._apply(_POSITIONS, [name])
        if self._can_overflow and estimate.terms >= VERY_LONG_SUM:
            self._apply(_SUMS, [name])

    def _keep_io_arithmetic(self, outputs: dict[str, TensorEstimate]) -> None:
        for node, scope in self._search.nodes:
            if io_arithmetic.needs_exact_input(node, scope, self._estimates, self._can_overflow):
                self._keep(node, _INPUTS, operands(node, scope))
        for node in io_arithmetic.output_scaling(self._search, self._estimates, self._can_overflow):
            self._found.setdefault(node, reasons.OUTPUTS)
            self.exact.setdefault(node.output, reasons.OUTPUTS)
        if self._can_overflow:
            self._apply(
                _OVERFLOWING_OUTPUTS, (n for n in outputs if outputs[n].exp == Exp.OVERFLOWS)
            )

    def _shrinks_long_sum(self, node: Node, scope: Scope) -> bool:
        """Whether a node brings a long sum back into the range of FP16."""
        op = main_op(node)
        if op in ops.NORMS | {"Log"} or (walk.is_plugin(node.proto) and not op):
            return self._estimates.of(node.sources[0], scope).terms >= VERY_LONG_SUM
        return self._estimates.divides_sum(node, scope)

    def _rule_for(self, node: Node, scope: Scope) -> _Rule | None:
        """The rule that a node starts on all its operands, if there is one."""
        op, names = main_op(node), operands(node, scope)
        if self._standardises_input(node, scope):
            return _DIFFERENCES
        if gives_spectrum(node):
            return _SIGNALS
        if node in self._estimates.layers:
            return _MOMENTS if self._combines_moments(node, scope) else None
        if not any(is_fp32(name, scope) for name in names):
            return None
        inputs = self._estimates.of_operands(node, scope)
        if self._is_periodic(node):
            is_shifted = (source := scope.producer(names[0])) and self._shifts_phase(source, scope)
            return _PHASES if inputs[0].is_raw or inputs[0].is_large or is_shifted else None
        if self._shifts_phase(node, scope):
            return _PHASES
        if self._can_overflow and self._undoes_exponential(node, scope):
            return _EXPONENTIALS
        if self._subtracts_mean(node, scope) or self._is_correlation(node, scope):
            return _MOMENTS
        if makes_integers(node, scope) and inputs[0].is_large:
            return _POSITIONS
        subtracts = op == "Sub" or op in elementwise.COMPARISONS
        if subtracts and all(e.is_large for e in inputs) and any(e.is_position for e in inputs):
            return _POSITIONS
        return _DIFFERENCES if self._subtracts_from_input(node, scope) else None

    def _subtracts_from_input(self, node: Node, scope: Scope) -> bool:
        """Whether a node computes the like of end - start, pressure - 1013 or x - floor(x)."""
        is_fraction = main_op(node) in ops.ROUNDINGS and node.sources[0] in node.sources[1:]
        if not (node.op == "Sub" or is_fraction) or not _is_input(node.sources[0], scope):
            return False
        if scope.is_static(other := node.sources[-1]):
            return self._estimates.of(other, scope).magnitude >= io_arithmetic.PIXEL_RANGE
        if (source := scope.producer(other)) and main_op(source) in ops.ROUNDINGS:
            other = source.sources[0]
        return _is_input(other, scope)

    def _standardises_input(self, node: Node, scope: Scope) -> bool:
        """Whether a node shifts an input by many times its spread, as a feature scaler may."""
        if not node.sources or not is_fp32(node.sources[0], scope):
            return False
        name, before = node.sources[0], scope.producer(node.sources[0])
        if before and before.op in ("Div", "Mul", "Sub") and scope.is_static(before.sources[1]):
            name = before.sources[0]
        if not _is_input(name, scope):
            return False
        if before and {before.op, node.op} in ({"Sub", "Div"}, {"Sub", "Mul"}):
            is_large = self._estimates.of(node.output, scope).is_large
            return is_large and scope.is_static(node.sources[1])
        is_pointwise = walk.is_plugin(node.proto) and node not in self._estimates.layers
        shifts = is_pointwise or node.op in ("Add", "BatchNormalization")
        terms = (scope.constant(n) for n in node.sources[1:] if shifts)
        return any(term is not None and term.min(initial=0) <= -LARGE for term in terms)

    def _is_correlation(self, node: Node, scope: Scope) -> bool:
        """Whether a node divides a sum of products, which is as large as a square, by norms."""
        if node.op != "Div" or self._kept.get(node) != reasons.SQUARES:
            return False
        total = scope.producer(node.sources[0])
        if not total or not total.op.startswith("Reduce"):
            return False
        return producer_op(total.sources[0], scope) == "Mul"

    def _combines_moments(self, layer: Node, scope: Scope) -> bool:
        """Whether a plugin computes one local moment, and gets the other as an operand."""
        if not walk.is_plugin(layer.proto):
            return False
        moments = [self._estimates.of(n, scope).moment for n in (layer.output, *layer.sources[1:])]
        return moments[0] > 0 and any(moments[1:]) and 2 in moments

    def _is_periodic(self, node: Node) -> bool:
        """The sine in Snake does not count: it is a small ripple on x."""
        return node.op in ops.PERIODIC and node.output not in self._site_tensors

    def _shifts_phase(self, node: Node, scope: Scope) -> bool:
        """Whether a node is the addition in sin(t * w + learnt), where t can be large."""
        live = (name for name in node.sources if not scope.is_static(name))
        return (
            main_op(node) in ("Add", "Identity", "Sub")
            and any(map(self._is_periodic, scope.readers(node.output)))
            and any(self._estimates.of(name, scope).is_raw for name in live)
        )

    def _undoes_exponential(self, node: Node, scope: Scope) -> bool:
        op, kinds = main_op(node), [e.exp for e in self._estimates.of_live_operands(node, scope)]
        if op == "Log":
            return any(kinds)
        if op == "Mul" and len(kinds) == 2 and Exp.OVERFLOWS in kinds:
            is_masked = any(_is_mask(name, scope) for name in node.sources)
            is_in_site = all(name in self._site_tensors for name in (node.output, *node.sources))
            return Exp.DIVIDED_BY_OVERFLOW in kinds or is_masked or is_in_site
        return op == "Div" and kinds == [Exp.OVERFLOWS] * 2

    def _subtracts_mean(self, node: Node, scope: Scope) -> bool:
        """Whether a node is x - mean before a square or a norm, or mean(x²) - mean(x)²."""
        live = self._estimates.of_live_operands(node, scope)
        adds = node.op in ("Add", "Sub") or walk.is_plugin(node.proto)
        if not adds or len(live) < 2 or not any(e.moment for e in live):
            return False
        if node.op and any(e.moment == 2 for e in live):
            return True
        if power(node, scope) == 2 and all(e.moment for e in live):  # a plugin that does both
            return True
        readers = scope.readers(node.output)
        onward = [r for r in readers if r.op in ops.DATA_MOVEMENT or main_op(r) == "Abs"]
        nearby = [node, *readers, *(last for r in onward for last in scope.readers(r.output))]
        subtracts = node.op != "Add" or any(e.is_raw and not e.moment for e in live)
        return subtracts and any(self._kept.get(n) == reasons.SQUARES for n in nearby)

    def _commit(self, found: dict[Node, str]) -> None:
        """Leaves out Casts, and nodes that only move 16-bit tensors, since they lose nothing."""
        rounded: set[str] = set()
        for node, scope in self._search.nodes:
            moves_rounded = node.op in ops.SELECTIONS and rounded.issuperset(operands(node, scope))
            if node in found and not (node.op == "Cast" or moves_rounded):
                self._kept.setdefault(node, found[node])
            if node not in self._kept and not scope.subgraphs(node):
                if moves_rounded or node.op != "Cast":
                    rounded.update(name for name in node.proto.output if is_fp32(name, scope))
