"""Calls to a model's local functions."""

from collections.abc import Callable

from onnx import ModelProto, NodeProto

from trt_fancy.graph import walk
from trt_fancy.graph.files.validate import MAX_NESTING, MAX_NODES
from trt_fancy_plugins.errors import FancyError

FunctionId = tuple[str, str, str]
Definition = tuple[FunctionId | None, str]
"""The function whose node makes a tensor, or None for the main graph, and its name there."""


def callee(node: NodeProto) -> FunctionId:
    return node.domain, node.op_type, node.overload


def is_own_call(node: NodeProto) -> bool:
    return not walk.is_plugin(node)


def check_expansion(model: ModelProto, wanted: Callable[[NodeProto], bool] = is_own_call) -> None:
    """Refuses calls that would expand too far. ONNX's inference follows them with no limit."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    sizes: dict[FunctionId, int] = {}

    def opens(node: NodeProto) -> bool:
        return callee(node) in functions and wanted(node)

    def size(node: NodeProto, depth: int) -> int:
        if not opens(node):
            return 1
        if depth > MAX_NESTING:
            raise FancyError(
                f"Function {node.op_type!r} calls itself, or calls nest deeper than {MAX_NESTING}, "
                "the limit. Export the model without local functions."
            )
        if callee(node) not in sizes:
            body = walk.all_nodes(functions[callee(node)])
            sizes[callee(node)] = sum(size(inner, depth + 1) for inner in body)
        return sizes[callee(node)]

    calls = filter(opens, walk.all_nodes(model.graph)) if functions else ()
    if sum(size(node, 0) for node in calls) > MAX_NODES:
        raise FancyError(
            f"Its functions expand to over {MAX_NODES:,} nodes, the limit. Split the model."
        )
