"""Runs a partition on the CPU, over flat memory that is laid out as it would be on the GPU."""

import numpy as np
from onnx import NodeProto, numpy_helper

from tests.support import graphs
from trt_fancy.execution.staged.widening import with_formats
from trt_fancy.graph import nodes
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy_plugins.gpu.view import View


def run_stages(cut, feeds):
    """Every boundary tensor. Pieces run in ONNX Runtime, and plugins as their references."""
    memory = {
        name: np.full(info.count, np.nan).astype(info.dtype) for name, info in cut.infos.items()
    }

    def window(name, view=None):
        flat, view = memory[cut.homes[name]], view or cut.view(name)
        return np.lib.stride_tricks.as_strided(
            flat, view.shape, [s * flat.itemsize for s in view.strides]
        )

    def as_the_plugin_sees(node, name, position):
        order, info = nodes.order_of(node), cut.infos[name]
        transposed = position in order.transposed
        return window(
            name,
            order.view(info.dtype, info.sizes)
            if transposed
            else View.linear(info.dtype, info.sizes),
        )

    for name, value in {
        **feeds,
        **{n: numpy_helper.to_array(t) for n, t in cut.constants.items()},
    }.items():
        window(name)[...] = value
    for stage in cut.stages:
        if isinstance(node := stage.work, NodeProto):
            inputs = [as_the_plugin_sees(node, name, i) for i, name in enumerate(node.input)]
            memory[node.output[0]][:] = 0
            as_the_plugin_sees(node, node.output[0], 0)[...] = nodes.op_of(node).reference(*inputs)
        else:
            piece = with_formats(stage.work, cut.formats)
            inputs = {n: window(n).reshape(i.sizes).copy() for n, i in model_inputs(piece).items()}
            for name, value in zip(stage.outputs, graphs.run(piece, inputs), strict=True):
                window(name)[...] = value.reshape(cut.infos[name].sizes)
    return {name: window(name) for name in cut.infos}
