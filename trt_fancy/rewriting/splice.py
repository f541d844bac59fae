"""Puts the chosen replacements in the place of their sites, and changes nothing else."""

from collections.abc import Mapping

import numpy as np
from onnx import NodeProto

from trt_fancy.families.site import NativeLayers, PluginCall, Replacement, Site, check_inputs
from trt_fancy.graph import nodes, walk
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.functions import FunctionLibrary
from trt_fancy_plugins.io.tensors import TensorInfo


def describe_like(node: NodeProto, anchor: NodeProto) -> NodeProto:
    """Gives a plugin node the documentation and the metadata of one that it replaces."""
    if anchor.doc_string:
        node.doc_string = anchor.doc_string
    node.metadata_props.extend(anchor.metadata_props)
    return node


def _add_plugin(site: Site, call: PluginCall, x: TensorInfo, library: FunctionLibrary) -> None:
    scope, anchor = site.scope, site.anchor.proto
    out = scope.before(site.nodes[-1])
    inputs = [
        value
        if isinstance(value, str)
        else out.constant(value, value.dtype, f"{site.output}.{role}")
        for role, value in zip(call.op.input_names, call.inputs, strict=True)
    ]
    for position, target in call.reshapes.items():
        inputs[position] = out.emit("Reshape", inputs[position], shape=np.array(target, np.int64))
    name = anchor.name or scope.new_name(f"{call.op_type}_{site.output}")
    node = nodes.make_node(call.op, inputs, site.output, name, call.op_type)
    library.attach(node, call.op, x.dtype, x.rank)
    out.add(describe_like(node, anchor))


def _add_layers(site: Site, layers: NativeLayers) -> set[str]:
    """Returns the first outputs of the new nodes."""
    scope, count = site.scope, len(site.scope.proto.node)
    results = list(layers.emit(out := scope.before(site.nodes[-1])))
    added = scope.proto.node[count:]
    fresh = {node.output[0] for node in added if len(node.output) == 1}
    for result, name in zip(results, site.outputs, strict=True):
        is_free = result in fresh and results.count(result) == 1 and not scope.readers(result)
        if is_free and (maker := scope.producer(result)):
            maker.set_outputs([name])  # beside an Identity, TensorRT-RTX picks another kernel
        else:
            out.emit("Identity", result, output=name)
    return {node.output[0] for node in scope.proto.node[count:]}


def _complete(node: Node, scope: Scope, library: FunctionLibrary) -> None:
    """Gives a plugin node that was already there every attribute, and a fresh function."""
    op, infos = nodes.op_of(node.proto), [scope.info(name) for name in node.proto.input]
    check_inputs(node, op, infos)
    written = walk.attributes(nodes.make_node(op, node.proto.input, node.proto.output))
    node.set_attributes(**dict.fromkeys(node.attributes))
    node.set_attributes(**written)
    library.attach(node.proto, op, infos[0].dtype, infos[0].rank)


def splice(graph: Graph, chosen: Mapping[Site, Replacement]) -> dict[str, set[str]]:
    """Returns the tensors of the native layers that it adds, by their site's output."""
    scope: Scope
    added = {}
    library = FunctionLibrary(graph.model)
    hidden = {node.output for site in chosen for node in site.nodes}
    hidden -= {name for site in chosen for name in site.outputs}
    for scope in graph.walk():
        for node in scope.nodes:
            if walk.is_plugin(node.proto):
                _complete(node, scope, library)
    graph.detach_type_readers(hidden)
    # What is known of the inputs is read while all their producers are still there.
    plugins = {site: call for site, call in chosen.items() if isinstance(call, PluginCall)}
    infos = {site: site.scope.info(str(call.inputs[0])) for site, call in plugins.items()}
    for site, replacement in chosen.items():
        site.scope.remove(*site.nodes)
        if isinstance(replacement, PluginCall):
            _add_plugin(site, replacement, infos[site], library)
        else:
            added[site.output] = _add_layers(site, replacement)
    for scope in {site.scope for site in chosen if site.more_outputs}:
        scope.sort()
    if graph.tidy():
        library.commit()
    return added
