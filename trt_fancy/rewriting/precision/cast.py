"""Casts a model's FP32 tensors to FP16 or BF16, since TensorRT takes its types from the graph.

Throughout this folder, `half` is the name of the 16-bit type: "float16" or "bfloat16".
"""

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto

from trt_fancy.graph import nodes, walk, weights
from trt_fancy.graph.body import Insertion
from trt_fancy.graph.dataflow import in_order
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.ops.categories import RECURRENT
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.functions import FunctionLibrary
from trt_fancy.rewriting.precision.folding import fold_batch_norms
from trt_fancy.rewriting.precision.node_types import (
    KeptInFp32,
    choose_types,
    find_fp32_nodes,
    is_typed,
)
from trt_fancy.rewriting.precision.operators import FP32, is_fp32
from trt_fancy.rewriting.precision.quantised import detach_biases
from trt_fancy.rewriting.precision.reasons import ASKED
from trt_fancy.rewriting.precision.upcast import upcast_nodes
from trt_fancy_plugins.io.tensors import numpy_type

_Versions = ChainMap[str, dict[str, str]]
"""For each tensor, its name in each type that it exists in. The type it is produced in is first."""


@dataclass(frozen=True)
class CastReport:
    narrowed: dict[str, str]
    """Each tensor that is now 16-bit, with the name of the node that produces it."""
    kept_fp32: dict[str, list[str]]
    """The names of the nodes kept in FP32, by reason."""
    notes: list[str]

    @property
    def held(self) -> dict[str, list[str]]:  # TEMPORARY
        return self.kept_fp32


def separate_from_cast(out: Insertion, name: str) -> str:
    """Adds zero, since TensorRT-RTX fails to build a recurrent layer right after a Cast to FP32."""
    return out.emit("Add", name, out.constant(0))


class _TypeChoices:
    """The types chosen for every node, and whatever else the graphs of one model share."""

    def __init__(self, graph: Graph, half: str, kept: KeptInFp32, notes: list[str]) -> None:
        self.half, self.library = half, FunctionLibrary(graph.model)
        self.types = {n: choose_types(n, scope, half, kept) for n, scope in in_order(graph)}
        self.read_as: dict[str, set[str | None]] = defaultdict(set)
        self.report = CastReport({}, {}, notes)
        for scope in graph.walk():
            for name in scope.outputs:
                self.read_as[name].add(FP32)
            for node in scope.nodes:
                inputs = self.types[node].inputs
                for name, dtype in zip(node.proto.input, inputs, strict=True):
                    self.read_as[name].add(dtype)
                if node in kept.nodes and FP32 in inputs and not scope.is_static(node.output):
                    self.report.kept_fp32.setdefault(kept.nodes[node], []).append(node.name)


