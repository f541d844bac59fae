import shlex
from dataclasses import replace

import numpy as np
import pytest
import yaml
from google.protobuf import text_format

import trt_fancy
from tests.support import graphs
from tests.support.commands import cli, cli_json, python
from tests.support.graphs import model
from trt_fancy import FancyError, Options
from trt_fancy.execution.portable import PortableRunner
from trt_fancy.inputs.shapes import resolve_profile
from trt_fancy.serving.batching import Batcher
from trt_fancy.serving.settings import read_settings
from trt_fancy_plugins.saved.reading import read_saved
from trt_fancy_plugins.saved.runnable import Runnable
from trt_fancy_plugins.saved.writing import write_engine


@pytest.fixture
def network(tmp_path):
    return graphs.save(graphs.small_network(), tmp_path / "net.onnx")


def config_of(folder):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    return text_format.Parse((folder / "config.pbtxt").read_text(), schema.ModelConfig())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_config_follows_the_model(network, tmp_path):
    cli("deploy", network, "-o", tmp_path / "r", "--device=cpu", "--instances=2", graphs.BATCH_FLAG)
    config = config_of(tmp_path / "r/net")
    assert (config.backend, config.max_batch_size, config.instance_group[0].count) == (
        "python",
        8,
        2,
    )
    assert (list(config.input[0].dims), list(config.output[0].dims)) == ([3, 12, 12], [16])
    assert config.HasField("dynamic_batching") and config.model_warmup


def test_a_fixed_first_dimension_is_not_batched_and_names_are_escaped(tmp_path):
    name = 'x" } backend: "evil\\\né'
    hostile = model("y = Relu(x)")
    hostile.graph.input[0].name = hostile.graph.node[0].input[0] = name
    trt_fancy.deploy(graphs.save(hostile, tmp_path / "m.onnx"), tmp_path / "r", device="cpu")
    config = config_of(tmp_path / "r/m")
    assert (config.max_batch_size, config.backend, config.input[0].name) == (0, "python", name)
    with pytest.raises(FancyError, match="cannot be a model's name"):
        trt_fancy.deploy(tmp_path / "m.onnx", tmp_path / "r", name="../up", device="cpu")


def test_deploying_again_adds_a_version_and_touches_nothing(network, tmp_path, monkeypatch):
    repository = tmp_path / "r"
    trt_fancy.deploy(network, repository, device="cpu")
    before = contents(repository)
    with pytest.raises(FancyError, match="another --name"):
        trt_fancy.deploy(
            graphs.save(model("y = Relu(x)"), tmp_path / "other.onnx"),
            repository,
            name="net",
            device="cpu",
        )
    with (
        monkeypatch.context() as patch,
        pytest.raises(FancyError, match="Nothing there was changed"),
    ):
        patch.setattr("shutil.copytree", lambda *a, **k: (tmp_path / "absent/file").touch())
        trt_fancy.deploy(network, repository, device="cpu")
    assert contents(repository) == before
    assert trt_fancy.deploy(network, repository, Options(sites="all"), device="cpu").version == 2
    assert before.items() < contents(repository).items()


