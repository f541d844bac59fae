"""Q/DQ patterns. TensorRT makes one INT8 or FP8 kernel of each, unless a Cast comes between.

From opset 19 on, a pattern takes the type of its scales. So it goes to FP16 as a whole, or stays.
"""

from collections import Counter

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.precision import operators as ops

QUANTISED = "Q/DQ pattern"
OPSET = 19
QUANTISE, DEQUANTISE = "QuantizeLinear", "DequantizeLinear"

_LAYERS = ops.PRODUCTS | {"ConvTranspose"}
_VIEWS = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_SCALE_ERROR = 2.0**-8  # half a step of INT8, at its largest value


def has_patterns(model: ModelProto) -> bool:
    return any(walk.standard_op(node) == DEQUANTISE for node in walk.model_nodes(model))


def _bias_to_detach(node: Node, scope: Scope) -> np.ndarray | None:
    """That of a layer between a DQ and a Q, shaped to be added to its result."""
    if node.op not in ("Conv", "ConvTranspose", "Gemm") or len(node.sources) < 3:
        return None
    source, last = scope.producer(node.sources[0]), scope.sole_reader(node.output)
    while last and last.op in ("Clip", "Relu"):
        last = scope.sole_reader(last.output)
    if not (source and source.op == DEQUANTISE and last and last.op == QUANTISE):
        return None
    bias, rank = scope.constant(node.sources[2]), scope.info(node.sources[1]).rank
    if bias is None or bias.dtype != np.float32 or bias.ndim != 1 or not rank:
        return None
    return bias.reshape(-1, *[1] * (rank - 2)) * np.float32(node.attributes.get("beta", 1))


def detach_biases(model: ModelProto, asked: set[str]) -> None:
    """Gives each an Add of its own, which is held with its layer if that is in `asked`.

    ONNX Runtime would quantise such a bias to INT32 in the layer's type, and overflow in FP16.
    """
    if walk.opset_of(model) < OPSET or not has_patterns(model):
        return
    namer, loose = walk.Namer(model), set[str]()
    for scope in Graph(model).walk():
        made: list[NodeProto] = []
        for node in scope.nodes:
            made.append(node.proto)
            if (bias := _bias_to_detach(node, scope)) is not None:
                product, name = namer(f"{node.output}.product"), namer(f"{node.output}.bias")
                scope.proto.initializer.append(numpy_helper.from_array(bias, name))
                made.append(helper.make_node("Add", [product, name], [node.output], namer(name)))
                loose.add(node.proto.input.pop())
                node.proto.output[0] = product
                if node.output in asked:
                    asked.add(product)
        walk.replace_nodes(scope.proto, made)
        walk.prune(scope.proto, loose)


def _can_narrow(node: Node, scope: Scope, low: str) -> bool:
    """BF16 is too coarse for a scale, and one that is computed at run time may be tiny."""
    scale = scope.constant(node.sources[1])
    is_pinned = TensorProto.FLOAT in map(node.attributes.get, ("output_dtype", "precision"))
    if low != "float16" or scope.opset < OPSET or scale is None or is_pinned:
        return False
    with np.errstate(over="ignore"):
        return bool(np.all(np.abs(scale.astype(np.float16) - scale) <= _SCALE_ERROR * abs(scale)))


def _pattern(dequantise: Node, scope: Scope) -> list[Node]:
    """The node, the moves of its result, such as a Transpose of weights, and their readers."""
    members = [dequantise]
    for member in members:
        moves = ops.MOVES if scope.is_static(member.output) else _VIEWS
        if member is dequantise or member.op in moves:
            members += [r for r in scope.readers(member.output) if r not in members]
    return members


def _overflows(members: list[Node], scope: Scope, operands: Counter[Node]) -> bool:
    """Whether it has a scale for each channel, and meets another pattern in a matrix product.

    TensorRT-RTX stores the sums of such a product in the pattern's type before it scales them.
    """
    products = (m for m in members if m.op in ops.PRODUCTS - {"Conv"} and operands[m] > 1)
    return scope.info(members[0].sources[1]).count != 1 and next(products, None) is not None


def hold_patterns(scope: Scope, low: str, held: dict[tuple[Scope, int], str]) -> set[str]:
    """Adds to `held`. Returns the quantised weights, which change type where they are made."""
    for node in scope.nodes:
        if node.op == QUANTISE and not _can_narrow(node, scope, low):
            for member in filter(None, (node, scope.producer(node.sources[0]))):
                held.setdefault((scope, member.index), QUANTISED)
    patterns = [_pattern(node, scope) for node in scope.nodes if node.op == DEQUANTISE]
    operands = Counter(member for members in patterns for member in members)
    stuck = [
        members
        for members in patterns
        if not _can_narrow(members[0], scope, low) or _overflows(members, scope, operands)
    ]

    def has_held_layer(members: list[Node]) -> bool:
        layers = (m for m in members if m is members[0] or m.op in _LAYERS)
        return any((scope, layer.index) in held for layer in layers)

    while stuck := stuck or list(filter(has_held_layer, patterns)):
        members = stuck.pop()
        patterns.remove(members)
        for member in members:
            held.setdefault((scope, member.index), QUANTISED)
    return {m.output for members in patterns for m in members if scope.is_static(m.output)}
