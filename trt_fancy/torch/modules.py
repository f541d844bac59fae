"""Layers that hold their parameters, around the functions."""

from collections.abc import Sequence
from typing import Any

import torch
from scipy.signal import firwin, kaiser_beta
from torch import Tensor, nn

from trt_fancy.torch import functions
from trt_fancy_plugins import FancyError


class BiasAct(nn.Module):
    """A learned bias, an activation, a gain and a clamp, as after StyleGAN's convolutions.

    Args:
        channels: The length of `bias`, which starts at zero.
        act: The activation's name.
        **keywords: `gain`, `clamp`, `axis` and the activation's parameters, as numbers.
    """

    def __init__(self, channels: int, act: str = "linear", **keywords: Any) -> None:
        super().__init__()
        if tensors := [name for name, value in keywords.items() if isinstance(value, Tensor)]:
            raise FancyError(
                f"{tensors[0]} is a tensor, which this layer would neither learn nor save. "
                "Keep it in a module of your own, and call bias_act."
            )
        self.bias = nn.Parameter(torch.zeros(channels))
        self.act, self.keywords = act, keywords

    def forward(self, x: Tensor, addend: Tensor | None = None) -> Tensor:
        """Applies the layer.

        Args:
            x: The input.
            addend: Noise or a residual, which is added before the activation.
        """
        return functions.bias_act(x, self.bias, self.act, addend=addend, **self.keywords)

    def extra_repr(self) -> str:
        settings = (f"{name}={value}" for name, value in self.keywords.items())
        return ", ".join([str(len(self.bias)), repr(self.act), *settings])


class GroupNormAct(nn.GroupNorm):
    """`nn.GroupNorm` and an activation. It loads that layer's weights.

    Args:
        num_groups: How many groups the channels fall into.
        num_channels: How many channels there are.
        act: The activation's name.
        eps: What is added to the variance.
        affine: Whether it learns a `weight` and a `bias`.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        act: str = "swish",
        eps: float = 1e-5,
        affine: bool = True,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine)
        self.act = act

    def forward(self, input: Tensor) -> Tensor:
        """Applies the layer.

        Args:
            input: Of rank 3 to 5.
        """
        return functions.normalise(
            input,
            "group",
            self.weight,
            self.bias,
            self.act,
            groups=self.num_groups,
            epsilon=self.eps,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, act={self.act!r}"


class AntiAliasedSnake(nn.Module):
    """BigVGAN's SnakeBeta, x + sin(x * e^alpha)^2 / e^beta, at twice the rate.

    Args:
        channels: The length of `alpha` and `beta`, which start at zero.
        taps: The low-pass filter. By default, BigVGAN's: 12 taps under a Kaiser window.
    """

    def __init__(self, channels: int, taps: Sequence[float] | None = None) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(channels))
        self.beta = nn.Parameter(torch.zeros(channels))
        self.taps = tuple(map(float, _bigvgan_low_pass() if taps is None else taps))

    def forward(self, x: Tensor) -> Tensor:
        """Applies the layer.

        Args:
            x: [N, C, L].
        """
        a, c = self.alpha.exp(), (self.beta.exp() + 1e-9).reciprocal()
        return functions.antialiased_activation(x, self.taps, a=a, c=c)

    def extra_repr(self) -> str:
        return str(len(self.alpha))


def _bigvgan_low_pass() -> Sequence[float]:
    """Cut off at half of Nyquist. The window is for the attenuation that BigVGAN assumes."""
    attenuation = 2.285 * 5 * torch.pi * 1.2 + 7.95
    return firwin(12, 0.5, window=("kaiser", kaiser_beta(attenuation)))
