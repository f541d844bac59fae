"""A graph or subgraph together with what is known of its tensors: types, shapes and constants."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from trt_fancy.graph import walk
from trt_fancy.graph.body import Body
from trt_fancy.graph.body import Node as Node
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.shapes.inference import infer, is_anonymous
from trt_fancy.graph.shapes.lengths import Polynomial
from trt_fancy.graph.shapes.propagator import Premises, Propagator
from trt_fancy.graph.shapes.rules import Call, Lengths, argument
from trt_fancy.graph.shapes.snapshot import Dependence, Snapshot
from trt_fancy_plugins.io.tensors import TensorInfo

_UNKNOWN = TensorInfo()


class Scope(Body):
    """Works out what it is asked, for the graph as it was at the first question.

    A pass may go on asking while it edits, also about the tensors that it adds. `Graph.tidy` makes
    the scope start again. Only `info` depends on the input shapes that the graph was given. Every
    other answer holds for all the inputs that the model declares, except those from `optimistic`.
    """

    def _child(self, proto: GraphProto, holder: Node) -> "Scope":
        return Scope(proto, self.opset, self.new_name, self, holder)

    @cached_property
    def _facts(self) -> Propagator:
        assert self.parent
        return self.parent._facts.inner(self)

    @cached_property
    def optimistic(self) -> Propagator:
        """Knows more sizes, by the assumptions of `Premises.is_optimistic`, and takes an unknown
        rank from the given input shapes. Filters and norms need that to match their sizes."""
        assert self.parent
        return self.parent.optimistic.inner(self)

    @cached_property
    def declared_types(self) -> dict[str, int]:
        """The element types of the scope's inputs and initializers, which take no inference."""
        inputs = {value.name: value.type.tensor_type.elem_type for value in self.proto.input}
        return inputs | {tensor.name: tensor.data_type for tensor in self.proto.initializer}

    def _trusts_ranks(self) -> bool:
        assert self.parent
        return self.parent._trusts_ranks()

    def propagator(self, premises: Premises, guide: Propagator | None = None) -> Propagator:
        """Answers about the same graph under other premises, such as fixed input shapes."""
        if self.parent:
            return self.parent.propagator(premises, guide).inner(self)
        return Propagator(self._facts.snapshot, premises, guide)

    def _inferred(self, name: str) -> TensorInfo:
        return self._facts.snapshot.home(name).inferred.get(name, _UNKNOWN)

    def dtype(self, name: str) -> str:
        """The element type, or "" if it is not known. This is cheaper than `info`."""
        return self._inferred(name).dtype or self._facts.info(name).dtype

    def info(self, name: str) -> TensorInfo:
        """The type, and the shape at the input shapes that the graph was given. The rank is
        unknown unless it holds for all inputs, or `Graph.assume` was told to trust it.

        ONNX's inference of the whole model answers where it can. A size that is not a number has
        the name that ONNX gave it, or None.
        """
        inferred = self._inferred(name)
        if inferred.shape is not None and not any(map(is_anonymous, inferred.shape)):
            return inferred
        found = (self.optimistic.guide or self._facts).info(name)
        if inferred.shape is None and not self._trusts_ranks() and self.shape(name) is None:
            return TensorInfo(inferred.dtype or found.dtype)
        shape = inferred.shape if found.shape is None else found.shape
        if found.shape and inferred.shape and found.rank == inferred.rank:
            pairs = zip(found.shape, inferred.shape, strict=True)
            shape = tuple(named if size is None else size for size, named in pairs)
        return TensorInfo(inferred.dtype or found.dtype, shape)

    def shape(self, name: str) -> Lengths | None:
        """Each length is an int or a polynomial. None if even the rank is not known."""
        return self._facts.shape(name)

    def is_static(self, name: str) -> bool:
        """Whether the tensor depends on weights and shapes alone."""
        return self._facts.snapshot.dependence(name) <= Dependence.SHAPES

    def is_weight(self, name: str) -> bool:
        """Whether the tensor depends on weights alone, and not on the shape of an input."""
        return self._facts.snapshot.dependence(name) == Dependence.WEIGHTS

    def stored(self, name: str) -> TensorProto | None:
        """The initializer or Constant tensor behind `name`, however large."""
        home = self._facts.snapshot.home(name)
        node = home.body.producer(name)
        is_constant = node and node.op == "Constant"
        tensor = node.attributes.get("value") if node and is_constant else home.initializer(name)
        return tensor if isinstance(tensor, TensorProto) else None

    def constant(self, name: str) -> np.ndarray | None:
        """The value of `name`, if it is a constant within the folding limits."""
        return self._facts.constant(name) if self.is_static(name) else None

    def values(self, name: str) -> list[Any] | None:
        """The elements of a small constant, or of a tensor of lengths."""
        return self._facts.values(name) if self.is_static(name) else None

    def scalar(self, name: str, beside: str) -> float | None:
        """The value of a one-element constant that cannot raise the rank of the tensor `beside`."""
        value = self.constant(name)
        if value is None or value.size != 1:
            return None
        fits = not value.ndim or value.ndim <= (self.info(beside).rank or 0)
        return float(value.reshape(())) if fits else None

    def argument(self, node: Node, key: str, default: Iterable[Any] = ()) -> list[Any] | None:
        """The numbers of an argument such as `axes`, be it an attribute or an input at this opset.

        It is `default` if the node leaves it out, and None if it is not a small constant.
        """
        values = argument(node, key, self.opset, self.values, default)
        return None if values and any(isinstance(n, Polynomial) for n in values) else values

    def call(self, node: Node) -> Call:
        """The node with the `optimistic` shapes and arguments of its inputs."""
        return Call(node, self.opset, self.optimistic.shape, self.optimistic.values)

    def keeps_shape(self, node: Node) -> bool:
        """Whether `node` is a Reshape that does nothing."""
        shape = self.optimistic.shape(node.output) if node.op == "Reshape" else None
        return shape is not None and shape == self.optimistic.shape(node.sources[0])

    def shape_readers(self, members: Iterable[Node], output: str) -> list[Node] | None:
        """The nodes that only measure the inner tensors of a block, and can be removed with it.

        None if anything else needs one of those tensors, or what was measured from them.

        Args:
            members: The nodes of the block.
            output: The one tensor of theirs that stays.
        """
        inside, found = set(members), []
        pending = [n for node in inside for n in node.proto.output if n not in ("", output)]
        while pending:
            name = pending.pop()
            if name in self.outputs:
                return None
            for reader in set(self.readers(name)) - inside:
                if not self.is_static(reader.output):
                    return None
                inside.add(reader)
                found.append(reader)
                pending += filter(None, reader.proto.output)
        return sorted(found, key=lambda node: node.index)

    def detach_type_readers(self, names: Container[str]) -> None:
        """Turns each CastLike that takes its type from one of `names` into a Cast, so that those
        tensors can be removed."""
        for scope in self.walk():
            for node in scope.nodes:
                if node.op == "CastLike" and node.input(1) in names and scope.dtype(node.input(1)):
                    node.set_attributes(to=onnx_type(scope.dtype(node.input(1))))
                    node.set_op("Cast")
                    node.set_inputs(node.sources[:1])

    def taken_branch(self, node: Node) -> "Scope | None":
        """The branch that always runs, if `node` is an If whose condition is a constant."""
        is_decided = node.op == "If" and self.is_static(node.input(0))
        return self._facts.taken_branch(node) if is_decided else None


