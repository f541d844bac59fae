"""The array API: what its functions mean, on any backend, and torch's arrays on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import signal

from tests.ops.filtered.blocks import BLOCKS, RADIAL, low_pass
from trt_fancy_plugins import FancyError, arrays
from trt_fancy_plugins.arrays.launching import Launches

X = np.random.default_rng(0).normal(size=(2, 4, 14, 19)).astype(np.float32)
VECTOR = np.float32([0.5, 1, 1.5, 2])


@pytest.fixture
def on_numpy(monkeypatch, backend):
    monkeypatch.setattr(Launches, "run", lambda self, x, *_: backend.execute(self.op, *x))


@pytest.mark.parametrize(("up", "down"), [(3, 2), (1, 2)])
def test_upfirdn_is_scipys(on_numpy, up, down):
    taps = [1, 2, 4, -1, 3]
    got = arrays.upfirdn(X[0], taps, up, down, (4, 5 - up))
    np.testing.assert_allclose(got, signal.upfirdn(taps, X[0], up, down), atol=1e-5)


def test_upfirdn_convolves_with_a_full_filter(on_numpy):
    taps = RADIAL[2:5, 3:8]
    expected = signal.convolve(X, taps[None, None], "valid")
    np.testing.assert_allclose(arrays.upfirdn(X, taps), expected, atol=1e-6)


def test_antialiased_activation(on_numpy):
    taps, x = low_pass(12, 2), X[:, :, 0]
    wide = np.pad(x, [(0, 0), (0, 0), (5, 5)], "edge")
    u = 2 * signal.upfirdn(taps, wide, 2)[..., 15:-15]
    v = np.pad(u + 0.5 * np.sin(VECTOR[:, None] * u) ** 2, [(0, 0), (0, 0), (5, 6)], "edge")
    expected = signal.correlate(v, taps[None, None], "valid")[..., ::2]
    got = arrays.antialiased_activation(x, taps, a=VECTOR, c=0.5)
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.gpu
def test_torch_arrays_keep_their_layout_and_are_not_overwritten():
    torch = pytest.importorskip("torch")
    op = BLOCKS["separable"]
    x = torch.tensor(X).cuda().contiguous(memory_format=torch.channels_last)
    terms = {"pre_bias": torch.tensor(VECTOR).cuda(), "gain": op.gain, "clamp": 2, "alpha": 0.2}
    for up in (op.up, BLOCKS["radial"].up):
        got = arrays.filtered_activation(x, "leaky_relu", up=up, down=op.down, **terms)
        expected = replace(op, up=up).reference(X, VECTOR)
        assert got.is_contiguous(memory_format=torch.channels_last)
        np.testing.assert_allclose(got.cpu(), expected, atol=1e-5)
    with pytest.raises(FancyError, match="in place"):
        arrays.upfirdn(x, [1, 2, 1], pads=1, out=x)
