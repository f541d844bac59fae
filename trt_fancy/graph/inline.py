"""Replaces calls to local functions with their bodies. The definitions stay in the model."""

from collections.abc import Callable

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper

from trt_fancy.graph import walk
from trt_fancy.graph.files.validate import MAX_NESTING, MAX_NODES
from trt_fancy_plugins.errors import FancyError

FunctionId = tuple[str, str, str]


def callee(node: NodeProto) -> FunctionId:
    return node.domain, node.op_type, node.overload


def _is_own_call(node: NodeProto) -> bool:
    return not walk.is_plugin(node)


def check_expansion(model: ModelProto, wanted: Callable[[NodeProto], bool] = _is_own_call) -> None:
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


class Inliner:
    """`origins` maps each new value to the functions that were opened to reach it, and
    `definitions` to the function whose node makes it, with the name that it has there."""

    def __init__(self, model: ModelProto, wanted: Callable[[NodeProto], bool]) -> None:
        self.origins: dict[str, tuple[FunctionId, ...]] = {}
        self.definitions: dict[str, tuple[FunctionId, str]] = {}
        self._model = model
        self._wanted = wanted
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        if any(map(self._opens, walk.all_nodes(model.graph))):
            check_expansion(model, wanted)
            self._namer = walk.Namer(model)
            self._inline_graph(model.graph, ())

    def _opens(self, node: NodeProto) -> bool:
        return callee(node) in self._functions and self._wanted(node)

    def _inline_graph(self, graph: GraphProto, path: tuple[FunctionId, ...]) -> None:
        walk.replace_nodes(graph, [new for node in graph.node for new in self._expand(node, path)])

    def _expand(self, node: NodeProto, path: tuple[FunctionId, ...]) -> list[NodeProto]:
        if not self._opens(node):
            for graph in walk.subgraphs(node):
                self._inline_graph(graph, path)
            if path:
                self.origins.update(dict.fromkeys(node.output, path))
            return [node]
        function = self._functions[callee(node)]
        imported = {entry.domain for entry in self._model.opset_import}
        self._model.opset_import.extend(
            e for e in function.opset_import if e.domain not in imported
        )
        body = self._instantiate(function, node)
        return [new for inner in body for new in self._expand(inner, (*path, callee(node)))]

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
                self.definitions |= {rename(own): (callee(call), own) for own in node.output}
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


def inline_own_functions(model: ModelProto) -> Inliner:
    """Opens every call except plugin nodes, in place."""
    return Inliner(model, _is_own_call)


def without_plugins(model: ModelProto) -> ModelProto:
    """A copy in which standard operators stand in for the plugin nodes."""
    model = walk.copy_of(model)
    Inliner(model, walk.is_plugin)
    return model
