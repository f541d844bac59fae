"""Times groups of sites on this GPU, and keeps those that make the model faster."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from onnx import ModelProto

from trt_fancy.execution.load import load_rewritten
from trt_fancy.graph import walk
from trt_fancy.graph.files.io import Source, load_model
from trt_fancy.inputs.feeds import index_limits
from trt_fancy.inputs.seeded import random_feeds
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import SiteReport, rewrite
from trt_fancy.timing.bench import NOISE, time_together
from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.runtime.gpu import GpuRunner
from trt_fancy_plugins.saved.document import Document

MAX_GROUPS = 12
_OF_GRAPH = "graph:"


@dataclass(frozen=True)
class TuningTrial:
    """One group of sites, timed against the best model without it."""

    group: str
    sites: int
    speedup: float
    kept: bool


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
    """The outputs of the sites to rewrite, for `Options.tuned`."""
    trials: list[TuningTrial]

    def save(self, path: Path) -> None:
        """Writes to `path` a file for `--tuning`."""
        files.write_file(path, self.to_bytes())


def _candidates(source: Source, options: Options) -> list[SiteReport]:
    survey = replace(
        options, tuned=frozenset(), precision="fp32", include=(), exclude=(), keep_fp32=()
    )
    return [site for site in rewrite(source, survey).sites if site.optional]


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


def _groups(sites: list[SiteReport]) -> dict[str, list[str]]:
    """Groups sites by activation, producer and size within a factor of 8, the largest first."""
    groups: dict[str, list[str]] = defaultdict(list)
    work: dict[str, int] = defaultdict(int)
    for site in sites:
        count = math.prod(size if isinstance(size, int) else 1 for size in site.shape or ())
        bucket = 8 ** ((max(count, 1).bit_length() - 1) // 3)
        key = f"{site.activation} after {site.producer or 'an input'}, {bucket:,}+ elements"
        groups[key].append(site.output)
        work[key] += count
    return {key: groups[key] for key in sorted(groups, key=lambda key: -work[key])[:MAX_GROUPS]}


def tune(
    source: Source, options: Options, on_trial: Callable[[TuningTrial], None] = lambda trial: None
) -> Tuning:
    """Starts from no plugins, adds one group of sites at a time, and keeps the faster model.

    Pass the result's `sites` as `Options.tuned`.

    Args:
        source: An ONNX model, or its path.
        options: How to rewrite and build it. It is timed at the opt shapes.
        on_trial: Called with each group's result.
    """
    model = load_model(source)
    profile, gpu = options.profile(model).at_opt(), driver.current_gpu()
    chosen: list[str] = []
    trials = []
    with ExitStack() as stack:

        def build(outputs: list[str]) -> GpuRunner:
            result = rewrite(model, replace(options, tuned=frozenset(outputs)))
            return stack.enter_context(load_rewritten(result, profile, options))

        best = build(chosen)
        feeds = random_feeds(best.interface, limits=index_limits(model))
        for group, outputs in _groups(_candidates(model, options)).items():
            trial = build(chosen + outputs)
            before, after = map(statistics.median, time_together([best, trial], feeds, 100))
            trials.append(
                TuningTrial(group, len(outputs), before / after, before / after > 1 + NOISE)
            )
            on_trial(trials[-1])
            if trials[-1].kept:
                best, trial, chosen = trial, best, chosen + outputs
            trial.close()
    listed = {name: list(shapes.opt) for name, shapes in profile.items()}
    return Tuning(_fingerprint(model), options.precision, gpu.name, listed, chosen, trials)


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
