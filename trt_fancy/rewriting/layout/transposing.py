"""Spells the channels-last parts of a model with their channels last, for TensorRT-RTX.

It gives plugins only LINEAR tensors, and would copy on each side of one. A Transpose next to a
convolution costs nothing, but TensorRT would carry out one that feeds any other layer. So the
layers after a plugin are respelled too, as far as the next convolution.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnx import ModelProto, helper

from trt_fancy.graph import walk
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.scope import Graph, Node
from trt_fancy.graph.shapes import symbolic
from trt_fancy.graph.shapes.fixed import FixedGraph
from trt_fancy.rewriting.layout import regions
from trt_fancy.rewriting.layout.axes import RESPELLINGS, Move, set_attribute
from trt_fancy.rewriting.layout.editor import Editor
from trt_fancy.rewriting.layout.padding import pad_convolution, padded_plugins
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.trt.order import Order, channels_from_end, channels_to_end

_GEMM_FROM_CHANNELS = 256
"""TensorRT makes a matrix product of a 1x1 convolution with this many channels in and out."""


@dataclass(frozen=True)
class Layout:
    """What became of a graph's values.

    channels_last: those that TensorRT keeps in that layout.
    transposed: the name of each one's N x ... x C form, if it has one.
    padded: the real number of channels of each that has gained some.
    """

    channels_last: set[str] = field(default_factory=set)
    transposed: dict[str, str] = field(default_factory=dict)
    padded: dict[str, int] = field(default_factory=dict)


class _Transposer:
    def __init__(self, graph: Editor) -> None:
        self._graph = graph
        self._region = regions.channels_last_values(graph)
        self._plugins = regions.channels_last_plugins(graph, self._region)
        self._fusable: set[str] = set()
        """What a 2-D or 3-D convolution makes, and the pointwise maths that it may take in."""
        self._padded = {
            name
            for node in padded_plugins(self._plugins, graph)
            for name in (node.output, *regions.data_of(node, graph))
        }
        self._made_last: set[str] = set()
        self._last: dict[str, str] = {}
        """The channels-last form of each value that has one."""

    def _read(self, name: str, rank: int) -> str:
        graph = self._graph
        own = graph.info(name).rank or 0
        if own == 0 or (own < rank and graph.scope.stored(name) and graph.info(name).count == 1):
            return name
        if own < rank:
            name = graph.emit_with("Unsqueeze", name, "axes", list(range(rank - own)), since=13)
        if name not in self._last:
            self._last[name] = graph.emit("Transpose", name, perm=channels_to_end(range(rank)))
        return self._last[name]

    def _give(self, name: str, last: str, rank: int) -> None:
        """The value keeps its name and order too. That Transpose is pruned if nothing reads it."""
        self._last[name] = last
        self._made_last.add(name)
        self._graph.emit("Transpose", last, output=name, perm=channels_from_end(range(rank)))

    def _transpose(self, node: Node, positions: list[int], rank: int) -> None:
        graph, proto = self._graph, node.proto
        for position in positions:
            proto.input[position] = self._read(proto.input[position], rank)
        names = [name for name in proto.output if graph.info(name).rank == rank]
        renamed = {name: graph.namer(f"{name}.last") for name in names}
        proto.output[:] = [renamed.get(name, name) for name in proto.output]
        graph.body.append(proto)
        for name, last in renamed.items():
            self._give(name, last, rank)

    def _plugin(self, node: Node, rank: int) -> None:
        graph, is_padded = self._graph, node.output in self._padded
        positions = [
            position
            for position, name in enumerate(node.sources)
            if (name in self._padded if is_padded else regions.has_layout(name, graph))
            and graph.info(name).rank == rank
        ]
        order = Order(tuple(positions), graph.info(node.output).sizes[1] if is_padded else 0)
        node.proto.attribute.extend(helper.make_attribute(*f) for f in order.to_fields().items())
        self._transpose(node, positions, rank)

    def _is_gemm(self, node: Node) -> bool:
        """Whether it is a convolution that TensorRT would make a product of, in the wrong order."""
        if node.op != "Conv" or self._padded & {node.sources[0], node.output}:
            return False
        outputs, inputs, *kernel = self._graph.info(node.sources[1]).sizes or (0, 0)
        given = node.attributes
        return (
            min(inputs, outputs) >= _GEMM_FROM_CHANNELS
            and len(kernel) < 3
            and {*kernel, *given.get("strides", ()), given.get("group", 1)} == {1}
            and not any(given.get("pads", ()))
            and regions.has_layout(node.output, self._graph)
            and (
                node.sources[0] in self._made_last
                or not self._plugins.isdisjoint(self._graph.scope.readers(node.output))
            )
        )

    def _follow(self, node: Node, rank: int) -> bool:
        """Respells a node that reads a value made channels-last, if it can be and should be."""
        graph = self._graph
        if self._made_last.isdisjoint(n for n in node.sources if regions.has_layout(n, graph)):
            return False
        if any(graph.info(name).rank is None for name in (*node.sources, *node.proto.output)):
            return False
        everything = [position for position, name in enumerate(node.proto.input) if name]
        if elementwise.is_pointwise(node, graph.scope):
            data = regions.data_of(node, graph)
            if self._made_last.isdisjoint(data) or not self._fusable.isdisjoint(data):
                return False
            self._transpose(
                node, [p for p in everything if node.proto.input[p] in node.sources], rank
            )
            return True
        rank = graph.info(node.sources[0]).rank or 0
        if node.op not in RESPELLINGS:
            return False
        if not RESPELLINGS[node.op](node, graph, Move(rank, channels_to_end(range(rank)))):
            return False
        self._transpose(node, everything if node.op == "Concat" else [0], rank)
        return True

    def _keep(self, node: Node, rank: int) -> None:
        graph = self._graph
        if node.op in regions.CONVOLUTIONS:
            if self._is_gemm(node):  # a dilation changes nothing in a 1x1 filter, but prevents that
                set_attribute(node.proto, "dilations", [2] * (rank - 2))
            pad_convolution(node, graph, self._padded)
            self._fusable.update([node.output] if rank > 3 else [])
        elif elementwise.is_pointwise(node, graph.scope):
            if not self._fusable.isdisjoint(regions.data_of(node, graph)):
                self._fusable.add(node.output)
        graph.body.append(node.proto)

    def run(self) -> Layout:
        graph = self._graph
        if not self._plugins:
            return Layout(self._region)
        for node in graph.scope.nodes:
            rank = graph.info(node.output).rank or 0
            if node in self._plugins:
                self._plugin(node, rank)
            elif not self._follow(node, rank):
                self._keep(node, rank)
        walk.replace_nodes(graph.scope.proto, graph.body)
        walk.drop_named(graph.scope.proto.value_info, self._padded)
        walk.prune(graph.scope.proto, self._made_last)
        padded = {name: graph.info(name).sizes[1] for name in self._padded}
        return Layout(self._region, self._last, padded)


def transpose_plugins(model: ModelProto, shapes: Mapping[str, Shape]) -> Layout:
    """Edits `model`, which then suits only TensorRT, and describes its main graph.

    `shapes` are typical ones of its inputs.
    """
    layout = Layout()
    if walk.plugin_nodes(model):
        walk.raise_ir_version(model, 4)
        infos, namer = FixedGraph(model, shapes).infos, walk.Namer(model)
        scopes = list(Graph(model, shapes).walk())  # the main graph comes last
        for scope in scopes[:-1]:
            if any(walk.is_plugin(node.proto) for node in scope.nodes):
                symbolic.resolve(scope)  # ONNX's inference loses the sizes after a filter
        for scope in scopes:
            layout = _Transposer(Editor(scope, {} if scope.parent else infos, namer)).run()
    return layout