class Graph(Scope):
    """The main graph of `model`, which its edits change in place.

    `shapes` are those to assume for the inputs. By default, the declared ones.
    """

    def __init__(self, model: ModelProto, shapes: Mapping[str, tuple[int, ...]] | None = None):
        self.reload(model, shapes)

    def reload(
        self, model: ModelProto, shapes: Mapping[str, tuple[int, ...]] | None = None
    ) -> None:
        """Starts again from `model`. The nodes and scopes from before are no longer valid."""
        self.__dict__.clear()
        self.model, self._shapes, self._has_typical_ranks = model, shapes, False
        super().__init__(model.graph, walk.opset_of(model), lambda wish: self._namer(wish))

    @cached_property
    def _namer(self) -> walk.Namer:
        return walk.Namer(self.model)

    @cached_property
    def _facts(self) -> Propagator:
        for scope in self.walk():
            scope.write_order()
        snapshot = Snapshot(self, infer(self.model, self._shapes), None, self.model.ir_version)
        return Propagator(snapshot, Premises())

    @cached_property
    def optimistic(self) -> Propagator:
        typical = Premises(self._shapes or {}, is_optimistic=True)
        guide = self.propagator(typical) if self._shapes else None
        return self.propagator(Premises(is_optimistic=True), guide)

    def _trusts_ranks(self) -> bool:
        return self._has_typical_ranks

    def assume(self, shapes: Mapping[str, tuple[int, ...]] | None, ranks: bool = False) -> None:
        """Forgets what was known of the tensors, and takes these shapes for the inputs.

        `ranks` trusts the ranks at those shapes, as a build may: TensorRT allows no other.
        """
        self._shapes, self._has_typical_ranks = shapes, ranks
        for scope in self.walk():
            for cached in ("_facts", "optimistic", "declared_types"):
                scope.__dict__.pop(cached, None)

    def assume_fp32(self, dtypes: Container[str]) -> None:
        """Reports the tensors of these types as FP32, until the next `assume` or `tidy`."""
        self.assume(self._shapes)
        for infos in (scope._facts.snapshot.inferred for scope in self.walk()):
            infos |= {n: replace(i, dtype="float32") for n, i in infos.items() if i.dtype in dtypes}

    def tidy(self) -> bool:
        if any(scope._touched is not None for scope in self.walk()):
            walk.raise_ir_version(self.model, 4)  # IR 3 lists every initializer as an input
        if was_edited := super().tidy():
            self.assume(self._shapes)
        return was_edited

    def save(self) -> ModelProto:
        """`model`, with every edit."""
        self.tidy()
        return self.model
