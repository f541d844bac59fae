"""Reads the tensors inside a model, those in its branches and loops too."""

import logging
from collections.abc import Iterable

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from trt_fancy.comparison.case import run_on, shapes_of
from trt_fancy.comparison.windows import Opener
from trt_fancy.graph import walk
from trt_fancy.graph.dataflow import in_order
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.ops.categories import CONTROL_FLOW
from trt_fancy.graph.scope import Graph, Scope
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.profiles import Profile

_log = logging.getLogger(__name__)
_ELEMENTS_PER_RUN, _UNKNOWN_SIZE = 2**26, 2**19
_ZERO = numpy_helper.from_array(np.zeros((), np.float32))


def _add_output(scope: Scope, name: str) -> None:
    scope.proto.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    scope.outputs.add(name)


def _fp32_copy(scope: Scope, name: str) -> str | None:
    """Gives `scope` an FP32 copy of a tensor that is produced in it at any depth.

    A tensor in a subgraph leaves through a new output of its node, stacked over a loop's turns.
    """
    if scope.producer(name):
        return scope.at_end().cast(name, "float32", scope.new_name(f"{name} inside"))
    for node in (node for node in scope.nodes if node.op in CONTROL_FLOW):
        copies = {inner: _fp32_copy(inner, name) for inner in scope.subgraphs(node)}
        if any(copies.values()):
            for inner, copy in copies.items():  # the other branch of an If gives a zero
                _add_output(inner, copy or inner.at_end().emit("Constant", value=_ZERO))
            for key in node.attributes.keys() & {"scan_output_axes", "scan_output_directions"}:
                node.set_attributes(**{key: [*node.attributes[key], 0]})
            node.set_outputs([*node.proto.output, scope.new_name(f"{name} inside")])
            return node.proto.output[-1]
    return None


def expose(graph: Graph, names: Iterable[str]) -> dict[str, str]:
    """Adds an FP32 output for each of these tensors that the graph has, and maps them to those."""
    outputs = {name: copy for name in names if (copy := _fp32_copy(graph, name))}
    for output in outputs.values():
        _add_output(graph, output)
    return outputs


class Values:
    """The tensors that a model computes on one batch, in FP32. One run fetches many neighbours."""

    def __init__(self, model: ModelProto, batch: Feeds, opener: Opener, profile: Profile) -> None:
        self._batch, self._opener, self._profile = batch, opener, profile
        self.root = Graph(walk.copy_of(model), shapes_of(batch))
        Inliner(self.root)
        self.makers = {
            name: (node, scope)
            for node, scope in in_order(self.root)
            for name in node.proto.output
            if name
        }
        self._sizes = {
            name: scope.info(name).count or _UNKNOWN_SIZE
            for name, (_, scope) in self.makers.items()
            if scope.dtype(name) not in ("", "object") and not scope.is_static(name)
        }
        self._fetched: Feeds = {}

    def dtype(self, name: str) -> str:
        scope = self.makers[name][1] if name in self.makers else self.root
        return scope.dtype(name)

    def _neighbours(self, name: str) -> list[str]:
        names = list(self._sizes)
        centre = names.index(name)
        near = [names[i] for i in sorted(range(len(names)), key=lambda i: abs(i - centre))]
        totals = np.cumsum([self._sizes[other] for other in near])
        return near[: max(int(np.searchsorted(totals, _ELEMENTS_PER_RUN)), 1)]

    def _fetch(self, names: list[str]) -> Feeds:
        outputs = expose(graph := Graph(walk.copy_of(self.root.model)), names)
        with self._opener(graph.save(), self._profile) as runner:
            arrays = run_on(runner, self._batch)
        return {name: arrays[output] for name, output in outputs.items()}

    def get(self, name: str) -> np.ndarray | None:
        """Returns None for a weight, and for a tensor that the model lacks or cannot give."""
        if name in self._batch:
            return self._batch[name].astype(np.float32, copy=False)
        if name in self._sizes and name not in self._fetched:
            self._fetched = {}
            try:
                self._fetched = self._fetch(self._neighbours(name))
            except FancyError as error:  # as when a tensor changes its shape from turn to turn
                outer = {n: size for n, size in self._sizes.items() if not self.makers[n][1].parent}
                if len(outer) == len(self._sizes):
                    raise
                _log.info("The tensors inside loops and branches cannot be read: %s", error)
                self._sizes = outer
                return self.get(name)
        return self._fetched.get(name)
