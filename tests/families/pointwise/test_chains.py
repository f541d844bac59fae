"""How far a site reaches on either side of its activation, and where it has to stop."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import graphs
from tests.support.graphs import ints, model, noise, op_types, ops, rewritten, statistics
from trt_fancy import rewrite

CONSTANTS = {
    "b": noise(4, 1, 1),
    "s": noise(1, 4, 1, 1),
    "last": noise(5),
    "table": noise(1, 1, 3, 5),
    "g": 2**0.5,
    "lo": -4,
    "hi": 4,
    "k": 0.3,
    **statistics(),
}
INPUTS = "T[2,4,3,5] x, T[2,4,3,5] skip, T[2,1,3,5] n, T[2,4,1,1] d"
NORM = "BatchNormalization(x, gamma, beta, mean, var)"
FINISH = "l = LeakyRelu <alpha = 0.2> (z); m = Mul(l, g); y = Clip(m, lo, hi)"


@pytest.mark.parametrize(
    ("body", "op_type", "operands"),
    [
        ("z = Add(b, x); y = Mish(z)", "FusedBiasAct", "bias"),
        ("z = Add(x, last); y = Tanh(z)", "FusedBiasAct", "bias"),
        ("a = Sub(b, x); q = Div(a, s); z = Add(q, k); y = Elu(z)", "FusedBiasAct", "scale bias"),
        ("z = Add(x, table); y = Relu(z)", "FusedBiasAct", "addend"),
        (f"a = Add(x, n); z = Add(a, b); {FINISH}", "FusedBiasAct", "bias addend"),
        (f"a = Add(x, b); z = Add(table, a); {FINISH}", "FusedBiasAct", "bias addend"),
        (
            f"q = Mul(d, x); w = Mul(n, k); a = Add(w, q); z = Add(a, b); {FINISH}",
            "FusedBiasAct",
            "scale bias addend",
        ),
        (
            f"q = Mul(x, d); r = Mul(q, g); w = Mul(k, n); a = Add(r, w); z = Add(a, b); {FINISH}",
            "FusedBiasAct",
            "scale bias addend",
        ),
        (
            "a = Add(x, n); c = Add(a, b); z = Mul(c, g); y = LeakyRelu(z)",
            "FusedBiasAct",
            "bias addend",
        ),
        ("z = Add(x, skip); y = Relu(z)", "FusedBiasAct", "addend"),
        ("z = Sub(skip, x); y = Relu(z)", "FusedBiasAct", "addend"),
        ("q = Sigmoid(x); y = Mul(skip, q)", "FusedBiasAct", "gate"),
        ("q = Sigmoid(x); w = Mul(x, q); y = Mul(w, skip)", "FusedBiasAct", "gate"),
        ("q = Sigmoid(x); w = Mul(x, skip); y = Mul(w, q)", "FusedBiasAct", "gate"),
        ("q = Sigmoid(x); w = Mul(q, skip); y = Mul(x, w)", "FusedBiasAct", "gate"),
        ("z = Sum(x, b, skip); o = Dropout(z); y = Relu(o)", "FusedBiasAct", "bias addend"),
        ("h = HardSwish(x); m = Mul(h, s); y = Add(m, b)", "FusedBiasAct", "gate offset"),
        ("h = Tanh(x); c = Clip(h, lo, k); m = Neg(c); y = Add(m, g)", "FusedBiasAct", "offset"),
        ("h = Mish(x); y = Add(skip, h)", "FusedBiasAct", "offset"),
        (f"y = {NORM}", "FancyBatchNorm", "scale bias"),
        (f"q = {NORM}; m = Mul(q, s); z = Add(m, b); y = Relu(z)", "FancyBatchNorm", "scale bias"),
        (f"q = {NORM}; z = Sum(skip, q); y = Relu(z)", "FancyBatchNorm", "scale bias addend"),
    ],
)
def test_one_node(body, op_type, operands):
    result = rewritten(model(body, INPUTS, **CONSTANTS))
    assert op_types(result) == [op_type]
    assert ops(result)[0].operands == tuple(operands.split())


def test_run_time_statistics_and_bounds():
    inputs = "T[2,4,3,5] x, T[4] gamma, T[4] beta, T[4] mean, T[4] var, T[] lo".replace(
        "T[] lo", "float lo"
    )
    original = model(
        f"q = {NORM}; r = Relu(q); t = Transpose <perm = [0, 1, 2, 3]> (r); y = Clip(t, lo)", inputs
    )
    feeds = {**graphs.random_inputs(original), "var": np.full(4, 2, np.float32)}
    norm, clip = ops(rewritten(original, feeds=feeds))
    assert (norm.operands, norm.axes) == (("mean", "variance", "gamma", "beta"), (1,))
    assert clip.tensor_params == ("lo",)


@pytest.mark.parametrize("shape", [[3, 4], [3, 4, 2], [2, 4, 1, 2, 1, 2, 1, 2]])
def test_batch_norm_of_any_rank(shape):
    assert op_types(
        rewritten(model(f"y = {NORM}", f"T{shape} x", f"T{shape} y", **statistics()))
    ) == ["FancyBatchNorm"]


@pytest.mark.parametrize("opset", [9, 18])
def test_batch_norm_of_unknown_rank(opset):
    body = "x = Reshape(flat, shape); q = " + NORM + "; r = Relu(q); y = Reshape(r, all)"
    original = model(
        body, "T[24] flat, int64[K] shape", "T[24] y", opset, all=ints(24), **statistics()
    )
    result = rewritten(
        original, feeds={"flat": noise(24).astype(np.float32), "shape": ints(2, 4, 3)}
    )
    assert [op.axes for op in ops(result)] == [(1,)]


def test_a_small_gate_is_not_recomputed_for_every_element():
    assert op_types(rewritten(model("q = Sigmoid(d); y = Mul(x, q)", INPUTS))) == [
        "FancyActivation",
        "Mul",
    ]


def test_a_constant_of_higher_rank_still_raises_the_rank():
    result = rewritten(
        model(
            "m = Mul(x, c); r = Relu(m); y = Mul(r, e)",
            "T[5] x",
            "T[1,1,1,5] y",
            c=[[[2]]],
            e=[[[[3]]]],
        )
    )
    assert [op.activation for op in ops(result)] == ["relu"]


def test_an_infinite_mask_is_not_folded():
    mask = np.where(noise(3, 5) > 0, 0, -np.inf)
    rewritten(model("a = Add(x, mask); m = Mul(a, k); y = Sigmoid(m)", mask=mask, k=0.5))


@pytest.mark.parametrize(
    ("extra", "outputs"),
    [
        ("", "T[2,4,3,5] y, T[2,4,3,5] z"),
        ("; o = Exp(z)", "T[2,4,3,5] y, T[2,4,3,5] o"),
        (
            "; o = If(c) <then_branch = t () => (T[2,4,3,5] p) { p = Neg(z) }, else_branch = e () => (T[2,4,3,5] q) { q = Neg(x) }>",
            "T[2,4,3,5] y, T[2,4,3,5] o",
        ),
    ],
    ids=["output", "reader", "subgraph"],
)
def test_a_value_that_others_need_stays(extra, outputs):
    inputs = "T[2,4,3,5] x, bool c"
    result = rewritten(
        model("z = Add(x, b); y = Relu(z)" + extra, inputs, outputs, b=noise(4, 1, 1))
    )
    assert op_types(result)[:2] == ["Add", "FancyActivation"]
    result = rewritten(model("z = Sigmoid(x); y = Mul(x, z)" + extra, inputs, outputs))
    assert [op.activation for op in ops(result)] == ["sigmoid"]
    assert [site.activation for site in result.sites if "would hide 'z'" in site.reason] == [
        "swish"
    ]


@pytest.mark.parametrize(
    ("original", "reason"),
    [
        (model("y = Relu(x)", "int32[4] x", "int32[4] y"), "int32"),
        (model("y = Tanh(x)", "double[4] x", "double[4] y"), "float64"),
        (
            model(
                "y, m, v, saved, s = BatchNormalization(x, gamma, beta, mean, var)",
                outputs="T[2,4,3,5] y, T[4] saved",
                opset=13,
                **statistics(),
            ),
            "training",
        ),
        (
            model(
                "q = QuantizeLinear(x, k, z8); d = DequantizeLinear(q, k, z8); y = Relu(d)",
                k=0.1,
                z8=np.int8(0),
            ),
            "Q/DQ",
        ),
        (
            model(
                "r = Relu(x); q = QuantizeLinear(r, k, z8); y = DequantizeLinear(q, k, z8)",
                k=0.1,
                z8=np.int8(0),
            ),
            "Q/DQ",
        ),
    ],
)
def test_declined(original, reason):
    result = rewrite(original, graphs.ALL)
    assert result.model == original
    assert [reason in site.reason for site in result.sites] == [True]


def test_arithmetic_on_weights_and_shapes_is_no_site():
    body = "w = BatchNormalization(table, gamma, beta, mean, var); s = Shape(x); f = Cast <to = 1> (s); r = Sqrt(f); m = ReduceMax(r); a = Add(x, w); y = Mul(a, m)"
    assert not rewrite(model(body, table=noise(1, 4, 3, 5), **statistics()), graphs.ALL).sites


UNARY = [
    "Relu",
    "Sigmoid",
    "Tanh",
    "Softplus",
    "Neg",
    "Abs",
    "Erf",
    "Identity",
    "HardSigmoid",
    "Elu",
    "LeakyRelu",
    "Softsign",
    "Mish",
    "Sin",
]
BINARY = ["Add", "Sub", "Mul", "Max", "Min", "Sum"]
VALUES = {
    "zero": 0,
    "one": 1,
    "half": 0.5,
    "neg": -1.5,
    "six": 6,
    "b": noise(4, 1, 1),
    "last": noise(5),
    "table": noise(3, 5),
}


@st.composite
def pointwise_graphs(draw):
    values, lines = ["x", "skip", "d"], []
    for index in range(draw(st.integers(1, 10))):
        first = draw(st.sampled_from([values[-1]] * 4 + values if index else ["x"]))
        second = draw(st.sampled_from([*VALUES, *values, *values[-3:]]))
        pair = ", ".join(draw(st.permutations([first, second])))
        choices = [f"{op}({first})" for op in UNARY] + [f"{op}({pair})" for op in BINARY] * 3
        choices += [f"Clip({first}, neg, one)", f"Div({first}, neg)", NORM.replace("x", first)] * 2
        lines.append(f"v{index} = {draw(st.sampled_from(choices))}")
        values.append(f"v{index}")
    outputs = {values[-1], *draw(st.sets(st.sampled_from(values[3:]), max_size=1))}
    declared = ", ".join(f"T[?,?,?,?] {name}" for name in sorted(outputs))
    return "; ".join(lines), declared


def test_random_pointwise_graphs_keep_their_meaning():
    have_plugins = []

    @settings(max_examples=400)
    @given(pointwise_graphs())
    def rewrite_one(graph):
        original = model(graph[0], INPUTS, graph[1], **VALUES, **statistics())
        result = rewritten(original, feeds=graphs.random_inputs(original, 2), tolerance=1e-4)
        have_plugins.append(result.plugin_nodes > 0)

    rewrite_one()
    assert np.mean(have_plugins) > 0.5


def test_a_deep_chain_needs_no_recursion():
    depth = 3000
    body = [
        "c0 = Identity(k)",
        *(f"c{i + 1} = Identity(c{i})" for i in range(depth)),
        f"v0 = Add(x, c{depth})",
    ]
    body += [f"v{i + 1} = {'Tanh' if i % 2 else 'Neg'}(v{i})" for i in range(depth)]
    result = rewrite(model("; ".join([*body, f"y = Identity(v{depth})"]), k=1), graphs.ALL)
    assert set(op_types(result)) == {"FusedBiasAct"} and result.plugin_nodes == depth // 2
