"""For each operator, the axes along which it treats every index alike and by itself.

As in an einsum, axes with one label correspond. An axis without a label is summed over, moved
along, or not known to be safe. An operator that is not listed has no such axes.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from trt_fancy.graph.ops import batchnorm
from trt_fancy.graph.ops.categories import POINTWISE
from trt_fancy.graph.ops.einsum import equation_of
from trt_fancy.graph.scope import Node
from trt_fancy.graph.shapes.rules import NotKnownError, argument
from trt_fancy.rows.values import SHARED, Value

Labels = list[Hashable | None]


@dataclass(frozen=True)
class Axes:
    inputs: dict[int, Labels]
    """The labels of each operand, by its position. An operand that is not here has none."""
    outputs: list[Labels]
    """The labels of each output. An output beyond this list has none."""


@dataclass(frozen=True)
class Use:
    """A node with its operands, where an absent one is None, and the rank of its first result."""

    node: Node
    operands: Sequence[Value | None]
    result_rank: int
    opset: int

    def rank(self, position: int = 0) -> int:
        value = self.operands[position] if position < len(self.operands) else None
        return value.rank if value else 0

    def given(self, key: str, default: Sequence[float] = ()) -> list[float]:
        """The numbers of an argument such as `axes`, which must not depend on the batch."""

        def shared(name: str) -> list[float]:
            value = self.operands[list(self.node.proto.input).index(name)]
            if not value or value.kind is not SHARED or (array := value.array()) is None:
                raise NotKnownError
            return array.ravel().tolist()

        return argument(self.node, key, self.opset, shared) or list(default)

    def axes(self, key: str, default: Sequence[int] = ()) -> list[int]:
        return [int(axis) % max(self.rank(), 1) for axis in self.given(key, default)]

    def without(self, axes: Sequence[int], position: int = 0) -> Labels:
        """An operand's labels, with none for `axes`. They count from the end, to broadcast."""
        rank = self.rank(position)
        return [None if axis in axes else axis - rank for axis in range(rank)]


Rule = Callable[[Use], Axes]
RULES: dict[str, Rule] = {}
SIZES = {
    **dict.fromkeys(("Expand", "Reshape"), "shape"),
    **{"AffineGrid": "size", "CastLike": "target_type", "ConstantOfShape": "input"},
    **{"Resize": "sizes", "Slice": "ends", "Tile": "repeats"},
}
"""The operands that only decide the size, or the type, of a result. They may count the rows."""


def _rule(operators: str) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators.split(), rule))
        return rule

    return add


def _all_but(use: Use, axes: Sequence[int]) -> Axes:
    """The axes of an operator that keeps the rank of its first operand, and works along `axes`."""
    return Axes({0: use.without(axes)}, [use.without(axes)] * len(use.node.proto.output))


def _first(rank: int) -> Labels:
    return [None if axis else 0 for axis in range(rank)]


@_rule(" ".join(POINTWISE))
@_rule("Bernoulli Dropout Expand RandomNormalLike RandomUniformLike Tile")
def _elementwise(use: Use) -> Axes:
    inputs = {position: use.without((), position) for position in range(len(use.operands))}
    return Axes(inputs, [list(range(-use.result_rank, 0))] * len(use.node.proto.output))


@_rule("DequantizeLinear QuantizeLinear")
def _quantiser(use: Use) -> Axes:
    return _all_but(use, use.axes("axis", [1]) if use.rank(1) > 1 else ())


@_rule(
    """AffineGrid AveragePool Col2Im Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool
    GlobalLpPool GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN MaxPool
    QLinearConv SpaceToDepth STFT"""
)
def _for_each_sample(use: Use) -> Axes:
    """MaxPool's second output, which holds indices into the whole batch, is left out."""
    return Axes({0: _first(use.rank())}, [_first(use.result_rank)])


@_rule("BatchNormalization")
def _batch_norm(use: Use) -> Axes:
    return Axes({}, []) if batchnorm.is_training(use.node) else _all_but(use, [1])


