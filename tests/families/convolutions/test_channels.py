"""Padding the channels between convolutions changes no result."""

import numpy as np
import onnx
import pytest

from tests.support.graphs import assert_same, ints, model, noise, statistics
from trt_fancy import Options, rewrite
from trt_fancy.families.convolutions.channels import find_paddings
from trt_fancy.graph import walk
from trt_fancy.graph.scope import Graph

HALVES = {
    "Split": "p, q = Split <axis = 1, num_outputs = 2> (d)",
    "Slice": """s = Shape(d); c = Gather(s, one); h = Div(c, two)
        p = Slice(d, zero, h, one); q = Slice(d, h, c, one)""",
}
MIDDLES = {
    "gate": "g = Erf(p); m = Mul(g, q)",
    "infinite at zero": "g = Abs(p); l = Log(g); r = Div(q, q); m = Mul(l, r)",
    "constants": "n = BatchNormalization(p, gamma, beta, mean, var); g = PRelu(n, each); m = Sub(g, q)",
    "excitation": """g = GlobalAveragePool(p); e = Conv(g, square); t = Sigmoid(e); u = Mul(q, t)
        m = MaxPool <kernel_shape = [2, 2]> (u)""",
    "shape": "z = Shape(q); g = Expand(half, z); t = ReduceSum <keepdims = 0> (g); m = Mul(p, t)",
}


def block(middle, count, halves="Split", last="y = Conv(m, out)", outputs="T[?,?,?,?] y"):
    return model(
        f"""a = Conv(x, wide, bias); d = Conv <group = {2 * count}, pads = [1, 1, 1, 1]> (a, taps, bias)
        {HALVES[halves]}; {middle}; {last}""",
        "T[N,5,H,W] x",
        outputs,
        wide=noise(2 * count, 5, 1, 1),
        bias=noise(2 * count),
        taps=noise(2 * count, 1, 3, 3),
        square=noise(count, count, 1, 1) / 8,
        out=noise(5, count, 1, 1) / 8,
        up=noise(3 * count, 5, 2, 2) / 8,
        each=noise(count, 1, 1),
        half=0.01,
        zero=ints(0),
        one=ints(1),
        two=ints(2),
        **statistics(count),
    )


def padded(original):
    graph = Graph(walk.copy_of(original))
    for site in (sites := find_paddings(graph)):
        site.native[0].emit(graph.before(site.anchor))
    graph.tidy()
    return len(sites), graph


def assert_padded(original, count):
    blocks, graph = padded(original)
    whole = count + -count % 8
    assert blocks and [graph.shape(name)[1] for name in "dpq"] == [2 * whole, whole, whole]
    assert_same(original, graph.model, {"x": noise(2, 5, 3, 4).astype(np.float32)}, 1e-4)
    assert padded(graph.model)[0] == 0


@pytest.mark.parametrize("halves", HALVES)
@pytest.mark.parametrize("middle", MIDDLES)
@pytest.mark.parametrize("count", [29, 36, 127])
def test_each_half_is_padded(middle, halves, count):
    assert_padded(block(MIDDLES[middle], count, halves), count)


def test_parts_that_are_joined_again():
    last = "y = ConvTranspose <strides = [2, 2]> (m, up)"
    assert_padded(block("m = Concat <axis = -3> (q, d)", 31, last=last), 31)


@pytest.mark.parametrize(
    ("middle", "count", "outputs"),
    [
        (MIDDLES["gate"], 32, ""),
        (MIDDLES["gate"], 9, ""),
        (MIDDLES["gate"], 31, ", T[?,?,?,?] g"),
        ("g = Softmax <axis = 1> (p); m = Mul(g, q)", 31, ""),
        ("g = ReduceMean(p, one); m = Mul(g, q)", 31, ""),
        ("i = QuantizeLinear(p, half); g = DequantizeLinear(i, half); m = Mul(g, q)", 31, ""),
    ],
)
def test_what_is_left_alone(middle, count, outputs):
    original = block(middle, count, outputs=f"T[?,?,?,?] y{outputs}")
    blocks, graph = padded(original)
    assert not blocks and graph.model == original


def gate(**options):
    """What a rewrite does with a large gate: its padding's report, and the channels it leaves."""
    shapes = {"x": (4, 5, 512, 512)}
    result = rewrite(block(MIDDLES["gate"], 127), Options(shapes=shapes, **options))
    (site,) = [site for site in result.sites if site.forms == ["padded"]] or [None]
    return site, Graph(result.model).shape("d")[1]


@pytest.mark.parametrize(
    ("options", "channels"),
    [
        ({"sites": "none"}, 254),
        ({"no_python": True}, 254),
        ({"sites": "all"}, 256),
        ({"sites": "all", "no_python": True}, 256),
        ({"sites": "all", "exclude": "a"}, 254),
        ({"tuned": {"native:padded:y"}}, 256),
        ({"tuned": {"region:m"}}, 256),
        ({"tuned": {"something else"}}, 254),
    ],
)
def test_a_block_is_padded_if_it_or_its_region_is_chosen(options, channels):
    site, found = gate(precision="fp16", **options)
    assert (found, site.rewritten) == (channels, channels == 256)


def test_fp32_is_not_padded():
    assert gate(sites="all") == (None, 254)


def test_blocks_that_share_a_convolution_are_one_site():
    filters = {"u": noise(62, 5, 1) / 2, "v": noise(70, 62, 1) / 8, "w": noise(5, 70, 1) / 8}
    body = "a = Conv(x, u); b = Relu(a); c = Conv(b, v); d = Relu(c); y = Conv(d, w)"
    original = model(body, "T[N,5,L] x", "T[N,5,L] y", **filters)
    sites, graph = padded(original)
    assert (sites, graph.shape("b")[1], graph.shape("d")[1]) == (1, 64, 72)
    assert_same(original, graph.model, tolerance=1e-4)


def test_a_padded_block_may_hold_a_product():
    original = block(MIDDLES["excitation"], 127)
    result = rewrite(original, Options("fp16", "all", no_python=True))
    assert {site.form for site in result.sites if site.rewritten} == {"padded", "product"}
    onnx.checker.check_model(result.model, full_check=True)
    assert Graph(result.model).shape("e")[1] == 128
