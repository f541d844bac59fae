"""Stored JSON documents: what is read is whole, and what is wrong is refused by name."""

import json
import math
import zipfile

import pytest

from tests.support.commands import ROOT
from trt_fancy.conversion.tuning import Tuning
from trt_fancy.serving.settings import Settings
from trt_fancy_plugins import FancyError
from trt_fancy_plugins.saved.manifest import BATCHING_PROOF, Manifest
from trt_fancy_plugins.saved.reading import read_saved

KINDS = {"description": Manifest, "settings": Settings, "tuning": Tuning}


def sample(name):
    return json.loads((ROOT / f"tests/fixtures/{name}-format-1.json").read_text())


def read(tmp_path, name, data):
    (path := tmp_path / "stored.json").write_text(json.dumps(data))
    return KINDS[name].read(path)


def read_program(tmp_path, header):
    with zipfile.ZipFile(tmp_path / "m.program", "w") as archive:
        archive.writestr("trt-fancy.json", json.dumps(header))
        for name in sample("program")["members"]:
            archive.writestr(name, name)
    return read_saved(tmp_path / "m.program")


def leaves(data, path=()):
    if not (data and isinstance(data, dict | list | tuple)):
        return {path: json.dumps(data)}
    items = data.items() if isinstance(data, dict) else enumerate(data)
    return {k: v for key, item in items for k, v in leaves(item, (*path, key)).items()}


@pytest.mark.parametrize("name", KINDS)
def test_a_stored_document_is_read_whole_and_written_in_the_same_form(tmp_path, name):
    document = read(tmp_path, name, sample(name))
    written = json.loads(document.to_bytes())
    assert leaves(sample(name)).items() <= leaves(written).items()
    assert read(tmp_path, name, written) == document


def test_a_stored_program_is_read_whole(tmp_path):
    header = sample("program")
    header["description"]["batching_proof"] = BATCHING_PROOF
    archive = read_program(tmp_path, header).archive()
    assert list(archive.members) == header.pop("members")
    del header["format"], header["digest"]
    assert leaves(archive.header) == leaves(header)


def test_the_first_descriptions_are_migrated(tmp_path):
    manifest = read(tmp_path, "description", sample("description"))
    assert [kernel["plugin"] for kernel in manifest.kernels] == ["FusedBiasAct"] * 3
    assert "Convert it again" in manifest.why_not_batched


@pytest.mark.parametrize(
    ("stored", "reason"),
    [
        ({"why_not_batched": None}, "another release"),
        ({"why_not_batched": ""}, "another release"),
        ({"why_not_batched": "", "batching_proof": BATCHING_PROOF + 1}, "another release"),
        ({"why_not_batched": "Softmax mixes rows"}, "Softmax mixes rows"),
        ({"why_not_batched": "", "batching_proof": BATCHING_PROOF}, ""),
    ],
)
def test_only_the_current_proof_allows_batching(tmp_path, stored, reason):
    manifest = read(tmp_path, "description", sample("description") | stored)
    assert manifest.why_not_batched.partition(" converted")[0] == reason


def test_nan_infinities_and_large_integers_survive(tmp_path):
    data = sample("description") | {"builder": {"workspace": 2**70, "odd": math.nan}}
    data["kernels"][0]["fields"]["clamp_min"] = -math.inf
    data["interface"]["inputs"]["x"]["max"][0] = 2**70
    written = json.loads(read(tmp_path, "description", data).to_bytes())
    assert leaves(data).items() <= leaves(written).items()
    data = sample("tuning")
    data["trials"][0]["speedup"] = math.inf
    assert read(tmp_path, "tuning", data).trials[0].speedup == math.inf


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d | {"format": 2, "new": 1}, "is in format 2.*Upgrade"),
        (lambda d: d | {"format": "1"}, "damaged"),
        (lambda d: d | {"comment": "mine"}, "unknown key 'comment'"),
        (lambda d: d | {"precision": 16}, "got `int` - at `..precision`"),
        (lambda d: {k: d[k] for k in d if k != "precision"}, "missing required field `precision`"),
        (lambda d: {k: d[k] for k in d if k != "format"}, "lacks 'format'"),
        (lambda d: [d], "damaged"),
        (lambda d: None, "damaged"),
    ],
)
def test_a_wrong_document_is_refused_with_the_cause_and_the_fix(tmp_path, name, change, cause):
    with pytest.raises(FancyError, match=rf"stored\.json .*{cause}.*, or {KINDS[name].FIX}\.$"):
        read(tmp_path, name, change(sample(name)))


@pytest.mark.parametrize("text", [b"", b'{"format": 1', b"\xff\xfe\xfd", b"[" * 100_000], ids=len)
def test_what_is_not_json_is_refused(tmp_path, text):
    (path := tmp_path / "stored.json").write_bytes(text)
    with pytest.raises(FancyError, match=r"stored\.json is truncated or damaged"):
        Tuning.read(path)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda d: d["interface"]["inputs"]["x"].update(min=[9, 3, 12, 12]), "out of order"),
        (lambda d: d["interface"]["inputs"]["x"].update(min=[-1, 3, 12, 12]), "negative"),
        (lambda d: d["interface"]["inputs"]["x"].update(min=[1]), "longer"),
        (lambda d: d["interface"]["inputs"]["x"].update(dtype="f4"), "'f4' is not"),
        (lambda d: d["interface"]["outputs"]["y"].update(shape=[-1]), ">= 0"),
        (lambda d: d["interface"]["outputs"]["y"].pop("dtype"), "lacks 'dtype'"),
        (lambda d: d["kernels"][0].update(plugin="Other"), "unknown plugin 'Other'"),
        (lambda d: d.update(beside={"program": {"file": "../p", "digest": "0"}}), "beside"),
        (lambda d: d.update(layers=[{"name": "", "kind": "odd", "nodes": []}]), "'odd'"),
        (lambda d: d.update(layers=[{"name": "", "kind": "copy", "nodes": [], "x": 1}]), "key 'x'"),
    ],
)
def test_a_description_that_makes_no_sense_is_refused(tmp_path, edit, cause):
    edit(data := sample("description"))
    with pytest.raises(FancyError, match=cause):
        read(tmp_path, "description", data)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda d: d["description"].update(format=2), "in format 2"),
        (lambda d: d.pop("stages"), "missing required field `stages`"),
        (lambda d: d["stages"][0].update(plan="absent"), "lacks 'absent'"),
        (lambda d: d["stages"][1].update(inputs="a"), "Expected `array`"),
        (lambda d: d["tensors"]["x"].update(shape=["N ** 2"]), "is not a size"),
    ],
)
def test_a_wrong_program_is_refused(tmp_path, edit, cause):
    edit(header := sample("program"))
    with pytest.raises(FancyError, match=rf"m\.program .*{cause}"):
        read_program(tmp_path, header)
