"""Finds the normalisations in a graph, each with as much around it as is proven to fit."""

from collections.abc import Iterator, Set
from dataclasses import replace

import numpy as np

from trt_fancy.families.norm import statistics
from trt_fancy.families.norm.activations import Activations
from trt_fancy.families.norm.block import OVER_POSITIONS, Block, blocks_of
from trt_fancy.families.norm.neighbours import CONVOLUTIONS, is_among_convolutions
from trt_fancy.families.norm.reading import REDUCTIONS, reduced_axes
from trt_fancy.families.norm.statistics import NATIVE, Statistic
from trt_fancy.families.site import Site
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes import symbolic
from trt_fancy_plugins.gpu.view import FLOAT_TYPES
from trt_fancy_plugins.ops.norm.op import NORM, OPERANDS, Norm

_NAMES = {
    "response": "response norm",
    "layer": "channel layer norm",
    "rms": "channel RMS norm",
    "l2": "channel L2 norm",
}


def _was_moved(name: str, scope: Scope) -> bool:
    """Whether a Reshape or Transpose made the tensor, or what it is a cast or a square of."""
    node = scope.producer(name)
    while node and node.op in ("Abs", "Cast", "Mul", "Pow"):
        node = scope.producer(node.sources[0])
    return bool(node and node.op in ("Reshape", "Transpose"))


def _may_hold_a_site(scope: Scope) -> bool:
    """Spares transformers, all of whose statistics are over the last axis, the search."""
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


def _inputs(block: Block) -> dict[str, Operand]:
    """The operands in their order, without those that change nothing."""
    neutral = {"gamma": 1, "beta": 0}
    return {
        name: value
        for name in OPERANDS
        if (value := block.operands.get(name)) is not None
        and (isinstance(value, str) or np.any(value != neutral[name]))
    }


def _members(block: Block, taken: Set[Node]) -> list[Node] | None:
    """The nodes to replace, if the block is whole and nothing else needs what is inside it."""
    scope = block.symbols.scope
    if block.opening or block.lacks_x or not block.is_full_size(block.output):
        return None
    if scope.info(block.entry).dtype != scope.info(block.output).dtype:
        return None
    measuring = block.symbols.shape_readers(block.nodes, block.output)
    members = {*block.nodes, *(measuring or ())}
    names = [block.entry, *(v for v in block.operands.values() if isinstance(v, str))]
    if measuring is None or not taken.isdisjoint(members):
        return None
    if any(scope.producer(name) in members for name in names):
        return None
    return sorted(members, key=lambda node: (node.output == block.output, node.index))


def _grown(block: Block, activations: Activations) -> Iterator[Block]:
    """`block` with ever less of what follows it."""
    scope, stages = block.symbols.scope, [block]
    while True:
        readers = [n for n in scope.readers(stages[-1].output) if not scope.is_static(n.output)]
        if len(readers) != 1 or not (longer := stages[-1].followed_by(readers[0])):
            break
        stages.append(longer)
    for stage in reversed(stages):
        if not stage.lacks_x:
            yield from filter(None, map(Block.closed, activations.after(stage)))
        yield stage


def _starts(block: Block) -> list[Block]:
    """`block` with ever less of what comes before it."""
    starts = [block]
    while source := block.symbols.scope.producer(starts[-1].entry):
        if not (longer := starts[-1].preceded_by(source)):
            break
        starts.append(longer)
    return starts[::-1]


def _candidates(block: Block, activations: Activations) -> Iterator[Block]:
    """The largest first. Only a response norm takes the activation before it: before the others
    stands a convolution, into which TensorRT fuses that."""
    if not block.lacks_x:
        for start in _starts(block):
            yield from _grown(start, activations)
        return
    for grown in _grown(block, activations):
        if longer := activations.before(grown):
            yield from _starts(longer)
        yield from _starts(grown)


