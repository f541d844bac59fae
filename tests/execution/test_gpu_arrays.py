"""`infer` with arrays that are on the GPU or pinned, and with shapes that alternate."""

import gc

import numpy as np
import pytest

import trt_fancy
from tests.support import graphs
from trt_fancy import FancyError, Options
from trt_fancy_plugins.runtime import slots
from trt_fancy_plugins.runtime.binding import Binding
from trt_fancy_plugins.runtime.exchange import GpuCall
from trt_fancy_plugins.runtime.memory import is_pinned
from trt_fancy_plugins.trt.flavour import Flavour

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.runs_engines

MODEL = graphs.model(
    "m = Mish(x); p = MatMul(m, w); y = Add(p, t); z = Neg(x)",
    "T[N,64] x, T[1] t",
    "T[N,64] y, T[N,64] z",
    w=graphs.noise(64, 64) / 8,
)
SHAPES = {"x": [(0, 64), (4, 64), (4096, 64)]}
BUSY_CYCLES = 1 << 29
"""About a quarter of a second."""


@pytest.fixture(scope="module", params=["engine", "staged"])
def runner(request):
    options = Options(sites="all" if request.param == "staged" else "none", shapes=SHAPES)
    with trt_fancy.load(MODEL, options, request.param) as loaded:
        yield loaded


def host(rows=4, seed=0):
    return {"x": graphs.noise(rows, 64, seed=seed).astype("f"), "t": np.float32([seed])}


def on_gpu(feeds):
    return {name: torch.tensor(array, device="cuda") for name, array in feeds.items()}


def check(results, feeds):
    for got, expected in zip(results.values(), graphs.run(MODEL, feeds), strict=True):
        got = got if isinstance(got, np.ndarray) else torch.as_tensor(got, device="cuda").cpu()
        np.testing.assert_allclose(got, expected, rtol=2e-5, atol=2e-5)


class Foreign:
    """An array of a library that has only the CUDA array interface."""

    def __init__(self, tensor):
        self.tensor, self.__cuda_array_interface__ = tensor, tensor.__cuda_array_interface__


def test_results_outlive_later_calls(runner):
    cases = [host(rows, seed) for seed, rows in enumerate([4, 4, 1, 4, 0, 1, 1, 4])]
    results = [runner.infer(on_gpu(feeds)) for feeds in cases]
    check(runner.infer(host()), host())
    for got, feeds in zip(results, cases, strict=True):
        assert got["y"].is_cuda
        check(got, feeds)


@pytest.mark.parametrize("given", ["default", "current", "object", "handle"])
def test_it_follows_the_stream_and_does_not_wait(runner, given):
    feeds, side = on_gpu(host()), torch.cuda.Stream()
    stream = {"object": side, "handle": side.cuda_stream}.get(given)
    producer = side if given == "current" else torch.cuda.default_stream()
    consumer = producer if stream is None else side
    for cycles in (1, 1, BUSY_CYCLES):
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            late = torch.zeros_like(feeds["x"])
            torch.cuda._sleep(cycles)
            late.copy_(feeds["x"])
            results = runner.infer({"x": late, "t": np.float32([0])}, stream=stream)
            late.zero_()
        with torch.cuda.stream(consumer):
            copies = {name: result.clone() for name, result in results.items()}
    assert not consumer.query()
    torch.cuda.synchronize()
    check(copies, host())


def test_a_result_may_get_memory_that_another_thread_has_just_freed(runner, monkeypatch):
    feeds, launch = on_gpu(host()), Binding.launch

    def launch_as_the_other_works(program):
        launch(program)
        torch.cuda._sleep(BUSY_CYCLES)
        torch.empty(4, 64, device="cuda").fill_(7)

    for _ in range(2):
        runner.infer(feeds)
    torch.empty(4, 64, device="cuda").fill_(7)  # loading a kernel would wait
    monkeypatch.setattr(Binding, "launch", launch_as_the_other_works)
    check(runner.infer(feeds), host())


def test_cupy(runner):
    cupy = pytest.importorskip("cupy")
    feeds = {name: cupy.asarray(array) for name, array in host().items()}
    feeds["x"] = cupy.asfortranarray(feeds["x"])
    for stream in (None, cupy.cuda.Stream(non_blocking=True)):
        results = runner.infer(feeds, stream=stream)
        cupy.cuda.Device().synchronize()
        check({name: result.get() for name, result in results.items()}, host())


def test_pycuda(runner):
    gpuarray = pytest.importorskip("pycuda.gpuarray")
    pytest.importorskip("pycuda.autoprimaryctx")
    results = runner.infer({name: gpuarray.to_gpu(array) for name, array in host().items()})
    check({name: result.get() for name, result in results.items()}, host())


def test_out(runner):
    feeds = on_gpu(host())
    out = {"y": feeds["x"]}
    results = runner.infer(feeds, out=out)
    assert results["y"] is out["y"]
    check(results, host())
    out = {name: Foreign(torch.empty(4, 64, device="cuda")) for name in "yz"}
    check(runner.infer(host(seed=1), out=out), host(seed=1))
    check(runner.infer({n: Foreign(t) for n, t in on_gpu(host()).items()}, out=out), host())


