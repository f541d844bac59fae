"""Keeps TensorRT-RTX from dropping the bias b of a product whose activation is multiplied:

    y = gelu(x W + b) * (x V + c)        y = relu(x W + b)^2        y = gelu(x W + b) * gain

In any precision, it fuses such a product with its bias and its ReLU or GELU, and the kernel for
that leaves b out. Two negations after the bias change no value, and keep the three apart.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

from onnx import GraphProto, ModelProto, NodeProto

from trt_fancy.engine.settings import BuildTarget
from trt_fancy.graph import walk
from trt_fancy.graph.calls import Definition, is_own_call
from trt_fancy.graph.dataflow import ForwardAnalysis
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.ops.categories import CASTS, MATRIX_PRODUCTS, SHAPE_READERS, VIEWS
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.graph.shields import shield_definitions

_SUMS = ("Add", "Sub", "Sum")
_FACTORS = ("Mul", "Div", "Pow")
_MOVES = (*VIEWS, *CASTS, "Slice", "Split", "Transpose")
_SAFE_READERS = (*_SUMS, *_MOVES, *SHAPE_READERS, "MatMul", "Conv", "QuantizeLinear")
"""Any other operator may be imported as a multiplication, as PRelu and HardSigmoid are."""
_STOPS = ("", "Conv", *SHAPE_READERS, "QuantizeLinear", "LayerNormalization", "Softmax", "Sigmoid")
"""No fusion crosses these. Others may be optimised away, as an Expand that changes nothing is."""
_ACTIVATIONS = {"Relu": 0, "Gelu": 0, "Erf": 2, "Tanh": 2}
"""The main node of each activation, and how many multiplications after it are still part of the
activation. In a decomposed GELU those are by x and by a half."""
_NEAREST = 8
"""How many paths a tensor keeps. A residual stream would gather those of every layer."""


@dataclass(frozen=True, order=True)
class _Path:
    """One way in which a tensor derives from a matrix product."""

    product: int
    """The product's position in the model."""
    biased: str = ""
    """The first tensor that includes the product's bias."""
    activation: str = ""
    factors: tuple[str, ...] = ()
    """Up to two multiplications on the way. The activation's main node resets them."""


def _after(node: Node, place: int, inputs: list[set[_Path]]) -> set[_Path]:
    """The paths of the node's outputs, given those of its inputs."""
    op, made = node.op, node.output
    if op in MATRIX_PRODUCTS and node.input(1):
        return {_Path(place, made if op == "Gemm" and node.input(2) else "")}
    if op in _STOPS:
        return set()
    before = sorted(set().union(*inputs[: 1 if op == "CastLike" else None]))[-_NEAREST:]
    if op in _ACTIVATIONS:
        return {_Path(b.product, b.biased, op) for b in before if b.biased and not b.activation}
    after = set()
    for path in before:
        if op in _SUMS and not path.biased:
            foreign = any(all(b.product != path.product for b in term) for term in inputs)
            after.add(_Path(path.product, made if foreign else ""))
        else:
            factors = {name for b in before if b.biased == path.biased for name in b.factors}
            factors |= {made} if op in _FACTORS else set()
            after.add(replace(path, factors=tuple(sorted(factors)[:2])))
    return after


class _Products(ForwardAnalysis[set[_Path]]):
    """`at_risk` has the biased products whose activation is multiplied."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.at_risk, self._places = set[str](), count()
        self.run(graph)

    def join(self, earlier: set[_Path] | None, result: set[_Path] | None) -> set[_Path]:
        return (earlier or set()) | (result or set())

    def visit(self, node: Node, scope: Scope) -> None:
        inputs = [self.facts.get(name, set()) for name in node.proto.input if name]
        if node.op not in _SAFE_READERS:
            for path in set().union(*inputs[2 if node.op == "Gemm" else 0 :]):  # C times beta
                if path.activation and len(path.factors) >= _ACTIVATIONS[path.activation]:
                    self.at_risk.add(path.biased)
        paths = set() if scope.subgraphs(node) else _after(node, next(self._places), inputs)
        self.facts.update(dict.fromkeys(node.proto.output, paths))


def _at_risk(model: ModelProto, opened: Callable[[NodeProto], bool]) -> set[Definition]:
    """Looks at a copy without weights, in which the `opened` calls are inlined."""
    body = GraphProto(node=model.graph.node, output=model.graph.output)
    graph = Graph(ModelProto(graph=body, functions=model.functions))
    definitions = Inliner(graph, opened).definitions
    return {definitions.get(name, (None, name)) for name in _Products(graph).at_risk}


def shield_biases(graph: Graph, target: BuildTarget | None) -> int:
    """Returns the number of shields. For a build, local functions have been inlined already."""
    if not any(node.op_type in MATRIX_PRODUCTS for node in walk.model_nodes(graph.model)):
        return 0
    if target or not graph.model.functions:
        return shield_definitions(graph, {(None, name) for name in _Products(graph).at_risk})
    # A parser that cannot find a plugin inlines the plugin node's function too.
    at_risk = _at_risk(graph.model, is_own_call) | _at_risk(graph.model, lambda node: True)
    return shield_definitions(graph, at_risk)
