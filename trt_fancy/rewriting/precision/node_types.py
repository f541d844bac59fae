"""Chooses the nodes that stay in FP32, and the type of each node's inputs and outputs."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import onnx

from trt_fancy.graph import nodes, walk
from trt_fancy.graph.ops.categories import SHAPE_READERS
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.inference import infer_node
from trt_fancy.rewriting.precision.backward_rules import BackwardRules
from trt_fancy.rewriting.precision.forward_rules import ForwardRules
from trt_fancy.rewriting.precision.integer_sums import integer_sum_nodes
from trt_fancy.rewriting.precision.operators import FP32, is_fp32
from trt_fancy.rewriting.precision.quantised import keep_patterns
from trt_fancy.rewriting.precision.reasons import LEVELS, NO_HALF


class KeptInFp32(NamedTuple):
    nodes: dict[Node, str]
    """The nodes, with the reasons."""
    tensors: Set[str]
    """The tensors that even a 16-bit plugin node must get in FP32."""
    exact: dict[str, str]
    """The tensors whose every bit counts, with the reasons."""
    half_weights: Set[str]
    """The dequantised weights that, unlike other constants, must be produced in 16 bits."""


def find_fp32_nodes(
    root: Scope, half: str, forced: Mapping[Node, str], site_tensors: Set[str], cast_io: bool
) -> KeptInFp32:
    """`forced` has the nodes that stay in FP32 whatever they compute, with the reasons."""
    forced = {**dict.fromkeys(integer_sum_nodes(root), LEVELS), **forced}
    forward = ForwardRules(root, half, forced)
    exact = BackwardRules(root, half, forward.kept, site_tensors, cast_io).exact
    weights = {name for scope in root.walk() for name in keep_patterns(scope, half, forward.kept)}
    return KeptInFp32(forward.kept, {*forward.facts, *(n.output for n in forced)}, exact, weights)


class NodeTypes(NamedTuple):
    inputs: list[str | None]
    """The type that each input must have. None accepts the type that it is produced in."""
    half_outputs: Sequence[str] = ()


@cache
def _signature(op: str, opset: int, half: str) -> tuple[list[str], list[str], set[str]]:
    """The type variables of an operator's inputs and of its outputs, and those that take `half`."""
    if not onnx.defs.has(op, opset) or op == "BitCast":  # BitCast reads bits, not a value
        return [], [], set()
    schema = onnx.defs.get_schema(op, opset)
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    take_half = {variable for variable, types in allowed.items() if f"tensor({half})" in types}
    if op == "Resize":
        take_half.discard("T2")  # the region of interest has coordinates
    return [i.type_str for i in schema.inputs], [o.type_str for o in schema.outputs], take_half


def _by_schema(node: Node, scope: Scope, half: str, before: list[str | None]) -> NodeTypes:
    """Gives 16 bits to each FP32 input whose type variable takes them, if the result follows."""
    takes, gives, take_half = _signature(node.op, scope.opset, half)
    variables = (takes + takes[-1:] * len(before))[: len(before)]
    changed = {v for v, dtype in zip(variables, before, strict=False) if dtype and v in take_half}
    if not changed or scope.subgraphs(node):
        return NodeTypes(before)
    inputs = [half if t and v in changed else t for v, t in zip(variables, before, strict=True)]
    outputs = {n: gives[min(i, len(gives) - 1)] for i, n in enumerate(node.proto.output) if n}
    # An output with a type variable of its own may still follow the inputs. Inference tells.
    if others := {n for n, v in outputs.items() if v not in changed and is_fp32(n, scope)}:
        infos = {
            name: replace(scope.info(name), dtype=dtype or scope.dtype(name))
            for name, dtype in zip(node.proto.input, inputs, strict=True)
        }
        found = infer_node(node.proto, scope.opset, infos, {})
        following = {n for n in others if n in found and found[n].dtype not in ("", FP32)}
        if node.output in others - following:
            return NodeTypes(before)
        others = following
    return NodeTypes(inputs, [n for n, v in outputs.items() if v in changed or n in others])


def is_typed(node: Node, scope: Scope) -> bool:
    return all(scope.dtype(name) for name in (*node.proto.input, *node.proto.output) if name)


def reason_for_fp32(node: Node, scope: Scope, types: NodeTypes, kept: KeptInFp32) -> str | None:
    """Why a node computes in FP32 at run time. None if it does not, or if a note says why."""
    if FP32 not in types.inputs or scope.is_static(node.output):
        return None
    if node in kept.nodes:
        return kept.nodes[node]
    is_fp32_layer = is_fp32(node.output, scope) and not types.half_outputs
    is_plain = node.op and not scope.subgraphs(node) and is_typed(node, scope)
    return NO_HALF if is_fp32_layer and is_plain else None


def choose_types(node: Node, scope: Scope, half: str, kept: KeptInFp32) -> NodeTypes:
    if node.op in SHAPE_READERS or (node.op == "Cast" and node not in kept.nodes):
        return NodeTypes([None])
    before = [FP32 if is_fp32(name, scope) else None for name in node.proto.input]
    # Arithmetic on weights and shapes stays exact, and its result is rounded where it is used.
    is_exact = scope.is_static(node.output) and node.output not in kept.half_weights
    if node in kept.nodes or is_exact or not is_typed(node, scope):
        return NodeTypes(before)
    if not walk.is_plugin(node.proto) or not before[0]:
        return _by_schema(node, scope, half, before)
    # A plugin's parameters stay in FP32, and so does any other operand that needs it.
    op, inputs = nodes.op_of(node.proto), list[str | None]([half])
    for position, name in enumerate(node.proto.input[1:], 1):
        is_data = op.may_be_full_size(position) and not scope.is_static(name)
        inputs.append(half if before[position] and is_data and name not in kept.tensors else None)
    return NodeTypes(inputs, [node.output])
