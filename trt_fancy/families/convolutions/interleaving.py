"""Writes a dilated 1-D convolution as an undilated one, down the columns of an image.

With rows of `dilation` positions, the taps of each output lie one below the other.
"""

from dataclasses import dataclass

from trt_fancy.families.convolutions import phases
from trt_fancy.families.convolutions.convolution import Convolution
from trt_fancy.graph.builder import NodeBuilder


@dataclass(frozen=True)
class Interleaving:
    """An ungrouped Conv of stride 1, whose padding is whole rows."""

    convolution: Convolution

    def emit(self, out: NodeBuilder) -> list[str]:
        """Adds the nodes, and returns the tensor that equals the convolution's result."""
        convolution, node = self.convolution, self.convolution.node
        (axis,), weight = convolution.axes, convolution.weight()[..., None]
        x, _, *bias = filter(None, node.proto.input)
        width, filling = axis.dilation, _filling(convolution)
        if filling is None:
            rows = phases.pad(out, x, [0, 0, width - 1], [1, 1, width])
        else:
            rows = phases.pad(out, x, [0, 0, filling], [1, 1, 1])
        rows = out.emit("Transpose", rows, perm=[0, 2, 1])
        rows = out.emit("Reshape", rows, shape=[0, -1, width, convolution.inputs])
        y = out.emit(
            "Conv",
            out.emit("Transpose", rows, perm=[0, 3, 1, 2]),
            out.constant(weight, weight.dtype),
            *bias,
            name=node.proto.name,
            kernel_shape=[axis.taps, 1],
            pads=[axis.begin // width, 0, axis.end // width, 0],
        )
        y = out.emit("Transpose", y, perm=[0, 2, 3, 1])
        y = out.emit("Reshape", y, shape=[0, -1, convolution.outputs])
        y = out.emit("Transpose", y, perm=[0, 2, 1])
        if filling is not None:
            return [out.emit("Slice", y, starts=[0], ends=[-filling], axes=[2]) if filling else y]
        length = out.emit("Gather", out.emit("Shape", x), indices=[2])
        end = out.emit("Sub", length, out.constant([axis.overhang - 1], "int64"))
        return [out.emit("Slice", y, out.constant([0], "int64"), end, out.constant([2], "int64"))]


def _filling(convolution: Convolution) -> int | None:
    """The zeros that fill the last row. None if their number varies with the length."""
    (axis,) = convolution.axes
    rows = (axis.length + axis.dilation - 1) // axis.dilation
    return zeros if isinstance(zeros := rows * axis.dilation - axis.length, int) else None


def interleave(convolution: Convolution) -> Interleaving | None:
    axis, *others = convolution.axes
    if others or convolution.is_transposed or convolution.groups > 1 or axis.stride > 1:
        return None
    if axis.begin % axis.dilation or axis.end % axis.dilation:
        return None
    if _filling(convolution) is None and convolution.scope.opset < phases.RAGGED_FROM_OPSET:
        return None
    return Interleaving(convolution)
