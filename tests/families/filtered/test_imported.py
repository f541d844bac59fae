"""StyleGAN's custom upfirdn2d and bias_act nodes."""

import numpy as np
import pytest
from scipy import signal

from tests.support import graphs
from tests.support.filters import Signal, filtered_ops
from trt_fancy import FancyError, Options, compare, rewrite

X = graphs.noise(2, 3, 6, 7).astype(np.float32)
TAPS, BIAS = graphs.noise(3, 4), graphs.noise(3)


def upfirdn(taps, up=(1, 1), down=(1, 1), pads=((0, 0), (0, 0))):
    """Of X, from the definition. Each pair is for the rows, then the columns."""
    z = np.zeros((2, 3, 6 * up[0], 7 * up[1]))
    z[..., :: up[0], :: up[1]] = X
    z = np.pad(z, [(0, 0), (0, 0), *np.add(pads, 9)])[..., 9:-9, 9:-9]
    return signal.convolve(z, taps[None, None], "valid", "direct")[..., :: down[0], :: down[1]]


def finished(net, y):
    proto = net.finish(y)
    for node in proto.graph.node:
        if node.op_type in ("UpFirDn2D", "upfirdn2d", "bias_act"):
            node.domain = "custom"
    proto.opset_import.add(domain="custom", version=1)
    return proto


def assert_adopted(proto, expected):
    for sites in ("none", "auto"):
        result = rewrite(proto, Options(sites=sites))
        np.testing.assert_allclose(graphs.run(result.model, {"x": X})[0], expected, atol=1e-5)
    return result


SINGLY = {
    "upx": 2,
    "upy": 1,
    "downx": 1,
    "downy": 2,
    "padx0": 3,
    "padx1": -1,
    "pady0": 0,
    "pady1": 2,
}
RESULT = upfirdn(TAPS, (1, 2), (2, 1), ((0, 2), (3, -1)))


@pytest.mark.parametrize(
    ("taps", "attributes", "expected"),
    [
        (TAPS, SINGLY, RESULT),
        (TAPS, {"up": [2, 1], "down": [1, 2], "padding": [3, -1, 0, 2], "gain": 4.0}, 4 * RESULT),
        (
            TAPS,
            {"up": 2, "padding": [1, 2], "flip_filter": 1},
            upfirdn(np.flip(TAPS), (2, 2), pads=((2, 2), (1, 1))),
        ),
        (BIAS, {"down": 2, "gain": 2.0}, upfirdn(2 * np.outer(BIAS, BIAS), down=(2, 2))),
    ],
)
def test_upfirdn2d(taps, attributes, expected):
    net = Signal("N", 3, 6, 7)
    proto = finished(net, net.op("upfirdn2d", "x", net.constant(taps), **attributes))
    assert graphs.op_types(assert_adopted(proto, expected)) == ["FancyFilteredActivation"]
    assert compare(proto, inputs=[{"x": X}], cpu=True).passed


def test_tensorflows_node_with_its_reshapes():
    net = Signal("N", 3, 6, 7)
    y = net.op("UpFirDn2D", net.reshape("x", -1, 6, 7, 1), net.constant(TAPS), **SINGLY)
    proto = finished(net, net.reshape(y, -1, *RESULT.shape[1:]))
    assert graphs.op_types(assert_adopted(proto, RESULT)) == ["FancyFilteredActivation"]


@pytest.mark.parametrize(
    "attributes", [{"act": "lrelu"}, {"act": 3, "alpha": 0.2, "gain": 2**0.5, "dim": -3}]
)
def test_bias_act_joins_the_filter(attributes):
    net = Signal("N", 3, 6, 7)
    y = net.op("upfirdn2d", "x", net.constant(TAPS), padding=1)
    proto = finished(net, net.op("bias_act", y, net.constant(BIAS), clamp=2.0, **attributes))
    u = upfirdn(TAPS, pads=((1, 1), (1, 1))) + BIAS[:, None, None]
    result = assert_adopted(proto, np.clip(np.maximum(u, 0.2 * u) * 2**0.5, -2, 2))
    assert [(op.activation, op.operands) for op in filtered_ops(result)] == [
        ("leaky_relu", ("bias",))
    ]


def test_past_the_limits_it_runs_as_standard_operators():
    net = Signal("N", 3, 6, 7)
    proto = finished(net, net.op("upfirdn2d", "x", net.constant(TAPS), up=8))
    (site,) = assert_adopted(proto, upfirdn(TAPS, (8, 8))).sites
    assert not site.rewritten and "factors" in site.reason


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("upfirdn2d", {}, "neither its rates nor its padding"),
        ("upfirdn2d", {"up": 2, "mode": "reflect"}, "'mode'"),
        ("upfirdn2d", {"up": 2, "upx": 2}, "either"),
        ("upfirdn2d", {"down": 0}, "no rate of 0"),
        ("UpFirDn2D", {"gain": 2.0}, "'gain'"),
        ("bias_act", {}, "act must be one of"),
        ("bias_act", {"act": 3}, "no defaults"),
        ("bias_act", {"act": "relu", "grad": 1}, "forward mode"),
        ("bias_act", {"act": "relu", "dim": 4}, "dim"),
    ],
)
def test_what_the_attributes_leave_open_is_refused(op_type, attributes, message):
    net = Signal("N", 3, 6, 7)
    with pytest.raises(FancyError, match=message):
        rewrite(finished(net, net.op(op_type, "x", net.constant(BIAS), **attributes)))


def test_a_function_of_the_same_name_is_the_models_own():
    own = '<domain: "local", opset_import: ["" : 18]> bias_act (v) => (r) { r = Neg(v) }'
    original = graphs.model("y = local.bias_act(x)", extra=own)
    assert not graphs.rewritten(original, graphs.REGIONS).notes
