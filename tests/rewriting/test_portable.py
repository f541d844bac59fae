"""A rewritten file in other hands: ONNX Runtime's optimiser, and TensorRT without the plugins."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import trt_fancy
from tests.support import graphs
from tests.support.commands import python
from tests.support.graphs import ALL, model, noise
from trt_fancy import Op, rewrite
from trt_fancy.graph import walk
from trt_fancy.rewriting.rewrite import plain_model
from trt_fancy_plugins.formulas.table import BUILT_IN


def run_optimised(proto, feeds):
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)[0]


@pytest.mark.parametrize("operands", [("gate",), ("mean", "variance", "gamma", "beta", "scale")])
@pytest.mark.parametrize("row", BUILT_IN, ids=lambda row: row.name)
def test_every_body_survives_the_optimiser(row, operands):
    op = Op(row.name, operands=operands)
    inputs = [np.float32(noise(2, 4, seed=i) ** 2 + 1) for i in range(1 + len(operands))]
    placed = rewrite(graphs.with_plugin(op, *inputs)).model
    got = run_optimised(placed, {f"in{i}": array for i, array in enumerate(inputs)})
    np.testing.assert_allclose(got, op.reference(*inputs), rtol=1e-4, atol=1e-5)


def test_rewriting_repairs_a_body():
    original = model(
        "a, b = Split <axis = 1, num_outputs = 2> (x); s = Sigmoid(b); y = Mul(a, s)",
        "T[1,4] x",
        "T[1,2] y",
    )
    right = rewrite(original, ALL).model
    old = walk.copy_of(right)
    nodes = old.functions[0].node
    one = next(node.output[0] for node in nodes if node.op_type == "Constant")
    inverse = next(node for node in nodes if node.op_type == "Reciprocal")
    inverse.CopyFrom(helper.make_node("Div", [one, *inverse.input], inverse.output))
    old.graph.node[-1].overload = old.functions[0].overload = "as_released"
    assert rewrite(old).model == right
    feeds = graphs.random_inputs(original)
    np.testing.assert_allclose(run_optimised(right, feeds), graphs.run(original, feeds)[0], 1e-6)


def two_overloads(opset=18):
    return model("a = Elu(x); b = Tanh(z)", "T[2,8] x, T[2,8] z", "T[2,8] a, T[2,8] b", opset)


def test_rewriting_adds_the_guard_and_drops_it():
    right = graphs.rewritten(two_overloads()).model
    old = walk.copy_of(right)
    assert old.functions.pop(0).overload == "needs_plugins"
    assert rewrite(old).model == right
    del right.graph.node[1], right.graph.output[1]
    assert len(rewrite(right).model.functions) == 1


def test_a_users_function_of_a_plugins_name_is_not_taken_for_it():
    own = (
        '<domain: "local", opset_import: ["" : 18]> FancyActivation (v) => (r) { r = Transpose(v) }'
    )
    original = model("t = local.FancyActivation(x); y = Elu(t)", "T[3,3] x", "T[3,3] y", extra=own)
    assert graphs.rewritten(original).model.functions[0].overload == "needs_plugins"


PARSE = """
import sys
from trt_fancy_plugins import flavour
trt = flavour().module
logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
builder = trt.Builder(logger)
for path in sys.argv[1:]:
    network = flavour().new_network(builder)
    parser = trt.OnnxParser(network, logger)
    print(parser.parse_from_file(path) or parser.get_error(0))
"""


@pytest.mark.builds_plugins
def test_without_the_plugins_tensorrt_never_takes_one_overload_for_another(tmp_path):
    protos = [rewrite(two_overloads(opset), ALL).model for opset in (9, 18)]
    protos.append(plain_model(protos[1], ALL))
    paths = [graphs.save(proto, tmp_path / f"{i}.onnx") for i, proto in enumerate(protos)]
    old, new, plain = python(PARSE, *paths).stdout.splitlines()
    assert "trt_fancy_plugins.register()" in old and "trt_fancy_plugins.register()" in new
    assert plain == "True"
    registered = PARSE.replace("trt = ", "import trt_fancy_plugins as p; p.register(); trt = ")
    assert python(registered, *paths).stdout.split() == ["True"] * 3


@pytest.mark.builds_plugins
@pytest.mark.parametrize("condition", ["c = Identity(yes)", "n = Not(yes); c = Not(n)"])
def test_a_branch_that_never_runs_is_left(condition, tmp_path):
    body = f"""{condition}; y = If(c) <then_branch = t () => (T[2,4] a) {{ a = Relu(x) }},
        else_branch = e () => (T[2,4] b) {{ b = Tanh(x) }}>"""
    original = model(body, "T[2,4] x", "T[2,4] y", yes=np.bool_(True))
    done = trt_fancy.convert(original, tmp_path / "m.engine", ALL)
    assert [site.reason for site in done.rewrite.sites if not site.rewritten] == [
        "it is in a branch that never runs"
    ]
    assert done.built.plugin_layers == 1
    original.graph.initializer[0].raw_data = b"\0"
    placed = rewrite(original, ALL).model  # now the other branch has the plugin
    placed.graph.initializer[0].raw_data = b"\1"
    assert trt_fancy.convert(placed, tmp_path / "m.engine", ALL).rewrite.plugin_nodes == 2