@pytest.mark.compiler
@pytest.mark.builds_plugins
def test_an_engine_ships_with_its_kernels_and_packaging(network, tmp_path):
    trt_fancy.convert(network, tmp_path / "net.engine", Options("fp16", "all", graphs.BATCHES))
    report = cli_json("deploy", tmp_path / "net.engine", "-o", tmp_path / "r", "--arch=sm_80,9.0")
    images = read_saved(tmp_path / "r/net/1/model.engine").images
    assert report["kernels"] == sum(name.endswith(".sm_90") for name in images) == 4
    assert config_of(tmp_path / "r/net").max_batch_size == 8
    assert (
        "only on the GPU"
        in cli(
            "deploy", tmp_path / "net.engine", "-o", tmp_path / "r", "--device=cpu", code=2
        ).stderr
    )

    deployment, service = yaml.safe_load_all((tmp_path / "r/kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert (
        service["spec"]["selector"]
        == deployment["spec"]["selector"]["matchLabels"]
        == pod["metadata"]["labels"]
    )
    ports = {port["name"] for port in container["ports"]}
    assert {port["targetPort"] for port in service["spec"]["ports"]} == ports
    assert {
        container[f"{kind}Probe"]["httpGet"]["port"]
        for kind in ("startup", "readiness", "liveness")
    } <= ports
    lines = [
        shlex.split(line)
        for line in (tmp_path / "r/Dockerfile").read_text().splitlines()
        if line[0] != "#"
    ]
    assert [line[0] for line in lines] == ["ARG", "FROM", "RUN", "COPY", "EXPOSE", "ENTRYPOINT"]
    assert (
        any(word.startswith("tensorrt") and "==" in word for word in lines[2])
        and "pycuda" not in lines[2]
    )


class Counting(PortableRunner):
    def __init__(self, proto, shapes):
        super().__init__(proto, resolve_profile(proto, shapes))
        self.rows = []

    def _infer(self, feeds):
        self.rows.append(len(feeds["x"]))
        return super()._infer(feeds)


def test_a_batch_is_one_inference_and_a_bad_request_fails_alone():
    runner = Counting(
        model("y = Gather(table, x)", "int64[N,L] x", "T[N,L] y", table=[0, 10, 20]),
        {"x": [(1, 1), (1, 2), (6, 3)]},
    )
    batcher = Batcher(runner, 6, padded=True)
    requests = [
        {"x": np.array(rows)} for rows in ([[1, 2]], [[0] * 4], [[2, 0], [1, 1]], [[0.5, 1]])
    ]
    first, too_long, third, wrong_type = batcher.answer(requests)
    assert (first["y"].tolist(), third["y"].tolist(), runner.rows) == (
        [[10, 20]],
        [[20, 0], [10, 10]],
        [4],
    )
    assert "1x1 to 6x3" in str(too_long) and "int64 cannot" in str(wrong_type)
    good, out_of_range = batcher.answer([requests[0], {"x": np.array([[7, 7]])}])
    assert good["y"].tolist() == [[10, 20]] and isinstance(out_of_range, FancyError)


@pytest.mark.parametrize(("axis", "independent"), [(1, True), (0, False)])
def test_rows_that_affect_each_other_are_never_mixed(axis, independent):
    proto = model(f"y = Softmax <axis = {axis}> (x)", "T[N,4] x", "T[N,4] y")
    batcher = Batcher(Counting(proto, {"x": [(1, 4), (1, 4), (8, 4)]}), 8, padded=True)
    assert batcher.warm_up("fp32") == independent
    requests = [{"x": graphs.noise(3, 4, seed=seed).astype("f")} for seed in range(2)]
    for request, answer in zip(requests, batcher.answer(requests), strict=True):
        np.testing.assert_allclose(answer["y"], graphs.run(proto, request)[0], rtol=1e-6)


def test_a_threshold_across_rows_is_noticed():
    proto = model(
        "m = ReduceMax(x, axes); g = Greater(m, ten); y = Where(g, ten, x)",
        "T[N,4] x",
        "T[N,4] y",
        axes=graphs.ints(0),
        ten=10,
    )
    assert not Batcher(Counting(proto, {"x": [(1, 4), (1, 4), (8, 4)]}), 8, padded=False).warm_up(
        "fp32"
    )


def test_batching_is_off_for_unrelated_dimensions_and_on_request(network, tmp_path):
    proto = model("t = Transpose(z); y = MatMul(x, t)", "T[N,4] x, T[M,4] z", "T[N,M] y")
    assert not trt_fancy.deploy(
        graphs.save(proto, tmp_path / "m.onnx"), tmp_path / "r", device="cpu"
    ).max_batch_size
    assert not cli_json("deploy", network, "-o", tmp_path / "r", "--device=cpu", "--no-batching")[
        "max_batch_size"
    ]


def test_a_new_version_may_widen_the_shapes_but_not_narrow_them(tmp_path):
    source = graphs.save(model("y = Relu(x)", "T[N,L] x", "T[N,L] y"), tmp_path / "m.onnx")

    def deploy(longest):
        return trt_fancy.deploy(
            source,
            tmp_path / "r",
            Options(shapes={"x": [(1, 1), (1, 2), (4, longest)]}),
            device="cpu",
        )

    assert [deploy(16).version, deploy(64).version] == [1, 2]
    with pytest.raises(FancyError, match="another --name"):
        deploy(32)


@pytest.mark.parametrize(
    "body",
    [
        "m = ReduceMean(x, first); t = Mul(m, tiny); y = Add(x, t)",
        "y = Slice(x, last, far, first, last)",
        "s = Shape <end = 1> (x); n = Cast <to = 1> (s); y = Div(x, n)",
        "s = Shape(x); t = Transpose(x); y = Reshape(t, s)",
    ],
)
def test_the_probe_sees_slight_leaks_and_moved_rows(body):
    ends = {"first": graphs.ints(0), "last": graphs.ints(-1), "far": graphs.ints(-99)}
    proto = model(body, "T[N,4] x", "T[N,4] y", tiny=1e-6, **ends)
    assert not Batcher(Counting(proto, {"x": [(1, 4), (1, 4), (8, 4)]}), 8, False).warm_up("fp16")


def test_the_probe_does_not_take_rounding_for_interaction():
    class Rounding(Counting):
        def _infer(self, feeds):
            y = super()._infer(feeds)["y"]
            return {"y": y * (1 + 1e-4 * len(y)) + 1e-7 * np.arange(len(y))[:, None]}

    proto = model("s = Sub(x, far); y = Sigmoid(s)", "T[N,4] x", "T[N,4] y", far=14)
    assert Batcher(Rounding(proto, {"x": [(1, 4), (1, 4), (8, 4)]}), 8, False).warm_up("fp32")


@pytest.mark.tensorrt
def test_a_new_version_may_fix_an_output_size_that_was_open(network, tmp_path):
    options, folder = Options(sites="none", shapes={"x": (2, 3, 12, 12)}), tmp_path / "r/net"
    trt_fancy.deploy(network, tmp_path / "r", options, check=False)
    old = read_settings(folder / "1")
    outputs = old.interface.outputs
    opened = {name: replace(info, shape=(None, *info.sizes[1:])) for name, info in outputs.items()}
    assert opened != outputs
    replace(old, interface=replace(old.interface, outputs=opened)).save(folder / "1")
    assert trt_fancy.deploy(network, tmp_path / "r", options, check=False).version == 2
    assert read_settings(folder / "2").interface.outputs == opened


def test_widening_reaches_the_config_and_keeps_edits(tmp_path):
    source = graphs.save(model("y = Relu(x)", "T[N,L] x", "T[N,L] y"), tmp_path / "m.onnx")
    narrow, wide = (Options(shapes={"x": [(1, 4), (1, 4), top]}) for top in ((4, 4), (16, 9)))
    path = trt_fancy.deploy(source, tmp_path / "r", narrow, device="cpu").folder.parent
    config = path / "config.pbtxt"
    config.write_text(config.read_text().replace("count: 1", "count: 3"))
    assert trt_fancy.deploy(source, tmp_path / "r", wide, device="cpu").max_batch_size == 16
    config = config_of(path)
    assert (config.max_batch_size, config.instance_group[0].count) == (16, 3)
    assert list(config.input[0].dims) == list(config.output[0].dims) == [-1]


def test_different_names_of_files_never_give_one_model(network, tmp_path):
    stems = [
        "模型",
        "голос",
        "my model",
        "my_model",
        "my+model",
        "_my_model",
        "a" * 101,
        "a" * 102,
        "\xe9",
    ]
    names = []
    for stem in [*stems, "模型", "e\u0301"]:
        (source := tmp_path / f"{stem}.onnx").write_bytes(network.read_bytes())
        done = trt_fancy.deploy(source, tmp_path / "r", device="cpu", check=False)
        names.append(done.name)
        assert ("give --name my_model." in " ".join(done.notes)) == (stem in stems[4:6])
    assert len(set(names)) == len(stems) and names[-2:] == [names[0], names[len(stems) - 1]]
    assert names[3] == "my_model" and names[2].startswith("my_model-")


def test_a_users_own_partial_folders_stay(network, tmp_path):
    trt_fancy.deploy(network, tmp_path / "r", device="cpu", name="m")
    own = [
        tmp_path / "r" / name for name in (".sync.partial", ".m.20261231.partial", "m/.2.partial")
    ]
    for folder in own:
        folder.mkdir()
    trt_fancy.deploy(network, tmp_path / "r", device="cpu", name="m")
    assert all(folder.exists() for folder in own)


def test_a_killed_deploy_leaves_nothing_that_the_next_does_not_clear(network, tmp_path):
    script = """import os, shutil, sys, trt_fancy
shutil.copytree = lambda *a, **k: os.kill(os.getpid(), 9)
trt_fancy.deploy(*sys.argv[1:], device="cpu")"""
    for version in (1, 2):
        python(script, network, tmp_path / "r", code=-9)
        assert list(tmp_path.rglob("*.partial"))
        assert trt_fancy.deploy(network, tmp_path / "r", device="cpu").version == version
        assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.builds_plugins)])
