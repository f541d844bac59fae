"""Lays the tensors between stages out as the engine would.

Inside an engine, a Transpose between a convolution and a plugin costs nothing. At an engine's edge
it would be a copy. So there the two sides of the Transpose become two names for the same memory:
N x ... x C is LINEAR, and N x C x ... has a channels-last format.
"""

from collections.abc import Callable, Container

from onnx import NodeProto

from trt_fancy.rewriting.layout.transposing import TensorLayouts
from trt_fancy_plugins.io.tensors import TensorInfo


def dense_format(info: TensorInfo, half_hwc: bool) -> str | None:
    """TensorRT's name for the tensor's channels-last layout without padding, if it has one.

    `half_hwc` says that FP16 may be HWC, which only TensorRT-RTX 1.7 allows.
    """
    prefix = "D" if info.rank == 5 else ""
    if info.dtype == "float32":
        return f"{prefix}HWC"
    if info.sizes[1] % 8 == 0:
        return f"{prefix}HWC8"
    return "HWC" if half_hwc and info.dtype == "float16" and info.rank != 5 else None


class Boundaries:
    """The layouts of the tensors that may cross a cut.

    formats: TensorRT's name for the format of each tensor that is channels-last at a cut.
    twins: by their outputs, the Transposes and Reshapes that only give such memory a second name.
    """

    def __init__(
        self,
        layout: TensorLayouts,
        nodes: list[NodeProto],
        info_of: Callable[[str], TensorInfo],
        linear: Container[str],
        half_hwc: bool,
    ) -> None:
        self.formats = {
            name: last
            for name in layout.channels_last
            if name not in linear and (info := info_of(name)).rank and info.sizes[1] > 0
            if (last := dense_format(info, half_hwc))
        }
        pairs = {frozenset(pair) for pair in layout.transposed.items() if pair[0] in self.formats}
        regrouped = {
            name
            for names in layout.regrouped
            if [name in self.formats for name in names] == [True, False, False, True]
            and not any(name in linear for name in names)
            for name in names[1:]
        }
        self.twins = {
            node.output[0]: node
            for node in nodes
            if node.output[0] in regrouped
            or (node.op_type == "Transpose" and frozenset((*node.input, *node.output)) in pairs)
        }

    def renamings(self, name: str) -> list[NodeProto]:
        """The twins that lead to `name` from the tensor that owns its memory."""
        twin = self.twins.get(name)
        return [*self.renamings(twin.input[0]), twin] if twin else []

    def memory_of(self, name: str) -> str:
        """The tensor that owns the memory of `name`, which is itself unless a twin makes it."""
        return self.renamings(name)[0].input[0] if name in self.twins else name
