"""Which convolutions are sites, and what a rewrite makes of them."""

import numpy as np
import pytest

from tests.support.graphs import ints, model, noise, op_types, random_inputs, rewritten, run
from trt_fancy import Options, rewrite
from trt_fancy.execution.load import load_rewritten
from trt_fancy.graph import weights
from trt_fancy.graph.scope import Graph

NATIVE = Options(sites="all", no_python=True)
STEM = "Conv <strides = [2, 2], pads = [3, 3, 3, 3]>", (8, 3, 7, 7)
NARROW = "Conv <pads = [3, 3]>", (32, 32, 7)
DILATED = "Conv <dilations = [9], pads = [27, 27]>", (136, 136, 7)
BY_EIGHT = "ConvTranspose <strides = [8], pads = [4, 4]>", (512, 16, 16)
UPSAMPLING = "ConvTranspose <strides = [2], pads = [1, 1]>", (16, 8, 4)


def single(node, shape, sizes, opset=18):
    outputs = f"T[{','.join('?' * len(shape))}] y"
    return model(f"y = {node} (x, w)", f"T[{sizes}] x", outputs, opset, w=noise(*shape) / 8)


@pytest.mark.parametrize(
    ("node", "sizes", "opset", "form"),
    [
        (STEM, "N,3,H,W", 18, "space-to-depth"),
        (STEM, "N,3,65,68", 9, "space-to-depth"),
        (NARROW, "N,32,258", 18, "folded"),
        (("Conv <strides = [4, 4]>", (8, 3, 4, 4)), "N,3,65,68", 18, "space-to-depth"),
        (("Conv <pads = [1, 1, 1, 1]>", (3, 24, 3, 3)), "N,24,H,8", 18, "folded"),
        (DILATED, "N,136,L", 13, "interleaved"),
        (DILATED, "N,136,301", 9, "interleaved"),
        (UPSAMPLING, "N,16,L", 13, "phases"),
        (("ConvTranspose <strides = [2, 2]>", (256, 256, 2, 2)), "1,256,4,4", 18, "phases"),
        (("Conv", (34, 96, 1, 1)), "N,96,1,1", 18, "product"),
        (("Conv", (96, 34, 1)), "N,34,1", 9, "product"),
        (("ConvTranspose <strides = [2, 2, 2]>", (5, 3, 2, 2, 2)), "N,5,D,H,W", 18, "phases"),
        (("Conv <group = 32, pads = [1, 0, 1, 2]>", (128, 4, 1, 3)), "N,128,H,W", 18, "merged"),
        (("Conv <group = 12, strides = [2, 2]>", (192, 16, 1, 1)), "N,192,H,W", 18, "merged"),
        (("Conv <group = 22, strides = [2]>", (66, 5, 1)), "N,110,L", 9, "merged"),
    ],
)
def test_each_kind(node, sizes, opset, form):
    original = single(*node, sizes, opset)
    for size in (1, 4, 7):
        result = rewritten(original, NATIVE, random_inputs(original, 1, size), 1e-4)
    assert [site.form for site in result.sites] == [form]
    assert "ConvTranspose" not in op_types(result)


@pytest.mark.parametrize(
    ("node", "sizes"),
    [
        (STEM, "1,3,32,32"),
        (NARROW, "N,32,L"),
        (("Conv <pads = [0, 1]>", (96, 34, 1)), "N,34,1"),
        (("Conv <strides = [2, 2]>", (8, 3, 3, 3)), "N,3,H,W"),
        (NARROW, "N,32,257"),
        (("Conv <dilations = [9], pads = [9, 9]>", (32, 32, 3)), "N,32,256"),
        (("Conv <dilations = [9], pads = [9, 9]>", (136, 136, 3)), "N,136,256"),
        (("Conv <dilations = [9], pads = [26, 27]>", (136, 136, 7)), "N,136,256"),
        (("Conv <group = 32>", (32, 1, 3, 3)), "N,32,16,16"),
        (("Conv <pads = [3, 3]>", (128, 128, 7)), "N,128,256"),
    ],
)
def test_no_site(node, sizes):
    assert not rewrite(single(*node, sizes), NATIVE).sites


@pytest.mark.parametrize(("start", "sites"), [(2, 1), (10, 0)])
def test_a_length_is_even_only_if_no_slice_can_be_empty(start, sites):
    body = f"""p = Pad(x, pads); s = Slice(p, start, end, axis); j = Concat <axis = 2> (s, x)
        y = {NARROW[0]} (j, w)"""
    bounds = {"pads": ints(0, 0, 4, 0, 0, 0), "start": ints(start), "end": ints(2**62)}
    original = model(body, "T[N,32,L] x", "T[?,?,?] y", axis=ints(2), w=noise(32, 32, 7), **bounds)
    assert len(rewritten(original, NATIVE, random_inputs(original, 0.1, 3), 1e-4).sites) == sites


def test_a_start_that_may_count_from_the_end_gives_no_length():
    body = f"""n = Shape <start = 2> (x); s = Sub(n, six); d = Concat <axis = 2> (x, x)
        t = Slice(d, s, end, axis); j = Concat <axis = 2> (t, x); y = {NARROW[0]} (j, w)"""
    bounds = {"six": ints(6), "end": ints(2**62), "axis": ints(2)}
    original = model(body, "T[N,32,L] x", "T[?,?,?] y", w=noise(*NARROW[1]), **bounds)
    assert not rewrite(original, NATIVE).sites