def _is_layer_norm_of_tokens(block: Block, found: Statistic) -> bool:
    """Over the last of three axes, a spelled-out instance norm is also a transformer's norm."""
    if len(block.shape) != 3 or found.axes != (2,) or found.nodes[-1].op in NATIVE:
        return False
    if block.attributes["kind"] != "group" or block.attributes["groups"]:
        return False
    scope = block.symbols.scope
    by_channel = any(
        np.ptp(value) > 0 if isinstance(value, np.ndarray) else not block.is_full_size(value)
        for value in block.operands.values()
    )
    return not by_channel and not is_among_convolutions(block.entry, block.output, scope)


def _refusal(block: Block, members: list[Node]) -> str | None:
    scope = block.symbols.scope
    if scope.owner not in ("", "If", "Loop", "Scan"):
        return f"it is inside a {scope.owner}"
    if scope.owner and block.attributes["kind"] in OVER_POSITIONS.values():
        return "it needs a workspace, which TensorRT-RTX gives no plugin in a loop or branch"
    for name in (block.entry, *(v for v in block.operands.values() if isinstance(v, str))):
        if (dtype := scope.info(name).dtype) not in FLOAT_TYPES:
            return f"its tensors are {dtype or 'of unknown type'}"
    sources = [scope.producer(name) for node in members for name in node.sources]
    beside = [*filter(None, sources), *scope.readers(block.output)]
    if any(node.op in ("QuantizeLinear", "DequantizeLinear") for node in beside):
        return "it is part of a Q/DQ pattern"
    return None


def _label(block: Block) -> str:
    instance = block.attributes["groups"] in (0, block.channels)
    return _NAMES.get(block.attributes["kind"], "instance norm" if instance else "group norm")


def _site(block: Block, members: list[Node], anchor: Node) -> Site:
    operands = _inputs(block)
    op = Norm(
        operands=tuple(operands), tensor_params=tuple(block.tensor_params), **block.attributes
    )
    if op.groups == block.channels:
        op = replace(op, groups=0)
    inputs = [block.entry, *operands.values(), *block.tensor_params.values()]
    return Site(
        block.symbols.scope,
        members,
        anchor,
        op.activation,
        op=op,
        op_type=NORM,
        inputs=[v if isinstance(v, str) else v.astype(np.float32) for v in inputs],
        refusal=_refusal(block, members),
        block=_label(block),
    )


def _best(
    found: Statistic, blocks: list[Block], activations: Activations, taken: Set[Node]
) -> Site | None:
    anchor = found.nodes[-1]
    for block in blocks:
        for candidate in _candidates(block, activations):
            if members := _members(candidate, taken):
                if _is_layer_norm_of_tokens(candidate, found):
                    return None
                return _site(candidate, members, anchor)
    block = blocks[-1]
    if block.opening or block.lacks_x or _is_layer_norm_of_tokens(block, found):
        return None
    refusal = "fusing would hide a value that other nodes read"
    return Site(
        block.symbols.scope, found.nodes, anchor, "linear", refusal=refusal, block=_label(block)
    )


def _sites_in(scope: Scope, claimed: Set[Node]) -> Iterator[Site]:
    symbols = symbolic.resolve(scope)
    candidates = []
    for node in scope.nodes:
        if node.op in (*NATIVE, "Add", "Mul", "Div") and not scope.is_static(node.output):
            found = statistics.read(node, symbols)
            if found and (blocks := list(blocks_of(found, symbols))):
                candidates.append((found, blocks))
    if not candidates:
        return
    taken = set(claimed)
    reserved = taken | {node for found, _ in candidates for node in found.nodes}
    activations = Activations(scope, reserved)
    for found, blocks in candidates:
        if site := _best(found, blocks, activations, taken):
            if not site.refusal:
                taken.update(site.nodes)
                reserved.update(site.nodes)
            yield site


def find_sites(root: Scope, claimed: Set[Node]) -> Iterator[Site]:
    for scope in root.walk():
        if _may_hold_a_site(scope):
            yield from _sites_in(scope, claimed)
