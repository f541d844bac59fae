"""Chains of resampling nodes, for the tests of their recognition."""

import numpy as np
from onnx import helper

from models.common import Net
from tests.support import graphs
from trt_fancy_plugins.ops.filtered.fir import Fir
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


def random_fir(rng, axes):
    sizes = rng.integers(1, 7, axes)
    full = axes == 2 and bool(rng.integers(2))
    taps = rng.normal(size=sizes) if full else [rng.normal(size=size) for size in sizes]
    pads = [rng.integers(-2, size, 2) for size in sizes]
    return Fir(taps, rng.integers(1, 5, axes), pads, str(rng.choice(["zero", "edge"])), full)


def anti_aliased(net, activate, x="x", crop=15):
    x = net.filter(net.pad(x, 5, 5, mode="edge"), 12, op="ConvTranspose", strides=[2])
    x = activate(net.slice(net.op("Mul", x, net.constant(2)), 2, crop, -crop))
    return net.filter(net.pad(x, 5, 6, mode="edge"), 12, strides=[2])


def snake(net, x):
    wave = net.op("Sin", net.op("Mul", x, net.op("Exp", net.per_channel())))
    return net.op("Add", x, net.op("Div", net.op("Mul", wave, wave), net.per_channel()))


def filtered_ops(result):
    return [op for op in graphs.ops(result) if isinstance(op, FilteredOp)]


def only_plugin(original, size=7):
    """The Op of a model that becomes one node, but for Reshapes of its inputs."""
    result = graphs.rewritten(original, feeds=graphs.random_inputs(original, 1, size))
    assert set(graphs.op_types(result)) <= {"FancyFilteredActivation", "Reshape", "Identity"}
    (op,) = filtered_ops(result)
    return op
