"""Writes the CUDA source for an Op. Only activations' formulas and fixed names ever reach it."""

from collections.abc import Sequence, Set
from pathlib import Path

from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.gpu.view import ITEMSIZE
from trt_fancy_plugins.ops.step import Step, scalar_values

MAX_RANK = 8

THREADS = 128
"""Threads in a block."""

UNROLL = {8: 2, 4: 2, 2: 2, 1: 1}
"""Vectors for each thread, by the item size of the output."""

_FETCHED_AHEAD = 2  # each takes a register for every element of the thread


def kernel_source(steps: Sequence[Step], dtypes: Sequence[str], data: Set[int]) -> Source:
    """The source depends on which terms are present and on the types, never on shapes or values.

    `data` holds the positions of the inputs that may be as large as the output.
    """
    itemsize = ITEMSIZE[dtypes[0]]

    def fetch(position: int) -> str:
        early = f"early_{position}_" if position in data else ""
        return f"cursor_.template fetch<{dtypes[position]}, {position}>({early})"

    body = [
        f"const auto early_{position}_ = cursor_.template prefetch<{dtype}, {position}>();"
        for position, dtype in enumerate(dtypes)
        if position in data
    ]
    # The first small operands are fetched while x is still on its way from memory.
    small = [i for step in steps for i in step.tensors.values() if i not in data]
    ahead = small[:_FETCHED_AHEAD]
    body += [f"const auto in_{i}_ = {fetch(i)};" for i in ahead]
    body.append(f"auto tile_ = {fetch(0)};")
    slots = iter(range(len(scalar_values(steps))))
    for step in steps:
        lanes = "".join(f", {name} = in_{i}_.at[k_]" for name, i in step.tensors.items())
        body += [
            "{",
            *(f"  const Real {name} = scalars_[{next(slots)}];" for name in step.scalars),
            *(
                f"  const auto in_{i}_ = {fetch(i)};"
                for i in step.tensors.values()
                if i not in ahead
            ),
            "#pragma unroll",
            "  for (int k_ = 0; k_ < Cursor::kSize; ++k_) {",
            f"    const Real x = tile_.at[k_]{lanes};",
            f"    tile_.at[k_] = {step.formula.to_cuda()};",
            "  }",
            "}",
        ]
    text = "\n".join(
        [
            f"#define FANCY_BITS {max(16, 8 * itemsize)}",
            f"using Real = {'double' if itemsize == 8 else 'float'};",
            '#include "types.cuh"',
            f"using Out = fancy::{dtypes[0]};",
            f"constexpr int kInputs = {len(dtypes)}, kScalars = {len(scalar_values(steps))};",
            f"constexpr int kThreads = {THREADS}, kUnroll = {UNROLL[itemsize]};",
            f"constexpr int kMaxRank = {MAX_RANK};",
            '#include "kernel.cuh"',
            "namespace fancy {",
            "template <class Cursor>",
            "FANCY_FN void compute(const Cursor& cursor_, const Real* scalars_) {",
            *(f"  {line}" for line in body),
            "  cursor_.store(tile_);",
            "}",
            "}\n",
        ]
    )
    return Source(text, Path(__file__).parent)
