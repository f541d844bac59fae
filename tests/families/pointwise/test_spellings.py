"""Each spelling becomes one node with the right activation. Each near miss does not."""

import math

import numpy as np
import pytest

from tests.support import graphs
from tests.support.graphs import model, noise, ops, rewritten
from trt_fancy import Op

K = math.sqrt(2 / math.pi)
CONSTANTS = {
    "zero": 0, "half": 0.5, "one": 1, "two": 2, "three": 3, "six": 6, "twenty": 20, "minus": -1,
    "sixth": 1 / 6, "root2": math.sqrt(2), "invroot2": math.sqrt(0.5), "k": K, "c": 0.044715,
    "kc": K * 0.044715, "twok": 2 * K, "quick": 1.702, "slope": 0.2, "p6": 0.6, "p4": 0.4,
    "sa": 1.6732632423543773, "sg": 1.0507009873554805,
    "A": noise(4, 1, 1) ** 2 + 0.5, "C": noise(1, 4, 1, 1),
}  # fmt: skip
TANH_TAIL = "t = Tanh(u); p = Add(t, one); h = Mul(x, half); y = Mul(h, p)"
SPELLINGS = {
    "gelu": [
        "d = Div(x, root2); e = Erf(d); p = Add(e, one); m = Mul(x, p); y = Mul(m, half)",
        "d = Mul(invroot2, x); e = Erf(d); p = Add(one, e); h = Mul(half, x); y = Mul(p, h)",
        "d = Div(x, root2); e = Erf(d); p = Sum(e, one); h = Mul(p, half); y = Mul(x, h)",
        "d = Div(x, root2); e = Erf(d); h = Div(x, two); m = Mul(h, e); y = Add(h, m)",
        "r = Sqrt(two); d = Div(x, r); e = Erf(d); h = Mul(e, half); p = Add(h, half); y = Mul(p, x)",
        "n = Neg(x); d = Div(n, root2); e = Erf(d); p = Sub(one, e); m = Mul(x, p); y = Div(m, two)",
    ],
    "gelu_tanh": [
        f"q = Pow(x, three); a = Mul(q, c); s = Add(x, a); u = Mul(s, k); {TANH_TAIL}",
        f"q = Mul(x, x); r = Mul(q, x); a = Mul(c, r); s = Add(a, x); u = Mul(k, s); {TANH_TAIL}",
        f"q = Mul(x, x); a = Mul(q, kc); s = Add(a, k); u = Mul(s, x); {TANH_TAIL}",
        "q = Mul(x, x); a = Mul(q, c); s = Add(a, one); m = Mul(s, x); u = Mul(m, twok); g = Sigmoid(u); y = Mul(x, g)",
    ],
    "swish": [
        "s = Sigmoid(x); y = Mul(s, x)",
        "b = Mul(x, quick); s = Sigmoid(b); y = Mul(x, s)",
        "n = Neg(x); e = Exp(n); d = Add(e, one); y = Div(x, d)",
        "h = Mul(x, half); t = Tanh(h); m = Mul(h, t); y = Add(m, h)",
        "b = Mul(x, A); s = Sigmoid(b); y = Mul(x, s)",
    ],
    "mish": [
        "s = Softplus(x); t = Tanh(s); y = Mul(x, t)",
        "e = Exp(x); p = Add(e, one); l = Log(p); t = Tanh(l); y = Mul(t, x)",
        "s = Softplus(x); g = Greater(x, twenty); w = Where(g, x, s); t = Tanh(w); i = Identity(t); y = Mul(x, i)",
    ],
    "hard_swish": [
        "a = Add(x, three); r = Clip(a, zero, six); m = Mul(x, r); y = Div(m, six)",
        "a = Add(three, x); r = Relu(a); m = Min(r, six); s = Mul(m, sixth); y = Mul(s, x)",
        "h = HardSigmoid <alpha = 0.16666667> (x); y = Mul(x, h)",
        "h = HardSigmoid(x); y = Mul(x, h)",
    ],
    "hard_sigmoid": [
        "a = Add(x, three); r = Clip(a, zero, six); y = Div(r, six)",
        "m = Mul(x, slope); a = Add(m, half); l = Min(a, one); y = Max(l, zero)",
    ],
    "relu6": [
        "r = Relu(x); y = Min(r, six)",
        "m = Min(six, x); y = Max(zero, m)",
        "m = Min(x, six); y = Relu(m)",
        "y = Clip(x, zero, six)",
        "a = Relu(x); s = Sub(x, six); b = Relu(s); y = Sub(a, b)",
        "a = Relu(x); s = Sub(six, a); b = Relu(s); y = Sub(six, b)",
    ],
    "relu": [
        "y = Max(x, zero)",
        "g = Greater(x, zero); y = Where(g, x, zero)",
        "g = Greater(x, zero); m = CastLike(g, x); y = Mul(m, x)",
        "a = Abs(x); s = Add(x, a); y = Mul(s, half)",
        "y = Clip(x, zero)",
    ],
    "leaky_relu": [
        "m = Mul(x, slope); y = Max(x, m)",
        "l = Less(x, zero); m = Mul(slope, x); y = Where(l, m, x)",
        "a = Abs(x); l = Mul(x, p6); r = Mul(a, p4); y = Add(l, r)",
    ],
    "prelu": [
        "y = PRelu(x, C)",
        "r = Relu(x); n = Neg(x); q = Relu(n); m = Mul(q, C); y = Sub(r, m)",
    ],
    "snake": [
        "m = Mul(A, x); s = Sin(m); q = Pow(s, two); i = Reciprocal(A); w = Mul(i, q); y = Add(x, w)",
        "m = Mul(x, A); s = Sin(m); q = Mul(s, s); w = Mul(q, C); y = Add(w, x)",
        "m = Mul(x, quick); s = Sin(m); q = Mul(s, s); w = Div(q, quick); y = Add(w, x)",
        "b = Mul(A, two); m = Mul(x, b); s = Cos(m); q = Sub(one, s); w = Div(q, b); y = Add(w, x)",
    ],
    "elu": [
        "e = Exp(x); m = Sub(e, one); a = Mul(m, p6); g = Greater(x, zero); y = Where(g, x, a)"
    ],
    "selu": [
        "e = Exp(x); m = Sub(e, one); a = Mul(m, sa); g = Less(x, zero); w = Where(g, a, x); y = Mul(w, sg)"
    ],
    "celu": [
        "d = Div(x, two); e = Elu(d); y = Mul(e, two)",
        "d = Div(x, two); e = Exp(d); m = Sub(e, one); a = Mul(m, two); l = Min(a, zero); r = Relu(x); y = Add(l, r)",
    ],
    "softplus": [
        "e = Exp(x); p = Add(one, e); y = Log(p)",
        "a = Abs(x); n = Neg(a); e = Exp(n); p = Add(e, one); l = Log(p); r = Relu(x); y = Add(r, l)",
    ],
    "sigmoid": [
        "n = Neg(x); e = Exp(n); p = Add(e, one); y = Reciprocal(p)",
        "h = Mul(x, half); t = Tanh(h); p = Add(t, one); y = Mul(p, half)",
    ],
    "tanh": ["d = Mul(x, two); s = Sigmoid(d); m = Mul(s, two); y = Sub(m, one)"],
    "softsign": ["a = Abs(x); p = Add(a, one); y = Div(x, p)"],
    "thresholded_relu": ["g = Greater(x, quick); y = Where(g, x, zero)"],
    "hard_tanh": ["a = Max(x, minus); y = Min(a, one)"],
    "abs": ["n = Neg(x); y = Max(x, n)"],
    "square": ["y = Mul(x, x)", "y = Pow(x, two)"],
    "pow": ["q = Mul(x, x); y = Mul(q, x)", "y = Pow(x, three)"],
}


