"""Casts a model's FP32 tensors to FP16 or BF16, since TensorRT takes its types from the graph.

Throughout this folder, `half` is the name of the 16-bit type: "float16" or "bfloat16".
"""

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from trt_fancy.graph import nodes, walk, weights
from trt_fancy.graph.body import Insertion
from trt_fancy.graph.dataflow import in_order
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.naming import keep_name
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.functions import FunctionLibrary
from trt_fancy.rewriting.precision import node_types
from trt_fancy.rewriting.precision.folding import fold_batch_norms
from trt_fancy.rewriting.precision.operators import FP32, is_fp32
from trt_fancy.rewriting.precision.quantised import detach_biases
from trt_fancy.rewriting.precision.reasons import ASKED
from trt_fancy.rewriting.precision.upcast import upcast_nodes
from trt_fancy_plugins.io.tensors import numpy_type


@dataclass(frozen=True)
class CastReport:
    narrowed: dict[str, str]
    """Each tensor that is now 16-bit, with the name of the node that produces it."""
    kept_fp32: dict[str, list[str]]
    """The names of the nodes kept in FP32, by reason."""
    notes: list[str]
    renamed: dict[str, str]
    """In the main graph, the new name of each result whose old one went to a Cast, or is gone."""


class _Caster:
    """Gives each node the types that were chosen for it, with Casts between those that differ."""

    def __init__(self, graph: Graph, half: str, kept: node_types.KeptInFp32) -> None:
        self._half, self.library = half, FunctionLibrary(graph.model)
        self._types = {n: node_types.choose_types(n, s, half, kept) for n, s in in_order(graph)}
        self._read_as: dict[str, set[str | None]] = defaultdict(set)
        self._versions = ChainMap[str, dict[str, str]]()
        """Each tensor's name in each type that it exists in. The type it is made in is first."""
        self.report = CastReport({}, {}, [], {})
        for scope in graph.walk():
            for name in scope.outputs:
                self._read_as[name].add(FP32)
            for node in scope.nodes:
                inputs = self._types[node].inputs
                for name, dtype in zip(node.proto.input, inputs, strict=True):
                    self._read_as[name].add(dtype)
                if reason := node_types.reason_for_fp32(node, scope, self._types[node], kept):
                    self.report.kept_fp32.setdefault(reason, []).append(node.name)

    def _rounded(self, name: str, scope: Scope, new_name: str) -> TensorProto | None:
        """The tensor's value in 16 bits, if it follows from weights alone."""
        if not scope.is_weight(name):
            return None
        stored = scope.stored(name)
        if (value := weights.to_array(stored) if stored else scope.constant(name)) is None:
            return None
        with np.errstate(over="ignore"):
            value = value.astype(numpy_type(self._half))
        return weights.from_array(value, new_name, bool(stored and weights.is_external(stored)))

    def _version(self, name: str, dtype: str | None, scope: Scope, out: Insertion) -> str:
        """Returns the tensor's name in `dtype`, and adds a Cast or a constant if it has none."""
        known = self._versions.get(name, {FP32: name})
        produced = next(iter(known.values()))
        if dtype and dtype not in known:
            new_name = scope.new_name(f"{name}.{dtype}")
            if dtype == self._half and (constant := self._rounded(name, scope, new_name)):
                out.initializer(constant)
            else:
                out.cast(produced, dtype, output=new_name)
            self._versions[name] = known = {**known, dtype: new_name}
        return known[dtype] if dtype else produced

    def _edit_node(self, node: Node, scope: Scope, io_type: str) -> None:
        half, first, (wanted, half_outputs) = self._half, node.input(0), self._types[node]
        if node.op == "Cast" and wanted == [None] and node.attributes["to"] == TensorProto.FLOAT:
            if next(iter(self._versions.get(first, [FP32]))) == half:  # it went from FP32 to FP32
                node.set_attributes(to=onnx_type(half))
                half_outputs = [node.output]
        out, inputs = scope.before(node), zip(node.proto.input, wanted, strict=True)
        node.set_inputs(self._version(name, dtype, scope, out) for name, dtype in inputs)
        if half_outputs and walk.is_plugin(node.proto):
            self.library.attach(node.proto, nodes.op_of(node.proto), half, scope.info(first).rank)
        self.report.narrowed.update(dict.fromkeys(half_outputs, str(node.name)))
        for name in list(node.proto.output):
            dtype = half if name in half_outputs else FP32
            self._versions[name] = {dtype: name}
            if name in scope.outputs and is_fp32(name, scope) and dtype != io_type:
                inner = scope.new_name(f"{name}.{dtype}")
                keep_name(node, scope)
                node.set_outputs(inner if old == name else old for old in node.proto.output)
                scope.after(node).cast(inner, io_type, output=name)
                self._versions[name] = {dtype: inner, io_type: name}
                self.report.renamed.update({} if scope.parent else {name: inner})

    def edit(self, scope: Scope, io_type: str) -> None:
        """`io_type` is the type that the scope's FP32 inputs and outputs are to have."""
        proto, half = scope.proto, self._half
        self._versions.maps.insert(0, {name: {FP32: name} for name in walk.declared_names(proto)})
        for tensor in proto.initializer:  # those that are read only in 16 bits change in place
            if self._read_as[name := tensor.name] == {half} and scope.stored(name):
                tensor.CopyFrom(self._rounded(name, scope, name) or tensor)
                self._versions[name] = {half: name}
        for value in walk.required_inputs(proto):
            if is_fp32(value.name, scope):
                self._versions[value.name] = {io_type: value.name}
        for node in scope.nodes:
            for child in scope.subgraphs(node):
                self.edit(child, FP32)
            self._edit_node(node, scope, io_type)
        if scope.parent:  # a subgraph's output may be a tensor of the enclosing graph
            wanted = [(v.name, FP32 if is_fp32(v.name, scope) else None) for v in proto.output]
            scope.set_outputs([self._version(*pair, scope, scope.at_end()) for pair in wanted])
        for value in (*proto.input, *proto.output, *proto.value_info):
            is_half = self._versions.get(value.name, {}).get(half) == value.name
            if is_half and value.type.HasField("tensor_type"):
                value.type.tensor_type.elem_type = onnx_type(half)
        self._versions = self._versions.parents


