"""Refuses malformed models as they are loaded, so that later passes can trust what they read."""

import heapq
from collections import defaultdict
from collections.abc import Set

import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto

from trt_fancy.graph import nodes, walk
from trt_fancy_plugins.errors import FancyError

MIN_OPSET = 7
MAX_NODES = 1_000_000
MAX_NESTING = 16

_AGAIN = "Export the model again."


def _sort(graph: GraphProto, outer: list[Set[str]]) -> set[str]:
    """Puts the nodes in an order in which they can run.

    Returns the names that the graph defines.
    """
    known = walk.declared_names(graph)
    producers: dict[str, int] = {}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in known or producers.setdefault(name, index) != index:
                raise FancyError(f"The value {name!r} is defined twice. {_AGAIN}")

    def is_given(name: str) -> bool:
        return name in known or any(name in names for names in outer)

    waiting = [0] * len(graph.node)
    readers = defaultdict(list)
    for index, node in enumerate(graph.node):
        for name in walk.reads(node):
            if name in producers:
                waiting[index] += 1
                readers[producers[name]].append(index)
            elif not is_given(name):
                raise FancyError(
                    f"{walk.label(node)} reads {name!r}, which nothing makes. {_AGAIN}"
                )
    for output in graph.output:
        if output.name not in producers and not is_given(output.name):
            raise FancyError(f"Nothing makes the output {output.name!r}. {_AGAIN}")
    ready = [index for index, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(waiting):
        stuck = graph.node[next(index for index, count in enumerate(waiting) if count)]
        raise FancyError(f"The graph has a cycle, which feeds {walk.label(stuck)}. {_AGAIN}")
    if order != sorted(order):
        nodes = [graph.node[index] for index in order]
        del graph.node[:]
        graph.node.extend(nodes)
    return known | producers.keys()


def _check_text(*names: object) -> None:
    if not all(isinstance(name, str) for name in names):
        raise FancyError(f"The model holds a name that is not UTF-8, so it is damaged. {_AGAIN}")


def _check_names(node: NodeProto) -> None:
    _check_text(node.name, node.op_type, node.domain, node.overload, *node.input, *node.output)
    _check_text(*(attribute.name for attribute in node.attribute))


def _check_node(node: NodeProto, context: onnx.checker.C.CheckerContext) -> None:
    _check_names(node)
    for attribute in node.attribute:
        if attribute.type == AttributeProto.UNDEFINED or attribute.ref_attr_name:
            raise FancyError(f"{walk.label(node)} has no value for {attribute.name!r}. {_AGAIN}")
    if walk.is_plugin(node):
        nodes.op_of(node)
    elif node.op_type == "Constant" and not node.domain:
        if len(node.attribute) != 1 or len(node.output) != 1:
            raise FancyError(f"{walk.label(node)} must have one value and one output. {_AGAIN}")
    elif node.op_type == "LayerNormalization" and context.opset_imports[""] < 17:
        pass  # ONNX Runtime's optimiser writes it at any opset
    elif node.op_type == "GroupNormalization" and 18 <= context.opset_imports[""] < 21:
        pass  # the checker refuses this withdrawn version, which is spelled out later
    elif not node.domain and onnx.defs.has(node.op_type) and not walk.subgraphs(node):
        try:
            onnx.checker.check_node(node, context)
        except (onnx.checker.ValidationError, UnicodeDecodeError) as error:
            reason = str(error).splitlines()[0].rstrip(".")
            raise FancyError(f"{walk.label(node)} is not valid ONNX: {reason}. {_AGAIN}") from error


def validate(model: ModelProto) -> None:
    """Raises FancyError for a model that cannot be worked on. Sorts unsorted graphs in place."""
    if not model.graph.output:
        raise FancyError(f"The model has no outputs. {_AGAIN}")
    _check_text(*(entry.domain for entry in model.opset_import))
    for function in model.functions:
        _check_text(
            function.name, function.domain, function.overload, *function.input, *function.output
        )
        _check_text(*(entry.domain for entry in function.opset_import))
        for node in walk.all_nodes(function):
            _check_names(node)
    opset = walk.opset_of(model)
    if not MIN_OPSET <= opset <= 1000:
        raise FancyError(
            f"The model is at opset {opset}, and {MIN_OPSET} is the oldest supported. "
            "Export it at a newer one, or upgrade it with onnx.version_converter."
        )
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {"": opset}
    count = 0
    pending: list[tuple[GraphProto, list[Set[str]]]] = [(model.graph, [])]
    while pending:
        graph, outer = pending.pop()
        count += len(graph.node)
        if count > MAX_NODES:
            raise FancyError(f"The model has over {MAX_NODES:,} nodes, the limit. Split it.")
        if len(outer) > MAX_NESTING:
            raise FancyError(f"Subgraphs nest deeper than {MAX_NESTING}, the limit. Flatten them.")
        values = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
        _check_text(graph.name, *(value.name for value in values))
        for node in graph.node:
            _check_node(node, context)
        scopes = [*outer, _sort(graph, outer)]
        pending += [(inner, scopes) for node in graph.node for inner in walk.subgraphs(node)]
