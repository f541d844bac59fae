"""Every family absorbs the same neighbours, and refuses the same ones."""

import numpy as np
import pytest

from tests.support import graphs
from tests.support.graphs import model, noise
from trt_fancy import rewrite

BLOCKS = {
    "FusedBiasAct": "m = Add(i, bias)",
    "FancyNorm": "m = InstanceNormalization(i, gamma, gamma)",
    "FancyFilteredActivation": "m = Conv <group = 4, pads = [1, 1, 1, 1]> (i, taps)",
}
"""For each family's plugin, nodes that compute m from i."""
CONSTANTS = {
    "bias": noise(4, 1, 1),
    "gamma": noise(4),
    "taps": np.tile(noise(3, 3), (4, 1, 1, 1)),
    "k": 0.1,
    "z8": np.int8(0),
    "same": graphs.ints(0, 0, 0, 0),
}
INPUTS = "T[2,4,3,5] x, T[2,4,3,5] skip"


def around(plugin, before, after):
    return model(f"{before}; {BLOCKS[plugin]}; {after}", INPUTS, **CONSTANTS)


@pytest.mark.parametrize("plugin", BLOCKS)
@pytest.mark.parametrize(
    "after",
    [
        "y = Tanh(m)",
        "n = Neg(m); y = Tanh(n)",
        "d = Dropout(m); c = Cast <to = 1> (d); y = Tanh(c)",
        "s = Div(m, k); b = Sub(bias, s); y = Elu(b)",
        "s = Add(m, skip); y = Relu(s)",
        "t = Tanh(m); y = Add(t, skip)",
        "t = Tanh(m); g = Mul(t, k); y = Min(g, k)",
    ],
)
def test_the_same_neighbours_are_absorbed(plugin, after):
    result = graphs.rewritten(around(plugin, "i = Identity(x)", after), tolerance=1e-4)
    assert graphs.op_types(result) == [plugin]


@pytest.mark.parametrize("plugin", ["FancyNorm", "FancyFilteredActivation"])
def test_a_relu_after_the_activation_is_a_blocks_clamp(plugin):
    original = around(plugin, "i = Identity(x)", "t = Tanh(m); y = Relu(t)")
    (op,) = graphs.ops(graphs.rewritten(original, tolerance=1e-4))
    assert (op.activation, op.clamp_min) == ("tanh", 0)


@pytest.mark.parametrize("plugin", BLOCKS)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("q = QuantizeLinear(x, k, z8); i = DequantizeLinear(q, k, z8)", "y = Tanh(m)"),
        ("i = Identity(x)", "t = Tanh(m); q = QuantizeLinear(t, k, z8); y = DequantizeLinear(q, k, z8)"),
        ("i = Identity(x); q = QuantizeLinear(skip, k, z8); d = DequantizeLinear(q, k, z8)", "t = Tanh(m); y = Add(t, d)"),
    ],
    ids=["input", "output", "residual"],
)  # fmt: skip
def test_nothing_next_to_a_q_dq_node_is_replaced(plugin, before, after):
    result = rewrite(around(plugin, before, after), graphs.ALL)
    assert plugin not in graphs.op_types(result)
    assert [site.reason for site in result.sites if site.plugin == plugin] == [
        "it is part of a Q/DQ pattern"
    ]


STEPS = [
    *(f"{op}({{}})" for op in ("Neg", "Dropout", "Relu", "Tanh", "Sigmoid", "HardSwish")),
    *(f"{op}({{}}, {other})" for op in ("Add", "Mul", "Sub") for other in ("k", "bias", "skip", "m")),
    *("Sub(bias, {})", "Div({}, k)", "Min({}, k)", "Sum(bias, {}, skip)", "Reshape({}, same)"),
]  # fmt: skip


@pytest.mark.parametrize("plugin", BLOCKS)
def test_random_neighbours_keep_their_values(plugin):
    rng, absorbed = np.random.default_rng(0), 0
    for _ in range(80):
        first, *rest = rng.choice(STEPS, 5)
        before = f"i = {first.replace(', m)', ', x)').format('x')}"
        after = "; ".join(f"{y} = {step.format(x)}" for x, y, step in zip("mabc", "abcy", rest, strict=True))  # fmt: skip
        original = around(plugin, before, after)
        result = rewrite(original, graphs.ALL)
        graphs.assert_same(original, result.model, tolerance=1e-3)
        absorbed += any(site.plugin == plugin and len(site.nodes) > 2 for site in result.sites)
    assert absorbed > 30