def build(body, T="float", **changed):
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    defined = {line.split("=")[0].strip() for line in body.split(";")}
    used = {k: v for k, v in {**CONSTANTS, **changed}.items() if k in words - defined}
    return model(body, T=T, **used)


@pytest.mark.parametrize("T", ["float", "float16"])
@pytest.mark.parametrize(
    ("name", "body"), [(n, b) for n, bodies in SPELLINGS.items() for b in bodies]
)
def test_one_node(name, body, T):
    original = build(body, T)
    feeds = graphs.random_inputs(original, 2)
    result = rewritten(original, feeds=feeds, tolerance=1e-5 if T == "float" else 1e-2)
    assert [op.activation for op in ops(result)] == [name]
    assert len(result.model.graph.node) == 1
    assert len(result.model.graph.initializer) == len(result.model.graph.node[0].input) - 1
    if T == "float":
        assert graphs.op_types(result) == ["FancyActivation"]


GELU, GELU_TANH = SPELLINGS["gelu"][0], SPELLINGS["gelu_tanh"][0]


@pytest.mark.parametrize(("body", "name"), [(GELU, "gelu"), (GELU_TANH, "gelu_tanh")])
def test_constants_typed_to_a_few_digits(body, name):
    assert ops(rewritten(build(body, root2=1.4142, k=0.7979))) == [Op(name)]


