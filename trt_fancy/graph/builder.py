"""Makes standard ONNX nodes for a given opset."""

from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from trt_fancy.graph.dtypes import onnx_type

_RENAMED = {("Pad", "value"): "constant_value"}
"""The attributes that got another name when they became inputs."""


@cache
def input_position(op_type: str, argument: str, opset: int) -> int | None:
    """Which input holds an argument such as `axes` at this opset. None if it is an attribute."""
    if not onnx.defs.has(op_type, opset):
        return None
    schema = onnx.defs.get_schema(op_type, opset)
    names = [] if argument in schema.attributes else [formal.name for formal in schema.inputs]
    argument = _RENAMED.get((op_type, argument), argument)
    return names.index(argument) if argument in names else None


class NodeBuilder(ABC):
    """Adds nodes to a graph or to the body of a function. Tensors are known by their names."""

    def __init__(self, opset: int) -> None:
        self.opset = opset

    @abstractmethod
    def constant(self, value: Any, dtype: DTypeLike = np.float32) -> str:
        """Adds a constant tensor."""

    @abstractmethod
    def _add_node(
        self, op_type: str, inputs: list[str], attributes: dict[str, Any], output: str, name: str
    ) -> str: ...

    def emit(
        self, op_type: str, *inputs: str, output: str = "", name: str = "", **arguments: Any
    ) -> str:
        """Adds a node with one output, which is returned. Names that are left out are made up.

        An argument such as `axes=[0]` becomes an attribute or a constant input, whichever this
        opset has. As an input, a Python float is FP32, and a numpy value keeps its type.
        """
        given, attributes = list(inputs), {}
        for key, value in arguments.items():
            if (position := input_position(op_type, key, self.opset)) is None:
                attributes[key] = value.item() if isinstance(value, np.generic) else value
                continue
            dtype = getattr(value, "dtype", np.float32 if isinstance(value, float) else np.int64)
            given += [""] * (position + 1 - len(given))
            given[position] = self.constant(value, dtype)
        return self._add_node(op_type, given, attributes, output, name)

    def cast(self, tensor: str, dtype: str, output: str = "") -> str:
        return self.emit("Cast", tensor, output=output, to=onnx_type(dtype))
