"""Writes formulas as ONNX nodes, at any opset."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper

from trt_fancy.graph.builder import NodeBuilder
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas.expression import Tree, fold, parse

REFERENCES_FROM_OPSET = 12
"""From here on a Constant can refer to a float attribute, so one function serves any values."""

_DIRECT = {
    **{"+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "<": "Less", ">": "Greater", "&&": "And"},
    **{
        name: name.capitalize()
        for name in ("neg abs ceil cos exp floor log pow sin softplus sqrt tanh").split()
    },
}
# Functions that ONNX lacks, in terms of their arguments a, b and c.
_DERIVED = {
    "clip": "min(max(a, b), c)",
    "dsigmoid": "sigmoid(a) * sigmoid(-a)",
    "expm1": "exp(a) - 1",
    "log1p": "log(1 + a)",
    "normal_cdf": "0.5 * (1 + erf(a * 0.7071067811865476))",
    "rsqrt": "1 / sqrt(a)",
    "sigmoid": "1 / (1 + exp(-a))",  # runtimes' own Sigmoid is accurate only absolutely
    "square": "a * a",
    "times": "where(abs(a) <= 0, a, a * b)",
}


class Emitter(NodeBuilder):
    """Collects the body of a function. `attributes` names those that the calling node has."""

    def __init__(self, opset: int, attributes: Container[str]) -> None:
        super().__init__(opset)
        self._attributes = attributes
        self.inputs: list[str] = []
        self.nodes: list[NodeProto] = []
        self._made: dict[str, str] = {}
        self._numbers: dict[str, bool] = {}
        """The float constants, and whether each is known to be 1."""

    def _add_node(
        self, op_type: str, inputs: list[str], attributes: dict[str, Any], output: str, name: str
    ) -> str:
        """A node that equals an earlier one is not added again."""
        if op_type == "Div" and inputs[0] in self._numbers:
            # ONNX Runtime fuses (1 / a) * b wrongly if it then removes what makes b, and fails.
            inverse = self.emit("Reciprocal", inputs[1])
            return inverse if self._numbers[inputs[0]] else self.emit("Mul", inputs[0], inverse)
        key = repr((op_type, inputs, attributes, output))
        if key not in self._made:
            self._made[key] = output = output or f"t{len(self.nodes)}"
            self.nodes.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return self._made[key]

    def constant(self, value: Any, dtype: DTypeLike = np.float32) -> str:
        if self.opset < 9 and np.dtype(dtype).kind != "f":  # Constant holds only floats yet
            return self.cast(self.constant(value, np.float64), np.dtype(dtype).name)
        with np.errstate(over="ignore"):
            array: np.ndarray = np.array(value, dtype)
        name = self.emit("Constant", value=numpy_helper.from_array(array))
        if array.dtype.kind == "f":
            self._numbers[name] = array.shape == () and array.item() == 1
        return name

    def input(self, name: str) -> str:
        """Declares the function's next input, and gives its value in FP32."""
        self.inputs.append(name)
        return self.emit("Cast", name, to=TensorProto.FLOAT)

    def number(self, attribute: str, value: float) -> str:
        """The node's attribute of that name where the body can refer to it, or else `value`."""
        if attribute not in self._attributes or self.opset < REFERENCES_FROM_OPSET:
            return self.constant(value)
        if attribute not in self._made:
            self._made[attribute] = f"t{len(self.nodes)}"
            node = helper.make_node("Constant", [], [self._made[attribute]])
            node.attribute.add(
                name="value_float", type=AttributeProto.FLOAT, ref_attr_name=attribute
            )
            self.nodes.append(node)
            self._numbers[node.output[0]] = False
        return self._made[attribute]

    def lower(self, tree: Tree, value_of: Callable[[str], str]) -> str:
        return fold(
            tree,
            lambda leaf: value_of(leaf) if isinstance(leaf, str) else self.constant(leaf),
            self._apply,
        )

    def _apply(self, name: str, *arguments: str) -> str:
        if name in _DIRECT:
            return self.emit(_DIRECT[name], *arguments)
        if name in _DERIVED:
            return self.lower(
                parse(_DERIVED[name]), dict(zip("abc", arguments, strict=False)).__getitem__
            )
        if name in ("<=", ">="):
            return self.emit("Not", self._apply(">" if name == "<=" else "<", *arguments))
        if name == "where":
            return self._where(*arguments)
        if name == "erf":
            if self.opset < 9:
                raise FancyError(
                    "GELU needs Erf, which came with opset 9. Upgrade the model's opset."
                )
            return self.emit("Erf", *arguments)
        a, b = arguments
        if self.opset < 8:  # Min and Max do not broadcast yet
            return self._where(self._apply("<" if name == "max" else ">", a, b), b, a)
        return self.emit(name.capitalize(), a, b)

    def _where(self, test: str, a: str, b: str) -> str:
        if self.opset >= 9:
            return self.emit("Where", test, a, b)
        # Masks stand in for Where. Clip makes the other branch finite, so that zero cancels it.
        terms = [
            self.emit(
                "Mul", self.emit("Cast", mask, to=TensorProto.FLOAT), self.emit("Clip", value)
            )
            for mask, value in ((test, a), (self.emit("Not", test), b))
        ]
        return self.emit("Add", *terms)

    def lay_along(self, tensor: str, axes: Sequence[int], rank: int | None) -> str:
        """Gives a per-axis tensor the dimensions of size 1 with which it broadcasts against x."""
        if rank is None:
            (axis,) = axes
            shape = self.emit("Shape", "x")
            tail = self.emit("Slice", shape, starts=[axis + 1], ends=[2**31 - 1])
            zeros = self.emit("Mul", tail, self.constant(0, np.int64))
            ones = self.emit("Add", zeros, self.constant(1, np.int64))
            target = self.emit("Concat", self.emit("Shape", tensor), ones, axis=0)
            return self.emit("Reshape", tensor, target)
        placed = [axis % rank for axis in axes]
        missing = [axis - placed[0] for axis in range(placed[0], rank) if axis not in placed]
        return self.emit("Unsqueeze", tensor, axes=missing) if missing else tensor