def test_other_float_types_and_layouts_are_converted(runner):
    feeds = on_gpu(host())
    check(runner.infer(feeds | {"x": feeds["x"].T.contiguous().T.requires_grad_()}), host())
    with pytest.warns(UserWarning, match="Converted input 'x' from float64 to float32"):
        check(runner.infer(feeds | {"x": feeds["x"].double()}), host())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run, x, t: run({"x": x.long(), "t": t}), "'x' is int64. Give a contiguous array"),
        (lambda run, x, t: run({"x": x[:, :8], "t": t}), "'x' has shape 4x8"),
        (lambda run, x, t: run({"x": x}), "'t' is missing"),
        (lambda run, x, t: run({"x": x.to_sparse(), "t": t}), "sparse"),
        (lambda run, x, t: run({"x": Foreign(x[::2]), "t": t}), "'x' is not contiguous"),
        (lambda run, x, t: run({"x": Foreign(x), "t": t}), "Pass out="),
        (lambda run, x, t: run({"x": x, "t": t}, out=x), "dict from output names"),
        (lambda run, x, t: run({"x": x, "t": t}, out={"q": x}), "outputs are 'y', 'z'"),
        (lambda run, x, t: run({"x": x, "t": t}, out={"y": x[:2]}), "2x64, but .* 4x64"),
        (lambda run, x, t: run({"x": x, "t": t}, out={"y": x.half()}), "is float16"),
        (lambda run, x, t: run({"x": x, "t": t}, out={"y": x.cpu()}), "not a GPU array"),
        (lambda run, x, t: run({"x": x, "t": t}, out={"y": x[:1].expand(4, 64)}), "contiguous"),
        (lambda run, x, t: run({"x": x, "t": t}, stream="fast"), "stream is a str"),
        (lambda run, x, t: run(host(), stream=0), "stream= is for GPU arrays"),
        (lambda run, x, t: run(host(), out={"y": np.zeros((4, 64))}), "is float64"),
        (lambda run, x, t: run({"x": x.cpu().requires_grad_(), "t": [0]}), "numpy can read"),
    ],
)
def test_refusals_leave_it_usable(runner, call, message):
    with pytest.raises(FancyError, match=message):
        call(runner.infer, *on_gpu(host()).values())
    check(runner.infer(on_gpu(host())), host())


def test_another_gpu_is_refused(runner):
    feeds = on_gpu(host())
    call = GpuCall(feeds["x"], None, runner.stream, device=7)
    with pytest.raises(FancyError, match=r"'x' is on GPU 0, and the model on GPU 7.*device=0"):
        call.described(feeds, runner.interface)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_is_refused(runner):
    feeds = on_gpu(host())
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(FancyError, match="capturing"):
        runner.infer(feeds)


def test_pinned_arrays(runner):
    x, y = runner.pinned("x", (8, 64)), runner.pinned("y", (4, 64))
    assert is_pinned(x[4:]) and not is_pinned(x[::2]) and not is_pinned(np.ones(9)[1:])
    views, z = [x[4:], x[::2]], np.empty((64, 4), "f").T
    del x
    gc.collect()
    for seed, view in enumerate(views):
        feeds = host(seed=seed)
        view[...] = feeds["x"]
        results = runner.infer(feeds | {"x": view}, out={"y": y, "z": z})
        assert results["y"] is y and results["z"] is z
        check(results, feeds)


def test_shapes_that_alternate_keep_their_graphs(monkeypatch):
    monkeypatch.setattr(Flavour, "specialises_lazily", lambda *given: False)
    monkeypatch.setattr(slots, "MAX_SLOTS", 3)
    contexts = set()
    with trt_fancy.load(MODEL, Options(sites="none", shapes=SHAPES), check=False) as runner:

        def replayed(rows):
            feeds = host(rows, seed=len(contexts) + rows)
            check(runner.infer(on_gpu(feeds)), feeds)
            contexts.add(runner.binding.steps[0])
            return runner.binding.replays

        assert not any(map(replayed, (5, 6, 7, 8))) and len(contexts) == 1
        assert all([replayed(rows) for rows in (1, 2, 3) * 4][-3:])
        for rows in (4096, 1, 2, 4096, 3, 1, 9, 2, 4096, 3, 3):  # the buffers move
            replayed(rows)
    assert len(contexts) == 3


def test_each_kept_graph_has_its_own_sizes_as_data():
    model = graphs.model(
        "s = Shape <end = 1> (x); n = Cast <to = 1> (s); y = Mul(x, n)", "T[N,4] x", "T[N,4] y"
    )
    with trt_fancy.load(model, Options(shapes={"x": [(1, 4), (4, 4), (64, 4)]})) as runner:
        sizes = (64, 2, 3) * 5
        results = [runner.infer({"x": torch.ones(n, 4, device="cuda")})["y"] for n in sizes]
    assert [y.unique().tolist() for y in results] == [[n] for n in sizes]


def test_sizes_that_come_from_values():
    model = graphs.model("y = Reshape(x, s)", "T[12] x, int64[2] s", "T[A,B] y")
    options = Options(shapes={"s": [(1, 1), (3, 4), (12, 12)]})
    x = torch.arange(12.0, device="cuda")
    with trt_fancy.load(model, options) as runner:
        for shape in [(3, 4), (2, 6)] * 4:
            assert runner.infer({"x": x, "s": np.int64(shape)})["y"].equal(x.reshape(shape))
        with pytest.raises(FancyError, match="Give it on the host"):
            runner.infer({"x": x, "s": torch.tensor([3, 4], device="cuda")})
