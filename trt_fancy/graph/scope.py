"""One graph or subgraph as onnx-graphsurgeon nodes and tensors, with its types and constants.

graphsurgeon's export loses metadata, overloads and inputs with defaults, so each node here keeps
its proto, and edits are spliced into the original model.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto

from trt_fancy.graph import walk
from trt_fancy.graph.shapes import constants
from trt_fancy.graph.shapes.inference import infer, tensor_infos
from trt_fancy_plugins.io.tensors import TensorInfo, numpy_type

_UNKNOWN = TensorInfo()


class Node(gs.Node):  # type: ignore[misc]
    """`sources` names the values that it reads. `op` is "" unless the operator is ONNX's own."""

    def __init__(self, index: int, proto: NodeProto, sources: list[str], scope: "Scope") -> None:
        made = [scope.tensor(name) for name in proto.output if name]
        read = [scope.tensor(name) for name in sources]
        super().__init__(walk.standard_op(proto), walk.node_name(proto), inputs=read, outputs=made)
        self.__dict__.update(
            index=index, proto=proto, sources=sources, output=next(iter(proto.output), "")
        )

    index: int
    proto: NodeProto
    sources: list[str]
    output: str

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return walk.attributes(self.proto)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return self.index


class Scope:
    def __init__(
        self,
        model: ModelProto,
        graph: GraphProto,
        inferred: GraphProto,
        parent: "Scope | None" = None,
        path: str = "",
        owner: str = "",
    ) -> None:
        self.graph, self.parent, self.path, self.owner = graph, parent, path, owner
        self.opset = walk.opset_of(model)
        self.outputs = {value.name for value in graph.output}
        self._infos = tensor_infos(inferred)
        self._tensors: dict[str, gs.Variable] = {}
        self._values: dict[str, np.ndarray | None] = {}
        self._budget = constants.MAX_TOTAL_ELEMENTS
        self.symbols: Any = None
        """What `symbolic.resolve` found, once it has run."""
        self._own = walk.declared_names(graph).union(*(node.output for node in graph.node))
        overridable = {value.name for value in graph.input} if model.ir_version >= 4 else set()
        self._stored: dict[str, TensorProto | SparseTensorProto] = {
            **{t.name: t for t in graph.initializer if t.name not in overridable},
            **{t.values.name: t for t in graph.sparse_initializer},
        }
        self._foldable = set(self._stored)
        self._static = set(self._stored)
        self.nodes = [self._add(index, proto) for index, proto in enumerate(graph.node)]
        self.children = {
            node.index: [
                Scope(model, inner, typed, self, f"{path}{node.name}/", node.proto.op_type)
                for inner, typed in zip(
                    inners, walk.subgraphs(inferred.node[node.index]), strict=True
                )
            ]
            for node in self.nodes
            if (inners := walk.subgraphs(node.proto))
        }

    @classmethod
    def of(cls, model: ModelProto, shapes: Mapping[str, tuple[int, ...]] | None = None) -> "Scope":
        return cls(model, model.graph, infer(model, shapes))

    def _add(self, index: int, proto: NodeProto) -> Node:
        sources, op = walk.reads(proto), walk.standard_op(proto)
        if op == "CastLike" and self.info(sources[1]).dtype:
            sources = sources[:1]  # only the type of the second input matters
        if op in ("Shape", "Size") or (
            op and not op.startswith("Random") and all(map(self.is_static, sources))
        ):
            self._static.update(proto.output)
        node = Node(index, proto, sources, self)
        self.learn_constant(node)
        return node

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
        branches = dict(zip(names, self.children.get(node.index, ()), strict=False))
        return branches.get("then_branch" if condition else "else_branch")

    def walk(self) -> Iterator["Scope"]:
        """This scope and those inside it, innermost first."""
        for children in self.children.values():
            for child in children:
                yield from child.walk()
        yield self

    def tensor(self, name: str) -> gs.Variable:
        if name not in self._tensors:
            self._tensors[name] = gs.Variable(name)
        return self._tensors[name]

    def info(self, name: str) -> TensorInfo:
        return self._home(name)._infos.get(name, _UNKNOWN)

    def producer(self, name: str) -> Node | None:
        """The node of this scope that makes `name`."""
        made_by = self.tensor(name).inputs
        return made_by[0] if made_by else None

    def readers(self, name: str) -> list[Node]:
        """A node counts once for each use, also from inside its subgraphs."""
        return self.tensor(name).outputs

    def sole_reader(self, name: str) -> Node | None:
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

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
            if node.op == "CastLike" and len(inputs) == 1:
                with np.errstate(over="ignore"):
                    return inputs[0].astype(numpy_type(self.info(node.proto.input[1]).dtype))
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
