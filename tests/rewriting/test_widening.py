"""Full TensorRT is shown 1-D plugins, and the layers around them, as N x C x L x 1."""

import numpy as np
import pytest

from tests.support import graphs
from tests.support.graphs import ints, noise
from tests.support.surroundings import RESIDUALS, between_convolutions, case
from trt_fancy import Options, rewrite
from trt_fancy.engine.network import add_profile, for_parser, new_builder, parse
from trt_fancy.graph import nodes, walk
from trt_fancy.graph.scope import Graph
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy.rewriting.layout.widening import widen_plugins
from trt_fancy_plugins.trt.flavour import Flavour

UPSAMPLE = "u = ConvTranspose <group = 16, strides = [2], pads = [1, 1]> (a, taps)"
TAPS = np.tile([0.25, 0.75, 0.75, 0.25], (16, 1, 1))

UNBROKEN = {
    "residuals": case(RESIDUALS),
    "odd channels": case(RESIDUALS, channels=7),
    "per-channel operands": case("s = Mul(a, b); t = Add(s, b); z = Mish(t)", b=noise(16, 1)),
    "a full-size constant": case("s = Add(a, b); z = Mish(s)", b=noise(1, 16, 6)),
    "a constant along the length": case("s = Add(a, b); z = Mish(s)", b=noise(6)),
    "a filter with a residual": case(
        f"{UPSAMPLE}; m = Mish(u); r = ConvTranspose <strides = [2]> (i, k); z = Add(m, r)",
        taps=TAPS,
        k=noise(16, 16, 2) / 4,
    ),
    "a normalisation with an addend": case(
        "n = InstanceNormalization(a, b, b); s = Add(n, i); z = Mish(s)", b=noise(16)
    ),
    "a mean of branches": case(
        "m = Mish(a); d = CONV(m, w); s = Sum(d, m, i); z = Div(s, three)", three=3
    ),
    "operands of lower rank": case(
        "m = Mish(a); p = Max(m, b); q = Min(p, c); z = Add(q, m)", b=noise(6), c=noise(16, 1)
    ),
    "pooling": case(
        "m = Mish(a); z = MaxPool <kernel_shape = [3], strides = [2], pads = [1, 0]> (m)"
    ),
    "squeeze and excite": case(
        "m = Mish(a); g = GlobalAveragePool(m); h = Conv(g, k); v = Sigmoid(h); z = Mul(m, v)",
        k=noise(16, 16, 1),
    ),
    "a mean": case("m = Mish(a); g = ReduceMean(m, axes); z = Sub(m, g)", axes=ints(-1)),
    "concatenation": case("m = Mish(a); z = Concat <axis = -1> (i, m)"),
    "split": case(
        "m = Mish(a); p, q = Split <axis = -2, num_outputs = 2> (m); z = Mul(p, q)", reads=8
    ),
    "slice": case("m = Mish(a); z = Slice(m, b, e, axes)", b=ints(1), e=ints(-1), axes=ints(-1)),
    "padding": case('m = Mish(a); z = Pad <mode = "reflect"> (m, by)', by=ints(0, 0, 1, 0, 0, 3)),
    "resizing": case('m = Mish(a); z = Resize <mode = "linear"> (m, "", by)', by=[1, 1, 2]),
    "an old opset": case("p = Softplus(a); d = CONV(p, w); z = Add(d, p)", opset=11),
}
BROKEN = {
    "computed sizes": case(
        'm = Mish(a); s = Shape(m); t = Mul(s, by); z = Resize(m, "", "", t)', by=ints(1, 1, 2)
    ),
    "computed padding": case(
        "m = Mish(a); s = Shape(m); t = Mul(s, by); p = Concat <axis = 0> (t, by); z = Pad(m, p)",
        by=ints(0, 0, 1),
    ),
    "a mean that drops an axis": case(
        "m = Mish(a); g = ReduceMean <keepdims = 0> (m, axes); u = Unsqueeze(g, axes); z = Sub(m, u)",
        axes=ints(2),
    ),
    "an operand of higher rank": case(
        "m = Mish(a); p = Max(m, b); z = ReduceSum <keepdims = 0> (p, axes)",
        b=noise(3, 1, 1, 6),
        axes=ints(0),
    ),
    "softmax": case("m = Mish(a); z = Softmax(m)"),
    "a branch": case(
        """m = Mish(a); s = ReduceMax <keepdims = 0> (m); c = Greater(s, zero)
        z = If (c) <then_branch = yes () => (float[?,16,?] t) { d = CONV(m, w); t = Mish(d) },
                    else_branch = no () => (float[?,16,?] e) { e = Neg(m) }>""",
        zero=0,
    ),
}
EVERY = UNBROKEN | BROKEN