class _Caster:
    """Gives one graph or subgraph its new types."""

    def __init__(
        self, choices: _TypeChoices, scope: Scope, outer: _Versions, cast_io: bool
    ) -> None:
        self._choices, self._scope, self._half, self._cast_io = (
            choices,
            scope,
            choices.half,
            cast_io,
        )
        self._versions = outer.new_child({n: {FP32: n} for n in walk.declared_names(scope.proto)})

    def _rounded(self, name: str, new_name: str) -> TensorProto | None:
        """The tensor's value in 16 bits, if it is a constant."""
        stored = self._scope.stored(name)
        value = weights.to_array(stored) if stored else self._scope.constant(name)
        if value is None:
            return None
        with np.errstate(over="ignore"):
            value = value.astype(numpy_type(self._half))
        return weights.from_array(value, new_name, bool(stored and weights.is_external(stored)))

    def _version(self, out: Insertion, name: str, dtype: str | None) -> str:
        """Returns the tensor's name in `dtype`, and adds a Cast or a constant if it has none."""
        known = self._versions.get(name, {FP32: name})
        produced = next(iter(known.values()))
        if dtype and dtype not in known:
            new_name = self._scope.new_name(f"{name}.{dtype}")
            if dtype == self._half and (constant := self._rounded(name, new_name)):
                out.initializer(constant)
            else:
                out.cast(produced, dtype, output=new_name)
            self._versions[name] = known = {**known, dtype: new_name}
        return known[dtype] if dtype else produced

    def _retarget_cast(self, node: Node) -> bool:
        """Makes a Cast from FP32 to FP32 give 16 bits, if its input now has 16 bits."""
        if node.op != "Cast" or self._choices.types[node].inputs != [None]:
            return False
        source_type = next(iter(self._versions.get(node.sources[0], [FP32])))
        if node.attributes["to"] != TensorProto.FLOAT or source_type != self._half:
            return False
        node.set_attributes(to=onnx_type(self._half))
        return True

    def _record_output(self, node: Node, name: str, dtype: str) -> str:
        """Returns the name that the node must write. A graph's output may need a Cast after it."""
        scope, io_type = self._scope, self._half if self._cast_io else FP32
        self._versions[name] = {dtype: name}
        if name in scope.outputs and is_fp32(name, scope) and dtype != io_type:
            inner = scope.new_name(f"{name}.{dtype}")
            scope.after(node).cast(inner, io_type, output=name)
            self._versions[name] = {dtype: inner, io_type: name}
        if dtype == self._half:
            self._choices.report.narrowed[name] = node.name
        return self._versions[name][dtype]

    def _edit_node(self, node: Node) -> None:
        scope, types, first = self._scope, self._choices.types[node], node.input(0)
        for child in scope.subgraphs(node):
            _Caster(self._choices, child, self._versions, cast_io=False).edit()
        halves = [node.output] if self._retarget_cast(node) else types.half_outputs
        out, inputs = scope.before(node), zip(node.proto.input, types.inputs, strict=True)
        node.set_inputs(self._version(out, name, dtype) for name, dtype in inputs)
        if node.op in RECURRENT and not halves and node.input(0) != first:
            node.set_input(0, separate_from_cast(out, node.input(0)))
        if halves and walk.is_plugin(node.proto):
            rank = scope.info(first).rank
            self._choices.library.attach(node.proto, nodes.op_of(node.proto), self._half, rank)
        node.set_outputs(
            self._record_output(node, name, self._half if name in halves else FP32)
            for name in node.proto.output
        )

    def edit(self) -> None:
        scope, proto, half = self._scope, self._scope.proto, self._half
        for tensor in proto.initializer:  # those that are read only in 16 bits change in place
            if self._choices.read_as[name := tensor.name] == {half} and scope.stored(name):
                tensor.CopyFrom(self._rounded(name, name) or tensor)
                self._versions[name] = {half: name}
        for value in walk.required_inputs(proto) if self._cast_io else ():
            if is_fp32(value.name, scope):
                self._versions[value.name] = {half: value.name}
        for node in scope.nodes:
            self._edit_node(node)
        if scope.parent:  # a subgraph's output may be a tensor of the enclosing graph
            wanted = [(v.name, FP32 if is_fp32(v.name, scope) else None) for v in proto.output]
            scope.set_outputs([self._version(scope.at_end(), *pair) for pair in wanted])
        for value in (*proto.input, *proto.output, *proto.value_info):
            is_half = self._versions.get(value.name, {}).get(half) == value.name
            if is_half and value.type.HasField("tensor_type"):
                value.type.tensor_type.elem_type = onnx_type(half)


def _notes(graph: Graph, kept: KeptInFp32, cast_io: bool) -> Iterator[str]:
    untyped = [
        node.name
        for node, scope in in_order(graph)
        if node.op and not (is_typed(node, scope) or scope.is_static(node.output))
        if "Sequence" not in node.op and "Optional" not in node.op
    ]
    if untyped:
        yield (
            f"{len(untyped)} node(s), such as {untyped[0]!r}, were not cast because the types of "
            "their tensors are not known. Add a value_info for the outputs of custom operators."
        )
    if any(node.op == "QuantizeLinear" and node not in kept.nodes for node in graph.nodes):
        yield (
            "FP16 before a QuantizeLinear moves some values to the next step, which changes the "
            "outputs by more than FP16 alone does. `compare` allows for that."
        )
    for value in (*walk.required_inputs(graph.proto), *graph.proto.output) if cast_io else ():
        if (reason := kept.exact.get(value.name)) and is_fp32(value.name, graph):
            yield f"--cast-io rounds {value.name!r}, which needs FP32 ({reason}). Leave it out."


def cast_graph(
    graph: Graph,
    half: str,
    keep_fp32: Set[str] = frozenset(),
    cast_io: bool = False,
    site_tensors: Set[str] = frozenset(),
) -> CastReport:
    """Casts `graph` in place, and leaves it tidied and assuming its declared input shapes.

    keep_fp32: the first outputs of the nodes that the user wants in FP32.
    site_tensors: the tensors inside sites, whether or not a plugin has replaced them.
    """
    graph.tidy()
    Inliner(graph)  # one function may be called both in FP32 and in 16 bits
    walk.raise_ir_version(graph.model, 4)
    graph.assume(None)  # the types must suit every shape that the file allows
    forced = {node: ASKED for node, _ in in_order(graph) if node.output in keep_fp32}
    fold_batch_norms(graph, forced)
    if half == "float16":
        detach_biases(graph, forced)
    upcast_nodes(graph, forced, site_tensors)
    kept = find_fp32_nodes(graph, half, forced, site_tensors, cast_io)
    choices = _TypeChoices(graph, half, kept, list(_notes(graph, kept, cast_io)))
    _Caster(choices, graph, ChainMap(), cast_io).edit()
    graph.note_edit(())  # the types have changed, even if no node has
    graph.tidy()
    choices.library.commit()
    return choices.report


def cast_model(  # TEMPORARY
    model: ModelProto,
    low: str,
    asked: Set[str] = frozenset(),
    cast_io: bool = False,
    recognised: Set[str] = frozenset(),
) -> CastReport:
    return cast_graph(Graph(model), low, asked, cast_io, recognised)
