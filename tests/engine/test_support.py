"""What TensorRT cannot import or build is named, all at once."""

import pytest

from tests.support import graphs
from tests.support.commands import cli, cli_json, python
from tests.support.graphs import ints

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
    body = """[sum] s = ScatterElements <axis = 1, reduction = "add"> (x, i, x);
    y = ScatterElements <axis = 1> (s, i, x)"""
    path = graphs.save(
        graphs.model(body, "T[2,9000] x, int64[2,9000] i", "T[2,9000] y"), tmp_path / "m.onnx"
    )
    (found,) = cli_json("inspect", path)["unsupported"]
    assert (found["operator"], found["nodes"]) == ("ScatterElements", ["sum"])
