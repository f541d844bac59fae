"""The public `rewrite`, whose result is guarded against the known faults of every TensorRT."""

import os
from pathlib import Path

from trt_fancy.engine.faults import avoid_faults
from trt_fancy.graph.files.filetypes import refuse_overwriting
from trt_fancy.graph.files.io import Source, data_files, load_model, save_model
from trt_fancy.graph.scope import Graph
from trt_fancy.options import Options
from trt_fancy.rewriting import rewrite as rewriting
from trt_fancy.rewriting.rewrite import Rewrite


def _guard(graph: Graph) -> list[str]:
    """A later rewrite or build removes the shields first."""
    graph.assume(None)
    return avoid_faults(graph, None)


def rewrite(source: Source, options: Options | None = None) -> Rewrite:
    """The model with plugin nodes at the chosen sites, in the chosen precision.

    It is guarded against the known faults of TensorRT, so that other tools can build it too.

    Args:
        source: An ONNX model, or the path of one. It is not changed.
        options: The precision, the sites and the shapes. By default, FP32 and the sites that gain.
    """
    return rewriting.rewrite(source, options, _guard)


def rewrite_file(
    source: str | os.PathLike[str], output: str | os.PathLike[str], options: Options | None = None
) -> Rewrite:
    model = load_model(source)
    refuse_overwriting(Path(output), [Path(source), *data_files(model)])
    result = rewriting.rewrite_in_place(model, options or Options(), _guard)
    save_model(result.model, Path(output))
    return result
