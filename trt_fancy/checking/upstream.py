"""An output that is ranked or sampled may vary so much that any result passes. The values that it
is ranked or sampled from do not, so those are checked in its place.
"""

import logging
from dataclasses import replace

from onnx import ModelProto, TensorProto, helper

from trt_fancy.checking.reference import Reference, Verdict
from trt_fancy.checking.report import TELLING
from trt_fancy.checking.variation import CHOOSERS
from trt_fancy.comparison.case import as_reference
from trt_fancy.comparison.windows import Opener
from trt_fancy.graph import walk
from trt_fancy.graph.inline import without_plugins
from trt_fancy.graph.scope import Graph
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.tensors import is_float

_log = logging.getLogger(__name__)
_MOST = 16


def _last_steady(model: ModelProto) -> list[str]:
    """The computed floats that go into the first choice, or that first meet random numbers."""
    root, unsteady, found = Graph(model), set[str](), list[str]()
    for node in root.nodes:
        varies = walk.is_random(node.proto) or node.op in CHOOSERS
        if node.op not in ("Shape", "Size") and (varies or not unsteady.isdisjoint(node.sources)):
            unsteady.update(node.proto.output)
            found += [name for name in node.sources if name not in unsteady and root.producer(name)]
    floats = [n for n in found if is_float(root.info(n).dtype) and not root.is_static(n)]
    return list(dict.fromkeys(floats))[-_MOST:]


def _ending_at(model: ModelProto, names: list[str]) -> ModelProto:
    graph = (model := walk.copy_of(model)).graph
    outputs = {value.name for value in graph.output}
    del graph.output[:]
    for name in names:
        own = f"{name} inside"
        graph.node.append(helper.make_node("Cast", [name], [own], to=TensorProto.FLOAT))
        graph.output.append(helper.make_tensor_value_info(own, TensorProto.FLOAT, None))
    walk.prune(graph, outputs)
    return model


def with_upstream(
    verdicts: list[Verdict], reference: Reference, rewritten: ModelProto, opener: Opener
) -> list[Verdict]:
    """An output whose limit tells nothing becomes wrong if those values of `rewritten` are."""
    loose = [v for v in verdicts if v.passed and any(own.limit > TELLING for own in v.outputs)]
    if not loose:
        return verdicts
    plain, faults = without_plugins(rewritten), {}
    made = {name for node in plain.graph.node for name in node.output}
    if not (names := [name for name in _last_steady(reference.spelled) if name in made]):
        return verdicts
    start, profile = _ending_at(reference.spelled, names), reference.profile
    try:
        with as_reference(start, profile) as true, opener(_ending_at(plain, names), profile) as own:
            inner = Reference(start, true, reference.precision)
            for sample in dict.fromkeys(verdict.sample for verdict in loose):
                inner.add([sample.feeds])
                if not (found := inner.judge(own, inner.samples[-1])).passed:
                    faults[sample] = max(found.outputs, key=lambda output: output.usage)
    except FancyError as error:
        _log.info("The values inside the model could not be checked: %s", error)

    def amended(verdict: Verdict) -> Verdict:
        problem = f"is made from a wrong value: {faults[verdict.sample]}"
        outputs = [replace(o, problem=problem) if o.limit > TELLING else o for o in verdict.outputs]
        return Verdict(outputs, verdict.sample)

    return [amended(own) if own in loose and own.sample in faults else own for own in verdicts]
