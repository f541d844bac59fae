"""The test backends themselves, on kernels small enough to check by eye."""

import shutil
import struct
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.support.backends import Host
from trt_fancy import MachineError
from trt_fancy.execution.isolation import in_fresh_process
from trt_fancy_plugins.gpu.launch import Launch, Launcher, Plan
from trt_fancy_plugins.gpu.source import Source

THREADS = 96
X = np.random.default_rng(0).integers(1, 100, (3, THREADS)).astype(np.float32)

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")


class Kernels:
    """An operator that launches each body in turn, with a block for each row of X."""

    def __init__(self, *bodies):
        self.bodies = bodies

    output_count = 1

    def output_shapes(self, shapes):
        return shapes

    def output_types(self, dtypes):
        return dtypes

    def workspace(self, shapes):
        return X.nbytes

    def plan_for(self, inputs, outputs, aligned):
        texts = [
            "struct Params { const float* x; float *y, *workspace; };\n"
            "template <int N> __device__ float* tile() { __shared__ float at[N]; return at; }\n"
            'extern "C" __global__ void fancy_kernel(const Params p) {\n'
            "  const unsigned t = threadIdx.x, i = blockIdx.x * blockDim.x + t;\n"
            f"  float* shared = tile<{THREADS}>();\n  {body}\n}}\n"
            for body in self.bodies
        ]
        sources = [Source(text, Path(__file__).parent) for text in texts]
        params = bytes(struct.calcsize("3Q"))
        return Plan(tuple(Launch(source, len(X), THREADS, params) for source in sources), (4, 4, 4))

    def launcher(self, inputs, output):
        return Launcher(*[self.plan_for(inputs, [output], True)] * 2)


def test_a_workspace_passes_between_launches(backend):
    op = Kernels(
        "shared[t] = p.x[i]; __syncthreads(); p.workspace[i] = shared[blockDim.x - 1 - t];",
        "p.y[i] = p.workspace[(i + blockDim.x) % (gridDim.x * blockDim.x)];",
    )
    np.testing.assert_array_equal(backend.execute(op, X), np.roll(X[:, ::-1], -1, axis=0))


def test_shuffles(backend):
    op = Kernels(
        """float sum = p.x[i];
        for (int step = 4; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
        sum += 1000 * __shfl_down_sync(~0u, p.x[i], 1, 16);
        if (t % 32 < 4) sum -= __shfl_sync(0xf, p.x[i], 3);
        p.y[i] = sum;"""
    )
    sums = X.reshape(-1, 8).sum(1).repeat(8).reshape(-1, 32)
    sums += 1000 * X.reshape(-1, 16)[:, [*range(1, 16), 15]].reshape(-1, 32)
    sums[:, :4] -= X.reshape(-1, 32)[:, 3:4]
    np.testing.assert_array_equal(backend.execute(op, X), sums.reshape(X.shape))


@needs_compiler
@pytest.mark.parametrize(
    "body",
    [
        "p.y[i] = p.workspace[i];",
        "if (!blockIdx.x) shared[t] = 1; __syncthreads(); p.y[i] = shared[t];",
        "shared[t] = 1; __syncwarp(); p.y[i] = shared[(t + 32) % blockDim.x];",
    ],
    ids=["unwritten workspace", "another block's shared memory", "missing barrier"],
)
def test_what_was_never_written_is_nan(body):
    assert np.isnan(Host().execute(Kernels(body), X)[-1, 0])


@needs_compiler
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("p.workspace[i + 1] = 0;", "past the workspace"),
        ("if (t) __syncthreads(); else __syncwarp();", "for ever"),
    ],
)
def test_faults_are_reported(body, message):
    with pytest.raises(AssertionError, match=message):
        Host().execute(Kernels(body), X)


@needs_compiler
def test_a_read_past_an_input_crashes():
    with pytest.raises(MachineError, match="Segmentation fault"):
        in_fresh_process(partial(Host().execute, Kernels("p.y[i] = p.x[i + 1];"), X))
