"""A user's activation travels in the files that use it."""

import json

import onnx
import pytest

from tests.support import graphs
from tests.support.commands import cli, cli_json, python
from trt_fancy_plugins import Activation, FancyError, Formula, Op, add_activation
from trt_fancy_plugins.formulas import registry
from trt_fancy_plugins.ops import fields

OWN = Activation(
    "lisht",
    Formula("x * tanh(k * x)", cuda="tanh(x * k) * x /* mine */"),
    {"k": 1.0},
    derivatives=["tanh(k * x) + 4 * k * x * dsigmoid(2 * k * x)"],
)
FILE = """from trt_fancy import Activation, add_activation
add_activation(Activation("lisht", "x * tanh(k * x)", {"k": 1.0}))"""


@pytest.fixture
def written(monkeypatch):
    """The fields of a node that was written in another process."""
    table = dict(registry.activations())
    monkeypatch.setattr(registry, "listeners", [])
    monkeypatch.setattr(registry, "_embedded", set())
    monkeypatch.setattr(registry, "_table", dict(table))
    add_activation(OWN)
    values = fields.encode(Op("lisht", {"k": 0.5}))
    monkeypatch.setattr(registry, "_table", table)
    return values


def source_of(values):
    return fields.decode("FancyActivation", values).sources(["float16"])[0].text


def edited(values, **changes):
    data = json.loads(values[fields.OWN_ACTIVATIONS])
    data["rows"][0] |= changes
    return {**values, fields.OWN_ACTIVATIONS: json.dumps(data)}


def test_built_in_activations_add_no_field():
    assert fields.OWN_ACTIVATIONS not in fields.encode(Op("elu"))


def test_cpp_is_compiled_only_once_the_user_loads_it(written):
    assert "mine" not in str(written)
    with pytest.warns(UserWarning, match="declared with C..,.*--activations"):
        assert "mine" not in source_of(written)
    add_activation(OWN)
    assert "mine" in source_of(written)


def test_no_text_of_a_file_reaches_the_compiler(written):
    forward = {"text": "x * tanh(k * x) # */ smuggled", "cuda": "smuggled"}
    assert "smuggled" not in source_of(edited(written, forward=forward, cuda="smuggled"))


def test_another_formula_of_the_same_name_is_refused(written):
    add_activation(Activation("lisht", "x * sigmoid(k * x)", {"k": 1.0}))
    with pytest.raises(FancyError, match=r"made with lisht = `x \* tanh.*in force is `x \* sig"):
        source_of(written)


@pytest.mark.parametrize(
    "changes",
    [
        {"name": "relu"},
        {"name": "a; b"},
        {"params": {"k; int z": 1}},
        {"params": None},
        {"cost": []},
        {"forward": {"text": 3}},
        {"forward": {"text": "open('f')"}},
        {"forward": {"text": "x + exp"}},
        {"forward": {"text": "(" * 40 + "x" + ")^3" * 40}},
        {"forward": {"text": "-" * 9000 + "x"}},
        {"derivatives": [{"text": "x"}]},
    ],
    ids=lambda changes: str(changes)[:30],
)
def test_a_damaged_declaration_is_refused(written, changes):
    with pytest.raises(FancyError):
        source_of(edited(written, **changes))
    assert "lisht" not in registry.activations()


@pytest.fixture(scope="module")
def rewritten(tmp_path_factory):
    folder = tmp_path_factory.mktemp("carried")
    (folder / "own.py").write_text(FILE)
    graphs.save(graphs.model("a = Mul(x, k); t = Tanh(a); y = Mul(x, t)", k=0.5), folder / "m.onnx")
    cli("rewrite", "m.onnx", "-o", "r.onnx", "--sites=all", "--activations=own.py", cwd=folder)
    (folder / "own.py").unlink()
    (node,) = onnx.load(folder / "r.onnx").graph.node
    assert {a.name: a.s or a.f for a in node.attribute}["k"] == 0.5
    return folder


def test_a_rewritten_model_needs_no_flag(rewritten):
    assert cli_json("compare", "r.onnx", "--cpu", "--fp16", cwd=rewritten)["passed"]


@pytest.mark.builds_plugins
@pytest.mark.compiler
def test_nor_does_its_engine(rewritten):
    cli("convert", "r.onnx", "-o", "r.engine", cwd=rewritten)
    assert b"x * tanh(k * x)" in (rewritten / "r.engine").read_bytes()
    assert cli_json("deploy", "r.engine", "-o", "served", "--arch=90", cwd=rewritten)["kernels"]


@pytest.mark.builds_plugins
def test_nor_does_tensorrts_own_parser(rewritten):
    script = """
import trt_fancy_plugins
trt_fancy_plugins.register()
trt = trt_fancy_plugins.flavour().module
builder = trt.Builder(logger := trt.Logger(trt.Logger.ERROR))
network = trt_fancy_plugins.flavour().new_network(builder)
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file("r.onnx")
plan = builder.build_serialized_network(network, builder.create_builder_config())
print(b'"values": {"k": 0.5}' in bytes(plan))
"""
    assert python(script, cwd=rewritten).stdout.strip() == "True"
