"""Finds the normalisations in a graph, each with as many neighbours as are proven to fit."""

from collections.abc import Iterator, Set
from dataclasses import replace

import numpy as np

from trt_fancy.families.arithmetic import sole_data_reader
from trt_fancy.families.norm import statistics
from trt_fancy.families.norm.block import NormBlock, blocks_of
from trt_fancy.families.norm.reader import REDUCTIONS, reduced_axes
from trt_fancy.families.norm.statistics import NATIVE, Statistic
from trt_fancy.families.norm.worth import is_among_convolutions
from trt_fancy.families.pointwise.neighbours import Neighbours
from trt_fancy.families.refusals import plugin_site
from trt_fancy.families.site import Site
from trt_fancy.graph.ops.categories import CONVOLUTIONS
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.ops.norm.op import OPERANDS, Norm

_NAMES = {
    "response": "response norm",
    "layer": "channel layer norm",
    "rms": "channel RMS norm",
    "l2": "channel L2 norm",
}


def _was_moved(name: str, scope: Scope) -> bool:
    """Whether the tensor comes from a Reshape or Transpose, perhaps through a cast or a square."""
    node = scope.producer(name)
    while node and node.op in ("Abs", "Cast", "Mul", "Pow"):
        node = scope.producer(node.sources[0])
    return bool(node and node.op in ("Reshape", "Transpose"))


def _may_have_a_site(scope: Scope) -> bool:
    """A quick test that skips transformers, whose statistics are all over the last axis."""
    convolves = any(node.op in CONVOLUTIONS for node in scope.nodes)
    for node in scope.nodes:
        if node.op in NATIVE[:2]:
            return True
        if node.op in (*NATIVE, *REDUCTIONS):
            rank = scope.info(node.sources[0]).rank
            if node.op in NATIVE:
                last = node.attributes.get("axis", -1) in (-1, (rank or 0) - 1)
            else:
                last = not rank or reduced_axes(node, scope) == (rank - 1,)
            if not last or convolves or _was_moved(node.sources[0], scope):
                return True
    return False


def _operands(block: NormBlock) -> dict[str, Operand]:
    """Returns the operands in the plugin's order, without those that change nothing."""
    neutral = {"gamma": 1, "beta": 0}
    return {
        name: value
        for name in OPERANDS
        if (value := block.operands.get(name)) is not None
        and (isinstance(value, str) or np.any(value != neutral[name]))
    }


def _is_complete(block: NormBlock, taken: Set[Node]) -> bool:
    """Whether one plugin node, whose output has the shape and type of x, can replace the block."""
    info = block.scope.info
    if block.to_undo or block.lacks_x or not block.is_full_size(block.output):
        return False
    if info(block.entry).dtype != info(block.output).dtype:
        return False
    return bool(block.replaced_nodes) and taken.isdisjoint(block.replaced_nodes)


def _grown_forwards(block: NormBlock, neighbours: Neighbours) -> Iterator[NormBlock]:
    """Yields `block` with as many of the following nodes as it can absorb, then with fewer."""
    blocks = [block]
    while reader := sole_data_reader(blocks[-1].output, block.scope):
        if not (longer := blocks[-1].with_next(reader)):
            break
        blocks.append(longer)
    for grown in reversed(blocks):
        if not grown.lacks_x:
            fusions = neighbours.activation_after(grown.output)
            yield from filter(None, map(grown.with_activation_after, fusions))
        yield grown


def _grown_backwards(block: NormBlock) -> list[NormBlock]:
    """Returns `block` with as many of the preceding nodes as it can absorb, then with fewer."""
    blocks = [block]
    while source := block.scope.producer(blocks[-1].entry):
        if not (longer := blocks[-1].with_previous(source)):
            break
        blocks.append(longer)
    return blocks[::-1]


def _candidates(block: NormBlock, neighbours: Neighbours) -> Iterator[NormBlock]:
    """Yields the blocks that `block` can grow into, the largest first.

    Only a response norm absorbs the activation before it. The others follow a convolution, into
    which TensorRT fuses that activation.
    """
    if not block.lacks_x:
        for start in _grown_backwards(block):
            yield from _grown_forwards(start, neighbours)
        return
    for grown in _grown_forwards(block, neighbours):
        activated = map(grown.with_activation_before, neighbours.activation_before(grown.entry))
        if longer := next(filter(None, activated), None):
            yield from _grown_backwards(longer)
        yield from _grown_backwards(grown)


def _is_layer_norm_of_tokens(block: NormBlock, found: Statistic) -> bool:
    """Whether what looks like a decomposed 1-D instance norm is a transformer's layer norm."""
    if len(block.shape) != 3 or found.axes != (2,) or found.nodes[-1].op in NATIVE:
        return False
    if block.attributes["kind"] != "group" or block.attributes["groups"]:
        return False
    by_channel = any(
        np.ptp(value) > 0 if isinstance(value, np.ndarray) else not block.is_full_size(value)
        for value in block.operands.values()
    )
    return not by_channel and not is_among_convolutions(block.entry, block.output, block.scope)


def _label(block: NormBlock) -> str:
    instance = block.attributes["groups"] in (0, block.channels)
    return _NAMES.get(block.attributes["kind"], "instance norm" if instance else "group norm")


def _site(block: NormBlock, anchor: Node) -> Site:
    scope, nodes, operands = block.scope, block.replaced_nodes, _operands(block)
    op = Norm(
        operands=tuple(operands), tensor_params=tuple(block.tensor_params), **block.attributes
    )
    if op.groups == block.channels:
        op = replace(op, groups=0)
    values = (block.entry, *operands.values(), *block.tensor_params.values())
    inputs = [v if isinstance(v, str) else v.astype(np.float32) for v in values]
    refusal = None
    if scope.owner and not op.over_channels:
        refusal = "it needs a workspace, which TensorRT-RTX gives no plugin in a loop or branch"
    return plugin_site(scope, nodes, anchor, op, inputs, refusal=refusal, block=_label(block))


def _best(
    found: Statistic, blocks: list[NormBlock], neighbours: Neighbours, taken: Set[Node]
) -> Site | None:
    anchor = found.nodes[-1]
    for block in blocks:
        for grown in _candidates(block, neighbours):
            if _is_complete(grown, taken):
                return None if _is_layer_norm_of_tokens(grown, found) else _site(grown, anchor)
    block = blocks[-1]
    if block.to_undo or block.lacks_x or _is_layer_norm_of_tokens(block, found):
        return None
    refusal = "fusing would hide a value that other nodes read"
    return Site(block.scope, found.nodes, anchor, "linear", refusal=refusal, block=_label(block))


def _sites_in(scope: Scope, claimed: Set[Node]) -> Iterator[Site]:
    candidates = []
    for node in scope.nodes:
        if node.op in (*NATIVE, "Add", "Mul", "Div") and not scope.is_static(node.output):
            found = statistics.read(node, scope)
            if found and (blocks := list(blocks_of(found, scope))):
                candidates.append((found, blocks))
    if not candidates:
        return
    taken = set(claimed)
    neighbours = Neighbours(scope, [*taken, *(n for found, _ in candidates for n in found.nodes)])
    for found, blocks in candidates:
        if site := _best(found, blocks, neighbours, taken):
            if not site.refusal:
                taken.update(site.nodes)
                neighbours.taken.update(site.nodes)
            yield site


def find_sites(root: Scope, claimed: Set[Node]) -> Iterator[Site]:
    for scope in root.walk():
        if _may_have_a_site(scope):
            yield from _sites_in(scope, claimed)
