"""Follows tensors through a graph, forwards or backwards, and into and out of its subgraphs."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Generic, TypeVar

from trt_fancy.graph.scope import Node, Scope

T = TypeVar("T")


def reach(
    starts: Iterable[T], neighbours: Callable[[T], Iterable[T]], seen: set[T] | None = None
) -> list[T]:
    """Searches breadth first from `starts`. It skips what is in `seen`, and adds to that set."""
    found, pending, seen = [], deque(starts), set() if seen is None else seen
    while pending:
        if (item := pending.popleft()) not in seen:
            seen.add(item)
            found.append(item)
            pending.extend(neighbours(item))
    return found


def origin(name: str, scope: Scope, through: Container[str], position: int = 0) -> str:
    """Follows a tensor back through these operators, by their input at `position`."""
    while (node := scope.producer(name)) and node.op in through:
        name = node.sources[position]
    return name


def producer_op(name: str, scope: Scope) -> str:
    """The standard operator that produces a tensor in this scope, or ""."""
    return node.op if (node := scope.producer(name)) else ""


def in_order(scope: Scope) -> Iterator[tuple[Node, Scope]]:
    """Yields every node with its scope. A subgraph's nodes come just before their parent node."""
    for node in scope.nodes:
        for child in scope.subgraphs(node):
            yield from in_order(child)
        yield node, scope


def _entering(node: Node, child: Scope) -> Iterator[tuple[str, str]]:
    return zip(node.proto.input[::-1], [v.name for v in child.proto.input][::-1], strict=False)


def _leaving(node: Node, child: Scope) -> Iterator[tuple[str, str]]:
    """The outputs are paired from the last, because a Loop's body also gives its condition."""
    return zip([v.name for v in child.proto.output][::-1], node.proto.output[::-1], strict=False)


class ForwardAnalysis(ABC, Generic[T]):
    """Works out a fact about each tensor in one pass. A loop's body is visited once."""

    def __init__(self) -> None:
        self.facts: dict[str, T] = {}

    @abstractmethod
    def visit(self, node: Node, scope: Scope) -> None:
        """Records the facts about the node's outputs. Its subgraphs have been visited."""

    @abstractmethod
    def join(self, earlier: T | None, result: T | None) -> T | None:
        """Merges the fact about a subgraph's result into the fact about its node's output."""

    def of(self, name: str, scope: Scope) -> T | None:
        return self.facts.get(name)

    def run(self, scope: Scope) -> None:
        for node in scope.nodes:
            for child in scope.subgraphs(node):
                for outer, inner in _entering(node, child):
                    self._record(inner, self.of(outer, scope))
                self.run(child)
            self.visit(node, scope)
            for child in scope.subgraphs(node):
                for inner, outer in _leaving(node, child):
                    self._record(outer, self.join(self.facts.get(outer), self.facts.get(inner)))

    def _record(self, name: str, fact: T | None) -> None:
        if fact is not None:
            self.facts[name] = fact


class BackwardSearch:
    """Follows tensors back to what they are computed from, through `nodes` and round loops."""

    def __init__(self, nodes: Iterable[tuple[Node, Scope]]) -> None:
        self.nodes = list(nodes)
        self._producers: dict[str, list[tuple[Node, Scope]]] = defaultdict(list)
        self._aliases: dict[str, list[str]] = defaultdict(list)
        for node, scope in self.nodes:
            for name in node.proto.output:
                self._producers[name].append((node, scope))
            for child in scope.subgraphs(node):
                pairs = [*_entering(node, child), *_leaving(node, child)]
                if node.op == "Loop":
                    carried = zip(child.proto.output, child.proto.input[1:], strict=False)
                    pairs += [(result.name, state.name) for result, state in carried]
                for source, target in pairs:
                    self._aliases[target].append(source)

    def producers(self, names: Iterable[str]) -> list[tuple[Node, Scope]]:
        return [pair for name in names for pair in self._producers[name]]

    def upstream(
        self,
        names: Iterable[str],
        follow: Callable[[Node, Scope, str], Iterable[str]],
        seen: set[str] | None = None,
    ) -> list[str]:
        """Returns the tensors that it reaches from `names`, those included.

        `follow` is given each tensor with its producer, and returns the inputs to go on from.
        """

        def sources(name: str) -> Iterator[str]:
            yield from self._aliases[name]
            for node, scope in self._producers[name]:
                yield from follow(node, scope, name)

        return reach(names, sources, seen)