@_rule("Attention DeformConv GridSample RotaryEmbedding")
def _with_operands_for_each_sample(use: Use) -> Axes:
    """A mask of rank 4 and tables of rank 3 have a batch axis, and those of lower rank have not."""
    least = {"Attention": {3: 4}, "RotaryEmbedding": {1: 3, 2: 3}, "DeformConv": {1: 99, 3: 99}}
    ranks = least.get(use.node.op, {})
    places = (at for at in range(len(use.operands)) if use.rank(at) >= ranks.get(at, 1))
    return Axes({at: _first(use.rank(at)) for at in places}, [[0]] * len(use.node.proto.output))


@_rule("Hardmax LogSoftmax Softmax")
def _softmax(use: Use) -> Axes:
    if use.opset < 13:
        return _all_but(use, range(use.axes("axis", [1])[0], use.rank()))
    return _all_but(use, use.axes("axis", [-1]))


@_rule("CumProd CumSum LpNormalization Split TopK")
def _along_one_axis(use: Use) -> Axes:
    return _all_but(use, use.axes("axis", [0 if use.node.op == "Split" else -1]))


@_rule("DFT")
def _fourier(use: Use) -> Axes:
    return _all_but(use, [*use.axes("axis", [1 if use.opset < 20 else -2]), use.rank() - 1])


@_rule("MeanVarianceNormalization")
def _mean_variance(use: Use) -> Axes:
    return _all_but(use, use.axes("axes", [0, 2, 3]))


@_rule("Trilu")
def _triangle(use: Use) -> Axes:
    return _all_but(use, [use.rank() - 2, use.rank() - 1])


@_rule("LayerNormalization RMSNormalization")
def _layer_norm(use: Use) -> Axes:
    normalised = _all_but(use, range(use.axes("axis", [-1])[0], use.rank()))
    return Axes({**_elementwise(use).inputs, **normalised.inputs}, normalised.outputs)


@_rule("Concat")
def _concat(use: Use) -> Axes:
    labels = use.without(use.axes("axis"))
    return Axes(dict.fromkeys(range(len(use.operands)), labels), [labels])


@_rule("Slice")
def _slice(use: Use) -> Axes:
    """An axis that keeps its size under a step of 1 is whole."""
    axes = use.axes("axes", range(len(use.given("starts"))))
    steps = use.given("steps", [1] * len(axes))
    return _all_but(use, [axis for axis, step in zip(axes, steps, strict=True) if step != 1])


@_rule("Pad")
def _pad(use: Use) -> Axes:
    pads, axes = use.given("pads"), use.axes("axes", range(use.rank()))
    return _all_but(use, [axis for axis, pad in zip(axes * 2, pads, strict=True) if pad])