def test_a_length_that_onnx_infers_wrongly_is_not_used():
    body = """a = ConvTranspose <strides = [2, 2], auto_pad = "SAME_UPPER", output_padding = [1, 0]> (x, k)
        y = ConvTranspose <strides = [2, 2]> (a, k)"""
    original = model(body, "T[N,16,4,W] x", "T[N,16,?,?] y", k=noise(16, 16, 3, 3) / 8)
    feeds = random_inputs(original, 1, 9)
    result = rewrite(original, NATIVE)
    assert [site.form for site in result.sites] == ["phases"]
    np.testing.assert_allclose(*run(result.model, feeds), *run(original, feeds), atol=1e-4)


@pytest.mark.parametrize("opset", [11, 13, 14])
def test_the_shape_of_a_dynamic_result_can_size_a_resize(opset):
    body = f"""a = ConvTranspose <strides = [2, 2]> (x, w); s = Shape(a)
        u = Resize(x, none, {"none" if opset < 13 else '""'}, s); y = Add(a, u)"""
    original = model(body, "T[N,8,H,W] x", "T[?,?,?,?] y", opset, w=noise(8, 8, 2, 2), none=[])
    assert "ConvTranspose" not in op_types(rewritten(original, NATIVE, tolerance=1e-4))


def test_a_wide_upsampling_gets_no_tap_of_zeros():
    original = single(*BY_EIGHT, "N,512,L")
    graph = Graph(rewritten(original, NATIVE, random_inputs(original, 1, 5), 1e-4).model)
    assert [graph.shape(n.input(1)) for n in graph.nodes if n.op == "Conv"] == [(128, 512, 2)]


def test_a_small_stem_is_a_site_before_a_silu():
    body = "a = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, w); s = Sigmoid(a); y = Mul(a, s)"
    original = model(body, "T[N,3,H,W] x", "T[N,8,?,?] y", w=noise(8, 3, 3, 3))
    result = rewritten(original, NATIVE, random_inputs(original, 1, 5), 1e-4)
    assert [site.form for site in result.sites if site.rewritten] == ["space-to-depth"]


def test_a_quantised_convolution_is_left_alone():
    body = f"q = QuantizeLinear(x, s, z); d = DequantizeLinear(q, s, z); y = {STEM[0]} (d, w)"
    original = model(body, "T[N,3,H,W] x", "T[?,?,?,?] y", s=0.1, z=np.int8(0), w=noise(*STEM[1]))
    assert not rewrite(original, NATIVE).sites


@pytest.mark.parametrize("sites", ["auto", "none"])
def test_a_site_that_is_left_loads_no_weights(sites, monkeypatch):
    original = single(UPSAMPLING[0], (64, 32, 4), "N,64,L")
    monkeypatch.setattr(weights, "to_array", None)
    result = rewrite(original, Options(sites=sites))
    assert len(result.sites) == 1 and op_types(result) == ["ConvTranspose"]


def test_a_weighted_sum_of_squares_stays_in_fp32_when_it_is_folded():
    body = """s = Mul(x, x); c = Conv <pads = [3, 3]> (s, w); h = Mul(c, half); e = Add(h, half)
        k = Max(e, half); r = Sqrt(k); y = Div(x, r)"""
    original = model(body, "T[N,32,256] x", "T[N,32,256] y", w=noise(32, 32, 7) ** 2, half=0.5)
    result = rewrite(original, Options("fp16", "all", no_python=True))
    assert [site.form for site in result.sites if site.rewritten] == ["folded"]
    assert not result.narrowed


def test_keep_fp32_holds_for_the_folded_convolution():
    body = f"a = {NARROW[0]} (x, w); y = {NARROW[0]} (a, w)"
    original = model(body, "T[N,32,256] x", "T[N,32,256] y", w=noise(*NARROW[1]) / 16)
    graph = Graph(rewrite(original, Options("fp16", "all", keep_fp32="a", no_python=True)).model)
    types = [graph.dtype(node.input(1)) for node in graph.nodes if node.op == "Conv"]
    assert types == ["float32", "float16"]


@pytest.mark.runs_engines
@pytest.mark.parametrize(
    ("node", "sizes", "shapes"),
    [
        (STEM, "N,3,H,W", [(1, 3, 33, 38), (4, 3, 224, 225)]),
        (("Conv <strides = [16, 16]>", (96, 3, 16, 16)), "N,3,224,224", [(4, 3, 224, 224)]),
        (("Conv <pads = [1, 1, 1, 1]>", (3, 24, 3, 3)), "N,24,H,64", [(4, 24, 65, 64)]),
        (DILATED, "N,136,L", [(1, 136, 5), (2, 136, 999), (4, 136, 4096)]),
        (BY_EIGHT, "N,512,L", [(1, 512, 1), (4, 512, 255)]),
        (NARROW, "N,32,4096", [(1, 32, 4096), (4, 32, 4096)]),
        (("ConvTranspose <strides = [2, 2]>", (32, 16, 3, 3)), "N,32,H,W", [(4, 32, 63, 50)]),
        (("Conv <group = 32>", (128, 4, 3, 3)), "N,128,28,28", [(4, 128, 28, 28)]),
    ],
)
def test_tensorrt_computes_each_form(node, sizes, shapes):
    original = single(*node, sizes)
    options = Options("fp16", "all", {"x": [shapes[0], shapes[-1], shapes[-1]]}, no_python=True)
    result = rewrite(original, options)
    assert [site.rewritten for site in result.sites] == [True]
    with load_rewritten(result, options.profile(original)) as runner:
        for shape in shapes:
            feeds = {"x": noise(*shape).astype(np.float32)}
            (expected,) = run(original, feeds)
            limit = 1e-2 * np.abs(expected).max()
            np.testing.assert_allclose(runner.infer(feeds)["y"], expected, atol=limit)
