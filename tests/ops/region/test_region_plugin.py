"""The plugin object of a region with two outputs, with this test in TensorRT's part."""

from contextlib import ExitStack

import numpy as np
import pytest

from tests.support import hosted, hosting
from trt_fancy.comparison.sites import kernel_error
from trt_fancy_plugins.ops.region.op import Region
from trt_fancy_plugins.ops.region.program import DYNAMIC, Operation, Output, Port, Program
from trt_fancy_plugins.runtime.memory import Buffer, Stream

pytestmark = pytest.mark.tensorrt
FULL = ((0,), (1,), (2,))
OP = Region(
    Program(
        (DYNAMIC, DYNAMIC, 16),
        (1,),
        (Port(FULL),),
        (),
        (Operation("gelu", (0,)), Operation("mean", (1,))),
        (Output(FULL, (), 1, "float16"), Output(((0,), (2,)), (), 2, "float32")),
    )
)
TYPES = ("float16", "float16", "float32")


def shapes(batch, length):
    return [(batch, length, 16), (batch, length, 16), (batch, 16)]


def built():
    plugin = hosted.create(OP, "BUILD")
    given = plugin.get_output_data_types([hosted.data_type("float16")])
    assert given == list(map(hosted.data_type, TYPES[1:]))
    return plugin


def test_each_output_has_its_own_type_and_all_are_linear():
    plugin = built()

    def takes(*offers):
        descs = [
            hosting.describe(t, s, f) for (t, f), s in zip(offers, shapes(-1, -1), strict=False)
        ]
        tensors = list(map(hosting.bounded, descs))
        return plugin.supports_format_combination(len(offers) - 1, (tensors * 3)[:3], 1)

    half, single = ("float16", "LINEAR"), ("float32", "LINEAR")
    assert plugin.num_outputs == 2
    assert takes(half) and takes(half, half) and takes(half, half, single)
    assert not (takes(single) or takes(("float16", "HWC8")) or takes(half, half, half))


@pytest.mark.gpu
def test_enqueue_writes_both_outputs_as_the_shapes_change():
    first = built()
    descs = list(map(hosting.describe, TYPES, shapes(-1, -1)))
    tensors = list(map(hosting.bounded, descs, shapes(3, 50000)))
    first.configure_plugin(tensors[:1], tensors[1:])
    plugin = hosting.create(OP.plugin_name, first.get_fields_to_serialize(), "RUNTIME")
    for sizes in (shapes(3, 50000), shapes(1, 7)):
        x = np.random.default_rng(0).normal(size=sizes[0]).astype(np.float16)
        descs = list(map(hosting.describe, TYPES, sizes))
        with ExitStack() as resources:
            stream, buffers = Stream(resources), [Buffer(resources, x.nbytes * 2) for _ in TYPES]
            scratch = Buffer(resources, first.get_workspace_size(tensors[:1], tensors[1:]))
            buffers[0].write(x)
            at = [buffer.address for buffer in buffers]
            plugin.on_shape_change(descs[:1], descs[1:])
            plugin.enqueue(descs[:1], descs[1:], at[:1], at[1:], scratch.address, stream.handle)
            stream.synchronize()
            got = [b.read(np.dtype(t), s) for b, t, s in zip(buffers, TYPES, sizes, strict=True)]
        assert kernel_error(OP, [x], *got[1:]) <= 1
