"""The table of lowering rules, and the pass that applies it."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from onnx import NodeProto

from trt_fancy.graph import walk
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.lowering import (
    batch_statistics,
    data_sizes,
    masks,
    narrow_integers,
    one_dimensional,
    pooling,
    quantisers,
    repeats,
    resizing,
    sampling,
    sequences,
    sorting,
)
from trt_fancy.rewriting.lowering import quantised_layers as layers
from trt_fancy.rewriting.lowering.derived import Declined
from trt_fancy.rewriting.lowering.signals import dft, overlap, scatter, stft
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.ops.fields import NAMESPACE
from trt_fancy_plugins.trt.flavour import flavour


@dataclass(frozen=True)
class Rule:
    """Replaces nodes of some operators with others that give the same values.

    name: what it does, for the note, such as "DFT as matrix products".
    operators: the types of the nodes that it is offered, which are ONNX's or ONNX Runtime's own.
    apply: edits the scope. It returns False, with no edit, for a node that TensorRT takes as it is.
    is_for_rtx_only: full TensorRT takes these nodes.
    """

    name: str
    operators: Collection[str]
    apply: Callable[[Node, Scope], bool]
    is_for_rtx_only: bool = False


_RTX = True
WIDEN = Rule("UINT8 and 16-bit integers as INT32", narrow_integers.OPERATORS, narrow_integers.widen)
RULES = [
    Rule("fused integer products in FP32, not INT8", layers.FUSED, layers.fused_product),
    Rule("ONNX Runtime's QLinear operators in floats", layers.QLINEAR, layers.between_quantisers),
    Rule("QGemm in FP32, not INT8", {"QGemm"}, layers.gemm),
    Rule("QLinear products in FP32, not INT8", layers.QUANTISED, layers.quantised_product),
    Rule("integer products in FP32, not INT8", layers.INTEGER, layers.integer_product),
    Rule("DynamicQuantizeLinear in floats", {"DynamicQuantizeLinear"}, quantisers.by_range),
    Rule(
        "unsigned or asymmetric QuantizeLinear in floats", {"QuantizeLinear"}, quantisers.quantise
    ),
    Rule("DequantizeLinear in floats", {"DequantizeLinear"}, quantisers.dequantise),
    Rule("INT8 constants as INT32", {"Cast", "Gather"}, narrow_integers.widen_table),
    WIDEN,
    Rule("SequenceLength as a size", {"SequenceLength"}, sequences.measure_sequence),
    Rule("SequenceAt as the tensor itself", {"SequenceAt"}, sequences.take_element),
    Rule("ConcatFromSequence as Concat", {"ConcatFromSequence"}, sequences.join_elements),
    Rule("repeat_interleave's loop as Gather", {"ConcatFromSequence"}, repeats.as_gather),
    Rule("Compress as NonZero and Gather", {"Compress"}, masks.compress_by_indices),
    Rule("NonZero of a constant, folded", {"NonZero"}, masks.fold_nonzero, _RTX),
    Rule("repeated NonZero, shared", {"NonZero"}, masks.share_nonzero, _RTX),
    Rule("masked assignment as Where", {"NonZero"}, masks.compute_every_row, _RTX),
    Rule("NonZero as a running count", {"NonZero"}, masks.count_nonzero, _RTX),
    Rule("long TopK in rounds", {"TopK"}, sorting.take_in_rounds),
    Rule("vector as a row", one_dimensional.ALONG_A_ROW, one_dimensional.vector_as_row),
    Rule("size from the data, computed on the GPU", data_sizes.SIZE_INPUTS, data_sizes.on_device),
    Rule(
        "size from a running sum, picked on the GPU",
        data_sizes.SIZE_INPUTS,
        data_sizes.pick_on_device,
    ),
    Rule("bound on a length from the data", {"Range"}, data_sizes.bound_range),
    Rule("zeros added to a Conv, dropped", {"Add"}, one_dimensional.drop_zeros, _RTX),
    Rule("Resize by sizes", {"Resize"}, one_dimensional.resize_by_sizes, _RTX),
    Rule("1-D Resize as 2-D", {"Resize"}, one_dimensional.resize_as_image, _RTX),
    Rule("MelWeightMatrix as a constant", {"MelWeightMatrix"}, stft.fold_mel_matrix),
    Rule("STFT with its arguments folded", {"STFT"}, stft.fold_arguments),
    Rule("phase of a real, negative bin as pi", {"Greater"}, stft.settle_real_phases),
    Rule("STFT as frames and a DFT", {"STFT"}, stft.as_frames),
    Rule("DFT as matrix products", {"DFT"}, dft.as_products),
    Rule("Col2Im as shifted sums", {"Col2Im"}, overlap.col2im_as_sums),
    Rule("ScatterND with a reduction", {"ScatterND"}, scatter.lower_nd),
    Rule("ScatterElements with a reduction", {"ScatterElements"}, scatter.lower_elements, _RTX),
    Rule("AffineGrid as products and sums", {"AffineGrid"}, sampling.affine_grid),
    Rule("DeformConv as GridSample and Conv", {"DeformConv"}, sampling.deform_conv, _RTX),
    Rule("DeformConv as GridSample and Conv", {"DeformConv"}, sampling.unevenly_padded_deform_conv),
    Rule("antialiased Resize as weighted sums", {"Resize"}, resizing.antialiased_resize),
    Rule("MaxPool's indices as comparisons", {"MaxPool"}, pooling.max_pool_indices),
    Rule("MaxUnpool as a scatter", {"MaxUnpool"}, pooling.max_unpool),
    Rule(
        "batch norm in training mode as its moments",
        {"BatchNormalization"},
        batch_statistics.as_moments,
    ),
]
"""A rule sees the nodes that those before it have made."""
_ALSO_IN_ONNX_RUNTIME = {
    *layers.FUSED,
    *layers.QLINEAR,
    "QGemm",
    "QuantizeLinear",
    "DequantizeLinear",
}


@dataclass
class Lowered:
    """applied: how many nodes each rule replaced. declined: the reason, by the node's name."""

    applied: Counter[str] = field(default_factory=Counter)
    declined: dict[str, str] = field(default_factory=dict)


