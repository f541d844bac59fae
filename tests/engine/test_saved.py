"""The staged program's file, and the kernels beside an engine. Nothing here needs a GPU."""

import json
import re
import shutil
import zipfile

import pytest

import trt_fancy
from tests.support import graphs
from tests.support.commands import cli, cli_json, python
from trt_fancy import FancyError, Options
from trt_fancy.engine import build
from trt_fancy.execution.staged.building import build_program
from trt_fancy_plugins import MachineError, flavour
from trt_fancy_plugins.saved.archive import Archive
from trt_fancy_plugins.saved.manifest import kernel_sources
from trt_fancy_plugins.saved.reading import read_saved
from trt_fancy_plugins.trt import layers

pytestmark = pytest.mark.rtx
OPTIONS = Options("fp16", "all", graphs.BATCHES, exclude=["FancyRegion"])
NAMES = ["m.engine", "m.engine.json", "m.engine.program"]


def convert(folder, path="staged", model=None):
    model = model or graphs.small_network()
    return trt_fancy.convert(model, folder / "m.engine", OPTIONS, timed=False, path=path)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    convert(folder := tmp_path_factory.mktemp("converted"))
    return folder


@pytest.fixture
def folder(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "copy")


def listed(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_engine_is_a_plain_plan_and_the_description_names_the_program(folder):
    assert listed(folder) == NAMES
    described = json.loads((folder / "m.engine.json").read_text())
    assert described["beside"]["program"]["file"] == "m.engine.program" and not described["kernels"]
    plan = read_saved(folder / "m.engine", "engine").work
    assert plan == (folder / "m.engine").read_bytes() and b"FusedBiasAct" not in plan


def test_the_file_holds_what_was_built_and_every_kernel(folder):
    model = trt_fancy.rewrite(graphs.small_network(), OPTIONS).model
    built, saved = (
        build_program(model, OPTIONS.profile(model)).program,
        read_saved(folder / "m.engine"),
    )
    assert saved.work.sources == built.sources and saved.work.constants == built.constants
    assert [(s.inputs, s.outputs) for s in saved.work.stages] == [
        (s.inputs, s.outputs) for s in built.stages
    ]
    assert {n: tuple(t.shape) for n, t in saved.work.tensors.items()} == {
        n: t.shape for n, t in built.tensors.items()
    }
    assert {name.split(".")[0] for name in saved.images} == {source.key for source in built.sources}


def test_reading_it_needs_neither_onnx_nor_a_compiler(folder):
    script = """
import pathlib, sys
sys.modules.update(dict.fromkeys(["onnx", "onnxruntime", "trt_fancy", "pycuda", "cuda.bindings.nvrtc"]))
from trt_fancy_plugins.gpu import compiler
from trt_fancy_plugins.saved.reading import read_saved
saved, compiler.chosen_compiler = read_saved(pathlib.Path(sys.argv[1])), None
compiler.provide(saved.images)
print({compiler.kernel_image(source, 86)[:4] for source in saved.work.sources})
"""
    assert python(script, folder / "m.engine").stdout == "{b'\\x7fELF'}\n"


def test_a_program_stands_alone_and_files_may_be_renamed(folder):
    stages = read_saved(folder / "m.engine").work.stages
    for name in NAMES[:2]:
        (folder / name).rename(folder / name.replace("m.", "n.", 1))
    assert read_saved(folder / "n.engine").work.stages == stages
    (folder / NAMES[2]).rename(folder / "n.engine.program")
    assert read_saved(folder / "n.engine").work.stages == stages
    (folder / "n.engine.program").rename(folder / "alone")
    assert read_saved(folder / "alone").work.stages == stages
    assert cli_json("inspect", folder / "alone")["plugins"] == 3


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:100],
        lambda data: data[:-30],
        lambda data: flipped(data, 200),
        lambda data: flipped(data, len(data) // 2),
        lambda data: b"version https://git-lfs.github.com/spec/v1",
    ],
)
@pytest.mark.parametrize("given", [NAMES[0], NAMES[2]])
def test_a_damaged_program_is_refused_by_name(folder, damage, given):
    program = folder / "m.engine.program"
    program.write_bytes(damage(program.read_bytes()))
    with pytest.raises(
        FancyError, match=r"m\.engine\.program is (truncated or damaged|empty|a Git)"
    ):
        trt_fancy.load(folder / given)


