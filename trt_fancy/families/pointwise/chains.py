"""Grows an activation into the longest chain of nodes that the kernel can take."""

from collections.abc import Set
from dataclasses import replace

import numpy as np

from trt_fancy.families.arithmetic import SUMS_AND_PRODUCTS, read_arithmetic
from trt_fancy.families.pointwise.patterns import ActivationPattern
from trt_fancy.families.pointwise.terms import Terms
from trt_fancy.graph.ops import batchnorm, elementwise
from trt_fancy.graph.ops.categories import LINEAR_LAYERS
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.formulas.registry import get_activation

# A last-bit change in what these read can move their result a long way.
_BRITTLE_READERS = ("Floor", "Ceil", "Round", "Cast", "Equal", "Log", "Sqrt", "Mod")


Clamps = dict[Node, ActivationPattern]
"""The patterns that may become the clamp of an earlier activation, each under its first node."""


class Chain:
    """An activation with the nodes that it has absorbed, which it adds to `claimed`."""

    def __init__(
        self,
        pattern: ActivationPattern,
        scope: Scope,
        claimed: set[Node],
        path: Set[str] = frozenset(),
    ) -> None:
        """Of two inputs that the chain could follow backwards, it prefers one in `path`."""
        self.pattern, self._scope, self._claimed, self._path = pattern, scope, claimed, path
        self.nodes = list(pattern.nodes)
        self._members = set(pattern.nodes)
        self.entry = pattern.entry
        self.output = pattern.nodes[-1].output if pattern.nodes else pattern.entry
        self.terms = Terms.of(pattern.match)

    def _take(self, *nodes: Node) -> None:
        self.nodes += nodes
        self._members.update(nodes)
        self._claimed.update(nodes)

    def _is_stretched(self, name: str, result: str) -> bool:
        """Whether `name` is known to be broadcast on the way to `result`."""
        part, full = self._scope.info(name).shape, self._scope.info(result).shape
        if part is None or full is None:
            return False
        pairs = zip(part, full, strict=False)
        return len(part) < len(full) or any(a == 1 and b != 1 for a, b in pairs)

    def _is_private(self, name: str) -> bool:
        """Whether nothing outside the chain needs the tensor."""
        terms = self.terms
        operands = (terms.scale, terms.bias, terms.addend, *terms.match.params.values())
        is_operand = any(isinstance(value, str) and value == name for value in operands)
        inside = all(reader in self._members for reader in self._scope.readers(name))
        return inside and not is_operand and name not in self._scope.outputs

    def _private_product(self, name: str) -> Node | None:
        """Returns the unclaimed Mul that produces `name`, if that tensor has only one reader."""
        node = self._scope.producer(name)
        free = node and node.op == "Mul" and node not in self._claimed
        return node if free and self._scope.sole_reader(name) else None

    def _main_input(self, node: Node) -> str | None:
        """Returns the full-size input of `node` along which the chain can most likely grow."""

        def preference(name: str) -> int:
            if name in self._path:
                return 3
            source = self._scope.producer(name)
            if not source or source in self._claimed or not self._scope.sole_reader(name):
                return 0
            if source.op in (*SUMS_AND_PRODUCTS, "BatchNormalization"):
                return 2
            return 1 if source.op in LINEAR_LAYERS else 0

        names = [n for n in node.sources if not self._scope.is_static(n)]
        full_size = (n for n in names if not self._is_stretched(n, node.output))
        return max(full_size, key=preference, default=None)

    def _absorb_norm(self, node: Node) -> bool:
        x, *names = node.proto.input
        rank, folded = self._scope.info(x).rank, batchnorm.folded(node, self._scope)
        if batchnorm.is_training(node) or rank in (0, 1):
            return False
        if folded and rank and folded[0].ndim < rank:
            scale, bias = (v.reshape(v.shape + (1,) * (rank - 1 - v.ndim)) for v in folded)
            if self.terms.absorb_affine_before(scale, bias):
                return True
        values: dict[str, Operand] = {
            key: name if (value := self._scope.constant(name)) is None else value
            for key, name in zip(batchnorm.INPUTS, names, strict=True)
        }
        axes = tuple(range(1, 1 + (self._scope.info(names[0]).rank or 1)))
        return (len(axes) == 1 or bool(rank)) and self.terms.absorb_statistics(
            values, axes, batchnorm.epsilon(node)
        )

    def _absorb_before(self, node: Node) -> str | None:
        """Returns the chain's new entry if the node was absorbed."""
        if node.op == "BatchNormalization":
            return node.sources[0] if self._absorb_norm(node) else None
        x = self._main_input(node)
        operation = read_arithmetic(node, x, self._scope) if x else None
        if operation is None:
            return None
        if operation.other is None:
            taken = self.terms.absorb_affine_before(operation.times, operation.plus)
        elif operation.sign:
            terms = replace(self.terms)
            taken = terms.absorb_affine_before(1.0, operation.plus) and terms.absorb_sum_before(
                operation.other, operation.sign, float(operation.times)
            )
            self.terms = terms if taken else self.terms
        else:
            taken = self.terms.absorb_product_before(operation.other)
        return x if taken else None

    def grow_backwards(self) -> None:
        brittle = get_activation(self.pattern.match.activation).brittle
        while not self.terms.statistics and (not self.nodes or self._is_private(self.entry)):
            node = self._scope.producer(self.entry)
            if not node or node in self._claimed or self._scope.is_static(self.entry):
                break
            # One FP32 addition rounds in the kernel exactly as it did in the graph.
            exact = node.op in ("Add", "Sub") and self._scope.dtype(self.entry) == "float32"
            if (brittle and not exact) or not (entry := self._absorb_before(node)):
                break
            self._take(node)
            self.entry = entry
            if brittle:
                break
        if not brittle:
            self._absorb_addend_gain()

    def _absorb_addend_gain(self) -> None:
        """Absorbs a Mul of the addend by a number, such as StyleGAN's noise strength."""
        addend = self.terms.addend
        if not isinstance(addend, str) or not (node := self._private_product(addend)):
            return
        x = self._main_input(node)
        operation = read_arithmetic(node, x, self._scope) if x else None
        if not operation or operation.other or not isinstance(operation.times, float):
            return
        if abs(operation.times * self.terms.addend_gain) < 1e38:
            self.terms.addend = x
            self.terms.addend_gain *= operation.times
            self._take(node)

    def _absorb_after(self, node: Node) -> bool:
        operation = read_arithmetic(node, self.output, self._scope)
        if operation is None or self._is_stretched(self.output, node.output):
            return False
        if any(reader.op in _BRITTLE_READERS for reader in self._scope.readers(node.output)):
            if (
                node.op == "Div"
                or self.terms.gain != 1
                or not np.array_equal(self.terms.offset, 0.0)
            ):
                return False
        if operation.other is None:
            return self.terms.absorb_affine_after(operation.times, operation.plus)
        if operation.sign:
            return np.array_equal(operation.plus, 0.0) and self.terms.absorb_sum_after(
                operation.other, operation.sign, float(operation.times)
            )
        return self._absorb_own_input(operation.other) or self.terms.absorb_product_after(
            operation.other
        )

    def _absorb_own_input(self, factor: str) -> bool:
        """Recognises (sigmoid(x) * z) * x and sigmoid(x) * (x * z) as a gated swish."""
        if self.terms.match.activation != "sigmoid" or not self.terms.is_only_gated:
            return False
        if factor != self.entry:
            source = self._private_product(factor)
            if not source or source.sources.count(self.entry) != 1 or self.terms.gate is not None:
                return False
            self.terms.gate = next(name for name in source.sources if name != self.entry)
            self._take(source)
        self.terms.match = elementwise.Match("swish")
        return True

    def grow_forwards(self, clamps: Clamps) -> None:
        """Removes from `clamps` those that the chain absorbs."""
        while (
            readers := self._scope.readers(self.output)
        ) and self.output not in self._scope.outputs:
            if clamp := clamps.get(readers[0]):
                bounds = elementwise.clip_bounds(clamp.match)
                private = clamp.entry == self.output and all(
                    node in clamp.nodes for node in readers
                )
                if not (private and bounds and self.terms.absorb_clamp_after(*bounds)):
                    break
                taken = clamps.pop(readers[0]).nodes
            elif (
                len(readers) == 1
                and readers[0] not in self._claimed
                and self._absorb_after(readers[0])
            ):
                taken = list(readers)
            else:
                break
            self._take(*taken)
            self.output = taken[-1].output


