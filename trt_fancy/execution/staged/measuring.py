"""Lets a stage read the shape of a tensor that is in another stage."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto, helper, numpy_helper

from trt_fancy.execution.staged.extents import Extents
from trt_fancy.graph import walk
from trt_fancy.graph.builder import NodeBuilder
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shapes import constants, lengths
from trt_fancy.graph.shapes.lengths import Length

_OPERATORS = {"+": "Add", "*": "Mul", "//": "Div"}


def is_measurement(node: NodeProto) -> bool:
    return walk.standard_op(node) in ("Shape", "Size")


def _measured(node: NodeProto, extents: Extents) -> list[Length] | None:
    shape = extents.exact_shape(node.input[0])
    return None if shape is None else constants.measure(node, shape, object).ravel().tolist()


def sources(node: NodeProto, extents: Extents) -> list[str]:
    """The tensors from whose shapes the result of a Shape or Size node can be computed."""
    if (measured := _measured(node, extents)) is None:
        return list(node.input)
    return [extents.facts.places[n][0] for length in measured for n in lengths.unknowns(length)]


class Measurer(NodeBuilder):
    """Computes sizes from the shapes of a stage's `inputs`, so TensorRT sees which are equal.

    Any other size is computed from the tensors that `sources` names.
    """

    def __init__(self, graph: Graph, extents: Extents, inputs: Iterable[str]) -> None:
        super().__init__(graph.opset)
        self._extents, self._new_name, self._inputs = extents, graph.new_name, list(inputs)
        self._nodes: list[NodeProto] = []

    def _add_node(
        self, op_type: str, inputs: list[str], attributes: dict[str, Any], output: str, name: str
    ) -> str:
        name = self._new_name(f"size.{op_type.lower()}")
        self._nodes.append(helper.make_node(op_type, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, value: Any, dtype: DTypeLike = np.int64) -> str:
        return self.emit("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def _read(self, name: str, axis: int) -> str:
        return self.emit("Gather", self.emit("Shape", name), indices=[axis])

    def _among_inputs(self, length: Length) -> tuple[str, int] | None:
        shapes = ((name, self._extents.exact_shape(name) or ()) for name in self._inputs)
        return next(((name, s.index(length)) for name, s in shapes if length in s), None)

    def _leaf(self, leaf: str | int) -> str:
        if isinstance(leaf, int):
            return self.constant([leaf])
        return self._read(
            *self._among_inputs(lengths.unknown(leaf)) or self._extents.facts.places[leaf]
        )

    def _vector(self, length: Length) -> str:
        if not isinstance(length, int) and (place := self._among_inputs(length)):
            return self._read(*place)
        return lengths.fold(length, self._leaf, lambda op, a, b: self.emit(_OPERATORS[op], a, b))

    def replacement(self, node: NodeProto) -> list[NodeProto]:
        """Nodes that give the result of a Shape or Size node."""
        if (measured := _measured(node, self._extents)) is None:
            return [node]
        self._nodes = []
        parts = [self._vector(length) for length in measured] or [self.constant([])]
        if node.op_type == "Shape":
            self.emit("Concat", *parts, axis=0, output=node.output[0])
        else:
            self.emit("Gather", parts[0], indices=0, output=node.output[0])
        return self._nodes
