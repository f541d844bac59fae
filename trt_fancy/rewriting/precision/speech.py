"""Finds the predictions that a speech model adds up over time: its durations and its pitch.

An error in one step shifts all that follows it. So these rules, unlike the others, go back through
layers too. The predictors are a small part of such a model's work.
"""

import math
from collections.abc import Iterable

from trt_fancy.graph.dataflow import BackwardSearch, origin
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.ops.elementwise import COMPARISONS
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.data_sizes import SIZE_INPUTS
from trt_fancy.rewriting.lowering.signals.dft import gives_spectrum
from trt_fancy.rewriting.precision.operators import (
    factor,
    is_fp32,
    main_op,
    makes_integers,
    operands,
)

_LINEAR = (ops.SELECTIONS - {"TopK"}) | ops.ARITHMETIC | ops.TOTALS | {"Resize"}
_KEEPS_A_MASK = ops.VIEWS | ops.CASTS | ops.ROUNDINGS | {"Gather", "Slice", "Transpose"}
_MAX_RANK = 8
"""A tensor of up to this many values is taken for a shape, and not for a sentence."""
_Placed = list[tuple[Node, Scope]]


def _terms(node: Node, scope: Scope, _: str) -> list[str]:
    """A comparison ends the search, so a count of detections or of a mask's ones is no duration."""
    names = operands(node, scope) if main_op(node) in _LINEAR else []
    return [name for name in names if scope.dtype(name) != "bool"]


def _floats(node: Node, scope: Scope, _: str = "") -> list[str]:
    is_computed = node.op not in ops.SHAPE_READERS and not scope.subgraphs(node)
    return [name for name in node.sources if is_computed and is_fp32(name, scope)]


def _makers_of_terms(search: BackwardSearch, names: Iterable[str]) -> _Placed:
    return search.producers(search.upstream(filter(None, names), _terms))


def _with_all_upstream(search: BackwardSearch, last: _Placed) -> list[Node]:
    names = search.upstream((name for pair in last for name in _floats(*pair)), _floats)
    return [node for node, scope in (*last, *search.producers(names)) if _floats(node, scope)]


def _sums_tokens(placed: tuple[Node, Scope]) -> bool:
    node, scope = placed
    return node.op in ops.TOTALS and (scope.info(node.sources[0]).count or math.inf) > _MAX_RANK


def _mask_lengths(node: Node, scope: Scope) -> list[str]:
    """The n of `arange(frames) < n`, which stands for a size where the shapes are fixed."""
    if node.op not in COMPARISONS:
        return []
    known = (scope.info(name).count for name in node.sources if scope.is_static(name))
    return node.sources if any((count or math.inf) > _MAX_RANK for count in known) else []


def _is_probability(name: str, scope: Scope) -> bool:
    node = scope.producer(origin(name, scope, _KEEPS_A_MASK))
    if not node or main_op(node) not in ("Sigmoid", "Softmax"):
        return False
    return not node.sources[1:] and bool(factor(node, scope).max() <= 1)


def _rounds_durations(node: Node, scope: Scope) -> bool:
    """A token has one duration. Rounded features are quantised, and a rounded probability is a
    mask. Either may have a whole network before it."""
    if not makes_integers(node, scope):
        return False
    shape = scope.info(node.sources[0]).shape or ()
    axes = [size for size in shape[1:] if size != 1]
    has_features = len(axes) > 1 and any(isinstance(size, int) for size in axes)
    return not (has_features or _is_probability(node.sources[0], scope))


def duration_nodes(search: BackwardSearch) -> list[Node]:
    """What leads to rounded values that add up to a size, or to positions. In 16 bits, one
    duration of a sentence is likely to round the other way."""
    sizes = [node.input(i) for node, _ in search.nodes for i in SIZE_INPUTS.get(node.op, ())]
    positions = [node.output for node, _ in search.nodes if node.op == "CumSum"]
    sizes += [name for pair in search.nodes for name in _mask_lengths(*pair)]
    sums = filter(_sums_tokens, _makers_of_terms(search, [*sizes, *positions]))
    terms = _makers_of_terms(search, (node.sources[0] for node, _ in sums))
    return _with_all_upstream(search, [pair for pair in terms if _rounds_durations(*pair)])


def pitch_nodes(search: BackwardSearch) -> list[Node]:
    """What leads to the spectrum of a tone whose phase is a running sum. The tone has few
    frequencies, so rounding would decide the phases of all the other bins."""
    tones = {
        node
        for node, _ in search.nodes
        if node.op in ops.PERIODIC
        if any(maker.op == "CumSum" for maker, _ in _makers_of_terms(search, node.sources))
    }
    spectra = [pair for pair in search.nodes if tones and gives_spectrum(pair[0])]
    signals = (_with_all_upstream(search, [spectrum]) for spectrum in spectra)
    return [node for signal in signals if not tones.isdisjoint(signal) for node in signal]
