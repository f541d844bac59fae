"""Times simple filters between two convolutions in FP16, with a plugin and without.

These are the sites where TensorRT does well, so they decide the rule of `--sites auto`.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from typing import Any

import numpy as np
from onnx import ModelProto

from benchmarks import report
from benchmarks.sides import medians, started
from benchmarks.turns import workers
from models.common import Net
from trt_fancy import Options, load, rewrite
from trt_fancy.inputs.seeded import random_feeds

SHAPES = ((16, 64, 128, 128), (1, 64, 32, 32))
_BINOMIAL = np.outer([1, 2, 1], [1, 2, 1]) / 16
_BILINEAR = np.outer([1, 3, 3, 1], [1, 3, 3, 1]) / 16
_GAUSSIAN = np.exp(-(np.arange(-5, 6)[None] ** 2) / 4.5) / 3.76


class Sandwich(Net):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def mix(self, x: str) -> str:
        weight = self.normal(self.channels, self.channels, 3, 3, std=self.channels**-0.5 / 3)
        return self.op("Conv", x, weight, self.normal(self.channels), pads=[1] * 4)

    def filter(self, x: str, taps: np.ndarray, op: str = "Conv", **attributes: Any) -> str:
        weight = self.constant(np.tile(taps, (self.channels, 1, 1, 1)))
        return self.op(op, x, weight, group=self.channels, **attributes)

    def pad(self, x: str, by: int, mode: str) -> str:
        return self.op("Pad", x, self.ints(*[0, 0, by, by] * 2), mode=mode)

    def doubled(self, x: str) -> str:
        return self.op("Resize", x, "", self.constant([1, 1, 2, 2]), mode="nearest")


BLOCKS: dict[str, Callable[[Sandwich, str], str]] = {
    "3x3": lambda n, x: n.filter(x, _BINOMIAL, pads=[1] * 4),
    "3x3, mish": lambda n, x: n.op("Mish", n.filter(x, _BINOMIAL, pads=[1] * 4)),
    "relu, zero Pad, 3x3 by 2": lambda n, x: n.filter(
        n.pad(n.op("Relu", x), 1, "constant"), _BINOMIAL, strides=[2, 2]
    ),
    "edge Pad, 3x3 by 2": lambda n, x: n.filter(n.pad(x, 1, "edge"), _BINOMIAL, strides=[2, 2]),
    "4x4 transposed": lambda n, x: n.filter(
        x, _BILINEAR, "ConvTranspose", strides=[2, 2], pads=[1] * 4
    ),
    "Resize, 3x3": lambda n, x: n.filter(n.doubled(x), _BINOMIAL, pads=[1] * 4),
    "1x11, 11x1": lambda n, x: n.filter(n.filter(x, _GAUSSIAN), _GAUSSIAN.T),
}


def network(block: str, shape: tuple[int, ...]) -> ModelProto:
    net = Sandwich(shape[1])
    x = net.mix(BLOCKS[block](net, net.mix("x")))
    y = net.op("GlobalAveragePool", x)
    return net.model("sandwich", {"x": list(shape)}, {"y": (y, [*shape[:2], 1, 1])})


def measure(job: tuple[tuple[int, ...], str]) -> dict[str, Any]:
    shape, block = job
    model = network(block, shape)
    with ExitStack() as stack:
        runners = {
            side: stack.enter_context(load(model, Options("fp16", sites), check=False))
            for side, sites in {"plain": "none", "forced": "all"}.items()
        }
        feeds = random_feeds(runners["plain"].interface)
        times = medians({side: started(runner, feeds)[0] for side, runner in runners.items()})
    row = {"block": block, "shape": shape, **{side: {"ms": ms} for side, ms in times.items()}}
    row["auto"] = {"plugins": rewrite(model, Options("fp16")).plugin_nodes}
    print(row, flush=True)
    return row


def main() -> None:
    parser = report.arguments(__doc__, "filtered_sites")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    given = parser.parse_args()
    with workers(given.workers) as pool:
        report.save(given.json, rows=pool.map(measure, product(SHAPES, BLOCKS), chunksize=1))


if __name__ == "__main__":
    main()
