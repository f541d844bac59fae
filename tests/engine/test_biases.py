"""A product keeps its bias, whatever reads its activation."""

import re

import numpy as np
import pytest

import trt_fancy
from models import diffusion
from tests.support import graphs
from tests.support.known_faults import switch_off
from trt_fancy import Options, rewrite
from trt_fancy.engine import biases
from trt_fancy.engine.biases import shield_biases
from trt_fancy.engine.build import build_engine
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph
from trt_fancy.inputs.shapes import resolve_profile

CONSTANTS = {
    "w": graphs.noise(64, 64) / 8,
    "u": graphs.noise(64, 64, seed=1) / 8,
    "wide": graphs.noise(64, 128) / 8,
    "b": graphs.noise(64),
    "c": graphs.noise(64, seed=1),
    "both": graphs.noise(128),
    "half": 0.5,
    "one": 1,
    "three": 3,
    "root": 2**0.5,
    "cubic": 0.044715,
    "slope": (2 / np.pi) ** 0.5,
    "sizes": graphs.ints(32, 64),
    "ones": graphs.ints(1, 1),
    "zeros": graphs.ints(0, 0, 0, 0),
    "never": np.bool_(False),
    "always": np.bool_(True),
    "twice": np.int64(2),
}
LINEAR = "p = MatMul(x, w); g = Add(p, b)"
PRODUCTS = {
    "matmul": LINEAR,
    "gemm": "g = Gemm(x, w, b)",
    "less": "p = MatMul(x, w); g = Sub(p, b)",
    "einsum": 'p = Einsum <equation = "rc,ch->rh"> (x, w); g = Add(b, p)',
}
ACTIVATIONS = {
    "relu": "a = Relu(g)",
    "gelu": "a = Gelu(g)",
    "erf": "d = Div(g, root); e = Erf(d); s = Add(e, one); m = Mul(g, s); a = Mul(m, half)",
    "tanh": """h = Mul(g, half); k = Pow(g, three); l = Mul(k, cubic); n = Add(g, l);
        d = Mul(n, slope); e = Tanh(d); s = Add(e, one); a = Mul(h, s)""",
}
READERS = {
    "gate": "v = Gemm(x, u, c); y = Mul(v, a)",
    "gain": "y = Mul(a, three)",
    "square": "y = Mul(a, a)",
    "own input": "y = Mul(a, g)",
    "prelu": "y = PRelu(a, half)",
    "hard sigmoid": "y = HardSigmoid(a)",
    "beta": "y = Gemm <beta = 0.5> (x, u, a)",
}
IDLE = {
    "expand": "i = Expand(g, sizes)",
    "tile": "i = Tile(g, ones)",
    "pad": "i = Pad(g, zeros)",
    "concat": "i = Concat <axis = 1> (g)",
    "cast like": "i = CastLike(g, x)",
    "copy": 'i = Einsum <equation = "rc->rc"> (g)',
    "where": "i = Where(never, x, g)",
    "if": """i = If(always) <then_branch = yes () => (T[32,64] r) { r = Identity(g) },
        else_branch = no () => (T[32,64] t) { t = Tanh(x) }>""",
}
"""Steps that the builder takes out."""
GEGLU = """p = MatMul(x, wide); o = Add(both, p); v, g = Split <axis = -1, num_outputs = 2> (o);
    a = Gelu(g); y = Mul(v, a)"""
AT_RISK = {
    "geglu": GEGLU,
    **{name: f"{body}; a = Relu(g); y = Mul(a, three)" for name, body in PRODUCTS.items()},
    **{name: f"{LINEAR}; {body}; {READERS['gate']}" for name, body in ACTIVATIONS.items()},
    **{name: f"{LINEAR}; a = Gelu(g); {body}" for name, body in READERS.items()},
    **{name: f"{LINEAR}; {body}; a = Relu(i); y = Mul(a, a)" for name, body in IDLE.items()},
}
DROPS_A_BIAS = re.compile("__myl_Fc(?!Add|Sub)")
"""A kernel is named after its steps. The faulty one has a product, and no step for its bias."""


def block(body):
    used = {name: value for name, value in CONSTANTS.items() if re.search(rf"\b{name}\b", body)}
    return graphs.model(body, "T[32,64] x", "T[32,64] y", opset=20, **used)


def shielded(model):
    shield_biases(graph := Graph(walk.copy_of(model)), None)
    return graph.model


def negations(model):
    return [node.op_type for node in walk.all_nodes(shielded(model).graph)].count("Neg")


def kernels_that_hold_a_bias(model, precision):
    cast = rewrite(model, Options(precision, "none")).model
    layers = build_engine(cast, resolve_profile(model, None)).layers
    return [layer.name for layer in layers if DROPS_A_BIAS.match(layer.name)]


@pytest.mark.parametrize("name", AT_RISK)
def test_the_shield_changes_no_bit(name):
    model = block(AT_RISK[name])
    assert negations(model) == 2
    graphs.assert_same(model, shielded(model), tolerance=0)


