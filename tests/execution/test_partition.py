"""The staged path's cuts, run piece by piece in ONNX Runtime."""

import numpy as np
import pytest
from onnx import NodeProto

from tests.support import graphs
from tests.support.stages import run_stages
from tests.support.surroundings import between_convolutions
from trt_fancy import FancyError, Options, rewrite
from trt_fancy.engine.build import build_engine
from trt_fancy.execution.staged.partition import partition
from trt_fancy.execution.staged.widening import with_formats
from trt_fancy.graph.nodes import order_of
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy.timing.bench import format_name


def cut_of(model, feeds, precision="fp32"):
    return partition(
        rewrite(model, Options(precision, "all")).model, {n: a.shape for n, a in feeds.items()}
    )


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


def test_a_shape_that_depends_on_the_data_is_refused():
    model = graphs.model("n = NonZero(x); c = Cast <to = 1> (n); y = Mish(c)", "T[6] x", "T[1,K] y")
    with pytest.raises(FancyError, match="needs the shape of 'c'"):
        cut_of(model, graphs.random_inputs(model))


@pytest.mark.builds_plugins
def test_pieces_in_1d_end_in_their_convolutions():
    body = "m = Mish(a); d = ConvTranspose <pads = [1, 0]> (m, w); n = Mish(d); z = CONV(n, w)"
    model = between_convolutions(body, rank=3)
    options = Options("fp16", "none", include=["mish"])
    feeds = graphs.random_inputs(model, 1)
    cut = partition(rewrite(model, options).model, {"x": feeds["x"].shape})
    np.testing.assert_allclose(run_stages(cut, feeds)["y"], graphs.run(model, feeds)[0], atol=0.02)
    middle = with_formats(cut.stages[2].work, cut.formats)
    layers = build_engine(middle, resolve_profile(middle, None), formats=cut.formats).layers
    assert [layer.kind for layer in layers] == ["kernel"]


@pytest.mark.parametrize(("precision", "name"), [("fp16", "HWC8"), ("fp32", "HWC")])
def test_bench_gives_layouts_the_names_that_tensorrt_does(precision, name):
    model = rewrite(graphs.small_network(2), Options(precision, "all")).model
    cut = partition(model, {"x": (2, 3, 12, 12)})
    plugins = [stage.work for stage in cut.stages if isinstance(stage.work, NodeProto)]
    names = [format_name(cut.infos[n.output[0]], bool(order_of(n).transposed)) for n in plugins]
    assert names == [name] * 3
