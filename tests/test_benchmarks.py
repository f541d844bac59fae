"""The benchmarks keep what they have measured, and their tables take rows with gaps."""

import gzip
import json
import logging
import os
import sys
import time
from functools import partial

import numpy as np
import pytest

from benchmarks import jobs, publish, report, sides
from models import darknet
from tests.support.commands import ROOT, process
from trt_fancy import Options, convert, load


def work(how):
    jobs.record(first=1)
    logging.getLogger("trt_fancy.conversion").info("begun")
    with jobs.optional("extra"):
        if how == "lacks a side":
            raise KeyError("side")
    with jobs.phase("main"):
        if how == "raises":
            raise ValueError("no")
        if how == "crashes":
            os._exit(7)
        time.sleep(1000 if how == "hangs" else 0)
    jobs.record(last=2)


def test_a_failure_costs_only_its_own_row(tmp_path, monkeypatch):
    sheet = jobs.Sheet(tmp_path / "rows.json", tmp_path / "dump.json.gz")
    ways = ("raises", "crashes", "lacks a side", "works", "hangs")
    listen = jobs._Worker.listen

    def impatient(worker):
        outcome = listen(worker)
        if sheet.rows.get("hangs", {}).get("unfinished") == "main":
            worker.began -= 1000
        return outcome

    monkeypatch.setattr(jobs._Worker, "listen", impatient)
    jobs.run([jobs.Job(sheet, {"model": way}, partial(work, way)) for way in ways], 1, 600)
    rows = {row["model"]: row for row in json.loads(sheet.path.read_text())["rows"]}
    assert [rows[way]["first"] for way in ways] == [1] * 5
    assert [way for way in ways if "last" in rows[way]] == ["lacks a side", "works"]
    assert rows["raises"]["failure"] == "ValueError: no"
    assert "code 7" in rows["crashes"]["failure"]
    assert rows["lacks a side"]["extra_failure"] == "KeyError: 'side'"
    assert rows["hangs"]["failure"].startswith("Interrupted")
    assert rows["hangs"]["unfinished"] == "main" and "unfinished" not in rows["works"]
    assert "begun" in json.loads(gzip.decompress(sheet.dump.read_bytes()))["hangs"]["log"][0]


@pytest.mark.parametrize(
    ("rounds", "expected"),
    [([9, 2, 2.02, 2.04], 2.02), ([2, *[3] * 7], 2), ([4, 3, 4, 2, 4, 3, 4, 3], 2)],
    ids=["settles", "is disturbed from then on", "never settles"],
)
def test_other_work_on_the_gpu_does_not_count(rounds, expected):
    times = iter([1, *rounds])
    assert sides.medians({"side": lambda repeats: [next(times)] * repeats}) == {"side": expected}


def test_tables_take_rows_with_gaps(tmp_path, monkeypatch):
    made = {"plugins": 2, "native": 1}
    compared = {"batch": 32, "repair": "", "seconds": {"convert": 9}, "check_seconds": 3}
    stored = {
        "whole_models": [
            {"model": "nafnet", "batch": 1, **made, "plain": 3, "ours": 2, "no_python": 3},
            {"model": "hifigan", "batch": 8, **made, "plain": 6, "ours": 4, "no_python": 5},
            {"model": "dac", "batch": 4, **made, "failure": "Interrupted after 9 s."},
            {"model": "bert", "batch": 32},
        ],
        "unseen": [
            {"model": "a", **made, **compared, "error_to_torch": 0.002, "plain": 4, "ours": 2},
            {"model": "b", "plugins": 0, "native": 0, **compared, "error_to_torch": float("nan")},
            {"model": "c", "failure": "WrongResult: no repair\nhelped"},
        ],
        "repairs": [{"model": "dc-ae", "side": "searched", "failure": "Interrupted after 9 s."}],
    }
    monkeypatch.setattr(report, "RESULTS", tmp_path)
    for name, rows in stored.items():
        report.save(tmp_path / f"{name}.json", rows=rows)
    expected = {
        "gains": "| 8 | 1.50 | 1.20 |",
        "regions": "| NAFNet, 720p | 1 | 2 | 3.00 | 2.00 | 1.50 |",
        "no_python": "| 6.00 | 5.00 | 1.20 | 1.50 |",
        "other_models": "oobleck:1, dac:4, resnet50:32",
        "unseen": "| Over 5% off | 1: b (not finite",
        "held_out": "| b | 32 | 0 | 0 | - | - | the same engine |",
        "repairs": "| dc-ae | searched | - | - | Interrupted",
    }
    for block, text in expected.items():
        assert text in publish.BLOCKS[block]()
    assert publish.BLOCKS["norm_models"]() == ""


@pytest.mark.runs_engines
def test_the_example_script_runs_an_engine_without_our_packages(tmp_path):
    engine, inputs, outputs = (tmp_path / name for name in ("m.engine", "in.npz", "out.npz"))
    feeds = {"images": np.random.default_rng(0).standard_normal((2, 3, 16, 16), np.float32)}
    options = Options("fp16", "all", {"images": feeds["images"].shape}, no_python=True)
    convert(darknet.build(8, (1,), 16), engine, options, check=False)
    np.savez(inputs, **feeds)
    script = ROOT / "examples/plain_engine.py"
    done = process([sys.executable, "-X", "importtime", script, engine, inputs, outputs])
    assert "trt_fancy" not in done.stderr
    assert len(json.loads(done.stdout.splitlines()[-1])["ms"]) == 10
    with load(engine) as runner:
        expected = runner.infer(feeds)["logits"]
    np.testing.assert_allclose(np.load(outputs)["logits"], expected, atol=2e-3)
