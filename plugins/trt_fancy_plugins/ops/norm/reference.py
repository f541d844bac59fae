"""A normalisation in float64, and how far from it a kernel may be."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

if TYPE_CHECKING:
    from trt_fancy_plugins.ops.norm.op import Norm

_FP32_MATHS = 2e-6
_FAST_MATHS = 4e-5  # of the activations in 16-bit kernels


def _laid_out(op: "Norm", inputs: Sequence[Any]) -> list[np.ndarray]:
    arrays = [np.asarray(array).astype(np.float64) for array in inputs]
    op.check_shapes([array.shape for array in arrays])
    column = (-1, *[1] * (arrays[0].ndim - 1 - op.axis % arrays[0].ndim))
    return [a.reshape(column) if op.is_vector(i) and a.size else a for i, a in enumerate(arrays)]


def _statistics(op: "Norm", z: np.ndarray) -> tuple[Any, np.ndarray]:
    """The centre and the factor that normalise z. For "response", the factor is n."""
    cube = np.moveaxis(z, op.axis, 1).reshape(len(z), z.shape[op.axis], -1)
    if op.kind == "group":
        cube = cube.reshape(len(z), op.groups or cube.shape[1], -1)
    over = 1 if op.over_channels else 2
    centre = cube.mean(over, keepdims=True) if op.kind in ("group", "layer") else 0.0
    squares = np.square(cube - centre).sum(over, keepdims=True)
    if op.kind == "response":
        factor = np.sqrt(squares) / (np.sqrt(squares).mean(1, keepdims=True) + op.epsilon)
    elif op.kind == "l2":
        factor = 1 / np.maximum(np.sqrt(squares), op.epsilon)
    else:
        factor = 1 / np.sqrt(squares / cube.shape[over] + op.epsilon)

    def like_z(values: Any) -> np.ndarray:
        spread = np.broadcast_to(values, cube.shape).reshape(np.moveaxis(z, op.axis, 1).shape)
        return np.moveaxis(spread, 1, op.axis)

    return like_z(centre), like_z(factor)


def _affine(op: "Norm", arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """v, and the error that FP32 may leave in it."""
    given: dict[str, Any] = {"shift": 0.0, "gamma": 1.0, "beta": 0.0, "scale": 1.0, "bias": 0.0}
    given |= dict(zip(op.operands, arrays[1:], strict=False))
    # 1. What comes before.
    z = op.first_step.formula.reference(arrays[0] + given["shift"], {})
    # 2. The statistics.
    centre, factor = _statistics(op, z)
    factor = 1 + given["gamma"] * factor if op.kind == "response" else given["gamma"] * factor
    # 3. The scales and shifts.
    scale = given["scale"] + op.scale_offset
    product, term = (z - centre) * factor * scale, given["beta"] * scale
    size = np.abs(product) + np.abs(given["gamma"] * scale) + np.abs(term) + np.abs(given["bias"])
    error = _FP32_MATHS * size
    if op.before != "linear" or "shift" in op.operands:  # z itself is rounded
        rounding = 2.0**-23 if op.before == "linear" else _FAST_MATHS
        error = error + rounding * (np.abs(z) + np.abs(centre)) * np.abs(factor * scale)
    return product + term + given["bias"], error


def _finish(op: "Norm", v: np.ndarray, arrays: Sequence[np.ndarray]) -> np.ndarray:
    for step in op.steps:
        tensors = {name: arrays[position] for name, position in step.tensors.items()}
        v = step.formula.reference(v, {**step.scalars, **tensors})
    return v


def evaluate(op: "Norm", inputs: Sequence[Any]) -> np.ndarray:
    arrays = _laid_out(op, inputs)
    if not arrays[0].size:
        return arrays[0]
    with np.errstate(all="ignore"):
        return _finish(op, _affine(op, arrays)[0], arrays)


def error_bound(op: "Norm", inputs: Sequence[np.ndarray], expected: np.ndarray) -> np.ndarray:
    """One ULP of the result, plus what the error of v and cancelling terms do to it."""
    arrays, info = _laid_out(op, inputs), ml_dtypes.finfo(inputs[0].dtype)
    if not expected.size:
        return expected
    with np.errstate(all="ignore"):
        v, error = _affine(op, arrays)
        moved = [np.abs(_finish(op, v + step, arrays) - expected) for step in (error, -error)]
        bound = np.nan_to_num(np.fmax(*moved)) + float(info.smallest_subnormal)
        if "offset" in op.operands:
            maths = _FP32_MATHS if info.bits == 32 else _FAST_MATHS
            bound += maths * np.abs(arrays[op.position("offset")])
        return bound + max(float(info.eps), _FP32_MATHS) * np.abs(expected)
