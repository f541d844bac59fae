"""Two ways to run an operator on byte buffers: on the GPU, and compiled for the host with g++.

The host build checks indexing and formulas on machines without a GPU. It replaces the hardware
approximations with libm, so only the GPU's results count as accuracy figures.
"""

import ctypes
import mmap
import os
import struct
import subprocess
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np

from trt_fancy_plugins import files
from trt_fancy_plugins.gpu.view import ITEMSIZE, View
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.runtime.memory import Buffer, Stream

HOST_HEADER = Path(__file__).with_name("host.h")
GRID = """
extern "C" int run_grid(const void* params, unsigned blocks, unsigned threads) {
  return host::run_grid(fancy_kernel, params, blocks, threads);
}
"""
POISON = 0xFF
"""A NaN in every float type."""
GUARD = 64


@cache
def _host_kernel(source):
    text = HOST_HEADER.read_text() + source.text + GRID
    path = files.cache_dir() / "host" / f"{files.digest(source.key, text)}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++17", "-O2", "-march=native", "-fno-strict-aliasing", "-shared", "-fPIC"]
        # The fortified longjmp refuses to change stacks, and unique symbols would be shared by
        # all the kernels in the process.
        flags += ["-U_FORTIFY_SOURCE", "-fno-gnu-unique"]
        command = ["g++", *flags, "-w", *source.include_flags, "-xc++", "-", "-o", partial]
        subprocess.run(command, input=text, text=True, check=True)
        partial.replace(path)
    return ctypes.CDLL(str(path))


def _fenced(block):
    """A copy, aligned to 16 bytes, that ends at a page whose every access is a crash."""
    pages = -(-len(block) // mmap.PAGESIZE) * mmap.PAGESIZE
    mapped = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(
        ctypes.c_void_p(mapped.ctypes.data + pages), ctypes.c_size_t(mmap.PAGESIZE), 0
    )
    copy = mapped[(pages - len(block)) // 16 * 16 :][: len(block)]
    copy[:] = block
    return copy


class Backend:
    def execute(self, op, *inputs):
        return self.execute_all(op, *inputs)[0]

    def execute_all(self, op, *inputs, offset=0):
        """Returns every output. Each tensor starts `offset` elements into its memory."""
        views = [View.linear(array.dtype.name, array.shape) for array in inputs]
        dtypes = op.output_types([view.dtype for view in views])
        outputs = list(map(View.linear, dtypes, op.output_shapes([view.shape for view in views])))
        offsets = [offset * ITEMSIZE[view.dtype] for view in (*views, *outputs)]
        memory = [np.frombuffer(array.tobytes(), np.uint8) for array in inputs]
        memory += [np.full(view.nbytes, POISON, np.uint8) for view in outputs]
        memory = [np.pad(block, (at, 0)) for block, at in zip(memory, offsets, strict=True)]
        results = self.launch_all(op, [*views, *outputs], memory, offsets)
        return [
            block.view(numpy_type(view.dtype))[offset:].reshape(view.shape)
            for block, view in zip(results, outputs, strict=True)
        ]

    def launch(self, op, views, memory, offsets):
        return self.launch_all(op, views, memory, offsets)[0]

    def launch_all(self, op, views, memory, offsets):
        """Each view starts `offset` bytes into its memory. Returns each output's memory."""
        count = len(views) - op.output_count
        size = op.workspace([view.shape for view in views[:count]])
        workspace = np.full(size + GUARD, POISON, np.uint8)
        *outputs, workspace = self.run(op, count, views, [*memory, workspace], [*offsets, 0])
        assert (workspace[size:] == POISON).all(), "wrote past the workspace"
        return outputs


class Host(Backend):
    stride = 40009

    def run(self, op, count, views, memory, offsets):
        plan = op.plan_for(views[:count], views[count:], True)
        aligned = [_fenced(block) for block in memory]
        addresses = [a.ctypes.data + offset for a, offset in zip(aligned, offsets, strict=True)]
        addresses = plan.addresses(addresses)
        if any(a % b for a, b in zip(addresses, plan.alignments, strict=True)):
            plan = op.plan_for(views[:count], views[count:], False)
        for launch in plan.launches:
            assert launch.blocks > 0 and 0 < launch.threads <= 1024, "the driver would refuse it"
            params = ctypes.create_string_buffer(launch.params, len(launch.params))
            struct.pack_into(f"{len(addresses)}Q", params, 0, *addresses)
            size = _host_kernel(launch.source).run_grid(params, launch.blocks, launch.threads)
            assert size, "the threads of a block wait for each other for ever"
            assert size == len(launch.params), "the kernel's argument is not of the plan's size"
        return aligned[count:]


class Gpu(Backend):
    stride = 2039

    def run(self, op, count, views, memory, offsets):
        with ExitStack() as resources:
            stream = Stream(resources)
            buffers = [Buffer(resources, len(block)) for block in memory]
            for buffer, block in zip(buffers, memory, strict=True):
                buffer.write(block)
            addresses = [b.address + offset for b, offset in zip(buffers, offsets, strict=True)]
            op.launcher(views[:count], *views[count:])(addresses, stream.handle)
            stream.synchronize()
            return [
                buffers[i].read(np.dtype(np.uint8), memory[i].shape)
                for i in range(count, len(memory))
            ]
