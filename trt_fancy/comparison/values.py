"""Reads the values inside a model, those in its branches and loops too."""

import logging
from collections.abc import Callable, Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trt_fancy.graph import walk
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.runtime.runner import Runner

_log = logging.getLogger(__name__)
_AT_ONCE = 2**26
"""How many elements one run fetches."""
_UNKNOWN_SIZE = 2**19

Opener = Callable[[ModelProto], Runner]


def _add_output(graph: GraphProto, name: str) -> None:
    graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))


def _through(node: NodeProto, name: str, namer: walk.Namer) -> str | None:
    """A new output of `node` that gives the value `name` of its subgraphs, stacked over a loop."""
    graphs = walk.subgraphs(node)
    inner = [_as_float(graph, name, namer) for graph in graphs]
    if not any(inner):
        return None
    for graph, own in zip(graphs, inner, strict=True):
        if own is None:  # the other branch
            own, zero = namer("nothing"), numpy_helper.from_array(np.zeros((), np.float32))
            graph.node.append(helper.make_node("Constant", [], [own], value=zero))
        _add_output(graph, own)
    for attribute in node.attribute:
        if attribute.name in ("scan_output_axes", "scan_output_directions"):
            attribute.ints.append(0)
    node.output.append(namer(f"{name}.lifted"))
    return node.output[-1]


def _as_float(graph: GraphProto, name: str, namer: walk.Namer) -> str | None:
    """A new FP32 value of `graph` that equals `name`, if that is made in it at any depth."""
    for node in graph.node:
        if name in node.output:
            graph.node.append(helper.make_node("Cast", [name], [namer(name)], to=TensorProto.FLOAT))
            return graph.node[-1].output[0]
        if node.op_type in ("If", "Loop", "Scan") and (lifted := _through(node, name, namer)):
            return lifted
    return None


def in_order(scope: Scope) -> Iterator[tuple[Node, Scope]]:
    """Every node, with those of a subgraph just before their owner."""
    for node in scope.nodes:
        for child in scope.subgraphs(node):
            yield from in_order(child)
        yield node, scope


class Values:
    """What a model computes on one batch, as FP32. A run fetches a value with its neighbours."""

    def __init__(self, model: ModelProto, batch: Feeds, opener: Opener) -> None:
        self._model, self._batch, self._opener = walk.copy_of(model), batch, opener
        Inliner(Graph(self._model))
        self.root = Graph(self._model, {name: array.shape for name, array in batch.items()})
        self.makers = {
            name: (node, scope)
            for node, scope in in_order(self.root)
            for name in node.proto.output
            if name
        }
        self._sizes = {
            name: scope.info(name).count or _UNKNOWN_SIZE
            for name, (_, scope) in self.makers.items()
            if scope.info(name).dtype not in ("", "object") and not scope.is_static(name)
        }
        self._fetched: Feeds = {}

    def dtype(self, name: str) -> str:
        scope = self.makers[name][1] if name in self.makers else self.root
        return scope.info(name).dtype

    def _neighbours(self, name: str) -> list[str]:
        names = list(self._sizes)
        centre = names.index(name)
        near = [names[i] for i in sorted(range(len(names)), key=lambda i: abs(i - centre))]
        totals = np.cumsum([self._sizes[own] for own in near])
        return near[: max(int(np.searchsorted(totals, _AT_ONCE)), 1)]

    def _fetch(self, names: list[str]) -> Feeds:
        model, namer = walk.copy_of(self._model), walk.Namer(self._model)
        copies = {name: own for name in names if (own := _as_float(model.graph, name, namer))}
        for own in copies.values():
            _add_output(model.graph, own)
        with self._opener(model) as runner:
            arrays = runner.infer(runner.interface.conform(self._batch)[0])
        return {name: arrays[own] for name, own in copies.items()}

    def get(self, name: str) -> np.ndarray | None:
        """None for a weight, and for what the model lacks or cannot give."""
        if name in self._batch:
            return self._batch[name].astype(np.float32, copy=False)
        if name in self._sizes and name not in self._fetched:
            self._fetched = {}
            try:
                self._fetched = self._fetch(self._neighbours(name))
            except FancyError as error:  # as when a value changes its shape from turn to turn
                outer = {n: size for n, size in self._sizes.items() if not self.makers[n][1].parent}
                if len(outer) == len(self._sizes):
                    raise
                _log.info("The values inside loops and branches cannot be read: %s", error)
                self._sizes = outer
                return self.get(name)
        return self._fetched.get(name)
