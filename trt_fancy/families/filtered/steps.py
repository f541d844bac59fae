"""Writes pointwise steps into a graph, in the operators that TensorRT fuses into convolutions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from trt_fancy.families.body import emit_steps
from trt_fancy.graph.builder import NodeBuilder
from trt_fancy.graph.emitter import Emitter
from trt_fancy_plugins.formulas.table import BUILT_IN
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.ops.step import Step

_OPERATORS = {row.formula().text: row.onnx_op for row in reversed(BUILT_IN) if row.onnx_op}
_SHORTER = {"sigmoid": "Sigmoid", "times": "Mul"}
"""A plugin's body spells these out, to match its kernel in the last bits and at infinities."""


class StepWriter(Emitter):
    """Adds its nodes to `out`, and computes in `dtype`."""

    def __init__(self, out: NodeBuilder, dtype: str) -> None:
        super().__init__(out.opset, ())
        self._out, self._dtype = out, numpy_type(dtype)

    def constant(self, value: Any, dtype: DTypeLike | None = None) -> str:
        with np.errstate(over="ignore"):
            return self._out.constant(value, dtype or self._dtype)

    def _add_node(
        self, op_type: str, inputs: list[str], attributes: dict[str, Any], output: str, name: str
    ) -> str:
        return self._out.emit(op_type, *inputs, **attributes)

    def _apply(self, name: str, *arguments: str) -> str:
        if name in _SHORTER:
            return self.emit(_SHORTER[name], *arguments)
        return super()._apply(name, *arguments)

    def _operator(self, step: Step) -> str | None:
        """Returns the operator that computes `step`, with its numbers as the attributes."""
        op_type = _OPERATORS.get(step.formula.text)
        if not op_type or step.tensors or not onnx.defs.has(op_type, self.opset):
            return None
        schema = onnx.defs.get_schema(op_type, self.opset)
        return op_type if schema.attributes.keys() == step.scalars.keys() else None

    def apply(self, inputs: Sequence[str], steps: Sequence[Step], x: str) -> str:
        for step in steps:
            if op_type := self._operator(step):
                numbers: dict[str, Any] = {key: float(n) for key, n in step.scalars.items()}
                x = self.emit(op_type, x, **numbers)
            else:
                x = emit_steps([step], self, x, inputs)
        return x