def test_a_newer_program_is_refused_by_name(folder):
    with (folder / "m.engine.program").open("wb") as file:
        Archive({"format": 2}, {}).write(file)
    assert "m.engine.program is in format 2" in cli("run", folder / "m.engine", code=2).stderr


def test_the_program_of_another_conversion_is_refused_by_name(folder, tmp_path):
    other = convert(tmp_path, model=graphs.model("y = Mish(x)", "T[N,3,12,12] x", "T[N,3,12,12] y"))
    shutil.copy(other.program, folder)
    for command in (["inspect"], ["bench"], ["deploy", "-o", tmp_path / "r"]):
        said = cli(*command, folder / "m.engine", code=2).stderr
        assert "m.engine.program is from another conversion than m.engine" in said


def test_a_missing_program_is_not_passed_over(folder):
    (folder / "m.engine.program").unlink()
    with pytest.raises(FancyError, match=r"m\.engine\.program is missing.*--path engine"):
        trt_fancy.load(folder / "m.engine")
    assert isinstance(read_saved(folder / "m.engine", "engine").work, bytes)


def test_a_failed_write_leaves_the_earlier_files(folder, monkeypatch):
    def fill_the_disk(archive, file):
        raise OSError(28, "No space left on device")

    before = {name: (folder / name).read_bytes() for name in NAMES}
    monkeypatch.setattr(Archive, "write", fill_the_disk)
    with pytest.raises(FancyError, match=r"m\.engine\.program: No space left"):
        convert(folder, model=graphs.model("y = Mish(x)", "T[N,3,12,12] x", "T[N,3,12,12] y"))
    assert {name: (folder / name).read_bytes() for name in listed(folder)} == before


@pytest.mark.builds_plugins
def test_an_engine_with_plugins_has_its_kernels_beside_it(folder):
    done = convert(folder, "engine")
    assert listed(folder) == [*NAMES[:2], "m.engine.kernels"], "the earlier program is gone"
    keys = {source.key for source in kernel_sources(done.manifest.kernels)}
    assert {name.split(".")[0] for name in read_saved(folder / "m.engine").images} == keys
    script = """
import sys, trt_fancy_plugins
from trt_fancy_plugins.gpu import compiler
trt_fancy_plugins.register(sys.argv[1])
print(*sorted(compiler._provided))
"""
    assert python(script, folder / "m.engine").stdout.split() == sorted(keys)
    with pytest.raises(FancyError, match="has no staged program"):
        trt_fancy.load(folder / "m.engine", path="staged")


def test_a_file_of_the_users_beside_the_engine_stays(tmp_path):
    (tmp_path / "m.engine.kernels").write_text("notes")
    convert(tmp_path)
    assert (tmp_path / "m.engine.kernels").read_text() == "notes"


def test_convert_and_inspect_say_what_was_written(tmp_path):
    source = graphs.save(graphs.small_network(), tmp_path / "m.onnx")
    flags = ["--sites=all", "--exclude=FancyRegion", "--path=staged", "--no-timing"]
    flags.append(graphs.BATCH_FLAG)
    said = cli("convert", source, "-o", tmp_path / "m.engine", *flags).stdout
    assert f"Wrote {tmp_path}/m.engine.program" in said and "compute capability 8.0, 8.6" in said
    assert "The staged program m.engine.program has 4 engine(s)" in said
    report = cli_json("inspect", tmp_path / "m.engine")
    assert report["program"]["engines"] == 4 and not report["needs_python"]


