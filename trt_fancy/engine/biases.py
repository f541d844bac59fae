"""Keeps TensorRT-RTX from dropping the bias b of a product whose activation is multiplied:

    y = gelu(x W + b) * (x V + c)        y = relu(x W + b)^2        y = gelu(x W + b) * gain

In any precision, it joins such a product with its bias and its ReLU or GELU, and the kernel for
that leaves b out. Two negations after the bias change no value, and keep the three apart.
"""

from dataclasses import dataclass, replace

from onnx import ModelProto, NodeProto, helper

from trt_fancy.graph import walk

_PRODUCTS = ("MatMul", "Gemm", "Einsum")
_SUMS = ("Add", "Sub", "Sum")
_FACTORS = ("Mul", "Div", "Pow")
_VIEWS = ("Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_MOVES = (*_VIEWS, "Slice", "Split", "Transpose", "Cast")
_SAFE_READERS = (*_SUMS, *_MOVES, "MatMul", "Gemm", "Conv", "QuantizeLinear")
"""Any other may be imported as a multiplication, as PRelu and HardSigmoid are."""
_OWN_FACTORS = {"Relu": 0, "Gelu": 0, "Erf": 2, "Tanh": 2}
"""The node at the heart of each spelling. A spelled GELU goes on with two factors: x and a half."""


@dataclass(frozen=True)
class _Branch:
    """A value that follows element by element from a product."""

    biased: str | None = None
    """The value that first holds the product's bias."""
    heart: str | None = None
    factors: frozenset[str] = frozenset()
    """The multiplications on the way, but for those that lead to the heart."""


def _after(node: NodeProto, before: list[_Branch]) -> _Branch | None:
    op, made = walk.standard_op(node), node.output[0]
    if op in _PRODUCTS:
        return _Branch(made if op == "Gemm" and any(node.input[2:]) else None)
    if not before:
        return None
    branch = max(before, key=lambda own: (bool(own.heart), bool(own.biased)))
    factors = frozenset[str]().union(*(b.factors for b in before if b.biased == branch.biased))
    if op in _OWN_FACTORS:
        return _Branch(branch.biased, op) if branch.biased and not branch.heart else None
    if op in _FACTORS:
        return replace(branch, factors=factors | {made})
    if op in _SUMS and not branch.biased and len(before) < len(node.input):
        return _Branch(made)
    return replace(branch, factors=factors) if op in _SUMS or op in _MOVES else None


def _at_risk(model: ModelProto) -> set[str]:
    branches: dict[str, _Branch] = {}
    found = set()
    for node in walk.all_nodes(model.graph):
        before = [branches[name] for name in node.input if name in branches]
        if walk.standard_op(node) not in _SAFE_READERS:
            found |= {
                own.biased
                for own in before
                if own.biased and own.heart and len(own.factors) >= _OWN_FACTORS[own.heart]
            }
        if after := _after(node, before):
            branches |= dict.fromkeys(node.output, after)
    return found


def shield_biases(model: ModelProto) -> None:
    if not (at_risk := _at_risk(model)):
        return
    namer = walk.Namer(model)
    for graph in walk.all_graphs(model.graph):
        for index, node in reversed(list(enumerate(graph.node))):
            if walk.standard_op(node) in (*_SUMS, "Gemm") and (name := node.output[0]) in at_risk:
                node.output[0], negated = namer(f"{name}.biased"), namer(f"{name}.negated")
                for source, made in ((negated, name), (node.output[0], negated)):
                    step = helper.make_node("Neg", [source], [made], namer(f"{name}.shield"))
                    graph.node.insert(index + 1, step)