def _may_end_a_chain(pattern: ActivationPattern, scope: Scope) -> bool:
    """Whether the pattern is a clamp. A relu counts only in relu(min(x, 6)) and 6 - relu(6 - x)."""
    if not pattern.is_clamp or pattern.match.activation != "relu":
        return pattern.is_clamp
    if not (source := scope.producer(pattern.entry)):
        return False
    return source.op == "Min" or (source.op == "Sub" and scope.is_static(source.sources[0]))


def grow_chains(patterns: list[ActivationPattern], scope: Scope, taken: Set[Node]) -> list[Chain]:
    """Grows every pattern. Nodes between two go to the later, unless it is the earlier's clamp."""
    claimed = {*taken, *(node for pattern in patterns for node in pattern.nodes)}
    clamps = {pattern.nodes[0]: pattern for pattern in patterns if _may_end_a_chain(pattern, scope)}
    chains = [
        Chain(pattern, scope, claimed) for pattern in patterns if pattern.nodes[0] not in clamps
    ]
    for chain in chains:
        chain.grow_backwards()
    for chain in chains:
        chain.grow_forwards(clamps)
    for node in list(clamps):
        if node in clamps:
            chains.append(Chain(clamps.pop(node), scope, claimed))
            chains[-1].grow_backwards()
            chains[-1].grow_forwards(clamps)
    for node in reversed(scope.nodes):
        if node.op == "BatchNormalization" and node not in claimed:
            chain = Chain(ActivationPattern([], node.output), scope, claimed)
            chain.grow_backwards()
            if chain.nodes:
                chain.grow_forwards({})
                chains.append(chain)
    return chains
