"""How far a model moves when values near a tie go the other way, as at a quantiser or a TopK.

Any two runtimes differ in that way, by far more than their own rounding, in FP32 too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from trt_fancy.comparison import metrics
from trt_fancy.comparison.criteria import Outputs
from trt_fancy.graph import walk
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.rewriting.precision.quantised import QUANTISE, has_patterns
from trt_fancy_plugins.io.tensors import is_float

_NUDGE = 2.0**-8  # half a step of INT8, at its largest value
_MARGIN = 2


def nudged(
    model: ModelProto, wanted: Callable[[Node, Scope], bool], steps: Iterator[float], noisy: bool
) -> ModelProto | None:
    """A copy in which the first operand of each `wanted` node grows by a share, the next of
    `steps`. If `noisy`, that is times seeded noise for each element. None if no node is wanted."""
    Inliner(Graph(model := walk.copy_of(model)))
    namer, count = walk.Namer(model), 0
    made: list[NodeProto] = []

    def emit(op_type: str, *inputs: str, **attributes: object) -> str:
        made.append(helper.make_node(op_type, inputs, [namer("nudged")], **attributes))  # type: ignore[arg-type]
        return made[-1].output[0]

    for scope in Graph(model).walk():
        made.clear()
        for node in scope.nodes:
            dtype = scope.info(node.sources[0]).dtype if wanted(node, scope) else ""
            if dtype in ("float16", "float32") and not scope.is_static(node.output):
                value, count = node.sources[0], count + 1
                one, step = (
                    emit("Constant", value=numpy_helper.from_array(np.array(number, dtype)))
                    for number in (1, next(steps))
                )
                if noisy:
                    step = emit("Mul", step, emit("RandomNormalLike", value, seed=float(count)))
                node.proto.input[0] = emit("Mul", value, emit("Add", one, step))
            made.append(node.proto)
        walk.replace_nodes(scope.proto, made)
    return model if count else None


def nudged_copies(model: ModelProto) -> Iterator[ModelProto]:
    """Copies whose quantisers get slightly more and less in turn. None if only weights have any."""
    for step in (_NUDGE, -_NUDGE) if has_patterns(model) else ():
        if copy := nudged(model, lambda node, _: node.op == QUANTISE, cycle((step, -step)), False):
            yield copy


def needed_shares(reference: Outputs, runs: Sequence[Outputs]) -> dict[str, float]:
    """For each float output, the tolerance that covers the runs of the copies with a margin."""
    shares = {}
    for name, arrays in reference.items():
        if runs and is_float(arrays[0].dtype.name):
            unit = replace(metrics.default_tolerance(arrays, "fp16"), column=0)
            usage = max(metrics.measure(run[name], arrays, unit).usage for run in runs)
            shares[name] = min(_MARGIN * usage * unit.rtol, metrics.WIDEST_TOLERANCE)
    return shares
