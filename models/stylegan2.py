"""StyleGAN2 generators (config F) with seeded weights and stored noise, in two spellings."""

import numpy as np
from onnx import ModelProto

from models.styles import StyleNet

_BLUR = np.outer([1, 3, 3, 1], [1, 3, 3, 1]) / 16
"""With the gain of 4 that doubling both axes needs."""


class _Nvlabs(StyleNet):
    """Modulation scales the activations, so the batch is dynamic."""

    batch: int | str = "batch"

    def blur(self, x: str, shape: tuple[int, int], up: int, pads: tuple[int, int]) -> str:
        return self.upfirdn(x, shape, _BLUR, up, pads)

    def convolve(self, x: str, weight: np.ndarray, doubled_from: int = 0) -> str:
        outputs, inputs, taps, _ = weight.shape
        style = self.affine(inputs)
        x = self.op("Mul", x, self.reshape(style, -1, inputs, 1, 1))
        if doubled_from:
            x = self.op("ConvTranspose", x, self.constant(weight.swapaxes(0, 1)), strides=[2, 2])
            x = self.blur(x, (outputs, 2 * doubled_from + 1), 1, (1, 1))
        else:
            x = self.op("Conv", x, self.constant(weight), pads=[taps // 2] * 4)
        if taps == 1:
            return x
        each = self.op("Mul", self.constant(weight[None]), self.reshape(style, -1, 1, inputs, 1, 1))
        scale = self.inverse_norm(each, "ReduceSum", 2, 3, 4)
        return self.op("Mul", x, self.reshape(scale, -1, outputs, 1, 1))


class _Rosinality(StyleNet):
    """Modulation makes the weights, so the batch is 1. Channels are blurred as a batch."""

    batch = 1

    def clamped(self, x: str) -> str:
        return x

    def blur(self, x: str, shape: tuple[int, int], up: int, pads: tuple[int, int]) -> str:
        (channels, size), (before, after) = shape, pads
        padded = size * up + before + after
        x = self.reshape(x, channels, size, 1, size, 1, 1)
        x = self.op("Pad", x, self.ints(*[0] * 8, up - 1, 0, up - 1, 0))
        x = self.reshape(x, -1, size * up, size * up, 1)
        x = self.op("Pad", x, self.ints(0, before, before, 0, 0, after, after, 0))
        x = self.reshape(self.op("Transpose", x, perm=[0, 3, 1, 2]), -1, 1, padded, padded)
        x = self.op("Conv", x, self.constant(_BLUR[None, None]))
        x = self.op("Transpose", self.reshape(x, -1, 1, padded - 3, padded - 3), perm=[0, 2, 3, 1])
        return self.reshape(x, -1, channels, padded - 3, padded - 3)

    def convolve(self, x: str, weight: np.ndarray, doubled_from: int = 0) -> str:
        outputs, inputs, taps, _ = weight.shape
        made = self.modulated(weight, self.affine(inputs), demodulate=taps > 1)
        if not doubled_from:
            return self.op("Conv", x, made, pads=[taps // 2] * 4)
        made = self.op("Transpose", made, perm=[1, 0, 2, 3])
        x = self.op("ConvTranspose", x, made, strides=[2, 2])
        return self.blur(x, (outputs, 2 * doubled_from + 1), 1, (1, 1))


def _generator(net: _Nvlabs | _Rosinality, resolution: int, widest: int) -> ModelProto:
    def layer(x: str, inputs: int, doubled_from: int = 0) -> str:
        x = net.convolve(x, net.weight(width, inputs, 3), doubled_from)
        x = net.op("Add", x, net.normal(1, 1, size, size, std=0.1))
        return net.clamped(net.leaky(net.biased(x, width)))

    x, image, width = net.normal(1, widest, 4, 4), "", widest
    for size in (4 << level for level in range(resolution.bit_length() - 2)):
        previous, width = width, min(64 * widest // size, widest)
        x = layer(layer(x, previous, size // 2) if image else x, width)
        rgb = net.clamped(net.biased(net.convolve(x, net.weight(3, width, 1) / 4), 3))
        image = net.op("Add", net.blur(image, (3, size // 2), 2, (2, 1)), rgb) if image else rgb
    shape = [net.batch, 3, resolution, resolution]
    return net.model("stylegan2", {"latent": [net.batch, net.latent]}, {"image": (image, shape)})


def nvlabs(resolution: int = 1024, widest: int = 512, layers: int = 8) -> ModelProto:
    return _generator(_Nvlabs(widest, layers), resolution, widest)


def rosinality(resolution: int = 512, widest: int = 512, layers: int = 8) -> ModelProto:
    return _generator(_Rosinality(widest, layers), resolution, widest)
