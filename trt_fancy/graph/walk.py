"""Small readers of ONNX protos, shared by every pass."""

from collections.abc import Iterator, Mapping
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
)

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.ops.catalogue import PLUGINS
from trt_fancy_plugins.ops.fields import NAMESPACE
from trt_fancy_plugins.ops.operator import GeneratedOperator

_KINDS = {int: "int", float: "float", bytes: "string"}


def subgraphs(node: NodeProto) -> list[GraphProto]:
    found: list[GraphProto] = []
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH and not attribute.ref_attr_name:
            found.append(attribute.g)
        elif attribute.type == AttributeProto.GRAPHS:
            found.extend(attribute.graphs)
    return found


def all_nodes(body: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    for node in body.node:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph)


def model_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """The nodes of the model's graph and of its functions."""
    for body in (model.graph, *model.functions):
        yield from all_nodes(body)


def all_graphs(graph: GraphProto) -> list[GraphProto]:
    return [graph, *(inner for node in all_nodes(graph) for inner in subgraphs(node))]


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    yield from model.graph.initializer
    for node in model_nodes(model):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors
        for graph in subgraphs(node):
            yield from graph.initializer


def declared_names(graph: GraphProto) -> set[str]:
    """The names that a graph has before any of its nodes runs."""
    names = {value.name for value in (*graph.input, *graph.initializer)}
    return names | {sparse.values.name for sparse in graph.sparse_initializer}


def reads(node: NodeProto) -> list[str]:
    """A node's inputs, and the outer values that its subgraphs capture."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        local = declared_names(graph).union(*(inner.output for inner in graph.node))
        used = [name for inner in graph.node for name in reads(inner)]
        used += [output.name for output in graph.output]
        names += [name for name in dict.fromkeys(used) if name not in local]
    return names


def attributes(node: NodeProto) -> dict[str, Any]:
    return {a.name: helper.get_attribute_value(a) for a in node.attribute}


def known_attributes(node: NodeProto, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A custom node's attributes, with `defaults` for the absent ones. Refuses unknown ones."""
    given = attributes(node)
    for name, value in given.items():
        if name not in defaults:
            raise FancyError(
                f"trt-fancy does not know its attribute {name!r}, and will not ignore it. "
                f"Known: {', '.join(defaults) or 'none'}. Remove it if it has no effect."
            )
        kind = type(defaults[name])
        if kind in _KINDS and not (isinstance(value, kind) or (kind, type(value)) == (float, int)):
            raise FancyError(f"Its attribute {name} must be a single {_KINDS[kind]}.")
    return {**defaults, **given}


def standard_op(node: NodeProto) -> str:
    """The op type if it is one of ONNX's own, and otherwise ""."""
    return node.op_type if node.domain in ("", "ai.onnx") else ""


def is_random(node: NodeProto) -> bool:
    return standard_op(node).startswith(("Random", "Bernoulli", "Multinomial"))


def has_loop(model: ModelProto) -> bool:
    return any(standard_op(node) == "Loop" for node in model_nodes(model))


def is_plugin(node: NodeProto) -> bool:
    return node.domain == NAMESPACE and node.op_type in PLUGINS


def is_region(node: NodeProto) -> bool:
    """Whether it is a plugin node whose kernel is generated."""
    return is_plugin(node) and issubclass(PLUGINS[node.op_type], GeneratedOperator)


def plugin_nodes(model: ModelProto) -> list[NodeProto]:
    return [node for node in all_nodes(model.graph) if is_plugin(node)]


def node_name(node: NodeProto) -> str:
    """Exporters may leave nodes unnamed; such a node goes by its first output."""
    return node.name or next(iter(node.output), "")


def label(node: NodeProto) -> str:
    return f"{node.op_type} node {node_name(node)!r}"


def opset_of(model: ModelProto) -> int:
    return next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)


def required_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    defaults = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in defaults]


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def drop_named(values: Any, names: set[str]) -> None:
    """Removes entries from a repeated field in place, without copying the others."""
    for index in reversed([i for i, value in enumerate(values) if value.name in names]):
        del values[index]


def raise_ir_version(model: ModelProto, version: int) -> None:
    if model.ir_version < 4:
        # IR 3 had to list initializers as inputs. From IR 4 on, that would make them overridable.
        for graph in all_graphs(model.graph):
            drop_named(graph.input, {tensor.name for tensor in graph.initializer})
    model.ir_version = max(model.ir_version, version)


class Namer:
    """Hands out names that no value or node in the model has."""

    def __init__(self, model: ModelProto) -> None:
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}
        for graph in all_graphs(model.graph):
            self._taken |= declared_names(graph)
            for node in graph.node:
                self._taken.update(node.output, [node.name])

    def __call__(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._counts[wish] = self._counts.get(wish, 1) + 1
            name = f"{wish}_{self._counts[wish]}"
        self._taken.add(name)
        return name
