"""The activation and the terms that join a filter, and the node's portable body."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.support import graphs
from tests.support.commands import ROOT, cli
from tests.support.filters import Signal, anti_aliased, filtered_ops, only_plugin, random_fir, snake
from trt_fancy import Options, rewrite
from trt_fancy_plugins.ops.filtered.op import FilteredOp

ACTIVATIONS = {
    "snake": snake,
    "leaky_relu": lambda net, x: net.op("LeakyRelu", x, alpha=0.1),
    "swish": lambda net, x: net.op("Mul", x, net.op("Sigmoid", x)),
    "prelu": lambda net, x: net.op("PRelu", x, net.given("slope", 3, 1)),
    "linear": lambda net, x: x,
}


@pytest.mark.parametrize("length", [1, 9])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_any_activation_between_two_filters(name, length):
    net = Signal("N", 3, "L")
    op = only_plugin(net.finish(anti_aliased(net, lambda x: ACTIVATIONS[name](net, x))), length)
    assert op.activation == name
    assert (op.up.mode, op.up.pads, op.down.mode, op.down.pads) == (
        "edge",
        ((6, 5),),
        "edge",
        ((5, 6),),
    )


def test_an_activation_of_the_users_own(tmp_path):
    net = Signal("N", 3, "L")

    def squareplus(x):
        root = net.op("Sqrt", net.op("Add", net.op("Mul", x, x), net.constant(3)))
        return net.op("Div", net.op("Add", x, root), net.constant(2))

    path = graphs.save(net.finish(anti_aliased(net, squareplus)), tmp_path / "model.onnx")
    report = cli("inspect", path, "--activations", ROOT / "examples/squareplus.py", "--json")
    (site,) = json.loads(report.stdout)["sites"]
    assert (site["activation"], site["block"], site["rewritten"]) == ("squareplus", "filter", True)


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_an_old_opset_whose_pads_and_slices_are_attributes(dtype):
    original = graphs.model(
        """p = Pad <mode = "edge", pads = [0, 0, 2, 0, 0, 2]> (x); u = ConvTranspose <group = 3, strides = [2]> (p, w)
        s = Slice <starts = [5], ends = [-5], axes = [2]> (u); y = Tanh(s)""",
        "T[N,3,L] x",
        "T[N,3,M] y",
        opset=9,
        T=dtype,
        w=np.tile([0.25, 0.75, 0.75, 0.25], (3, 1, 1)),
    )
    result = graphs.rewritten(original, tolerance=1e-5 if dtype == "float" else 2e-3)
    assert graphs.op_types(result) == ["FancyFilteredActivation"]


def test_inside_a_branch_with_shapes_from_outside():
    original = graphs.model(
        """s = Shape(x); y = If(c) <else_branch = e () => (T[N,3,L] q) { q = Neg(x) },
        then_branch = t () => (T[N,3,L] p) { a = Reshape(x, planes); f = Conv <pads = [1, 1]> (a, w)
            b = Reshape(f, s); p = Relu(b) }>""",
        "T[N,3,8] x, bool c",
        "T[N,3,8] y",
        planes=graphs.ints(-1, 1, 8),
        w=graphs.noise(1, 1, 3),
    )
    feeds = graphs.random_inputs(original) | {"c": np.array(True)}
    (site,) = (s for s in graphs.rewritten(original, feeds=feeds).sites if s.block)
    assert site.nodes == ["a", "f", "b", "p"]


def test_a_crop_that_leaves_the_ends_of_the_padding_in_view():
    net = Signal("N", 3, "L")
    result = graphs.rewritten(net.finish(anti_aliased(net, lambda x: net.op("Relu", x), crop=9)))
    (op,) = filtered_ops(result)
    assert op.up.mode == "zero" and "Pad" in graphs.op_types(result)


def test_every_term_around_a_blur():
    net = Signal("N", 3, 6, 6)
    x = net.op("Add", net.op("Mul", "x", net.per_channel()), net.given("shift", "N", 3, 1, 1))
    x = net.op("Mul", net.given("demodulation", "N", 3, 1, 1), net.filter(x, 3, 3, pads=[1] * 4))
    x = net.op("Add", net.op("Mul", net.given("noise", "N", 1, 6, 6), net.constant(0.3)), x)
    x = net.op("LeakyRelu", net.op("Add", x, net.per_channel()))
    x = net.op("Clip", net.op("Mul", x, net.constant(1.4)), net.constant(-0.01), net.constant(2))
    x = net.op(
        "Add", net.op("Mul", x, net.given("style", 3, 1, 1)), net.given("skip", "N", 3, 6, 6)
    )
    op = only_plugin(net.finish(x))
    assert op.operands == (
        "pre_scale",
        "pre_bias",
        "scale",
        "bias",
        "addend",
        "post_scale",
        "residual",
    )
    assert np.allclose((op.addend_gain, op.gain, op.clamp_max), (0.3, 1.4, 2))


def test_an_addend_as_large_as_the_signal_does_not_lead_it_astray():
    net = Signal(2, 3, 6)
    x = net.op("Add", net.given("other", 2, 3, 6), net.filter("x", 3, pads=[1, 1]))
    assert only_plugin(net.finish(net.op("Tanh", x))).operands == ("addend",)


def test_an_activation_before_a_filter():
    net = Signal("N", 3, 9, 9)
    x = net.op("Elu", net.op("Add", "x", net.per_channel()))
    op = only_plugin(net.finish(net.filter(x, 3, 3, strides=[2, 2], pads=[1] * 4)))
    assert (op.activation, op.operands, op.up) == ("elu", ("bias",), None)


@pytest.mark.parametrize("strides", [[1], [2]])
@pytest.mark.parametrize("after", ["Identity", "Relu"])
def test_a_convolution_with_a_bias(strides, after):
    net = Signal("N", 3, 9)
    x = net.op("Conv", "x", net.taps(3), net.normal(3), group=3, strides=strides)
    x = net.op("Mul", net.op(after, x), net.constant(3))
    assert len(filtered_ops(graphs.rewritten(net.finish(net.filter(x, 3, pads=[1, 1]))))) >= 1


def _noise_before_down(net):
    return [anti_aliased(net, lambda x: net.op("Relu", net.op("Add", x, net.normal(12))))]


def _scale_by_position(net):
    return [net.op("Relu", net.op("Mul", net.filter("x", 3), net.normal(4)))]


def _operand_that_stretches(net):
    return [net.op("Add", net.filter("x", 3), net.given("more", 5, 3, 1))]


def _upsampled_signal_is_an_output(net):
    seen = []
    return [anti_aliased(net, lambda x: seen.append(x) or net.op("Relu", x)), *seen]


def _gated_by_itself(net):
    x = net.filter("x", 3)
    return [net.op("Add", net.op("Mul", net.op("Floor", x), x), x)]


def _operand_measured_from_inside(net):
    x = net.filter("x", 3)
    ones = net.op("Expand", net.given("level", 1), net.op("Shape", x))
    return [net.op("Relu", net.op("Add", x, ones))]


def _measured_from_outside(net):
    padded = net.pad("x", 1, 1)
    return [net.filter(padded, 3), net.op("ConstantOfShape", net.op("Shape", padded))]


@pytest.mark.parametrize(
    "build",
    [
        _noise_before_down,
        _scale_by_position,
        _operand_that_stretches,
        _upsampled_signal_is_an_output,
        _gated_by_itself,
        _operand_measured_from_inside,
        _measured_from_outside,
    ],
)
def test_what_does_not_fit_stays_outside(build):
    net = Signal(1, 3, 6)
    original = net.finish(*build(net))
    result = graphs.rewritten(original)
    assert filtered_ops(result)
    assert sum(op != "Identity" for op in graphs.op_types(result)) > 1


def test_auto_leaves_a_lone_convolution_and_takes_a_chain():
    net = Signal(32, 64, 64, 64)
    (site,) = rewrite(net.finish(net.filter("x", 3, 3, strides=[2, 2]))).sites
    assert site.optional and "one depthwise convolution" in site.reason
    net = Signal("N", 3, "L")
    (site,) = rewrite(net.finish(anti_aliased(net, lambda x: snake(net, x)))).sites
    assert site.rewritten and site.terms == ["up 2 (12 taps)", "down 2 (12 taps)"]


@pytest.mark.parametrize(
    ("mode", "batch", "taken"), [("edge", 32, True), ("edge", 1, False), ("constant", 32, False)]
)
def test_auto_takes_a_padded_blur_only_where_it_saves_a_large_pass(mode, batch, taken):
    net = Signal(batch, 64, 64, 64)
    (site,) = rewrite(net.finish(net.filter(net.pad("x", 1, 1, 1, 1, mode=mode), 3, 3))).sites
    assert site.rewritten == taken


def test_given_shapes_prove_nothing():
    """At the given length of 4, the slice would do nothing."""
    net = Signal("N", 3, "L")
    original = net.finish(net.filter(net.slice("x", 2, 0, 4), 3))
    result = rewrite(original, Options(sites="all", shapes={"x": (1, 3, 4)}))
    graphs.assert_same(original, result.model, graphs.random_inputs(original, size=9))


@pytest.mark.parametrize("opset", [8, 10, 13, 21])
def test_the_body_is_the_reference(opset):
    rng = np.random.default_rng(opset)
    for case in range(12):
        axes = 1 + case % 2
        up, down = (random_fir(rng, axes) if case % 3 != skip else None for skip in (1, 2))
        op = FilteredOp(
            "snake",
            operands=("pre_bias", "post_scale"),
            tensor_params=("a",),
            up=up,
            down=down,
            gain=0.5,
        )
        shapes = [(2, 3, 21, 22)[: 2 + axes], (3,), (2, 3), (1,)]
        inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
        proto = graphs.with_plugin(op, *inputs, opset=opset)
        for dim in proto.graph.output[0].type.tensor_type.shape.dim:
            dim.Clear()
        model = rewrite(proto).model
        onnx.checker.check_model(model, full_check=True)
        session = onnxruntime.InferenceSession(model.SerializeToString())
        (got,) = session.run(None, {f"in{i}": array for i, array in enumerate(inputs)})
        np.testing.assert_allclose(got, op.reference(*inputs), atol=2e-4, rtol=1e-4)
