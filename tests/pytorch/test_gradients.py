import pytest

from tests.pytorch.calls import CALLS, DEVICES, example, fancy, tensors, torch
from trt_fancy.torch import gradients
from trt_fancy_plugins import activations

F, forward_ad = torch.nn.functional, torch.autograd.forward_ad
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx


def check(call, inputs):
    torch.manual_seed(0)
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(call, inputs, **options)
    assert torch.autograd.gradgradcheck(call, inputs, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CALLS)
def test_both_orders(name, device):
    check(*example(name, device, torch.float64, grad=True))


ROWS = [(name, "cpu") for name in activations()]
ROWS += [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("softplus", "snake")]


@pytest.mark.parametrize(("name", "device"), ROWS)
def test_every_activation_with_a_bias_and_its_parameters(name, device):
    defaults = {k: v for k, v in activations()[name].params.items() if abs(v) < 1e9}
    x, bias, *moves = tensors([(3, 4), *[(4,)] * (1 + len(defaults))], device, torch.float64, True)

    def call(x, bias, *moves):
        if name in ("sqrt", "log", "pow"):
            x, bias = x * x + 1, bias * bias
        params = {k: v + 0.1 * move for (k, v), move in zip(defaults.items(), moves, strict=True)}
        return fancy.bias_act(x, bias, name, gain=1.3, params=params)

    check(call, (x, bias, *moves))


@pytest.mark.parametrize("device", DEVICES)
def test_the_r1_penalty_needs_only_the_kernels(device, monkeypatch):
    shapes = [(2, 3, 6, 6), (4, 3, 3, 3), (4,), (1, 4, 3, 3), (1,)]
    images, *weights = tensors(shapes, device, torch.float64, grad=True)

    def ours(x, bias, act):
        return fancy.bias_act(x, bias, act, gain=2**0.5, clamp=3)

    def theirs(x, bias, act):
        return (getattr(F, act)(x + bias[:, None, None]) * 2**0.5).clamp(-3, 3)

    def penalty_gradients(layer):
        hidden = layer(F.conv2d(images, weights[0]), weights[1], "leaky_relu")
        scores = layer(F.conv2d(hidden, weights[2]) / 9, weights[3], "tanh")
        (slope,) = torch.autograd.grad(scores.sum(), images, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weights)

    monkeypatch.setattr(gradients, "plain", None)
    torch.testing.assert_close(penalty_gradients(ours), penalty_gradients(theirs))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_clamp_that_the_type_cannot_hold_still_stops_the_gradient(dtype, device):
    x = torch.tensor([[-5, 0.05, 5]], dtype=dtype, device=device, requires_grad=True)
    fancy.bias_act(x, clamp=(-0.3, 0.1)).sum().backward()
    assert x.grad.tolist() == [[0, 1, 0]]


@pytest.mark.parametrize("device", DEVICES)
def test_an_fp32_bias_sums_past_the_range_of_fp16(device):
    x = torch.ones(70001, 2, dtype=torch.float16, device=device)
    bias = torch.zeros(2, device=device, requires_grad=True)
    fancy.bias_act(x, bias, "relu").backward(x)
    assert bias.grad.tolist() == [70001, 70001]


def test_a_branch_that_overflows_where_it_is_not_taken():
    x = torch.tensor([[200.0, -1.0]], requires_grad=True)
    alpha = torch.ones(2, requires_grad=True)
    y = fancy.activation(x, "celu", alpha=alpha)
    first = torch.autograd.grad(y.sum(), (x, alpha), create_graph=True)
    second = torch.autograd.grad(sum(g.sum() for g in first), (x, alpha))
    assert all(g.isfinite().all() for g in (*first, *second))


def test_a_slope_that_starts_at_zero_learns():
    alpha = torch.zeros(1, requires_grad=True)
    fancy.activation(torch.tensor([[-3.0]]), "prelu", alpha=alpha).sum().backward()
    assert alpha.grad.item() == -3


def test_inputs_that_come_from_each_other():
    inputs = tensors([(2, 4, 3)], dtype=torch.float64, grad=True)
    check(lambda x: fancy.normalise(x, addend=x, offset=x.sin(), act="tanh"), inputs)
    check(lambda x: fancy.bias_act(x, x.mean((0, 2)), "sigmoid", gate=x), inputs)


def test_checkpointing():
    call, inputs = example("group", grad=True)
    y = torch.utils.checkpoint.checkpoint(call, *inputs, use_reentrant=False)
    expected = torch.autograd.grad(call(*inputs).sum(), inputs)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), inputs), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["stylegan", "anti-aliased", "group"])
def test_forward_mode_and_vmap(name, device):
    call, (x, *rest) = example(name, device, torch.float64)
    along = lambda x: call(x, *rest)  # noqa: E731
    expected = torch.autograd.functional.jvp(along, x, x.cos())
    torch.testing.assert_close(torch.func.jvp(along, (x,), (x.cos(),)), expected)
    with forward_ad.dual_level():
        got = forward_ad.unpack_dual(along(forward_ad.make_dual(x, x.cos())))
    torch.testing.assert_close(tuple(got), expected)
    torch.testing.assert_close(torch.vmap(along)(torch.stack([-x, x]))[1], expected[0])


@pytest.mark.parametrize("device", DEVICES)
def test_tracers_see_the_op(device):
    call, inputs = example("stylegan", device)
    others = [-tensor for tensor in inputs]
    for traced in (make_fx(call)(*inputs), torch.jit.trace(call, inputs)):
        assert "trt_fancy.fused" in traced.code
        torch.testing.assert_close(traced(*others), call(*others))
