"""Chains of resampling nodes, for the tests of their recognition."""

import numpy as np
from onnx import helper

from models.common import Net
from tests.support import graphs
from trt_fancy_plugins.ops.filtered.op import FilteredOp

END = 2**63 - 1


class Signal(Net):
    """Builds on the input x, of `shape`. A string there is a dynamic dimension."""

    def __init__(self, *shape, seed=0):
        super().__init__(seed)
        self.inputs = {"x": list(shape)}
        self.channels, self.axes = shape[1], len(shape) - 2

    def given(self, name, *shape):
        self.inputs[name] = list(shape)
        return name

    def per_channel(self):
        return self.normal(self.channels, *[1] * self.axes, mean=1, std=0.2)

    def taps(self, *sizes):
        """One random filter, for every channel."""
        kernel = self.rng.normal(size=sizes) / np.prod(sizes) ** 0.5
        return self.constant(np.broadcast_to(kernel, (self.channels, 1, *sizes)))

    def filter(self, x, *sizes, op="Conv", **attributes):
        return self.op(op, x, self.taps(*sizes), group=self.channels, **attributes)

    def pad(self, x, *pads, mode="constant"):
        before, after = pads[: self.axes], pads[self.axes :]
        return self.op("Pad", x, self.ints(0, 0, *before, 0, 0, *after), mode=mode)

    def slice(self, x, axis, start=0, end=END, step=1):
        return self.op("Slice", x, *map(self.ints, (start, end, axis, step)))

    def reshape(self, x, *shape):
        return self.op("Reshape", x, self.ints(*shape))

    def finish(self, *outputs, opset=18):
        named = {f"y{i}": (self.op("Identity", v), None) for i, v in enumerate(outputs)}
        proto = self.model("signal", self.inputs, named)
        for value in proto.graph.output:
            value.type.CopyFrom(helper.make_tensor_type_proto(1, [None] * (2 + self.axes)))
        proto.opset_import[0].version = opset
        return proto


def filtered_ops(result):
    return [op for op in graphs.ops(result) if isinstance(op, FilteredOp)]


def only_plugin(original, size=7):
    """The Op of a model that becomes one node, but for Reshapes of its inputs."""
    result = graphs.rewritten(original, feeds=graphs.random_inputs(original, 1, size))
    assert set(graphs.op_types(result)) <= {"FancyFilteredActivation", "Reshape", "Identity"}
    (op,) = filtered_ops(result)
    return op
