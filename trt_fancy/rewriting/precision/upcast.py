"""Moves to FP32 those nodes of a file that are 16-bit already, and must not be.

The file's author chose its types, so only statistics, long sums and what the user names change.
"""

from collections.abc import Mapping, Set

from onnx import ModelProto, NodeProto, TensorProto, helper

from trt_fancy.graph import nodes, walk
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.graph.shapes.inference import infer
from trt_fancy.rewriting.functions import FunctionLibrary
from trt_fancy.rewriting.precision import operators as ops
from trt_fancy.rewriting.precision.demands import SQUARES, SUMS
from trt_fancy.rewriting.precision.holds import ASKED, find_holds
from trt_fancy.rewriting.precision.node_types import FULL, is_typed
from trt_fancy.rewriting.precision.quantised import DEQUANTISE, QUANTISE

_FIXED = ops.CASTS | {"BitCast", "EyeLike", DEQUANTISE, QUANTISE}
_STATISTICS = ops.SUMS | ops.TOTALS | ops.PRODUCTS | {"ReduceL2", "ReduceSumSquare"}


def _is_narrow(node: Node, scope: Scope) -> bool:
    """Whether it computes in 16 bits, and would compute in FP32 if its inputs were that."""
    if node.op in _FIXED or node.op.startswith("Random") or scope.subgraphs(node):
        return False
    if scope.is_static(node.output) or not (node.op or walk.is_plugin(node.proto)):
        return False
    return is_typed(node, scope) and any(scope.info(n).dtype in ops.NARROW for n in node.sources)


def _as_if_fp32(model: ModelProto) -> Scope:
    inferred, codes = infer(model), set(map(onnx_type, ops.NARROW))
    for graph in walk.all_graphs(inferred):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in codes:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for tensor in graph.initializer:
            if tensor.data_type in codes:
                tensor.data_type = TensorProto.FLOAT
    return Graph(model).with_types(inferred)


def _chosen(scope: Scope, held: Mapping[str, str]) -> dict[str, str]:
    """Each 16-bit square or sum that needs FP32, with the held 16-bit nodes around it."""
    narrow = {node for node in scope.nodes if node.output in held and _is_narrow(node, scope)}
    chosen = {node.output: ASKED for node in narrow if held[node.output] == ASKED}
    pending = [
        node
        for node in narrow
        if held[node.output] in (SQUARES, SUMS)
        and (node.op in _STATISTICS - {"Conv"} or ops.power(node, scope) == 2)
    ]
    while pending:
        if (node := pending.pop()) in narrow:
            narrow.remove(node)
            chosen[node.output] = held[node.output]
            pending += filter(None, map(scope.producer, node.sources))
            pending += (reader for name in node.proto.output for reader in scope.readers(name))
    return chosen


def _widen(
    scope: Scope, chosen: Set[str], namer: walk.Namer, library: FunctionLibrary
) -> dict[str, str]:
    """Returns the new names of the nodes' outputs. The old ones are still 16-bit, if needed."""
    made: list[NodeProto] = []
    wide: dict[str, str] = {}

    def cast(source: str, target: str, dtype: str) -> None:
        name = namer(f"{target}.cast")
        made.append(helper.make_node("Cast", [source], [target], name, to=onnx_type(dtype)))

    for node in scope.nodes:
        if node.output not in chosen:
            made.append(node.proto)
            continue
        for name in node.sources:
            if name not in wide and scope.info(name).dtype in ops.NARROW:
                wide[name] = namer(f"{name}.{FULL}")
                cast(name, wide[name], FULL)
        results = [n for n in node.proto.output if n and scope.info(n).dtype in ops.NARROW]
        wide.update({name: namer(f"{name}.{FULL}") for name in results})
        node.proto.name = node.name
        for names in (node.proto.input, node.proto.output):
            names[:] = [wide.get(name, name) for name in names]
        if walk.is_plugin(node.proto):
            rank = scope.info(node.sources[0]).rank
            library.attach(node.proto, nodes.op_of(node.proto), FULL, rank)
        made.append(node.proto)
        for name in results:
            cast(wide[name], name, scope.info(name).dtype)
    walk.replace_nodes(scope.proto, made)
    walk.prune(scope.proto, wide.keys() & chosen)
    return wide


def widen(model: ModelProto, root: Scope, reasons: dict[str, str], recognised: Set[str]) -> bool:
    """Edits `model`, and returns whether anything changed.

    `reasons` gives the first outputs of the nodes to keep in FP32, and gains those that it moved.
    """
    narrow = [(n, scope) for scope in root.walk() for n in scope.nodes if _is_narrow(n, scope)]
    if not narrow:
        return False
    types = {scope.info(name).dtype for node, scope in narrow for name in node.sources}
    low = "float16" if "float16" in types else "bfloat16"
    holds = find_holds(_as_if_fp32(model), low, reasons, recognised, cast_io=True)
    held = {scope.nodes[index].output: why for (scope, index), why in holds.nodes.items()}
    namer, library, widened = walk.Namer(model), FunctionLibrary(model), False
    for scope in root.walk():
        if chosen := _chosen(scope, held):
            names = _widen(scope, chosen.keys(), namer, library)
            for name, reason in chosen.items():
                reasons.pop(name, None)
                reasons[names.get(name, name)] = reason
            widened = True
    if widened:
        library.commit()
    return widened
