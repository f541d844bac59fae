"""Times generated kernels beside a copy of the bytes that they read and write.

The blocks are in FP16, and their channels come last, as they do between convolutions.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from benchmarks import report, sides
from models.common import Net
from trt_fancy import Options, rewrite
from trt_fancy.graph import nodes, walk
from trt_fancy.graph.scope import Graph
from trt_fancy_plugins.gpu.view import Shape, View
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.ops.operator import BaseOperator
from trt_fancy_plugins.runtime.memory import Buffer, Stream

_LAUNCHES = 4


class Block(Net):
    """Each public method adds one block, which reads `x`, and returns its outputs."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.inputs, self._shape = {"x": list(shape)}, shape

    def _input(self, *shape: int) -> str:
        self.inputs[name := f"x{len(self.inputs)}"] = list(shape)
        return name

    def _mean(self, x: str, *axes: int) -> str:
        return self.op("ReduceMean", x, self.ints(*axes))

    def _root_mean_square(self, x: str, *axes: int) -> str:
        mean = self._mean(self.op("Mul", x, x), *axes)
        return self.op("Sqrt", self.op("Add", mean, self.constant(1e-5)))

    def _per_channel(self, op_type: str, x: str) -> str:
        return self.op(op_type, x, self.normal(self._shape[-1], mean=1, std=0.1))

    def _affine(self, x: str) -> str:
        return self._per_channel("Add", self._per_channel("Mul", x))

    def _silu(self, x: str) -> str:
        return self.op("Mul", x, self.op("Sigmoid", x))

    def _grouped(self, x: str) -> str:
        return self.op("Reshape", x, self.ints(0, 0, 0, 32, -1))

    def _ungrouped(self, x: str) -> str:
        return self.op("Reshape", x, self.ints(*self._shape))

    def gate(self) -> list[str]:
        half = self._shape[-1] // 2
        a, b = (self.op("Slice", "x", *map(self.ints, (at, at + half, 3))) for at in (0, half))
        return [self.op("Mul", self._silu(a), b)]

    def snake(self) -> list[str]:
        total = self.op("Add", "x", self._input(*self._shape))
        wave = self.op("Pow", self.op("Sin", self._per_channel("Mul", total)), self.constant(2))
        return [total, self.op("Add", total, self._per_channel("Mul", wave))]

    def squeeze(self) -> list[str]:
        return [y := self._silu("x"), self._mean(y, 1, 2)]

    def rms_norm(self) -> list[str]:
        y = self._affine(self.op("Div", "x", self._root_mean_square("x", 3)))
        return [self.op("Add", y, self._input(*self._shape))]

    def frn(self, x: str = "x") -> list[str]:
        y = self._affine(self.op("Div", x, self._root_mean_square(x, 1, 2)))
        return [self._per_channel("Max", y)]

    def residual_frn(self) -> list[str]:
        return [total := self.op("Add", "x", self._input(*self._shape)), *self.frn(total)]

    def evonorm(self) -> list[str]:
        gated = self.op("Mul", "x", self.op("Sigmoid", self._per_channel("Mul", "x")))
        deviation = self._root_mean_square(self._grouped("x"), 1, 2, 4)
        return [self._affine(self._ungrouped(self.op("Div", self._grouped(gated), deviation)))]

    def spade(self) -> list[str]:
        batch, height, width, channels = self._shape
        x, eights = self._grouped("x"), self.constant([1, 8, 8, 1])
        x = self.op("Sub", x, self._mean(x, 1, 2, 4))
        y = self._ungrouped(self.op("Div", x, self._root_mean_square(x, 1, 2, 4)))
        for op_type in ("Mul", "Add"):
            small = self._input(batch, height // 8, width // 8, channels)
            y = self.op(op_type, y, self.op("Resize", small, "", eights))
        return [self._silu(y)]


CASES: list[tuple[str, Callable[[Block], list[str]], Shape]] = [
    ("SwiGLU of two halves", Block.gate, (1, 720, 1280, 128)),
    ("Add and Snake, both read", Block.snake, (4, 1, 65536, 192)),
    ("SiLU and its mean", Block.squeeze, (32, 75, 75, 192)),
    ("Channel RMS norm and residual", Block.rms_norm, (1, 1024, 1024, 128)),
    ("FRN", Block.frn, (32, 112, 112, 64)),
    ("FRN", Block.frn, (32, 56, 56, 256)),
    ("FRN", Block.frn, (32, 28, 28, 512)),
    ("Add and FRN, both read", Block.residual_frn, (32, 56, 56, 256)),
    ("EvoNorm", Block.evonorm, (32, 56, 56, 256)),
    ("SPADE, upsampled by 8", Block.spade, (1, 512, 512, 128)),
]


def region(make: Callable[[Block], list[str]], shape: Shape) -> tuple[Any, list[View], int]:
    """The block's one operator, the views of its inputs and outputs, and the bytes that it moves.

    A tensor is an input once for each of its slices."""
    net = Block(shape)
    outputs = {f"y{at}": (y, [None] * 4) for at, y in enumerate(make(net))}
    options = Options("fp16", include=["FancyRegion"], cast_io=True)
    graph = Graph(rewrite(net.model("block", net.inputs, outputs), options).model)
    (node,) = walk.plugin_nodes(graph.model)
    names = [*node.input, *node.output]
    views = {name: View.linear(graph.dtype(name), graph.info(name).sizes) for name in names}
    return nodes.op_of(node), [views[n] for n in names], sum(v.nbytes for v in views.values())


def repeated(work: Callable[[], None]) -> None:
    for _ in range(_LAUNCHES):
        work()


def buffers(op: BaseOperator, views: list[View], resources: ExitStack) -> list[int]:
    """The addresses of random tensors, and of the workspace."""
    values, held = np.random.default_rng(0).normal(size=2**20), []
    for view in views:
        held.append(Buffer(resources))
        held[-1].write(np.resize(values.astype(numpy_type(view.dtype)), view.shape))
    workspace = op.workspace([view.shape for view in views[: -op.output_count]])
    return [buffer.address for buffer in (*held, Buffer(resources, workspace))]


def measure(name: str, make: Callable[[Block], list[str]], shape: Shape) -> dict[str, Any]:
    op, views, nbytes = region(make, shape)
    with ExitStack() as resources:
        stream, half = Stream(resources), nbytes // 2
        launcher = op.launcher(views[: -op.output_count], *views[-op.output_count :])
        launch = partial(launcher, buffers(op, views, resources), stream.handle)
        copy = partial(stream.copy, *(Buffer(resources, half).address for _ in "ab"), half)
        # In a graph this copy would run at two thirds of its speed.
        works = {
            "ours": stream.capture(partial(repeated, launch), resources),
            "copy": partial(repeated, copy),
        }
        times = sides.medians({key: partial(stream.time, work) for key, work in works.items()})
    microseconds = {key: round(1000 * ms / _LAUNCHES, 1) for key, ms in times.items()}
    return {"name": name, "shape": shape, **microseconds}


def main() -> None:
    given = report.arguments(__doc__, "regions").parse_args()
    report.save(given.json, rows=(rows := [measure(*case) for case in CASES]))
    print(report.table(list(rows[0]), (list(row.values()) for row in rows)))


if __name__ == "__main__":
    main()
