"""A rewrite may pad a tensor's channels, and keep its name."""

import numpy as np

from tests.support import graphs
from tests.support.graphs import model, noise
from trt_fancy import Options
from trt_fancy.comparison.case import as_reference
from trt_fancy.comparison.origin import _Trace
from trt_fancy.comparison.values import Values


def test_the_trace_of_an_error_passes_over_a_padded_tensor():
    def values(padding):
        first = np.pad(noise(5, 3), [(0, 0), (0, padding)])
        second = np.pad(noise(3, 5), [(0, padding), (0, 0)])
        proto = model("a = MatMul(x, u); y = MatMul(a, v)", u=first, v=second)
        return Values(proto, graphs.random_inputs(proto), as_reference, Options().profile(proto))

    trace = _Trace(values(0), values(5), "fp32")
    assert trace.error("a") is None and trace.error("y").error_ratio < 1
