"""The bytes that groups of a model's nodes must move, and how long that takes."""

from collections import defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass

from onnx import ModelProto

from trt_fancy.graph.ops.categories import CASTS, CONVOLUTIONS, MATRIX_PRODUCTS, RECURRENT, VIEWS
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting.estimate import Estimate
from trt_fancy_plugins.gpu.view import Shape

_PRODUCTS = CONVOLUTIONS | MATRIX_PRODUCTS | RECURRENT | {"Attention"}
_LAUNCH_US = 2.5


@dataclass(frozen=True)
class CopySpeed:
    bytes_per_us: float
    """The bytes that a large copy reads and writes in a microsecond."""

    def microseconds(self, nbytes: float, launches: int = 1) -> float:
        return launches * _LAUNCH_US + nbytes / self.bytes_per_us


class Traffic:
    """The nodes that do work at run time, by name. Casts and views are seen through, since they
    cost nothing inside another node's kernel."""

    def __init__(self, model: ModelProto, shapes: Mapping[str, Shape]) -> None:
        graph = Graph(model)
        estimate, origins = Estimate(graph, shapes), dict[str, str]()
        self.names = {node.name for node in graph.nodes}
        """Those of all the nodes, whether they do work or not."""
        self.products: list[str] = []
        """The convolutions and matrix products, in graph order."""
        self._inputs: dict[str, list[str]] = {}
        self._outputs: dict[str, list[str]] = {}
        self._nbytes: dict[str, int] = {}
        self._makers: dict[str, str] = {}
        self._readers = defaultdict[str, set[str]](set)
        for node in (node for node in graph.nodes if not graph.is_static(node.output)):
            for name in filter(None, (*node.sources, *node.proto.output)):
                self._nbytes.setdefault(name, estimate.nbytes(name))
            sources = [origins.get(name, name) for name in node.sources if name]
            if node.op in CASTS | VIEWS:
                origins[node.output] = origin = sources[0]
                self._nbytes[origin] = min(self._nbytes[origin], self._nbytes[node.output])
                continue
            self._inputs[node.name] = sources
            self._outputs[node.name] = [name for name in node.proto.output if name]
            self._makers.update((name, node.name) for name in self._outputs[node.name])
            self.products += [node.name] if node.op in _PRODUCTS else []
            for name in sources:
                self._readers[name].add(node.name)
        self._given_out = {origins.get(name, name) for name in graph.outputs}

    def __contains__(self, node: str) -> bool:
        return node in self._inputs

    def sources(self, node: str) -> set[str]:
        """The nodes whose results `node` reads."""
        return {self._makers[name] for name in self._inputs[node] if name in self._makers}

    def reads(self, nodes: Set[str]) -> list[int]:
        """The bytes of each tensor that one kernel for all of `nodes` would read."""
        names = {name for node in nodes for name in self._inputs[node]}
        return [self._nbytes[name] for name in names if self._makers.get(name) not in nodes]

    def written(self, nodes: Set[str]) -> int:
        """The bytes of their results that anything else needs."""
        return sum(
            self._nbytes[name]
            for node in nodes
            for name in self._outputs[node]
            if name in self._given_out or not self._readers[name] <= nodes
        )

    def moved(self, nodes: Set[str]) -> int:
        return sum(self.reads(nodes)) + self.written(nodes)
