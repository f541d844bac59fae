"""Writes the CUDA source for a Norm. Only activations' formulas and fixed names ever reach it."""

from collections.abc import Sequence
from enum import Enum
from pathlib import Path

from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.gpu.view import ITEMSIZE
from trt_fancy_plugins.ops.norm.statistics import OVER_CHANNELS, Kind
from trt_fancy_plugins.ops.step import Step, scalar_values

THREADS = 256
"""Threads in a block."""

DEPTH = 4
"""Positions in a thread's patch."""

PER_CHANNEL = ("shift", "gamma", "beta", "scale", "bias")
"""The operands that the kernels know by name."""

FULL_SIZE = ("addend", "gate", "offset")


class VectorAxis(Enum):
    """The axis along which a thread's loads and stores are vectors. Each has its own kernel."""

    CHANNELS = "kAlongChannels"
    POSITIONS = "kAlongPositions"
    ONE_BY_ONE = "kOneByOne"


def _cuda(step: Step, dtype: str, name: str, for_fp16: str) -> str:
    """Returns a step's C++, which in FP16 is `for_fp16` if the step is the activation `name`."""
    is_cheaper = dtype == "float16" and step.formula == get_activation(name).formula()
    return for_fp16 if is_cheaper else step.formula.to_cuda()


def resident_blocks(kind: Kind, operands: Sequence[str], input_count: int) -> int:
    """Returns how many blocks should fit on a multiprocessor, which limits their registers."""
    simple = input_count == 1 + len(operands) and set(operands) <= {"shift", "gamma", "beta"}
    if kind in OVER_CHANNELS:
        return 4 if simple and kind != "layer" and "shift" not in operands else 3
    return 3 if simple and kind == "response" else 2


def _after(steps: Sequence[Step], dtype: str) -> list[str]:
    slots = iter(range(len(scalar_values(steps))))
    lines = []
    for step in steps:
        values = [f"{name} = scalars_[{next(slots)}]" for name in step.scalars]
        values += [f"{name} = in_[{position}]" for name, position in step.tensors.items()]
        names = ", ".join(["x = y_", *values])
        formula = _cuda(step, dtype, "swish", "swish_for_fp16(x, beta)")
        lines.append(f"  {{ const Real {names}; y_ = {formula}; }}")
    return lines


def kernel_source(
    kind: Kind,
    operands: Sequence[str],
    first: Step,
    steps: Sequence[Step],
    dtypes: Sequence[str],
    access: VectorAxis,
) -> Source:
    """Writes the kernel that applies `first`, normalises, and then applies `steps`."""

    def listed(positions: Sequence[int]) -> str:
        return " ".join(f"FANCY_EACH({i}, {dtypes[i]})" for i in positions)

    positions = {name: i for i, name in enumerate(operands, 1)}
    data = [i for name, i in positions.items() if name in FULL_SIZE]
    resident = resident_blocks(kind, operands, len(dtypes))
    lines = [
        f"#define FANCY_BITS {8 * ITEMSIZE[dtypes[0]]}",
        f"#define FANCY_ACCESS {access.value}",
        f"#define FANCY_KIND k{kind.capitalize()}",
        f"#define FANCY_DATA {listed(data)}",
        f"#define FANCY_PARAMETERS {listed(range(1 + len(operands), len(dtypes)))}",
        "using Real = float;",
        '#include "types.cuh"',
        f"using Out = fancy::{dtypes[0]};",
        f"constexpr int kInputs = {len(dtypes)}, kScalars = {len(scalar_values(steps))};",
        f"constexpr int kThreads = {THREADS}, kDepth = {DEPTH}, kResident = {resident};",
    ]
    for name in PER_CHANNEL:
        position = positions.get(name, 0)
        lines.append(f"constexpr int k{name.capitalize()} = {position};")
        lines.append(f"using {name.capitalize()} = fancy::{dtypes[position]};")
    before = _cuda(first, dtypes[0], "gelu", "gelu_for_fp16(x)")
    numbers = "".join(f"const Real {k} = {v!r}; " for k, v in first.scalars.items())
    lines += [
        f'#include "{"channels" if kind in OVER_CHANNELS else "positions"}.cuh"',
        "namespace fancy {",
        f"FANCY_FN Real before(Real x) {{ {numbers}return {before}; }}",
        "FANCY_FN Real after(Real y_, const Real* in_, const Real* scalars_) {",
        *_after(steps, dtypes[0]),
        "  return y_;",
        "}",
        "}\n",
    ]
    return Source("\n".join(lines), Path(__file__).parent)
