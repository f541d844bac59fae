"""Grows an activation into the longest chain of nodes that the kernel can take."""

from collections.abc import Set
from dataclasses import dataclass, replace

import numpy as np

from trt_fancy.families.pointwise.cores import Core
from trt_fancy.families.pointwise.terms import Constant, Terms
from trt_fancy.graph.ops import batchnorm, elementwise
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes import symbolic
from trt_fancy_plugins.formulas.registry import get_activation

LINEAR_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_ARITHMETIC = ("Add", "Sum", "Sub", "Mul", "Div")
# A last-bit change in what these read can move their result a long way.
_BRITTLE_READERS = ("Floor", "Ceil", "Round", "Cast", "Equal", "Log", "Sqrt", "Mod")


@dataclass(frozen=True)
class _Operation:
    """A node as a function of one input: x * times + plus, or with a run-time tensor `other`."""

    times: Constant = 1.0
    plus: Constant = 0.0
    other: str | None = None
    sign: float = 0.0
    """Of `other` in a sum; 0 in a product."""


class Chain:
    def __init__(
        self, core: Core, scope: Scope, claimed: set[Node], path: Set[str] = frozenset()
    ) -> None:
        """Where it could grow backwards along either of two values, it prefers one in `path`."""
        self.core, self._scope, self._claimed, self._path = core, scope, claimed, path
        self.nodes = list(core.nodes)
        self._members = set(core.nodes)
        self.entry = core.entry
        self.output = core.nodes[-1].output if core.nodes else core.entry
        self.terms = Terms.of(core.match)

    def _take(self, *nodes: Node) -> None:
        self.nodes += nodes
        self._members.update(nodes)
        self._claimed.update(nodes)

    def _constant(self, name: str, beside: str) -> Constant | None:
        number, value = self._scope.scalar(name, beside), self._scope.constant(name)
        return number if number is not None or value is None else value.astype(np.float64)

    def _operation(self, node: Node, x: str) -> _Operation | None:
        if node.op == "Neg":
            return _Operation(times=-1.0)
        if node.op in ("Identity", "Cast", "CastLike", "Sum") and node.sources == [x]:
            same_type = self._scope.info(x).dtype == self._scope.info(node.output).dtype
            return _Operation() if same_type else None
        if node.op == "Reshape":
            return _Operation() if symbolic.keeps_shape(node, self._scope) else None
        if node.op == "Dropout":  # with no training_mode input and no mask output, it does nothing
            return (
                _Operation()
                if len(node.sources) < 3 and not any(node.proto.output[1:]) and node.sources[0] == x
                else None
            )
        if node.op == "Sum" and len(node.sources) > 2 and node.sources.count(x) == 1:
            values = {name: self._constant(name, x) for name in node.sources if name != x}
            others = [name for name, value in values.items() if value is None]
            fixed = [value for value in values.values() if value is not None]
            if len(values) != len(node.sources) - 1 or len(others) != 1 or len(fixed) != 1:
                return None
            return _Operation(plus=fixed[0], other=others[0], sign=1.0)
        if node.op not in _ARITHMETIC or len(node.sources) != 2 or node.sources == [x, x]:
            return None
        first = node.sources[0] == x
        other = node.sources[1 if first else 0]
        value = self._constant(other, x)
        own, sign = ((1.0, -1.0) if first else (-1.0, 1.0)) if node.op == "Sub" else (1.0, 1.0)
        if node.op == "Div":
            return _Operation(1 / value) if first and value is not None and np.all(value) else None
        if node.op == "Mul":
            return _Operation(other=other) if value is None else _Operation(value)
        return (
            _Operation(own, other=other, sign=sign)
            if value is None
            else _Operation(own, sign * value)
        )

    def _is_stretched(self, name: str, result: str) -> bool:
        """Whether `name` is known to be broadcast on the way to `result`."""
        own, full = self._scope.info(name).shape, self._scope.info(result).shape
        if own is None or full is None:
            return False
        return len(own) < len(full) or any(
            a == 1 and b != 1 for a, b in zip(own, full, strict=False)
        )

    def _is_private(self, name: str) -> bool:
        """Whether nothing outside the chain needs the value."""
        inside = all(reader in self._members for reader in self._scope.readers(name))
        return inside and name not in self._scope.outputs and name not in self._operands()

    def _operands(self) -> list[str]:
        terms = self.terms
        named = (terms.scale, terms.bias, terms.addend, *terms.match.params.values())
        return [value for value in named if isinstance(value, str)]

    def _private_product(self, name: str) -> Node | None:
        """The unclaimed Mul that makes `name`, if only one node reads that."""
        node = self._scope.producer(name)
        free = node and node.op == "Mul" and node not in self._claimed
        return node if free and self._scope.sole_reader(name) else None

    def _main_input(self, node: Node) -> str | None:
        """Of a node's inputs, the full-size one behind which the chain most likely goes on."""

        def promise(name: str) -> int:
            if name in self._path:
                return 3
            source = self._scope.producer(name)
            if not source or source in self._claimed or not self._scope.sole_reader(name):
                return 0
            if source.op in (*_ARITHMETIC, "BatchNormalization"):
                return 2
            return 1 if source.op in LINEAR_LAYERS else 0

        names = [n for n in node.sources if not self._scope.is_static(n)]
        return max(
            (n for n in names if not self._is_stretched(n, node.output)), key=promise, default=None
        )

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
        """Returns the new entry if the node was taken."""
        if node.op == "BatchNormalization":
            return node.sources[0] if self._absorb_norm(node) else None
        x = self._main_input(node)
        operation = self._operation(node, x) if x else None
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
        brittle = get_activation(self.core.match.activation).brittle
        while not self.terms.statistics and (not self.nodes or self._is_private(self.entry)):
            node = self._scope.producer(self.entry)
            if not node or node in self._claimed or self._scope.is_static(self.entry):
                break
            # One FP32 addition rounds in the kernel exactly as it did in the graph.
            exact = node.op in ("Add", "Sub") and self._scope.info(self.entry).dtype == "float32"
            if (brittle and not exact) or not (entry := self._absorb_before(node)):
                break
            self._take(node)
            self.entry = entry
            if brittle:
                break
        if not brittle:
            self._absorb_addend_gain()

    def _absorb_addend_gain(self) -> None:
        """Takes the Mul that gives noise its strength."""
        addend = self.terms.addend
        if not isinstance(addend, str) or not (node := self._private_product(addend)):
            return
        x = self._main_input(node)
        operation = self._operation(node, x) if x else None
        if not operation or operation.other or not isinstance(operation.times, float):
            return
        if abs(operation.times * self.terms.addend_gain) < 1e38:
            self.terms.addend = x
            self.terms.addend_gain *= operation.times
            self._take(node)

    def _absorb_after(self, node: Node) -> bool:
        operation = self._operation(node, self.output)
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
        """A gated swish, associated another way: (sigmoid(x) * z) * x, or sigmoid(x) * (x * z)."""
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

    def grow_forwards(self, clamps: dict[Node, Core]) -> None:
        """`clamps` has each under its first node. Those that the chain takes are removed."""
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


def _may_be_a_bound(core: Core, scope: Scope) -> bool:
    """A relu is an activation in its own right, unless it finishes a clip.

    It does so in relu(min(x, 6)), and in 6 - relu(6 - x).
    """
    match, source = core.match, scope.producer(core.entry)
    if not elementwise.clip_bounds(match) or (match.pre_gain, match.gain, match.offset) != (
        1,
        1,
        0,
    ):
        return False
    if match.activation != "relu":
        return True
    return bool(
        source
        and (source.op == "Min" or (source.op == "Sub" and scope.is_static(source.sources[0])))
    )


def grow_chains(cores: list[Core], scope: Scope, taken: Set[Node]) -> list[Chain]:
    """Nodes between two activations go to the later, unless that can be the earlier's clamp."""
    claimed = {*taken, *(node for core in cores for node in core.nodes)}
    clamps = {core.nodes[0]: core for core in cores if _may_be_a_bound(core, scope)}
    chains = [Chain(core, scope, claimed) for core in cores if core.nodes[0] not in clamps]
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
            chain = Chain(Core([], node.output, elementwise.Match("linear")), scope, claimed)
            chain.grow_backwards()
            if chain.nodes:
                chain.grow_forwards({})
                chains.append(chain)
    return chains
