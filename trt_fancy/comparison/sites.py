"""Checks each plugin where it stands: its kernel against float64, and its drift."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from trt_fancy.comparison.blocks import Summary, values_of
from trt_fancy.comparison.case import Case, as_reference, on_cpu, run_on
from trt_fancy.comparison.metrics import DEFAULT_TOLERANCE
from trt_fancy.comparison.scales import mask_level
from trt_fancy.comparison.values import Values
from trt_fancy.graph import nodes, walk
from trt_fancy.graph.dtypes import float_info
from trt_fancy.rewriting.rewrite import Rewrite
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import PRECISIONS, Precision
from trt_fancy_plugins.ops.operator import BaseOperator, GeneratedOperator
from trt_fancy_plugins.runtime.gpu import GpuRunner
from trt_fancy_plugins.runtime.steps import PluginStep


@dataclass(frozen=True)
class SiteError:
    """How far off one plugin is."""

    name: str
    activation: str
    kernel_error: float | None
    """The plugin's worst error on the inputs that it met, in multiples of what rounding explains.
    None without a GPU."""
    drift: float
    """How far its output is from the original model's, as RMS error over RMS value."""
    non_finite: int

    @property
    def wrong(self) -> bool:
        return self.kernel_error is not None and self.kernel_error > 1


def kernel_error(op: BaseOperator, inputs: Sequence[np.ndarray], *outputs: np.ndarray) -> float:
    worst = 0.0
    with np.errstate(all="ignore"):
        for got, (expected, allowed) in zip(outputs, op.expected(inputs), strict=True):
            fits = np.abs(expected) < float(float_info(got.dtype.name).max)
            error = np.abs(got.astype(np.float64) - expected)
            ratio = np.where(error == 0, 0, error / allowed)[fits & np.isfinite(allowed)]
            worst = np.nan_to_num(ratio, nan=np.inf, posinf=np.inf).max(initial=worst)
    return float(worst)


def _step_error(step: PluginStep, arrays: Sequence[np.ndarray]) -> float:
    count = len(step.inputs)
    return kernel_error(step.stage.op, arrays[:count], *arrays[count:])


def drift(got: np.ndarray, true: np.ndarray | None) -> tuple[float, int]:
    """Returns the RMS error over the RMS value, and how many elements are wrongly not finite."""
    if true is None or true.shape != got.shape:
        return 0.0, 0
    mask, sizes, errors = mask_level([true]), Summary(), Summary()
    for a, b in zip(values_of([got]), values_of([true]), strict=True):
        judged = np.isfinite(b) & ~((b <= mask) & (a < b / 2))
        sizes.add(b[judged])
        errors.add(a[judged] - b[judged])
    return (errors.typical / sizes.typical if sizes.typical else 0.0), sizes.count - errors.count


def _launched(runner: GpuRunner, batch: Feeds) -> dict[str, PluginStep]:
    """Runs the batch, and returns the plugin steps by the names of their outputs."""
    run_on(runner, batch)
    steps = runner.binding.steps
    return {step.stage.value: step for step in steps if isinstance(step, PluginStep)}


def _arrays(step: PluginStep) -> list[np.ndarray]:
    """Reads the step's inputs and then its outputs, in the layout that its operator takes."""
    return [tensor.read(view) for tensor, view in zip(step.tensors, step.views, strict=True)]


def _plugins(result: Rewrite) -> list[NodeProto]:
    return [node for node in result.model.graph.node if walk.is_plugin(node)]


def worst_kernel_error(runner: GpuRunner, batch: Feeds) -> float:
    """Checks one site for each kernel and shape, and stops at the first that is wrong."""
    seen, worst = set(), 0.0
    for step in _launched(runner, batch).values():
        kind = repr((op := step.stage.op, step.views))
        if kind not in seen and worst <= 1:
            seen.add(kind)
            worst = max(worst, _step_error(step, op.excerpt(_arrays(step))))
    return worst


def original_name(node: NodeProto, result: Rewrite, position: int = 0) -> str:
    """The cast renames a plugin's output where that is also an output of the model."""
    name = node.output[position]
    readers = (other for other in result.model.graph.node if other.input[:1] == [name])
    casts = (r.output[0] for r in readers if r.op_type == "Cast" and r.output[0] in result.narrowed)
    return name if name in result.narrowed else next(casts, name)


def _largest_output(node: NodeProto) -> int:
    """The position of the output whose drift is reported."""
    if not walk.is_region(node):
        return 0
    outputs = nodes.generated_op(node).dimensions[len(node.input) :]
    return int(np.argmax([sum(map(bool, dims)) for dims in outputs]))


def _in_order_of(op: GeneratedOperator, step: PluginStep, at: int, got: np.ndarray) -> np.ndarray:
    """Undoes the Transpose that the layout may have given a region's tensor at that position."""
    assert isinstance(step.stage.op, GeneratedOperator)
    wanted, written = (each.dimensions[at] for each in (op, step.stage.op))
    long = got.squeeze(tuple(at for at, dim in enumerate(written) if not dim))
    order = [[dim for dim in written if dim].index(dim) for dim in wanted if dim]
    return np.expand_dims(long.transpose(order), [at for at, dim in enumerate(wanted) if not dim])


def _measured(
    case: Case, result: Rewrite, runner: GpuRunner | None, batch: Feeds
) -> Iterator[tuple[str, tuple[float, float, int]]]:
    truth = Values(case.original, batch, as_reference, case.profile)
    steps = _launched(runner, batch) if runner else {}
    emulated = None if runner else Values(result.model, batch, on_cpu, case.profile)
    for node in _plugins(result):
        name, position, got, error = node.output[0], _largest_output(node), None, 0.0
        if emulated:
            got = emulated.get(node.output[position])
        elif name in steps:
            step, arrays = steps[name], _arrays(steps[name])
            got, error = arrays[len(step.inputs) + position], _step_error(step, arrays)
            if walk.is_region(node):
                got = _in_order_of(nodes.generated_op(node), step, len(step.inputs) + position, got)
        if got is not None:
            yield name, (error, *drift(got, truth.get(original_name(node, result, position))))


def check_sites(
    case: Case, result: Rewrite, runner: GpuRunner | None, batches: Sequence[Feeds]
) -> list[SiteError]:
    """Returns the worst errors over `batches` of each plugin of the main graph, in graph order.

    `runner` keeps all its tensors. Without one, the model runs on the CPU.
    """
    found: dict[str, list[tuple[float, float, int]]] = {}
    for batch in batches if result.plugin_nodes else ():
        for name, errors in _measured(case, result, runner, batch):
            found.setdefault(name, []).append(errors)
    sites = []
    for node in _plugins(result):
        if measured := found.get(node.output[0]):
            error, drift, non_finite = map(max, zip(*measured, strict=True))
            name, activation = walk.node_name(node), nodes.op_of(node).activation
            sites.append(SiteError(name, activation, error if runner else None, drift, non_finite))
    return sites


def first_to_drift(sites: Sequence[SiteError], precision: Precision) -> tuple[str, str] | None:
    """Returns the first site at which the error grows, and a sentence that says so."""
    worst = float(float_info(PRECISIONS[precision]).eps) * 4
    for site in sites:
        where = f"at or before {site.name!r}"
        if site.non_finite:
            return site.name, f"Values first turn infinite or NaN {where}."
        if site.drift > min(DEFAULT_TOLERANCE["gpu"][precision], max(10 * worst, 1e-4)):
            growth = f"from {worst:.1e} to {site.drift:.1e}"
            return site.name, f"The error first grows {where}, {growth}."
        worst = max(worst, site.drift)
    return None
