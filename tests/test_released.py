"""The names, arguments and flags that the manual shows stay, and stored files still open."""

import json
import pkgutil
import shutil
import tomllib
import zipfile

import onnx
import pytest

from tests.support import surface
from tests.support.commands import ROOT
from trt_fancy.engine.kernels import kernels_of
from trt_fancy.serving.settings import read_settings
from trt_fancy_plugins import activations
from trt_fancy_plugins.formula import FUNCTIONS
from trt_fancy_plugins.formulas import registry
from trt_fancy_plugins.saved.manifest import kernel_sources, read_manifest
from trt_fancy_plugins.saved.reading import read_saved
from trt_fancy_plugins.saved.sizes import ProgramSizes

FIXTURES = ROOT / "tests/fixtures"
RELEASED = json.loads((FIXTURES / "released-api.json").read_text())


def released(section):
    return [pytest.param(name, words.split(), id=name) for name, words in RELEASED[section].items()]


def positional(parameters):
    stars = [index for index, word in enumerate(parameters) if word.startswith("*")]
    return parameters[: min(stars, default=None)]


@pytest.mark.parametrize(("module", "names"), released("exported"))
def test_names(module, names):
    assert {f"{module}.{name}" for name in names} <= surface.exported().keys()


@pytest.mark.parametrize(("name", "before"), released("parameters"))
def test_every_call_means_what_it_did(name, before):
    owner, _, method = name.partition(".")
    if cls := surface.classes().get(owner):
        now = surface.parameters(getattr(cls, method))
    else:
        now = surface.parameters(surface.exported()[name])
    assert positional(now)[: len(positional(before))] == positional(before)
    assert set(before) - {"*"} <= set(now)
    assert not [word for word in set(now) - set(before) if word.isidentifier()], "needs a default"


@pytest.mark.parametrize(("name", "attributes"), released("attributes"))
def test_attributes(name, attributes):
    assert set(attributes) <= set(surface.attributes(surface.classes()[name]))


@pytest.mark.parametrize(("command", "flags"), released("flags"))
def test_flags(command, flags):
    assert set(flags) <= set(surface.flags()[command])


def test_what_formulas_and_options_may_name():
    functions = {f"{name}/{count}" for name, (count, _) in FUNCTIONS.items()}
    assert set(RELEASED["functions"].split()) <= functions
    assert set(RELEASED["activations"].split()) <= activations().keys()


def test_entry_points():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    command, extension = project["scripts"], project["entry-points"]["polygraphy.run.plugins"]
    assert command["trt-fancy"] == "trt_fancy.cli:main"
    assert callable(pkgutil.resolve_name(command["trt-fancy"]))
    assert pkgutil.resolve_name(extension["trt-fancy"])()
    assert registry.ENTRY_POINT_GROUP == "trt_fancy.activations"


def test_an_engines_description_still_names_its_kernels(tmp_path):
    shutil.copy(FIXTURES / "description-format-1.json", tmp_path / "m.engine.json")
    manifest = read_manifest(tmp_path / "m.engine", None)
    assert manifest.interface.profile["x"].max == (8, 3, 12, 12)
    stored = onnx.load(FIXTURES / "rewritten-format-1.onnx")
    assert kernel_sources(manifest.kernels) == kernel_sources(kernels_of(stored))
    assert len(manifest.kernels) == 3


def test_a_deployed_versions_settings_are_read(tmp_path):
    shutil.copy(FIXTURES / "settings-format-1.json", tmp_path / "settings.json")
    settings = read_settings(tmp_path)
    assert (settings.device, settings.backend, settings.max_batch_size) == ("cpu", "python", 8)
    assert settings.stacks is None, "its batching was never proven"


def test_a_program_is_read(tmp_path):
    """The sample is the header of one, since engines are large and tied to their TensorRT."""
    header = (FIXTURES / "program-format-1.json").read_text()
    with zipfile.ZipFile(tmp_path / "m.program", "w") as archive:
        archive.writestr("trt-fancy.json", header)
        for name in json.loads(header)["members"]:
            archive.writestr(name, name)
    program = read_saved(tmp_path / "m.program").work
    assert program.plans == [b"engines/0.plan", b"engines/2.plan", b"engines/4.plan"]
    assert [stage.op.activation for stage in program.stages[1::2]] == ["mish", "mish"]
    sizes = ProgramSizes(program.tensors)
    sizes.settle("x", (2, 8, 21))
    assert [sizes.shape(stage.outputs[0]) for stage in program.stages[1::2]] == [
        (2, 10, 8),
        (2, 30, 8),
    ]
