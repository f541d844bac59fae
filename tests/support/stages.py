"""Runs a partition on the CPU, in one block of memory that is laid out as it is on the GPU."""

import math

import numpy as np

from tests.support import graphs
from trt_fancy import Options
from trt_fancy.execution.staged.partition import Piece, partition
from trt_fancy.execution.staged.widening import with_formats
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy_plugins.gpu.view import View
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.ops.region.op import Region
from trt_fancy_plugins.runtime import arena
from trt_fancy_plugins.saved.sizes import ProgramSizes

_ROOM = 1 << 22
"""For each tensor, since shapes are known only as the stages run."""


def cut_for(model, shapes, half_hwc=True):
    return partition(model, Options(shapes=shapes).profile(model), half_hwc)


def run_stages(cut, feeds, backend=None):
    """The model's outputs. Pieces run in ONNX Runtime, and plugins as their references.

    With a `backend`, regions run their kernels.
    """
    tensors, sizes, given = cut.tensors, ProgramSizes(cut.tensors), {**cut.constants, **feeds}
    homes = {name: tensor.memory for name, tensor in tensors.items()}
    uses = [[homes.get(n, n) for n in (*s.inputs, *s.outputs)] for s in cut.stages]
    kept = [*given, *cut.results]
    offsets, total = arena.place([kept, *uses, kept], dict.fromkeys(homes.values(), _ROOM))
    memory, results = np.zeros(total, np.uint8), {}

    def window(name, view=None):
        dtype, shape = numpy_type(tensors[name].dtype), sizes.shape(name)
        assert math.prod(shape) * dtype.itemsize <= _ROOM
        last = View.channels_last("", shape, 1, 1) if name in cut.formats else None
        view = view or last or View.linear("", shape)
        strides = [stride * dtype.itemsize for stride in view.strides]
        return np.ndarray(view.shape, dtype, memory, offsets[homes[name]], strides)

    for name, value in given.items():
        sizes.settle(name, value.shape)
        window(name)[...] = value
    for stage in cut.stages:
        shapes = [sizes.shape(name) for name in stage.inputs]
        if isinstance(stage, Piece):
            pairs = list(zip(stage.inputs, shapes, strict=True))
            assert any(all(p[n].contains(shape) for n, shape in pairs) for p in stage.profile.each)
            model = with_formats(stage.model, cut.formats)
            ranks = {name: info.rank for name, info in model_inputs(model).items()}
            inputs = {n: window(n).reshape((*shape, 1)[: ranks[n]]).copy() for n, shape in pairs}
            for name, value in zip(stage.outputs, graphs.run(model, inputs), strict=True):
                sizes.settle(name, value.shape)
                results[name] = value.reshape(sizes.shape(name))
                if name in tensors:
                    window(name)[...] = results[name]
        else:
            views, count = stage.views(tensors, shapes), len(shapes)
            inputs = list(map(window, stage.inputs, views))
            if backend and isinstance(stage.op, Region):
                values = backend.execute_all(stage.op, *inputs)
            else:
                values = [value for value, _ in stage.op.expected(inputs)]
            made = zip(stage.outputs, stage.order.output_shapes(stage.op, shapes), strict=True)
            for (name, shape), view, value in zip(made, views[count:], values, strict=True):
                sizes.settle(name, shape)
                window(name)[...] = 0
                window(name, view)[...] = value
    return {name: window(name) if name in tensors else results[name] for name in cut.results}
