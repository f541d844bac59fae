"""Unsqueezes N x C x L tensors to N x C x L x 1, since channels-last formats begin at rank 4.

TensorRT's parser does that around each 1-D convolution, and takes the axis away again. A plugin or
an engine's input or output that is to have the convolution's format needs it too. So do the layers
in between, because a reshape there may be a copy.
"""

import copy
from collections.abc import Iterable, Mapping

from trt_fancy.graph import walk
from trt_fancy.graph.body import Insertion
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.ops.categories import CONVOLUTIONS
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.layout import regions
from trt_fancy.rewriting.layout.axes import AXIS_UPDATES, Move
from trt_fancy.rewriting.layout.transposing import transpose_plugins
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.trt.order import Order

RANK = 3

_MOVE = Move(RANK, list(range(RANK + 1)))
_EXTRA_AXIS = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0}
_ANY_RANK = ("AveragePool", "BatchNormalization", "InstanceNormalization", "MaxPool")


class Widener:
    """Each method that takes a node gives it the extra axis, unless the method returns False.

    Its outputs are also squeezed again, under their old names, for any node that needs that.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.wide: dict[str, str] = {}
        """Each tensor's form with the extra axis, if it has one."""
        self._ranks: dict[str, int] = {}
        """The ranks of those tensors, which inference may not know."""

    def _rank(self, name: str) -> int | None:
        return self._ranks.get(name) or self._scope.info(name).rank

    def squeeze(self, wide: str, name: str, out: Insertion) -> None:
        """Makes the tensor `name` from its form with the extra axis."""
        self.wide[name], self._ranks[name] = wide, RANK
        out.emit("Squeeze", wide, axes=[RANK], output=name)

    def widened(self, name: str, out: Insertion, rank: int = RANK) -> str:
        if name not in self.wide:
            if stored := self._scope.stored(name):
                tensor = copy.copy(stored)
                tensor.name = self._scope.new_name(f"{name}.wide")
                tensor.dims.append(1)
                self.wide[name] = out.initializer(tensor)
            else:
                self._ranks[name] = rank
                self.wide[name] = out.emit("Unsqueeze", name, axes=[rank])
        return self.wide[name]

    def _add(self, node: Node, ranks: Mapping[int, int]) -> None:
        """Widens the outputs, and the inputs at the positions whose `ranks` are given."""
        scope = self._scope
        for position, rank in ranks.items():
            node.set_input(position, self.widened(node.input(position), scope.before(node), rank))
        renamed = {name: scope.new_name(f"{name}.wide") for name in node.proto.output if name}
        node.set_outputs(renamed.get(name, name) for name in node.proto.output)
        for name, wide in renamed.items():
            self.squeeze(wide, name, scope.after(node))

    def _add_windowed(self, node: Node, positions: Iterable[int]) -> None:
        given = node.attributes
        extended = {key: [*given[key], last] for key, last in _EXTRA_AXIS.items() if key in given}
        if pads := given.get("pads"):
            extended["pads"] = [pads[0], 0, pads[1], 0]
        node.set_attributes(**extended)
        self._add(node, dict.fromkeys(positions, RANK))

    def convolution(self, node: Node) -> bool:
        if node.op not in CONVOLUTIONS or "output_shape" in node.attributes:
            return False
        weights = self._scope.stored(node.sources[1])
        if weights is None or len(weights.dims) != RANK:
            return False
        self._add_windowed(node, [0, 1])
        return True

    def pointwise(self, node: Node) -> bool:
        """For a node whose inputs broadcast. Scalars, such as the bounds of Clip, stay."""
        inputs = {p: name for p, name in enumerate(node.proto.input) if name in node.sources}
        ranks = {position: self._rank(name) for position, name in inputs.items()}
        tensors = {position: rank for position, rank in ranks.items() if rank}
        if None in ranks.values() or max(tensors.values(), default=0) != RANK:
            return False
        self._add(node, tensors)
        return True

    def plugin(self, node: Node) -> None:
        """Operands that stay as they are still broadcast rightly: operators never see the axis."""
        scope = self._scope
        positions = tuple(
            position
            for position, name in enumerate(node.sources)
            if self._rank(name) == RANK
            and (position == 0 or name in self.wide or regions.has_layout(name, scope))
        )
        node.set_attributes(**Order(widened=positions).to_fields())
        self._add(node, dict.fromkeys(positions, RANK))

    def follow(self, node: Node) -> bool:
        """For any other node that reads a widened tensor, and can do its work with the axis."""
        scope = self._scope
        data = node.sources if node.op == "Concat" else node.sources[:1]

        def any_is_wide(names: list[str]) -> bool:
            return any(name in self.wide and self._rank(name) == RANK for name in names)

        if not any_is_wide(node.sources):
            return False
        if elementwise.is_pointwise(node, scope):
            return self.pointwise(node)
        if walk.is_plugin(node.proto):
            if self._rank(data[0]) != RANK or not regions.takes_channels_last(node, scope):
                return False
            self.plugin(node)
        elif not any_is_wide(data):
            return False
        elif node.op in _ANY_RANK and len(node.proto.output) == 1:
            self._add_windowed(node, [0])
        elif node.op in AXIS_UPDATES and AXIS_UPDATES[node.op](node, scope, _MOVE):
            self._add(node, dict.fromkeys(range(len(data)), RANK))
        else:
            return False
        return True


def widen_plugins(graph: Graph, shapes: Mapping[str, Shape]) -> None:
    """Edits `graph`, which then suits only full TensorRT. `shapes` are typical of its inputs."""
    if not walk.plugin_nodes(graph.save()):
        return
    transpose_plugins(graph, shapes, only_generated=True)
    graph.assume(shapes, ranks=True)
    for scope in graph.walk():
        last = regions.channels_last_plugins(scope, regions.channels_last_values(scope))
        plugins = {node for node in last if scope.info(node.sources[0]).rank == RANK}
        widener = Widener(scope)
        for node in scope.nodes if plugins else ():
            if node in plugins:
                widener.plugin(node)
            elif not widener.convolution(node):
                widener.follow(node)
    graph.tidy()
