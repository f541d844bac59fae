"""A normalisation as the kernel sees it, and the nodes on either side that it can take in."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trt_fancy.families.norm.reading import changes_nothing
from trt_fancy.families.norm.statistics import NATIVE, Statistic
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.symbolic import Symbols
from trt_fancy_plugins.ops.norm.op import RANKS

_OVER_CHANNELS = {"centred": "layer", "rms": "rms", "l2": "l2"}
OVER_POSITIONS = {"centred": "group", "response": "response"}


def _loses_nothing(node: Node, scope: Scope) -> bool:
    """Whether it is a copy, or a cast from 16 bits to FP32."""
    if node.op == "Cast" and scope.info(node.output).dtype == "float32":
        return scope.info(node.sources[0]).dtype in ("float16", "bfloat16", "float32")
    return changes_nothing(node, scope)


@dataclass(frozen=True)
class Block:
    """`nodes` compute `output` from `entry`, as a Norm with these `attributes` does.

    operands: gamma and beta are float64 vectors while they are constant.
    opening: a Reshape or Transpose before the statistic, which a later node has yet to undo.
    lacks_x: a response norm whose own input has yet to be added.
    """

    symbols: Symbols
    nodes: Sequence[Node]
    entry: str
    output: str
    attributes: Mapping[str, Any]
    operands: Mapping[str, Operand] = field(default_factory=dict)
    tensor_params: Mapping[str, Operand] = field(default_factory=dict)
    opening: Node | None = None
    lacks_x: bool = False

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.symbols.shape(self.entry) or ()

    @property
    def channels(self) -> int:
        return int(self.shape[self.attributes["axis"]])

    def taking(self, *nodes: Node, **changes: Any) -> "Block":
        """With `nodes` at its end."""
        return replace(self, nodes=[*self.nodes, *nodes], output=nodes[-1].output, **changes)

    def adding(self, **operands: Operand) -> "Block":
        return replace(self, operands={**self.operands, **operands})

    def setting(self, **attributes: Any) -> "Block":
        return replace(self, attributes={**self.attributes, **attributes})

    # What a tensor beside the block is.

    def vector(self, value: np.ndarray | None) -> np.ndarray | None:
        """A constant that broadcasts against the output, as one value for each channel."""
        shape = self.symbols.shape(self.output) or ()
        if value is None or value.ndim > len(shape) or not np.isfinite(value).all():
            return None
        axis = -1 if self.opening and self.opening.op == "Transpose" else self.attributes["axis"]
        along = ((1,) * (len(shape) - value.ndim) + value.shape)[axis]
        if value.size != along or along not in (1, shape[axis]):
            return None
        return np.repeat(value.astype(np.float64).ravel(), self.channels // along)

    def is_per_channel(self, name: str) -> bool:
        """Whether a tensor varies by sample and channel only, for every input."""
        own, rank = self.symbols.shape(name), len(self.shape)
        if own is None or len(own) > rank:
            return False
        free = (0, self.attributes["axis"] % rank)
        pairs = enumerate(own, rank - len(own))
        return all(n == 1 or (axis in free and n == self.shape[axis]) for axis, n in pairs)

    def is_full_size(self, name: str) -> bool:
        return self.symbols.shape(name) == self.shape

    # Taking in what follows.

    def scaled(self, times: np.ndarray | float, plus: np.ndarray | float = 0.0) -> "Block | None":
        """Followed by constants for each channel, which are folded in float64."""
        if np.all(times == 1) and not np.any(plus):
            return self
        gamma, beta = self.operands.get("gamma", 1.0), self.operands.get("beta", 0.0)
        if isinstance(gamma, str) or isinstance(beta, str):
            return None
        if self.attributes["kind"] == "response" and not self.lacks_x and np.any(times != 1):
            return None
        if self.operands.keys() & {"scale", "bias", "addend"}:
            return None
        ones = np.ones(self.channels)
        gamma, beta = ones * gamma * times, ones * beta * times + plus
        return self.adding(gamma=gamma, beta=beta) if np.abs([gamma, beta]).max() < 1e30 else None

    def _with_constant(self, node: Node, value: np.ndarray) -> "Block | None":
        first = node.sources[0] == self.output
        if node.op == "Div":
            return self.scaled(1 / value) if first and value.all() else None
        if node.op == "Sub":
            return self.scaled(1.0, -value) if first else self.scaled(-1.0, value)
        return self.scaled(value) if node.op == "Mul" else self.scaled(1.0, value)

    def _with_scale(self, name: str) -> "Block":
        """Takes the Add of 1 + s too."""
        scope, source = self.symbols.scope, self.symbols.scope.producer(name)
        if source and source.op == "Add" and scope.sole_reader(name):
            for own, other in (source.sources, source.sources[::-1]):
                if (number := scope.scalar(other, own)) is not None and abs(number) < 1e30:
                    block = replace(self, nodes=[*self.nodes, source])
                    return block.adding(scale=own).setting(scale_offset=number)
        return self.adding(scale=name)

    def _with_tensor(self, node: Node, name: str) -> "Block | None":
        if self.lacks_x:
            return replace(self, lacks_x=False) if (node.op, name) == ("Add", self.entry) else None
        if self.opening or "addend" in self.operands:
            return None
        source = self.symbols.scope.producer(name)
        if source and source.op == "Expand" and self.symbols.scope.sole_reader(name):
            if self.is_full_size(name) and self.is_per_channel(source.sources[0]):
                wider = replace(self, nodes=[*self.nodes, source])
                return wider._with_tensor(node, source.sources[0])
        if self.is_per_channel(name) and "bias" not in self.operands:
            if node.op == "Mul" and "scale" not in self.operands:
                return self._with_scale(name)
            if node.op == "Add":
                return self.adding(bias=name)
        if self.is_full_size(name) and node.op == "Add":
            return self.adding(addend=name)
        return None

    def _closes(self, node: Node) -> bool:
        if not self.opening or (node.op, node.sources[0]) != (self.opening.op, self.output):
            return False
        if node.op == "Reshape":
            return self.symbols.shape(node.output) == self.shape
        rank = len(self.shape)
        return node.attributes.get("perm") == [0, rank - 1, *range(1, rank - 1)]

    def closed(self) -> "Block | None":
        """With the node that undoes the opening, if one is needed."""
        if not self.opening:
            return self
        node = self.symbols.scope.sole_reader(self.output)
        return self.taking(node, opening=None) if node and self._closes(node) else None

    def followed_by(self, node: Node) -> "Block | None":
        """With a node that reads the output and comes before any activation."""
        scope = self.symbols.scope
        narrows_back = scope.info(node.output).dtype == scope.info(self.entry).dtype
        if changes_nothing(node, scope) or (node.op in ("Cast", "CastLike") and narrows_back):
            return self.taking(node) if node.sources == [self.output] else None
        if self._closes(node):
            return self.taking(node, opening=None)
        others = [name for name in node.sources if name != self.output]
        if node.op not in ("Add", "Sub", "Mul", "Div") or len(others) != 1:
            return None
        vector = self.vector(scope.constant(others[0]))
        block = None if vector is None else self._with_constant(node, vector)
        block = block or self._with_tensor(node, others[0])
        return block and block.taking(node)

    # Taking in what comes before.

    def preceded_by(self, node: Node) -> "Block | None":
        """With the node that makes the entry: a widening Cast, an embedding's or a bias's Add."""
        scope, block = self.symbols.scope, replace(self, nodes=[node, *self.nodes])
        if _loses_nothing(node, scope):
            return replace(block, entry=node.sources[0])
        if node.op == "Add" and "shift" not in self.operands:
            for x, shift in (node.sources, node.sources[::-1]):
                if self.is_full_size(x) and self.is_per_channel(shift) and not scope.is_static(x):
                    return replace(block, entry=x).adding(shift=shift)
        return None


def _source(name: str, scope: Scope) -> tuple[Node | None, list[Node]]:
    """The node that makes the values in `name`, and the casts that they pass through."""
    casts: list[Node] = []
    while (node := scope.producer(name)) and _loses_nothing(node, scope):
        casts.insert(0, node)
        name = node.sources[0]
    return node, casts


def _frames(
    found: Statistic, source: Node | None, symbols: Symbols
) -> Iterator[tuple[Node | None, dict[str, Any]]]:
    """The ways to see the statistic as one of the kernel's: an opening node, and attributes."""
    inner = symbols.shape(found.entry) or ()
    rank, node = len(inner), found.nodes[-1]
    by_channel, by_position = _OVER_CHANNELS.get(found.form), OVER_POSITIONS.get(found.form)
    if node.op == "GroupNormalization":
        yield None, {"kind": "group", "groups": node.attributes["num_groups"]}
        return
    if found.axes == (rank - 1,) and by_channel and source and source.op == "Transpose":
        if source.attributes.get("perm") == [0, *range(2, rank), 1]:
            yield source, {"kind": by_channel}
    if found.axes == tuple(range(2, rank)) and by_position:
        outer = symbols.shape(source.sources[0]) if source and source.op == "Reshape" else None
        if outer and outer[0] == inner[0] and by_position == "group":
            yield source, {"kind": "group", "groups": inner[1]}
        if node.op != "LayerNormalization":
            yield None, {"kind": by_position}
    if found.axes == tuple(range(1, rank)) and by_position == "group":
        yield None, {"kind": "group", "groups": 1}
    if found.axes == (1,) and by_channel:
        yield None, {"kind": by_channel}
    if found.axes == tuple(range(1, rank - 1)) and by_position:
        yield None, {"kind": by_position, "axis": -1}


