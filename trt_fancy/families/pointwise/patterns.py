"""Finds the activations in a graph: single nodes, and subgraphs that compute one.

The pointwise nodes are first cut into segments. A segment is the smallest subgraph that computes a
tensor from one earlier tensor and constants. A decomposed activation is one segment, such as
x * sigmoid(x), or a few in sequence, such as Exp, Add, Log.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from trt_fancy.families.pointwise.function import PointwiseFunction
from trt_fancy.families.pointwise.identify import identify
from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.ops.categories import CASTS
from trt_fancy.graph.ops.elementwise import Match
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.gpu.view import FLOAT_TYPES

MAX_NODES = 40
_MAX_SEGMENTS = 8
_AFFINE = ("Add", "Sub", "Sum", "Mul", "Div", "Neg", "Identity", *CASTS)
# Several segments are probed together only if one of them ends in one of these operators.
_PARTS = ("Exp", "Expm1", "Log", "Log1p", "Reciprocal", "Div", "Pow", "Sqrt")


@dataclass(frozen=True)
class ActivationPattern:
    """The `nodes` that apply the activation `match` to the tensor `entry`.

    refusal: why the nodes cannot be fused, if they cannot.
    """

    nodes: Sequence[Node]
    entry: str
    match: Match = field(default_factory=lambda: Match("linear"))
    refusal: str | None = None

    @property
    def is_clamp(self) -> bool:
        """Whether it only clips by numbers, so that it can be the clamp of another activation."""
        is_plain = (self.match.pre_gain, self.match.gain, self.match.offset) == (1, 1, 0)
        return is_plain and elementwise.clip_bounds(self.match) is not None


class PatternFinder:
    """Iterates over the activation patterns of one scope that contain none of the `taken` nodes."""

    def __init__(
        self, scope: Scope, known: dict[Any, Match | None], taken: Set[Node] = frozenset()
    ) -> None:
        """`known` caches the match of each distinct subgraph, and may be shared between scopes."""
        self._scope, self._known, self._taken = scope, known, taken
        self._parent: dict[str, str] = {}
        self._depth: dict[str, int] = {}
        self._segments: dict[str, list[Node] | None] = {}
        for node in (node for node in scope.nodes if node not in taken):
            if not scope.is_static(node.output) and elementwise.is_pointwise(node, scope):
                if source := self._common_source(self._variables(node)):
                    self._parent[node.output] = source
                    self._depth[node.output] = self._depth.get(source, 0) + 1

    def _variables(self, node: Node) -> list[str]:
        return [name for name in node.sources if self._scope.constant(name) is None]

    def _common_source(self, names: list[str]) -> str | None:
        """Returns the nearest tensor that alone determines all of `names`."""
        front = set(names)
        for _ in range(MAX_NODES):
            if len(front) <= 1:
                return next(iter(front), None)
            deepest = max(front, key=lambda name: self._depth.get(name, 0))
            if deepest not in self._parent:
                break
            front = front - {deepest} | {self._parent[deepest]}
        return None

    def _segment(self, output: str) -> list[Node] | None:
        if output not in self._segments and output in self._parent:
            members: set[Node] = set()
            pending = [output]
            while pending and len(members) <= MAX_NODES:
                name = pending.pop()
                node = self._scope.producer(name)
                if name != self._parent[output] and node and node not in members:
                    members.add(node)
                    pending += self._variables(node)
            self._segments[output] = (
                None if pending else sorted(members, key=lambda node: node.index)
            )
        return self._segments.get(output)

    def _is_affine(self, segment: list[Node]) -> bool:
        node = segment[-1]
        variables = self._variables(node)
        if len(segment) > 1 or node.op not in _AFFINE:
            return False
        return (
            variables == node.sources[:1]
            if node.op == "Div"
            else node.op != "Mul" or len(variables) == 1
        )

    def _between_casts(self, output: str) -> tuple[list[Node], str] | None:
        """Returns the nodes from a widening Cast to the Cast back to `output`, and their input."""
        info, last = self._scope.info, self._scope.producer(output)
        if not last or last.op not in CASTS:
            return None
        nodes: list[Node] = []
        entry = output
        for _ in range(2 * _MAX_SEGMENTS):
            segment = self._segment(entry)
            if not segment or (len(segment) == 1 and segment[0].op in elementwise.CLAMPS):
                break
            nodes, entry = [*segment, *nodes], self._parent[entry]
            if info(entry).dtype == info(output).dtype:
                return (nodes, entry) if 2 < len(nodes) <= MAX_NODES else None
        return None

    def _candidates(self, output: str) -> Iterator[tuple[list[Node], str]]:
        """Yields the subgraphs that end at `output` and might be an activation, longest first.

        Affine nodes and clamps at either end are left out: the kernel applies those exactly, and a
        clamp such as max(sigmoid(x), 1e-20) is too slight to be seen by probing.
        """

        def can_end(segment: list[Node]) -> bool:
            return not self._is_affine(segment) and not (
                len(segment) == 1 and segment[0].op in elementwise.CLAMPS
            )

        if between_casts := self._between_casts(output):
            return iter([between_casts])
        candidates: list[tuple[list[Node], str]] = []
        nodes: list[Node] = []
        has_part = False
        for count in range(_MAX_SEGMENTS):
            segment = self._segment(output)
            if (
                not segment
                or len(nodes) + len(segment) > MAX_NODES
                or not (count or can_end(segment))
            ):
                break
            nodes, output = [*segment, *nodes], self._parent[output]
            if can_end(segment):
                has_part = has_part or any(node.op in _PARTS for node in segment[-1:])
                if has_part if count else len(segment) > 1 or segment[0].op == "Mul":
                    candidates.append((nodes, output))
        return reversed(candidates)

    def _identify(self, nodes: list[Node], entry: str) -> Match | None:
        dtype, *inner = (self._scope.dtype(name) for name in (entry, *(n.output for n in nodes)))
        # A cast to a narrower type rounds on purpose, which probes in float64 would not see.
        exact = {dtype, "float32", "float64", "bool", ""}
        if dtype not in FLOAT_TYPES or inner[-1] != dtype or not exact.issuperset(inner):
            return None
        try:
            function = PointwiseFunction(nodes, entry, self._scope)
        except ValueError:  # its constants do not broadcast with each other
            return None
        signature = function.signature
        if signature not in self._known:
            self._known[signature] = identify(function)
        return self._known[signature]

    def _outside_use(self, nodes: list[Node]) -> str | None:
        members = set(nodes)
        for node in nodes[:-1]:
            if node.output in self._scope.outputs:
                return f"fusing would hide {node.output!r}, which is a graph output"
            for reader in self._scope.readers(node.output):
                if reader not in members:
                    return f"fusing would hide {node.output!r}, which {reader.name!r} also reads"
        return None

    def __iter__(self) -> Iterator[ActivationPattern]:
        """Goes backwards, so that a whole activation claims its nodes before its parts can."""
        claimed = set(self._taken)
        for node in reversed(self._scope.nodes):
            if node in claimed or self._scope.is_static(node.output):
                continue
            for nodes, entry in self._candidates(node.output):
                if match := self._identify(nodes, entry):
                    refusal = self._outside_use(nodes)
                    yield ActivationPattern(nodes, entry, match, refusal)
                    if not refusal:
                        claimed.update(nodes)
                        break
            if node not in claimed and (found := elementwise.native(node, self._scope)):
                yield ActivationPattern([node], *found)
