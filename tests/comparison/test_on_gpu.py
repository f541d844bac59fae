import re
import shlex

import numpy as np
import pytest

import trt_fancy
from models import MODELS, model_path
from tests.support import graphs
from tests.support.commands import ROOT, cli, cli_json
from trt_fancy import Options

pytestmark = pytest.mark.runs_engines

WRONG = """
from trt_fancy_plugins import Activation, Formula, add_activation
add_activation(Activation("bent", Formula("(sqrt(x * x + 1) - 1) / 2 + x", cuda="(sqrt(x * x + 1) - 1) / 2.1f + x")))
"""


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("densenet121", "fp16"),
        ("darknet", "fp16"),
        ("generator", "fp32"),
        *(pytest.param("ocr-classifier", p, marks=pytest.mark.network) for p in ("fp32", "fp16")),
    ],
)
def test_example_models(name, precision):
    result = trt_fancy.compare(
        model_path(name),
        Options(precision, "all", MODELS[name].shapes(2)),
        batches=1,
        per_site=True,
    )
    (output,) = result.outputs
    print(name, precision, result.path, output.ours.max_abs, output.plain.max_abs, output.tolerance)
    assert result.passed and not result.warnings, result
    assert len(result.sites) == result.plugin_nodes > 40
    assert max(site.kernel_error for site in result.sites) <= 1


def test_a_plain_engine_at_min_opt_and_max(tmp_path):
    model = graphs.save(graphs.small_network(), tmp_path / "m.onnx")
    cli("convert", model, "-o", tmp_path / "m.engine", "--fp16", "--sites=none", graphs.BATCH_FLAG)
    report = cli_json("compare", model, "--engine", tmp_path / "m.engine")
    assert (report["passed"], report["path"], report["precision"], report["batches"]) == (
        True,
        "one engine",
        "fp16",
        3,
    )


def test_a_wrong_user_activation_is_caught_and_located(tmp_path):
    body = """t = Tanh(x); m = MatMul(t, w); q = Mul(m, m); p = Add(q, one); r = Sqrt(p); d = Sub(r, one)
        h = Div(d, two); [culprit] b = Add(h, m); n = MatMul(b, w); y = Softplus(n)"""
    model = graphs.save(graphs.model(body, one=1, two=2, w=graphs.noise(5, 5)), tmp_path / "m.onnx")
    (tmp_path / "wrong.py").write_text(WRONG)
    report = cli_json(
        "compare",
        model,
        "--sites=all",
        "--activations",
        tmp_path / "wrong.py",
        code=1,
    )
    (output,) = report["outputs"]
    assert output["ours"]["mismatched"] and not output["plain"]["mismatched"]
    assert report["suspect"] == "culprit"


def test_a_kernel_that_is_slightly_wrong_fails_although_the_outputs_pass(tmp_path):
    body = "q = Mul(x, x); p = Add(q, one); r = Sqrt(p); d = Sub(r, one); h = Div(d, two); [culprit] y = Add(h, x)"
    model = graphs.save(graphs.model(body, one=1, two=2), tmp_path / "m.onnx")
    (tmp_path / "wrong.py").write_text(WRONG.replace("2.1f + x", "2 * 1.01f + x * 1.01f"))
    flags = ["--fp16", "--sites=all", "--activations", tmp_path / "wrong.py"]
    report = cli_json("compare", model, *flags, code=1)
    assert not report["outputs"][0]["ours"]["mismatched"]
    assert report["suspect"] == "culprit" and "own formula" in report["findings"][0]


def test_the_search_is_confirmed_on_the_gpu():
    body = "m = MatMul(x, w); [up] a = Add(m, far); b = MatMul(a, eye); [down] d = Sub(b, far); y = MatMul(d, w)"
    model = graphs.model(body, w=graphs.noise(5, 5), eye=np.eye(5)[::-1], far=4096)
    result = trt_fancy.compare(model, Options("fp16", keep_fp32="auto"))
    assert result.passed and result.search.on_gpu and result.search.keep == ["up", "b", "down"]


def test_the_example_activation_runs(tmp_path):
    body = "q = Mul(x, x); p = Add(q, b); r = Sqrt(p); s = Add(x, r); y = Div(s, two)"
    model = graphs.save(graphs.model(body, b=3, two=2), tmp_path / "m.onnx")
    report = cli_json(
        "compare",
        model,
        "--sites=all",
        "--per-site",
        "--activations",
        ROOT / "examples/squareplus.py",
    )
    assert [site["activation"] for site in report["sites"]] == ["squareplus"]


def test_an_overflow_is_caught_located_and_cured(tmp_path):
    body = "m = Mish(x); [grow] big = MatMul(m, up); [shrink] small = MatMul(big, down); y = Tanh(small)"
    model = graphs.model(body, up=np.abs(graphs.noise(5, 5)) * 2e4, down=graphs.noise(5, 5) * 1e-4)
    command = [
        "compare",
        graphs.save(graphs.between_layers(model), tmp_path / "m.onnx"),
        "--fp16",
        "--sites=all",
        "--per-site",
    ]
    report = cli_json(*command, code=1)
    assert report["overflow"]["node"] == "grow"
    flags = shlex.split(re.search("Add: (.*)", report["findings"][-1])[1])
    assert flags == ["--keep-fp32", "grow", "--keep-fp32", "shrink"]
    assert cli_json(*command, *flags)["passed"]


def test_bench_and_tuning(tmp_path):
    model = graphs.save(graphs.small_network(2), tmp_path / "m.onnx")
    flags = ["--fp16", "--sites=all", "--exclude=region:*", "--per-site", "--repeats=20"]
    report = cli_json("bench", model, *flags)
    assert report["speedup"] == pytest.approx(
        report["plain"]["median_ms"] / report["ours"]["median_ms"]
    )
    assert ("SLOWER" in report["verdict"]) == (report["speedup"] < 0.99)
    assert [(s["activation"], s["format"]) for s in report["sites"]] == [
        (a, "HWC8") for a in ("mish", "gelu", "softplus")
    ]
    tuned = ["inspect", model, "--fp16", "--sites=tuned", "--tuning", tmp_path / "t.json"]
    first = cli(*tuned)
    assert first.stderr.count("tuning:") <= 3 and (tmp_path / "t.json").exists()
    again = cli(*tuned)
    assert (again.stdout, again.stderr) == (first.stdout, "")


def test_doctor():
    checks = {check["name"]: check for check in cli_json("doctor")["checks"]}
    assert checks["GPU"]["ok"] and checks["staged path"]["ok"], checks
    assert checks["one-engine path"]["ok"] == ("which hosts" in checks["TensorRT"]["detail"])
