"""Lets a stage read the shape of a tensor that is in another stage."""

from collections.abc import Iterable

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from trt_fancy.execution.staged.extents import Extents
from trt_fancy.graph import walk
from trt_fancy.graph.shapes import lengths
from trt_fancy.graph.shapes.lengths import Length

_OPERATORS = {"+": "Add", "*": "Mul", "//": "Div"}


def is_measurement(node: NodeProto) -> bool:
    return walk.standard_op(node) in ("Shape", "Size")


def _measured(node: NodeProto, extents: Extents) -> list[Length] | None:
    if (shape := extents.exact_shape(node.input[0])) is None:
        return None
    given = walk.attributes(node)
    part = shape[given.get("start") : given.get("end")]
    return list(part) if node.op_type == "Shape" else [lengths.product_of(part)]


def sources(node: NodeProto, extents: Extents) -> list[str]:
    """The tensors from whose shapes the result of a Shape or Size node can be computed."""
    if (measured := _measured(node, extents)) is None:
        return list(node.input)

    def of_leaf(leaf: str | int) -> list[str]:
        return [extents.places[leaf][0]] if isinstance(leaf, str) else []

    return [name for n in measured for name in lengths.fold(n, of_leaf, lambda _, a, b: a + b)]


class Measurer:
    """Computes sizes from the shapes of a stage's `inputs`, so TensorRT sees which are equal.

    Any other size is computed from the tensors that `sources` names.
    """

    def __init__(self, extents: Extents, inputs: Iterable[str], namer: walk.Namer) -> None:
        self._extents, self._namer, self._inputs = extents, namer, list(inputs)
        self._nodes: list[NodeProto] = []

    def _emit(self, op_type: str, *inputs: str, **attributes: object) -> str:
        made = self._namer(f"size.{op_type.lower()}")
        self._nodes.append(helper.make_node(op_type, inputs, [made], made, **attributes))  # type: ignore[arg-type]
        return made

    def _constant(self, values: list[int] | int) -> str:
        return self._emit("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def _read(self, name: str, axis: int) -> str:
        return self._emit("Gather", self._emit("Shape", name), self._constant([axis]))

    def _among_inputs(self, length: Length) -> tuple[str, int] | None:
        shapes = ((name, self._extents.exact_shape(name) or ()) for name in self._inputs)
        return next(((name, own.index(length)) for name, own in shapes if length in own), None)

    def _leaf(self, leaf: str | int) -> str:
        if isinstance(leaf, int):
            return self._constant([leaf])
        return self._read(*self._among_inputs(lengths.unknown(leaf)) or self._extents.places[leaf])

    def _vector(self, length: Length) -> str:
        if not isinstance(length, int) and (place := self._among_inputs(length)):
            return self._read(*place)
        return lengths.fold(length, self._leaf, lambda op, a, b: self._emit(_OPERATORS[op], a, b))

    def replacement(self, node: NodeProto) -> list[NodeProto]:
        """Nodes that give the result of a Shape or Size node."""
        if (measured := _measured(node, self._extents)) is None:
            return [node]
        self._nodes = []
        parts = [self._vector(length) for length in measured] or [self._constant([])]
        if node.op_type == "Shape":
            self._emit("Concat", *parts, axis=0)
        else:
            self._emit("Gather", parts[0], self._constant(0))
        self._nodes[-1].output[0] = node.output[0]
        return self._nodes
