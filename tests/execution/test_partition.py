"""The staged path's cuts, run piece by piece in ONNX Runtime."""

import numpy as np
import pytest
from onnx import NodeProto, numpy_helper

from tests.support import graphs
from trt_fancy import FancyError, Options, rewrite
from trt_fancy.engine.build import build_engine
from trt_fancy.execution.staged.partition import partition
from trt_fancy.graph import nodes
from trt_fancy.inputs.shapes import resolve_profile


def cut_of(model, feeds, precision="fp32"):
    return partition(
        rewrite(model, Options(precision, "all")).model, {n: a.shape for n, a in feeds.items()}
    )


def run_stages(cut, feeds):
    values = {**feeds, **{name: numpy_helper.to_array(t) for name, t in cut.constants.items()}}
    for stage in cut.stages:
        inputs = {name: values[name] for name in stage.inputs}
        if isinstance(stage.work, NodeProto):
            expected = nodes.op_of(stage.work).reference(*(values[name] for name in stage.inputs))
            outputs = [expected.astype(values[stage.inputs[0]].dtype)]
        else:
            outputs = graphs.run(stage.work, inputs)
        values.update(zip(stage.outputs, outputs, strict=True))
    return values


SHAPE_ACROSS_A_CUT = graphs.model(
    "s = Shape(x); f = Flatten(x); m = Mish(f); k = Transpose(w); p = MatMul(m, k); t = Tanh(p); r = Reshape(t, s); y = Add(r, x)",
    "T[N,4,5] x",
    "T[N,4,5] y",
    w=graphs.noise(20, 20),
)


@pytest.mark.parametrize(
    "model", [graphs.small_network(), SHAPE_ACROSS_A_CUT], ids=["network", "shapes"]
)
def test_the_stages_compute_the_model(model):
    feeds = graphs.random_inputs(model, 1)
    cut = cut_of(model, feeds)
    np.testing.assert_allclose(
        run_stages(cut, feeds)["y"], graphs.run(model, feeds)[0], rtol=1e-5, atol=1e-5
    )
    assert all(info.dtype == "float32" for info in cut.infos.values())


def test_channels_last_goes_where_convolutions_are():
    model = graphs.small_network()
    assert cut_of(model, graphs.random_inputs(model), "fp16").formats == dict.fromkeys(
        "ambgds", "HWC8"
    )
    body = "c = Conv(x, w); t = Transpose <perm = [0, 2, 3, 1]> (c); p = MatMul(t, k); m = Mish(p); y = MatMul(m, k)"
    model = graphs.model(
        body, "T[1,8,8,8] x", "T[1,8,8,8] y", w=graphs.noise(8, 8, 1, 1), k=graphs.noise(8, 8)
    )
    assert cut_of(model, graphs.random_inputs(model), "fp16").formats == {}


@pytest.mark.builds_plugins
def test_every_piece_builds():
    model = graphs.small_network()
    cut = cut_of(model, graphs.random_inputs(model), "fp16")
    pieces = [stage.work for stage in cut.stages if not isinstance(stage.work, NodeProto)]
    assert len(pieces) == 4
    assert all(build_engine(p, resolve_profile(p, None), formats=cut.formats).plan for p in pieces)


def test_a_shape_that_depends_on_the_data_is_refused():
    model = graphs.model("n = NonZero(x); c = Cast <to = 1> (n); y = Mish(c)", "T[6] x", "T[1,K] y")
    with pytest.raises(FancyError, match="needs the shape of 'c'"):
        cut_of(model, graphs.random_inputs(model))
