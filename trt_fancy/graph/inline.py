"""Replaces calls to local functions with their bodies. The definitions stay in the model."""

from collections.abc import Callable

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from trt_fancy.graph import walk
from trt_fancy.graph.calls import Definition, FunctionId, callee, check_expansion, is_own_call
from trt_fancy.graph.scope import Graph, Node, Scope


class Inliner:
    """Inlines the calls that are `wanted`, which by default are all but the plugin nodes.

    origins: for each new tensor, the functions that were inlined to reach it.
    definitions: for each new tensor, the function whose node makes it, and its name there.
    """

    def __init__(self, graph: Graph, wanted: Callable[[NodeProto], bool] = is_own_call) -> None:
        self.origins: dict[str, tuple[FunctionId, ...]] = {}
        self.definitions: dict[str, Definition] = {}
        self._model, self._namer, self._wanted = graph.model, graph.new_name, wanted
        self._functions = {(f.domain, f.name, f.overload): f for f in graph.model.functions}
        if self._functions and any(map(self._opens, walk.all_nodes(graph.proto))):
            check_expansion(graph.save(), wanted)
            for node in graph.nodes:
                self._expand(node, graph, ())
            graph.tidy()

    def _opens(self, node: NodeProto) -> bool:
        return callee(node) in self._functions and self._wanted(node)

    def _expand(self, node: Node, scope: Scope, path: tuple[FunctionId, ...]) -> None:
        if not self._opens(node.proto):
            for child in scope.subgraphs(node):
                for inner in child.nodes:
                    self._expand(inner, child, path)
            if path:
                self.origins.update(dict.fromkeys(node.proto.output, path))
            return
        function = self._functions[callee(node.proto)]
        imported = {entry.domain for entry in self._model.opset_import}
        self._model.opset_import.extend(
            e for e in function.opset_import if e.domain not in imported
        )
        scope.remove(node)
        for proto in self._instantiate(function, node.proto):
            self._expand(scope.before(node).add(proto), scope, (*path, callee(node.proto)))

    def _instantiate(self, function: FunctionProto, call: NodeProto) -> list[NodeProto]:
        prefix = walk.node_name(call)
        actual = [*call.input, *[""] * len(function.input)]
        names = {"": "", **dict(zip(function.input, actual, strict=False))}
        passed_through = []
        for formal, output in zip(function.output, call.output, strict=False):
            if output and names.setdefault(formal, output) != output:
                passed_through.append(helper.make_node("Identity", [names[formal]], [output]))
        given = {a.name: a for a in (*function.attribute_proto, *call.attribute)}

        def rename(name: str) -> str:
            if name not in names:
                names[name] = self._namer(f"{prefix}/{name}")
            return names[name]

        body = GraphProto(node=function.node)
        for graph in walk.all_graphs(body):
            for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
                value.name = rename(value.name)
            for node in graph.node:
                node.name = self._namer(f"{prefix}/{node.name or node.op_type}")
                node.input[:] = map(rename, list(node.input))
                self.definitions |= {rename(name): (callee(call), name) for name in node.output}
                node.output[:] = map(rename, list(node.output))
                _bind_attributes(node, given)
        return [*body.node, *passed_through]


def _bind_attributes(node: NodeProto, given: dict[str, AttributeProto]) -> None:
    for index in reversed(range(len(node.attribute))):
        attribute = node.attribute[index]
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[index]


def without_plugins(model: ModelProto) -> ModelProto:
    """A copy in which standard operators stand in for the plugin nodes."""
    Inliner(graph := Graph(walk.copy_of(model)), walk.is_plugin)
    return graph.model