NEAR_MISSES = [
    (GELU, {"one": 1.001}),
    (GELU, {"root2": 1.5}),
    (GELU.replace("Erf", "Softsign"), {}),
    (GELU_TANH, {"c": 0.0447}),
    (GELU_TANH, {"c": 0.045}),
    (GELU_TANH, {"three": 2}),
    ("s = Softplus(x); t = Sigmoid(s); y = Mul(x, t)", {}),
    ("s = Sigmoid(x); y = Div(s, x)", {}),
    ("a = Add(x, half); s = Sigmoid(a); y = Mul(x, s)", {}),
    ("s = Sigmoid(x); l = Min(x, far); y = Mul(l, s)", {"far": 1e4}),
    ("s = Sigmoid(x); m = Mul(x, s); e = Equal(x, spot); y = Where(e, zero, m)", {"spot": 3.3}),
    (
        "s = Sigmoid(x); m = Mul(x, s); a = Greater(s, lo); b = Less(s, hi); w = And(a, b); y = Where(w, zero, m)",
        {"lo": 0.7, "hi": 0.7002},
    ),
    ("g = GreaterOrEqual(x, one); y = Where(g, x, zero)", {}),
    ("q = Mul(x, x); p = Add(q, tiny); y = Sqrt(p)", {"tiny": 1e-12}),
    (
        "n = Neg(x); e = Exp(n); p = Add(e, one); r = Reciprocal(p); l = Max(r, tiny); y = Log(l)",
        {"tiny": 1e-20},
    ),
    (
        "n = Neg(x); e = Exp(n); p = Add(e, one); s = Reciprocal(p); l = Min(s, almost); d = Sub(one, l); y = Log(d)",
        {"almost": 1 - 2**-23},
    ),
    ("r = Relu(x); a = Add(r, tiny); m = Min(a, one); y = Log(m)", {"tiny": 1e-14}),
    ("q = Mul(x, x); p = Add(q, tiny); r = Sqrt(p); y = Div(x, r)", {"tiny": 1e-30}),
    ("a = Add(x, magic); s = Sub(a, magic); y = Relu(s)", {"magic": 12582912}),
    ("d = Sub(x, centre); m = Mul(d, quick); y = Tanh(m)", {"centre": 2e4 - 0.25}),
    ("d = Div(x, three); y = Floor(d)", {}),
    ("r = Relu(x); d = Div(r, seven); y = Floor(d)", {"seven": 41}),
    ("d = Sub(x, spot); m = Mul(d, quick); y = Sqrt(m)", {"spot": 3.3}),
    ("y = Clip(x, six, one)", {}),
    ("l = Clip(x, six, one); y = Min(l, three)", {}),
]


@pytest.mark.parametrize(("body", "changed"), NEAR_MISSES)
def test_near_misses_keep_their_meaning(body, changed):
    original = build(body, **changed)
    special = [0, 1, 3.3, 0.8477, 2e4, -60, 60, 3, 6, 9, 21, 41, 82, 123, 1e-7, 1.5, -1.5]
    x = np.resize(np.concatenate([special, np.linspace(-5, 5, 103)]), (2, 4, 3, 5)).astype(
        np.float32
    )
    result = rewritten(original, feeds={"x": x}, tolerance=1e-6)
    lookalikes = {"gelu", "gelu_tanh", "mish", "swish", "abs", "thresholded_relu"}
    assert not [
        site
        for site in result.sites
        if site.rewritten and site.output == "y" and site.activation in lookalikes
    ]
