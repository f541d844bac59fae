"""The CUDA source for a Norm. Only the table's formulas and fixed names ever reach it."""

from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING

from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.gpu.view import ITEMSIZE
from trt_fancy_plugins.ops.step import Step, scalar_values

if TYPE_CHECKING:
    from trt_fancy_plugins.ops.norm.op import Norm

THREADS = 256
"""Threads in a block."""

DEPTH = 4
"""Positions in a thread's patch."""

PER_CHANNEL = ("shift", "gamma", "beta", "scale", "bias")
"""The operands that the kernels know by name."""


class Access(Enum):
    """Along which axis a thread's loads and stores are vectors. Each has its own kernel."""

    CHANNELS = "kAlongChannels"
    POSITIONS = "kAlongPositions"
    ONE_BY_ONE = "kOneByOne"


def _cuda(step: Step, dtype: str, name: str, for_fp16: str) -> str:
    """`for_fp16` is a cheaper form of the activation `name`."""
    is_cheaper = dtype == "float16" and step.formula == get_activation(name).formula()
    return for_fp16 if is_cheaper else step.formula.to_cuda()


def resident(op: "Norm") -> int:
    """How many blocks should fit on a multiprocessor, which sets the registers of a thread."""
    simple = not op.tensor_params and set(op.operands) <= {"shift", "gamma", "beta"}
    if op.over_channels:
        return 4 if simple and op.kind != "layer" and "shift" not in op.operands else 3
    return 3 if simple and op.kind == "response" else 2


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


def kernel_source(op: "Norm", dtypes: Sequence[str], access: Access) -> Source:
    """Depends on which terms are present and on the types, never on shapes or values."""

    def listed(positions: Sequence[int]) -> str:
        return " ".join(f"FANCY_EACH({i}, {dtypes[i]})" for i in positions)

    data = [i for i in range(1, len(dtypes)) if op.may_be_full_size(i)]
    lines = [
        f"#define FANCY_BITS {8 * ITEMSIZE[dtypes[0]]}",
        f"#define FANCY_ACCESS {access.value}",
        f"#define FANCY_KIND k{op.kind.capitalize()}",
        f"#define FANCY_DATA {listed(data)}",
        f"#define FANCY_PARAMETERS {listed(range(1 + len(op.operands), len(dtypes)))}",
        "using Real = float;",
        '#include "types.cuh"',
        f"using Out = fancy::{dtypes[0]};",
        f"constexpr int kInputs = {len(dtypes)}, kScalars = {len(scalar_values(op.steps))};",
        f"constexpr int kThreads = {THREADS}, kDepth = {DEPTH}, kResident = {resident(op)};",
    ]
    for name in PER_CHANNEL:
        position = op.position(name)
        lines.append(f"constexpr int k{name.capitalize()} = {position};")
        lines.append(f"using {name.capitalize()} = fancy::{dtypes[position]};")
    first = op.first_step
    before = _cuda(first, dtypes[0], "gelu", "gelu_for_fp16(x)")
    numbers = "".join(f"const Real {k} = {v!r}; " for k, v in first.scalars.items())
    lines += [
        f'#include "{"channels" if op.over_channels else "positions"}.cuh"',
        "namespace fancy {",
        f"FANCY_FN Real before(Real x) {{ {numbers}return {before}; }}",
        "FANCY_FN Real after(Real y_, const Real* in_, const Real* scalars_) {",
        *_after(op.steps, dtypes[0]),
        "  return y_;",
        "}",
        "}\n",
    ]
    return Source("\n".join(lines), Path(__file__).parent)
