"""`arrays.normalise` on torch tensors."""

import pytest

from trt_fancy_plugins import FancyError, arrays

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("torch was built without CUDA")
    module.manual_seed(0)
    return module


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_group_norm_in_place_and_on_two_streams(torch, layout):
    x = torch.randn(2, 320, 64, 64, device="cuda").to(memory_format=getattr(torch, layout))
    gamma, beta = torch.randn(2, 320, device="cuda")
    functional = torch.nn.functional
    expected = functional.silu(functional.group_norm(x, 32, gamma, beta))
    copies = [x.clone(), x.clone()]
    torch.cuda.synchronize()
    for copy in copies:
        with torch.cuda.stream(torch.cuda.Stream()):
            arrays.normalise(copy, "group", gamma, beta, "swish", groups=32, out=copy)
    torch.cuda.synchronize()
    torch.testing.assert_close(copies[0], expected, rtol=1e-5, atol=1e-5)
    assert torch.equal(*copies)


def test_positions_with_gaps_are_refused(torch):
    with pytest.raises(FancyError, match="contiguous or channels-last"):
        arrays.normalise(torch.randn(1, 4, 8, 8, device="cuda")[..., :5])