def _notes(graph: Graph, kept: node_types.KeptInFp32, cast_io: bool) -> Iterator[str]:
    untyped = [
        node.name
        for node, scope in in_order(graph)
        if node.op and not (node_types.is_typed(node, scope) or scope.is_static(node.output))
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


def _static_fp32_nodes(graph: Graph) -> set[Node]:
    """The arithmetic on weights and shapes, which TensorRT counts among its FP32 layers."""
    return {
        node
        for node, scope in in_order(graph)
        if node.op not in ("Cast", "Constant") and scope.is_static(node.output)
        if is_fp32(node.output, scope)
    }


def _static_notes(graph: Graph, static: set[Node], report: CastReport) -> Iterator[str]:
    """Those of the `static` nodes whose result has become a 16-bit constant are gone by now."""
    left = [n.name for n, _ in in_order(graph) if n in static and n.output not in report.narrowed]
    if left:
        yield (
            f"Kept {len(left)} node(s) in FP32 (arithmetic on weights and shapes alone, which is "
            f"rounded where it is used), such as {left[0]!r}."
        )


def cast_graph(
    graph: Graph,
    half: str,
    keep_fp32: Set[str] = frozenset(),
    cast_io: bool = False,
    site_tensors: Set[str] = frozenset(),
    needed: Set[str] = frozenset(),
) -> CastReport:
    """Casts `graph` in place, and leaves it tidied and assuming its declared input shapes.

    keep_fp32: the first outputs of the nodes that the user wants in FP32.
    site_tensors: the tensors inside sites, whether or not a plugin has replaced them.
    needed: the tensors that nodes will read later, and that must not be folded away.
    """
    graph.tidy()
    Inliner(graph)  # one function may be called both in FP32 and in 16 bits
    graph.assume(None)  # the types must suit every shape that the file allows
    forced = {node: ASKED for node, _ in in_order(graph) if node.output in keep_fp32}
    fold_batch_norms(graph, forced, needed)
    if half == "float16":
        detach_biases(graph, forced)
    renamed = upcast_nodes(graph, forced, site_tensors)
    kept = node_types.find_fp32_nodes(graph, half, forced, site_tensors, cast_io)
    caster = _Caster(graph, half, kept)
    caster.report.renamed.update(renamed)
    caster.report.notes.extend(_notes(graph, kept, cast_io))
    static = _static_fp32_nodes(graph)
    caster.edit(graph, io_type=half if cast_io else FP32)
    graph.note_edit(())  # the types have changed, even if no node has
    graph.tidy()
    caster.report.notes.extend(_static_notes(graph, static, caster.report))
    caster.library.commit()
    return caster.report
