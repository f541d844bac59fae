"""A normalisation under construction, and which neighbours its kernel has a place for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from trt_fancy.families.arithmetic import Constant, is_copy, read_arithmetic
from trt_fancy.families.block import Block
from trt_fancy.families.norm.statistics import NATIVE, Statistic
from trt_fancy.families.pointwise.neighbours import Fusion
from trt_fancy.graph.ops.categories import CASTS
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.ops.norm.op import RANKS, Norm

_OVER_CHANNELS = {"centred": "layer", "rms": "rms", "l2": "l2"}
_OVER_POSITIONS = {"centred": "group", "response": "response"}


def _is_lossless(node: Node, scope: Scope) -> bool:
    """Whether the node is a copy, or a cast from 16 bits to FP32."""
    if node.op == "Cast" and scope.dtype(node.output) == "float32":
        return scope.dtype(node.sources[0]) in ("float16", "bfloat16", "float32")
    return is_copy(node, scope)


@dataclass(frozen=True)
class NormBlock(Block):
    """The operands gamma and beta are float64 vectors for as long as they are constant.

    Each `with_` method returns the larger block, or None if the kernel has no place for the node.

    to_undo: a Reshape or Transpose before the statistic, which a later node has yet to undo.
    lacks_x: it is a response norm to which its own input has yet to be added.
    """

    to_undo: Node | None = None
    lacks_x: bool = False

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.scope.optimistic.shape(self.entry) or ()

    @property
    def channels(self) -> int:
        return int(self.shape[self.attributes["axis"]])

    def vector(self, constant: Constant | Operand | None) -> np.ndarray | None:
        """Returns a constant that broadcasts against the output as one value for each channel."""
        if constant is None or isinstance(constant, str):
            return None
        value, shape = np.asarray(constant), self.scope.optimistic.shape(self.output) or ()
        if value.ndim > len(shape) or not np.isfinite(value).all():
            return None
        axis = -1 if self.to_undo and self.to_undo.op == "Transpose" else self.attributes["axis"]
        along = ((1,) * (len(shape) - value.ndim) + value.shape)[axis]
        if value.size != along or along not in (1, shape[axis]):
            return None
        return np.repeat(value.astype(np.float64).ravel(), self.channels // along)

    def is_per_channel(self, name: str) -> bool:
        """Whether a tensor is proven to vary by sample and channel only."""
        shape, rank = self.scope.optimistic.shape(name), len(self.shape)
        if shape is None or len(shape) > rank:
            return False
        free = (0, self.attributes["axis"] % rank)
        pairs = enumerate(shape, rank - len(shape))
        return all(n == 1 or (axis in free and n == self.shape[axis]) for axis, n in pairs)

    def is_full_size(self, value: Operand) -> bool:
        """Whether `value` is a tensor that is proven to have the shape of x."""
        return isinstance(value, str) and self.scope.optimistic.shape(value) == self.shape

    # The nodes after the statistic.

    def with_affine(self, factor: Constant | None, term: Constant | None = 0.0) -> Self | None:
        """Folds  y * factor + term  into gamma and beta, in float64."""
        if factor is None or term is None:
            return None
        if np.all(factor == 1) and not np.any(term):
            return self
        gamma, beta = self.operands.get("gamma", 1.0), self.operands.get("beta", 0.0)
        if isinstance(gamma, str) or isinstance(beta, str):
            return None
        if self.attributes["kind"] == "response" and not self.lacks_x and np.any(factor != 1):
            return None
        if self.operands.keys() & {"scale", "bias", "addend"}:
            return None
        ones = np.ones(self.channels)
        gamma, beta = ones * gamma * factor, ones * beta * factor + term
        fits = np.abs([gamma, beta]).max() < 1e30
        return self.with_operands(gamma=gamma, beta=beta) if fits else None

    def _with_scale(self, name: str) -> Self:
        """Absorbs a run-time scale, and the Add that makes it 1 + s, as in AdaIN."""
        scope, source = self.scope, self.scope.producer(name)
        if source and source.op == "Add" and scope.sole_reader(name):
            for scale, other in (source.sources, source.sources[::-1]):
                if (number := scope.scalar(other, scale)) is not None and abs(number) < 1e30:
                    block = self.with_nodes(source).with_operands(scale=scale)
                    return block.with_attributes(scale_offset=number)
        return self.with_operands(scale=name)

    def _with_tensor(self, node: Node, name: str) -> Self | None:
        if self.lacks_x:
            return replace(self, lacks_x=False) if (node.op, name) == ("Add", self.entry) else None
        if self.to_undo or "addend" in self.operands:
            return None
        source = self.scope.producer(name)
        if source and source.op == "Expand" and self.scope.sole_reader(name):
            if self.is_full_size(name) and self.is_per_channel(source.sources[0]):
                return self.with_nodes(source)._with_tensor(node, source.sources[0])
        if self.is_per_channel(name) and "bias" not in self.operands:
            if node.op == "Mul" and "scale" not in self.operands:
                return self._with_scale(name)
            if node.op == "Add":
                return self.with_operands(bias=name)
        if self.is_full_size(name) and node.op == "Add":
            return self.with_operands(addend=name)
        return None

    def _is_undone_by(self, node: Node) -> bool:
        if not self.to_undo or (node.op, node.sources[0]) != (self.to_undo.op, self.output):
            return False
        if node.op == "Reshape":
            return self.scope.optimistic.shape(node.output) == self.shape
        rank = len(self.shape)
        return node.attributes.get("perm") == [0, rank - 1, *range(1, rank - 1)]

    def with_layout_restored(self) -> Self | None:
        """Absorbs the node that undoes `to_undo`, if one is needed."""
        if not self.to_undo:
            return self
        node = self.scope.sole_reader(self.output)
        return self.with_next(node) if node and self._is_undone_by(node) else None

    def with_next(self, node: Node) -> Self | None:
        """Absorbs a node that reads the output, and comes before any activation."""
        scope = self.scope
        has_type_of_x = scope.dtype(node.output) == scope.dtype(self.entry)
        block = None
        if self._is_undone_by(node):
            block = replace(self, to_undo=None)
        elif node.op in CASTS and has_type_of_x:
            block = self
        elif step := read_arithmetic(node, self.output, scope):
            if not step.other:
                block = self.with_affine(self.vector(step.times), self.vector(step.plus))
            if not block and len(others := set(node.sources) - {self.output}) == 1:
                block = self._with_tensor(node, *others)
        return block and block.with_nodes(node, output=node.output)

    def with_activation_after(self, fusion: Fusion) -> Self | None:
        op, operands = fusion.op, fusion.operands
        if Norm.clashes(op.activation) or operands.keys() - {"gate", "offset"}:
            return None
        # Before `to_undo` is undone, an operand is not laid out as x is.
        if operands and (self.to_undo or not all(map(self.is_full_size, operands.values()))):
            return None
        vectors: dict[str, Any] = {k: self.vector(v) for k, v in fusion.tensor_params.items()}
        block = self.with_affine(op.pre_gain)
        if not block or any(vector is None for vector in vectors.values()):
            return None
        block = block.with_nodes(*fusion.nodes, output=fusion.output).with_operands(**operands)
        return block.with_activation(op, vectors).with_layout_restored()

    # The nodes before the statistic.

    def with_previous(self, node: Node) -> Self | None:
        """Absorbs the producer of `entry`: a Cast to FP32, or the Add of a bias or an embedding."""
        scope = self.scope
        if _is_lossless(node, scope):
            return self.with_nodes(node, entry=node.sources[0])
        if node.op == "Add" and "shift" not in self.operands:
            for x, shift in (node.sources, node.sources[::-1]):
                if self.is_full_size(x) and self.is_per_channel(shift) and not scope.is_static(x):
                    return self.with_nodes(node, entry=x).with_operands(shift=shift)
        return None

    def with_activation_before(self, fusion: Fusion) -> Self | None:
        """Absorbs an activation that has no parameters and no terms."""
        op = fusion.op
        if len(op.steps) > 1 or op.params or op.tensor_params:
            return None
        block = self.with_nodes(*fusion.nodes, entry=fusion.entry)
        return block.with_attributes(before=op.activation)


def _producer_before_casts(name: str, scope: Scope) -> tuple[Node | None, list[Node]]:
    """Returns the node that computes the values in `name`, and the casts that they pass through."""
    casts: list[Node] = []
    while (node := scope.producer(name)) and _is_lossless(node, scope):
        casts.insert(0, node)
        name = node.sources[0]
    return node, casts


def _interpretations(
    found: Statistic, source: Node | None, scope: Scope
) -> Iterator[tuple[Node | None, dict[str, Any]]]:
    """Yields each way that the kernel can compute a statistic: a node to undo, and attributes."""
    inner = scope.optimistic.shape(found.entry) or ()
    rank, node = len(inner), found.nodes[-1]
    by_channel, by_position = _OVER_CHANNELS.get(found.form), _OVER_POSITIONS.get(found.form)
    if node.op == "GroupNormalization":
        yield None, {"kind": "group", "groups": node.attributes["num_groups"]}
        return
    if found.axes == (rank - 1,) and by_channel and source and source.op == "Transpose":
        if source.attributes.get("perm") == [0, *range(2, rank), 1]:
            yield source, {"kind": by_channel}
    if found.axes == tuple(range(2, rank)) and by_position:
        outer = (
            scope.optimistic.shape(source.sources[0]) if source and source.op == "Reshape" else None
        )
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


def _with_native_affine(block: NormBlock, node: Node) -> NormBlock | None:
    """Absorbs the scale and bias that are inputs of one of ONNX's normalisation operators."""
    if node.op in NATIVE[:2] and block.attributes["kind"] != "group":
        return None  # its scale and bias lie along axis 1, and the block's channels do not
    scope, names = block.scope, node.sources[1:]
    values = [scope.constant(name) for name in names]
    vectors: list[Any] = []
    for name, value in zip(names, values, strict=True):
        if value is None:
            fits = block.scope.optimistic.shape(name) == (block.channels,)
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
    return block.with_operands(**dict(zip(("gamma", "beta"), vectors, strict=False)))