@_rule("Resize Upsample")
def _resize(use: Use) -> Axes:
    attributes, axes = use.node.attributes, use.axes("axes", range(use.rank()))
    is_exotic = attributes.get("coordinate_transformation_mode", b"").startswith(b"tf_")
    scales = use.given("scales", [1] * len(axes))
    if is_exotic or attributes.get("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        return _all_but(use, axes)
    return _all_but(use, [axis for axis, scale in zip(axes, scales, strict=True) if scale != 1])


@_rule(
    """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare"""
)
def _reduction(use: Use) -> Axes:
    attributes, is_arg = use.node.attributes, use.node.op.startswith("Arg")
    default = () if attributes.get("noop_with_empty_axes") else range(use.rank())
    labels = use.without(use.axes("axis", [0]) if is_arg else use.axes("axes", default))
    kept = labels if attributes.get("keepdims", 1) else [n for n in labels if n is not None]
    return Axes({0: labels}, [kept])


@_rule("Transpose")
def _transpose(use: Use) -> Axes:
    order = use.axes("perm", range(use.rank())[::-1])
    return Axes({0: list(range(use.rank()))}, [list(order)])


@_rule("MatMul MatMulInteger")
def _matmul(use: Use) -> Axes:
    def labels(rank: int, last: Labels) -> Labels:
        return [*range(2 - rank, 0), *last] if rank > 1 else [None]

    kept: Labels = [name for name, at in (("m", 0), ("n", 1)) if use.rank(at) > 1]
    inputs = {0: labels(use.rank(0), ["m", None]), 1: labels(use.rank(1), [None, "n"])}
    return Axes(inputs, [[*range(len(kept) - use.result_rank, 0), *kept]])


@_rule("Gemm")
def _gemm(use: Use) -> Axes:
    a: Labels = [None, -2] if use.node.attributes.get("transA") else [-2, None]
    b: Labels = [-1, None] if use.node.attributes.get("transB") else [None, -1]
    return Axes({0: a, 1: b, 2: use.without((), 2)}, [[-2, -1]])


@_rule("Einsum")
def _einsum(use: Use) -> Axes:
    def labels(term: str, rank: int) -> Labels:
        before, _, after = term.partition("...")
        every = [*before, *range(len(before) + len(after) - rank, 0), *after]
        return [label if every.count(label) == 1 else None for label in every]

    terms, result = equation_of(use.node)
    inputs = {at: labels(term, use.rank(at)) for at, term in enumerate(terms)}
    diagonals = {letter for term in terms for letter in term if term.count(letter) > 1}
    return Axes(inputs, [[None if n in diagonals else n for n in labels(result, use.result_rank)]])


@_rule("Gather")
def _gather(use: Use) -> Axes:
    (axis,) = use.axes("axis", [0])
    data, indices = use.without([axis]), list[Hashable | None](range(use.rank(1)))
    return Axes({0: data, 1: indices}, [[*data[:axis], *indices, *data[axis + 1 :]]])


@_rule("GatherElements")
def _gather_elements(use: Use) -> Axes:
    return Axes({0: use.without(use.axes("axis", [0])), 1: use.without(())}, [use.without(())])


def _indexed(use: Use, skipped: int) -> tuple[Labels, Labels]:
    """For GatherND and ScatterND: the labels of the data, and of the slices that are picked."""
    indices = use.operands[1]
    assert indices
    tail: Labels = list(range(skipped + indices.shapes[0][-1] - use.rank(), 0))
    data = [*range(skipped), *[None] * indices.shapes[0][-1], *tail]
    return data, [*range(indices.rank - 1), *tail]


@_rule("GatherND")
def _gather_nd(use: Use) -> Axes:
    data, picked = _indexed(use, use.node.attributes.get("batch_dims", 0))
    return Axes({0: data, 1: [*range(use.rank(1) - 1), None]}, [picked])


@_rule("ScatterND")
def _scatter_nd(use: Use) -> Axes:
    data, picked = _indexed(use, 0)
    return Axes({0: data, 2: picked}, [data])


@_rule("ScatterElements")
def _scatter_elements(use: Use) -> Axes:
    """An index that comes from the data could lie outside its row, and be written there."""
    if not use.operands[1] or use.operands[1].is_live:
        raise NotKnownError
    labels = use.without(use.axes("axis", [0]))
    return Axes(dict.fromkeys(range(3), labels), [labels])


@_rule("ReverseSequence")
def _reverse_sequence(use: Use) -> Axes:
    labels = use.without(use.axes("time_axis", [0]))
    return Axes({0: labels, 1: [labels[use.axes("batch_axis", [1])[0]]]}, [labels])


@_rule("OneHot")
def _one_hot(use: Use) -> Axes:
    axis, labels = use.node.attributes.get("axis", -1) % use.result_rank, use.without(())
    return Axes({0: labels}, [[*labels[:axis], None, *labels[axis:]]])


@_rule("GRU LSTM RNN")
def _recurrence(use: Use) -> Axes:
    if use.node.attributes.get("layout"):
        return Axes({at: _first(use.rank(at)) for at in (0, 4, 5, 6)}, [[0]] * 3)
    second: Labels = [None, 0, None]
    return Axes({0: second, 4: [0], 5: second, 6: second}, [[None, *second], second, second])
