"""Function bodies, hand-placed plugin nodes, and imported FusedBiasAct nodes."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.support import graphs
from tests.support.graphs import imported, model, noise
from trt_fancy import FancyError, Op, make_node, rewrite
from trt_fancy.comparison.sweep import parameter_sets, variants
from trt_fancy_plugins.formulas.table import BUILT_IN


def check_body(op, *inputs, opset=18):
    placed = rewrite(graphs.with_plugin(op, *inputs, opset=opset)).model
    onnx.checker.check_model(placed, full_check=True)
    (got,) = graphs.run(placed, {f"in{i}": array for i, array in enumerate(inputs)})
    tolerance = 2e-6 if got.dtype == np.float32 else 1e-3
    np.testing.assert_allclose(
        got, op.reference(*inputs), rtol=tolerance, atol=tolerance, err_msg=str(op)
    )


@pytest.mark.parametrize("opset", [7, 9, 18])
@pytest.mark.parametrize("row", BUILT_IN, ids=lambda row: row.name)
def test_every_body_equals_its_reference(row, opset):
    if row.name == "gelu" and opset == 7:
        with pytest.raises(FancyError, match="opset 9"):
            check_body(Op("gelu"), np.ones(3, np.float32), opset=7)
        return
    x = np.concatenate([np.linspace(-9, 9, 144), [0.5, 1, 2]]).astype(np.float32)
    for order, saved in variants(row):
        for params in parameter_sets(row, saved):
            grad = {"grad": np.ones_like(x)} if order else {}
            op = Op(row.name, params, tuple(grad), order=order, saved=saved)
            given = row.reference(x, **params).astype(np.float32) if saved == "output" else x
            check_body(op, given, *grad.values(), opset=opset)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("opset", [11, 18])
def test_every_term(opset, dtype):
    operands = ("mean", "variance", "gamma", "beta", "scale", "bias", "addend", "gate", "offset")
    numbers = {"pre_gain": 0.5, "addend_gain": -2, "gain": 1.5, "clamp_min": -3, "clamp_max": 4}
    op = Op(
        "snake", {"c": 0.5}, operands, tensor_params=("a",), axes=(1, -1), epsilon=1e-3, **numbers
    )
    per_axis = [(noise(4, 5, seed=i) ** 2 / 4 + 0.5).astype(np.float32) for i in range(7)]
    full = [noise(*shape).astype(dtype) for shape in [(2, 4, 3, 5), (3, 1), (2, 4, 3, 5), (5,)]]
    check_body(op, full[0], *per_axis[:6], *full[1:], per_axis[6], opset=opset)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "gleu"}, "Unknown activation 'gleu'"),
        ({"alpah": 0.1}, "no parameter 'alpah'"),
        ({"gain": "two"}, "'gain' must be a number"),
        ({"axes": [4]}, "Axis 4 is out of range"),
        ({"axes": [2]}, "length 4 on axis 2"),
        ({"axes": [1, 2]}, "has rank 1"),
        ({"operands": "bias,gate"}, "needs one output, and these inputs"),
        ({"order": 2}, "takes the operand 'grad'"),
        ({"format": 2}, "format 2.*Upgrade"),
        ({"plugin_version": "2"}, "Upgrade"),
    ],
)
def test_a_wrong_plugin_node_is_named(change, message):
    original = model("y = Identity(x)", b=noise(4))
    node = make_node(Op("elu", operands=("bias",), axes=(1,)), ["x", "b"], "y", "culprit")
    graphs.walk.drop_named(node.attribute, set(change))
    node.attribute.extend(helper.make_attribute(*item) for item in change.items())
    original.graph.node[0].CopyFrom(node)
    with pytest.raises(FancyError, match=f"'culprit'.*{message}"):
        rewrite(original)


@pytest.mark.parametrize("grad", [0, 1, 2])
@pytest.mark.parametrize("act", range(10))
def test_imported_nodes_agree_with_torch(act, grad):
    torch = pytest.importorskip("torch")
    F = torch.nn.functional
    functions = [
        lambda z: z,
        lambda z: z,
        F.relu,
        lambda z: F.leaky_relu(z, 0.2),
        torch.tanh,
        torch.sigmoid,
        F.elu,
        F.selu,
        F.softplus,
        F.silu,
    ]
    x, b = noise(2, 4, 3, 5), noise(4)[:, None, None]
    z = torch.tensor(noise(2, 4, 3, 5, seed=1) if grad else x + b, requires_grad=True)
    y = value = 1.5 * functions[act](z)
    for _ in range(grad):
        (value,) = torch.autograd.grad((value + 0 * z * z).sum(), z, create_graph=True)
    expected = value.detach().numpy() * (x + b if grad else 1)
    ref = (z if act == 9 else y).detach().numpy() if grad else np.zeros(0)
    result = rewrite(imported(ref=ref.shape, act=act, grad=grad, alpha=0.2, gain=1.5))
    assert result.plugin_nodes == 1
    (got,) = graphs.run(result.model, {"x": x.astype("f"), "ref": ref.astype("f")})
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=2e-6)


def test_an_imported_node_may_have_no_bias():
    assert graphs.ops(rewrite(imported(b=(0,), act=2, axis=9))) == [Op("relu")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"axis": 4}, "Axis 4 is out of range"),
        ({"b": (4, 1)}, "b has rank 2"),
        ({"b": (3,)}, "length 3 on axis 1"),
        ({"grad": 1}, "ref is missing"),
        ({"ref": (2, 4, 3, 5)}, "ref must be empty"),
        ({"grad": 1, "ref": (2, 4, 3, 1)}, "ref has shape"),
        ({"act": 10}, "act is 10"),
        ({"grad": 3}, "grad is 3"),
        ({"gain": "x"}, "gain must be"),
        ({"clip": 3.0}, "does not know its attribute 'clip'"),
        ({"grad": 1, "ref": (2, 4, 3, 5), "clamp": 3.0}, "cannot take clamp"),
    ],
)
def test_a_wrong_imported_node_is_named(arguments, message):
    with pytest.raises(FancyError, match=f"'culprit'.*{message}"):
        rewrite(imported(**arguments))


@pytest.mark.parametrize("opset", [7, 8, 9, 10])
def test_a_batch_norm_of_unknown_rank_at_old_opsets(opset):
    body = "s = Shape(x); r = Reshape(x, s); y = BatchNormalization(r, gamma, beta, mean, var)"
    original = model(body, "T[2,4,N] x", "T[2,4,N] y", opset, **graphs.statistics())
    assert graphs.rewritten(original).plugin_nodes == 1


@pytest.mark.parametrize(
    ("clamp", "expected"), [(256.0, [256, -200]), (0.0, [0, 0]), (-1.0, [1000, -200])]
)
@pytest.mark.parametrize("references", [1, 2])
def test_an_imported_node_clamps(clamp, expected, references):
    original = imported(b=(0,), act=3, alpha=0.2, clamp=clamp, T=1)
    original.graph.node[0].input.extend(["ref"] * (references - 1))
    x = np.resize(np.float32([1000, -1000]), (2, 4, 3, 5))
    (got,) = graphs.run(rewrite(original).model, {"x": x, "ref": np.zeros(0, "f")})
    np.testing.assert_allclose(got, np.resize(expected, x.shape))


@pytest.mark.parametrize(("act", "saved"), [(4, "yref"), (9, "ref")])
def test_an_imported_gradient_picks_its_reference(act, saved):
    original = imported(ref=(2, 4, 3, 5), act=act, grad=1)
    original.graph.input.add().CopyFrom(original.graph.input[1])
    original.graph.input[2].name = "yref"
    original.graph.node[0].input.append("yref")
    assert rewrite(original).model.graph.node[0].input[0] == saved
