"""Spells N x C x L tensors as N x C x L x 1, since channels-last formats begin at rank 4.

TensorRT's parser does that around each 1-D convolution, and takes the axis away again. A plugin or
an engine's end that is to have the convolution's format needs it too. So do the layers in between,
because a reshape there may be a copy.
"""

from collections.abc import Iterable, Mapping

from onnx import ModelProto, helper

from trt_fancy.graph import walk
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.scope import Graph, Node
from trt_fancy.graph.shapes.fixed import FixedGraph
from trt_fancy.rewriting.layout import regions
from trt_fancy.rewriting.layout.axes import RESPELLINGS, Move
from trt_fancy.rewriting.layout.editor import Editor
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.trt.order import Order

RANK = 3

_MOVE = Move(RANK, list(range(RANK + 1)))
_EXTRA_AXIS = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0}
_ANY_RANK = ("AveragePool", "BatchNormalization", "InstanceNormalization", "MaxPool")


class Widener:
    """Each method that takes a node adds it to the graph's body, unless it returns False.

    A value keeps its name and rank too, through a Squeeze that is pruned if nothing reads it.
    """

    def __init__(self, graph: Editor) -> None:
        self._graph = graph
        self.wide: dict[str, str] = {}
        """Each value's form with the extra axis, if it has one."""

    def give(self, name: str, wide: str) -> None:
        """Makes the value `name` of its wide form."""
        self.wide[name] = wide
        self._graph.scope.learn_shape(name, [None] * RANK)
        self._graph.emit_with("Squeeze", wide, "axes", [RANK], since=13, output=name)

    def widened(self, name: str, rank: int = RANK) -> str:
        graph = self._graph
        if name not in self.wide:
            if stored := graph.scope.stored(name):
                tensor = graph.scope.proto.initializer.add()
                tensor.CopyFrom(stored)
                tensor.name = self.wide[name] = graph.namer(f"{name}.wide")
                tensor.dims.append(1)
            else:
                graph.scope.learn_shape(name, [None] * rank)
                self.wide[name] = graph.emit_with("Unsqueeze", name, "axes", [rank], since=13)
        return self.wide[name]

    def _add(self, node: Node, ranks: Mapping[int, int]) -> None:
        """Widens the outputs, and the inputs at the positions whose `ranks` are given."""
        proto = node.proto
        for position, rank in ranks.items():
            proto.input[position] = self.widened(proto.input[position], rank)
        renamed = {name: self._graph.namer(f"{name}.wide") for name in proto.output if name}
        proto.output[:] = [renamed.get(name, name) for name in proto.output]
        self._graph.body.append(proto)
        for name, wide in renamed.items():
            self.give(name, wide)

    def _add_windowed(self, node: Node, positions: Iterable[int]) -> None:
        for attribute in node.proto.attribute:
            if attribute.name == "pads":
                attribute.ints[:] = [attribute.ints[0], 0, attribute.ints[1], 0]
            elif attribute.name in _EXTRA_AXIS:
                attribute.ints.append(_EXTRA_AXIS[attribute.name])
        self._add(node, dict.fromkeys(positions, RANK))

    def convolution(self, node: Node) -> bool:
        if node.op not in regions.CONVOLUTIONS or "output_shape" in node.attributes:
            return False
        weights = self._graph.scope.stored(node.sources[1])
        if weights is None or len(weights.dims) != RANK:
            return False
        self._add_windowed(node, [0, 1])
        return True

    def pointwise(self, node: Node) -> bool:
        """For a node whose inputs broadcast. Scalars, such as the bounds of Clip, stay."""
        inputs = {p: name for p, name in enumerate(node.proto.input) if name in node.sources}
        ranks = {position: self._graph.info(name).rank for position, name in inputs.items()}
        tensors = {position: rank for position, rank in ranks.items() if rank}
        if None in ranks.values() or max(tensors.values(), default=0) != RANK:
            return False
        self._add(node, tensors)
        return True

    def plugin(self, node: Node) -> None:
        """Operands that stay as they are still broadcast rightly: operators never see the axis."""
        graph = self._graph
        positions = tuple(
            position
            for position, name in enumerate(node.sources)
            if graph.info(name).rank == RANK
            and (position == 0 or name in self.wide or regions.has_layout(name, graph))
        )
        fields = Order(widened=positions).to_fields()
        node.proto.attribute.extend(helper.make_attribute(*field) for field in fields.items())
        self._add(node, dict.fromkeys(positions, RANK))

    def follow(self, node: Node) -> bool:
        """For any other node that reads a widened tensor, and can do its work with the axis."""
        graph = self._graph
        data = node.sources if node.op == "Concat" else node.sources[:1]

        def any_is_wide(names: list[str]) -> bool:
            return any(name in self.wide and graph.info(name).rank == RANK for name in names)

        if not any_is_wide(node.sources):
            return False
        if elementwise.is_pointwise(node, graph.scope):
            return self.pointwise(node)
        if walk.is_plugin(node.proto):
            if graph.info(data[0]).rank != RANK or not regions.takes_channels_last(node, graph):
                return False
            self.plugin(node)
        elif not any_is_wide(data):
            return False
        elif node.op in _ANY_RANK and len(node.proto.output) == 1:
            self._add_windowed(node, [0])
        elif node.op in RESPELLINGS and RESPELLINGS[node.op](node, graph, _MOVE):
            self._add(node, dict.fromkeys(range(len(data)), RANK))
        else:
            return False
        return True


def _widen(graph: Editor) -> set[str]:
    """Returns the values that may have lost their last reader."""
    last = regions.channels_last_plugins(graph, regions.channels_last_values(graph))
    plugins = {node for node in last if graph.info(node.sources[0]).rank == RANK}
    if not plugins:
        return set()
    widener = Widener(graph)
    for node in graph.scope.nodes:
        if node in plugins:
            widener.plugin(node)
        elif not (widener.convolution(node) or widener.follow(node)):
            graph.body.append(node.proto)
    walk.replace_nodes(graph.scope.proto, graph.body)
    return set(widener.wide)


def widen_plugins(model: ModelProto, shapes: Mapping[str, Shape]) -> None:
    """Edits `model`, which then suits only full TensorRT. `shapes` are typical of its inputs."""
    if walk.plugin_nodes(model):
        walk.raise_ir_version(model, 4)
        infos, namer = FixedGraph(model, shapes).infos, walk.Namer(model)
        unread: set[str] = set()
        for scope in Graph(model, shapes).walk():
            unread |= _widen(Editor(scope, {} if scope.parent else infos, namer))
            walk.prune(scope.proto, unread)
