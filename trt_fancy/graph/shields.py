"""A shield is two negations of a value. They change no bit, and keep TensorRT from joining the
node that makes the value with those that read it. Their doc_string marks them as ours.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Set
from itertools import pairwise
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper

from trt_fancy.graph import walk
from trt_fancy.graph.calls import FunctionId
from trt_fancy.graph.dtypes import onnx_type

Body = GraphProto | FunctionProto

_MARK = "trt_fancy.shield"


def _bodies(root: Body) -> Iterator[Body]:
    yield root
    for node in walk.all_nodes(root):
        yield from walk.subgraphs(node)


def negated_twice(source: str, target: str, namer: walk.Namer, dtype: str = "") -> list[NodeProto]:
    """Nodes that change no value, and that TensorRT-RTX does not optimise away."""
    steps: list[tuple[str, dict[str, Any]]] = [("Not" if dtype == "bool" else "Neg", {})] * 2
    if dtype in ("int8", "uint8"):  # TensorRT does no arithmetic on these
        casts = [("Cast", {"to": onnx_type(own)}) for own in ("float32", dtype)]
        steps = [casts[0], *steps, casts[1]]
    values = [source, *(namer(f"{target}.negated") for _ in steps[1:]), target]
    return [
        helper.make_node(op_type, [given], [made], namer(f"{target}.shield"), **attributes)
        for (op_type, attributes), (given, made) in zip(steps, pairwise(values), strict=True)
    ]


def shield(root: Body, names: Set[str], namer: walk.Namer, lasting: bool = False) -> None:
    """Shields the values of `names` that nodes make, in `root` and its subgraphs.

    A `lasting` shield has no mark, so it is never taken off.
    """
    for body in list(_bodies(root)):
        for index, node in reversed(list(enumerate(body.node))):
            if node.doc_string != _MARK and (name := next(iter(node.output), "")) in names:
                node.output[0] = namer(f"{name}.unshielded")
                for step in reversed(negated_twice(node.output[0], name, namer)):
                    step.doc_string = "" if lasting else _MARK
                    body.node.insert(index + 1, step)


def shield_in_file(
    model: ModelProto, names: Set[str], definitions: Mapping[str, tuple[FunctionId, str]]
) -> int:
    """Shields the values that have these `names` once the model's functions are opened, without
    opening them. `definitions` are an Inliner's. Returns the number of shields."""
    places: defaultdict[FunctionId | None, set[str]] = defaultdict(set)
    for name in names:
        home, own = definitions.get(name, (None, name))
        places[home].add(own)
    shield(model.graph, places[None], walk.Namer(model))
    for function in model.functions:
        if inner := places[function.domain, function.name, function.overload]:
            inputs = map(helper.make_empty_tensor_value_info, function.input)
            alone = ModelProto(graph=GraphProto(node=function.node, input=inputs))
            shield(function, inner, walk.Namer(alone))
    return sum(map(len, places.values()))


def _unshield(body: Body) -> None:
    if not any(node.doc_string == _MARK for node in body.node):
        return
    uses = Counter(name for node in body.node for name in walk.reads(node))
    uses.update(value if isinstance(value, str) else value.name for value in body.output)
    marked = {
        node.input[0]: node
        for node in body.node
        if node.doc_string == _MARK and walk.standard_op(node) == "Neg" and uses[node.input[0]] == 1
    }
    gone: set[str] = set()
    for node in body.node:
        first = marked.get(next(iter(node.output), "")) if node.doc_string != _MARK else None
        if first and (second := marked.get(first.output[0])):
            gone.update((first.input[0], second.input[0]))
            node.output[0] = second.output[0]
    for index, node in reversed(list(enumerate(body.node))):
        if not gone.isdisjoint(node.input):
            del body.node[index]
    walk.drop_named(body.value_info, gone)


def remove_shields(model: ModelProto) -> None:
    """Gives back the nodes as they were. A shield stays if something reads a value inside it."""
    for root in (model.graph, *model.functions):
        for body in list(_bodies(root)):
            _unshield(body)
