"""Real engines with plugin layers. TensorRT-RTX builds them without a GPU."""

import json

import numpy as np
import onnx
import pytest

import trt_fancy
from tests.support import graphs
from tests.support.commands import ROOT, cli, cli_json, python
from tests.support.graphs import imported, model, noise
from trt_fancy import FancyError, Op, Options, rewrite
from trt_fancy.engine.build import build_engine
from trt_fancy.engine.network import for_parser
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy_plugins import MachineError, flavour
from trt_fancy_plugins.io.tensors import PRECISIONS, numpy_type
from trt_fancy_plugins.trt.flavour import Flavour

pytestmark = pytest.mark.builds_plugins

OPS = {
    "FancyActivation": Op("gelu"),
    "FusedBiasAct": Op("prelu", {}, ("bias", "gate"), ("alpha",), (1,), gain=2, clamp_max=3),
    "FancyBatchNorm": Op("relu", operands=("mean", "variance"), axes=(1,)),
    "FusedBiasActGrad": Op("tanh", operands=("grad",), order=2, saved="output"),
}


def build(proto, shapes=None):
    return build_engine(proto, resolve_profile(proto, shapes))


@pytest.mark.parametrize("dtype", PRECISIONS.values())
@pytest.mark.parametrize("name", OPS)
def test_each_plugin_in_each_type(name, dtype):
    op = OPS[name]
    inputs = [
        np.ones(8, "f") if op.is_per_axis(i) else np.ones((2, 8, 3, 3), numpy_type(dtype))
        for i in range(len(op.input_names))
    ]
    built = build(rewrite(graphs.with_plugin(op, *inputs)).model)
    assert (built.plugin_layers, built.layer_types) == (1, {dtype: 1})
    assert name.encode() in built.plan and op.activation.encode() in built.plan


@pytest.mark.parametrize("op", [Op("relu"), Op("clip", {"lo": -3})])
def test_int8(op):
    assert (
        build(rewrite(graphs.with_plugin(op, np.ones((2, 32, 3, 3), np.int8))).model).plugin_layers
        == 1
    )


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("sites", ["all", "none"])
def test_convert(tmp_path, precision, sites):
    source = graphs.save(graphs.small_network(), tmp_path / "a model é.onnx")
    report = cli_json(
        "convert",
        source,
        "-o",
        tmp_path / "m.engine",
        "--precision",
        precision,
        "--sites",
        sites,
        graphs.BATCH_FLAG,
    )
    assert report["plugin_layers"] == (3 if sites == "all" else 0)
    assert max(report["layer_types"], key=report["layer_types"].get) == PRECISIONS[precision]
    assert (tmp_path / "m.engine").read_bytes()[1:4] == b"trt"
    described = json.loads((tmp_path / "m.engine.json").read_text())
    assert described["interface"]["outputs"] == {"y": {"dtype": "float32", "shape": [None, 16]}}


def test_broadcasting_between_dynamic_inputs():
    original = model(
        "z = Add(x, n); s = Add(z, k); y = Relu(s)", "T[A,4,B] x, T[C,1,D] n", "T[?,4,?] y", k=1
    )
    ranges = {"x": [(1, 4, 1), (2, 4, 3), (4, 4, 9)], "n": [(1, 1, 1), (2, 1, 3), (4, 1, 9)]}
    assert build(rewrite(original, graphs.ALL).model, ranges).outputs["y"].shape == (None, 4, None)


@pytest.mark.parametrize("kind", ["If", "Loop"])
def test_sites_in_subgraphs(kind, tmp_path):
    """TensorRT-RTX refuses the Scan even without plugins."""
    original = graphs.control_flow(kind)
    assert trt_fancy.convert(original, tmp_path / "m.engine", graphs.ALL).built.plugin_layers == 2


def test_an_imported_node_converts_by_default(tmp_path):
    with pytest.raises(FancyError, match="culprit"):
        trt_fancy.convert(imported(act=3), tmp_path / "m.engine", Options(sites="none"))
    assert trt_fancy.convert(imported(act=3), tmp_path / "m.engine").built.plugin_layers == 1


def test_an_input_that_is_also_an_output(tmp_path):
    model = graphs.model("y = Add(x, state)", "T[N,4] x, T[N,4] state", "T[N,4] y, T[N,4] state")
    done = trt_fancy.convert(model, tmp_path / "m.engine", Options(dims={"N": (1, 2, 4)}))
    interface = done.manifest.interface
    assert (list(interface.inputs), list(interface.outputs)) == (["x", "state"], ["y", "state"])


def test_a_loop_whose_condition_is_an_input(tmp_path):
    body = "b (int64 i, bool c, T[2,4] s) => (bool d, T[2,4] t) { d = Identity(c); t = Tanh(s) }"
    trips = graphs.ints(3).reshape(())
    model = graphs.model(
        f"y = Loop(n, go, x) <body = {body}>", "T[2,4] x, bool go", "T[2,4] y", n=trips
    )
    assert list(trt_fancy.convert(model, tmp_path / "m.engine").manifest.interface.inputs) == [
        "x",
        "go",
    ]


