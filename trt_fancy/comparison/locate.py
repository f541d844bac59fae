"""Finds where in a model an error arises."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, helper

from trt_fancy.comparison.metrics import DEFAULT_TOLERANCE
from trt_fancy.execution.portable import PortableRunner
from trt_fancy.execution.rounding import NARROW
from trt_fancy.execution.staged.program import StagedProgram
from trt_fancy.execution.staged.runner import StagedRunner
from trt_fancy.graph import nodes, walk
from trt_fancy.graph.dtypes import PRECISIONS, float_info
from trt_fancy.graph.inline import inline_own_functions
from trt_fancy.inputs.interface import Feeds
from trt_fancy.inputs.shapes import Profile
from trt_fancy.rewriting.rewrite import Rewrite
from trt_fancy_plugins.ops.magnitude import typical_size


@dataclass(frozen=True)
class SiteError:
    name: str
    activation: str
    kernel_error: float | None
    """The plugin's worst error on the inputs that it met, in multiples of what rounding explains.
    None without a GPU."""
    drift: float
    """How far its output is from the original model's, as RMS error over RMS value."""
    non_finite: int


@dataclass(frozen=True)
class Overflow:
    node: str
    magnitude: float
    keep: list[str]
    """The nodes that make or read any value beyond the range."""


def _with_outputs(model: ModelProto, names: Iterable[str]) -> ModelProto:
    model = walk.copy_of(model)
    inline_own_functions(model)
    made = {name for node in model.graph.node for name in node.output}
    del model.graph.output[:]
    for name in names:
        if name in made:
            model.graph.output.add(name=name)
    return model


def _run(model: ModelProto, profile: Profile, batches: Sequence[Feeds]) -> Iterable[Feeds]:
    if not model.graph.output:
        yield from ({} for _ in batches)
        return
    with PortableRunner(model, profile, NARROW) as runner:
        yield from (runner.infer(runner.interface.conform(batch)[0]) for batch in batches)


def _kernel_error(node: NodeProto, program: StagedProgram, got: np.ndarray) -> float:
    op, inputs = nodes.op_of(node), [program.read(name) for name in node.input]
    expected = op.reference(*inputs)
    judged = np.abs(expected) < float(float_info(got.dtype.name).max)
    allowed = op.error_bound(inputs, expected)
    with np.errstate(invalid="ignore"):
        ratio = np.abs(got.astype(np.float64) - expected)[judged] / allowed[judged]
    return float(np.nan_to_num(ratio, nan=np.inf, posinf=np.inf).max(initial=0))


def _drift(got: np.ndarray, true: np.ndarray | None) -> tuple[float, int]:
    if true is None or true.shape != got.shape:
        return 0.0, 0
    a, b = got.astype(np.float64), true.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    size = typical_size(b)
    return typical_size(a[finite] - b[finite]) / size if size else 0.0, int(
        (np.isfinite(b) & ~finite).sum()
    )


def check_sites(
    original: ModelProto, result: Rewrite, profile: Profile, batches: Sequence[Feeds], on_gpu: bool
) -> list[SiteError]:
    """The worst over all batches, for each plugin of the main graph, in graph order."""
    plugins = {node.output[0]: node for node in result.model.graph.node if walk.is_plugin(node)}
    # The cast renames a plugin's output where that is also an output of the model.
    aliases = {
        node.input[0]: node.output[0]
        for node in result.model.graph.node
        if node.op_type == "Cast" and node.input[0] in plugins and node.output[0] in result.narrowed
    }
    truths = _run(
        _with_outputs(original, [aliases.get(name, name) for name in plugins]), profile, batches
    )
    found: dict[str, list[tuple[float, float, int]]] = {name: [] for name in plugins}
    if on_gpu:
        with StagedRunner(result.model, profile, keep_all=True) as runner:
            for batch, truth in zip(batches, truths, strict=True):
                runner.infer(runner.interface.conform(batch)[0])
                program = runner.program
                assert isinstance(program, StagedProgram)
                for name in plugins.keys() & program.buffers.keys():
                    got = program.read(name)
                    error = _kernel_error(plugins[name], program, got)
                    found[name].append((error, *_drift(got, truth.get(aliases.get(name, name)))))
    else:
        for own, truth in zip(
            _run(_with_outputs(result.model, plugins), profile, batches), truths, strict=True
        ):
            for name, got in own.items():
                found[name].append((0, *_drift(got, truth.get(aliases.get(name, name)))))
    sites = []
    for name, rows in found.items():
        if rows:
            error, drift, non_finite = map(max, zip(*rows, strict=True))
            node = plugins[name]
            activation = nodes.op_of(node).activation
            sites.append(
                SiteError(
                    walk.node_name(node), activation, error if on_gpu else None, drift, non_finite
                )
            )
    return sites


def find_overflow(
    original: ModelProto, result: Rewrite, profile: Profile, batches: Sequence[Feeds]
) -> Overflow | None:
    """Looks in the original model for values too large for the type that the cast gave them."""
    model = _with_outputs(original, ())
    body, namer = list(model.graph.node), walk.Namer(model)
    watched = [n for node in body for n in node.output if n in result.narrowed]
    watched += [
        v.name for v in walk.required_inputs(model.graph) if v.type.tensor_type.elem_type == 1
    ]
    peaks = {name: namer(f"{name}.peak") for name in watched}
    for name, peak in peaks.items():
        size = namer(f"{name}.size")
        model.graph.node.append(helper.make_node("Abs", [name], [size]))
        model.graph.node.append(helper.make_node("ReduceMax", [size], [peak], keepdims=0))
        model.graph.output.add(name=peak)
    runs = list(_run(model, profile, batches))
    limit = float(float_info(PRECISIONS[result.precision]).max)
    sizes = {name: max(float(run[peak]) for run in runs) for name, peak in peaks.items()}
    large = {name for name, size in sizes.items() if limit < size < np.inf}
    involved = [node for node in body if not large.isdisjoint([*node.output, *node.input])]
    if not any(name in result.narrowed for node in involved for name in node.output):
        return None
    first = next(name for name in (*involved[0].input, *involved[0].output) if name in large)
    return Overflow(
        walk.node_name(involved[0]), sizes[first], [walk.node_name(node) for node in involved]
    )


def first_suspect(sites: Sequence[SiteError], result: Rewrite) -> tuple[str, str] | None:
    """The first site at which the error grows, and what is wrong there."""
    for site in sites:
        if site.kernel_error is not None and site.kernel_error > 1:
            return site.name, (
                f"The {site.activation} kernel at {site.name!r} disagrees with its own formula, by "
                f"{site.kernel_error:.3g} times what rounding explains. "
                "Check its `cuda` expression, "
                "or leave the site out with --exclude."
            )
    worst = float(float_info(PRECISIONS[result.precision]).eps) * 4
    for site in sites:
        if site.non_finite:
            return site.name, f"Values first turn infinite or NaN at or before {site.name!r}."
        if site.drift > min(DEFAULT_TOLERANCE["gpu"][result.precision], max(10 * worst, 1e-4)):
            return (
                site.name,
                f"The error first grows at or before {site.name!r}, from {worst:.1e} to "
                f"{site.drift:.1e}.",
            )
        worst = max(worst, site.drift)
    return None