def test_a_model_that_the_device_cannot_load_is_refused(tmp_path, device):
    source = graphs.save(model("y = local.Mystery(x)"), tmp_path / "m.onnx")
    with pytest.raises(FancyError, match="Mystery"):
        trt_fancy.deploy(source, tmp_path / "r", device=device)
    assert not (tmp_path / "r").exists()


@pytest.mark.builds_plugins
def test_a_shape_input_needs_its_range_for_the_gpu(tmp_path):
    proto = model("y = Expand(x, size)", "T[1] x, int64[2] size", "T[?,?] y")
    source = graphs.save(proto, tmp_path / "m.onnx")
    with pytest.raises(FancyError, match="values of input 'size' decide a shape"):
        trt_fancy.deploy(source, tmp_path / "r")
    assert not (tmp_path / "r").exists()
    assert trt_fancy.deploy(source, tmp_path / "r", Options(shapes={"size": (2, 3)})).version == 1


@pytest.mark.builds_plugins
def test_an_input_that_is_an_output_needs_the_python_backend(tmp_path):
    trt_fancy.convert(model("y = Tanh(x)", "T[2] x", "T[2] y, T[2] x"), tmp_path / "m.engine")
    with pytest.raises(FancyError, match="'x' is an input and an output"):
        trt_fancy.deploy(tmp_path / "m.engine", tmp_path / "r", backend="tensorrt")
    assert "--backend" not in str(trt_fancy.deploy(tmp_path / "m.engine", tmp_path / "r").notes)


