"""StyleGAN3 generators (configs T and R) with seeded weights, for a batch of one."""

from typing import NamedTuple

import numpy as np
from onnx import ModelProto
from scipy import signal, special

from models.styles import StyleNet

_MARGIN, _CRITICAL, _TAPS = 10, 2, 6


class _Band(NamedTuple):
    """What one layer's output holds, and how it is sampled."""

    cutoff: float
    transition: float
    rate: int
    size: int
    channels: int


def _bands(resolution: int, layers: int, widest: int) -> list[_Band]:
    """Cutoff and stopband grow geometrically, until the critically sampled layers."""
    bands, top = [], resolution / 2
    for index in range(layers + 1):
        progress = min(index / (layers - _CRITICAL), 1)
        cutoff = 2 * (top / 2) ** progress
        stopband = 2**2.1 * (top * 2**0.3 / 2**2.1) ** progress
        rate = 2 ** int(np.ceil(np.log2(min(2 * stopband, resolution))))
        size = rate + 2 * _MARGIN if index < layers - 1 else resolution
        channels = round(min(32 * widest / cutoff, widest)) if index < layers else 3
        bands.append(_Band(cutoff, 2 * (max(stopband, rate / 2) - cutoff), rate, size, channels))
    return bands


def _low_pass(band: _Band, rate: int, radial: bool = False) -> np.ndarray:
    """A Kaiser-windowed sinc, or jinc, for a signal sampled at `rate`."""
    count = _TAPS * rate // band.rate
    if not radial:
        return signal.firwin(count, band.cutoff, width=band.transition, fs=rate)
    offsets = (np.arange(count) - (count - 1) / 2) / rate
    radius = np.hypot(offsets, offsets[:, None])
    window = np.kaiser(
        count, signal.kaiser_beta(signal.kaiser_atten(count, 2 * band.transition / rate))
    )
    taps = special.j1(2 * np.pi * band.cutoff * radius) / radius * np.outer(window, window)
    return taps / taps.sum()


def _fourier_features(net: StyleNet, band: _Band) -> str:
    """Waves that the style rotates and shifts."""
    channels, size = band.channels, band.size
    turn = net.normalised(net.affine(2, std=0.2), "ReduceSum", 1)
    rotation = net.reshape(
        net.op("MatMul", turn, net.constant([[1, 0, 0, 1], [0, -1, 1, 0]])), 2, 2
    )
    angle, radius = net.rng.uniform(0, 2 * np.pi, channels), np.sqrt(net.rng.random(channels))
    waves = band.cutoff * radius * np.stack([np.cos(angle), np.sin(angle)])
    line = (np.arange(size) - (size - 1) / 2) / band.rate
    grid = net.constant(np.stack(np.meshgrid(line, line), -1)[None])
    places = net.op("Sub", grid, net.affine(2, std=0.2, bias=0))
    x = net.op("MatMul", places, net.op("MatMul", rotation, net.constant(waves)))
    x = net.op("Add", x, net.constant(net.rng.random(channels) - 0.5))
    x = net.op("Sin", net.op("Mul", x, net.constant(2 * np.pi)))
    x = net.op("MatMul", x, net.normal(channels, channels, std=channels**-0.5))
    return net.op("Transpose", x, perm=[0, 3, 1, 2])


def _layer(net: StyleNet, x: str, bands: list[_Band], taps: int, radial: bool) -> str:
    old, new = bands
    style = net.normalised(net.affine(old.channels), "ReduceMean", 0, 1)
    weight = net.modulated(net.weight(new.channels, old.channels, taps), style, demodulate=True)
    x = net.biased(net.op("Conv", x, weight, pads=[taps - 1] * 4), new.channels)
    rate, size = 2 * new.rate, old.size + taps - 1
    up, rising, falling = rate // old.rate, _low_pass(old, rate), _low_pass(new, rate, radial)
    fine = 2 * new.size + len(falling) - 2
    padding = fine + len(rising) - 1 - size * up
    before = (padding + up) // 2
    x = net.upfirdn(x, (new.channels, size), up * rising, up, (before, padding - before))
    x = net.upfirdn(net.clamped(net.leaky(x)), (new.channels, fine), falling, 1, (0, 0))
    return net.strided(x, (2, 3), 2)


def _to_rgb(net: StyleNet, x: str, band: _Band) -> str:
    """The published code sends it through the same operator, with filters of one tap."""
    weight = net.modulated(
        net.weight(3, band.channels, 1), net.affine(band.channels), demodulate=False
    )
    x = net.biased(net.op("Conv", x, weight), 3)
    x = net.upfirdn(x, (3, band.size), np.ones((1, 1)), 1, (0, 0))
    x = net.clamped(net.op("LeakyRelu", x, alpha=1.0))
    x = net.upfirdn(x, (3, band.size), np.ones((1, 1)), 1, (0, 0))
    return net.op("Mul", x, net.constant(0.25))


def build(config: str, resolution: int = 512, layers: int = 14, latent: int = 512) -> ModelProto:
    """Config "r" has 1x1 convolutions, twice the channels, and radial filters."""
    rotates = config == "r"
    net = StyleNet(latent, layers=2)
    bands = _bands(resolution, layers, widest=2 * latent if rotates else latent)
    x = _fourier_features(net, bands[0])
    for index in range(layers):
        pair = [bands[max(index - 1, 0)], bands[index]]
        x = _layer(
            net, x, pair, taps=1 if rotates else 3, radial=rotates and index < layers - _CRITICAL
        )
    image = (_to_rgb(net, x, bands[-2]), [1, 3, resolution, resolution])
    return net.model(f"stylegan3-{config}", {"latent": [1, latent]}, {"image": image})
