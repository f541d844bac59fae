"""BigVGAN v2 (24 kHz, 100 bands) with seeded weights, as torch's dynamo exporter spells it.

The batch and the number of frames are dynamic. At full size it has 109 anti-aliased Snakes.
"""

import numpy as np
from onnx import ModelProto
from scipy.signal import firwin

from models.common import Net

_LOW_PASS = firwin(12, 0.5, window=("kaiser", 4.66))


def _convolve(net: Net, x: str, shape: tuple[int, int, int], gain: float, dilation: int = 1) -> str:
    outputs, inputs, taps = shape
    weight = net.normal(*shape, std=gain / (inputs * taps) ** 0.5)
    pads = [taps // 2 * dilation] * 2
    return net.op("Conv", x, weight, net.normal(outputs, std=0.05), pads=pads, dilations=[dilation])


def anti_aliased_snake(net: Net, x: str, channels: int) -> str:
    taps = net.constant(np.tile(_LOW_PASS, (channels, 1, 1)))
    a, b = np.exp(net.rng.normal(0, 0.3, (2, 1, channels, 1)))
    x = net.op("Pad", x, net.ints(0, 0, 5, 0, 0, 5), mode="edge")
    x = net.op(
        "Mul", net.op("ConvTranspose", x, taps, group=channels, strides=[2]), net.constant(2)
    )
    x = net.op("Slice", x, net.ints(15), net.ints(-15), net.ints(2), net.ints(1))
    wave = net.op("Pow", net.op("Sin", net.op("Mul", x, net.constant(a))), net.constant(2))
    x = net.op("Add", x, net.op("Mul", net.constant(1 / (b + 1e-9)), wave))
    x = net.op("Pad", x, net.ints(0, 0, 5, 0, 0, 6), mode="edge")
    return net.op("Conv", x, taps, group=channels, strides=[2])


def _residual_block(net: Net, x: str, channels: int, taps: int, dilations: tuple[int, ...]) -> str:
    shape = (channels, channels, taps)
    for dilation in dilations:
        y = _convolve(net, anti_aliased_snake(net, x, channels), shape, 0.7, dilation)
        y = _convolve(net, anti_aliased_snake(net, y, channels), shape, 0.4)
        x = net.op("Add", y, x)
    return x


def build(
    bands: int = 100,
    channels: int = 1536,
    rates: tuple[int, ...] = (4, 4, 2, 2, 2, 2),
    kernels: tuple[int, ...] = (3, 7, 11),
    dilations: tuple[int, ...] = (1, 3, 5),
) -> ModelProto:
    net = Net()
    x = _convolve(net, "mel", (channels, bands, 7), 1)
    for rate in rates:
        weight = net.normal(channels, channels // 2, 2 * rate, std=0.9 / (2 * channels) ** 0.5)
        channels //= 2
        bias = net.normal(channels, std=0.05)
        x = net.op("ConvTranspose", x, weight, bias, strides=[rate], pads=[rate // 2] * 2)
        total = ""
        for taps in kernels:
            block = _residual_block(net, x, channels, taps, dilations)
            total = net.op("Add", total, block) if total else block
        x = net.op("Div", total, net.constant(len(kernels)))
    weight = net.normal(1, channels, 7, std=0.2 / (7 * channels) ** 0.5)
    x = net.op("Conv", anti_aliased_snake(net, x, channels), weight, pads=[3, 3])
    x = net.op("Clip", x, net.constant(-1), net.constant(1))
    return net.model(
        "bigvgan", {"mel": ["batch", bands, "frames"]}, {"audio": (x, ["batch", 1, "samples"])}
    )
