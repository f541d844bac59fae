"""Lays the tensors between stages out as the engine would.

Inside an engine, a Transpose between a convolution and a plugin costs nothing. At an engine's edge
it would be a copy. So there the two sides of the Transpose become two names for the same memory:
N x ... x C is LINEAR, and N x C x ... has a channels-last format.
"""

from collections import defaultdict
from collections.abc import Callable, Container

from onnx import NodeProto

from trt_fancy.graph import walk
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


def _vectors(nodes: list[NodeProto], info_of: Callable[[str], TensorInfo]) -> set[str]:
    """The N x C x 1 x 1 tensors that pass only between plugins and convolutions. They are the same
    bytes in either layout, but a convolution would copy one that is declared LINEAR."""
    users = defaultdict[str, set[str]](set)
    for node in nodes:
        is_plugin = walk.is_plugin(node)
        for name in (*node.input[: 1 if node.op_type == "Conv" else None], *node.output):
            users[name].add("plugin" if is_plugin else node.op_type)
    passed = (name for name, kinds in users.items() if kinds == {"plugin", "Conv"})
    return {name for name in passed if info_of(name).sizes[2:] == (1, 1)}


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
        ends: Container[str],
        linear: Container[str],
        half_hwc: bool,
    ) -> None:
        """`ends` are the model's own inputs and outputs, which are among the `linear` tensors."""
        candidates = [name for name in layout.channels_last if name not in linear]
        candidates += [name for name in _vectors(nodes, info_of) if name not in ends]
        self.formats = {
            name: last
            for name in candidates
            if (info := info_of(name)).rank and info.sizes[1] > 0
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
