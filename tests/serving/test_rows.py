"""Which models are batched: the proof that follows the rows through every node."""

import json

import numpy as np
import onnx
import pytest

import models
import trt_fancy
from tests.support import graphs
from tests.support.graphs import ALL, ints, model, noise
from trt_fancy import Options
from trt_fancy.execution.portable import PortableRunner
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy.rows.proof import why_not_batched
from trt_fancy.serving.batching import Batcher
from trt_fancy.serving.settings import read_settings

SHAPES = {"x": [(1, 4), (1, 4), (8, 4)]}
CONSTANTS = {
    "flat": ints(-1), "zero": ints(0), "one": ints(1), "three": ints(3), "first": np.int64(0),
    "unit": np.int64(1), "four": np.int64(4), "end": ints(-9999),
    "pairs": ints(-1, 2), "rows": ints(-1, 4), "far": 1e6, "w": noise(4, 4), "yes": np.bool_(True),
}  # fmt: skip
DETECTIONS = "k = Greater(x, far); a = Reshape(x, flat); b = Reshape(k, flat); y = Compress <axis = 0> (a, b)"
SIZE = "s = Shape(x); n = Gather(s, zero)"


def build(body, declared="T[N,?] y"):
    return model(body, "T[N,4] x", declared, **CONSTANTS)


def reason(proto, shapes=SHAPES):
    return why_not_batched(trt_fancy.rewrite(proto, ALL).model, resolve_profile(proto, shapes))


@pytest.mark.parametrize(
    "body",
    [
        "m = MatMul(x, w); y = Softmax(m)",
        "t = Transpose(x); s = Softmax <axis = 0> (t); y = Transpose(s)",
        f"{SIZE}; p = Reshape(x, pairs); e = Elu(p); t = Concat <axis = 0> (n, flat); y = Reshape(e, t)",
        f"{SIZE}; d = Div(s, one); e = Equal(d, flat); t = Where(e, one, d); r = Expand(x, t); y = Tanh(r)",
        "y, i = TopK(x, three)",
        'y = Einsum <equation = "...j,...j,jk->...k"> (x, x, w)',
        "s = Shape(x); c = Gather(s, one); f = Cast <to = 1> (c); y = Div(x, f)",
        "s = Shape(x); e = Expand(far, s); y = Add(x, e)",
        "y = If(yes) <then_branch = t () => (T[?,?] a) { s = Shape(x); a = Reshape(x, s) }, else_branch = e () => (T[?,?] b) { b = Transpose(x) }>",
    ],
)
def test_rows_that_stay_apart_are_batched(body):
    assert reason(build(body)) == ""


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (DETECTIONS, "node 'y/NonZero"),
        (
            "m = ReduceMax <keepdims = 0> (x, one); k = Greater(m, far); y = Compress <axis = 0> (x, k)",
            "node 'y/NonZero",
        ),
        (
            "m = ReduceMax <keepdims = 0> (x, zero); k = Greater(m, far); y = Compress <axis = 1> (x, k)",
            "ReduceMax node 'm'",
        ),
        ("u = Unique(x); y = Unsqueeze(u, one)", "Unique node 'u'"),
        ("y = Slice(x, zero, three, zero)", "Slice node 'y'"),
        ("y = Reshape(x, pairs)", "output 'y'"),
        ("y = Concat <axis = 0> (x, x)", "output 'y'"),
        ("t = Transpose(x); y = MatMul(x, t)", "MatMul node 'y'"),
    ],
)
def test_an_output_whose_rows_do_not_follow_is_not_batched_whatever_it_declares(body, named):
    assert named in reason(build(body, "T[N] y" if body == DETECTIONS else "T[N,4] y"))


@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        ("m = ReduceMax(x); g = Greater(m, far); y = Where(g, m, x)", "ReduceMax"),
        ("r = Gather(x, first); y = Max(x, r)", "Gather"),
        ("t = Transpose(x); a = MatMul(x, t); y = MatMul(a, x)", "MatMul"),
        ("c = CumSum(x, first); g = Greater(c, far); y = Where(g, c, x)", "CumSum"),
        ("y = Trilu(x)", "Trilu"),
        ('y = Einsum <equation = "bj,cj->bj"> (x, x)', "Einsum"),
        ('y = Einsum <equation = "...j,cj->...j"> (x, x)', "Einsum"),
        (f"{SIZE}; f = Cast <to = 1> (n); y = Div(x, f)", "Div"),
        (f"{SIZE}; f = Cast <to = 1> (n); y = Max(x, f)", "Max"),
        (f"{SIZE}; f = Cast <to = 1> (n); a = Add(x, f); y = Tanh(a)", "Add"),
        ("y = Slice(x, flat, end, zero, flat)", "Slice"),
        ("t = Transpose(x); s = Softmax(t); y = Transpose(s)", "Softmax"),
        (f"{SIZE}; y, i = TopK <axis = 0> (x, n)", "TopK"),
    ],
)
def test_a_node_that_joins_rows_is_named(body, culprit):
    assert reason(build(body)).startswith(culprit)


