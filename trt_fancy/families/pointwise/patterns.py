"""Finds the activations in a graph: single nodes, and subgraphs that compute one.

The pointwise nodes are first cut into segments. A segment is the smallest subgraph that computes a
tensor from one earlier tensor and constants. A decomposed activation is one segment, such as
x * sigmoid(x), or a few in sequence, such as Exp, Add, Log.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from itertools import islice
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
            in_order = sorted(members, key=lambda node: node.index)
            self._segments[output] = None if pending else in_order
        return self._segments.get(output)

    def _segments_before(self, output: str) -> Iterator[tuple[list[Node], list[Node], str]]:
        """Walks back from `output`. Yields each segment, all nodes from it on, and their input."""
        nodes: list[Node] = []
        while (segment := self._segment(output)) and len(nodes) + len(segment) <= MAX_NODES:
            nodes, output = [*segment, *nodes], self._parent[output]
            yield segment, nodes, output

    def _can_be_outermost(self, segment: list[Node]) -> bool:
        """Whether a candidate may begin or end with the segment: it is no affine node or clamp.

        The kernel applies those exactly, and a clamp such as max(sigmoid(x), 1e-20) is too slight
        to be seen by probing.
        """
        node, variables = segment[-1], self._variables(segment[-1])
        if len(segment) > 1 or node.op not in (*_AFFINE, *elementwise.CLAMPS):
            return True
        if node.op == "Div":
            return variables != node.sources[:1]
        return node.op == "Mul" and len(variables) != 1

    def _between_casts(self, output: str) -> tuple[list[Node], str] | None:
        """Returns the nodes from a widening Cast to the Cast back to `output`, and their input."""
        last = self._scope.producer(output)
        if not last or last.op not in CASTS:
            return None
        for segment, nodes, entry in islice(self._segments_before(output), 2 * _MAX_SEGMENTS):
            if len(segment) == 1 and segment[0].op in elementwise.CLAMPS:
                break
            if self._scope.dtype(entry) == self._scope.dtype(output):
                return (nodes, entry) if len(nodes) > 2 else None
        return None

    def _candidates(self, output: str) -> list[tuple[list[Node], str]]:
        """Returns the subgraphs that end at `output` and might be an activation, longest first."""
        if between_casts := self._between_casts(output):
            return [between_casts]
        candidates, has_part = [], False
        for segment, nodes, entry in islice(self._segments_before(output), _MAX_SEGMENTS):
            is_alone = len(nodes) == len(segment)
            if self._can_be_outermost(segment):
                has_part = has_part or segment[-1].op in _PARTS
                if (len(segment) > 1 or segment[0].op == "Mul") if is_alone else has_part:
                    candidates.append((nodes, entry))
            elif is_alone:
                break
        return candidates[::-1]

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