def is_needed_here(rule: Rule) -> bool:
    """Whether the installed TensorRT needs the rule. If there is none, any might."""
    try:
        return not rule.is_for_rtx_only or flavour().is_rtx
    except FancyError:
        return True


def _operator(node: NodeProto) -> str:
    """The node's type, or "" if its domain may give that name another meaning."""
    is_known = node.domain == "com.microsoft" and node.op_type in _ALSO_IN_ONNX_RUNTIME
    return node.op_type if is_known else walk.standard_op(node)


def _apply(rule: Rule, graph: Graph, result: Lowered) -> None:
    for scope in graph.walk():
        for node in scope.nodes:
            if _operator(node.proto) in rule.operators and scope.contains(node):
                try:
                    if rule.apply(node, scope):
                        result.applied[rule.name] += 1
                except Declined as reason:
                    result.declined[node.name] = str(reason)
    graph.tidy()


def _operators(graph: Graph) -> set[str]:
    return set(map(_operator, walk.all_nodes(graph.proto)))


def _lower(graph: Graph, is_needed: Callable[[Rule], bool]) -> Lowered:
    result, present = Lowered(), _operators(graph)
    for rule in RULES:
        if not present.isdisjoint(rule.operators) and is_needed(rule):
            _apply(rule, graph, result)
            present = _operators(graph) if rule.name in result.applied else present
    return result


def lower(graph: Graph, is_needed: Callable[[Rule], bool] = is_needed_here) -> Lowered:
    """Local functions are inlined only if a rule applies once they are."""
    if all(function.domain == NAMESPACE for function in graph.model.functions):
        return _lower(graph, is_needed)
    Inliner(inlined := Graph(walk.copy_of(graph.model)))
    if (result := _lower(inlined, is_needed)).applied:
        graph.reload(inlined.model)
    return result
