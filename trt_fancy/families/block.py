"""A site under construction, which grows by absorbing the nodes before and after it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.ops.fused import FusedOperator


@dataclass(frozen=True)
class Block:
    """`nodes` compute `output` from `entry`, as an operator with these `attributes` does.

    A family's subclass says which neighbours its kernel has a place for. Blocks are immutable, so
    a search can try a larger one and fall back.
    """

    scope: Scope
    nodes: Sequence[Node]
    entry: str
    output: str
    attributes: Mapping[str, Any] = field(default_factory=dict)
    operands: Mapping[str, Operand] = field(default_factory=dict)
    tensor_params: Mapping[str, Operand] = field(default_factory=dict)

    def with_nodes(self, *nodes: Node, **changes: Any) -> Self:
        return replace(self, nodes=(*self.nodes, *nodes), **changes)

    def with_operands(self, **operands: Operand) -> Self:
        return replace(self, operands={**self.operands, **operands})

    def with_attributes(self, **attributes: Any) -> Self:
        return replace(self, attributes={**self.attributes, **attributes})

    def with_activation(self, op: FusedOperator, tensor_params: Mapping[str, Operand]) -> Self:
        """Takes the activation of `op`, with its gain and its clamp."""
        names = ("activation", "params", "gain", "clamp_min", "clamp_max")
        block = self.with_attributes(**{name: getattr(op, name) for name in names})
        return replace(block, tensor_params=tensor_params)

    @cached_property
    def replaced_nodes(self) -> list[Node]:
        """`nodes`, and those that only read shapes inside the block. The last gives `output`.

        It is empty if a tensor inside the block is needed elsewhere, or as one of its own inputs.
        """
        shape_readers = self.scope.shape_readers(self.nodes, self.output)
        nodes = {*self.nodes, *(shape_readers or ())}
        inputs = (self.entry, *self.operands.values(), *self.tensor_params.values())
        producers = (self.scope.producer(name) for name in inputs if isinstance(name, str))
        if shape_readers is None or not nodes.isdisjoint(producers):
            return []
        return sorted(nodes, key=lambda node: (node.output == self.output, node.index))
