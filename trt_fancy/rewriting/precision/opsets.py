"""Raises a model's opset to the first at which its operators take the chosen precision."""

import onnx
from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting.precision import quantised
from trt_fancy_plugins.io.tensors import Precision

_BF16_OPSET = 22  # for Conv and the pooling operators


def _upgrade(model: ModelProto, opset: int) -> str | None:
    """Returns why it cannot be done, if so."""
    if walk.opset_of(model) >= opset:
        return None
    if walk.opset_of(model) == 8 and any(node.op_type == "Scan" for node in model.graph.node):
        return "ONNX's converter drops the batch of a Scan at opset 8"
    Inliner(Graph(model))
    for node in walk.plugin_nodes(model):
        node.ClearField("overload")
    walk.raise_ir_version(model, 10)
    del model.functions[:]
    try:
        upgraded = onnx.version_converter.convert_version(model, opset)
    except Exception as error:  # the converter raises several types
        return str(error).partition("\n")[0] or type(error).__name__
    del upgraded.graph.input[:], upgraded.graph.output[:]
    upgraded.graph.input.extend(model.graph.input)
    upgraded.graph.output.extend(model.graph.output)
    model.graph.CopyFrom(upgraded.graph)
    del model.opset_import[:]
    model.opset_import.extend(upgraded.opset_import)
    return None


def upgrade_for(model: ModelProto, precision: Precision) -> list[str]:
    """Edits `model`, and returns notes. It must come before plugin nodes get their functions."""
    if precision == "bf16" and (problem := _upgrade(model, _BF16_OPSET)):
        return [
            f"Most operators take BF16 only from opset {_BF16_OPSET} on, and the model could not "
            f"be upgraded ({problem}). They stay in FP32 unless you export it at that opset."
        ]
    is_needed = precision == "fp16" and quantised.has_patterns(model)
    if is_needed and (problem := _upgrade(model, quantised.OPSET)):
        return [
            f"Q/DQ patterns take FP16 from opset {quantised.OPSET} on, and the model could not be "
            f"upgraded ({problem}). They stay in FP32 unless you export it at that opset."
        ]
    return []
