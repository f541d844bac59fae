"""Writes a 1x1 convolution of a single position, as in squeeze-and-excite, as a matrix product."""

from dataclasses import dataclass

from trt_fancy.families.convolutions.convolution import Axis, Convolution
from trt_fancy.graph.builder import NodeBuilder


def has_one_position(convolution: Convolution) -> bool:
    return convolution.groups == 1 and all(axis == Axis(1, 1) for axis in convolution.axes)


@dataclass(frozen=True)
class Product:
    convolution: Convolution

    def emit(self, out: NodeBuilder) -> list[str]:
        """Adds the nodes, and returns the tensor that equals the convolution's result."""
        convolution, node = self.convolution, self.convolution.node
        weight = convolution.weight().reshape(convolution.outputs, convolution.inputs)
        rows = out.emit("Reshape", node.input(0), shape=[0, convolution.inputs])
        bias = node.input(2) or out.constant([0] * convolution.outputs, weight.dtype)
        matrix = out.constant(weight, weight.dtype)
        y = out.emit("Gemm", rows, matrix, bias, name=node.proto.name, transB=1)
        shape = [0, convolution.outputs, *[1] * len(convolution.axes)]
        return [out.emit("Reshape", y, shape=shape)]
