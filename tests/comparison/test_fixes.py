"""A failure names its node, and the fix that it prints works."""

import re
import shlex

import numpy as np
import onnx
import pytest

import trt_fancy
from tests.support import graphs
from tests.support.commands import cli, cli_json
from tests.support.graphs import model, noise
from trt_fancy import FancyError, Options
from trt_fancy.comparison.case import on_cpu, prepare
from trt_fancy.comparison.criteria import Criteria
from trt_fancy.comparison.keeping import Search
from trt_fancy.comparison.origin import Failure, find_origin

X = [{"x": np.float32([[1, 2, 3, 4]])}]
GROW = "p = Mul(v, k); [grow] q = Mul(p, k); [shrink] r = Div(q, k); w = Div(r, k)"
OUT_OF_RANGE = {
    "beside an infinity": "a = Add(x, mask); p = Mul(a, k); [grow] q = Mul(p, k); [shrink] y = Softmax(q)",
    "in a branch": f"""v = Identity(x); y = If(true) <then_branch = t () => (T[1,4] w) {{ {GROW} }},
        else_branch = e () => (T[1,4] b) {{ b = Neg(x) }}>""",
    "in a loop": f"""y = Loop(two, true, x) <body = l (int64 i, bool go, T[1,4] v) => (bool on, T[1,4] w) {{
        on = Identity(go); {GROW} }}>""",
    "underflow": "p = Div(x, k); q = Div(p, k); s = Div(q, k); [grow] t = Div(s, k); [shrink] y = Log(t)",
}  # fmt: skip


def advised(finding):
    return shlex.split(re.search("(?:Add|Use): (.*)", finding)[1])[1::2]


def fp16(original, keep=(), **arguments):
    return trt_fancy.compare(
        original, Options("fp16", "none", keep_fp32=keep), cpu=True, **arguments
    )


@pytest.mark.parametrize("kind", OUT_OF_RANGE)
def test_values_out_of_range(kind):
    constants = {"k": 300, "mask": [0, 0, 0, -np.inf], "true": np.bool_(True), "two": np.int64(2)}
    original = model(OUT_OF_RANGE[kind], "T[1,4] x", "T[1,4] y", **constants)
    original = graphs.between_layers(original)
    result = fp16(original, inputs=X)
    assert not result.passed and {"grow", "shrink"} <= set(result.overflow.keep)
    assert ("underflows" if kind == "underflow" else "overflows at 'grow'") in result.findings[-1]
    assert fp16(original, advised(result.findings[-1]), inputs=X).passed


def test_scores_beside_boxes():
    body = """s = Sigmoid(x); boxes = Mul(s, k); a = Add(x, far); r = Relu(a); [cancel] d = Sub(r, far)
        scores = Sigmoid(d); y = Concat <axis = 1> (boxes, scores)"""
    original = graphs.between_layers(model(body, "T[1,8] x", "T[1,16] y", k=640, far=4096))
    result = fp16(original)
    assert not result.passed and result.suspect == "cancel"
    keep = advised(result.findings[-1])
    assert set(keep) <= {"a", "r", "cancel", "scores"} and fp16(original, keep).passed


def test_near_ties():
    outputs = "T[1,50] v, int64[1,50] i"
    original = model(
        "s = Sigmoid(x); [top] v, i = TopK(s, k)", "T[1,2000] x", outputs, k=graphs.ints(50)
    )
    result = fp16(original)
    assert not result.passed and result.findings[0].startswith(
        "Near-ties swapped at TopK node 'top'"
    )
    assert fp16(original, min_share={"i": 0.5}).passed


POOLED = model(
    """[over] g = Greater(x, low); m = Cast <to = 1> (g); w = Mul(m, weight); p = Mul(x, w)
    t = ReduceSum(p, last); [count] n = ReduceSum(w, last); d = Clip(n, one); y = Div(t, d)""",
    "T[4,200] x, T[4,200] weight",
    "T[4,1] y",
    low=-1,
    one=1,
    last=graphs.ints(-1),
)
POOLED = graphs.between_layers(POOLED)
POOLED_DATA = [{"x": np.float32(noise(4, 200)), "weight": np.full((4, 200), 500, np.float32)}]


def test_an_overflow_is_not_put_down_to_the_near_ties_before_it():
    result = fp16(POOLED, inputs=POOLED_DATA)
    assert "overflows at 'count'" in result.findings[-1]
    assert fp16(POOLED, advised(result.findings[-1]), inputs=POOLED_DATA).passed


def test_a_file_in_fp16_is_sent_back_to_its_original():
    result = trt_fancy.compare(
        trt_fancy.rewrite(POOLED, Options("fp16", "none")).model, inputs=POOLED_DATA, cpu=True
    )
    assert not result.passed and "Give the FP32 model with --precision fp16" in result.findings[-1]


def test_a_pass_by_cosine_at_the_wrong_size_gets_a_warning():
    body = "a = Add(z, far); r = Relu(a); gain = Sub(r, far); y = Mul(x, gain)"
    original = graphs.between_layers(model(body, "T[1,64] x, T[1] z", "T[1,64] y", far=1024))
    for gain, warned in ((1.4, True), (1.03, False)):
        batch = {"x": np.float32(noise(1, 64)), "z": np.float32([gain])}
        result = fp16(original, inputs=[batch], min_cosine=0.999)
        assert result.passed and result.outputs[0].ours.scale == pytest.approx(1 / gain, 1e-3)
        assert ("times the original's size" in " ".join(result.warnings)) == warned