def test_deploy_takes_the_program_and_adds_the_kernels_asked_for(folder):
    done = trt_fancy.deploy(folder / "m.engine", folder / "r", architectures=[75])
    assert not (done.folder / "model.engine").exists() and done.max_batch_size == 8
    with zipfile.ZipFile(done.folder / "model.program") as archive:
        assert sum(name.endswith(".sm_75") for name in archive.namelist()) == done.kernels == 3
    assert (
        read_saved(done.folder / "model.program").work.plans
        == read_saved(folder / "m.engine").work.plans
    )


@pytest.mark.parametrize("information", ["", "{", "[]", '{"Layers": [{"LayerType": "x"}]}'])
def test_a_malformed_list_of_layers_does_not_lose_the_build(monkeypatch, information):
    with pytest.raises(MachineError, match="The engine itself is not affected"):
        layers.from_inspector(information)
    runtime = type("Runtime", (), {"deserialize_cuda_engine": lambda self, plan: plan})()
    monkeypatch.setattr(type(flavour()), "logs_layers", False)
    monkeypatch.setattr(type(flavour()), "new_runtime", lambda *given: runtime)
    monkeypatch.setattr(layers, "of_engine", lambda engine: layers.from_inspector(information))
    model = graphs.model("y = Relu(x)")
    built = build.build_engine(model, Options().profile(model))
    assert built.plan and built.layers is None


@pytest.mark.parametrize(("dtype", "code"), [("float", 1), ("int32", 6), ("uint8", 2), ("bool", 9)])
def test_every_output_has_a_layer_that_writes_it(monkeypatch, dtype, code):
    body = f"r = Abs(x); a = Cast <to = {code}> (r); b = Reshape(a, flat)"
    if dtype == "uint8":  # TensorRT only casts these
        body = "r = Abs(x); a = Cast <to = 2> (r); b = Identity(a)"
    model = graphs.model(body, "T[16] x", f"{dtype}[16] a, {dtype}[16] b", flat=graphs.ints(-1))
    found, read = [], layers.unwritten
    monkeypatch.setattr(layers, "unwritten", lambda *given: found.append(read(*given)) or found[-1])
    build.build_engine(model, Options().profile(model))
    assert found[-1] == []


def test_an_engine_may_be_named_like_a_program(folder):
    for name in NAMES:
        (folder / name).rename(folder / name.replace("m.engine", "x.program"))
    report = trt_fancy.inspect_engine(folder / "x.program")
    assert not report.needs_python and report.program.file == str(folder / "x.program.program")


def test_a_missing_description_is_not_taken_for_a_missing_program(folder):
    (folder / "m.engine.json").unlink()
    with pytest.raises(FancyError, match=r"m\.engine\.json is missing.*program itself"):
        read_saved(folder / "m.engine", "staged")


def test_an_engine_and_its_program_are_deployed_under_one_name(folder):
    done = [trt_fancy.deploy(folder / name, folder / "r") for name in (NAMES[0], NAMES[2])]
    assert [(own.name, own.version) for own in done] == [("m", 1), ("m", 2)]


def test_deploy_says_that_an_earlier_releases_dockerfile_lacks_msgspec(folder):
    trt_fancy.deploy(folder / "m.engine", folder / "r")
    dockerfile = folder / "r/Dockerfile"
    dockerfile.write_text(re.sub(r" msgspec==\S+", "", dockerfile.read_text()))
    assert "needs msgspec" in " ".join(trt_fancy.deploy(folder / "m.engine", folder / "r").notes)


@pytest.mark.parametrize("devices", [("gpu", "cpu"), ("cpu", "gpu")])
def test_deploy_says_what_an_earlier_dockerfile_lacks(folder, devices):
    sources = {"gpu": folder / "m.engine", "cpu": folder / "c.onnx"}
    graphs.save(graphs.model("y = Relu(x)"), sources["cpu"])
    done = [trt_fancy.deploy(sources[device], folder / "r", device=device) for device in devices]
    assert ["the Dockerfile lacks" in " ".join(own.notes) for own in done] == [False, True]
