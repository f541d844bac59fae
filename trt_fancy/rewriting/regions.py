"""Puts generated plugins in the place of their regions, once the cast has run.

The cast therefore sees every node of a region, and a plugin's tensors get the types that plain
TensorRT would have there.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto

from trt_fancy.families.site import Site
from trt_fancy.graph import nodes, walk
from trt_fancy.graph.body import Insertion
from trt_fancy.graph.dtypes import type_name
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.ops.categories import CASTS
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.ops.upsampling import convolve_first
from trt_fancy.graph.scope import Graph, Node
from trt_fancy.rewriting.functions import FunctionLibrary
from trt_fancy.rewriting.splice import describe_like
from trt_fancy_plugins.gpu.view import FLOAT_TYPES
from trt_fancy_plugins.ops.operator import GeneratedOperator


@dataclass(frozen=True)
class ChosenRegion:
    """A region by the names of its tensors, which outlast the cast and a copy of the model.

    casts: the tensors that the model itself rounds to 16 bits.
    """

    op: GeneratedOperator
    inputs: Sequence[Operand | TensorProto]
    outputs: Sequence[str]
    anchor: NodeProto
    casts: frozenset[str]

    @property
    def reads(self) -> set[str]:
        return {given for given in self.inputs if isinstance(given, str)}

    def renamed(self, new: Mapping[str, str]) -> "ChosenRegion":
        """The same, with each tensor under the name that its node now gives it."""
        inputs = [new.get(x, x) if isinstance(x, str) else x for x in self.inputs]
        outputs = [new.get(name, name) for name in self.outputs]
        casts = frozenset(new.get(name, name) for name in self.casts)
        return replace(self, inputs=inputs, outputs=outputs, casts=casts)


def _chosen(
    graph: Graph,
    op: GeneratedOperator,
    inputs: Sequence[Operand | TensorProto],
    outputs: list[str],
    like: Node,
) -> ChosenRegion:
    anchor = NodeProto()
    anchor.CopyFrom(like.proto)
    anchor.name = like.name
    makers = [node for node in map(graph.producer, outputs) if node]
    casts = (n.output for n in makers if n.op in CASTS and graph.dtype(n.output) != "float32")
    return ChosenRegion(op, inputs, outputs, anchor, frozenset(casts))


def _lasting(graph: Graph, name: str) -> Operand | TensorProto:
    """The cast may replace a weight, so a copy is kept of that."""
    if not graph.producer(name) and (stored := graph.stored(name)):
        return copy.copy(stored)
    value = graph.constant(name) if graph.is_weight(name) else None
    return name if value is None else value


def reopen(graph: Graph) -> list[ChosenRegion]:
    """Shows the cast the functions of the region nodes that the file has already.

    One with an output that nothing reads stays as those nodes, since some of them are dropped.
    """
    if not any(map(walk.is_region, walk.all_nodes(graph.proto))):
        return []
    found = [
        node
        for node in graph.nodes
        if walk.is_region(node.proto)
        and all(name in graph.outputs or graph.readers(name) for name in node.proto.output)
    ]
    ops = [nodes.generated_op(node.proto) for node in found]
    ends = [([_lasting(graph, n) for n in node.sources], list(node.proto.output)) for node in found]
    Inliner(graph, walk.is_region)
    return [_chosen(graph, op, *own, node) for op, own, node in zip(ops, ends, found, strict=True)]


def _measure_elsewhere(graph: Graph, shape: str, stand_in: str) -> None:
    node = graph.producer(shape)
    assert node
    if not stand_in:
        stand_in = graph.before(node).constant(graph.constant(shape), np.int64)
        node.set_attributes(start=None, end=None)
        node.set_op("Identity")
    node.set_input(0, stand_in)


def move_convolutions(sites: Sequence[Site]) -> dict[str, str]:
    """Returns the tensors that the regions are to read, by those which their sites name."""
    return {
        node.output: convolve_first(node, counts, site.scope)
        for site in sites
        for node, counts in site.moved.items()
    }


def set_aside(graph: Graph, sites: Sequence[Site]) -> list[ChosenRegion]:
    """Lets nothing read the shapes and types of these regions' inner tensors any longer."""
    chosen = []
    for site in sites:
        assert isinstance(site.op, GeneratedOperator)
        chosen.append(_chosen(graph, site.op, site.inputs, site.outputs, site.anchor))
        for shape, stand_in in site.measures.items():
            _measure_elsewhere(graph, shape, stand_in)
    graph.detach_type_readers({node.output for site in sites for node in site.nodes})
    return chosen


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


def _named(graph: Graph, out: Insertion, given: Operand | TensorProto, wish: str) -> str:
    if isinstance(given, TensorProto):
        walk.drop_named(graph.proto.initializer, {given.name})
        return out.initializer(given)
    return given if isinstance(given, str) else out.constant(given, given.dtype, wish)


def splice_regions(graph: Graph, regions: Sequence[ChosenRegion]) -> dict[str, Node]:
    """Returns the new nodes, by each of their outputs."""
    makers = [list(filter(None, map(graph.producer, each.outputs))) for each in regions]
    types = {node.output: graph.dtype(node.output) for own in makers for node in own}
    added = []
    for region, own in zip(regions, makers, strict=True):
        out = graph.before(max(own, key=lambda node: node.index))
        roles = (f"{region.outputs[0]}.{role}" for role in region.op.input_names)
        inputs = list(map(partial(_named, graph, out), region.inputs, roles))
        graph.remove(*own)
        node = nodes.make_node(region.op, inputs, region.outputs, region.anchor.name)
        added.append((out.add(describe_like(node, region.anchor)), region))
    graph.sort()
    graph.tidy()
    library = FunctionLibrary(graph.model)
    for node, region in added:
        dtypes = [
            (None if name in region.casts else _absorb_cast(graph, node, position)) or types[name]
            for position, name in enumerate(region.outputs)
        ]
        op = region.op.with_output_types(dtypes)
        node.set_attributes(**op.to_fields())
        library.attach(node.proto, op, dtypes[0], None)
    graph.tidy()
    library.commit()
    graph.assume(None)
    return {name: node for node, _ in added for name in node.proto.output}
