"""Two ways to run the kernel on byte buffers: on the GPU, and compiled for the host with g++.

The host build checks indexing and formulas on machines without a GPU. It replaces the hardware
approximations with libm, so only the GPU's results count as accuracy figures.
"""

import ctypes
import os
import struct
import subprocess
from contextlib import ExitStack
from functools import cache

import numpy as np

from trt_fancy.execution.memory import Buffer, Stream
from trt_fancy_plugins import files
from trt_fancy_plugins.gpu.view import View

PRELUDE = """
#include <math.h>
#include <string.h>
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
static struct { unsigned x; } blockIdx, threadIdx;
static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
"""
GRID = """
extern "C" int run_grid(const fancy::Params* params, unsigned blocks) {
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x) fancy_kernel(*params);
  return sizeof *params;
}
"""


@cache
def _host_kernel(source):
    path = files.cache_dir() / "host" / f"{files.digest(source.key, PRELUDE, GRID)}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++17", "-O2", "-march=native", "-fno-strict-aliasing", "-shared", "-fPIC"]
        command = ["g++", *flags, "-w", *source.include_flags, "-xc++", "-", "-o", partial]
        subprocess.run(command, input=PRELUDE + source.text + GRID, text=True, check=True)
        partial.replace(path)
    return ctypes.CDLL(str(path))


class Backend:
    def execute(self, op, *inputs):
        views = [View.linear(array.dtype.name, array.shape) for array in inputs]
        output = View.linear(views[0].dtype, op.output_shape([view.shape for view in views]))
        memory = [np.frombuffer(array.tobytes(), np.uint8) for array in inputs]
        memory.append(np.full(output.nbytes, 0xFF, np.uint8))
        result = self.launch(op, [*views, output], memory, [0] * len(memory))
        return result.view(inputs[0].dtype).reshape(output.shape)


class Host(Backend):
    stride = 40009

    def launch(self, op, views, memory, offsets):
        """Each view starts `offset` bytes into its memory. Returns the output's memory."""
        plan = op.plan(views[:-1], views[-1])
        aligned = [np.empty(len(block) + 16, np.uint8) for block in memory]
        aligned = [a[-a.ctypes.data % 16 :][: len(b)] for a, b in zip(aligned, memory, strict=True)]
        for copy, block in zip(aligned, memory, strict=True):
            copy[:] = block
        addresses = [a.ctypes.data + offset for a, offset in zip(aligned, offsets, strict=True)]
        if any(a % b for a, b in zip(addresses, plan.alignments, strict=False)):
            plan = op.plan(views[:-1], views[-1], aligned=False)
        for launch in plan.launches:
            params = ctypes.create_string_buffer(launch.params, len(launch.params))
            struct.pack_into(f"{len(views)}Q", params, 0, *addresses)
            assert _host_kernel(launch.source).run_grid(params, launch.blocks) == len(launch.params)
        return aligned[-1]


class Gpu(Backend):
    stride = 2039

    def launch(self, op, views, memory, offsets):
        with ExitStack() as resources:
            stream = Stream(resources)
            buffers = [Buffer(resources, len(block)) for block in memory]
            for buffer, block in zip(buffers, memory, strict=True):
                buffer.write(block)
            addresses = [b.address + offset for b, offset in zip(buffers, offsets, strict=True)]
            op.launcher(views[:-1], views[-1])(addresses, stream.handle)
            stream.synchronize()
            return buffers[-1].read(np.dtype(np.uint8), memory[-1].shape)
