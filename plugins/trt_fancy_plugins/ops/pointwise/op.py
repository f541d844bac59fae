"""What one plugin node computes, as a list of steps that every back end reads.

y = clamp(gain * f(pre_gain * norm(x) * scale + bias + addend_gain * addend) * gate + offset)
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, SupportsFloat

import ml_dtypes
import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas.activation import Saved
from trt_fancy_plugins.formulas.expression import Formula
from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.gpu.launch import Launch, Plan
from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.gpu.view import FLOAT_TYPES, Shape, View
from trt_fancy_plugins.ops.fused import SHARED_FIELDS, SHARED_SCALARS, FusedOperator
from trt_fancy_plugins.ops.pointwise.params import pack_params
from trt_fancy_plugins.ops.pointwise.plan import plan_traversal
from trt_fancy_plugins.ops.pointwise.source import MAX_RANK, THREADS, kernel_source
from trt_fancy_plugins.ops.step import Step, apply_steps, scalar_values

ACTIVATION = "FancyActivation"
BIAS_ACT = "FusedBiasAct"
BATCH_NORM = "FancyBatchNorm"
GRADIENT = "FusedBiasActGrad"

STATISTICS = ("mean", "variance", "gamma", "beta")
PER_AXIS = (*STATISTICS, "scale", "bias", "grad_bias")
FULL_SIZE = ("addend", "gate", "grad", "offset")
OPERANDS = (*PER_AXIS, *FULL_SIZE)
SCALARS = ("pre_gain", "addend_gain", "gain", "clamp_min", "clamp_max", "epsilon")
_MASK_SIZE = 1e8


def _typical_size(array: np.ndarray) -> float:
    """Returns the root mean square, without masks such as -1e9 that would excuse any error."""
    sizes = np.abs(array[np.isfinite(array)].astype(np.float64))
    ordinary = sizes[sizes < _MASK_SIZE]
    sizes = ordinary if ordinary.any() else sizes
    return float(np.sqrt(np.mean(sizes**2))) if sizes.size else 0.0


@dataclass(frozen=True)
class Op(FusedOperator):
    """The attributes of a pointwise plugin node. Its inputs: x, `operands`, then `tensor_params`.

    Args:
        activation: The name of the activation f.
        params: Those parameters of f that are numbers. The rest take their defaults.
        operands: The terms that are tensors, in the order of the inputs. Any of mean, variance,
            gamma, beta, scale, bias and grad_bias, which are per-axis; addend, gate, grad, offset.
        tensor_params: Those parameters of f that are inputs.
        axes: The per-axis operands and the tensor parameters have one dimension for each of these
            axes of x. Without it, every input broadcasts as in numpy.
        pre_gain: The factor on x.
        addend_gain: The factor on the addend.
        gain: The factor on f.
        clamp_min: The least result.
        clamp_max: The greatest result.
        epsilon: What is added to the variance.
        order: With 1 or 2, f is that derivative, and the incoming gradient is the operand "grad".
        saved: For a derivative, whether x is the forward pass's "input" or its "output".
    """

    PLUGINS = (ACTIVATION, BIAS_ACT, BATCH_NORM, GRADIENT)
    OPERANDS = OPERANDS
    FULL_SIZE = FULL_SIZE
    FIELDS = SHARED_FIELDS | {
        "axes": list,
        "order": int,
        "saved": str,
        **dict.fromkeys(SCALARS, float),
    }

    activation: str = "linear"
    params: Mapping[str, float] = field(default_factory=dict)
    operands: tuple[str, ...] = ()
    tensor_params: tuple[str, ...] = ()
    axes: tuple[int, ...] = ()
    pre_gain: float = 1.0
    addend_gain: float = 1.0
    gain: float = 1.0
    clamp_min: float = -math.inf
    clamp_max: float = math.inf
    epsilon: float = 1e-5
    order: int = 0
    saved: Saved = "input"

    def __post_init__(self) -> None:
        declared = get_activation(self.activation)
        if unknown := {*self.params, *self.tensor_params} - declared.params.keys():
            known = ", ".join(declared.params) or "none"
            raise FancyError(
                f"{self.activation} has no parameter {min(unknown)!r}; it has {known}."
            )
        self._check_names()
        if len(set(self.axes)) < len(self.axes):
            raise FancyError(f"{list(self.axes)} holds a duplicate. Name each once.")
        params = {**declared.params, **self.params}
        scalars = {k: float(v) for k, v in params.items() if k not in self.tensor_params}
        object.__setattr__(self, "params", scalars)
        for name, value in [*scalars.items(), *((name, getattr(self, name)) for name in SCALARS)]:
            if not isinstance(value, SupportsFloat):
                raise FancyError(f"{name} is {value!r}. Give one number.")
            if math.isnan(value):
                raise FancyError(f"{name} is NaN. Give a number.")
        if self.clamp_min > self.clamp_max:
            raise FancyError("clamp_min is above clamp_max. Swap them.")
        self._check_gradient()
        declared.formula(self.order, self.saved)

    def _check_gradient(self) -> None:
        if self.order not in (0, 1, 2) or self.saved not in ("input", "output"):
            raise FancyError("order must be 0, 1 or 2, and saved must be 'input' or 'output'.")
        if not self.order:
            if {"grad", "grad_bias"} & set(self.operands) or self.saved == "output":
                raise FancyError("An incoming gradient or a saved output needs order 1 or 2.")
            return
        allowed = {"grad", "grad_bias"} | ({"bias"} if self.saved == "input" else set())
        if "grad" not in self.operands or not allowed.issuperset(self.operands):
            raise FancyError(
                "A gradient takes the operand 'grad', and 'bias' only with a saved input "
                "(a saved output already holds it)."
            )
        if self.clamped or self.pre_gain != 1:
            raise FancyError("A gradient takes neither a clamp nor a pre_gain.")
        if self.saved == "output" and any(value < 0 for value in self.params.values()):
            raise FancyError(
                f"With a negative parameter, the output of {self.activation} does not tell the "
                "sign of its input. Save the input instead."
            )

    @property
    def plugin_name(self) -> str:
        if self.order:
            return GRADIENT
        if set(self.operands) & set(STATISTICS):
            return BATCH_NORM
        return ACTIVATION if len(self.steps) == 1 else BIAS_ACT

    def is_per_axis(self, position: int) -> bool:
        """Whether the input at `position` is laid along `axes`."""
        if not self.axes or position == 0:
            return False
        return position > len(self.operands) or self.operands[position - 1] in PER_AXIS

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        position = {name: 1 + index for index, name in enumerate(self.operands)}
        steps = []

        def add(*forms: str, when: bool = True) -> None:
            """Appends the first of `forms` whose operands are all present."""
            for formula in map(Formula, forms if when else ()):
                names = sorted(formula.variables - {"x"})
                if all(name in position or name in SCALARS for name in names):
                    tensors = {name: position[name] for name in names if name in position}
                    scalars = {name: getattr(self, name) for name in names if name in SCALARS}
                    steps.append(Step(formula, tensors, scalars))
                    return

        add("x - mean")
        add("x * rsqrt(variance + epsilon)")
        add("x * gamma + beta", "x * gamma", "x + beta")
        add("x * pre_gain", when=self.pre_gain != 1)
        add("x * scale + bias", "x * scale", "x + bias")
        add("x + addend_gain * addend")
        add("x / gain", when=self.saved == "output" and self.gain not in (0, 1))
        first = 1 + len(self.operands)
        steps.append(
            Step(
                get_activation(self.activation).formula(self.order, self.saved),
                {name: first + index for index, name in enumerate(self.tensor_params)},
                self.params,
            )
        )
        add("x * gain", when=self.gain != 1)
        add("x * (grad + grad_bias)", "x * grad", "x * gate")
        add("x + offset")
        add("clip(x, clamp_min, clamp_max)", when=self.clamped)
        return tuple(steps)

    def _accepted_types(self, x: str) -> Sequence[str]:
        plain = len(self.steps) == len(self.input_names) == 1
        if x == "int8" and not (plain and get_activation(self.activation).int8):
            raise FancyError("INT8 is for plain relu and clip only. Cast the input to a float.")
        return (x,) if x in ("int8", "float64") else FLOAT_TYPES

    def placements(self, ranks: Sequence[int]) -> list[tuple[int, ...]]:
        """Returns, for inputs of `ranks`, the output axis on which each dimension lies."""
        rank = max(r for position, r in enumerate(ranks) if not self.is_per_axis(position))
        if rank > MAX_RANK:
            raise FancyError(f"Rank {rank} is above the limit of {MAX_RANK}. Reshape the input.")
        for axis in self.axes:
            if not -ranks[0] <= axis < ranks[0]:
                raise FancyError(f"Axis {axis} is out of range for an input of rank {ranks[0]}.")
        axes = tuple(axis % ranks[0] + rank - ranks[0] for axis in self.axes)
        if list(axes) != sorted(set(axes)):
            raise FancyError(f"List the axes {list(self.axes)} once each, in increasing order.")
        placements = []
        for position, input_rank in enumerate(ranks):
            if self.is_per_axis(position) and input_rank != len(axes):
                raise FancyError(
                    f"Input {self.input_names[position]} has rank {input_rank}, but needs one "
                    f"dimension for each of the axes {list(self.axes)}."
                )
            placements.append(
                axes if self.is_per_axis(position) else tuple(range(rank - input_rank, rank))
            )
        return placements

    @property
    def needs_rank(self) -> bool:
        return len(self.axes) > 1 or min(self.axes, default=0) < 0

    @property
    def shaped_by(self) -> tuple[int, ...]:
        return tuple(i for i in range(len(self.input_names)) if not self.is_per_axis(i))

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        placements = self.placements([len(shape) for shape in shapes])
        result = [1] * max(map(len, placements))
        for position in sorted(range(len(shapes)), key=self.is_per_axis):
            for axis, size in zip(placements[position], shapes[position], strict=True):
                stretches = not self.is_per_axis(position) and 1 in (size, result[axis])
                if not stretches and size != result[axis] and min(size, result[axis]) >= 0:
                    raise FancyError(
                        f"Input {self.input_names[position]} has length {size} on axis {axis}, "
                        f"where x, of shape {list(shapes[0])}, needs {result[axis]}."
                    )
                if result[axis] == 1 or (result[axis] < 0 and size > 1):
                    result[axis] = size

    def sources(self, dtypes: Sequence[str]) -> list[Source]:
        self.check_types(dtypes)
        data = {i for i in range(len(dtypes)) if self.may_be_full_size(i)}
        return [kernel_source(self.steps, dtypes, data)]

    def plan(self, inputs: Sequence[View], output: View, aligned: bool = True) -> Plan:
        (source,) = self.sources([view.dtype for view in inputs])
        placements = self.placements([len(view.shape) for view in inputs])
        if 0 in output.shape:
            return Plan()
        traversal = plan_traversal(inputs, placements, output, vectorise=aligned)
        params = pack_params(traversal, scalar_values(self.steps))
        return Plan((Launch(source, traversal.blocks, THREADS, params),), traversal.alignments)

    def reference(self, *inputs: Any) -> np.ndarray:
        arrays = [np.asarray(array).astype(np.float64) for array in inputs]
        shape = self.output_shape([array.shape for array in arrays])
        placements = self.placements([array.ndim for array in arrays])
        arrays = [
            np.expand_dims(array, tuple(set(range(len(shape))) - set(placement)))
            for array, placement in zip(arrays, placements, strict=True)
        ]
        return apply_steps(self.steps, np.broadcast_to(arrays[0], shape), arrays)

    def error_bound(self, inputs: Sequence[np.ndarray], expected: np.ndarray) -> np.ndarray:
        """Allows one rounding of `expected` to the type of `inputs`, and cancellation in FP32."""
        info = ml_dtypes.finfo(inputs[0].dtype)
        rounding = float(info.eps) * np.abs(expected) + float(info.smallest_subnormal)
        return rounding + 1e-5 * (np.abs(expected) + _typical_size(expected))


def pointwise_part(op: FusedOperator, operands: Sequence[str]) -> Op:
    """Returns the activation of another family's `op`, with those of `operands` that it has."""
    present = tuple(name for name in op.operands if name in operands)
    scalars = {name: getattr(op, name) for name in SHARED_SCALARS}
    return Op(op.activation, op.params, present, op.tensor_params, **scalars)
