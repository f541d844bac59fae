"""Writes the CUDA source for a filtered activation.

The source depends on no shape and on no tap's value, except whether a 2-D filter is symmetric.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from trt_fancy_plugins.formulas.expression import Formula
from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.ops.filtered.fir import Fir
from trt_fancy_plugins.ops.filtered.pipeline import FULL_SIZE, FilterPipeline
from trt_fancy_plugins.ops.filtered.tiling import THREADS, Tile, X, Y
from trt_fancy_plugins.ops.step import Step, scalar_values

_LEAKY, _SNAKE = (get_activation(name).formula() for name in ("leaky_relu", "snake"))


def _planar(fir: Fir) -> Fir:
    if fir.axes == 2:
        return fir
    return Fir(((1.0,), *fir.taps), (1, *fir.factors), ((0, 0), *fir.pads), fir.mode)


def _cheapest(step: Step, dtype: str) -> Step:
    """A filtered activation is bound by arithmetic, so the commonest steps get shorter forms."""
    formula, scalars = step.formula, step.scalars
    if formula == _LEAKY and 0 < scalars.get("alpha", 0) <= 1:
        cuda = "max(x, alpha * x)"
    elif formula == _SNAKE and dtype != "float32":
        cuda = "x + c * square(hardware_sin(a * x))"
    elif "clamp_max" in scalars and scalars["clamp_max"] == -scalars["clamp_min"]:
        cuda = "limit_size(x, clamp_max)"
    else:
        return step
    return replace(step, formula=Formula(formula.text, cuda, keeps_nan=True))


def _with_gain_in_taps(up: Fir, middle: tuple[Step, ...]) -> tuple[Fir, tuple[Step, ...]]:
    """A positive gain on a leaky ReLU may as well come before it."""
    if (
        len(middle) < 2
        or middle[0].formula != _LEAKY
        or not 0 < middle[1].scalars.get("gain", 0) < 16
    ):
        return up, middle
    rows = range(len(up.taps)) if up.full else [X]
    gain = middle[1].scalars["gain"]
    taps = tuple(
        tuple(gain * tap for tap in row) if i in rows else row for i, row in enumerate(up.taps)
    )
    return replace(up, taps=taps), (middle[0], *middle[2:])


def as_compiled(pipeline: FilterPipeline, dtype: str) -> FilterPipeline:
    """Returns the same function in the form that the kernel runs best, with 2-D filters."""
    up, down = _planar(pipeline.up), _planar(pipeline.down)
    up, middle = _with_gain_in_taps(up, pipeline.middle)
    middle, post = tuple(_cheapest(step, dtype) for step in middle), pipeline.post
    if replace(down, mode="zero") == Fir.identity(2):
        middle, post = (), middle + post  # where the kernel has the full-size operands at hand
        if up.factors == (1, 1):  # `down` filters each row once, and holds fewer values
            up, down = replace(down, pads=up.pads, mode=up.mode), replace(up, pads=down.pads)
    return replace(pipeline, up=up, middle=middle, down=down, post=post)


def _function(name: str, steps: Sequence[Step], slots: Iterator[int]) -> Iterator[str]:
    yield f"FANCY_FN Real {name}(Real x, const Real* operands_, const Real* scalars_) {{"
    for step in steps:
        yield "  {"
        yield from (f"    const Real {key} = scalars_[{next(slots)}];" for key in step.scalars)
        yield from (f"    const Real {key} = operands_[{i}];" for key, i in step.tensors.items())
        yield f"    x = {step.formula.to_cuda()};"
        yield "  }"
    yield "  return x;\n}"


def _constants(**values: int) -> str:
    return f"constexpr int {', '.join(f'{name} = {value:d}' for name, value in values.items())};"


def _form(name: str, fir: Fir, tile: Tile) -> Iterator[str]:
    yield f"struct {name} {{"
    mirrored = fir.full and all(row == row[::-1] for row in fir.taps)
    yield f"  static {_constants(full=fir.full, mirrored=mirrored, edge=fir.mode == 'edge')}"
    for label, axis in (("Y", Y), ("X", X)):
        more = {"phase": tile.phase(axis)} if name == "Up" else {"padded": max(fir.pads[axis]) > 0}
        unit = not fir.full and fir.taps[axis] == (1.0,)
        constants = _constants(factor=fir.factors[axis], taps=fir.sizes[axis], unit=unit, **more)
        yield f"  struct {label} {{ static {constants} }};"
    yield "};"


def kernel_source(pipeline: FilterPipeline, tile: Tile, dtypes: Sequence[str]) -> Source:
    """`pipeline` must come from `as_compiled`."""
    position = dict.fromkeys(FULL_SIZE, 0) | {name: i for i, name in pipeline.full_size.items()}
    parameters = (i for i in range(1, len(dtypes)) if i not in pipeline.full_size)
    slots = count()
    lines = [
        "#define FANCY_BITS 32",
        "using Real = float;",
        '#include "shortcuts.cuh"',
        f"using Out = fancy::{dtypes[0]};",
        *(f"using {name.title()} = fancy::{dtypes[i]};" for name, i in position.items()),
        _constants(**{f"k{name.title()}": i for name, i in position.items()}),
        f"#define FANCY_PARAMETERS {' '.join(f'FANCY_READ({i}, {dtypes[i]})' for i in parameters)}",
        _constants(kInputs=len(dtypes), kScalars=len(scalar_values(pipeline.steps))),
        _constants(kFlat=tile.flat, kPeriod=tile.period),
        _constants(kThreads=THREADS, kResidentBlocks=tile.resident_blocks),
        _constants(kLanes=tile.lanes, kColumns=tile.columns),
        _constants(kMiddle=tile.middle, kSources=tile.sources, kWindow=tile.window),
        _constants(kRowsIn=tile.rows_in, kRowsOut=tile.rows_out, kLag=tile.lag),
        f"#define FANCY_ROWS_UNROLLED {tile.unrolled:d}",
        *_form("Up", tile.up, tile),
        *_form("Down", tile.down, tile),
        "namespace fancy {",
        *_function("pre", pipeline.pre, slots),
        *_function("middle", pipeline.middle, slots),
        *_function("post", pipeline.post, slots),
        "}",
        '#include "kernel.cuh"\n',
    ]
    return Source("\n".join(lines), Path(__file__).parent)
