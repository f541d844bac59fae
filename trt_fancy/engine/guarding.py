"""The rewrite as it is handed out: guarded against the known faults of TensorRT.

Nothing says which TensorRT will build the file, so it gets the guards of every flavour.
"""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto

from trt_fancy.engine import respelling
from trt_fancy.engine.biases import VIEWS, shield_biases_in_file
from trt_fancy.engine.fusions import shield_fusions
from trt_fancy.graph import walk
from trt_fancy.graph.files.filetypes import refuse_overwriting
from trt_fancy.graph.files.io import Source, data_files, load_model, save_model
from trt_fancy.graph.shapes.inference import info_of
from trt_fancy.graph.shields import shield
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy.options import Options
from trt_fancy.rewriting import rewrite as rewriting
from trt_fancy.rewriting.rewrite import Rewrite

_NEGATABLE = ("bfloat16", "float16", "float32", "float64", "int32", "int64")


def _shield_twin_outputs(model: ModelProto) -> int:
    """Of outputs that are views of one value, TensorRT-RTX may write only one."""
    viewed: dict[str, str] = {}
    for node in model.graph.node:
        if walk.standard_op(node) in VIEWS:
            viewed[node.output[0]] = viewed.get(node.input[0], node.input[0])
    twins = defaultdict(set)
    for value in model.graph.output:
        if info_of(value.type).dtype in _NEGATABLE:
            twins[viewed.get(value.name, value.name)].add(value.name)
    names = {name for own in twins.values() if len(own) > 1 for name in own if name in viewed}
    shield(model.graph, names, walk.Namer(model))
    return len(names)


def _guarded(result: Rewrite) -> Rewrite:
    """Edits the model of `result`. A later rewrite or build takes the shields off first."""
    respelling.state_defaults(result.model)
    respelling.shield_loop_conditions(result.model)
    if any(info.count is None for info in model_inputs(result.model).values()):
        respelling.shield_initial_states(result.model)
    counts = {
        "fuse a wrong kernel": shield_fusions(result.model),
        "drop a bias": shield_biases_in_file(result.model),
        "leave an output unwritten": _shield_twin_outputs(result.model),
    }
    notes = [
        f"Negated {count} value(s) twice, which changes no bit. TensorRT-RTX could {fault} there."
        for fault, count in counts.items()
        if count
    ]
    return replace(result, notes=[*result.notes, *notes])


def rewrite(source: Source, options: Options | None = None) -> Rewrite:
    """The model with plugin nodes at the chosen sites, in the chosen precision.

    It is guarded against the known faults of TensorRT, so that other tools can build it too.

    Args:
        source: An ONNX model, or the path of one. It is not changed.
        options: The precision, the sites and the shapes. By default, FP32 and the sites that gain.
    """
    return _guarded(rewriting.rewrite(source, options))


def rewrite_file(
    source: str | os.PathLike[str], output: str | os.PathLike[str], options: Options | None = None
) -> Rewrite:
    model = load_model(source)
    refuse_overwriting(Path(output), [Path(source), *data_files(model)])
    result = _guarded(rewriting.rewrite_in_place(model, options or Options()))
    save_model(result.model, Path(output))
    return result
