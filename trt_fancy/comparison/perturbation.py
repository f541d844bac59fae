"""Perturbs a model, so that values near a tie go the other way, as at a quantiser or a TopK.

Any two runtimes differ in that way, by far more than their rounding errors, in FP32 too.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle

from onnx import ModelProto

from trt_fancy.comparison import metrics
from trt_fancy.comparison.criteria import Outputs
from trt_fancy.graph import walk
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.precision.quantised import has_patterns
from trt_fancy_plugins.io.tensors import is_float

_HALF_STEP = 2.0**-8  # of INT8, relative to its largest value
_MARGIN = 2


def perturbed(
    model: ModelProto, wanted: Callable[[Node, Scope], bool], steps: Iterator[float], noisy: bool
) -> ModelProto | None:
    """Returns a copy that multiplies the first input of each `wanted` node by 1 + the next step.

    If `noisy`, each element's step is scaled by seeded noise. Returns None if no node is wanted.
    """
    Inliner(graph := Graph(walk.copy_of(model)))
    count = 0
    for scope in graph.walk():
        for node in (node for node in scope.nodes if wanted(node, scope)):
            dtype = scope.dtype(tensor := node.sources[0])
            if dtype in ("float16", "float32") and not scope.is_static(node.output):
                before, count = scope.before(node), count + 1
                step = before.constant(next(steps), dtype)
                if noisy:
                    noise = before.emit("RandomNormalLike", tensor, seed=float(count))
                    step = before.emit("Mul", step, noise)
                factor = before.emit("Add", before.constant(1, dtype), step)
                node.set_input(0, before.emit("Mul", tensor, factor))
    return graph.save() if count else None


def quantisation_tolerances(
    model: ModelProto, reference: Outputs, run: Callable[[ModelProto], Outputs]
) -> dict[str, float]:
    """Finds the relative tolerance that each float output needs if the quantisers get slightly
    more and less in turn. The result is empty if only weights are quantised."""
    runs, needed = [], {}
    for step in (_HALF_STEP, -_HALF_STEP) if has_patterns(model) else ():
        steps = cycle((step, -step))
        if copy := perturbed(model, lambda node, _: node.op == "QuantizeLinear", steps, False):
            runs.append(run(copy))
    for name, arrays in reference.items():
        if runs and is_float(arrays[0].dtype.name):
            unit = replace(metrics.default_tolerance(arrays, "fp16"), column=0)
            ratio = max(metrics.measure(got[name], arrays, unit).error_ratio for got in runs)
            needed[name] = min(_MARGIN * ratio * unit.rtol, metrics.WIDEST_TOLERANCE)
    return needed
