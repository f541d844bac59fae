"""Pads the channels between convolutions to a multiple of 8, for accesses of 16 bytes.

The convolutions before a block get more filters, and those after it get weights of zero for them.
Each extra channel repeats a real one, so whatever the block computes, it is finite if that one is.
A tensor that is split or concatenated is padded after each of its parts.
"""

from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from trt_fancy.families.convolutions.convolution import (
    Convolution,
    is_beside_quantisation,
    is_small,
    load_constant,
    read_convolution,
)
from trt_fancy.families.site import NativeLayers, Site
from trt_fancy.graph import walk
from trt_fancy.graph.builder import NodeBuilder
from trt_fancy.graph.dataflow import reach
from trt_fancy.graph.ops import batchnorm, elementwise
from trt_fancy.graph.ops.categories import CONVOLUTIONS, POOLS
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.rules import slices

_KIND = "odd channels"
_MULTIPLE = 8
_MOST_GROWTH = 1.25
"""A block in which any tensor would grow by more is left as it is."""
_POOLS = POOLS | {"GlobalAveragePool", "GlobalMaxPool"}
_NORMS = ("BatchNormalization", "InstanceNormalization")


class _Link(NamedTuple):
    """The channels of `part` correspond to those of `whole`, from `offset` on."""

    part: str
    whole: str
    offset: int = 0


@dataclass(frozen=True)
class _Step:
    """A node that mixes no channels.

    constants: the axis of each input that has an entry for each channel, by its position.
    """

    links: list[_Link]
    constants: dict[int, int] = field(default_factory=dict)


def _channels(name: str, scope: Scope) -> int:
    """The number of channels, or 0 if that is not fixed."""
    shape = scope.shape(name) or ()
    return shape[1] if len(shape) > 2 and isinstance(shape[1], int) else 0


def _pointwise(node: Node, scope: Scope) -> _Step | None:
    step, rank = _Step([]), len(scope.shape(node.output) or ())
    for position, name in enumerate(node.proto.input):
        if name not in node.sources:
            continue
        if (shape := scope.shape(name)) is None:
            return None
        if (axis := len(shape) - rank + 1) < 0 or shape[axis] == 1:
            continue
        if scope.constant(name) is None:
            step.links.append(_Link(name, node.output))
        else:
            step.constants[position] = axis
        if axis != 1 and position not in step.constants:
            return None
    return step


def _pieces(node: Node, scope: Scope) -> _Step | None:
    """For a Split, a Slice or a Concat of channels."""
    x, rank = node.input(0), len(scope.shape(node.output) or ())
    if node.op == "Slice":
        arguments = (scope.argument(node, key) for key in ("starts", "ends", "axes", "steps"))
        bounds = slices(scope.call(node)) if _channels(x, scope) and None not in arguments else {}
        start, _, stride = (bounds.get(1) if len(bounds) == 1 else None) or (0, 0, 0)
        if stride != 1 or not isinstance(start, int):
            return None
        return _Step([_Link(node.output, x, start)])
    if node.attributes.get("axis", 0) not in (1, 1 - rank):
        return None
    parts, whole = (node.proto.output, x) if node.op == "Split" else (node.sources, node.output)
    offsets = accumulate((_channels(part, scope) for part in parts), initial=0)
    return _Step([_Link(part, whole, at) for part, at in zip(parts, offsets, strict=False)])


def _step(node: Node, scope: Scope) -> _Step | None:
    if is_beside_quantisation(node, scope) or not _channels(node.output, scope):
        return None
    if node.op in ("Concat", "Slice", "Split"):
        return _pieces(node, scope)
    if elementwise.is_pointwise(node, scope):
        return _pointwise(node, scope)
    step = _Step([_Link(node.input(0), node.output)], dict.fromkeys(range(1, len(node.sources)), 0))
    if node.op in CONVOLUTIONS:
        found = read_convolution(node, scope)
        is_depthwise = found and found.groups == found.inputs == found.outputs
        return step if found and is_depthwise and found.has_constant_weights() else None
    is_known = node.op in (*_POOLS, *_NORMS) and not batchnorm.is_training(node)
    return (
        step if is_known and all(scope.constant(n) is not None for n in node.sources[1:]) else None
    )


def _dense(node: Node, scope: Scope) -> Convolution | None:
    found = read_convolution(node, scope)
    return found if found and found.groups == 1 and found.has_constant_weights() else None


