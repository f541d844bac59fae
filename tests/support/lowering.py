"""What every lowering rule must achieve."""

import numpy as np
import onnx

from tests.support import graphs
from trt_fancy import Options, rewrite
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting.lowering.table import lower


def lowered(original, feeds=None, tolerance=1e-5, expected=None):
    """The rewritten file is valid, and gives the original's values, or the `expected` ones."""
    result = rewrite(original, Options(sites="none"))
    assert any(note.startswith("Lowered") for note in result.notes)
    onnx.checker.check_model(result.model, full_check=True)
    feeds = feeds or graphs.random_inputs(original)
    true = graphs.run(original, feeds) if expected is None else expected
    for got, right in zip(graphs.run(result.model, feeds), true, strict=True):
        assert got.shape == right.shape
        np.testing.assert_allclose(got, right, rtol=tolerance, atol=tolerance)
    return result.model


def why_declined(original):
    return " ".join(lower(Graph(walk.copy_of(original)), lambda rule: True).declined.values())
