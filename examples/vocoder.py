"""A BigVGAN vocoder from nn.Module to engine, timed beside eager PyTorch and torch.compile.

The weights are random. It needs a GPU: python examples/vocoder.py [--channels 512] [--frames 256]
"""

import argparse
import copy
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import trt_fancy.torch as fancy
from trt_fancy import Options

BANDS = 100


class PlainSnake(fancy.AntiAliasedSnake):
    """The same layer in torch's own operators, to time against."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.low_pass = nn.Buffer(torch.tensor(self.taps).repeat(channels, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        each = {"weight": self.low_pass, "stride": 2, "groups": len(self.alpha)}
        x = 2 * functional.conv_transpose1d(functional.pad(x, (5, 5), "replicate"), **each)
        x = x[..., 15:-15]
        x = x + (x * self.alpha.exp()[:, None]).sin() ** 2 / (self.beta.exp()[:, None] + 1e-9)
        return functional.conv1d(functional.pad(x, (5, 6), "replicate"), **each)


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class Vocoder(nn.Module):
    """BigVGAN's generator, with one residual branch at each rate in place of three."""

    def __init__(self, channels: int, snake: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(BANDS, channels, 7, padding=3))
        for rate in (8, 8, 2, 2):
            self.layers.append(
                nn.ConvTranspose1d(channels, channels // 2, 2 * rate, rate, rate // 2)
            )
            channels //= 2
            for dilation in (1, 3, 5):
                wide = nn.Conv1d(channels, channels, 7, padding=3 * dilation, dilation=dilation)
                narrow = nn.Conv1d(channels, channels, 7, padding=3)
                self.layers.append(Residual(snake(channels), wide, snake(channels), narrow))
        self.layers.extend([snake(channels), nn.Conv1d(channels, 1, 7, padding=3), nn.Tanh()])

    def forward(self, mel: Tensor) -> Tensor:
        return self.layers(mel)


def milliseconds(model: Callable[[Tensor], Tensor], mel: Tensor) -> float:
    """Wall-clock time a call: the best of 5 rounds of 10."""
    rounds = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(10):
            model(mel)
        torch.cuda.synchronize()
        rounds.append(100 * (time.perf_counter() - start))
    return min(rounds[1:])


def contenders(channels: int, mel: Tensor) -> tuple[Tensor, dict[str, Callable[[Tensor], Tensor]]]:
    """The FP32 result, and each way to compute it in FP16."""
    torch.manual_seed(0)
    vocoder, plain = Vocoder(channels, fancy.AntiAliasedSnake).cuda(), Vocoder(channels, PlainSnake)
    plain.cuda().load_state_dict(vocoder.state_dict())
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = plain(mel)

    shapes = {"mel": [(1, BANDS, 16), tuple(mel.shape), (len(mel), BANDS, 4 * mel.shape[2])]}
    engine = fancy.to_engine(vocoder, mel, Options("fp16", shapes=shapes))

    def in_fp16(model: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda mel: model(mel.half())

    return expected, {
        "eager": in_fp16(plain.half()),
        "eager, with trt_fancy.torch": in_fp16(copy.deepcopy(vocoder).half()),
        f"to_engine ({engine.runner.path})": engine,
        "torch.compile": in_fp16(torch.compile(plain, mode="reduce-overhead")),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels", type=int, default=512)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--frames", type=int, default=256)
    given = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("This example needs a GPU, and a torch that was built for CUDA.")
    mel = torch.randn(given.batch, BANDS, given.frames, device="cuda")
    expected, models = contenders(given.channels, mel)
    for name, model in models.items():
        error = (model(mel) - expected).norm() / expected.norm()
        print(
            f"{name:<30}{milliseconds(model, mel):7.2f} ms   relative error {error:.1e}", flush=True
        )


if __name__ == "__main__":
    main()
