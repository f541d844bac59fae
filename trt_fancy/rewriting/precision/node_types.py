"""Chooses the type in which each node takes its inputs and gives its outputs."""

from dataclasses import dataclass, field, replace
from functools import cache

import onnx

from trt_fancy.graph import nodes, walk
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.inference import infer_node
from trt_fancy.rewriting.precision.holds import Holds
from trt_fancy.rewriting.precision.operators import FP32


@dataclass(frozen=True)
class NodeTypes:
    inputs: list[str | None]
    """The type that each input must have; None takes what comes."""
    half_outputs: list[str] = field(default_factory=list)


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
    if op == "BitCast":
        admit.clear()  # it reads the bits of its input, not the value
    return [i.type_str for i in schema.inputs], [o.type_str for o in schema.outputs], admit


def _unchanged(node: Node, scope: Scope) -> NodeTypes:
    return NodeTypes([FP32 if scope.info(n).dtype == FP32 else None for n in node.proto.input])


def _of_plugin(node: Node, scope: Scope, low: str, holds: Holds) -> NodeTypes:
    """Parameters stay in FP32, and so does any other operand that needs it."""
    op, own = nodes.op_of(node.proto), _unchanged(node, scope)
    if not own.inputs[0]:
        return own
    inputs: list[str | None] = [low]
    for position, name in enumerate(node.proto.input[1:], 1):
        is_data = op.may_be_full_size(position) and not scope.is_static(name)
        inputs.append(low if own.inputs[position] and is_data and name not in holds.wide else None)
    return NodeTypes(inputs, [node.output])


def _following(node: Node, scope: Scope, inputs: list[str | None], free: list[str]) -> list[str]:
    """Those outputs with a type variable of their own that still take the type of the inputs."""
    infos = {
        name: replace(scope.info(name), dtype=dtype or scope.info(name).dtype)
        for name, dtype in zip(node.proto.input, inputs, strict=True)
    }
    found = infer_node(node.proto, scope.opset, infos, {})
    return [name for name in free if name in found and found[name].dtype not in ("", FP32)]


def _by_schema(node: Node, scope: Scope, low: str) -> NodeTypes:
    own = _unchanged(node, scope)
    takes, gives, admit = _signature(node.op, scope.opset, low)
    if not takes or scope.subgraphs(node):
        return own
    variables = [takes[min(index, len(takes) - 1)] for index in range(len(own.inputs))]
    bound = {v for v, full in zip(variables, own.inputs, strict=True) if full and v in admit}
    if not bound:
        return own
    inputs = [
        low if full and v in bound else full for v, full in zip(variables, own.inputs, strict=True)
    ]
    outputs = {n: gives[min(i, len(gives) - 1)] for i, n in enumerate(node.proto.output) if n}
    free = [n for n, v in outputs.items() if v not in bound and scope.info(n).dtype == FP32]
    following = _following(node, scope, inputs, free) if free else []
    if node.output in free and node.output not in following:
        return own
    return NodeTypes(inputs, [n for n, v in outputs.items() if v in bound or n in following])


def is_typed(node: Node, scope: Scope) -> bool:
    return all(scope.info(name).dtype for name in (*node.proto.input, *node.proto.output) if name)


def choose_types(node: Node, scope: Scope, low: str, holds: Holds) -> NodeTypes:
    held = node in holds.nodes
    if node.op in ("Shape", "Size") or (node.op == "Cast" and not held):
        return NodeTypes([None])
    # Arithmetic on weights and shapes stays exact; its result is narrowed where it is used.
    is_exact = scope.is_static(node.output) and node.output not in holds.quantised
    if held or is_exact or not is_typed(node, scope):
        return _unchanged(node, scope)
    if walk.is_plugin(node.proto):
        return _of_plugin(node, scope, low, holds)
    return _by_schema(node, scope, low)
