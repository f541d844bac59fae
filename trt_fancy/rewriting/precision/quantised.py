"""Q/DQ patterns. TensorRT makes one INT8 or FP8 kernel of each, unless a Cast comes between.

From opset 19 on, a pattern takes the type of its scales. So all of it goes to FP16, or none of it.
"""

from collections import Counter

import numpy as np
from onnx import ModelProto, TensorProto

from trt_fancy.graph import walk
from trt_fancy.graph.dataflow import in_order, producer_op, reach
from trt_fancy.graph.naming import keep_name
from trt_fancy.graph.ops import categories as ops
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.precision.reasons import QUANTISED

OPSET = 19
QUANTISE, DEQUANTISE = "QuantizeLinear", "DequantizeLinear"

_SCALE_ERROR = 2.0**-8  # half a step of INT8, at its largest value


def has_patterns(model: ModelProto) -> bool:
    return any(walk.standard_op(node) == DEQUANTISE for node in walk.model_nodes(model))


def _bias_to_detach(node: Node, scope: Scope) -> np.ndarray | None:
    """The bias of a layer between a DQ and a Q, shaped to be added to the layer's result."""
    if node.op not in ops.LINEAR_LAYERS or len(node.sources) < 3:
        return None
    last = scope.sole_reader(node.output)
    while last and last.op in ("Clip", "Relu"):
        last = scope.sole_reader(last.output)
    if producer_op(node.sources[0], scope) != DEQUANTISE or not last or last.op != QUANTISE:
        return None
    bias, rank = scope.constant(node.sources[2]), scope.info(node.sources[1]).rank
    if bias is None or bias.dtype != np.float32 or bias.ndim != 1 or not rank:
        return None
    return bias.reshape(-1, *[1] * (rank - 2)) * np.float32(node.attributes.get("beta", 1))


def detach_biases(graph: Graph, forced: dict[Node, str]) -> None:
    """Moves the bias of each quantised layer into an Add, which joins its layer in `forced`.

    ONNX Runtime would quantise such a bias to INT32 in the layer's type, and overflow in FP16.
    """
    for node, scope in in_order(graph) if graph.opset >= OPSET else ():
        if (bias := _bias_to_detach(node, scope)) is not None:
            out, result = scope.after(node), node.output
            node.set_inputs(node.proto.input[:2])
            keep_name(node, scope)
            node.set_outputs([scope.new_name(f"{result}.product")])
            out.emit("Add", node.output, out.constant(bias, name=f"{result}.bias"), output=result)
            if node in forced:
                forced[scope.readers(node.output)[0]] = forced[node]
    graph.tidy()


def _scale_fits(node: Node, scope: Scope, half: str) -> bool:
    """BF16 is too coarse for any scale, and a scale that is computed at run time may be tiny."""
    scale = scope.constant(node.sources[1])
    is_pinned = TensorProto.FLOAT in map(node.attributes.get, ("output_dtype", "precision"))
    if half != "float16" or scope.opset < OPSET or scale is None or is_pinned:
        return False
    with np.errstate(over="ignore"):
        return bool(np.all(np.abs(scale.astype(np.float16) - scale) <= _SCALE_ERROR * abs(scale)))


def _pattern(dequantise: Node, scope: Scope) -> list[Node]:
    """A DQ node, the nodes that only move its result, such as a Transpose, and their consumers."""

    def consumers(node: Node) -> list[Node]:
        moves = ops.DATA_MOVEMENT if scope.is_static(node.output) else ops.RESHAPES | {"Transpose"}
        return scope.readers(node.output) if node is dequantise or node.op in moves else []

    return reach([dequantise], consumers)


def overflows_before_scaling(pattern: list[Node], scope: Scope, uses: Counter[Node]) -> bool:
    """Whether a pattern has a scale for each channel, and meets another in a matrix product.

    TensorRT-RTX stores the sums of such a product in the pattern's type before it scales them.
    """
    meets_another = any(node.op in ops.MATRIX_PRODUCTS and uses[node] > 1 for node in pattern)
    return meets_another and scope.info(pattern[0].sources[1]).count != 1


def keep_patterns(scope: Scope, half: str, kept: dict[Node, str]) -> set[str]:
    """Adds to `kept` the patterns that cannot be 16-bit, and those with a layer that is in it.

    Returns the dequantised weights of the other patterns, which must be produced in 16 bits.
    """
    for node in scope.nodes:
        if node.op == QUANTISE and not _scale_fits(node, scope, half):
            for member in filter(None, (node, scope.producer(node.sources[0]))):
                kept.setdefault(member, QUANTISED)
    patterns = [_pattern(node, scope) for node in scope.nodes if node.op == DEQUANTISE]
    uses = Counter(node for pattern in patterns for node in pattern)
    pending = [
        pattern
        for pattern in patterns
        if not _scale_fits(pattern[0], scope, half)
        or overflows_before_scaling(pattern, scope, uses)
    ]

    def has_fp32_layer(pattern: list[Node]) -> bool:
        layers = ops.PRODUCTS | ops.CONVOLUTIONS
        return pattern[0] in kept or any(node.op in layers and node in kept for node in pattern)

    while pending := pending or list(filter(has_fp32_layer, patterns)):
        patterns.remove(pattern := pending.pop())
        for node in pattern:
            kept.setdefault(node, QUANTISED)
    return {n.output for pattern in patterns for n in pattern if scope.is_static(n.output)}
