"""The arithmetic of quantisation in FP32, which holds every level and zero point exactly."""

import numpy as np

from trt_fancy.graph import weights
from trt_fancy.graph.dtypes import onnx_type
from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.derived import Declined, Derived

_OPSET = 11  # for Round
LEVEL_TYPES = ("int8", "uint8", "int16", "uint16")


class Levels:
    """Adds nodes in the place of `node`. A zero point that is left out has the name ""."""

    def __init__(self, node: Node, scope: Scope) -> None:
        if scope.opset < _OPSET:
            raise Declined(f"the model's opset is below {_OPSET}")
        self._node, self._scope, self.out = node, scope, scope.before(node)
        self.emit = Derived(node, scope).emit

    def value(self, name: str) -> np.ndarray | None:
        """The value of a constant, however large."""
        stored = self._scope.stored(name)
        return weights.to_array(stored) if stored else self._scope.constant(name)

    def weight(self, value: np.ndarray, source: str, name: str) -> str:
        """Adds a constant, which is kept outside the model if its `source` is."""
        is_external = bool((stored := self._scope.stored(source)) and weights.is_external(stored))
        return self.out.initializer(weights.from_array(np.asarray(value), name, is_external))

    def type_of(self, zero: str) -> str:
        """The type of the levels that go with this zero point."""
        if (dtype := self._scope.dtype(zero)) not in LEVEL_TYPES:
            raise Declined(f"its levels are {dtype or 'of no known type'}, not of 8 or 16 bits")
        return dtype

    def floats(self, name: str, trailing: int = 0) -> str:
        """The tensor in FP32. A vector gets `trailing` more axes, so that it broadcasts."""
        if not name:
            return ""
        if (value := self.value(name)) is not None:
            value = _aligned(value, trailing)
            return self.out.constant(value, name=f"{name}.float32")
        shape = self._scope.shape(name) if trailing else ()
        if self._scope.dtype(name) != "float32":
            name = self.out.cast(name, "float32")
        is_vector = shape is None or len(shape) == 1
        return self.emit("Reshape", name, shape=[-1] + [1] * trailing) if is_vector else name

    def centred(self, name: str, zero: str, trailing: int = 0) -> str:
        """The levels less their zero point, in FP32."""
        offset = self.value(zero) if zero else np.zeros(())
        if offset is not None and (value := self.value(name)) is not None:
            centred = value.astype(np.float32) - _aligned(offset, trailing)
            return self.weight(centred, name, self._scope.new_name(f"{name}.centred"))
        if offset is not None and not _aligned(offset, 0).any():
            return self.floats(name)
        return self.emit("Sub", self.floats(name), self.floats(zero, trailing))

    def dequantised(self, name: str, scale: str, zero: str) -> str:
        return self.emit("Mul", self.centred(name, zero), self.floats(scale))

    def finish(self, steps: str, zero: str, dtype: str) -> None:
        """Rounds `steps`, adds the FP32 zero point, and saturates. That is the node's output."""
        levels, limits = self.emit("Round", steps), np.iinfo(dtype)
        levels = self.emit("Add", levels, zero) if zero else levels
        levels = self.emit("Clip", levels, min=float(limits.min), max=float(limits.max))
        self.replace(levels, dtype)

    def replace(self, tensor: str, dtype: str) -> None:
        """Removes the node, and makes its first output of `tensor`, in a node of its name."""
        self._scope.remove(self._node)
        same = {"output": self._node.output, "name": self._node.proto.name}
        if dtype == "float32":
            self.out.emit("Identity", tensor, **same)
        else:
            self.out.emit("Cast", tensor, to=onnx_type(dtype), **same)


def _aligned(value: np.ndarray, trailing: int) -> np.ndarray:
    """A scale or a zero point in FP32. A vector of one element stands for a scalar."""
    if value.ndim == 1 and trailing:
        value = value.reshape(() if value.size == 1 else (-1, *[1] * trailing))
    return value.astype(np.float32)