def test_rows_must_follow_at_every_length():
    proto = model("y = Reshape(x, rows)", "T[N,L] x", "T[N,4] y", **CONSTANTS)
    assert reason(proto, {"x": [(1, 4), (1, 4), (8, 8)]})


LENGTHS = {"x": [(1, 8), (2, 64), (8, 256)]}
WINDOWS = "v = Reshape(x, windows); m = ReduceMean(v, last); c = Sub(v, m); s = Shape(x); y = Reshape(c, s)"


def of_any_length(body, **constants):
    return model(body, "T[N,L] x", "T[N,?] y", **CONSTANTS, last=ints(-1), **constants)


def test_windows_that_can_straddle_rows_at_other_lengths_are_not_batched():
    assert "can join rows" in reason(of_any_length(WINDOWS, windows=ints(-1, 8)), LENGTHS)
    assert reason(of_any_length(WINDOWS, windows=ints(0, -1, 8)), LENGTHS) == ""


def test_a_branch_is_followed_only_if_no_length_can_change_it():
    branches = """y = If(c) <then_branch = t () => (T[?,?] a) { m = ReduceMin(x); a = Add(x, m) },
        else_branch = e () => (T[?,?] b) { b = Neg(x) }>"""
    body = (
        f"u = Unsqueeze(x, last); s = Shape(u); n = Gather(s, axis); c = Equal(n, odd); {branches}"
    )
    assert "size that varies" in reason(of_any_length(body, axis=ints(1), odd=ints(100)), LENGTHS)
    assert reason(of_any_length(body, axis=ints(2), odd=ints(100)), LENGTHS) == ""


def test_an_empty_length_is_no_obstacle():
    proto = of_any_length("v = Reshape(x, flat); t = Tanh(v); s = Shape(x); y = Reshape(t, s)")
    assert reason(proto, {"x": [(1, 0), (2, 4), (8, 9)]}) == ""


def test_the_server_stacks_no_shape_at_which_one_row_fails():
    proto = of_any_length(WINDOWS, windows=ints(-1, 8))
    batcher = Batcher(PortableRunner(proto, resolve_profile(proto, LENGTHS)), 8, padded=False)
    for length, kind in ((12, trt_fancy.FancyError), (16, dict)):
        answers = batcher.answer([{"x": np.full((1, length), own, "f")} for own in (1, -777)])
        assert all(isinstance(answer, kind) for answer in answers)


def test_deploy_says_why_it_does_not_batch(tmp_path):
    source = graphs.save(build(DETECTIONS, "T[K] y"), tmp_path / "m.onnx")
    done = trt_fancy.deploy(source, tmp_path / "r", device="cpu")
    assert done.max_batch_size == 0 and "node 'y/NonZero" in " ".join(done.notes)


@pytest.mark.builds_plugins
@pytest.mark.parametrize(("axis", "limit"), [(1, 8), (0, 0)])
def test_the_proof_travels_with_an_engine(tmp_path, axis, limit):
    engine = tmp_path / "m.engine"
    trt_fancy.convert(build(f"y = Softmax <axis = {axis}> (x)"), engine, Options(shapes=SHAPES))
    assert trt_fancy.deploy(engine, tmp_path / "r").max_batch_size == limit


@pytest.mark.builds_plugins
@pytest.mark.parametrize("absent", [["batching_proof"], ["batching_proof", "why_not_batched"]])
def test_the_proof_of_an_earlier_release_does_not_count(tmp_path, absent):
    engine, description = tmp_path / "m.engine", tmp_path / "m.engine.json"
    trt_fancy.convert(build("y = Tanh(x)"), engine, Options(sites="none", shapes=SHAPES))
    kept = {k: v for k, v in json.loads(description.read_text()).items() if k not in absent}
    description.write_text(json.dumps(kept))
    done = trt_fancy.deploy(engine, tmp_path / "r")
    assert done.max_batch_size == 0 and "Convert it again" in " ".join(done.notes)
    assert read_settings(done.folder).stacks is False


GATHER = f"{SIZE}; c = Squeeze(n); r = Range(first, c, unit); o = Mul(r, four); u = Unsqueeze(o, one); t = Reshape(x, flat)"


def test_an_index_into_the_merged_batch_must_be_known_beforehand():
    assert reason(build(f"{GATHER}; i = Add(u, three); y = Gather(t, i)")) == ""
    assert reason(build(f"{GATHER}; i = Add(u, flat); y = Gather(t, i)")).startswith("Gather")
    live = "p = ArgMax <axis = 1> (x); [offsets] i = Add(u, p); y = Gather(t, i)"
    assert reason(build(f"{GATHER}; {live}")).startswith("Add node 'offsets'")


@pytest.mark.network
@pytest.mark.parametrize(
    "name",
    [
        "darknet",
        "bigvgan",
        "stylegan2-nvlabs",
        "resnet50",
        "minilm",
        "ocr-recogniser",
        "convnext-v2",
        "unet-blocks",
    ],
)
def test_ordinary_networks_are_batched_with_their_plugins(name):
    proto, entry = onnx.load(models.model_path(name)), models.entry(name)
    shapes = {key: [(n, *shape) for n in (1, 2, 8)] for key, shape in entry.sample.items()}
    assert reason(proto, shapes) == ""