class _Block:
    """The tensors whose channels correspond to those of `start`, and the nodes that touch them."""

    def __init__(self, start: str, scope: Scope) -> None:
        self._scope = scope
        self.cuts: dict[str, set[int]] = {}
        """For each tensor, the channels at which one of its parts begins or ends."""
        self._steps: dict[Node, _Step] = {}
        self._shapes: dict[Node, None] = {}
        self._ends: dict[Node, None] = {}
        self.is_enclosed, pending = True, [start]
        while pending and self.is_enclosed:
            if (name := pending.pop()) not in self.cuts:
                pending += self._visit(name)
        links = [link for step in self._steps.values() for link in step.links]
        while self.is_enclosed and sum(map(self._share_cuts, links)):
            pass

    def _visit(self, name: str) -> list[str]:
        scope, found = self._scope, []
        self.cuts[name] = {0, count := _channels(name, scope)}
        self.is_enclosed = count > 1 and name not in scope.outputs
        for node in (scope.producer(name), *scope.readers(name)):
            if node and node.op == "Shape":
                self._shapes[node] = None
            elif node and _dense(node, scope):
                self._ends[node] = None
            elif node and (step := self._steps.get(node) or _step(node, scope)):
                self._steps[node] = step
                linked = [tensor for link in step.links for tensor in link[:2]]
                self.is_enclosed &= name in linked
                found += linked
            else:
                self.is_enclosed = False
        return found

    def _share_cuts(self, link: _Link) -> bool:
        """Returns whether either tensor has gained a cut."""
        part, whole = self.cuts[link.part], self.cuts[link.whole]
        before, size = len(part) + len(whole), max(part)
        whole |= {cut + link.offset for cut in part}
        part |= {cut - link.offset for cut in whole if 0 < cut - link.offset < size}
        return len(part) + len(whole) > before

    def _sources(self, name: str) -> np.ndarray:
        """For each channel of the padded tensor, the real one that it holds or repeats."""
        parts = (np.arange(*ends) for ends in pairwise(sorted(self.cuts[name])))
        return np.concatenate([np.pad(p, (0, -p.size % _MULTIPLE), "edge") for p in parts])

    @cached_property
    def convolutions(self) -> set[Node]:
        """Those that are large enough to gain. The others are padded too."""
        found = (node for node in (*self._ends, *self._steps) if node.op in CONVOLUTIONS)
        return {node for node in found if not is_small(node, self._scope)}

    @property
    def growth(self) -> float:
        return max(self._sources(name).size / max(cuts) for name, cuts in self.cuts.items())

    def _spread(self, node: Node, position: int, axis: int, name: str, once: bool = False) -> None:
        """Pads a constant input like the tensor `name`. With `once`, the repeats are zeros."""
        sources = self._sources(name)
        value = load_constant(node.input(position), self._scope).take(sources, axis)
        if once:
            value.swapaxes(0, axis)[1:][sources[1:] == sources[:-1]] = 0
        node.set_input(position, self._scope.before(node).constant(value, value.dtype))

    def _pad_step(self, node: Node, step: _Step) -> None:
        for position, axis in step.constants.items():
            self._spread(node, position, axis, node.output)
        count = self._sources(node.output).size
        if node.op in CONVOLUTIONS:
            node.set_attributes(group=count)
        elif node.op == "Split":
            node.set_attributes(num_outputs=None)
            node.set_argument("split", [self._sources(name).size for name in node.proto.output])
        elif node.op == "Slice":
            start = int(np.searchsorted(self._sources(node.input(0)), step.links[0].offset))
            node.set_inputs(node.sources[:1])
            for key, value in {"starts": start, "ends": start + count, "axes": 1}.items():
                node.set_argument(key, [value])

    def _correct_shape(self, node: Node) -> None:
        """Whatever reads the shape still sees the real channels."""
        scope, x, name = self._scope, node.input(0), node.output
        extra = [0] * len(scope.shape(x) or ())
        extra[1] = self._sources(x).size - max(self.cuts[x])
        extra = extra[node.attributes.get("start") : node.attributes.get("end")]
        node.set_outputs([scope.new_name(f"{name}.padded")])
        out = scope.after(node)
        out.emit("Sub", node.output, out.constant(extra, np.int64), output=name)

    def pad(self) -> None:
        for node, step in self._steps.items():
            self._pad_step(node, step)
        for node in self._shapes:
            self._correct_shape(node)
        for node in self._ends:
            reads, makes = (1, 0) if node.op == "Conv" else (0, 1)
            if node.input(0) in self.cuts:
                self._spread(node, 1, reads, node.input(0), once=True)
            for position in range(1, len(node.sources)) if node.output in self.cuts else ():
                self._spread(node, position, makes if position == 1 else 0, node.output)
        walk.drop_named(self._scope.proto.value_info, set(self.cuts))


def _blocks(scope: Scope) -> Iterator[_Block]:
    seen = set[str]()
    for node in (node for node in scope.nodes if node.op in CONVOLUTIONS):
        for name in (node.input(0), node.output):
            if name not in seen and _channels(name, scope) % _MULTIPLE:
                seen.update((block := _Block(name, scope)).cuts)
                if block.is_enclosed and block.growth <= _MOST_GROWTH:
                    yield block


def _site(blocks: list[_Block], scope: Scope) -> Site:
    nodes = sorted({n for block in blocks for n in block.convolutions}, key=lambda n: n.index)

    def pad(_: NodeBuilder) -> list[str]:
        for block in blocks:
            block.pad()
        return [nodes[-1].output]

    form, x = NativeLayers(pad, "padded"), nodes[0].input(0)
    return Site(scope, nodes, nodes[0], "linear", inputs=[x], block=_KIND, native=[form])


def _chains(blocks: list[_Block]) -> list[list[_Block]]:
    """Joins the blocks that share a convolution, which is fastest with both its sides padded."""
    sharing, seen = defaultdict[Node, list[_Block]](list), set[_Block]()
    for block in blocks:
        for node in block.convolutions:
            sharing[node].append(block)

    def neighbours(block: _Block) -> list[_Block]:
        return [other for node in block.convolutions for other in sharing[node]]

    return [reach([block], neighbours, seen) for block in blocks if block not in seen]


def find_paddings(root: Scope, claimed: Set[Node] = frozenset()) -> dict[Site, set[str]]:
    """The sites that hold none of the `claimed` nodes, with the tensors that each pads.

    A site's nodes are the large convolutions of its blocks. Its form edits the blocks in place, so
    it is applied before the other sites are found, and is not spliced. Tensors keep their names.
    """
    found = {}
    for scope in root.walk():
        blocks = [
            block
            for block in _blocks(scope)
            if block.convolutions and claimed.isdisjoint(block.convolutions)
        ]
        for chain in _chains(blocks):
            found[_site(chain, scope)] = {name for block in chain for name in block.cuts}
    return found