@pytest.mark.parametrize("options", [Options(sites="all"), Options("fp16", "none")])
def test_a_reference_that_is_inexact_is_named(options):
    original = model("a = Mul(x, k); s = Sigmoid(a); y = Log(s)", "T[4,4096] x", "T[4,4096] y", k=8)
    result = trt_fancy.compare(graphs.between_layers(original), options, cpu=True)
    assert not result.passed and "ONNX Runtime is itself inexact" in result.findings[0]
    assert not result.overflow, "the cast already keeps both nodes in FP32"


def deep():
    """Forty layers. Between the 11th and the 12th, and the 30th and the 31st, values cancel."""
    lines = ["v0 = Identity(x)"]
    for i in range(40):
        lines.append(f"m{i} = MatMul(v{i}, w)")
        if i in (10, 29):
            lines += [f"up{i} = Add(m{i}, far)", f"v{i + 1} = Sub(up{i}, far)"]
        else:
            lines.append(f"v{i + 1} = Neg(m{i})")
    rotation = np.linalg.qr(noise(16, 16))[0]
    return model(";".join([*lines, "y = Neg(v40)"]), "T[N,16] x", "T[N,16] y", w=rotation, far=2048)


def test_the_search_keeps_just_what_is_needed():
    inputs = [{"x": noise(4, 16)}]
    failed = fp16(deep(), inputs=inputs)
    assert failed.suspect == "v11" and "--keep-fp32 auto" in failed.findings[-1]
    found = trt_fancy.find_keep_fp32(
        deep(), Options("fp16", "none", keep_fp32="m3"), inputs=inputs, cpu=True
    )
    assert found.passed and found.keep == ["m3", "up10", "v11", "up29", "v30"]
    assert 0.95 < found.narrow_share < 0.98
    assert fp16(deep(), found.keep, inputs=inputs).passed


def test_the_search_on_the_command_line(tmp_path):
    body = "m = MatMul(x, w); a = Add(m, far); b = Neg(a); c = Neg(b); d = Sub(c, far); y = MatMul(d, w)"
    path = graphs.save(
        model(body, "T[N,5] x", "T[N,5] y", w=noise(5, 5), far=4096), tmp_path / "m.onnx"
    )
    np.save(tmp_path / "x.npy", noise(3, 5))
    flags = ["--fp16", "--inputs", tmp_path / "x.npy", "--keep-fp32"]
    report = cli_json("compare", path, "--cpu", *flags, "auto")
    assert report["passed"] and report["search"]["keep"] == ["a..d"]
    done = cli("rewrite", path, "-o", tmp_path / "out.onnx", *flags, "auto")
    assert advised(done.stderr) == ["a..d"]
    by_hand = trt_fancy.rewrite(path, Options("fp16", keep_fp32=list("abcd")))
    assert onnx.load(tmp_path / "out.onnx") == by_hand.model


def test_a_search_that_cannot_succeed_or_is_not_needed_says_so():
    assert fp16(model("y = Tanh(x)"), "auto").search.nodes == 0
    hopeless = trt_fancy.compare(
        model("y = Mish(x)"),
        Options("fp16", keep_fp32="auto", cast_io=True),
        cpu=True,
        atol=0,
        rtol=0,
    )
    assert not hopeless.passed and not hopeless.search.passed and not hopeless.search.keep
    with pytest.raises(FancyError, match="goes with --precision"):
        trt_fancy.compare(deep(), Options(keep_fp32="auto"), cpu=True)
    with pytest.raises(FancyError, match="find_keep_fp32"):
        trt_fancy.rewrite(deep(), Options("fp16", keep_fp32="auto"))


def test_no_node_is_blamed_for_an_error_that_the_trace_does_not_show():
    original = model("t = Tanh(x); y = Round(t)", "T[1,4] x", "T[1,4] y")
    case = prepare(original, Options("fp16"), Criteria({}), X, 1, 0)
    result = trt_fancy.rewrite(original, case.options)
    seen = Failure("y", case.feeds[0], np.full((1, 4), np.inf))
    assert find_origin(case, result, result.model, on_cpu, seen, np.inf) is None


def test_the_search_goes_on_past_a_cast_that_tensorrt_refuses(monkeypatch):
    body = (
        "m = MatMul(x, w); a = Add(m, far); b = MatMul(a, eye); d = Sub(b, far); y = MatMul(d, w)"
    )
    original = model(body, w=noise(5, 5), eye=np.eye(5)[::-1], far=4096)
    case = prepare(original, Options("fp16"), Criteria({}), (), 1, 0)

    def load(result, _):
        if result.kept_fp32 and result.narrowed:
            raise FancyError("TensorRT could not create an execution context")
        return on_cpu(result.model, case.profile)

    monkeypatch.setattr("trt_fancy.comparison.keeping.load_rewritten", load)
    found = Search.of(case, trt_fancy.rewrite(original, case.options)).run(on_gpu=True)
    assert found.passed and found.nodes == found.of_nodes == 5


def test_a_trace_that_runs_out_of_time_says_how_far_it_came(tmp_path):
    body = f"v = Identity(x); {GROW}; a = Tanh(w); b = Add(a, w); [last] y = Neg(b)"
    source = graphs.save(
        graphs.between_layers(model(body, "T[1,4] x", "T[1,4] y", k=300)), tmp_path / "m.onnx"
    )
    hurried, patient = (fp16(source, inputs=X, trace_seconds=seconds) for seconds in (0, 600))
    assert (hurried.passed, hurried.suspect, patient.suspect) == (False, None, "grow")
    assert "followed back as far as" in hurried.findings[0]
    assert "raise --trace-seconds" in hurried.findings[0]
    np.savez(tmp_path / "x.npz", **X[0])
    flags = ["--cpu", "--fp16", "--sites=none", "--inputs", tmp_path / "x.npz"]
    assert "as far as" in cli("compare", source, *flags, "--trace-seconds=0", code=1).stdout
