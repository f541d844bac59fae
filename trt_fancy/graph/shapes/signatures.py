"""Types that ONNX's inference misses, read off the signatures of the operators around a tensor.

Inference stops at an operator that ONNX does not define. But tensors that share a type variable in
a signature have one type: in MatMul(a, w), `a` has the type of `w`, whatever made it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx import GraphProto, NodeProto

from trt_fancy.graph import walk


@cache
def _runtime_schemas() -> dict[tuple[str, str], Any]:
    from onnxruntime.capi import _pybind_state  # slow to import, and few models need it

    return {(s.domain, s.name): s for s in _pybind_state.get_all_operator_schema()}


@cache
def _signature(domain: str, op_type: str, opset: int) -> tuple[list[str], list[str]]:
    """The type variables of the inputs and the outputs, by ONNX or else by ONNX Runtime."""
    if not domain and onnx.defs.has(op_type, opset):
        schema = onnx.defs.get_schema(op_type, opset)
        if all(p.is_homogeneous for p in (*schema.inputs, *schema.outputs)):
            return [p.type_str for p in schema.inputs], [p.type_str for p in schema.outputs]
    elif other := _runtime_schemas().get((domain, op_type)):
        if all(p.isHomogeneous for p in (*other.inputs, *other.outputs)):
            return [p.typeStr for p in other.inputs], [p.typeStr for p in other.outputs]
    return [], []


def _alike(node: NodeProto, opset: int) -> list[list[str]]:
    """The node's inputs and outputs, in groups that have one type."""
    domain = "" if walk.standard_op(node) else node.domain
    groups = defaultdict(list)
    sides: tuple[Sequence[str], ...] = (node.input, node.output)
    for names, variables in zip(sides, _signature(domain, node.op_type, opset), strict=True):
        for position, name in enumerate(names if variables else ()):
            if name:
                groups[variables[min(position, len(variables) - 1)]].append(name)
    return list(groups.values())


def implied_types(graph: GraphProto, opset: int, known: Mapping[str, str]) -> dict[str, str]:
    """`known`, and the type of every tensor of `graph` that follows from it."""
    groups = defaultdict(list)
    for group in (group for node in graph.node for group in _alike(node, opset)):
        for name in group:
            groups[name].append(group)
    types, pending = dict(known), list(known)
    while pending:
        source = pending.pop()
        for name in (name for group in groups[source] for name in group if name not in types):
            types[name] = types[source]
            pending.append(name)
    return types
