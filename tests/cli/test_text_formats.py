"""A model in any format that onnx.load reads works like a binary one."""

import numpy as np
import onnx
import pytest
from polygraphy.json import to_json

from tests.support import graphs
from tests.support.commands import cli, cli_json
from trt_fancy import FancyError, rewrite, save_model
from trt_fancy.graph.files.io import load_model

pytestmark = pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
MODEL = graphs.small_network(2)
SUFFIXES = [
    ".onnxtxt",
    ".onnxtext",
    ".txtpb",
    ".textproto",
    ".prototxt",
    ".pbtxt",
    ".json",
    ".onnxjson",
]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_it_is_read_and_written(suffix, tmp_path):
    onnx.save(MODEL, clean := tmp_path / f"m{suffix}")
    windows = tmp_path / f"M{suffix.upper()}"
    windows.write_bytes(b"\xef\xbb\xbf" + clean.read_bytes().replace(b"\n", b"\r\n"))
    assert load_model(windows) == load_model(clean) == onnx.load(clean)
    result = rewrite(windows, graphs.ALL)
    save_model(result.model, written := tmp_path / f"out{suffix}")
    graphs.assert_same(MODEL, onnx.load(written))
    assert rewrite(written, graphs.ALL).plugin_nodes == result.plugin_nodes > 0


def test_a_binary_model_is_read_under_any_name(tmp_path):
    (path := tmp_path / "m.json").write_bytes(MODEL.SerializeToString())
    assert load_model(path) == MODEL


@pytest.mark.parametrize("suffix", [".onnxtxt", ".txtpb", ".json"])
def test_a_mistake_in_the_text_is_one_line(suffix, tmp_path):
    onnx.save(MODEL, path := tmp_path / f"m{suffix}")
    path.write_bytes(path.read_bytes()[:300])
    said = cli("inspect", path, code=2).stderr
    assert "which its name stands for" in said and said.count("\n") == 1


def test_text_under_a_binary_name_says_what_to_call_it(tmp_path):
    (path := tmp_path / "m.onnx").write_text(onnx.printer.to_text(MODEL))
    with pytest.raises(FancyError, match=r"name it \.onnxtxt"):
        load_model(path)


def test_inputs_may_be_named_in_capitals(tmp_path):
    onnx.save(MODEL, source := tmp_path / "m.onnxtxt")
    (inputs := tmp_path / "IN.JSON").write_text(to_json([{"x": np.ones((2, 3, 12, 12), "f")}]))
    assert cli_json("run", source, "--cpu", "--inputs", inputs)["outputs"]["y"]["shape"] == [2, 16]
