"""Users' own operators that are mapped onto activations."""

import numpy as np
import pytest
from onnx import helper

import trt_fancy
from tests.support import graphs
from tests.support.commands import cli_json
from trt_fancy import FancyError, Options, map_operator
from trt_fancy_plugins import activations
from trt_fancy_plugins.formulas import operators


@pytest.fixture(autouse=True)
def forgotten(monkeypatch):
    monkeypatch.setattr(operators, "_mapped", {})


def model(body, **constants):
    proto = graphs.model(body, **constants)
    proto.opset_import.append(helper.make_opsetid("acme", 1))
    return proto


def check(proto, expected, sites="all"):
    result, feeds = (
        trt_fancy.rewrite(proto, Options(sites=sites, exclude=["FancyRegion"])),
        graphs.random_inputs(proto),
    )
    np.testing.assert_allclose(
        graphs.run(result.model, feeds)[0], expected(feeds["x"]), rtol=1e-5, atol=2e-6
    )
    return result


@pytest.mark.parametrize("name", [name for name in activations() if name != "linear"])
def test_every_activation_becomes_one_plugin(name):
    map_operator("Mine", name)
    assert check(model("y = acme.Mine(x)"), activations()[name].reference).plugin_nodes == 1


@pytest.mark.parametrize(("sites", "plugins"), [("all", 2), ("none", 0)])
def test_attributes_inputs_and_defaults(sites, plugins):
    a = np.exp(graphs.noise(4, 1, 1) / 4)
    map_operator("Wave", "snake", attributes={"k": "c", "id": None}, inputs=["a"], params={"c": 3})
    proto = model('w = acme.Wave <k = 0.5, id = "7"> (x, a); t = Transpose <perm = [0, 1, 2, 3]> (w); y = acme.Wave(t, a)', a=a)  # fmt: skip

    def expected(x):
        x = x + 0.5 * np.sin(a * x) ** 2
        return x + 3 * np.sin(a * x) ** 2

    result = trt_fancy.rewrite(proto, Options(sites=sites, exclude=["FancyRegion"]))
    feeds = graphs.random_inputs(proto, 1)
    assert result.plugin_nodes == plugins
    np.testing.assert_allclose(graphs.run(result.model, feeds)[0], expected(feeds["x"]), atol=2e-5)


def test_a_standard_operator_keeps_its_meaning():
    map_operator("Relu", "tanh")
    check(model("r = Relu(x); y = acme.Relu(r)"), lambda x: np.tanh(np.maximum(x, 0)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = acme.Mine(x)", "give map_operator its default"),
        ("y = acme.Mine <k = [1.0, 2.0]> (x)", "must be one number"),
        ("y = acme.Mine <k = 1.0, fast = 1> (x)", "does not know its attribute 'fast'"),
        ("y = acme.Mine <k = 1.0> (x, x)", "mapped with the inputs x"),
    ],
)
def test_nodes_that_do_not_fit(body, message):
    map_operator("Mine", "swish", attributes={"k": "beta"})
    with pytest.raises(FancyError, match=message):
        trt_fancy.rewrite(model(body))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"activation": "swash"}, "Unknown activation"),
        ({"activation": "swish", "inputs": ["b"]}, "no parameter 'b'. It has beta"),
        ({"activation": "swish", "inputs": ["beta"], "attributes": {"k": "beta"}}, "twice"),
        ({"activation": "tanh"}, "already mapped"),
        ({"activation": "swish", "attributes": ["beta"]}, "must be a dict"),
        ({"activation": "swish", "params": {"beta": "2"}}, "one number"),
        ({"op_type": "acme::Mine", "activation": "mish"}, "without its domain: 'Mine'"),
    ],
)
def test_mappings_that_are_refused(arguments, message):
    map_operator("Mine", "mish")
    map_operator("Mine", "mish")
    with pytest.raises(FancyError, match=message):
        map_operator(**{"op_type": "Mine"} | arguments)


def test_from_the_command_line_onto_an_activation_of_ones_own(tmp_path):
    (tmp_path / "mine.py").write_text("""
from trt_fancy_plugins import Activation, add_activation, map_operator
add_activation(Activation("lisht", "x * tanh(k * x)", {"k": 1.0}))
map_operator("LiSHT", "lisht", attributes={"slope": "k"})
""")
    proto = model("y = acme.LiSHT <slope = 0.7> (x)")
    feeds = graphs.random_inputs(proto)
    np.savez(tmp_path / "in.npz", **feeds)
    flags = ["--activations", tmp_path / "mine.py", "--inputs", tmp_path / "in.npz", "--sites=all"]
    path = graphs.save(proto, tmp_path / "m.onnx")
    cli_json("run", path, "--cpu", "-o", tmp_path / "out.npz", *flags)
    expected = feeds["x"] * np.tanh(0.7 * feeds["x"])
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], expected, rtol=1e-5, atol=1e-6)
    report = cli_json("inspect", path, *flags[:2], "--sites=all")
    assert [(s["activation"], s["rewritten"]) for s in report["sites"]] == [("lisht", True)]
