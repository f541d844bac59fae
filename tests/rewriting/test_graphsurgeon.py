"""Graphs of onnx-graphsurgeon as sources, and plugin nodes that are placed in them."""

import numpy as np
import onnx_graphsurgeon as gs
import pytest

import trt_fancy
import trt_fancy.graphsurgeon
from tests.support import graphs
from trt_fancy import FancyError, Op, Options
from trt_fancy_plugins.arrays import FilteredOp, Fir, Norm

SHAPE = (2, 4, 3, 5)
OPS = [
    Op("leaky_relu", {"alpha": 0.25}, ("bias",), axes=(1,), gain=2.0),
    Norm("group", "swish", groups=2, operands=("gamma",)),
    FilteredOp("tanh", up=Fir.of([0.5, 1, 0.5], 2, 1, axes=2), operands=("bias",)),
]


def placed(op):
    graph = gs.Graph(inputs=[gs.Variable("x", np.float32, SHAPE)], opset=17)
    term = graphs.noise(4).astype(np.float32)
    graph.outputs = [graph.fancy(op, graph.fancy(op, graph.inputs[0], term, name="first"), term)]
    return graph, term


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.plugin_name)
def test_a_placed_node_computes_its_op(op):
    graph, term = placed(op)
    result = trt_fancy.rewrite(graph)
    assert (
        result.plugin_nodes == len(graph.nodes) == 2 and result.model.graph.node[0].name == "first"
    )
    x = graphs.noise(*SHAPE).astype(np.float32)
    expected = op.reference(op.reference(x, term), term)
    np.testing.assert_allclose(graphs.run(result.model, {"x": x})[0], expected, atol=1e-5)


@pytest.mark.builds_plugins
def test_convert(tmp_path):
    done = trt_fancy.convert(placed(OPS[0])[0], tmp_path / "m.engine", Options("fp16"))
    assert [layer.kind for layer in done.built.layers].count("plugin") == 2


def test_an_imported_graph_gives_what_its_model_does():
    model = graphs.small_network(2)
    graph = gs.import_onnx(model)
    assert trt_fancy.rewrite(graph, graphs.ALL).sites == trt_fancy.rewrite(model, graphs.ALL).sites
    assert trt_fancy.compare(graph, graphs.ALL, cpu=True).passed
    assert graph == gs.import_onnx(model)


def test_refusals():
    graph, term = placed(OPS[0])
    with pytest.raises(FancyError, match="Pass these inputs: x, bias"):
        graph.fancy(OPS[0], term)
    with pytest.raises(FancyError, match="op is a str"):
        graph.fancy("mish", term)
    graph.outputs[0].dtype = None
    with pytest.raises(FancyError, match=r"cannot export the graph.*dtype"):
        trt_fancy.rewrite(graph)
