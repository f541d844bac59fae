"""Puts plugin nodes in the place of chosen sites, and changes nothing else."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto, helper, numpy_helper

from trt_fancy.families.site import Site, check_inputs
from trt_fancy.graph import nodes, walk
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.inference import info_of, type_proto
from trt_fancy.rewriting.functions import FunctionLibrary
from trt_fancy_plugins.io.tensors import TensorInfo
from trt_fancy_plugins.ops.operator import Operator


def _plugin_node(site: Site, op: Operator, namer: walk.Namer) -> NodeProto:
    inputs = []
    for role, value in zip(op.input_names, site.inputs, strict=True):
        if not isinstance(value, str):
            tensor = numpy_helper.from_array(value, namer(f"{site.output}.{role}"))
            site.scope.proto.initializer.append(tensor)
        inputs.append(value if isinstance(value, str) else tensor.name)
    anchor = site.anchor.proto
    name = anchor.name or namer(f"{site.op_type}_{site.output}")
    node = nodes.make_node(op, inputs, site.output, name, site.op_type)
    if anchor.doc_string:
        node.doc_string = anchor.doc_string
    node.metadata_props.extend(anchor.metadata_props)
    return node


def _reshapes(site: Site, plugin: NodeProto, namer: walk.Namer) -> Iterator[NodeProto]:
    """The Reshape nodes that the site asks for. `plugin` then reads their results."""
    for position, target in site.reshapes.items():
        source = plugin.input[position]
        shape = numpy_helper.from_array(np.array(target, np.int64), namer(f"{source}.shape"))
        site.scope.proto.initializer.append(shape)
        plugin.input[position] = result = namer(f"{source}.reshaped")
        yield helper.make_node("Reshape", [source, shape.name], [result], namer(f"{result}.node"))


def _declare_rank(name: str, scope: Scope) -> None:
    """Symbolic shapes may have told a rank that ONNX's inference cannot, and later steps need."""
    info, graph = scope.info(name), scope.proto
    if scope.symbols and scope.producer(name) and info.rank and name not in scope.outputs:
        declared = next((value for value in graph.value_info if value.name == name), None)
        declared = declared or graph.value_info.add(name=name)
        if info_of(declared.type).shape is None:
            declared.type.CopyFrom(type_proto(TensorInfo(info.dtype, (None,) * info.rank)))


def _completed(
    proto: NodeProto, op: Operator, x: TensorInfo, library: FunctionLibrary
) -> NodeProto:
    """A plugin node that was already there, with every attribute and a function written afresh."""
    written = nodes.make_node(op, proto.input, proto.output[0]).attribute
    del proto.attribute[:]
    proto.attribute.extend(written)
    library.attach(proto, op, x.dtype, x.rank)
    return proto


def _without_type_input(node: Node, scope: Scope) -> None:
    """Turns a CastLike, whose second input may be about to go, into a Cast."""
    node.proto.attribute.add(
        name="to", type=AttributeProto.INT, i=onnx_type(scope.info(node.proto.input[1]).dtype)
    )
    node.proto.op_type = "Cast"
    del node.proto.input[1]


def splice(model: ModelProto, root: Scope, sites: Iterable[Site]) -> None:
    """Edits `model`, on which `root` was built. The scopes are spent afterwards."""
    by_scope = defaultdict(list)
    for site in sites:
        by_scope[site.scope].append(site)
    namer, library = walk.Namer(model), FunctionLibrary(model)
    loose: dict[Scope | None, set[str]] = defaultdict(set)
    changed = False
    for scope in root.walk():
        replaced: dict[Node, NodeProto | None] = {}
        before: dict[Node, list[NodeProto]] = {}
        for site in by_scope[scope]:
            assert site.op, "a refused site is never chosen"
            replaced |= dict.fromkeys(site.nodes)
            replaced[site.nodes[-1]] = plugin = _plugin_node(site, site.op, namer)
            before[site.nodes[-1]] = list(_reshapes(site, plugin, namer))
            x = scope.info(str(site.inputs[0]))
            library.attach(plugin, site.op, x.dtype, x.rank)
            _declare_rank(str(site.inputs[0]), scope)
            loose[scope].update(name for node in site.nodes for name in node.proto.input)
        hidden = {node.output for node, plugin in replaced.items() if plugin is None}
        for node in scope.nodes:
            if walk.is_plugin(node.proto):
                op, infos = nodes.op_of(node.proto), [scope.info(n) for n in node.proto.input]
                check_inputs(node, op, infos)
                replaced[node] = _completed(node.proto, op, infos[0], library)
            elif node.op == "CastLike" and node not in replaced and node.proto.input[1] in hidden:
                _without_type_input(node, scope)
        if replaced:
            changed = True
            protos = (
                proto
                for node in scope.nodes
                for proto in (*before.get(node, ()), replaced.get(node, node.proto))
            )
            walk.replace_nodes(scope.proto, [proto for proto in protos if proto is not None])
        loose[scope.parent] |= walk.prune(scope.proto, loose[scope] | hidden)
    if changed:
        library.commit()