@pytest.mark.parametrize(
    "body",
    [
        *(f"{LINEAR}; {body}; m2 = MatMul(a, u); y = Add(m2, x)" for body in ACTIVATIONS.values()),
        f"g = MatMul(x, w); {ACTIVATIONS['erf']}; {READERS['gate']}",
        f"g = MatMul(x, w); {ACTIVATIONS['tanh']}; {READERS['gate']}",
        f"{LINEAR}; a = Relu(g); s = Shape(a); r = Reshape(a, s); y = Gemm(r, u, c)",
        f"{LINEAR}; s = Sigmoid(g); a = Mul(g, s); {READERS['gate']}",
    ],
)
def test_other_layers_are_left_as_they_are(body):
    assert shielded(block(body)) == block(body)


def test_a_branch_is_shielded_too():
    inner = f"yes () => (T[32,64] r) {{ {LINEAR}; a = Relu(g); r = Mul(a, a) }}"
    other = "no () => (T[32,64] t) { t = Tanh(x) }"
    body = f"y = If(go) <then_branch = {inner}, else_branch = {other}>"
    constants = {"w": CONSTANTS["w"], "b": CONSTANTS["b"]}
    model = graphs.model(body, "T[32,64] x, bool go", "T[32,64] y", **constants)
    assert negations(model) == 2
    feeds = graphs.random_inputs(model) | {"go": np.array(True)}
    graphs.assert_same(model, shielded(model), feeds, tolerance=0)


def test_either_side_of_a_choice_is_shielded():
    model = block(
        f"{LINEAR}; v = Gemm(x, u, c); i = Where(never, g, v); a = Relu(i); y = Mul(a, a)"
    )
    assert negations(model) == 4


@pytest.mark.parametrize(
    "step", ["{made} = Mul({read}, half)", "{made}p = MatMul(x, w); {made} = Add({read}, {made}p)"]
)
def test_what_is_kept_about_a_value_does_not_grow_along_a_chain(step, monkeypatch):
    sizes, after = [], biases._after

    def watched(*arguments):
        branches = after(*arguments)
        sizes.append(sum(1 + len(branch.factors) for branch in branches))
        return branches

    monkeypatch.setattr(biases, "_after", watched)
    steps = "; ".join(step.format(read=f"v{index}", made=f"v{index + 1}") for index in range(200))
    model = block(f"{LINEAR}; a = Relu(g); v0 = Mul(a, a); {steps}; y = Identity(v200)")
    assert negations(model) == 2
    assert max(sizes) == max(sizes[:50])


@pytest.mark.rtx
def test_an_activation_is_followed_out_of_a_loop(monkeypatch):
    body = """a = Loop(twice, always, x) <body = step (int64 i, bool go, T[32,64] v)
        => (bool on, T[32,64] r) { on = Identity(go); g = Gemm(v, w, b); r = Relu(g) }>
        y = Mul(a, three)"""
    assert not kernels_that_hold_a_bias(block(body), "fp32")
    switch_off(monkeypatch, "drop a bias")
    assert kernels_that_hold_a_bias(block(body), "fp32")


@pytest.mark.rtx
@pytest.mark.parametrize("name", AT_RISK)
def test_the_builder_lists_no_kernel_that_drops_a_bias(name, monkeypatch):
    model = block(AT_RISK[name])
    assert not kernels_that_hold_a_bias(model, "fp16")
    switch_off(monkeypatch, "drop a bias")
    assert kernels_that_hold_a_bias(model, "fp16")


@pytest.mark.runs_engines
@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "fp16") for name in AT_RISK), ("gate", "fp32"), ("square", "bf16")],
)
def test_an_engine_adds_the_bias(name, precision):
    result = trt_fancy.compare(block(AT_RISK[name]), Options(precision, "none"), batches=1)
    assert result.passed, result.outputs


@pytest.mark.runs_engines
@pytest.mark.parametrize("activation", ["Relu", "Gelu"])
@pytest.mark.parametrize(
    ("op", "sizes"), [("Conv", "64"), ("Conv", "8,8"), ("ConvTranspose", "8,8")]
)
def test_a_convolution_needs_no_shield(op, sizes, activation):
    body, shape = f"g = {op}(x, w, b); a = {activation}(g); y = Mul(a, a)", f"T[2,64,{sizes}]"
    pointwise = CONSTANTS["w"].reshape(64, 64, *[1] * len(sizes.split(",")))
    model = graphs.model(body, f"{shape} x", f"{shape} y", opset=20, w=pointwise, b=CONSTANTS["b"])
    assert trt_fancy.compare(model, Options("fp16", "none"), batches=1).passed


@pytest.mark.runs_engines
def test_a_diffusion_unet_with_its_geglus():
    shapes = {"latent": (1, 4, 8, 8), "time": (1, 64), "text": (1, 77, 768)}
    model = diffusion.unet((64, 128), size=8)
    assert trt_fancy.compare(model, Options("fp16", "none", shapes), batches=1).passed
