"""A description keeps a small known answer, by which another GPU refuses a wrong engine."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import trt_fancy
from tests.checking.test_repair import HALF, deep
from tests.support.commands import ROOT
from tests.support.faulty import Device, fusing
from tests.support.graphs import model, noise
from trt_fancy import FancyError, Options, WrongResult
from trt_fancy.checking.checked import checked_rewrite
from trt_fancy.comparison.case import on_cpu
from trt_fancy_plugins.runtime.loading import require_known_answer
from trt_fancy_plugins.saved.answer import Checked, Recipe, feeds_from
from trt_fancy_plugins.saved.document import typed
from trt_fancy_plugins.saved.reading import read_saved


def encoder():
    body = """e = Gather(table, ids); m = Unsqueeze(attention_mask, last); f = Cast <to = 1> (m)
        h = Mul(e, f); a = Add(h, x); y = MatMul(a, w); label = ArgMax <axis = -1> (y)"""
    return model(
        body,
        "int64[16,512] ids, int64[16,512] attention_mask, T[16,512,8] x",
        "T[16,512,8] y, int64[16,512,1] label",
        table=noise(3000, 8),
        w=noise(8, 8),
        last=np.array([-1]),
    )


def load_on(device, outcome, gpu="other"):
    with device.open(outcome.product.model, HALF.profile(outcome.product.model)) as runner:
        stored = json.loads(json.dumps(asdict(outcome.record)))
        (record := typed(stored, Checked)).validate(runner.interface)
        require_known_answer(runner, record, gpu, Path("m.engine"))


def test_a_wrong_engine_is_refused_with_its_fix():
    outcome = checked_rewrite(deep(), HALF, ())
    load_on(Device(), outcome)
    with pytest.raises(WrongResult, match=r"output 'y' is \d+% off\. Convert the ONNX model again"):
        load_on(Device(fusing("Sub", "Softsign")), outcome)


def test_only_the_gpu_that_checked_it_is_trusted():
    outcome, faulty = Device().checked(deep(), HALF), Device(fusing("Sub", "Softsign"))
    load_on(faulty, outcome, "stand-in")
    with pytest.raises(WrongResult):
        load_on(faulty, outcome)


def test_it_is_small_and_holds_none_of_the_users_data():
    given = {
        "ids": np.full((16, 512), 7),
        "attention_mask": np.ones((16, 512), int),
        "x": noise(16, 512, 8),
    }
    outcome = checked_rewrite(encoder(), HALF, [given])
    assert outcome.record == checked_rewrite(encoder(), HALF, ()).record
    assert len(json.dumps(asdict(outcome.record))) < 30_000
    kinds = {name: recipe.kind for name, recipe in outcome.record.inputs.items()}
    assert kinds == {"ids": "integers", "attention_mask": "stored", "x": "normal"}
    assert {excerpt.output for excerpt in outcome.record.excerpts} == {"y", "label"}
    load_on(Device(), outcome)


def test_a_stored_answer_stays_right():
    """The recipes must give the same inputs with every release, of numpy too."""
    stored = json.loads((ROOT / "tests/fixtures/answer-format-1.json").read_text())
    with on_cpu(encoder(), HALF.profile(encoder())) as runner:
        (record := typed(stored, Checked)).validate(runner.interface)
        feeds = feeds_from(record.inputs, runner.interface)
        assert not record.fault(runner.infer(feeds))
        assert record.fault(runner.infer(feeds | {"ids": feeds["ids"][::-1]}))
    np.testing.assert_allclose(Recipe([2], "uniform").generate(0), [0.5488135, 0.7151894])


@pytest.mark.builds_plugins
def test_the_engine_and_its_program_both_keep_it(tmp_path):
    engine = tmp_path / "m.engine"
    done = trt_fancy.convert(deep(2), engine, Options("fp16", "all"), path="staged")
    for path in ("engine", "staged"):
        assert read_saved(engine, path).manifest.checked == done.manifest.checked
    assert done.manifest.checked.excerpts

    description = json.loads((file := tmp_path / "m.engine.json").read_text())
    description["checked"]["excerpts"][0]["values"] = "AAAA"
    file.write_text(json.dumps(description))
    with pytest.raises(FancyError, match="known answer is damaged"):
        read_saved(engine)