def test_a_loop_whose_body_reads_a_condition_that_was_left_out(tmp_path):
    body = "b (int64 i, bool c, T[2,4] s) => (bool d, T[2,4] t) { d = Identity(c); t = Tanh(s) }"
    model = graphs.model(f"y = Loop(n, , x) <body = {body}>", "T[2,4] x", "T[2,4] y", n=np.int64(3))
    assert trt_fancy.convert(model, tmp_path / "m.engine").built.plan
    graphs.assert_same(model, for_parser(model, resolve_profile(model, None)))


def test_elus_beside_an_lstm():
    body = """h = LSTM <hidden_size = 4> (x, w, w); a = Elu <alpha = 0.5> (h); b = MatMul(a, k);
    y = Elu(b)"""
    weights = {"w": graphs.noise(1, 16, 4), "k": graphs.noise(4, 4)}
    model = graphs.model(body, "T[5,2,4] x", "T[5,1,2,4] y", **weights)
    profile, feeds = resolve_profile(model, None), graphs.random_inputs(model)
    assert build_engine(model, profile).layers
    as_selu = graphs.run(for_parser(model, profile), feeds)[0]
    np.testing.assert_allclose(as_selu, graphs.run(model, feeds)[0], atol=1e-6)


def test_external_data(tmp_path):
    original = model("m = MatMul(x, w); y = Mish(m)", "T[2,64] x", "T[2,64] y", w=noise(64, 64))
    onnx.save(original, tmp_path / "m.onnx", save_as_external_data=True)
    assert (
        trt_fancy.convert(
            tmp_path / "m.onnx", tmp_path / "m.engine", Options("fp16", "all")
        ).built.plugin_layers
        == 1
    )


def test_an_operator_that_tensorrt_lacks_is_named(tmp_path):
    source = graphs.save(
        model("m = Mish(x); [culprit] y = Det(m)", "T[3,3] x", "float y"), tmp_path / "m.onnx"
    )
    assert (
        "Det node 'culprit'"
        in cli("convert", source, "-o", tmp_path / "m.engine", "--sites=all", code=2).stderr
    )
    assert list(tmp_path.iterdir()) == [source]


def test_failed_builds_do_not_corrupt_the_heap():
    """TensorRT deletes plugins that it never used. Python must not delete them again."""
    script = """
import gc, trt_fancy
from tests.support import graphs
from trt_fancy.engine import build
from trt_fancy.inputs.shapes import resolve_profile
build.unname_unequal_dimensions = build.fix_sizes = lambda *arguments: None
body = "v0 = Neg(x);" + "".join(f"v{i + 1} = Tanh(v{i});" for i in range(50)) + "y = Neg(v50)"
model = trt_fancy.rewrite(graphs.model(body, "T[N,N] x", "T[?,?] y"), graphs.ALL).model
for _ in range(3):
    try:
        build.build_engine(model, resolve_profile(model, {"x": (2, 3)}))
    except trt_fancy.FancyError:
        print("refused")
    gc.collect()
"""
    assert python(script).stdout == "refused\n" * 3


def test_progress_is_reported_and_ctrl_c_stops_the_build(tmp_path):
    seen = []
    trt_fancy.convert(
        graphs.small_network(1), tmp_path / "m.engine", progress=lambda *step: seen.append(step)
    )
    assert seen[0][1] == 0 and seen[-1][1] == seen[-1][2]

    def interrupt(*step):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trt_fancy.convert(graphs.small_network(1), tmp_path / "n.engine", progress=interrupt)
    assert not (tmp_path / "n.engine").exists()


def test_a_tensorrt_without_plugin_support_names_the_options(tmp_path, monkeypatch):
    monkeypatch.setattr(Flavour, "hosts_plugins", False)
    with pytest.raises(MachineError, match=r"1\.7\+.*staged.*--no-python"):
        trt_fancy.convert(graphs.small_network(1), tmp_path / "m.engine", graphs.ALL, path="engine")


def test_the_parser_is_repaired_without_writing_to_site_packages():
    if not flavour().is_rtx:
        pytest.skip("only the TensorRT-RTX wheel needs the link")
    script = """
import pathlib, sys, trt_fancy
link = pathlib.Path.symlink_to
def refuse(path, target):
    if "site-packages" in str(path):
        raise PermissionError
    link(path, target)
pathlib.Path.symlink_to = refuse
from trt_fancy.engine.build import build_engine
from trt_fancy.inputs.shapes import resolve_profile
from tests.support import graphs
model = trt_fancy.rewrite(graphs.small_network(1), graphs.ALL).model
print(build_engine(model, resolve_profile(model, None)).plugin_layers)
"""
    assert python(script).stdout == "3\n"


def test_a_users_activation_gets_its_plugin_and_parameters(tmp_path):
    source = graphs.save(
        model(
            "q = Mul(x, x); p = Add(q, b); r = Sqrt(p); s = Add(x, r); y = Div(s, two)",
            b=3.25,
            two=2,
        ),
        tmp_path / "m.onnx",
    )
    flags = ["--sites=all", "--activations", ROOT / "examples/squareplus.py"]
    assert cli_json("convert", source, "-o", tmp_path / "m.engine", *flags)["plugin_layers"] == 1
    plan = (tmp_path / "m.engine").read_bytes()
    assert b"squareplus" in plan and np.float32(3.25).tobytes() in plan
