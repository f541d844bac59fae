"""Bad input gets exit code 2, one message with the fix, and no traceback."""

import pickle
import random
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper

import trt_fancy
from tests.support import graphs
from tests.support.commands import cli, python
from tests.support.graphs import CONTROL_FLOW, FUNCTIONS, model, noise
from trt_fancy import FancyError, Options
from trt_fancy.graph import weights
from trt_fancy.graph.files import validate
from trt_fancy_plugins import flavour
from trt_fancy_plugins.gpu import driver

GOOD = graphs.small_network()


def refused(*arguments, code=2, **keywords):
    done = cli(*arguments, code=code, **keywords)
    assert not done.stdout and done.stderr.count("\n") == 1
    return done.stderr


def with_nodes(*nodes):
    broken = model("y = Relu(x)")
    del broken.graph.node[:]
    broken.graph.node.extend(nodes)
    return broken.SerializeToString()


def with_data_in(location):
    broken = model("y = Add(x, b)", b=noise(5))
    weights.point_at(broken.graph.initializer[0], location, 0, 20)
    return broken.SerializeToString()


RECURSIVE = '<domain: "local", opset_import: ["local" : 1]> F (a) => (b) { b = local.F(a) }'
FILES = {
    "is empty": b"",
    "truncated": GOOD.SerializeToString()[:999],
    "not an ONNX model": b"hello, world\n",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "PyTorch checkpoint": pickle.dumps({"weights": 1}),
    "zip archive": b"PK\x03\x04archive/data.pkl",
    "a TensorRT engine": b"ftrt" + bytes(99),
    "cycle": with_nodes(
        helper.make_node("Add", ["x", "z"], ["y"]), helper.make_node("Relu", ["y"], ["z"])
    ),
    "which nothing makes": with_nodes(helper.make_node("Relu", ["lost"], ["y"])),
    "not valid ONNX": with_nodes(helper.make_node("Relu", ["x", "x"], ["y"])),
    "is missing": with_data_in("weights.bin"),
    "outside the model's folder": with_data_in("../outside.bin"),
    "version_converter": model("y = Relu(x)", opset=6).SerializeToString(),
    "calls itself": model("y = local.F(x)", extra=RECURSIVE).SerializeToString(),
}


@pytest.mark.parametrize("message", FILES)
def test_a_bad_model_file(tmp_path, message):
    (tmp_path / "in").mkdir()
    (tmp_path / "outside.bin").write_bytes(bytes(20))
    (tmp_path / "in/m.onnx").write_bytes(FILES[message])
    assert message in refused("rewrite", tmp_path / "in/m.onnx", "-o", tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()


@pytest.fixture
def good(tmp_path):
    return graphs.save(GOOD, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--shape x:1x3x12x12"),
        (["--shape=image:1x3x12x12"], "no input 'image'. Its inputs: 'x'"),
        (["--shape=x:1x3x12"], "rank 4"),
        (["--shape=x:1x4x12x12"], "does not fit"),
        (["--shape=x:4x3x12x12,2x3x12x12,1x3x12x12"], "min <= opt <= max"),
        (["--shape=x:-1x3x12x12"], "Cannot read the shape"),
        (["--fp16", "--precision=bf16"], "contradicts"),
        (["--activations=nowhere.py"], "Cannot load activations"),
    ],
)
def test_bad_flags(good, flags, message):
    assert message in refused("convert", good, "-o", good.with_suffix(".engine"), *flags)


@pytest.mark.parametrize("command", ["rewrite", "convert", "run"])
def test_the_input_is_never_overwritten(good, command):
    alias = good.with_name("alias.onnx")
    alias.symlink_to(good)
    assert "also an input" in refused(command, good, "-o", alias, graphs.BATCH_FLAG)
    assert onnx.load(good) == GOOD


def test_a_missing_file_and_a_folder(tmp_path):
    assert "No such file" in refused("inspect", tmp_path / "absent.onnx")
    assert "Is a directory" in refused("inspect", tmp_path)


@pytest.mark.builds_plugins
def test_bad_engines(good):
    engine = good.with_suffix(".engine")
    plan = trt_fancy.convert(good, engine, Options(shapes=graphs.BATCHES)).built.plan
    engine.write_bytes(plan[:-1] + bytes([plan[-1] ^ 1]))
    assert "damaged" in refused("run", engine)
    engine.write_bytes(b"junk" * 99)
    assert "not a TensorRT engine" in refused("run", engine)
    engine.write_bytes(plan)
    description = engine.with_suffix(".engine.json")
    description.write_text(description.read_text().replace(flavour().label, "TensorRT 8.6.1.6"))
    assert "built by TensorRT 8.6.1.6" in refused("run", engine)


def test_without_a_gpu_running_exits_with_3(good):
    if not driver.why_no_gpu():
        pytest.skip("this machine has a GPU")
    for command in ("run", "bench"):
        assert "GPU" in refused(command, good, graphs.BATCH_FLAG, code=3)


