"""Casts a model's FP32 tensors to FP16 or BF16.

TensorRT's engines take their types from the graph.
"""

from collections import ChainMap, defaultdict
from collections.abc import Set
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from trt_fancy.graph import nodes, walk, weights
from trt_fancy.graph.dtypes import numpy_type, onnx_type
from trt_fancy.graph.inline import inline_own_functions
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.functions import FunctionLibrary
from trt_fancy.rewriting.precision.folding import fold_batch_norms
from trt_fancy.rewriting.precision.holds import Holds, find_holds
from trt_fancy_plugins.errors import FancyError

FULL = "float32"
_BF16_OPSET = 22  # the first at which Conv and the pooling operators take BF16


@dataclass(frozen=True)
class CastReport:
    narrowed: dict[str, str]
    """Each value that is now 16-bit, with the node that makes it."""
    held: dict[str, list[str]]
    """The names of the nodes kept in FP32, by reason."""


@dataclass(frozen=True)
class _Plan:
    inputs: list[str | None]
    """The type that each input must have; None takes what comes."""
    low_outputs: list[str]


@cache
def _signature(op: str, opset: int, low: str) -> tuple[list[str], list[str], set[str]]:
    """The type variables of an operator's inputs and outputs, and those that admit `low`."""
    try:
        schema = onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return [], [], set()
    admit = {
        c.type_param_str for c in schema.type_constraints if f"tensor({low})" in c.allowed_type_strs
    }
    if op == "Resize":
        admit.discard("T2")  # the region of interest holds coordinates
    return [i.type_str for i in schema.inputs], [o.type_str for o in schema.outputs], admit


class _Caster:
    def __init__(self, model: ModelProto, low: str, holds: Holds) -> None:
        self._low, self._holds = low, holds
        self._namer, self._library = walk.Namer(model), FunctionLibrary(model)
        self._plans: dict[tuple[Scope, int], _Plan] = {}
        self._wanted: dict[str, set[str | None]] = defaultdict(set)
        self.report = CastReport({}, {})

    def _plan(self, node: Node, scope: Scope) -> _Plan:
        names, low = list(node.proto.input), self._low
        is_full = [bool(name) and scope.info(name).dtype == FULL for name in names]
        unchanged = _Plan([FULL if full else None for full in is_full], [])
        if node.op in ("Shape", "Size") or (
            node.op == "Cast" and (scope, node.index) not in self._holds.nodes
        ):
            return _Plan([None], [])
        known = all(scope.info(name).dtype for name in (*names, *node.proto.output) if name)
        # Arithmetic on weights and shapes stays exact; its result is narrowed where it is used.
        if (scope, node.index) in self._holds.nodes or scope.is_static(node.output) or not known:
            return unchanged
        if walk.is_plugin(node.proto):
            if not is_full[0]:
                return unchanged
            op = nodes.op_of(node.proto)
            narrow = [
                full
                and op.may_be_full_size(i)
                and (i == 0 or not (scope.is_static(n) or n in self._holds.wide))
                for i, (n, full) in enumerate(zip(names, is_full, strict=True))
            ]
            return _Plan([low if yes else None for yes in narrow], [node.output])
        takes, gives, admit = _signature(node.op, scope.opset, low)
        if not takes or node.index in scope.children:
            return unchanged
        variables = [takes[min(index, len(takes) - 1)] for index in range(len(names))]
        bound = {v for v, full in zip(variables, is_full, strict=True) if full and v in admit}
        if not bound or (scope.info(node.output).dtype == FULL and gives[0] not in bound):
            return unchanged
        inputs = [
            low if own and v in bound else own
            for v, own in zip(variables, unchanged.inputs, strict=True)
        ]
        outputs = enumerate(node.proto.output)
        return _Plan(
            inputs, [n for i, n in outputs if n and gives[min(i, len(gives) - 1)] in bound]
        )

    def plan(self, root: Scope) -> None:
        for scope in root.walk():
            for name in scope.outputs:
                self._wanted[name].add(FULL)
            for node in scope.nodes:
                plan = self._plans[scope, node.index] = self._plan(node, scope)
                for name, dtype in zip(node.proto.input, plan.inputs, strict=True):
                    self._wanted[name].add(dtype)
                reason = self._holds.nodes.get((scope, node.index))
                if reason and FULL in plan.inputs and not scope.is_static(node.output):
                    self.report.held.setdefault(reason, []).append(node.name)

    def _narrow(self, value: np.ndarray, name: str, external: bool = False) -> TensorProto:
        with np.errstate(over="ignore"):
            return weights.from_array(value.astype(numpy_type(self._low)), name, external)

    def _narrowed_constant(self, name: str, new: str, scope: Scope) -> TensorProto | None:
        if stored := scope.stored(name):
            return self._narrow(weights.to_array(stored), new, weights.is_external(stored))
        value = scope.constant(name)
        return None if value is None else self._narrow(value, new)

    def _cast(self, source: str, target: str, dtype: str) -> NodeProto:
        return helper.make_node(
            "Cast", [source], [target], self._namer(f"{target}.cast"), to=onnx_type(dtype)
        )

    def apply(self, scope: Scope, outer: ChainMap[str, dict[str, str]], cast_io: bool) -> set[str]:
        """`forms` maps a value to its name in each type, its own first.

        Returns what `prune` does.
        """
        graph, low = scope.graph, self._low
        forms = outer.new_child({name: {FULL: name} for name in walk.declared_names(graph)})
        made: list[NodeProto] = []
        loose: set[str] = set()
        retyped: set[str] = set()

        def become_low(name: str) -> None:
            forms[name] = {low: name}
            retyped.add(name)

        def form(name: str, dtype: str | None) -> str:
            known = forms.get(name, {FULL: name})
            own = next(iter(known.values()))
            if dtype and dtype not in known:
                new = self._namer(f"{name}.{dtype}")
                if dtype == low and (constant := self._narrowed_constant(name, new, scope)):
                    graph.initializer.append(constant)
                    loose.add(name)
                else:
                    made.append(self._cast(own, new, dtype))
                forms[name] = known = {**known, dtype: new}
            return known[dtype] if dtype else own

        for tensor in graph.initializer:
            if self._wanted[tensor.name] == {low} and scope.stored(tensor.name):
                tensor.CopyFrom(
                    self._narrow(weights.to_array(tensor), tensor.name, weights.is_external(tensor))
                )
                become_low(tensor.name)
        for value in walk.required_inputs(graph) if cast_io else ():
            if scope.info(value.name).dtype == FULL:
                become_low(value.name)
        wanted_out = low if cast_io else FULL

        for node in scope.nodes:
            proto, plan = node.proto, self._plans[scope, node.index]
            for child in scope.children.get(node.index, ()):
                loose |= self.apply(child, forms, cast_io=False)
            outputs = plan.low_outputs
            if (
                node.op == "Cast"
                and plan.inputs == [None]
                and node.attributes["to"] == TensorProto.FLOAT
            ):
                if next(iter(forms.get(node.sources[0], [FULL]))) == low:
                    next(a for a in proto.attribute if a.name == "to").i = onnx_type(low)
                    outputs = [node.output]
            proto.input[:] = [
                form(*pair) for pair in zip(list(proto.input), plan.inputs, strict=True)
            ]
            if outputs and walk.is_plugin(proto):
                self._library.attach(
                    proto, nodes.op_of(proto), low, scope.info(node.sources[0]).rank
                )
            made.append(proto)
            for index, name in enumerate(list(proto.output)):
                dtype = low if name in outputs else FULL
                forms[name] = {dtype: name}
                if name in scope.outputs and scope.info(name).dtype == FULL and dtype != wanted_out:
                    proto.output[index] = self._namer(f"{name}.{dtype}")
                    made.append(self._cast(proto.output[index], name, wanted_out))
                    forms[name] = {dtype: proto.output[index], wanted_out: name}
                if forms[name].get(low) == name:
                    retyped.add(name)
                if dtype == low:
                    self.report.narrowed[name] = node.name
        for output in graph.output if scope.parent else ():
            if scope.info(output.name).dtype == FULL:
                output.name = form(output.name, FULL)  # a subgraph may return a captured value
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.name in retyped and value.type.HasField("tensor_type"):
                value.type.tensor_type.elem_type = onnx_type(low)
        walk.replace_nodes(graph, made)
        return walk.prune(graph, loose)

    def commit(self) -> None:
        self._library.commit()


