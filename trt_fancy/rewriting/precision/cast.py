"""Casts a model's FP32 tensors to FP16 or BF16.

TensorRT's engines take their types from the graph.
"""

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from trt_fancy.graph import nodes, walk, weights
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.functions import FunctionLibrary
from trt_fancy.rewriting.precision.folding import fold_batch_norms
from trt_fancy.rewriting.precision.holds import ASKED, Holds, find_holds
from trt_fancy.rewriting.precision.node_types import FULL, NodeTypes, choose_types, is_typed
from trt_fancy.rewriting.precision.operators import RECURRENT
from trt_fancy.rewriting.precision.quantised import QUANTISE, detach_biases
from trt_fancy.rewriting.precision.widening import widen
from trt_fancy_plugins.io.tensors import numpy_type

_Forms = ChainMap[str, dict[str, str]]


@dataclass(frozen=True)
class CastReport:
    narrowed: dict[str, str]
    """Each value that is now 16-bit, with the node that makes it."""
    held: dict[str, list[str]]
    """The names of the nodes kept in FP32, by reason."""
    notes: list[str]


class _Caster:
    """What the graphs of one model share."""

    def __init__(self, model: ModelProto, root: Scope, low: str, holds: Holds) -> None:
        self.low = low
        self.namer, self.library = walk.Namer(model), FunctionLibrary(model)
        self.types: dict[tuple[Scope, int], NodeTypes] = {}
        self.wanted: dict[str, set[str | None]] = defaultdict(set)
        self.report = CastReport({}, {}, [])
        for scope in root.walk():
            for name in scope.outputs:
                self.wanted[name].add(FULL)
            for node in scope.nodes:
                types = self.types[scope, node.index] = choose_types(node, scope, low, holds)
                for name, dtype in zip(node.proto.input, types.inputs, strict=True):
                    self.wanted[name].add(dtype)
                reason = holds.nodes.get((scope, node.index))
                if reason and FULL in types.inputs and not scope.is_static(node.output):
                    self.report.held.setdefault(reason, []).append(node.name)


class _GraphEditor:
    """Gives one graph its new types. `forms` maps a value to its name in each, its own first."""

    def __init__(self, caster: _Caster, scope: Scope, outer: _Forms, cast_io: bool) -> None:
        self._caster, self._scope, self._low = caster, scope, caster.low
        self._graph, self._cast_io = scope.proto, cast_io
        self._forms = outer.new_child({n: {FULL: n} for n in walk.declared_names(scope.proto)})
        self._made: list[NodeProto] = []
        self._loose: set[str] = set()
        self._retyped: set[str] = set()

    def _narrow(self, value: np.ndarray, name: str, external: bool = False) -> TensorProto:
        with np.errstate(over="ignore"):
            return weights.from_array(value.astype(numpy_type(self._low)), name, external)

    def _narrowed_constant(self, name: str, new: str) -> TensorProto | None:
        if stored := self._scope.stored(name):
            return self._narrow(weights.to_array(stored), new, weights.is_external(stored))
        value = self._scope.constant(name)
        return None if value is None else self._narrow(value, new)

    def _add_cast(self, source: str, target: str, dtype: str) -> None:
        name = self._caster.namer(f"{target}.cast")
        self._made.append(helper.make_node("Cast", [source], [target], name, to=onnx_type(dtype)))

    def _form(self, name: str, dtype: str | None) -> str:
        """The name of a value in `dtype`, which is made if it is not there yet."""
        known = self._forms.get(name, {FULL: name})
        own = next(iter(known.values()))
        if dtype and dtype not in known:
            new = self._caster.namer(f"{name}.{dtype}")
            if dtype == self._low and (constant := self._narrowed_constant(name, new)):
                self._graph.initializer.append(constant)
                self._loose.add(name)
            else:
                self._add_cast(own, new, dtype)
            self._forms[name] = known = {**known, dtype: new}
        return known[dtype] if dtype else own

    def _narrow_declared(self) -> None:
        """Weights that are wanted only in 16 bits, and with `cast_io` the inputs."""
        names = []
        for tensor in self._graph.initializer:
            if self._caster.wanted[tensor.name] == {self._low} and self._scope.stored(tensor.name):
                value = weights.to_array(tensor)
                tensor.CopyFrom(self._narrow(value, tensor.name, weights.is_external(tensor)))
                names.append(tensor.name)
        if self._cast_io:
            inputs = walk.required_inputs(self._graph)
            names += [v.name for v in inputs if self._scope.info(v.name).dtype == FULL]
        self._forms.update({name: {self._low: name} for name in names})
        self._retyped.update(names)

    def _retarget_cast(self, node: Node, types: NodeTypes) -> bool:
        """A Cast from FP32 to FP32 follows its input into 16 bits."""
        if node.op != "Cast" or types.inputs != [None]:
            return False
        to = next(attribute for attribute in node.proto.attribute if attribute.name == "to")
        own = next(iter(self._forms.get(node.sources[0], [FULL])))
        if to.i != TensorProto.FLOAT or own != self._low:
            return False
        to.i = onnx_type(self._low)
        return True

    def _plus_zero(self, name: str) -> str:
        """TensorRT-RTX fails to build a recurrence straight after a Cast to FP32."""
        zero, result = self._caster.namer(f"{name}.zero"), self._caster.namer(f"{name}.kept")
        self._graph.initializer.append(weights.from_array(np.zeros((), FULL), zero, False))
        self._made.append(helper.make_node("Add", [name, zero], [result], result))
        return result

    def _declare_output(self, node: Node, index: int, dtype: str) -> None:
        name, scope = node.proto.output[index], self._scope
        wanted = self._low if self._cast_io else FULL
        self._forms[name] = {dtype: name}
        if name in scope.outputs and scope.info(name).dtype == FULL and dtype != wanted:
            node.proto.output[index] = inner = self._caster.namer(f"{name}.{dtype}")
            self._add_cast(inner, name, wanted)
            self._forms[name] = {dtype: inner, wanted: name}
        if self._forms[name].get(self._low) == name:
            self._retyped.add(name)
        if dtype == self._low:
            self._caster.report.narrowed[name] = node.name

    def _edit_node(self, node: Node) -> None:
        proto, types = node.proto, self._caster.types[self._scope, node.index]
        for child in self._scope.subgraphs(node):
            self._loose |= _GraphEditor(self._caster, child, self._forms, cast_io=False).edit()
        outputs = [node.output] if self._retarget_cast(node, types) else types.low_outputs
        proto.input[:] = list(map(self._form, list(proto.input), types.inputs))
        if node.op in RECURRENT and not outputs and proto.input[0] != node.sources[0]:
            proto.input[0] = self._plus_zero(proto.input[0])
        if outputs and walk.is_plugin(proto):
            rank = self._scope.info(node.sources[0]).rank
            self._caster.library.attach(proto, nodes.op_of(proto), self._low, rank)
        self._made.append(proto)
        for index, name in enumerate(list(proto.output)):
            self._declare_output(node, index, self._low if name in outputs else FULL)

    def edit(self) -> set[str]:
        """Returns what `prune` does."""
        graph, scope = self._graph, self._scope
        self._narrow_declared()
        for node in scope.nodes:
            self._edit_node(node)
        for output in graph.output if scope.parent else ():
            if scope.info(output.name).dtype == FULL:
                output.name = self._form(output.name, FULL)  # it may be a captured value
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.name in self._retyped and value.type.HasField("tensor_type"):
                value.type.tensor_type.elem_type = onnx_type(self._low)
        walk.replace_nodes(graph, self._made)
        return walk.prune(graph, self._loose)


