"""Repairs Transposes that count axes from the end, as TorchScript's export of `movedim` does.

TensorRT accepts them, but ONNX's inference and ONNX Runtime do not.
"""

from collections.abc import Sequence

from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph


def _from_start(perm: Sequence[int]) -> list[int]:
    return [axis + len(perm) if -len(perm) <= axis < 0 else axis for axis in perm]


def repair_permutations(graph: Graph) -> None:
    """Edits `graph` and the model's functions. An axis that is out of range stays."""
    for node in (node for scope in graph.walk() for node in scope.nodes if node.op == "Transpose"):
        if min(perm := node.attributes.get("perm") or [0]) < 0:
            node.set_attributes(perm=_from_start(perm))
    for proto in (node for function in graph.model.functions for node in walk.all_nodes(function)):
        for attribute in proto.attribute if walk.standard_op(proto) == "Transpose" else ():
            attribute.ints[:] = _from_start(attribute.ints)
