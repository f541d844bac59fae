"""Piper and Kokoro speak a sentence from the file that `convert --fp16` writes, and from the same
lowered graph with `--sites none`. Each waveform is set against ONNX Runtime's, and so is the one
that ONNX Runtime gives once the inputs are rounded to FP16."""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import jobs, sides
from benchmarks.jobs import Job, Sheet, phase, record
from models import model_path, speech
from trt_fancy import Options, convert, load
from trt_fancy.comparison.sound import spectral_distance
from trt_fancy.execution.portable import PortableRunner
from trt_fancy.graph.files.io import load_model


def against(got: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """A duration that rounds the other way changes the length, so the common part counts."""
    common = min(got.size, true.size)
    ours, theirs = ([wave.ravel()[:common]] for wave in (got, true))
    return {"samples": got.size, "spectral_db": round(spectral_distance(ours, theirs), 3)}


def measure(name: str, voice: Path | None, timed: bool = True, check: bool = True) -> None:
    model, options = load_model(model_path(name)), Options("fp16", shapes=speech.SHAPES[name])
    feeds = speech.piper_says() if name == "piper" else speech.kokoro_says(voice)
    with phase("reference"), PortableRunner(model, options.profile(model)) as original:
        (true,) = original.infer(feeds).values()
        rounded = {
            n: x.astype("f2").astype("f4") if x.dtype == "f4" else x for n, x in feeds.items()
        }
        record(rounded_inputs=against(*original.infer(rounded).values(), true))
    with ExitStack() as resources:
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        with phase("convert"):
            files = {"ours": folder / "ours.engine"}
            done = convert(model, files["ours"], options, timed=timed, inputs=[feeds], check=check)
            sides.noted(done)
            record(timed=timed)
            files["plain"] = sides.rival("plain", done, model, options, folder)
        with phase("time"):
            runners = {side: resources.enter_context(load(file)) for side, file in files.items()}
            started = {side: sides.started(runner, feeds) for side, runner in runners.items()}
            errors = {side: against(wave, true) for side, (_, wave) in started.items()}
            record(path=runners["ours"].path, samples=true.size, errors=errors)
            record(**sides.medians({side: timer for side, (timer, _) in started.items()}))


def main() -> None:
    parser = jobs.arguments(__doc__, "speech")
    parser.add_argument("models", nargs="*", default=list(speech.SHAPES), help="piper, kokoro")
    parser.add_argument("--voice", type=Path, help="one of Kokoro's voices/*.bin files")
    parser.add_argument("--no-timing", action="store_true", help="let the cost model choose")
    parser.add_argument("--no-check", action="store_true", help="skip convert's own check")
    given = parser.parse_args()
    speak = partial(measure, voice=given.voice, timed=not given.no_timing, check=not given.no_check)
    sheet = Sheet(given.json, given.dump)
    work = [Job(sheet, {"model": n}, partial(speak, n)) for n in given.models]
    jobs.run(work, given.workers, given.patience, given.seconds)


if __name__ == "__main__":
    main()
