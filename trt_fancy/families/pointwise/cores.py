"""Finds the activations in a graph: single nodes, and subgraphs that compute one.

A *link* is the smallest pointwise subgraph through which a value depends on one earlier value. A
decomposed activation is one link, such as x * sigmoid(x), or a few in a row, such as Exp, Add, Log.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any

from trt_fancy.families.pointwise.curve import Curve
from trt_fancy.families.pointwise.identify import identify
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.ops.elementwise import Match
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.gpu.view import FLOAT_TYPES

MAX_NODES = 40
_MAX_LINKS = 8
_AFFINE = ("Add", "Sub", "Sum", "Mul", "Div", "Neg", "Identity", "Cast", "CastLike")
# A run of links is worth probing only if one of these might be a piece of something larger.
_PIECES = ("Exp", "Expm1", "Log", "Log1p", "Reciprocal", "Div", "Pow", "Sqrt")


@dataclass(frozen=True)
class Core:
    nodes: Sequence[Node]
    entry: str
    match: Match
    refusal: str | None = None


class CoreFinder:
    def __init__(
        self, scope: Scope, known: dict[Any, Match | None], taken: Set[Node] = frozenset()
    ) -> None:
        """`known` remembers what each distinct subgraph turned out to be. `taken` is left alone."""
        self._scope, self._known, self._taken = scope, known, taken
        self._parent: dict[str, str] = {}
        self._depth: dict[str, int] = {}
        self._links: dict[str, list[Node] | None] = {}
        for node in (node for node in scope.nodes if node not in taken):
            if not scope.is_static(node.output) and elementwise.is_pointwise(node, scope):
                if source := self._common_source(self._variables(node)):
                    self._parent[node.output] = source
                    self._depth[node.output] = self._depth.get(source, 0) + 1

    def _variables(self, node: Node) -> list[str]:
        return [name for name in node.sources if self._scope.constant(name) is None]

    def _common_source(self, names: list[str]) -> str | None:
        """The nearest value that alone determines all of `names`."""
        front = set(names)
        for _ in range(MAX_NODES):
            if len(front) <= 1:
                return next(iter(front), None)
            deepest = max(front, key=lambda name: self._depth.get(name, 0))
            if deepest not in self._parent:
                break
            front = front - {deepest} | {self._parent[deepest]}
        return None

    def _link(self, output: str) -> list[Node] | None:
        if output not in self._links and output in self._parent:
            members: set[Node] = set()
            pending = [output]
            while pending and len(members) <= MAX_NODES:
                name = pending.pop()
                node = self._scope.producer(name)
                if name != self._parent[output] and node and node not in members:
                    members.add(node)
                    pending += self._variables(node)
            self._links[output] = None if pending else sorted(members, key=lambda node: node.index)
        return self._links.get(output)

    def _is_affine(self, link: list[Node]) -> bool:
        node = link[-1]
        variables = self._variables(node)
        if len(link) > 1 or node.op not in _AFFINE:
            return False
        return (
            variables == node.sources[:1]
            if node.op == "Div"
            else node.op != "Mul" or len(variables) == 1
        )

    def _widened_span(self, output: str) -> tuple[list[Node], str] | None:
        """From a Cast to a wider type to the Cast back that gives `output`."""
        info, last = self._scope.info, self._scope.producer(output)
        if not last or last.op not in ("Cast", "CastLike"):
            return None
        nodes: list[Node] = []
        entry = output
        for _ in range(2 * _MAX_LINKS):
            link = self._link(entry)
            if not link or (len(link) == 1 and link[0].op in elementwise.CLAMPS):
                break
            nodes, entry = [*link, *nodes], self._parent[entry]
            if info(entry).dtype == info(output).dtype:
                return (nodes, entry) if 2 < len(nodes) <= MAX_NODES else None
        return None

    def _spans(self, output: str) -> Iterator[tuple[list[Node], str]]:
        """Subgraphs that end at `output` and might be an activation, longest first.

        Affine links and clamps at either end are left out: the kernel takes those exactly, and a
        clamp such as max(sigmoid(x), 1e-20) is too slight to be seen by probing.
        """

        def can_end(link: list[Node]) -> bool:
            return not self._is_affine(link) and not (
                len(link) == 1 and link[0].op in elementwise.CLAMPS
            )

        if widened := self._widened_span(output):
            return iter([widened])
        spans: list[tuple[list[Node], str]] = []
        nodes: list[Node] = []
        has_piece = False
        for count in range(_MAX_LINKS):
            link = self._link(output)
            if not link or len(nodes) + len(link) > MAX_NODES or not (count or can_end(link)):
                break
            nodes, output = [*link, *nodes], self._parent[output]
            if can_end(link):
                has_piece = has_piece or any(node.op in _PIECES for node in link[-1:])
                if has_piece if count else len(link) > 1 or link[0].op == "Mul":
                    spans.append((nodes, output))
        return reversed(spans)

    def _identify(self, nodes: list[Node], entry: str) -> Match | None:
        dtype, *inner = (
            self._scope.info(name).dtype for name in (entry, *(n.output for n in nodes))
        )
        # A cast to a narrower type rounds on purpose, which probes in float64 would not see.
        exact = {dtype, "float32", "float64", "bool", ""}
        if dtype not in FLOAT_TYPES or inner[-1] != dtype or not exact.issuperset(inner):
            return None
        try:
            curve = Curve(nodes, entry, self._scope)
        except ValueError:  # its constants do not broadcast with each other
            return None
        signature = curve.signature
        if signature not in self._known:
            self._known[signature] = identify(curve)
        return self._known[signature]

    def _leak(self, nodes: list[Node]) -> str | None:
        members = set(nodes)
        for node in nodes[:-1]:
            if node.output in self._scope.outputs:
                return f"fusing would hide {node.output!r}, which is a graph output"
            for reader in self._scope.readers(node.output):
                if reader not in members:
                    return f"fusing would hide {node.output!r}, which {reader.name!r} also reads"
        return None

    def __iter__(self) -> Iterator[Core]:
        """Last first, so that a whole activation claims its nodes before any of its parts does."""
        claimed = set(self._taken)
        for node in reversed(self._scope.nodes):
            if node in claimed or self._scope.is_static(node.output):
                continue
            for nodes, entry in self._spans(node.output):
                if match := self._identify(nodes, entry):
                    refusal = self._leak(nodes)
                    yield Core(nodes, entry, match, refusal)
                    if not refusal:
                        claimed.update(nodes)
                        break
            if node not in claimed and (found := elementwise.native(node, self._scope)):
                yield Core([node], *found)
