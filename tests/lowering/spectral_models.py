"""Small PyTorch models with Fourier transforms inside."""

import torch
from torch import nn


class Vocoder(nn.Module):
    """As in Vocos, a ConvNeXt block predicts magnitudes and phases for an inverse STFT."""

    def __init__(self, mels=8, width=16, n_fft=12, hop=3):
        super().__init__()
        self.n_fft, self.hop = n_fft, hop
        self.embed = nn.Conv1d(mels, width, 7, padding=3)
        self.depthwise = nn.Conv1d(width, width, 7, padding=3, groups=width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.head = nn.Linear(width, n_fft + 2)
        self.register_buffer("window", torch.hann_window(n_fft))

    def forward(self, mel):
        x = self.embed(mel)
        x = x.transpose(1, 2) + self.mix(self.depthwise(x).transpose(1, 2))
        level, phase = self.head(x).transpose(1, 2).chunk(2, dim=1)
        magnitude = level.exp().clamp(max=100)
        spectrum = torch.complex(magnitude * phase.cos(), magnitude * phase.sin())
        return torch.istft(spectrum, self.n_fft, self.hop, window=self.window)


class FourierBlock(nn.Module):
    """As in LaMa, a 1x1 convolution mixes the channels of an image's spectrum."""

    def __init__(self, width=4):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.mix = nn.Sequential(
            nn.Conv2d(2 * width, 2 * width, 1, bias=False), nn.BatchNorm2d(2 * width), nn.ReLU()
        )

    def forward(self, image):
        x = self.stem(image)
        spectrum = torch.fft.rfft2(x, norm="ortho")
        real, imaginary = self.mix(torch.cat([spectrum.real, spectrum.imag], 1)).chunk(2, dim=1)
        return x + torch.fft.irfft2(torch.complex(real, imaginary), s=x.shape[-2:], norm="ortho")
