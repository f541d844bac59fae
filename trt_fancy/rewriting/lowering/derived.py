"""What every rule needs: nodes that are named after the one they stand for, and conditions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper

from trt_fancy.graph.builder import NodeBuilder
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.rules import Lengths


class Declined(Exception):
    """TensorRT may refuse the node, but a condition of the rule fails.

    The message completes "It cannot be lowered, because ...". A rule raises it before any edit.
    """


class Derived(NodeBuilder):
    """Adds nodes in front of `node`, or behind it."""

    def __init__(self, node: Node, scope: Scope, behind: bool = False) -> None:
        super().__init__(scope.opset)
        self.node, self.scope = node, scope
        self._out = scope.after(node) if behind else scope.before(node)
        self._made: set[str] = set()

    def _name(self, suffix: str) -> str:
        return self.scope.new_name(f"{self.node.name}/{suffix}")

    def constant(self, value: Any, dtype: DTypeLike = np.int64) -> str:
        return self._out.constant(value, dtype, f"{self.node.name}/constant")

    def emit_many(
        self, op_type: str, inputs: Sequence[str], count: int, **attributes: Any
    ) -> list[str]:
        """Adds a node with several outputs, which are returned."""
        name = self._name(op_type)
        outputs = [self.scope.new_name(f"{name}.{index}") for index in range(count)]
        self._out.add(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs

    def _add_node(
        self, op_type: str, inputs: list[str], attributes: dict[str, Any], output: str, name: str
    ) -> str:
        name = name or self._name(op_type)
        made = helper.make_node(op_type, inputs, [output or name], name, **attributes)
        self._made.update(made.output)
        return self._out.add(made).output

    def replace(self, *results: str) -> bool:
        """Removes the node, and gives the names of its outputs to the results that are not ""."""
        self.scope.remove(self.node)
        for output, result in zip(self.node.proto.output, results, strict=False):
            if not (output and result):
                continue
            last = self.scope.producer(result)
            if last and result in self._made and not self.scope.readers(result):
                last.set_outputs([output])
            else:
                self.emit("Identity", result, output=output)
        return True

    def filled_like(self, tensor: str, value: int) -> str:
        """Makes an INT64 tensor of the same shape that holds only `value`."""
        return self.emit("Expand", self.constant(value), self.emit("Shape", tensor))


def require_opset_11(scope: Scope) -> None:
    if scope.opset < 11:
        raise Declined("the replacement needs Range or CumSum, which came with opset 11")


def known_shape(name: str, scope: Scope) -> Lengths:
    if (shape := scope.shape(name)) is None or not scope.dtype(name):
        raise Declined(f"the rank or the type of {name!r} is not known")
    return shape


def home_of(name: str, scope: Scope) -> Scope:
    """The scope in which a node makes the tensor. If none does, it is the main graph."""
    while scope.parent and not scope.producer(name):
        scope = scope.parent
    return scope
