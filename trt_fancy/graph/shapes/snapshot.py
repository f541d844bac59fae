"""A graph as it was when it was first asked about, so that no answer depends on later edits."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto

from trt_fancy.graph import walk
from trt_fancy.graph.body import Body, Node
from trt_fancy.graph.shapes.inference import info_of, tensor_infos


class Dependence(IntEnum):
    """What a tensor's value depends on. Each includes those before it."""

    WEIGHTS = 0
    SHAPES = 1
    DATA = 2


def fill(
    table: dict[str, Any],
    name: str,
    needs: Callable[[str], Iterable[str]],
    compute: Callable[[str], Any],
    unknown: Any,
) -> Any:
    """Computes `table[name]` after the entries that it `needs`, without recursion.

    An entry is `unknown` until it is computed, so a cycle ends too.
    """
    pending = [(name, False)]
    while pending:
        top, is_ready = pending.pop()
        if is_ready:
            table[top] = compute(top)
        elif top not in table:
            table[top] = unknown
            pending += [(top, True), *((source, False) for source in needs(top))]
    return table[name]


class _Detached(Body):
    """Holds the earlier form of a node that has been edited."""

    def _child(self, proto: GraphProto, holder: Node) -> "_Detached":
        return _Detached(proto, self.opset, self.new_name)


def _form(node: Node, body: Body) -> bytes:
    """The serialized node, or nothing for a node that may hold weights."""
    return b"" if node.op == "Constant" or body.subgraphs(node) else node.proto.SerializeToString()


class Snapshot:
    """The producer of each tensor of one body. A tensor that is added later is found in the body.

    inferred: the types and shapes from ONNX's inference of the whole model.
    inputs: the declared inputs, including the initializers that a caller may override.
    arrays: the stored tensors that are in memory, so that they are loaded only once.
    """

    def __init__(
        self, body: Body, inferred: GraphProto, outer: "Snapshot | None", ir_version: int = 4
    ) -> None:
        graph = body.proto
        self.body, self.outer, self.inferred = body, outer, tensor_infos(inferred)
        listed = {tensor.name for tensor in graph.initializer} if ir_version < 4 else ()
        self.inputs = {v.name: info_of(v.type) for v in graph.input if v.name not in listed}
        self.arrays: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()
        self._initializers: dict[str, Any] = {t.values.name: t for t in graph.sparse_initializer}
        self._indexed = 0
        self._index_initializers()
        self._dependences: dict[str, Dependence] = {}
        self._producers: dict[str, tuple[Node, bytes]] = {}
        self._inner: dict[Body, Snapshot] = {}
        self._subgraphs: dict[Node, list[Body]] = {}
        self._positions: dict[str, int] = {}
        for index, node in enumerate(body.current_nodes()):
            self._producers.update(dict.fromkeys(node.proto.output, (node, _form(node, body))))
            if children := body.subgraphs(node):
                self._subgraphs[node] = list(children)
                self._positions |= {name: at for at, name in enumerate(node.proto.output)}
                typed = walk.subgraphs(inferred.node[index]) if inferred.node else ()
                for child, graph in zip(children, typed, strict=False):
                    self._inner[child] = Snapshot(child, graph, self, ir_version)
        self._producers.pop("", None)

    def inner(self, body: Body) -> "Snapshot":
        """The snapshot of one of the subgraphs."""
        if body not in self._inner:
            self._inner[body] = Snapshot(body, GraphProto(), self)
        return self._inner[body]

    def subgraphs(self, node: Node) -> list[Body]:
        return self._subgraphs.get(node) or list(self.body.subgraphs(node))

    def position(self, name: str) -> int:
        """Which output of its producer the tensor is, for a producer that has subgraphs."""
        if name in self._positions:
            return self._positions[name]
        return list(self.body.tensor(name).inputs[0].proto.output).index(name)

    def producer(self, name: str) -> Node | None:
        if name not in self._producers:
            is_given = name in self.inputs or self.initializer(name) is not None
            return None if is_given else self.body.producer(name)
        node, form = self._producers[name]
        if form and form != node.proto.SerializeToString():
            earlier = GraphProto(node=[NodeProto.FromString(form)])
            return _Detached(earlier, self.body.opset, self.body.new_name).nodes[0]
        return node

    def _index_initializers(self) -> None:
        tensors = self.body.proto.initializer
        if len(tensors) != self._indexed:
            self._initializers |= {tensor.name: tensor for tensor in tensors[self._indexed :]}
            self._indexed = len(tensors)

    def initializer(self, name: str) -> TensorProto | SparseTensorProto | None:
        """The initializer of that name, unless a caller may override it."""
        self._index_initializers()
        return None if name in self.inputs else self._initializers.get(name)

    def defines(self, name: str) -> bool:
        """Whether the tensor belongs to this body, and not to an enclosing one."""
        return (
            name in self._producers
            or name in self.inputs
            or self.initializer(name) is not None
            or self.body.producer(name) is not None
        )

    def home(self, name: str) -> "Snapshot":
        return self if not self.outer or self.defines(name) else self.outer.home(name)

    def sources(self, name: str) -> list[str]:
        node = self.producer(name)
        return node.sources if node else []

    def dependence(self, name: str) -> Dependence:
        if name in self._dependences:
            return self._dependences[name]
        if not self.defines(name):
            return self.outer.dependence(name) if self.outer else Dependence.DATA
        return fill(self._dependences, name, self.sources, self._dependence_of, Dependence.DATA)

    def _dependence_of(self, name: str) -> Dependence:
        if self.outer and not self.defines(name):
            return self.outer.dependence(name)
        if (node := self.producer(name)) is None:
            return Dependence.DATA if self.initializer(name) is None else Dependence.WEIGHTS
        if not node.op or node.op.startswith("Random"):
            return Dependence.DATA
        dependence = max(map(self.dependence, node.sources), default=Dependence.WEIGHTS)
        return min(dependence, Dependence.SHAPES) if node.op in ("Shape", "Size") else dependence
