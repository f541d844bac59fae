"""Keeps TensorRT-RTX from dropping the bias b of a product whose activation is multiplied:

    y = gelu(x W + b) * (x V + c)        y = relu(x W + b)^2        y = gelu(x W + b) * gain

In any precision, it joins such a product with its bias and its ReLU or GELU, and the kernel for
that leaves b out. Two negations after the bias change no value, and keep the three apart.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import count

from onnx import GraphProto, ModelProto, NodeProto

from trt_fancy.graph import walk
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shields import shield, shield_in_file

_PRODUCTS = ("MatMul", "Gemm", "Einsum")
_SUMS = ("Add", "Sub", "Sum")
_FACTORS = ("Mul", "Div", "Pow")
VIEWS = ("Identity", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_MOVES = (*VIEWS, "Slice", "Split", "Transpose", "Cast", "CastLike")
_SAFE_READERS = (*_SUMS, *_MOVES, "MatMul", "Conv", "QuantizeLinear", "Shape", "Size")
"""Any other may be imported as a multiplication, as PRelu and HardSigmoid are."""
_ENDS = ("", "Conv", "QuantizeLinear", "Shape", "Size", "LayerNormalization", "Softmax", "Sigmoid")
"""Any other may be optimised away, as an Expand or a Pad that changes nothing is."""
_OWN_FACTORS = {"Relu": 0, "Gelu": 0, "Erf": 2, "Tanh": 2}
"""The node at the heart of each spelling. A spelled GELU goes on with two factors: x and a half."""
_NEAREST = 8
"""How many branches a value keeps. A residual stream would gather those of every layer."""


@dataclass(frozen=True, order=True)
class _Branch:
    """One way in which a value follows from a product."""

    product: int
    """Its place in the model."""
    biased: str = ""
    """The value that first holds the product's bias."""
    heart: str = ""
    factors: tuple[str, ...] = ()
    """Up to two multiplications on the way, but for those that lead to the heart."""


def _after(node: NodeProto, place: int, inputs: list[set[_Branch]]) -> set[_Branch]:
    op, made = walk.standard_op(node), node.output[0]
    if op in _PRODUCTS and len(node.input) > 1:
        return {_Branch(place, made if op == "Gemm" and any(node.input[2:]) else "")}
    if op in _ENDS:
        return set()
    before = sorted(set().union(*inputs[: 1 if op == "CastLike" else None]))[-_NEAREST:]
    if op in _OWN_FACTORS:
        return {_Branch(b.product, b.biased, op) for b in before if b.biased and not b.heart}
    after = set()
    for own in before:
        if op in _SUMS and not own.biased:
            foreign = any(all(b.product != own.product for b in term) for term in inputs)
            after.add(_Branch(own.product, made if foreign else ""))
        else:
            factors = {name for b in before if b.biased == own.biased for name in b.factors}
            factors |= {made} if op in _FACTORS else set()
            after.add(replace(own, factors=tuple(sorted(factors)[:2])))
    return after


def _at_risk(model: ModelProto) -> set[str]:
    branches: defaultdict[str, set[_Branch]] = defaultdict(set)
    found: set[str] = set()
    places = count()

    def follow(graph: GraphProto) -> list[set[_Branch]]:
        for node in graph.node:
            op, inputs = walk.standard_op(node), [branches[name] for name in node.input if name]
            if op not in _SAFE_READERS:
                for own in set().union(*inputs[2 if op == "Gemm" else 0 :]):  # C times beta
                    if own.heart and len(own.factors) >= _OWN_FACTORS[own.heart]:
                        found.add(own.biased)
            bodies = [follow(inner) for inner in walk.subgraphs(node)]
            for back, name in enumerate(reversed(node.output), 1):
                given = [body[-back] for body in bodies if back <= len(body)]
                branches[name] = _after(node, next(places), given or inputs)
        return [branches[output.name] for output in graph.output]

    follow(model.graph)
    return found


def shield_biases(model: ModelProto) -> None:
    """For a model whose own functions are open, and whose plugin nodes will be plugins."""
    if at_risk := _at_risk(model):
        shield(model.graph, at_risk, walk.Namer(model))


def shield_biases_in_file(model: ModelProto) -> int:
    """For a model that any parser may get, with or without the plugins. Functions stay closed.

    Returns the number of shields.
    """
    graph = GraphProto(node=model.graph.node, input=model.graph.input, output=model.graph.output)
    opened = ModelProto(graph=graph, functions=model.functions)
    definitions = Inliner(Graph(opened)).definitions
    at_risk = _at_risk(opened)
    # The parser opens a plugin node's function too, where it cannot find the plugin.
    definitions |= Inliner(Graph(opened), walk.is_plugin).definitions
    return shield_in_file(model, at_risk | _at_risk(opened), definitions)
