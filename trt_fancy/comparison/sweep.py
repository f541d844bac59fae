"""Sweeps an activation's kernel against its float64 reference.

docs/accuracy.md gives the bounds.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

import numpy as np

from trt_fancy.comparison.blocks import wide
from trt_fancy.graph.dtypes import float_info, ulp
from trt_fancy_plugins import Op
from trt_fancy_plugins.formulas.activation import Activation, Saved
from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.gpu.view import View
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.runtime.memory import Buffer, Stream

BOUNDS = {"float16": 1.0, "bfloat16": 1.0, "float32": 8.0}
"""The worst error allowed, in ULP."""

Execute = Callable[..., np.ndarray]


@dataclass(frozen=True)
class Sweep:
    """A kernel's greatest error, and the input `at` which it occurs."""

    worst: float
    """In ULP, after the allowances. Infinite where the result is wrongly NaN."""
    at: float
    non_finite: int
    """Results that are infinite or NaN although the true value is representable."""
    worst_finite: float
    """The same as `worst`, over the finite results alone."""


def run_on_gpu(op: Op, *inputs: np.ndarray) -> np.ndarray:
    """Launches the kernel once, from and to numpy arrays."""
    with ExitStack() as resources:
        stream = Stream(resources)
        views = [View.linear(array.dtype.name, array.shape) for array in inputs]
        output = View.linear(views[0].dtype, op.output_shape([view.shape for view in views]))
        buffers = [Buffer(resources, view.nbytes) for view in (*views, output)]
        for buffer, array in zip(buffers, inputs, strict=False):
            buffer.write(array)
        op.launcher(views, output)([buffer.address for buffer in buffers], stream.handle)
        stream.synchronize()
        return buffers[-1].read(inputs[0].dtype, output.shape)


@cache
def sweep_inputs(dtype: str, stride: int = 2039) -> np.ndarray:
    """Every 16-bit value; or every `stride`th FP32 value, a dense [-110, 110], and special ones."""
    if dtype != "float32":
        return np.arange(2**16, dtype=np.uint16).view(numpy_type(dtype))
    spread = np.arange(0, 2**32, stride, dtype=np.int64).astype(np.uint32).view(np.float32)
    limits = float_info(dtype)
    special = np.array([0, 1, 3, 6, limits.max, limits.smallest_subnormal, np.inf, np.nan], dtype)
    dense = np.linspace(-110, 110, len(spread) // 4, dtype=np.float32)
    return np.concatenate([spread, dense, special, -special])


def ulp_errors(
    got: np.ndarray, true: np.ndarray, slack: np.ndarray | float = 0, floor: np.ndarray | float = 0
) -> np.ndarray:
    """Returns |got - true| - slack, in ULP of max(|true|, floor).

    An infinity counts as one step past the largest finite value.
    """
    dtype = got.dtype.name
    end = 2.0 ** float_info(dtype).maxexp
    distance = np.abs(np.clip(wide(got), -end, end) - np.clip(true, -end, end))
    errors = np.maximum(distance - slack, 0) / ulp(np.fmax(np.abs(true), floor), dtype)
    return np.where(
        np.isnan(wide(got)) & np.isnan(true), 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
    )


def judge(op: Op, x: np.ndarray, got: np.ndarray) -> Sweep:
    """Measures `got` against the activation, or its derivative, at `x`."""
    formula = get_activation(op.activation).formula(op.order, op.saved)
    params = {name: float(np.float32(value)) for name, value in op.params.items()}
    dtype, x64 = x.dtype.name, wide(x)
    true = formula.reference(x64, params)
    slack: np.ndarray | float = 0
    floor: np.ndarray | float = 0
    with np.errstate(invalid="ignore"):
        if formula.ill_conditioned and (op.order or dtype == "float32"):
            for shift in (-(2.0**-22), 2.0**-22):
                moved = np.abs(formula.reference(x64 * (1 + shift), params) - true)
                slack = np.fmax(slack, np.nan_to_num(moved, posinf=0))
            if op.order:  # out here the shift spans a whole period of an oscillating derivative
                slack = np.where((np.abs(x64) > 2**20) & (np.asarray(slack) > 0), np.inf, slack)
        if op.order:
            left, right = (np.abs(formula.reference(x64 + step, params)) for step in (-1, 1))
            near_a_zero = np.abs(true) < np.minimum(left, right)
            floor = np.where(near_a_zero, np.minimum(np.maximum(left, right), 1), 0)
    errors = ulp_errors(got, true, slack, floor)
    broken = ~np.isfinite(wide(got)) & (np.abs(true) <= float(float_info(dtype).max))
    worst = int(np.argmax(errors))
    finite = errors[np.isfinite(wide(got)) & np.isfinite(x64) & ~np.isnan(true)]
    return Sweep(
        float(errors[worst]), float(x64[worst]), int(broken.sum()), float(finite.max(initial=0))
    )


def sweep(
    activation: str,
    dtype: str,
    params: Mapping[str, float] | None = None,
    order: int = 0,
    saved: Saved = "input",
    execute: Execute = run_on_gpu,
    stride: int = 2039,
) -> Sweep:
    """Measures an activation's kernel against float64, over the whole range of a type.

    Args:
        activation: The activation's name.
        dtype: "float16", "bfloat16" or "float32".
        params: Its parameters, where they are not the defaults.
        order: 0 for the function, and 1 or 2 for a derivative.
        saved: Whether a derivative is computed from the forward "input" or "output".
        execute: Runs an Op on numpy arrays. By default, on the GPU.
        stride: In FP32, how many bit patterns lie between two inputs.
    """
    x = sweep_inputs(dtype, stride)
    op = Op(activation, params or {}, ("grad",) if order else (), order=order, saved=saved)
    if saved == "output":
        with np.errstate(over="ignore", invalid="ignore"):
            x = get_activation(activation).reference(wide(x), **op.params).astype(x.dtype)
    return judge(op, x, execute(op, x, np.ones_like(x)) if order else execute(op, x))


def variants(activation: Activation) -> Iterator[tuple[int, Saved]]:
    """Yields each (order, saved) that the activation declares, the forward function first."""
    yield 0, "input"
    yield from ((n + 1, "input") for n in range(len(activation.derivatives)))
    yield from ((n + 1, "output") for n in range(len(activation.derivatives_from_output)))


def parameter_sets(activation: Activation, saved: Saved = "input") -> list[Mapping[str, float]]:
    """Lists the default and sample parameters. A saved output cannot serve negative ones."""
    sets = [{}, *activation.samples]
    return [s for s in sets if saved == "input" or min(s.values(), default=0) >= 0]