def upgrade_for_bf16(model: ModelProto) -> None:
    """Raises the opset, in place. It must come before plugin nodes get their functions."""
    if walk.opset_of(model) >= _BF16_OPSET:
        return
    inline_own_functions(model)
    try:
        for node in walk.plugin_nodes(model):
            node.ClearField("overload")
        walk.raise_ir_version(model, 10)
        del model.functions[:]
        upgraded = onnx.version_converter.convert_version(model, _BF16_OPSET)
    except Exception as error:  # the converter raises several types
        raise FancyError(
            f"BF16 needs opset {_BF16_OPSET}, and the model could not be upgraded "
            f"({str(error).splitlines()[0]}). Export it at that opset, or use fp16."
        ) from error
    del upgraded.graph.input[:], upgraded.graph.output[:]
    upgraded.graph.input.extend(model.graph.input)
    upgraded.graph.output.extend(model.graph.output)
    model.graph.CopyFrom(upgraded.graph)
    del model.opset_import[:]
    model.opset_import.extend(upgraded.opset_import)


def cast_model(
    model: ModelProto, low: str, asked: Set[str] = frozenset(), cast_io: bool = False
) -> CastReport:
    """Edits `model` in place. `asked` names the first outputs of nodes to keep in FP32."""
    inline_own_functions(model)  # one function may be called both from held nodes and from others
    walk.raise_ir_version(model, 4)
    asked = set(asked)
    fold_batch_norms(model, asked)
    root = Scope.of(model)
    caster = _Caster(model, low, find_holds(root, low, asked))
    caster.plan(root)
    caster.apply(root, ChainMap(), cast_io)
    caster.commit()
    return caster.report
