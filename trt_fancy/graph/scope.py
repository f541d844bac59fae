"""A graph or subgraph together with what is known of its tensors: types, shapes and constants."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, SparseTensorProto, TensorProto

from trt_fancy.graph import walk
from trt_fancy.graph.body import Body
from trt_fancy.graph.body import Node as Node
from trt_fancy.graph.shapes import constants
from trt_fancy.graph.shapes.inference import infer, tensor_infos
from trt_fancy_plugins.io.tensors import TensorInfo, numpy_type

_UNKNOWN = TensorInfo()


class Scope(Body):
    """What it knows is worked out when it is first asked for, and describes the graph as it was
    then. A pass may go on asking while it edits. `Graph.tidy` makes it start again.
    """

    _is_analysed = False
    symbols: Any = None
    """What `symbolic.resolve` found, once it has run."""

    def _child(self, proto: GraphProto, holder: Node) -> "Scope":
        return Scope(proto, self.opset, self.new_name, self, holder)

    def _analyse(self) -> None:
        assert self.parent
        self.parent._analyse()

    def _adopt_types(self, inferred: GraphProto, ir_version: int) -> None:
        graph, nodes = self.proto, list(self.current_nodes())
        self._is_analysed, self.symbols = True, None
        self._infos = tensor_infos(inferred)
        self._values: dict[str, np.ndarray | None] = {}
        self._budget = constants.MAX_TOTAL_ELEMENTS
        self._own = walk.declared_names(graph).union(*(node.output for node in graph.node))
        overridable = {value.name for value in graph.input} if ir_version >= 4 else set()
        self._stored: dict[str, TensorProto | SparseTensorProto] = {
            **{t.name: t for t in graph.initializer if t.name not in overridable},
            **{t.values.name: t for t in graph.sparse_initializer},
        }
        self._foldable = set(self._stored)
        self._static = set(self._stored)
        for node in nodes:
            if node.op in ("Shape", "Size") or (
                node.op
                and not node.op.startswith("Random")
                and all(map(self.is_static, node.sources))
            ):
                self._static.update(node.proto.output)
            self.learn_constant(node)
        for index, node in enumerate(nodes):
            if children := self.subgraphs(node):
                for child, typed in zip(
                    children, walk.subgraphs(inferred.node[index]), strict=True
                ):
                    child._adopt_types(typed, ir_version)

    def learn_constant(self, node: Node, value: np.ndarray | None = None) -> None:
        """Records the node's `value`, or else that it can be folded if its inputs now can."""
        if value is not None:
            self._values[node.output] = value
        if value is not None or (
            node.op in constants.FOLDABLE
            and all(name in self._home(name)._foldable for name in node.sources)
        ):
            self._foldable.update(node.proto.output)

    def learn_shape(self, name: str, sizes: Sequence[int | None]) -> None:
        """Fills in what ONNX's own inference left unknown."""
        info = self.info(name)
        known = info.shape if info.rank == len(sizes) else None
        pairs = zip(sizes, known or [None] * len(sizes), strict=True)
        self._infos[name] = TensorInfo(info.dtype, tuple(b if a is None else a for a, b in pairs))

    def _home(self, name: str) -> "Scope":
        if not self._is_analysed:
            self._analyse()
        return self if name in self._own or not self.parent else self.parent._home(name)

    def taken_branch(self, node: Node) -> "Scope | None":
        """The branch that always runs, if `node` is an If whose condition is a constant."""
        condition = self.constant(node.sources[0]) if node.op == "If" and node.sources else None
        if condition is None or condition.size != 1:
            return None
        return self.branch(node, bool(condition.item()))

    def branch(self, node: Node, condition: bool) -> "Scope | None":
        """The one that an If runs for this value of its condition."""
        names = [attribute.name for attribute in node.proto.attribute if attribute.HasField("g")]
        branches = dict(zip(names, self.subgraphs(node), strict=False))
        return branches.get("then_branch" if condition else "else_branch")

    def info(self, name: str) -> TensorInfo:
        return self._home(name)._infos.get(name, _UNKNOWN)

    def is_static(self, name: str) -> bool:
        """Whether the value depends on weights and shapes alone."""
        return name in self._home(name)._static

    def stored(self, name: str) -> TensorProto | None:
        """The initializer or Constant tensor behind `name`, however large."""
        home = self._home(name)
        node = home.producer(name)
        tensor = (
            node.attributes.get("value")
            if node and node.op == "Constant"
            else home._stored.get(name)
        )
        return tensor if isinstance(tensor, TensorProto) else None

    def constant(self, name: str) -> np.ndarray | None:
        """The value of `name`, if it is a constant within the folding limits."""
        home = self._home(name)
        if name not in home._foldable:
            return None
        pending = [name]
        while name not in home._values:  # a loop, because chains of constants can be deep
            node = home.producer(pending[-1])
            sources = node.sources if node else []
            if missing := [n for n in sources if n in home._own and n not in home._values]:
                pending += missing
            elif (top := pending.pop()) not in home._values:
                home._values[top] = home._evaluate(top, node)
        return home._values[name]

    def _evaluate(self, name: str, node: Node | None) -> np.ndarray | None:
        if self._budget < 0:
            return None
        if node is None:
            value = constants.from_tensor(self._stored[name])
        else:
            inputs = [v for v in map(self.constant, node.sources) if v is not None]
            if len(inputs) < len(node.sources):
                return None
            if node.op == "CastLike":
                dtype = self.info(node.proto.input[1]).dtype
                with np.errstate(over="ignore"):
                    return inputs[0].astype(numpy_type(dtype)) if dtype else None
            value = constants.evaluate(node.proto, inputs, self.opset)
        if value is None or value.dtype.kind in "OSUc":
            return None
        self._budget -= value.size
        return value

    def scalar(self, name: str, beside: str) -> float | None:
        """The value of a one-element constant that cannot raise the rank of the tensor `beside`."""
        value = self.constant(name)
        if value is None or value.size != 1 or value.ndim > (self.info(beside).rank or 0):
            return None
        return float(value.reshape(()))


class Graph(Scope):
    """The main graph of `model`, which its edits change in place.

    `shapes` are those to assume for the inputs. By default, the declared ones.
    """

    def __init__(self, model: ModelProto, shapes: Mapping[str, tuple[int, ...]] | None = None):
        self.model, self._shapes = model, shapes
        super().__init__(model.graph, walk.opset_of(model), lambda wish: self._namer(wish))

    @cached_property
    def _namer(self) -> walk.Namer:
        return walk.Namer(self.model)

    def _analyse(self) -> None:
        for scope in self.walk():
            scope.write_order()
        self._adopt_types(infer(self.model, self._shapes), self.model.ir_version)

    def with_types(self, inferred: GraphProto) -> "Graph":
        """Takes the types and shapes that a graph of the same structure declares."""
        self._adopt_types(inferred, self.model.ir_version)
        return self

    def assume(self, shapes: Mapping[str, tuple[int, ...]] | None) -> None:
        """Forgets what was known of the tensors, and takes these shapes for the inputs."""
        self._shapes = shapes
        for scope in self.walk():
            scope._is_analysed, scope.symbols = False, None

    def tidy(self) -> bool:
        if was_edited := super().tidy():
            self.assume(self._shapes)
        return was_edited

    def save(self) -> ModelProto:
        """`model`, with every edit."""
        self.tidy()
        return self.model