def test_npz_files_never_unpickle(good, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.array([{}], object))
    assert "never unpickled" in refused("compare", good, "--inputs", tmp_path / "in.npz")
    (tmp_path / "in.npz").write_bytes(pickle.dumps({"x": 1}))
    assert "neither a numpy file" in refused("compare", good, "--inputs", tmp_path / "in.npz")
    zipfile.ZipFile(tmp_path / "in.npz", "w").close()
    assert "'x' is missing" in refused("compare", good, "--inputs", tmp_path / "in.npz")


def test_a_function_bomb_is_refused_under_a_memory_cap(tmp_path):
    header = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
    functions = [f"{header} F0 (a) => (b) {{ b = Relu(a) }}"]
    for level in range(1, 12):
        calls = " ".join(f"v{i + 1} = local.F{level - 1}(v{i})" for i in range(10))
        functions.append(f"{header} F{level} (v0) => (v10) {{ {calls} }}")
    bomb = graphs.save(model("y = local.F11(x)", extra="\n".join(functions)), tmp_path / "m.onnx")
    assert "1,000,000 nodes" in refused("inspect", bomb, ulimit=f"-d {3 << 20}")


def test_limits_on_nodes_and_nesting(monkeypatch):
    body = "y0 = Neg(x)"
    for depth in range(18):
        body = f"y{depth + 1} = If(c) <then_branch = t () => (T[2] y{depth}) {{ {body} }}, else_branch = e () => (T[2] z{depth}) {{ z{depth} = Neg(x) }}>"
    with pytest.raises(FancyError, match="deeper than 16"):
        trt_fancy.rewrite(model(body, "T[2] x, bool c", "T[2] y18"))
    monkeypatch.setattr(validate, "MAX_NODES", 5)
    with pytest.raises(FancyError, match="over 5 nodes"):
        trt_fancy.rewrite(GOOD)


def test_fuzzed_models_are_rewritten_or_refused(tmp_path):
    from tests.families.pointwise.test_spellings import GELU_TANH, build

    seeds = [
        build(GELU_TANH),
        model(
            "n = BatchNormalization(x, gamma, beta, mean, var); y = local.Outer(n, b)",
            extra=FUNCTIONS,
            b=1,
            **graphs.statistics(),
        ),
        model(CONTROL_FLOW["If"], "T[3,5] x, bool c", "T[3,5] y", b=1),
    ]
    seeds.append(trt_fancy.rewrite(seeds[1], graphs.ALL).model)
    rng, outcomes = random.Random(0), set()
    for index in range(2000):
        data = bytearray(seeds[index % len(seeds)].SerializeToString())
        for _ in range(rng.randint(1, 2)):
            data[rng.randrange(len(data))] = rng.choice(
                [0, 1, 2, 7, 10, 120, 121, 255, rng.randrange(256)]
            )
        (tmp_path / "m.onnx").write_bytes(data)
        try:
            trt_fancy.rewrite(tmp_path / "m.onnx", Options(rng.choice(["fp32", "fp16"]), "all"))
            outcomes.add("rewritten")
        except FancyError:
            outcomes.add("refused")
    assert outcomes == {"rewritten", "refused"}


def test_names_from_a_model_stay_text_in_the_terminal(tmp_path):
    hostile = model("y = Relu(x)")
    hostile.graph.node[0].name = "[/bold]\x1b[2J"
    assert r"[/bold]\x1b[2J" in cli("inspect", graphs.save(hostile, tmp_path / "m.onnx")).stdout


def test_light_commands_load_neither_tensorrt_nor_cuda(good):
    script = """
import sys
from trt_fancy.cli.commands import app
for arguments in (["--help"], ["rewrite", sys.argv[1], "-o", sys.argv[1] + "2", "--fp16"]):
    app(arguments, standalone_mode=False)
    assert arguments != ["--help"] or "onnx" not in sys.modules
print([name for name in sys.modules if name.split(".")[0] in ("tensorrt", "tensorrt_rtx", "cuda", "pycuda")])
"""
    assert python(script, good).stdout.endswith("[]\n")


@pytest.mark.parametrize(
    "odd",
    [
        model("y = Identity(x)", "string[2] x", "string[2] y"),
        model("y = SequenceConstruct(x)", "T[2] x", "seq(float[2]) y"),
    ],
)
def test_strings_and_sequences(tmp_path, odd):
    assert "not a tensor of numbers" in refused("compare", graphs.save(odd, tmp_path / "m.onnx"))


def test_a_users_script_can_neither_exit_print_nor_be_overwritten(good, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("raise SystemExit(0)")
    assert "SystemExit" in refused("compare", good, "--inputs", script)
    script.write_text("print('hello')")
    assert cli("inspect", good, "--activations", script, "--json").stdout.startswith("{")
    assert (
        "also an input"
        in cli("rewrite", good, "-o", script, "--activations", script, code=2).stderr
    )
