"""The file that `rewrite` writes is guarded against TensorRT's faults, and builds as before."""

import onnx
import pytest

from tests.engine.test_biases import AT_RISK, CONSTANTS, DROPS_A_BIAS, LINEAR, block
from tests.support import graphs
from tests.support.commands import cli
from trt_fancy import Options, rewrite
from trt_fancy.engine import network
from trt_fancy.engine.build import build_engine
from trt_fancy.graph import walk
from trt_fancy.graph.inline import without_plugins
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shields import add_shields, strip_shields
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy.rewriting.rewrite import rewrite as unguarded
from trt_fancy_plugins.trt import layers

NONE = Options(sites="none")


def negations(model):
    bodies = (model.graph, *model.functions)
    return [node.op_type for body in bodies for node in walk.all_nodes(body)].count("Neg")


def as_parsed(model):
    return network.for_parser(model, resolve_profile(model, None))


@pytest.fixture
def another_tool(monkeypatch):
    """Builds a model as it is."""
    monkeypatch.setattr(network, "avoid_faults", lambda graph, target: [])
    monkeypatch.setattr(network, "strip_shields", lambda graph: None)


def test_the_command_shields_and_says_so(tmp_path):
    source = graphs.save(block(AT_RISK["relu"]), tmp_path / "m.onnx")
    assert "Negated 1 value" in cli("rewrite", source, "--fp16", "-o", tmp_path / "r.onnx").stdout
    assert negations(onnx.load(tmp_path / "r.onnx")) == 2


@pytest.mark.parametrize("name", AT_RISK)
def test_the_file_is_shielded_once_and_keeps_its_sites(name):
    original = block(AT_RISK[name])
    written = graphs.rewritten(original, NONE, tolerance=0).model
    assert negations(written) == 2
    for options in (Options("fp16", "all"), Options("fp16")):
        assert rewrite(written, options).model == rewrite(original, options).model


@pytest.mark.builds_plugins
@pytest.mark.parametrize("sites", ["none", "all"])
@pytest.mark.parametrize("name", AT_RISK)
def test_our_builder_gets_the_same_model(name, sites):
    original, options = block(AT_RISK[name]), Options("fp16", sites)
    expected = as_parsed(unguarded(original, options).model)
    assert as_parsed(rewrite(original, options).model) == expected


@pytest.mark.rtx
@pytest.mark.parametrize("sites", ["none", "all"])
@pytest.mark.parametrize("name", ["relu", "geglu", "gate"])
def test_another_tool_builds_no_kernel_that_drops_a_bias(name, sites, another_tool):
    """Without the plugins, the parser opens their functions."""
    written = graphs.rewritten(block(AT_RISK[name]), Options(sites=sites)).model
    built = build_engine(without_plugins(written), resolve_profile(written, None))
    assert not [layer for layer in built.layers if DROPS_A_BIAS.match(layer.name)]


def test_a_function_is_shielded_and_stays_closed():
    function = f"""<domain: "local", opset_import: ["" : 18]> Layer (x, w, b) => (a) {{
        {LINEAR.replace(";", "")} a = Relu(g) }}"""
    constants = {name: CONSTANTS[name] for name in ("w", "b")}
    body = "a = local.Layer(x, w, b); y = Mul(a, a)"
    original = graphs.model(body, "T[32,64] x", "T[32,64] y", extra=function, **constants)
    result = graphs.rewritten(original, NONE, tolerance=0)
    assert graphs.op_types(result) == ["Layer", "Mul"] and negations(result.model) == 2


def test_negations_of_the_models_own_stay():
    original = graphs.model("r = Abs(x); n = Neg(r); y = Neg(n)")
    assert rewrite(original, NONE).model.graph == original.graph


def twins():
    body = "a = Abs(x); b = Reshape(a, flat); c = Identity(b)"
    return graphs.model(body, "T[16] x", "T[16] a, T[16] b, T[16] c", flat=graphs.ints(-1))


def test_outputs_that_view_one_value_are_kept_apart():
    assert negations(graphs.rewritten(twins(), NONE, tolerance=0).model) == 4


@pytest.mark.rtx
def test_another_tool_writes_every_output(another_tool, monkeypatch):
    found, read = [], layers.unwritten
    monkeypatch.setattr(layers, "unwritten", lambda *given: found.append(read(*given)) or [])
    for model in (twins(), rewrite(twins(), NONE).model):
        build_engine(model, resolve_profile(model, None))
    assert found[0] and not found[1]


def test_defaults_that_the_parser_gets_wrong_are_stated():
    (node,) = graphs.rewritten(graphs.model("y = Trilu(x)"), NONE).model.graph.node
    assert walk.attributes(node) == {"upper": 1}


def test_a_tensor_that_is_shielded_against_two_faults_loses_both_shields():
    graph = Graph(graphs.model("a = Abs(x); y = Tanh(a)"))
    add_shields(graph, {"a"})
    add_shields(graph, {graph.nodes[0].output})
    assert negations(graph.model) == 4
    strip_shields(graph)
    assert graph.model == graphs.model("a = Abs(x); y = Tanh(a)")