def models(name, precision="fp32", **more):
    plain = between_convolutions(**EVERY[name], rank=3, **more)
    ours = rewrite(
        plain, Options(precision, "all", {"x": (2, 8, 6)}, exclude=["FancyRegion"])
    ).model
    return plain, ours


def widened(model):
    model = walk.copy_of(model)
    widen_plugins(Graph(model), {"x": (2, 8, 6)})
    return model


def for_onnx_runtime(model):
    """Each plugin node drops the axis where its field says, and then runs as its function."""
    graph = Graph(walk.copy_of(model))
    for scope in graph.walk():
        for node in scope.nodes:
            if positions := nodes.order_of(node.proto).widened:
                for position in positions:
                    narrow = scope.before(node).emit("Squeeze", node.input(position), axes=[3])
                    node.set_input(position, narrow)
                node.set_attributes(**{"extra-axis": None})
                wide = node.output
                node.set_outputs([graph.new_name("narrow")])
                scope.after(node).emit("Unsqueeze", node.output, axes=[3], output=wide)
    return graph.save()


@pytest.mark.parametrize("name", EVERY)
def test_the_values_stay(name):
    plain, ours = models(name, batch="N")
    wide = widened(ours)
    assert all(0 in nodes.order_of(node).widened for node in walk.plugin_nodes(wide))
    assert not any(nodes.order_of(node).widened for node in walk.plugin_nodes(ours))
    feeds = {"x": noise(3, 8, 6).astype(np.float32)}
    got, expected = (graphs.run(model, feeds)[0] for model in (for_onnx_runtime(wide), plain))
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", UNBROKEN)
def test_only_the_models_ends_are_reshaped(name, precision):
    wide = widened(models(name, precision)[1])
    assert [n.op_type for n in wide.graph.node if "queeze" in n.op_type] == ["Unsqueeze", "Squeeze"]


@pytest.mark.parametrize(
    ("name", "plugin", "inputs"),
    [
        ("per-channel operands", "FusedBiasAct", ["x"]),
        ("a filter with a residual", "FancyFilteredActivation", ["x", "residual"]),
        ("a normalisation with an addend", "FancyNorm", ["x", "addend"]),
    ],
)
def test_data_gains_the_axis_and_parameters_do_not(name, plugin, inputs):
    (node,) = walk.plugin_nodes(widened(models(name)[1]))
    names = nodes.op_of(node).input_names
    assert (node.op_type, [names[i] for i in nodes.order_of(node).widened]) == (plugin, inputs)


@pytest.mark.parametrize("name", ["residuals", "a branch"])
def test_weights_are_not_kept_twice(name):
    def weights(model):
        return sum(len(tensor.dims) > 2 for tensor in walk.all_tensors(model))

    ours = models(name)[1]
    assert weights(widened(ours)) == weights(ours)


@pytest.mark.parametrize(
    "model",
    [
        between_convolutions("z = Mish(a)"),
        graphs.model("p = MatMul(x, k); y = Mish(p)", "T[2,8,6] x", "T[2,8,6] y", k=noise(6, 6)),
    ],
    ids=["2-D convolutions", "a matrix product"],
)
def test_other_models_stay_as_they_are(model):
    ours = rewrite(model, graphs.ALL).model
    copy = walk.copy_of(ours)
    widen_plugins(Graph(copy), {})
    assert walk.plugin_nodes(ours) and copy == ours


@pytest.mark.builds_plugins
@pytest.mark.parametrize("name", EVERY)
def test_the_parser_and_the_builder_take_it(name, monkeypatch):
    """TensorRT-RTX stands in where there is no other, with the model that full TensorRT gets."""
    ours = models(name, "fp16", batch="N")[1]
    if "constant" not in name and "rank" not in name:
        ours.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "L"
    lengths = (6, 6, 6) if "constant" in name or "rank" in name else (4, 6, 40)
    profile = resolve_profile(ours, {"x": list(zip((1, 2, 4), (8, 8, 8), lengths, strict=True))})
    with monkeypatch.context() as patch:
        patch.setattr(Flavour, "is_rtx", False)
        shown = for_parser(ours, profile)
    builder, _ = new_builder(None)
    network, _parser = parse(shown, builder)
    plugins = [layer for layer in network if layer.type.name == "PLUGIN_V3"]
    ends = [end for layer in plugins for end in (layer.get_input(0), layer.get_output(0))]
    assert len(plugins) == len(walk.plugin_nodes(ours))
    assert {tuple(end.shape)[3:] for end in ends} == {(1,)}
    config = builder.create_builder_config()
    add_profile(builder, network, config, profile)
    assert builder.build_serialized_network(network, config) is not None