def _notes(root: Scope, holds: Holds, cast_io: bool) -> Iterator[str]:
    untyped = [
        node.name
        for scope in root.walk()
        for node in scope.nodes
        if node.op and not (is_typed(node, scope) or scope.is_static(node.output))
        if "Sequence" not in node.op and "Optional" not in node.op
    ]
    if untyped:
        yield (
            f"{len(untyped)} node(s), such as {untyped[0]!r}, were not cast because the types of "
            "their values are not known. Add a value_info for the outputs of custom operators."
        )
    if any(n.op == QUANTISE and (root, n.index) not in holds.nodes for n in root.nodes):
        yield (
            "FP16 before a QuantizeLinear moves some values to the next step, which changes the "
            "outputs by more than FP16 alone does. `compare` allows for that."
        )
    for value in (*walk.required_inputs(root.proto), *root.proto.output) if cast_io else ():
        if (reason := holds.exact.get(value.name)) and root.info(value.name).dtype == FULL:
            yield f"--cast-io rounds {value.name!r}, which needs FP32 ({reason}). Leave it out."


def cast_model(
    model: ModelProto,
    low: str,
    asked: Set[str] = frozenset(),
    cast_io: bool = False,
    recognised: Set[str] = frozenset(),
) -> CastReport:
    """Edits `model` in place. `asked` names the first outputs of nodes to keep in FP32.

    `find_holds` explains `recognised`.
    """
    Inliner(Graph(model))  # one function may be called both from held nodes and from others
    walk.raise_ir_version(model, 4)
    asked = set(asked)
    fold_batch_norms(model, asked)
    if low == "float16":
        detach_biases(model, asked)
    root = Graph(model)
    reasons = dict.fromkeys(asked, ASKED)
    if widen(model, root, reasons, recognised):
        root = Graph(model)
    holds = find_holds(root, low, reasons, recognised, cast_io)
    caster = _Caster(model, root, low, holds)
    caster.report.notes.extend(_notes(root, holds, cast_io))
    _GraphEditor(caster, root, ChainMap(), cast_io).edit()
    caster.library.commit()
    return caster.report
