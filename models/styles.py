"""The parts that StyleGAN2 and StyleGAN3 share, as torch's dynamo exporter spells them."""

import numpy as np

from models.common import Net

_END = 2**63 - 1


class StyleNet(Net):
    """Its input is called latent. `style` is what the mapping network makes of that."""

    def __init__(self, latent: int, layers: int) -> None:
        super().__init__()
        self.latent = latent
        self.style = self.normalised("latent", "ReduceMean", 1)
        for _ in range(layers):
            self.style = self.leaky(self.affine(latent, std=1, bias=0))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.ints(*shape))

    def inverse_norm(self, x: str, reduction: str, *axes: int) -> str:
        power = self.op(reduction, self.op("Pow", x, self.constant(2)), self.ints(*axes))
        return self.op("Reciprocal", self.op("Sqrt", self.op("Add", power, self.constant(1e-8))))

    def normalised(self, x: str, reduction: str, *axes: int) -> str:
        return self.op("Mul", x, self.inverse_norm(x, reduction, *axes))

    def affine(self, outputs: int, std: float = 0.5, bias: float = 1) -> str:
        weight = self.normal(self.latent, outputs, std=std / self.latent**0.5)
        return self.op("Gemm", self.style, weight, self.normal(outputs, mean=bias, std=0.1))

    def biased(self, x: str, channels: int) -> str:
        return self.op("Add", x, self.normal(1, channels, 1, 1, std=0.1))

    def leaky(self, x: str) -> str:
        return self.op("Mul", self.op("LeakyRelu", x, alpha=0.2), self.constant(2**0.5))

    def clamped(self, x: str) -> str:
        return self.op("Clip", x, self.constant(-256), self.constant(256))

    def weight(self, outputs: int, inputs: int, taps: int) -> np.ndarray:
        shape = (outputs, inputs, taps, taps)
        return self.rng.standard_normal(shape, np.float32) / (inputs * taps**2) ** 0.5

    def modulated(self, weight: np.ndarray, style: str, demodulate: bool) -> str:
        """The weights of a batch of one."""
        scaled = self.op("Mul", self.constant(weight[None]), self.reshape(style, 1, 1, -1, 1, 1))
        scaled = self.normalised(scaled, "ReduceSum", 2, 3, 4) if demodulate else scaled
        return self.reshape(scaled, *weight.shape)

    def strided(self, x: str, axes: tuple[int, int], step: int) -> str:
        for axis in axes if step > 1 else ():
            x = self.op("Slice", x, self.ints(0), self.ints(_END), self.ints(axis), self.ints(step))
        return x

    def upfirdn(
        self, x: str, shape: tuple[int, int], taps: np.ndarray, up: int, pads: tuple[int, int]
    ) -> str:
        """As NVlabs spell it. `shape` is the channels and the size. 1-D taps serve both axes."""
        channels, size = shape
        x = self.reshape(x, -1, channels, size, 1, size, 1)
        x = self.op("Pad", x, self.ints(*[0] * 9, up - 1, 0, up - 1))
        x = self.reshape(x, -1, channels, size * up, size * up)
        before, after = (max(pad, 0) for pad in pads)
        padding = [before, before, after, after]
        if min(pads) < 0:  # otherwise the exporter folds the Pad into the Conv
            x = self.op("Pad", x, self.ints(0, 0, before, before, 0, 0, after, after))
            start, end, padding = before - pads[0], size * up + before + pads[1], [0] * 4
            for axis in (2, 3):
                x = self.op("Slice", x, self.ints(start), self.ints(end), self.ints(axis))
        for kernel in [taps] if taps.ndim == 2 else [taps[None], taps[:, None]]:
            weight = self.constant(np.tile(np.flip(kernel), (channels, 1, 1, 1)))
            x, padding = self.op("Conv", x, weight, group=channels, pads=padding), [0] * 4
        return x
