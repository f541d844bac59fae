"""Raises a model's opset to the first at which its operators take the chosen precision."""

import onnx

from trt_fancy.graph import walk
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting.precision import quantised
from trt_fancy_plugins.io.tensors import Precision

_BF16_OPSET = 22  # for Conv and the pooling operators


def _upgrade(graph: Graph, opset: int) -> str | None:
    """Replaces every node of `graph.model`, or returns the reason why it cannot."""
    if graph.opset == 8 and any(node.op == "Scan" for node in graph.nodes):
        return "ONNX's converter drops the batch of a Scan at opset 8"
    Inliner(graph)
    model = graph.save()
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


def raise_opset(graph: Graph, precision: Precision) -> tuple[Graph, list[str]]:
    """Returns the graph to go on with, which is a new one if ONNX's converter has run, and notes.

    It drops the model's functions, so it must run before the plugin nodes get theirs.
    """
    if precision == "bf16":
        opset, limit = _BF16_OPSET, "Most operators take BF16 only"
    else:
        opset, limit = quantised.OPSET, "Q/DQ patterns take FP16"
    is_needed = precision == "bf16" or (precision == "fp16" and quantised.has_patterns(graph.model))
    if not is_needed or graph.opset >= opset:
        return graph, []
    problem = _upgrade(graph, opset)
    note = (
        f"{limit} from opset {opset} on, and the model could not be upgraded ({problem}). "
        "They stay in FP32 unless you export it at that opset."
    )
    return Graph(graph.model), [note] if problem else []
