"""Repairs Transposes that count axes from the end, as TorchScript's export of `movedim` does.

TensorRT accepts them, but ONNX's inference and ONNX Runtime do not.
"""

from onnx import ModelProto

from trt_fancy.graph import walk


def repair_permutations(model: ModelProto) -> None:
    """Edits `model`, its subgraphs and its functions. An axis that is out of range stays."""
    for node in walk.model_nodes(model):
        for attribute in node.attribute if walk.standard_op(node) == "Transpose" else ():
            rank = len(attribute.ints)
            attribute.ints[:] = [n + rank if -rank <= n < 0 else n for n in attribute.ints]
