"""Keeps TensorRT-RTX from dropping the bias b of a product whose activation is multiplied:

    y = gelu(x W + b) * (x V + c)        y = relu(x W + b)^2        y = gelu(x W + b) * gain

In any precision, it fuses such a product with its bias and its ReLU or GELU, and the kernel for
that leaves b out. Two negations after the bias change no value, and keep the three apart.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import count

from onnx import ModelProto, NodeProto

from trt_fancy.engine.settings import BuildTarget
from trt_fancy.graph import walk
from trt_fancy.graph.calls import Definition, FunctionId, callee, check_expansion, is_own_call
from trt_fancy.graph.ops.categories import CASTS, MATRIX_PRODUCTS, SHAPE_READERS, VIEWS
from trt_fancy.graph.scope import Graph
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


_Paths = defaultdict[str, set[_Path]]


def _after(node: NodeProto, made: str, place: int, inputs: list[set[_Path]]) -> set[_Path]:
    """The paths of the node's output `made`, given those of its inputs."""
    op = walk.standard_op(node)
    if op in MATRIX_PRODUCTS and len(node.input) > 1:
        return {_Path(place, made if op == "Gemm" and any(node.input[2:]) else "")}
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


def _at_risk(model: ModelProto, enters: Callable[[NodeProto], bool]) -> set[Definition]:
    """The biased products whose activation is multiplied. It follows the calls that it `enters`."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    definitions: dict[str, Definition] = {}
    found, places = set[str](), count()

    def follow(
        nodes: Iterable[NodeProto], paths: _Paths, home: FunctionId | None, call: str
    ) -> None:
        for node in nodes:
            if functions and callee(node) in functions and enters(node):
                body = functions[callee(node)]
                inner = _Paths(
                    set, zip(body.input, map(paths.__getitem__, node.input), strict=False)
                )
                follow(
                    body.node, inner, callee(node), f"{call}{walk.node_name(node)}#{next(places)}/"
                )
                paths.update(zip(node.output, map(inner.__getitem__, body.output), strict=False))
                continue
            op, inputs = walk.standard_op(node), [paths[name] for name in node.input if name]
            if op not in _SAFE_READERS:
                for path in set().union(*inputs[2 if op == "Gemm" else 0 :]):  # C times beta
                    if path.activation and len(path.factors) >= _ACTIVATIONS[path.activation]:
                        found.add(path.biased)
            bodies = []
            for graph in walk.subgraphs(node):
                follow(graph.node, paths, home, call)
                bodies.append([paths[output.name] for output in graph.output])
            for back, name in enumerate(reversed(node.output), 1):
                given = [body[-back] for body in bodies if back <= len(body)]
                paths[name] = _after(node, call + node.output[0], next(places), given or inputs)
            if home and op in (*_SUMS, "Gemm"):
                definitions[call + node.output[0]] = home, node.output[0]
            paths.pop("", None)

    check_expansion(model, enters)
    follow(model.graph.node, _Paths(set), None, "")
    return {definitions.get(name, (None, name)) for name in found}


def shield_biases(graph: Graph, target: BuildTarget | None) -> int:
    """Returns the number of shields."""
    at_risk = _at_risk(graph.model, is_own_call)
    if not target and walk.plugin_nodes(graph.model):
        # A parser that cannot find a plugin inlines the plugin node's function too.
        at_risk |= _at_risk(graph.model, lambda node: True)
    return shield_definitions(graph, at_risk)
