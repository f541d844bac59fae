"""What TensorRT cannot import or build is named, all at once."""

import numpy as np
import pytest

from tests.support import graphs
from tests.support.commands import cli, cli_json, python
from tests.support.graphs import ints
from trt_fancy import Options, convert
from trt_fancy.engine import support
from trt_fancy.rewriting.lowering import table

pytestmark = pytest.mark.builds_plugins

SELECTS = "s = Sigmoid(logits); [select] keep = NonMaxSuppression(boxes, s, three)"
BOXES = "T[N,6,4] boxes, T[N,2,6] logits"


@pytest.fixture
def mixed(tmp_path):
    body = f"""{SELECTS}; [d1] d = Det(m); [d2] e = Det(m); t, i = TopK(m, three);
    w = If(c) <then_branch = a () => (T[?] o) {{ [inner] o = Unique(m) }},
               else_branch = b () => (T[?] p) {{ p = Reshape(m, flat) }}>"""
    outputs = "int64[K,3] keep, float d, float e, T[4,3] t, T[?] w"
    model = graphs.model(body, f"{BOXES}, T[4,4] m, bool c", outputs, three=ints(3), flat=ints(-1))
    return graphs.save(model, tmp_path / "m.onnx")


@pytest.mark.rtx
def test_inspect_lists_every_one_without_shapes(mixed):
    listed = cli_json("inspect", mixed)["unsupported"]
    assert {(u["operator"], u["step"], *u["nodes"]) for u in listed} == {
        ("Det", "import", "d1", "d2"),
        ("Unique", "import", "inner"),
        ("NonMaxSuppression", "build", "select"),
    }
    done = cli("inspect", mixed)
    assert "NonMaxSuppression" in done.stdout and not done.stderr


def test_a_failed_import_names_them_all(mixed, tmp_path):
    error = cli("convert", mixed, "-o", tmp_path / "m.engine", "--dim=N=1", code=2).stderr
    assert "import Det node 'd1' and 1 more" in error and "import Unique node 'inner'" in error


@pytest.mark.rtx
def test_a_failed_build_names_the_operator(tmp_path):
    model = graphs.model(SELECTS, BOXES, "int64[K,3] keep", three=ints(3))
    path = graphs.save(model, tmp_path / "m.onnx")
    error = cli("convert", path, "-o", tmp_path / "m.engine", "--dim=N=1,2,4", code=2).stderr
    assert "cannot build NonMaxSuppression node 'select'" in error and "shapes" not in error
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]


def test_unusual_operators_that_build_are_not_listed(tmp_path):
    body = "a = Mish(x); b = CumSum(a, one); t, i = TopK(b, two); y = GatherElements <axis = -1> (a, i)"
    model = graphs.model(body, outputs="T[2,4,3,2] y", one=ints(1).reshape(()), two=ints(2))
    path = graphs.save(model, tmp_path / "m.onnx")
    assert cli_json("inspect", path, "--sites=all", "--fp16")["unsupported"] == []


def test_inspect_works_without_tensorrt(mixed):
    script = """
import sys
sys.modules.update(dict.fromkeys(["tensorrt", "tensorrt_rtx", "tensorrt_lean"]))
from trt_fancy.cli import main
main()
"""
    assert "was not checked" in python(script, "inspect", mixed).stdout


@pytest.mark.rtx
def test_a_node_that_the_parser_refuses_without_naming_it(tmp_path):
    body = """[sum] s = ScatterElements <axis = 1, reduction = "mul"> (x, i, x);
    y = ScatterElements <axis = 1> (s, i, x)"""
    path = graphs.save(
        graphs.model(body, "T[2,9000] x, int64[2,9000] i", "T[2,9000] y"), tmp_path / "m.onnx"
    )
    (found,) = cli_json("inspect", path)["unsupported"]
    assert (found["operator"], found["nodes"]) == ("ScatterElements", ["sum"])


def test_a_refusal_names_the_condition_that_failed(tmp_path):
    body = "[long] y = MatMulInteger(x, w); [short] z = MatMulInteger(v, v)"
    ends = "uint8[1,300] x, uint8[2,2] v", "int32[1,2] y, int32[2,2] z"
    path = graphs.save(
        graphs.model(body, *ends, w=np.ones((300, 2), np.uint8)), tmp_path / "m.onnx"
    )
    (found,) = cli_json("inspect", path)["unsupported"]
    assert found["nodes"] == ["long"] and "258 terms" in found["declined"]
    for command in ("convert", "deploy"):
        error = cli(command, path, "-o", tmp_path / command, code=2).stderr
        assert f"It cannot be lowered, because {found['declined']}." in error


@pytest.mark.parametrize(("dtype", "precision"), [("float", "fp16"), ("double", "fp32")])
def test_an_unnamed_node_goes_by_the_users_name_for_its_output(dtype, precision, tmp_path):
    model = graphs.model("t = Tanh(x); y = Det(t)", f"{dtype}[2,3,3] x", f"{dtype}[2] y")
    with pytest.raises(support.Refused, match="Det node 'y':"):
        convert(model, tmp_path / "m.engine", Options(precision))


def test_inspect_gives_the_refusals_first(mixed):
    text = cli("inspect", mixed).stdout
    assert text.index("cannot take these") < text.index("sites") < text.index("site(s) found")


@pytest.mark.rtx
def test_a_limit_holds_only_for_the_nodes_beyond_it(monkeypatch, tmp_path):
    monkeypatch.setattr(table, "RULES", [])
    body = "[few] a, i = TopK(x, two); [many] y, j = TopK(x, all)"
    model = graphs.model(body, "T[1,4000] x", "T[1,2] a, T[1,4000] y", two=ints(2), all=ints(4000))
    (found,) = support.unsupported(model, Options().profile(model))
    assert found.nodes == ["many"] and "3840" in found.reason
    with pytest.raises(support.Refused, match="cannot build TopK node 'many'"):
        convert(model, tmp_path / "m.engine")


@pytest.mark.rtx
@pytest.mark.parametrize(
    ("body", "inputs", "step"),
    [
        ("y = Cast <to = 1> (x)", "uint32[6] x", "import"),
        ("c = Concat <axis = 0> (x, k); y = Cast <to = 1> (c)", "int8[3] x", "build"),
    ],
)
def test_inspect_knows_the_refusals_that_name_no_node(body, inputs, step, tmp_path):
    model = graphs.model(body, inputs, "T[6] y", k=np.int8([1, 2, 3]))
    path = graphs.save(model, tmp_path / "m.onnx")
    (found,) = cli_json("inspect", path)["unsupported"]
    assert (found["step"], found["nodes"]) == (step, [])
    assert f"cannot {step} the model" in cli("inspect", path).stdout
    assert found["reason"] in cli("convert", path, "-o", tmp_path / "m.engine", code=2).stderr
