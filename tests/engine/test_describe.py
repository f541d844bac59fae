"""Engines are not opaque."""

import json

import pytest

import trt_fancy
from tests.support import graphs
from tests.support.commands import cli, cli_json
from trt_fancy import FancyError, Options
from trt_fancy_plugins.saved.manifest import kernel_sources, read_manifest
from trt_fancy_plugins.trt import layers


@pytest.fixture
def plain(tmp_path):
    trt_fancy.convert(
        graphs.small_network(), tmp_path / "m.engine", Options("fp16", "none", graphs.BATCHES)
    )
    return tmp_path / "m.engine"


@pytest.mark.builds_plugins
@pytest.mark.parametrize(("sites", "plugins"), [("all", 3), ("none", 0)])
def test_convert_and_inspect_say_the_same(tmp_path, sites, plugins):
    source, engine = graphs.save(graphs.small_network(), tmp_path / "m.onnx"), tmp_path / "m.engine"
    said = cli(
        "convert", source, "-o", engine, "--fp16", "--sites", sites, graphs.BATCH_FLAG
    ).stdout
    report = cli_json("inspect", engine)
    assert (report["plugins"], report["needs_python"]) == (plugins, bool(plugins))
    assert report["kernels"] == len(report["layers"]) >= 3 + plugins
    assert {"b", "d"} <= {node for layer in report["layers"] for node in layer["nodes"]}
    shown = cli("inspect", engine).stdout
    for text in (said, shown):
        assert (
            f"{report['kernels']} kernel(s) (plugins: {plugins}, copies: {report['copies']})"
            in text
        )
        assert ("needs Python" if plugins else "needs no Python") in text and report["gpus"] in text
    assert "1x3x12x12 to 8x3x12x12" in shown

    (tmp_path / "m.engine.json").unlink()
    bare = trt_fancy.inspect_engine(engine)
    assert bare.needs_python == bool(plugins)
    assert bare.layers or "m.engine.json is missing" in bare.notes[0]


def test_the_inspector_of_full_tensorrt_is_read():
    kinds = {
        "conv": "CaskConvolution",
        "Reformatting CopyNode": "Reformat",
        "p": "PluginV3",
        "n": "NoOp",
    }
    listed = [
        {"Name": n, "LayerType": t, "Metadata": "[ONNX Layer: a[0]]\x1e[ONNX Layer: b]"}
        for n, t in kinds.items()
    ]
    found = layers.from_inspector(json.dumps({"Layers": listed}))
    assert [layer.kind for layer in found] == ["kernel", "copy", "plugin"]
    assert found[0].nodes == ["a[0]", "b"]
    assert layers.from_inspector('{"Layers": ["only a name"]}') == [
        layers.Layer("only a name", "kernel", [])
    ]


def edit(engine, change):
    path = engine.with_name("m.engine.json")
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data), "utf-8-sig")


@pytest.mark.builds_plugins
def test_a_description_with_only_the_first_fields_is_read(tmp_path):
    engine = tmp_path / "m.engine"
    trt_fancy.convert(
        graphs.small_network(),
        engine,
        Options("fp16", "all", graphs.BATCHES, exclude=["FancyRegion"]),
    )
    first = (
        "format",
        "digest",
        "tensorrt",
        "precision",
        "tf32",
        "interface",
        "kernels",
        "tf32_override",
    )
    edit(
        engine,
        lambda d: (
            [d.pop(key) for key in list(d) if key not in first]
            + [k.pop("plugin") for k in d["kernels"]]
        ),
    )
    report = trt_fancy.inspect_engine(engine)
    assert report.needs_python and report.precision == "fp16" and "x" in report.interface.inputs
    assert len(kernel_sources(read_manifest(engine, None).kernels)) == 3


EDITS = {
    "in format 2": lambda d: d.update(format=2),
    "missing required field `interface`": lambda d: d.pop("interface"),
    "'fp8' - at `..precision`": lambda d: d.update(precision="fp8"),
    "got `int` - at `..tensorrt`": lambda d: d.update(tensorrt=11),
    "got `str` - at `..tf32`": lambda d: d.update(tf32="no"),
    "got `int` - at .*fields`": lambda d: d.update(kernels=[{"fields": 1, "dtypes": []}]),
    "Expected `int`, got `str`": lambda d: d["interface"]["inputs"]["x"].update(
        max=["8", 3, 12, 12]
    ),
    "got `float`": lambda d: d["interface"]["outputs"]["y"].update(shape=[1.5]),
    "fp32": lambda d: d["interface"]["inputs"]["x"].update(dtype="fp32"),
    "comment": lambda d: d.update(comment="mine"),
}


@pytest.mark.builds_plugins
@pytest.mark.parametrize("words", EDITS)
def test_an_edited_or_newer_description_is_refused(plain, words):
    edit(plain, EDITS[words])
    for use in (trt_fancy.inspect_engine, trt_fancy.load):
        with pytest.raises(
            FancyError, match=rf"m\.engine\.json .*{words}.*onvert the ONNX model again"
        ):
            use(plain)


@pytest.mark.builds_plugins
@pytest.mark.parametrize("command", ["inspect", "bench"])
def test_build_flags_are_refused_for_an_engine(plain, command):
    assert "already built" in cli(command, plain, "--fp16", code=2).stderr


@pytest.mark.runs_engines
def test_an_engine_is_timed_whole_and_by_layer(plain):
    report = cli_json("bench", plain, "--shape=x:4x3x12x12", "--per-layer", "--repeats=10")
    assert report["shapes"] == {"x": [4, 3, 12, 12]} and report["timing"]["median_ms"] > 0
    described = trt_fancy.inspect_engine(plain).layers
    assert {layer.name for layer in described} <= {layer["name"] for layer in report["layers"]}
    assert sum(layer["microseconds"] for layer in report["layers"]) > 0
    assert "1x3x12x12 to 8x3x12x12" in cli("bench", plain, "--shape=x:9x3x12x12", code=2).stderr
    plain.with_name("m.engine.json").unlink()
    assert trt_fancy.inspect_engine(plain).layers == described


@pytest.mark.runs_engines
def test_a_model_is_timed_by_layer():
    result = trt_fancy.bench(graphs.small_network(2), Options("fp16", "all"), 10, per_layer=True)
    for side, plugins in ((result.layers, 3), (result.plain_layers, 0)):
        assert sum(layer.kind == "plugin" for layer in side) == plugins
        assert {"b", "d"} <= {node for layer in side for node in layer.nodes}