def _with_own_affine(block: Block, node: Node) -> Block | None:
    """Takes the scale and bias that are inputs of a native node."""
    if node.op in NATIVE[:2] and block.attributes["kind"] != "group":
        return None  # its scale and bias lie along axis 1, and the block's channels do not
    scope, names = block.symbols.scope, node.sources[1:]
    values = [scope.constant(name) for name in names]
    vectors: list[Any] = []
    for name, value in zip(names, values, strict=True):
        if value is None:
            fits = block.symbols.shape(name) == (block.channels,)
            along = node.op in NATIVE[:2] or block.attributes["kind"] != "group"
            vectors.append(name if fits and along else None)
        elif node.op not in NATIVE[:2]:
            vectors.append(block.vector(value))
        elif value.ndim == 1 and value.size in (block.channels, block.attributes.get("groups")):
            vectors.append(np.repeat(value.astype(np.float64), block.channels // value.size))
        else:
            return None
    if any(vector is None for vector in vectors):
        return None
    return block.adding(**dict(zip(("gamma", "beta"), vectors, strict=False)))


def _with_folded(block: Block, found: Statistic) -> Block | None:
    """Takes the constants that stand inside a spelled-out norm."""
    factor, term = (
        block.vector(block.symbols.scope.constant(name)) if name else neutral
        for name, neutral in ((found.factor, 1.0), (found.term, 0.0))
    )
    return None if factor is None or term is None else block.scaled(found.gain * factor, term)


def blocks_of(found: Statistic, symbols: Symbols) -> Iterator[Block]:
    """The statistic alone, in each way that the kernel could take it, the best first."""
    last = found.nodes[-1]
    if symbols.shape(last.output) != symbols.shape(found.entry) or not 0 <= found.epsilon < 1e30:
        return
    source, casts = _source(found.entry, symbols.scope)
    for opening, attributes in _frames(found, source, symbols):
        attributes = {"axis": 1, "groups": 0, "epsilon": found.epsilon, **attributes}
        entry = opening.sources[0] if opening else found.entry
        shape, groups = symbols.shape(entry) or (), attributes["groups"]
        channels = shape[attributes["axis"]] if len(shape) in RANKS else None
        if not (isinstance(channels, int) and isinstance(groups, int)) or channels < 1:
            continue
        if groups < 0 or channels % (groups or 1):
            continue
        nodes = [opening, *casts, *found.nodes] if opening else found.nodes
        start = Block(symbols, nodes, entry, last.output, attributes, opening=opening)
        start = replace(start, lacks_x=found.form == "response")
        block = _with_own_affine(start, last) if last.op in NATIVE else _with_folded(start, found)
        if block:
            yield block
