"""Finds the regions: the largest groups of nodes for which one kernel can be generated."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from trt_fancy.families.refusals import plugin_site
from trt_fancy.families.region import operators
from trt_fancy.families.region.axes import Cut
from trt_fancy.families.region.groups import Groups
from trt_fancy.families.region.kinds import activation_of, has_wide_accesses, is_block, kind_of
from trt_fancy.families.region.reader import Reader
from trt_fancy.families.region.values import Assembly, Step
from trt_fancy.families.site import Site
from trt_fancy.graph.dataflow import reach
from trt_fancy.graph.ops.categories import CASTS, SHAPE_READERS
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.gpu.view import FLOAT_TYPES
from trt_fancy_plugins.ops.norm.op import Norm
from trt_fancy_plugins.ops.pointwise.op import Op
from trt_fancy_plugins.ops.region.op import Region
from trt_fancy_plugins.ops.region.program import LIMITS

_LEAST_OPSET = 9
Parts = list[list[Node]]


class _Ends(NamedTuple):
    """The nodes whose results are a region's outputs, the last first; and its `Site.measures`."""

    nodes: list[Node]
    measures: dict[str, str]


def _is_arithmetic(node: Node) -> bool:
    return node.op not in (*operators.VIEWS, *operators.SLICES, *CASTS, "Expand")


