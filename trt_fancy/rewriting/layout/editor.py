"""A scope with the best shapes to be had, and the means to add to it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from trt_fancy.graph import walk
from trt_fancy.graph.scope import Scope
from trt_fancy_plugins.io.tensors import TensorInfo


class Editor:
    """`body` collects the scope's new list of nodes.

    `infos` holds for one set of input shapes. So its ranks can be relied on, but its sizes must
    only ever decide speed.
    """

    def __init__(self, scope: Scope, infos: Mapping[str, TensorInfo], namer: walk.Namer) -> None:
        self.scope, self.namer, self._infos = scope, namer, infos
        self.body: list[NodeProto] = []

    def info(self, name: str) -> TensorInfo:
        info = self._infos.get(name)
        return info if info and info.shape is not None else self.scope.info(name)

    def constant(self, values: Any, dtype: type = np.int64) -> str:
        name = self.namer("layout")
        self.scope.proto.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def emit(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or self.namer(f"{inputs[0]}.{op_type.lower()}")
        name = self.namer(f"{output}.layout")
        self.body.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def emit_with(
        self, op_type: str, x: str, key: str, values: list[int], since: int, output: str = ""
    ) -> str:
        """For an operator whose attribute `key` became its second input at the opset `since`."""
        if self.scope.opset < since:
            return self.emit(op_type, x, output=output, **{key: values})
        return self.emit(op_type, x, self.constant(values), output=output)
