"""Saves the replacements that were chosen by measurement, so that they can be used again."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

from trt_fancy.conversion.choice import choose
from trt_fancy.conversion.verdict import Choice, TuningTrial
from trt_fancy.graph import walk
from trt_fancy.graph.files.io import Source, load_model
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import rewrite
from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.saved.document import Document

_OF_GRAPH = "graph:"


@dataclass(frozen=True)
class Tuning(Document):
    """The sites that made a model faster on one GPU, at one precision and one set of shapes."""

    NAME, FIX = "a tuning file", "name a new file to tune again"
    model: str
    """A digest of the graph. It stays the same when only the weights change."""
    precision: str
    gpu: str
    shapes: dict[str, list[int]]
    sites: list[str]
    """The replacements to make, for `Options.tuned`."""
    trials: list[TuningTrial]

    def save(self, path: Path) -> None:
        """Writes to `path` a file for `--tuning`."""
        files.write_file(path, self.to_bytes())


def _fingerprint(model: ModelProto) -> str:
    nodes = walk.all_nodes(model.graph)
    return _OF_GRAPH + files.digest(*(f"{node.op_type}:{node.output[:1]}" for node in nodes))


def _suits(tuning: Tuning, model: ModelProto) -> bool:
    """Whether the tuning is for `model`. An old digest cannot be redone, so its sites decide."""
    if tuning.model.startswith(_OF_GRAPH):
        return tuning.model == _fingerprint(model)
    prepared = rewrite(model, Options(sites="none"))
    values = {name for node in walk.all_nodes(prepared.model.graph) for name in node.output}
    return values.issuperset(tuning.sites)


def tuning_of(model: ModelProto, options: Options, choice: Choice | None) -> Tuning:
    """Records what `auto` chose on this GPU. `choice` is None if the model offered none."""
    if choice and not choice.plain_ms:
        raise MachineError(f"Nothing could be timed, so there is no tuning. {choice.message}")
    shapes = {name: list(span.opt) for name, span in options.profile(model).items()}
    sites, trials = (choice.sites, choice.trials) if choice else ([], [])
    gpu = driver.current_gpu().name
    return Tuning(_fingerprint(model), options.precision, gpu, shapes, sites, trials)


def tune(
    source: Source, options: Options, on_trial: Callable[[TuningTrial], None] = lambda trial: None
) -> Tuning:
    """Chooses the sites by measurement, as `convert` does, and writes no engine.

    Pass the result's `sites` as `Options.tuned`.

    Args:
        source: An ONNX model, or its path.
        options: How to rewrite and build it. It is timed at the opt shapes.
        on_trial: Called at the end with each candidate's result.
    """
    model, options = load_model(source), replace(options, sites="auto", tuned=None)
    profile = options.profile(model).at_opt()
    driver.current_gpu()  # without one, this says so
    tuning = tuning_of(model, options, choose(model, options, profile).choice)
    for trial in tuning.trials:
        on_trial(trial)
    return tuning


def read_tuning(path: Path, source: Source, options: Options) -> Tuning:
    """Reads a tuning file, and checks it against the model. This needs no GPU."""
    tuning = Tuning.read(path)
    if tuning.precision != options.precision:
        raise FancyError(
            f"{path} was tuned for {tuning.precision}. "
            f"Add --precision {tuning.precision}, or name a new file."
        )
    if not _suits(tuning, load_model(source)):
        raise FancyError(f"{path} was tuned for another model. Name a new file to tune again.")
    return tuning
