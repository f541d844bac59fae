"""A call of each kind, with the shapes of its tensors."""

import pytest

torch = pytest.importorskip("torch")

import trt_fancy.torch as fancy  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
IMAGE, SIGNAL, CHANNELS = (2, 4, 3, 5), (2, 4, 9), (4,)
TAPS = [0.125, 0.375, 0.375, 0.125]
UP = fancy.Fir.of([0.2, 0.7, 0.8, 0.3], 2, (2, 1), axes=2)
DOWN = fancy.Fir.of([[1, 2, 0], [0, 3, 1], [2, 1, 1]], 2, (1, -1), "edge")

POINTWISE = {
    "activation": (lambda m, x: m.activation(x, "gelu"), IMAGE),
    "stylegan": (
        lambda m, x, b: m.bias_act(x, b, "leaky_relu", alpha=0.2, gain=1.4, clamp=1.1),
        *(IMAGE, CHANNELS),
    ),
    "noise": (
        lambda m, x, b, n: m.bias_act(x, b, "swish", addend=n, clamp=(-0.2, 0.9)),
        *(IMAGE, CHANNELS, (2, 1, 3, 5)),
    ),
    "every term": (
        lambda m, x, b, s, n, g, p: m.bias_act(
            x, b, "elu", axis=-1, scale=s, addend=n, gate=g, gain=0.7, alpha=p
        ),
        *((3, 5), (5,), (5,), (3, 1), (2, 3, 5), (5,)),
    ),
    "batch norm": (
        lambda m, x, a, v, g, b: m.batch_norm(x, a, v * v + 1, g, b, "swish", params={"beta": 2}),
        *(IMAGE, *[CHANNELS] * 4),
    ),
}
BLOCKS = {
    "anti-aliased": (
        lambda m, x, a, c: m.antialiased_activation(x, TAPS, a=a, c=c),
        *(SIGNAL, CHANNELS, CHANNELS),
    ),
    "upfirdn": (lambda m, x: m.upfirdn(x, TAPS, up=2, pads=(2, 1)), IMAGE),
    "filtered": (
        lambda m, x, b, s: m.filtered_activation(
            x, "tanh", up=UP, down=DOWN, pre_bias=b, post_scale=s, gain=1.5
        ),
        *(IMAGE, CHANNELS, (2, 4)),
    ),
    "group": (
        lambda m, x, g, b, t: m.normalise(x, "group", g, b, "swish", groups=2, shift=t),
        *(IMAGE, CHANNELS, CHANNELS, (2, 4, 1, 1)),
    ),
    "instance": (
        lambda m, x, s, r: m.normalise(x, scale=s, addend=r, act="elu", params={"alpha": 0.5}),
        *(SIGNAL, (2, 4, 1), SIGNAL),
    ),
    "layer": (lambda m, x, g: m.normalise(x, "layer", g, axis=-1), SIGNAL, (9,)),
    "rms": (lambda m, x: m.normalise(x, "rms", epsilon=0.1), IMAGE),
    "l2": (lambda m, x, r: m.normalise(x, "l2", offset=r), SIGNAL, SIGNAL),
    "response": (
        lambda m, x, g, b: m.normalise(x, "response", g, b, before="gelu", axis=-1),
        *(IMAGE, (5,), (5,)),
    ),
}
CALLS = POINTWISE | BLOCKS


def tensors(shapes, device="cpu", dtype=torch.float32, grad=False):
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(shape, generator=generator) for shape in shapes)
    return [value.to(device, dtype).requires_grad_(grad) for value in values]


def example(name, *arguments, **keywords):
    """The call on trt_fancy.torch, and its tensors."""
    call, *shapes = CALLS[name]
    return (lambda *inputs: call(fancy, *inputs)), tensors(shapes, *arguments, **keywords)
