"""Plays TensorRT's part around a real plugin object, as its headers describe that part."""

from contextlib import ExitStack

import numpy as np

from tests.support import backends, graphs, hosting
from trt_fancy_plugins import Op, flavour
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.ops.filtered.fir import Fir
from trt_fancy_plugins.ops.filtered.op import FilteredOp
from trt_fancy_plugins.ops.norm.op import Norm
from trt_fancy_plugins.ops.operator import BaseOperator
from trt_fancy_plugins.runtime.memory import Buffer, Stream
from trt_fancy_plugins.trt.formats import DTYPES, view_of

CHANNELS = 12
"""HWC8 pads them."""

FAMILIES = {
    "pointwise": Op("elu", {"alpha": 0.5}, ("bias", "addend"), axes=(1,), gain=2),
    "filtered": FilteredOp(operands=("bias", "residual"), up=Fir.of([0.25, 0.5, 1], 2, 1, axes=2)),
    "norm": Norm("group", "relu", operands=("gamma", "addend"), groups=3),
}

# The combinations of type and format that TensorRT's header lists, but for DLA's.
_HALF = ("LINEAR", "CHW2", "HWC8", "CHW4", "CHW16", "DHWC8", "CDHW32", "HWC16")
OFFERS = {
    "float32": ("LINEAR", "CHW32", "HWC", "DHWC"),
    "float16": _HALF,
    "bfloat16": ("LINEAR", "CHW2", "HWC8", "DHWC8"),
    "int8": ("LINEAR", "CHW4", "CHW32", "CDHW32"),
    "int32": ("LINEAR",),
}


def shapes_for(op, x):
    """Of the inputs, for an op of FAMILIES. Operands that are data have the output's size."""
    y, operands = x if op.shaped_by else op.output_shape([x]), range(1, len(op.input_names))
    return [x, *(y if op.may_be_full_size(i) else (CHANNELS,) for i in operands)]


def types_for(op, x):
    return [x if op.may_be_full_size(i) else "float32" for i in range(len(op.input_names))]


def data_type(dtype):
    return getattr(flavour().module.DataType, next(k for k, v in DTYPES.items() if v == dtype))


def create(op, phase, **order):
    from trt_fancy_plugins.trt.plugin import FieldCollection

    given = FieldCollection(op, **order)
    return hosting.create(op.plugin_name, given.collection, phase)


def combinations(plugin, shapes, chosen=()):
    """Every (type, format) of inputs and output that it takes. Later entries hold rubbish."""
    if len(chosen) == len(shapes):
        yield chosen
        return
    for offer in ((dtype, name) for dtype, names in OFFERS.items() for name in names):
        known = zip((*chosen, offer), shapes, strict=False)
        descs = [hosting.describe(dtype, shape, name) for (dtype, name), shape in known]
        descs += [hosting.describe("bool", (7,) * 8, "CHW2")] * (len(shapes) - len(descs))
        tensors = list(map(hosting.bounded, descs))
        if plugin.supports_format_combination(len(chosen), tensors, len(shapes) - 1):
            yield from combinations(plugin, shapes, (*chosen, offer))


def describe(kinds, shapes):
    """The lean runtime cannot name a format, so there the descriptors are left without one."""
    if flavour().names_formats:
        return [hosting.describe(t, s, f) for (t, f), s in zip(kinds, shapes, strict=True)]
    descs = [flavour().module.PluginTensorDesc() for _ in shapes]
    for desc, (dtype, _), shape in zip(descs, kinds, shapes, strict=True):
        desc.type, desc.dims = data_type(dtype), flavour().module.Dims(shape)
    return descs


def _window(memory, view):
    dtype = numpy_type(view.dtype)
    return np.ndarray(view.shape, dtype, memory, strides=[s * dtype.itemsize for s in view.strides])


class OnHost:
    """Kernels run on the CPU, over the memory as the plugin sees it. An address is an index."""

    def __init__(self, monkeypatch):
        self.plans = 0
        monkeypatch.setattr(BaseOperator, "launcher", lambda *given: self._launcher(*given))

    def _launcher(self, op, inputs, output):
        def launch(addresses, stream):
            memory, views = [self._memory[i] for i in addresses], [*inputs, output]
            assert [v.nbytes for v in views] == list(map(len, memory[:-1])), "a stale plan"
            assert op.workspace([v.shape for v in inputs]) <= len(memory[-1])
            memory[-2][:] = backends.Host().launch(op, views, memory[:-1], [0] * len(views))

        self.plans += 1
        return launch

    def run(self, enqueue, memory):
        self._memory = memory
        enqueue(list(range(len(memory))), 0)
        return memory[-2]


class OnGpu:
    def run(self, enqueue, memory):
        with ExitStack() as resources:
            stream = Stream(resources)
            buffers = [Buffer(resources, len(block)) for block in memory]
            for buffer, block in zip(buffers, memory, strict=True):
                buffer.write(block)
            enqueue([buffer.address for buffer in buffers], stream.handle)
            stream.synchronize()
            return buffers[-2].read(np.dtype(np.uint8), memory[-2].shape)


def check_enqueue(device, plugin, op, kinds, x, workspace, widened=()):
    """Enqueues with x of that shape, and compares with the reference.

    The tensors at the positions `widened` are described with an extra axis.
    """
    shapes = shapes_for(op, x)
    shapes.append(op.output_shape(shapes))
    shown = [(*shape, 1) if i in widened else shape for i, shape in enumerate(shapes)]
    views = [view_of(t, shape, f) for (t, f), shape in zip(kinds, shown, strict=True)]
    arrays = [
        graphs.noise(*shapes[seed], seed=seed).astype(numpy_type(view.dtype))
        for seed, view in enumerate(views[:-1])
    ]
    memory = [np.zeros(view.nbytes, np.uint8) for view in views[:-1]]
    for block, view, array in zip(memory, views, arrays, strict=False):
        _window(block, view)[...] = array.reshape(view.shape)
    memory += [np.full(size, backends.POISON, np.uint8) for size in (views[-1].nbytes, workspace)]
    descs = describe(kinds, shown)

    def enqueue(at, stream):
        plugin.enqueue(descs[:-1], descs[-1:], at[:-2], at[-2:-1], at[-1], stream)

    stored = device.run(enqueue, memory)
    if stored.size:
        got, expected = _window(stored, views[-1]).reshape(shapes[-1]), op.reference(*arrays)
        assert (np.abs(got - expected) <= op.error_bound(arrays, expected)).all()
        _window(stored, views[-1])[...] = 0
        assert not stored.any(), "TensorRT's layers rely on the padding being zero"