def _with_inner_constants(block: NormBlock, found: Statistic) -> NormBlock | None:
    """Absorbs the constants that stand inside a decomposed norm."""
    factor, term = (
        block.vector(block.scope.constant(name)) if name else neutral
        for name, neutral in ((found.factor, 1.0), (found.term, 0.0))
    )
    return None if factor is None else block.with_affine(found.gain * factor, term)


def blocks_of(found: Statistic, scope: Scope) -> Iterator[NormBlock]:
    """Yields a block of the statistic alone for each way to compute it, the best first."""
    last = found.nodes[-1]
    if (
        scope.optimistic.shape(last.output) != scope.optimistic.shape(found.entry)
        or not 0 <= found.epsilon < 1e30
    ):
        return
    source, casts = _producer_before_casts(found.entry, scope)
    for to_undo, attributes in _interpretations(found, source, scope):
        attributes = {"axis": 1, "groups": 0, "epsilon": found.epsilon, **attributes}
        entry = to_undo.sources[0] if to_undo else found.entry
        shape, groups = scope.optimistic.shape(entry) or (), attributes["groups"]
        channels = shape[attributes["axis"]] if len(shape) in RANKS else None
        if not (isinstance(channels, int) and isinstance(groups, int)) or channels < 1:
            continue
        if groups < 0 or channels % (groups or 1):
            continue
        nodes = [to_undo, *casts, *found.nodes] if to_undo else found.nodes
        bare = NormBlock(scope, nodes, entry, last.output, attributes, to_undo=to_undo)
        bare = replace(bare, lacks_x=found.form == "response")
        is_native = last.op in NATIVE
        block = _with_native_affine(bare, last) if is_native else _with_inner_constants(bare, found)
        if block:
            yield block
