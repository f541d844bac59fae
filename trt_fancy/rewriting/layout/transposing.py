"""Transposes plugins, and the layers around them, to N x ... x C for TensorRT-RTX.

It gives plugins only LINEAR tensors, and would copy on each side of one. A Transpose next to a
convolution costs nothing, but TensorRT would carry out one that feeds any other layer. So the
layers after a plugin are transposed too, as far as the next convolution.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from trt_fancy.graph import nodes, walk
from trt_fancy.graph.builder import NodeBuilder
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.ops.categories import CONVOLUTIONS
from trt_fancy.graph.ops.regrouping import regrouping
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.functions import FunctionLibrary
from trt_fancy.rewriting.layout import regions
from trt_fancy.rewriting.layout.axes import AXIS_UPDATES, Move
from trt_fancy.rewriting.layout.padding import pad_convolution, padded_plugins
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.trt.order import Order, channels_from_end, channels_to_end

_GEMM_FROM_CHANNELS = 256
"""TensorRT makes a matrix product of a 1x1 convolution with this many channels in and out."""


@dataclass(frozen=True)
class TensorLayouts:
    """What became of a graph's tensors.

    channels_last: those that TensorRT keeps in that layout.
    transposed: the name of each one's N x ... x C form, if it has one.
    padded: the real number of channels of each that has gained some.
    regrouped: the input and the three results of each regrouping of positions into channels.
    """

    channels_last: set[str] = field(default_factory=set)
    transposed: dict[str, str] = field(default_factory=dict)
    padded: dict[str, int] = field(default_factory=dict)
    regrouped: list[list[str]] = field(default_factory=list)


class _Transposer:
    def __init__(self, scope: Scope, library: FunctionLibrary, only_generated: bool) -> None:
        self._scope, self._library = scope, library
        self._region = regions.channels_last_values(scope)
        self._plugins = (
            set() if only_generated else regions.channels_last_plugins(scope, self._region)
        )
        self._generated = {node for node in scope.nodes if walk.is_region(node.proto)}
        self._fusable: set[str] = set()
        """What a 2-D or 3-D convolution makes, and the pointwise maths that it may take in."""
        self._padded = {
            name
            for node in padded_plugins(self._plugins, scope)
            for name in (node.output, *regions.data_of(node, scope))
        }
        self._made_last: set[str] = set()
        self._last: dict[str, str] = {}
        """The channels-last form of each value that has one."""

    def _read(self, name: str, rank: int, out: NodeBuilder) -> str:
        """The channels-last form of a tensor that broadcasts to `rank`."""
        info = self._scope.info(name)
        if not info.rank or (info.rank < rank and self._scope.stored(name) and info.count == 1):
            return name
        if info.rank < rank:
            name = out.emit("Unsqueeze", name, axes=list(range(rank - info.rank)))
        if name not in self._last:
            self._last[name] = out.emit("Transpose", name, perm=channels_to_end(range(rank)))
        return self._last[name]

    def _transpose(self, node: Node, positions: list[int], rank: int) -> None:
        """Each output is also transposed back, under its old name, for any node that needs that."""
        scope = self._scope
        names = [name for name in node.proto.output if scope.info(name).rank == rank]
        renamed = {name: scope.new_name(f"{name}.last") for name in names}
        for position in positions:
            node.set_input(position, self._read(node.input(position), rank, scope.before(node)))
        node.set_outputs(renamed.get(name, name) for name in node.proto.output)
        for name, last in renamed.items():
            perm = channels_from_end(range(rank))
            scope.after(node).emit("Transpose", last, output=name, perm=perm)
        self._last |= renamed
        self._made_last.update(renamed)

    def _plugin(self, node: Node, rank: int) -> None:
        scope, is_padded = self._scope, node.output in self._padded
        positions = [
            position
            for position, name in enumerate(node.sources)
            if (name in self._padded if is_padded else regions.has_layout(name, scope))
            and scope.info(name).rank == rank
        ]
        order = Order(tuple(positions), scope.info(node.output).sizes[1] if is_padded else 0)
        node.set_attributes(**order.to_fields())
        self._transpose(node, positions, rank)

    def _lay_out_generated(self, node: Node) -> None:
        """Its program says how its tensors are ordered, so it needs no other field for that."""
        scope, op = self._scope, nodes.generated_op(node.proto)
        inputs, outputs = list(node.proto.input), list(node.proto.output)
        op, orders = op.reordered([name in self._region for name in (*inputs, *outputs)])
        node.set_attributes(**op.to_fields())
        self._library.attach(node.proto, op, scope.dtype(inputs[0]), None)
        for position, (name, order) in enumerate(zip(inputs, orders, strict=False)):
            if order and order == channels_to_end(range(len(order))):
                node.set_input(position, self._read(name, len(order), scope.before(node)))
            elif order:
                node.set_input(position, scope.before(node).emit("Transpose", name, perm=order))
        for name, order in zip(outputs, orders[len(inputs) :], strict=True):
            if order:
                last = scope.new_name(f"{name}.last")
                node.set_outputs(last if old == name else old for old in node.proto.output)
                scope.after(node).emit(
                    "Transpose", last, output=name, perm=np.argsort(order).tolist()
                )
                if order == channels_to_end(range(len(order))):
                    self._last[name] = last
                    self._made_last.add(name)

    def _is_gemm(self, node: Node) -> bool:
        """Whether it is a convolution that TensorRT would make a product of, in the wrong order."""
        if node.op != "Conv" or self._padded & {node.sources[0], node.output}:
            return False
        outputs, inputs, *kernel = self._scope.info(node.sources[1]).sizes or (0, 0)
        given = node.attributes
        return (
            min(inputs, outputs) >= _GEMM_FROM_CHANNELS
            and len(kernel) < 3
            and {*kernel, *given.get("strides", ()), given.get("group", 1)} == {1}
            and not any(given.get("pads", ()))
            and regions.has_layout(node.output, self._scope)
            and (
                node.sources[0] in self._made_last
                or any(
                    r in self._plugins or r in self._generated
                    for r in self._scope.readers(node.output)
                )
            )
        )

    def _follow(self, node: Node, rank: int) -> bool:
        """Transposes a node that reads a transposed tensor, if that is possible and useful."""
        scope = self._scope
        if self._made_last.isdisjoint(n for n in node.sources if regions.has_layout(n, scope)):
            return False
        if any(scope.info(name).rank is None for name in (*node.sources, *node.proto.output)):
            return False
        everything = [position for position, name in enumerate(node.proto.input) if name]
        if elementwise.is_pointwise(node, scope):
            data = regions.data_of(node, scope)
            if self._made_last.isdisjoint(data) or not self._fusable.isdisjoint(data):
                return False
            self._transpose(
                node, [p for p in everything if node.proto.input[p] in node.sources], rank
            )
            return True
        rank = scope.info(node.sources[0]).rank or 0
        # In the other order, a Resize is a gather that takes eight times as long.
        if node.op not in AXIS_UPDATES or node.op == "Resize":
            return False
        if not AXIS_UPDATES[node.op](node, scope, Move(rank, channels_to_end(range(rank)))):
            return False
        self._transpose(node, everything if node.op == "Concat" else [0], rank)
        return True

    def _keep(self, node: Node, rank: int) -> None:
        scope = self._scope
        if node.op in CONVOLUTIONS:
            if self._is_gemm(node):  # a dilation changes nothing in a 1x1 filter, but prevents that
                node.set_attributes(dilations=[2] * (rank - 2))
            pad_convolution(node, scope, self._padded)
            self._fusable.update([node.output] if rank > 3 else [])
        elif elementwise.is_pointwise(node, scope):
            if not self._fusable.isdisjoint(regions.data_of(node, scope)):
                self._fusable.add(node.output)

    def run(self) -> TensorLayouts:
        scope = self._scope
        if not (self._plugins or self._generated):
            return TensorLayouts(self._region)
        found = filter(None, (regrouping(node, scope) for node in scope.nodes))
        regrouped = [[steps[0].input(0), *(node.output for node in steps)] for steps in found]
        for node in scope.nodes:
            rank = scope.info(node.output).rank or 0
            if node in self._plugins:
                self._plugin(node, rank)
            elif node in self._generated:
                self._lay_out_generated(node)
            elif not self._follow(node, rank):
                self._keep(node, rank)
        walk.drop_named(scope.proto.value_info, self._padded)
        padded = {name: scope.info(name).sizes[1] for name in self._padded}
        return TensorLayouts(self._region, self._last, padded, regrouped)


def transpose_plugins(
    graph: Graph, shapes: Mapping[str, Shape], only_generated: bool = False
) -> TensorLayouts:
    """Edits `graph`, which then suits only TensorRT. The result describes its main scope.

    `shapes` are typical ones of its inputs. The sizes that follow from them only decide speed.
    `only_generated` leaves the plugins that can take full TensorRT's channels-last formats.
    """
    if not walk.plugin_nodes(graph.save()):
        return TensorLayouts()
    walk.raise_ir_version(graph.model, 4)
    graph.assume(shapes, ranks=True)
    library = FunctionLibrary(graph.model)
    *_, layouts = [_Transposer(scope, library, only_generated).run() for scope in graph.walk()]
    graph.tidy()
    if any(walk.is_region(node.proto) for node in graph.nodes):
        library.commit()
    return layouts
