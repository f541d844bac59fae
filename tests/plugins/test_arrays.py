import shutil
import sys

import numpy as np
import pytest

from tests.support.commands import ROOT, process
from trt_fancy_plugins import FancyError, Op, arrays
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.gpu.interop import borrow

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.gpu


def normal(*shape, dtype=torch.float32):
    generator = torch.Generator("cuda").manual_seed(sum(shape))
    return torch.randn(*shape, device="cuda", generator=generator).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[1:, :, ::2, 1:],
        lambda x: x.transpose(0, 3),
        lambda x: x[:1].expand(3, -1, -1, -1),
    ],
    ids=["contiguous", "channels_last", "sliced", "transposed", "expanded"],
)
def test_bias_act_on_views(dtype, arrange):
    x, bias = arrange(normal(3, 8, 9, 10, dtype=dtype)), normal(8, dtype=dtype)
    got = arrays.bias_act(x, bias, "mish", gain=2, clamp=3)
    expected = (2 * F.mish(x.double() + bias.double().view(-1, 1, 1))).clamp(-3, 3)
    torch.testing.assert_close(got, expected.to(dtype))


def test_every_term_and_tensor_parameters():
    x, gate, noise, scale, bias, slope = (
        normal(4, 5, 6),
        normal(4, 5, 6) + 1,
        normal(5, 1),
        *normal(3, 6),
    )
    got = arrays.bias_act(
        x, bias, "prelu", axis=-1, scale=scale, addend=noise, gate=gate, alpha=slope
    )
    z = x * scale + bias + noise
    torch.testing.assert_close(got, torch.where(z > 0, z, slope * z) * gate)


def test_batch_norm_over_two_axes():
    x, mean, variance = normal(4, 5, 6, 7), normal(5, 7), normal(5, 7) ** 2 + 0.1
    expected = ((x - mean[:, None]) / (variance[:, None] + 1e-3).sqrt()).tanh()
    torch.testing.assert_close(
        arrays.batch_norm(x, mean, variance, act="tanh", axis=(1, 3), epsilon=1e-3), expected
    )


@pytest.mark.parametrize("saved", ["input", "output"])
def test_gradients_match_autograd(saved):
    x, bias, g = normal(4, 6, 5).requires_grad_(), normal(6), normal(4, 6, 5) + 2
    y = 1.5 * torch.sigmoid(x + bias[:, None])
    (first,) = torch.autograd.grad(y, x, g, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    given = (x, bias) if saved == "input" else (y, None)
    for order, expected in ((1, first), (2, second)):
        torch.testing.assert_close(
            arrays.bias_act_grad(g, *given, "sigmoid", order=order, saved=saved, gain=1.5), expected
        )


def test_out_and_in_place():
    x = normal(1001)
    expected, out = F.gelu(x), torch.full((2002,), torch.nan, device="cuda")
    arrays.activation(x, "gelu", out=out[::2])
    torch.testing.assert_close(out[::2], expected)
    assert out[1::2].isnan().all()
    assert arrays.activation(x, "gelu", out=x) is x
    torch.testing.assert_close(x, expected)


def test_it_runs_on_the_callers_stream():
    x = torch.zeros(1 << 20, device="cuda")
    arrays.activation(x, "square")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(3)
        assert (arrays.activation(x, "square") == 9).all()


def test_a_temporary_is_not_reused_before_another_stream_has_read_it():
    x, side = torch.ones(1 << 16, device="cuda"), torch.cuda.Stream()
    for cycles in (1, 200_000_000):
        with torch.cuda.stream(side):
            torch.cuda._sleep(cycles)
        y = arrays.activation(x * 2, "relu", stream=side)
        torch.full_like(x, 7)
        torch.cuda.synchronize()
        assert (y == 2).all()


def test_it_can_be_captured_by_torch():
    x, graph = normal(100), torch.cuda.CUDAGraph()
    arrays.activation(x, "abs")
    with torch.cuda.graph(graph):
        y = arrays.activation(x, "abs")
    x.fill_(-2)
    graph.replay()
    assert (y == 2).all()


def test_cupy_with_a_negative_stride():
    cupy = pytest.importorskip("cupy")
    x = cupy.linspace(-3, 3, 77, dtype="float32")[::-1]
    np.testing.assert_allclose(
        arrays.activation(x, "elu", alpha=2).get(),
        Op("elu", {"alpha": 2}).reference(x.get()),
        rtol=1e-6,
    )
    assert borrow("x", x, 0).view.strides == (-1,)
    with pytest.raises(FancyError, match="overlaps"):
        arrays.activation(x[:50], "elu", out=x[::-1][:50])


def test_pycuda():
    cuda, gpuarray = pytest.importorskip("pycuda.driver"), pytest.importorskip("pycuda.gpuarray")
    cuda.init()
    context = cuda.Device(0).retain_primary_context()
    context.push()
    try:
        x = np.arange(-50, 50, dtype=np.int8)
        np.testing.assert_array_equal(
            arrays.activation(gpuarray.to_gpu(x), "relu").get(), x.clip(0)
        )
    finally:
        context.pop()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: arrays.activation(x.cpu(), "relu"), "not a GPU array"),
        (lambda x: arrays.activation(x.int(), "relu"), "x is int32"),
        (lambda x: arrays.activation(x, "relu", out=x[:2]), "but the result is"),
        (lambda x: arrays.activation(x[1:], "relu", out=x[:-1]), "overlaps"),
        (lambda x: arrays.bias_act(x, x[0, :3]), "length 3 on axis 1"),
        (lambda x: arrays.activation(x, "elu", slope=1), "no parameter 'slope'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(FancyError, match=message):
        call(normal(4, 6))


def test_empty():
    assert arrays.bias_act(normal(0, 6), normal(6), "relu").shape == (0, 6)


@pytest.mark.parametrize("rows", [2**21 + 3, 2**22 + 3], ids=["above 2^31", "above 2^32"])
def test_huge(rows):
    driver.activate()
    if torch.cuda.mem_get_info()[0] < rows * 1024 * 6:
        pytest.skip("the GPU has too little free memory")
    row, bias = normal(1025, dtype=torch.float16), normal(1025)
    x = row.repeat(rows, 1)
    arrays.bias_act(x, bias, "relu", out=x)
    expected = (row.float() + bias).relu().half()
    assert all((part == expected).all() for part in x.split(1 << 18))
    del x
    torch.cuda.empty_cache()


def test_compute_sanitizer_finds_nothing():
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    tests = [
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        "-p",
        "no:cacheprovider",
        "tests/ops/pointwise/test_views.py",
    ]
    done = process(["compute-sanitizer", "--error-exitcode=9", sys.executable, *tests], cwd=ROOT)
    assert "ERROR SUMMARY: 0 errors" in done.stdout and " passed" in done.stdout


def test_a_repeated_call_reads_its_arguments_again():
    z = torch.complex(normal(4, 6), normal(4, 6) + 1)
    for x in (z.imag, z.imag, z.real):
        torch.testing.assert_close(arrays.activation(x, "relu"), x.relu())
    with pytest.raises(FancyError, match="negated view"):
        arrays.activation(z.conj().imag, "relu")
    x, gain = normal(8, 6), np.array(2.0)
    for _ in range(2):
        gain += 1
        torch.testing.assert_close(
            arrays.bias_act(x[:4], gain=gain, out=x[4:]), x[:4] * gain.item()
        )
    with pytest.raises(FancyError, match="overlaps"):
        arrays.bias_act(x[:4], gain=gain, out=x[1:5])
