"""A shield is two negations of a tensor. They change no bit, and keep TensorRT from fusing the
tensor's producer with its consumers. Their doc_string marks them, so they can be removed again.
"""

from collections import defaultdict
from collections.abc import Iterator, Set
from contextlib import contextmanager

from onnx import FunctionProto, GraphProto, ModelProto, helper

from trt_fancy.graph import walk
from trt_fancy.graph.builder import NodeBuilder
from trt_fancy.graph.calls import Definition, FunctionId
from trt_fancy.graph.scope import Graph, Node, Scope

_MARK = "trt_fancy.shield"


@contextmanager
def _editing(function: FunctionProto) -> Iterator[Graph]:
    """Gives the function's body as a graph, and writes the edits back."""
    body = GraphProto(node=function.node, value_info=function.value_info)
    body.input.extend(map(helper.make_empty_tensor_value_info, function.input))
    body.output.extend(map(helper.make_empty_tensor_value_info, function.output))
    yield (graph := Graph(ModelProto(graph=body, opset_import=function.opset_import)))
    del function.node[:], function.value_info[:]
    function.node.extend(graph.save().graph.node)
    function.value_info.extend(graph.proto.value_info)


def negate_twice(out: NodeBuilder, tensor: str, dtype: str = "", output: str = "") -> str:
    """Copies `tensor` through nodes that TensorRT-RTX does not optimise away."""
    if dtype in ("int8", "uint8"):  # TensorRT does no arithmetic on these
        return out.cast(negate_twice(out, out.cast(tensor, "float32")), dtype, output)
    op_type = "Not" if dtype == "bool" else "Neg"
    return out.emit(op_type, out.emit(op_type, tensor), output=output)


def add_shields(root: Scope, names: Set[str], lasting: bool = False) -> None:
    """Shields each of `names` that is a node's first output, in `root` or in its subgraphs.

    A `lasting` shield has no mark, so `strip_shields` leaves it.
    """
    for scope in root.walk():
        for node in list(scope.current_nodes()):
            if (name := node.output) in names and node.proto.doc_string != _MARK:
                node.set_outputs([root.new_name(f"{name}.unshielded"), *node.proto.output[1:]])
                negate_twice(scope.after(node), node.output, output=name)
                (first,) = scope.readers(node.output)
                for negation in () if lasting else (first, *scope.readers(first.output)):
                    negation.proto.doc_string = _MARK
    root.tidy()


def shield_definitions(graph: Graph, tensors: Set[Definition]) -> int:
    """Shields each tensor in the graph or function that defines it. Returns their number."""
    places: defaultdict[FunctionId | None, set[str]] = defaultdict(set)
    for home, name in tensors:
        places[home].add(name)
    add_shields(graph, places[None])
    for function in graph.model.functions:
        if local_names := places[function.domain, function.name, function.overload]:
            with _editing(function) as body:
                add_shields(body, local_names)
    return len(tensors)


def _marked_negation(scope: Scope, tensor: str) -> Node | None:
    reader = scope.sole_reader(tensor)
    return reader if reader and reader.op == "Neg" and reader.proto.doc_string == _MARK else None


def strip_shields(graph: Graph) -> None:
    """Removes the marked shields, also in functions. One stays if a tensor inside it is read."""
    for scope in graph.walk():
        for node in [node for node in scope.current_nodes() if node.proto.doc_string != _MARK]:
            while (first := _marked_negation(scope, node.output)) and (
                second := _marked_negation(scope, first.output)
            ):
                scope.remove(first, second)
                node.set_outputs([second.output, *node.proto.output[1:]])
    graph.tidy()
    for function in graph.model.functions:
        if any(node.doc_string == _MARK for node in walk.all_nodes(function)):
            with _editing(function) as body:
                strip_shields(body)