@pytest.mark.builds_plugins
def test_an_engine_with_no_plugins_can_do_without_python(network, tmp_path):
    plain, fancy = tmp_path / "plain.engine", tmp_path / "fancy.engine"
    for engine, sites in ((plain, "none"), (fancy, "all")):
        trt_fancy.convert(network, engine, Options(sites=sites, shapes=graphs.BATCHES))
    assert "--backend tensorrt" in " ".join(trt_fancy.deploy(plain, tmp_path / "python").notes)
    manifest = read_saved(plain).manifest
    write_engine(
        plain, Runnable(plain.read_bytes(), replace(manifest, tensorrt="TensorRT-RTX 1.7"))
    )
    done = cli("deploy", plain, "-o", tmp_path / "r", "--backend=tensorrt", code=2)
    assert "cannot load a plan that TensorRT-RTX" in done.stderr and not (tmp_path / "r").exists()
    write_engine(plain, Runnable(plain.read_bytes(), replace(manifest, tensorrt="TensorRT 10.9.0")))
    report = cli_json("deploy", plain, "-o", tmp_path / "r", "--backend=tensorrt")
    assert "has not been run" in " ".join(report["notes"])
    config = config_of(tmp_path / "r/plain")
    assert (config.backend, config.platform, config.max_batch_size) == (
        "tensorrt",
        "tensorrt_plan",
        8,
    )
    assert (tmp_path / "r/plain/1/model.plan").read_bytes() == plain.read_bytes()
    assert not list((tmp_path / "r").rglob("*.py"))
    assert "pip" not in (tmp_path / "r/Dockerfile").read_text()
    for source, message in ((fancy, "has plugins"), (network, "serves an engine")):
        with pytest.raises(FancyError, match=message):
            trt_fancy.deploy(source, tmp_path / "r", backend="tensorrt")
    with pytest.raises(FancyError, match="another --name"):
        trt_fancy.deploy(plain, tmp_path / "r")


@pytest.mark.builds_plugins
def test_arch_does_not_hide_which_gpus_an_engine_is_for(network, tmp_path):
    engine = tmp_path / "net.engine"
    done = trt_fancy.convert(network, engine, Options(sites="none", shapes=graphs.BATCHES))
    notes = cli_json("deploy", engine, "-o", tmp_path / "r", "--arch=75")["notes"]
    assert done.manifest.gpus and f"is for {done.manifest.gpus}." in " ".join(notes)


@pytest.mark.builds_plugins
def test_the_dockerfile_pins_the_tensorrt_that_built_the_engine(network, tmp_path):
    engine = tmp_path / "net.engine"
    manifest = trt_fancy.convert(
        network, engine, Options(sites="none", shapes=graphs.BATCHES)
    ).manifest

    def built_by(release):
        write_engine(engine, Runnable(engine.read_bytes(), replace(manifest, tensorrt=release)))

    built_by("TensorRT 10.9.0.34")
    notes = trt_fancy.deploy(engine, tmp_path / "plain", backend="tensorrt").notes
    assert "Dockerfile installs" not in " ".join(notes)
    trt_fancy.deploy(engine, tmp_path / "r")
    assert " tensorrt==10.9.0.34" in (tmp_path / "r/Dockerfile").read_text()
    built_by("TensorRT 11.1.0.2")
    notes = " ".join(trt_fancy.deploy(engine, tmp_path / "r").notes)
    assert "installs tensorrt==10.9.0.34, and this engine needs tensorrt==11.1.0.2" in notes


def test_a_server_for_the_gpu_needs_no_onnx():
    script = """
import sys, unittest.mock
sys.modules.update(dict.fromkeys(["onnx", "onnx_graphsurgeon", "onnxruntime", "polygraphy", "rich"]))
sys.modules["triton_python_backend_utils"] = unittest.mock.MagicMock()
from trt_fancy.serving.backend import ServedModel
print(ServedModel.__name__)
"""
    assert python(script).stdout == "ServedModel\n"


@pytest.mark.rtx
def test_an_onnx_model_is_built_by_deploy_and_not_by_the_server(network, tmp_path):
    done = trt_fancy.deploy(
        network, tmp_path / "r", Options(builder=trt_fancy.Builder(opt_level=1))
    )
    saved = read_saved(done.folder / "model.engine")
    assert saved.manifest.builder["opt_level"] == 1 and done.max_batch_size == 8
    assert not list(done.folder.glob("*.onnx"))
