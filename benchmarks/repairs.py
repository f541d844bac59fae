"""Converts models that are wrong in plain FP16, and compares each file with torch.

Each is converted three times: with the rules against known faults switched off, so that the
repair has to find the fault; under the defaults; and as plain TensorRT with no protection at all.
"""

import fcntl
import tempfile
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import jobs, sides
from benchmarks.jobs import Job, Sheet, phase, record
from benchmarks.unseen import OTHER_SEED
from models.unseen import FAULTY
from trt_fancy import Options, convert, load
from trt_fancy.engine import fusions
from trt_fancy.graph.files.io import load_model
from trt_fancy.inputs.interface import interface_of
from trt_fancy.inputs.seeded import random_feeds
from trt_fancy_plugins.io.interface import Feeds

SIDES = ("searched", "default", "unprotected")


def _exported(name: str, source: Path) -> tuple[Feeds, np.ndarray]:
    """An input and torch's FP32 output for it. The first side to come here writes the model."""
    with source.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (witness := source.with_suffix(".npz")).exists():
            from benchmarks import torch_sides

            module = torch_sides.exported(FAULTY[name], source, dynamo=name == "segformer")
            model = load_model(source)
            feeds = random_feeds(interface_of(model, Options().profile(model)), OTHER_SEED)
            np.savez(witness, true=torch_sides.answer(module, feeds), **feeds)
    feeds = dict(np.load(witness))
    true = feeds.pop("true")
    return feeds, true


def measure(name: str, side: str, folder: Path) -> None:
    source, engine = folder / f"{name}.onnx", folder / f"{name}-{side}.engine"
    with phase("export"):
        feeds, true = _exported(name, source)
    rules, is_bare = fusions.RULES if side == "default" else [], side == "unprotected"
    with phase("convert"), mock.patch.object(fusions, "RULES", rules):
        options = Options("fp16", "none" if is_bare else "auto")
        sides.noted(convert(source, engine, options, check=not is_bare))
    with phase("time"), load(engine) as runner:
        timer, got = sides.started(runner, feeds)
        record(error=sides.distance(got, true), **sides.medians({"ms": timer}))


def jobs_for(names: Sequence[str], ways: Iterable[str], sheet: Sheet, folder: Path) -> list[Job]:
    return [
        Job(sheet, {"model": name, "side": side}, partial(measure, name, side, folder))
        for side in ways
        for name in names
    ]


def main() -> None:
    parser = jobs.arguments(__doc__, "repairs")
    parser.add_argument("models", nargs="*", default=list(FAULTY), help=", ".join(FAULTY))
    parser.add_argument("--no-search", action="store_true", help="leave out the slowest side")
    given = parser.parse_args()
    ways, sheet = SIDES[given.no_search :], Sheet(given.json, given.dump)
    with tempfile.TemporaryDirectory() as folder:
        work = jobs_for(given.models, ways, sheet, Path(folder))
        jobs.run(work, given.workers, given.patience, given.seconds)


if __name__ == "__main__":
    main()
