"""Puts public architectures through the default `convert --fp16`, and says what it did.

On a GPU, each written file is then compared with torch on other data, and with plain TensorRT.
"""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import jobs, sides
from benchmarks.jobs import Job, Sheet, optional, phase, record
from models.unseen import UNSEEN
from trt_fancy import Options, convert, load
from trt_fancy.graph.files.io import load_model
from trt_fancy.inputs.feeds import index_limits
from trt_fancy.inputs.seeded import random_feeds
from trt_fancy_plugins.gpu import driver

OTHER_SEED = 1000
"""The check draws its data from the first few seeds."""


def _measure(name: str, folder: Path, resources: ExitStack) -> None:
    from benchmarks import torch_sides

    source, engine, options = folder / "model.onnx", folder / "model.engine", Options("fp16")
    with phase("export"):
        module = torch_sides.exported(UNSEEN[name], source, dynamo=name[0].isupper())
        model = load_model(source)
    with phase("convert"):
        done = convert(model, engine, options)
    is_changed, outputs = sides.noted(done), done.check.outputs
    record(
        check_seconds=round(done.check.seconds, 1),
        error=max((output.error or 0 for output in outputs), default=None),
        varies=any(output.varies for output in outputs),
    )
    if driver.why_no_gpu():
        return
    with phase("compare"):
        ours = resources.enter_context(load(engine))
        feeds = random_feeds(ours.interface, OTHER_SEED, index_limits(model))
        (timer, got), true = sides.started(ours, feeds), torch_sides.answer(module, feeds)
        record(batch=len(true), error_to_torch=sides.distance(got, true))
    with optional("autocast"):
        record(torch_fp16_error=sides.distance(torch_sides.answer(module, feeds, True), true))
    if is_changed:
        with phase("time"):
            plain = resources.enter_context(
                load(sides.rival("plain", done, model, options, folder))
            )
            record(**sides.medians({"plain": sides.started(plain, feeds)[0], "ours": timer}))


def measure(name: str) -> None:
    from benchmarks import torch_sides

    with tempfile.TemporaryDirectory() as folder, ExitStack() as resources:
        _measure(name, Path(folder), resources)
    torch_sides.forget()


def jobs_for(names: Iterable[str], sheet: Sheet) -> list[Job]:
    return [Job(sheet, {"model": name}, partial(measure, name)) for name in names]


def main() -> None:
    parser = jobs.arguments(__doc__, "unseen")
    parser.add_argument("models", nargs="*", default=list(UNSEEN), help=", ".join(UNSEEN))
    given = parser.parse_args()
    work = jobs_for(given.models, Sheet(given.json, given.dump))
    jobs.run(work, given.workers, given.patience, given.seconds)


if __name__ == "__main__":
    main()
