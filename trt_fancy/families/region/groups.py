"""Divides the nodes that a region could compute into groups that can each run as one kernel."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Set

from trt_fancy.families.convolutions.convolution import is_beside_quantisation, read_convolution
from trt_fancy.families.region import operators
from trt_fancy.graph.dataflow import reach
from trt_fancy.graph.ops.categories import SHAPE_READERS
from trt_fancy.graph.ops.upsampling import repeat_counts
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.snapshot import fill


def _needed(scope: Scope) -> set[Node]:
    """The run-time nodes on whose values an output depends. Any other may be gone by the time that
    regions are replaced."""
    found = set[Node]()
    for node in reversed(scope.nodes):
        if not scope.is_static(node.output) and any(
            name in scope.outputs
            or any(
                r in found and (name in r.sources or scope.subgraphs(r))
                for r in scope.readers(name)
            )
            for name in node.proto.output
        ):
            found.add(node)
    return found


class Groups:
    """members: the nodes that compute, and the views of their results.

    transparent: the other views and slices, which any region that reads them may see through.
    upsampling: the Resizes that only repeat elements, and the convolutions that could run before
        those, with how often each repeats the elements of each axis.
    """

    def __init__(self, scope: Scope, taken: Container[Node]) -> None:
        self._scope, self.members, self.transparent = scope, set[Node](), set[Node]()
        self.upsampling: dict[Node, list[int]] = {}
        self._measured: dict[str, frozenset[str]] = {}
        needed = _needed(scope)
        for node in scope.nodes:
            if node in taken or node not in needed:
                continue
            is_view = node.op in operators.VIEWS or node.op == "Expand"
            if is_view and not all(map(scope.is_static, node.sources[1:])):
                continue
            if (is_view and scope.producer(node.input(0)) in self.members) or (
                not is_view and operators.computes(node, scope)
            ):
                self.members.add(node)
            elif node.op in (*operators.VIEWS, *operators.SLICES):
                self.transparent.add(node)
            elif counts := repeat_counts(node, scope) or self._commuting(node):
                self.upsampling |= {} if is_beside_quantisation(node, scope) else {node: counts}

    def _commuting(self, node: Node) -> list[int] | None:
        """For a convolution of single positions that are repeats, the counts of their Resize."""
        source = self._scope.producer(node.input(0))
        if node.op != "Conv" or source not in self.upsampling or source.op == "Conv":
            return None
        counts, found = self.upsampling[source], read_convolution(node, self._scope)
        if not found or counts[:2] != [1, 1] or max(counts) == 1:
            return None
        windows = {(axis.taps, axis.stride, axis.begin, axis.end) for axis in found.axes}
        return counts if windows == {(1, 1, 0, 0)} else None

    def _serves_only(self, node: Node, inside: Set[Node]) -> bool:
        scope, names = self._scope, node.proto.output
        return scope.outputs.isdisjoint(names) and all(
            reader in inside
            or scope.is_static(reader.output)
            or (reader in self.transparent and self._serves_only(reader, inside))
            for name in names
            for reader in scope.readers(name)
        )

    def upsampling_for(self, inside: Set[Node]) -> dict[Node, list[int]]:
        """Leaves out each convolution whose result other nodes need at its full size."""
        return {
            node: counts
            for node, counts in self.upsampling.items()
            if node.op != "Conv" or self._serves_only(node, inside)
        }

    def measured(self, name: str) -> frozenset[str]:
        """The run-time tensors from whose shapes a static tensor follows."""
        scope = self._scope

        def sources(tensor: str) -> list[str]:
            node = scope.producer(tensor)
            return [n for n in node.sources if scope.is_static(n)] if node else []

        def roots(tensor: str) -> frozenset[str]:
            node = scope.producer(tensor)
            if node and node.op in SHAPE_READERS and not scope.is_static(node.input(0)):
                return frozenset(node.sources)
            return frozenset[str]().union(*(self._measured[n] for n in sources(tensor)))

        return fill(self._measured, name, sources, roots, frozenset())

    def before(self, node: Node) -> Iterator[Node]:
        """The nodes whose results `node` needs, if only for their shapes."""
        for name in node.sources:
            names = self.measured(name) if self._scope.is_static(name) else [name]
            yield from filter(None, map(self._scope.producer, names))

    def connected(self, nodes: Iterable[Node]) -> list[list[Node]]:
        """Divides `nodes` where no values flow between them. Each part is in graph order."""
        scope, left, parts = self._scope, set(nodes), []

        def neighbours(node: Node) -> Iterator[Node]:
            beside = (*map(scope.producer, node.sources), *scope.readers(node.output))
            return (other for other in beside if other and other in left)

        for node in sorted(left, key=lambda node: node.index):
            if node in left:
                parts.append(sorted(reach([node], neighbours), key=lambda node: node.index))
                left.difference_update(parts[-1])
        return parts

    def _by_level(self, levels: Mapping[Node, int]) -> list[list[Node]]:
        """The groups of one level each, from the model's inputs to its outputs."""
        found = defaultdict[int, list[Node]](list)
        for node in self.members:
            found[levels[node]].append(node)
        return [
            part for level in sorted(found, reverse=True) for part in self.connected(found[level])
        ]

    def all(self) -> list[list[Node]]:
        """A node's level counts the other layers on its longest way to an output. No path leaves
        a group of one level and comes back."""
        levels = defaultdict[Node, int](int)
        for node in reversed(self._scope.nodes):
            for source in () if self._scope.is_static(node.output) else self.before(node):
                is_inside = node in self.members and source in self.members
                levels[source] = max(levels[source], levels[node] + (not is_inside))
        for group in self._by_level(levels):  # one that waits only for another group joins that
            sources = {source for node in group for source in self.before(node)}.difference(group)
            highest = min((levels[s] - (s not in self.members) for s in sources), default=0)
            if any(levels[source] == highest for source in sources & self.members):
                levels.update(dict.fromkeys(group, highest))
        return self._by_level(levels)

    def _divided(self, nodes: list[Node], part: Set[Node], node: Node) -> list[list[Node]]:
        if len(part) == len(nodes):
            return self.connected(set(nodes) - {node})
        return [*self.connected(part), *self.connected(set(nodes) - part)]

    def cut_before(self, nodes: list[Node], node: Node) -> list[list[Node]]:
        """Parts `node` and what follows from it from the rest. With no rest, `node` is left out."""
        later = {node}
        for other in nodes:
            if not later.isdisjoint(self.before(other)):
                later.add(other)
        return self._divided(nodes, later, node)

    def cut_after(self, nodes: list[Node], node: Node) -> list[list[Node]]:
        """Parts `node` and what it needs from the rest. With no rest, `node` is left out."""
        inside = set(nodes)
        return self._divided(
            nodes, {*reach([node], lambda n: inside.intersection(self.before(n)))}, node
        )
