"""Puts generated plugins in the place of their regions, once the cast has run.

The cast therefore sees every node of a region, and a plugin's tensors get the types that plain
TensorRT would have there.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from trt_fancy.families.site import Site
from trt_fancy.graph import nodes, walk
from trt_fancy.graph.dtypes import type_name
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Graph, Node
from trt_fancy.rewriting.functions import FunctionLibrary
from trt_fancy.rewriting.splice import describe_like, splice
from trt_fancy_plugins.gpu.view import FLOAT_TYPES
from trt_fancy_plugins.ops.operator import GeneratedOperator


@dataclass(frozen=True)
class ChosenRegion:
    """A region by the names of its tensors, which outlast the cast and a copy of the model.

    casts: those of its outputs that a Cast of the model's own makes.
    """

    op: GeneratedOperator
    inputs: Sequence[Operand]
    outputs: Sequence[str]
    anchor: NodeProto
    casts: frozenset[str]


def reopen(graph: Graph) -> list[str]:
    """Turns the file's own region nodes back into standard ones. Returns their outputs."""
    outputs = [
        name for node in graph.nodes if walk.is_region(node.proto) for name in node.proto.output
    ]
    if any(map(walk.is_region, walk.all_nodes(graph.proto))):
        splice(graph, {})  # which gives every plugin node its function
        Inliner(graph, walk.is_region)
        FunctionLibrary(graph.model).commit()
    return outputs


def set_aside(graph: Graph, sites: Iterable[Site]) -> list[ChosenRegion]:
    """Lets nothing measure the inner tensors of these regions any longer."""
    chosen = []
    for site in sites:
        assert isinstance(site.op, GeneratedOperator)
        for shape, stand_in in site.measures.items():
            node = graph.producer(shape)
            assert node
            if stand_in:
                node.set_input(0, stand_in)
            else:
                value = graph.before(node).constant(graph.constant(shape), np.int64)
                node.set_attributes(start=None, end=None)
                node.set_op("Identity")
                node.set_input(0, value)
        graph.detach_type_readers({node.output for node in site.nodes})
        anchor = NodeProto()
        anchor.CopyFrom(site.anchor.proto)
        anchor.name = site.anchor.name
        casts = frozenset(node.output for node in site.nodes if node.op in ("Cast", "CastLike"))
        chosen.append(ChosenRegion(site.op, site.inputs, site.outputs, anchor, casts))
    return chosen


def _maker(graph: Graph, name: str, region: ChosenRegion) -> Node:
    """The node that computes an output. The cast may have put a Cast between it and the name."""
    node = graph.producer(name)
    assert node
    inner = graph.producer(node.input(0)) if node.op == "Cast" else None
    return inner if inner and name not in region.casts else node


def _absorb_cast(graph: Graph, node: Node, position: int) -> str | None:
    """If only one Cast reads that output, makes the plugin write that type, and returns it."""
    name = node.proto.output[position]
    cast = graph.sole_reader(name)
    if (
        not cast
        or cast.op != "Cast"
        or (dtype := type_name(cast.attributes["to"])) not in FLOAT_TYPES
    ):
        return None
    readers = list(graph.readers(cast.output))
    graph.remove(cast)
    if cast.output in graph.outputs or any(map(graph.subgraphs, readers)):
        node.set_outputs(cast.output if old == name else old for old in node.proto.output)
    else:  # the user's name stays, so that `compare` finds the tensor in the original
        walk.drop_named(graph.proto.value_info, {name})
        for reader in readers:
            reader.set_inputs(name if old == cast.output else old for old in reader.proto.input)
    return dtype


def splice_regions(graph: Graph, regions: Sequence[ChosenRegion]) -> dict[str, Node]:
    """Returns the new nodes, by each of their outputs."""
    makers = [[_maker(graph, name, region) for name in region.outputs] for region in regions]
    types = {node.output: graph.dtype(node.output) for own in makers for node in own}
    added = []
    for region, own in zip(regions, makers, strict=True):
        out = graph.before(max(own, key=lambda node: node.index))
        inputs = [
            x if isinstance(x, str) else out.constant(x, x.dtype, f"{region.outputs[0]}.{role}")
            for role, x in zip(region.op.input_names, region.inputs, strict=True)
        ]
        graph.remove(*own)
        node = nodes.make_node(region.op, inputs, [node.output for node in own], region.anchor.name)
        added.append((out.add(describe_like(node, region.anchor)), region.op))
    graph.sort()
    graph.tidy()
    library = FunctionLibrary(graph.model)
    for node, op in added:
        dtypes = [
            _absorb_cast(graph, node, position) or types[name]
            for position, name in enumerate(list(node.proto.output))
        ]
        op = op.with_output_types(dtypes)
        node.set_attributes(**op.to_fields())
        library.attach(node.proto, op, dtypes[0], None)
    graph.tidy()
    library.commit()
    graph.assume(None)
    return {name: node for node, _ in added for name in node.proto.output}
