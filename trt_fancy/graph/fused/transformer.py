"""ONNX Runtime's fused attention and embedding operators, decomposed into standard ones."""

import itertools
import math

from onnx import NodeProto, TensorProto

from trt_fancy.graph.fused.contrib import Decomposer, Fused, RankUnknown, layer_norm

_ATTENTION = {"num_heads": 0, "scale": 0.0, "mask_filter_value": -10000.0, "unidirectional": 0}
_DECODING = {"do_rotary": 0, "rotary_embedding_dim": 0, "past_present_share_buffer": 0}
_HEADS_FIRST = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])


def _positions(out: Decomposer, x: str) -> str:
    """0, 1, 2 and so on, along the second axis of `x`."""
    length = out.emit("Gather", out.emit("Shape", x), out.constant(1, int))
    return out.emit("Range", out.constant(0, int), length, out.constant(1, int))


def _reshaped(out: Decomposer, x: str, *sizes: int) -> str:
    return out.emit("Reshape", x, out.constant(sizes, int))


def _thirds(out: Decomposer, x: str, widths: list[int]) -> list[str]:
    """The parts of `x` for the query, the key and the value, along its last axis."""
    ends = [sum(widths[:count]) for count in range(4)]
    return [
        x and out.emit("Slice", x, *(out.constant([n], int) for n in (start, end, -1)))
        for start, end in itertools.pairwise(ends)
    ]


def _mask_bias(out: Decomposer, position: int, key: str) -> str:
    """What a mask adds to the scores. It holds 1 where a key counts, or each row's length."""
    mask, rank = out.emit("Cast", f"in{position}", to=TensorProto.INT64), out.rank(position)
    if rank == 1 and out.has_a_value_per_row(position):
        kept = out.emit("Less", _positions(out, key), _reshaped(out, mask, 0, 1, 1, 1))
    elif rank in (2, 3):
        axes = [0, 3] if rank == 2 else [0, 2, 3]
        kept = out.emit("Greater", out.lay_along(mask, axes, 4), out.constant(0, int))
    else:
        raise RankUnknown("Only a mask of rank 2 or 3, or a length for each row, is decomposed.")
    return out.to_type(
        out.emit("Where", kept, out.constant(0), out.constant(out.given["mask_filter_value"]))
    )


def _attend(out: Decomposer, parts: list[str], widths: list[int], biases: list[str]) -> list[str]:
    """`parts` are the query, key and value. `biases` are added to the scores."""
    heads = out.given["num_heads"]
    if heads < 1 or any(width < 1 or width % heads for width in widths):
        raise RankUnknown("Its widths are not known, or not multiples of num_heads.")
    query, key, value = (
        out.emit("Transpose", _reshaped(out, part, 0, 0, heads, width // heads), perm=order)
        for part, width, order in zip(parts, widths, _HEADS_FIRST, strict=True)
    )
    scale = out.given["scale"] or 1 / math.sqrt(widths[0] // heads)
    scores = out.emit("MatMul", out.emit("Mul", query, out.to_type(out.constant(scale))), key)
    mixed = out.emit("MatMul", out.emit("Softmax", out.sum(scores, *biases), axis=3), value)
    return [_reshaped(out, out.emit("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, widths[2])]


def _attention(
    out: Decomposer,
    x: str,
    weights: str,
    bias: str = "",
    mask: str = "",
    past: str = "",
    more: str = "",
) -> list[str]:
    widths = out.given["qkv_hidden_sizes"] or [out.sizes(1)[-1] // 3] * 3
    pairs = zip(_thirds(out, weights, widths), _thirds(out, bias, widths), strict=True)
    parts = [out.sum(out.emit("MatMul", x, weight), added) for weight, added in pairs]
    return _attend(out, parts, widths, [mask and _mask_bias(out, 3, x), more])


def _multi_head(
    out: Decomposer,
    query: str,
    key: str,
    value: str,
    bias: str = "",
    mask: str = "",
    more: str = "",
) -> list[str]:
    if any(out.rank(position) != 3 for position in range(3)):
        raise RankUnknown("Only a query, key and value of rank 3 are decomposed.")
    widths = [out.sizes(position)[2] for position in range(3)]
    parts = list(map(out.sum, (query, key, value), _thirds(out, bias, widths)))
    return _attend(out, parts, widths, [mask and _mask_bias(out, 4, key), more])


def _embed(out: Decomposer, *inputs: str) -> list[str]:
    ids, segments, words, places, kinds, gamma, beta, mask, positions = [*inputs, "", ""][:9]
    total = out.sum(
        out.emit("Gather", words, ids),
        out.emit("Gather", places, positions or _positions(out, ids)),
        segments and out.emit("Gather", kinds, segments),
    )
    marks = mask or out.emit("Sub", ids, ids)
    lengths = out.emit("ReduceSum", marks, axes=[1], keepdims=0)
    return [layer_norm(out, total, gamma, beta)[0], lengths, total]


def fused(node: NodeProto, opset: int) -> Fused | None:
    """Attention with a cache, a causal mask or rotary embeddings is left as it is."""
    if node.domain != "com.microsoft" or opset < 11:
        return None
    given = [position for position, name in enumerate(node.input) if name]
    if node.op_type == "EmbedLayerNormalization":
        complete = {0, 2, 3, 5, 6} <= set(given) and (1 in given) == (4 in given)
        return (
            Fused(_embed, {"epsilon": 1e-12, "mask_index_type": 1}, typed_by=2)
            if complete
            else None
        )
    decodes = any(a.i for a in node.attribute if a.name in ("unidirectional", *_DECODING))
    if decodes or len(node.output) > 1 or len(node.input) > 6:
        return None
    if node.op_type == "Attention" and 4 not in given:
        return Fused(_attention, {**_ATTENTION, **_DECODING, "qkv_hidden_sizes": None})
    if node.op_type == "MultiHeadAttention" and given[:3] == [0, 1, 2]:
        return Fused(_multi_head, _ATTENTION)
    return None