class _Finder:
    """`others` are the sites of the other families. A region may hold pointwise ones and norms."""

    def __init__(self, scope: Scope, others: Sequence[Site]) -> None:
        self._scope, self._holders = scope, defaultdict[Node, list[Site]](list)
        for site in others:
            for node in site.nodes:
                self._holders[node].append(site)
        closed = (site for site in others if site.op and not isinstance(site.op, Op | Norm))
        self._groups = Groups(scope, {node for site in closed for node in site.nodes})

    def _live(self, nodes: Sequence[Node]) -> set[Node]:
        return {node for node in nodes if not self._scope.is_static(node.output)}

    def _read(self, reader: Reader, nodes: list[Node]) -> Node | None:
        """Returns the first node that does not fit."""
        inside = set(nodes)
        for node in nodes:
            for site in self._holders[node]:
                # Its nodes have been read too, but only its own steps will be used.
                is_last = isinstance(site.op, Op) and site.output == node.output
                if is_last and self._live(site.nodes) <= inside | self._groups.transparent:
                    with suppress(Cut):
                        reader.read_site(site)
            try:
                if node.output not in reader.values:
                    reader.read(node)
            except Cut:
                return node
        return None

    def _stand_in(self, measure: Node, reader: Reader, inside: Set[Node]) -> str | None:
        """An earlier tensor outside the region with the shape that `measure` reads, or "" if that
        shape is a constant."""
        scope = self._scope
        if scope.constant(measure.output) is not None:
            return ""
        for name in reader.values:
            source = scope.producer(name)
            if not source or (source not in inside and source.index < measure.index):
                if scope.shape(name) == scope.shape(measure.input(0)):
                    return name
        return None

    def _is_needed(self, measure: Node, inside: Set[Node], read: Set[str]) -> bool:
        """Whether a shape serves more than the region's own Reshapes. `read` has its inputs."""
        scope = self._scope

        def readers(node: Node) -> list[Node]:
            found = (reader for name in node.proto.output for reader in scope.readers(name))
            return list(found) if scope.is_static(node.output) else []

        return any(
            node.output in scope.outputs or node.output in read
            if scope.is_static(node.output)
            else node not in inside
            for node in reach([measure], readers)
        )

    def _ends(self, nodes: list[Node], reader: Reader) -> _Ends | Node:
        """What the rest of the graph needs of `nodes`, or else a node that must end the region."""
        scope, inside, ends = self._scope, set(nodes), _Ends([], {})
        read = reader.values.keys() - {node.output for node in nodes}
        measured = {
            n for name in read if scope.is_static(name) for n in self._groups.measured(name)
        }
        for node in reversed(nodes):
            is_end = node.output in scope.outputs
            for other in set(scope.readers(node.output)) - inside:
                if scope.is_static(other.output) and not self._is_needed(other, inside, read):
                    continue
                is_measure = other.op in SHAPE_READERS
                if is_measure and (stand_in := self._stand_in(other, reader, inside)) is not None:
                    ends.measures[other.output] = stand_in
                elif is_measure and node.output in measured:
                    return node
                else:
                    is_end = True
            ends.nodes.extend([node] if is_end else [])
        for node in ends.nodes:
            term, dims, _ = reader.values[node.output]
            if not (isinstance(term, Step) and dims and scope.dtype(node.output) in FLOAT_TYPES):
                return node
        return ends

    def _site(self, nodes: list[Node], reader: Reader, ends: _Ends, assembly: Assembly) -> Site:
        """It also holds the views that only it reads through, and those of any other site."""
        scope, inside, program = self._scope, set(nodes), assembly.program
        read = {given.tensor for given in assembly.inputs if isinstance(given.tensor, str)}
        moved = [node for node in reader.seen_through if node.op == "Conv" and node.output in read]
        inside.update(moved)
        for view in sorted(reader.seen_through, key=lambda node: -node.index):
            readers = self._live([r for name in view.proto.output for r in scope.readers(name)])
            is_own = readers <= inside and scope.outputs.isdisjoint(view.proto.output)
            inside.update([view] if is_own or self._holders[view] else [])
        site = plugin_site(
            scope,
            sorted(inside, key=lambda node: node.index),
            next(node for node in reversed(nodes) if _is_arithmetic(node) or node is nodes[0]),
            Region(program),
            [given.tensor for given in assembly.inputs],
            block=kind_of(program),
            more_outputs=[node.output for node in ends.nodes[1:]],
            is_region=True,
            measures=ends.measures,
            moved={node: self._groups.upsampling[node] for node in moved},
        )
        return replace(site, activation=activation_of(program))

    def _attempt(self, nodes: list[Node], reader: Reader) -> Site | Parts:
        """The site of all these nodes, or else the smaller groups to try."""
        groups = self._groups
        if misfit := self._read(reader, nodes):
            return groups.cut_before(nodes, misfit)
        if isinstance(ends := self._ends(nodes, reader), Node):
            return groups.cut_after(nodes, ends)
        if ends.nodes[:1] != nodes[-1:]:
            return groups.connected(nodes[:-1])
        outputs = [(reader.values[n.output], self._scope.dtype(n.output)) for n in ends.nodes]
        assembly = Assembly(reader.steps, reader.reduced, outputs)
        program = assembly.program
        for step in assembly.small_statistics():
            return groups.cut_before(nodes, reader.statistics[step])
        for node, out in zip(ends.nodes, program.outputs, strict=True):
            if not program.can_write(out):
                return groups.cut_after(nodes, node)
        plainer = Reader(self._scope, groups.transparent if reader.upsamples else ())
        if program.fault() or not isinstance(assembly.inputs[0].tensor, str):
            if reader.seen_through:
                return self._attempt(nodes, plainer)
            return groups.cut_before(nodes, nodes[len(nodes) // 2])
        if reader.seen_through and not has_wide_accesses(program, reader.upsamples):
            opaque = self._attempt(nodes, plainer)  # as after a SpaceToDepth
            if isinstance(opaque, Site) and isinstance(opaque.op, Region):
                if has_wide_accesses(opaque.op.program):
                    return opaque
        return self._site(nodes, reader, ends, assembly)

    def _best(self, nodes: list[Node]) -> Site | Parts:
        """Reading an upsampled tensor at its full size is better than dividing the nodes."""
        scope, groups = self._scope, self._groups
        reader = Reader(scope, groups.transparent, groups.upsampling_for(set(nodes)))
        if isinstance(found := self._attempt(nodes, reader), Site) or not reader.upsamples:
            return found
        return self._attempt(nodes, Reader(scope, groups.transparent))

    def _adds_nothing(self, nodes: list[Node], views: Collection[Node]) -> bool:
        """Whether another family has a site for all this work. A norm's own site needs no help
        with the views beside it, unless they upsample."""
        work = [node for node in nodes if _is_arithmetic(node)]
        upsampling = [node for node in views if node in self._groups.upsampling]
        return not work or any(
            {*work, *(upsampling if isinstance(site.op, Norm) else views)} <= set(site.nodes)
            for site in self._holders[work[0]]
            if site.op
        )

    def sites(self) -> Iterator[Site]:
        scope, groups, pending = self._scope, self._groups, self._groups.all()
        while pending:
            nodes = pending.pop()
            sources = (scope.producer(name) for node in nodes for name in node.sources)
            views = [
                n
                for n in filter(None, (*nodes, *sources))
                if n in groups.transparent or n in groups.upsampling or n.op in operators.VIEWS
            ]
            if self._adds_nothing(nodes, self._live(views)):
                continue
            if len(nodes) > 2 * LIMITS["steps"]:
                pending += groups.connected(nodes[: len(nodes) // 2])
                pending += groups.connected(nodes[len(nodes) // 2 :])
            elif not isinstance(found := self._best(nodes), Site):
                pending += found
            elif (
                not found.refusal and is_block(found) and not self._adds_nothing(nodes, found.nodes)
            ):
                yield found


def find_regions(root: Scope, others: Sequence[Site]) -> list[Site]:
    """Those of the main graph. TensorRT compiles a loop or a branch whole."""
    beside = [site for site in others if site.scope is root and not site.refusal]
    return list(_Finder(root, beside).sites()) if root.opset >= _LEAST_OPSET else []
