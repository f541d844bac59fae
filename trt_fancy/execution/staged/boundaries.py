"""Lays the tensors between stages out as the engine would.

Inside an engine, a Transpose between a convolution and a plugin costs nothing. At an engine's edge
it would be a copy. So there the two sides of the Transpose become two names for the same memory:
N x ... x C is LINEAR, and N x C x ... has a channels-last format.
"""

from collections.abc import Container, Mapping

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from trt_fancy.graph import walk
from trt_fancy.graph.inference import TensorInfo
from trt_fancy.rewriting.layout.transposing import Layout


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
    """formats: of each value that is channels-last wherever it crosses a cut.

    twins: the Transposes that only rename such memory, by their outputs.
    """

    def __init__(
        self,
        layout: Layout,
        nodes: list[NodeProto],
        infos: Mapping[str, TensorInfo],
        linear: Container[str],
        half_hwc: bool,
    ) -> None:
        self.formats = {
            name: last
            for name in layout.channels_last
            if name not in linear and name in infos and infos[name].count is not None
            if (last := dense_format(infos[name], half_hwc))
        }
        pairs = {frozenset(pair) for pair in layout.transposed.items() if pair[0] in self.formats}
        self.twins = {
            node.output[0]: node
            for node in nodes
            if node.op_type == "Transpose" and frozenset((*node.input, *node.output)) in pairs
        }

    def home(self, name: str) -> str:
        """The value whose memory this one is."""
        return self.twins[name].input[0] if name in self.twins else name


def with_formats(piece: ModelProto, formats: Mapping[str, str]) -> ModelProto:
    """The piece as TensorRT takes it. Formats begin at rank 4, so N x C x T gains a last axis."""
    ends = [*piece.graph.input, *piece.graph.output]
    narrow = [v.name for v in ends if v.name in formats and TensorInfo.of(v.type).rank == 3]
    if not narrow:
        return piece
    piece = walk.copy_of(piece)
    graph, namer = piece.graph, walk.Namer(piece)
    inner = {name: namer(f"{name}.inner") for name in narrow}
    for node in walk.all_nodes(graph):
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
    for value in (value for sub in walk.all_graphs(graph)[1:] for value in sub.output):
        value.name = inner.get(value.name, value.name)
    axis = numpy_helper.from_array(np.array([3], np.int64), namer("last_axis"))
    graph.initializer.append(axis)

    def reshape(op_type: str, source: str, target: str) -> NodeProto:
        if walk.opset_of(piece) < 13:
            return helper.make_node(op_type, [source], [target], axes=[3])
        return helper.make_node(op_type, [source, axis.name], [target])

    before = [reshape("Squeeze", v.name, inner[v.name]) for v in graph.input if v.name in inner]
    after = [reshape("Unsqueeze", inner[v.name], v.name) for v in graph.output if v.name in inner]
    walk.replace_nodes(graph, [*before, *graph.node, *after])
    for value in (*graph.input, *graph.output):
        if value.name in inner:
            value.type.tensor_type.shape.dim.add(dim_value=1)
    return piece
