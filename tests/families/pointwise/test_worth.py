"""`auto` takes an activation only where TensorRT's own layer list shows a kernel for it."""

import pytest

from tests.support.graphs import noise
from tests.support.surroundings import SQUEEZE, between_convolutions
from trt_fancy import Options, rewrite
from trt_fancy.engine.build import build_engine
from trt_fancy.inputs.shapes import resolve_profile

SILU = "t = Sigmoid(a); [f] m = Mul(a, t)"
PLAIN, SQUEEZED = "z = Identity(m)", f"g = GlobalAveragePool(m); {SQUEEZE}"
CASES = {
    "relu": ("[f] m = Relu(a)", PLAIN, False),
    "silu": (SILU, PLAIN, False),
    "gelu": ("[f] m = Gelu(a)", PLAIN, False),
    "hard-swish": ("[f] m = HardSwish(a)", PLAIN, False),
    "mish": ("[f] m = Mish(a)", PLAIN, True),
    "softplus": ("[f] m = Softplus(a)", PLAIN, True),
    "relu before a mean": ("[f] m = Relu(a)", SQUEEZED, False),
    "silu before a mean": (SILU, SQUEEZED, True),
    "gelu before a mean": ("[f] m = Gelu(a)", SQUEEZED, True),
    "hard-swish before a mean": ("[f] m = HardSwish(a)", SQUEEZED, True),
}


def network(name, batch=8192):
    activation, after, _ = CASES[name]
    weights = {"k": noise(16, 16, 1, 1)} if after == SQUEEZED else {}
    return between_convolutions(f"{activation}; {after}", batch=batch, **weights)


@pytest.mark.parametrize("name", CASES)
def test_what_auto_takes(name):
    assert rewrite(network(name), Options("fp16")).plugin_nodes == CASES[name][2]
    assert not rewrite(network(name), Options("fp32")).plugin_nodes
    assert not rewrite(network(name, batch=8), Options("fp16")).plugin_nodes


@pytest.mark.rtx
@pytest.mark.builds_plugins
@pytest.mark.parametrize("name", CASES)
def test_tensorrt_fuses_into_the_convolution_just_what_auto_leaves(name):
    model = rewrite(network(name), Options("fp16", "none")).model
    layers = build_engine(model, resolve_profile(model, None)).layers
    (layer,) = [layer for layer in layers if "f" in layer.nodes]
    assert ("a" not in layer.nodes) == CASES[name][2]
