"""An absent attribute means what ONNX says."""

import numpy as np
import pytest

import trt_fancy
from tests.support import graphs
from trt_fancy.engine.network import for_parser, new_builder, parse
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy_plugins import flavour


@pytest.mark.builds_plugins
def test_the_parser_reads_a_bare_trilu_as_the_upper_triangle():
    def operations(attributes):
        model = graphs.model(f"y = Trilu {attributes} (x)")
        builder, _ = new_builder(None)
        network, _parser = parse(for_parser(model, resolve_profile(model, None)), builder)
        trt = flavour().module
        layers = [layer for layer in network if layer.type == trt.LayerType.ELEMENTWISE]
        for layer in layers:
            layer.__class__ = trt.IElementWiseLayer
        return [layer.op for layer in layers]

    assert operations("") == operations("<upper = 1>") != operations("<upper = 0>")


@pytest.mark.runs_engines
def test_an_engine_keeps_the_upper_triangle():
    model = graphs.model("y = Trilu(x)")
    feeds = graphs.random_inputs(model)
    with trt_fancy.load(model) as runner:
        np.testing.assert_array_equal(runner.infer(feeds)["y"], np.triu(feeds["x"]))
