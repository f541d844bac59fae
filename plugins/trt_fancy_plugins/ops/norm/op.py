"""What one normalisation node computes.

z = before(x + shift)
v = (normalised z * gamma + beta) * (scale + scale_offset) + bias
y = clamp(gain * f(v + addend_gain * addend) * gate + offset)
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, get_args

import ml_dtypes
import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.gpu.launch import Launch, Plan
from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.gpu.view import ITEMSIZE, Shape, View
from trt_fancy_plugins.ops.fused import SHARED_FIELDS, FusedOperator
from trt_fancy_plugins.ops.norm import plan as planning
from trt_fancy_plugins.ops.norm import source
from trt_fancy_plugins.ops.norm.source import FULL_SIZE, PER_CHANNEL, VectorAxis, kernel_source
from trt_fancy_plugins.ops.norm.statistics import OVER_CHANNELS, Kind, centre_and_factor
from trt_fancy_plugins.ops.pointwise.op import Op, pointwise_part
from trt_fancy_plugins.ops.step import Step, apply_steps, scalar_values

NORM = "FancyNorm"
RANKS = range(3, 6)
OPERANDS = (*PER_CHANNEL, *FULL_SIZE)

_VECTORS = ("gamma", "beta")
_FP32_MATHS = 2e-6
_FAST_MATHS = 4e-5  # the relative error of the activations in 16-bit kernels


@dataclass(frozen=True)
class Norm(FusedOperator):
    """The attributes of a normalisation node. Its inputs: x, `operands`, then `tensor_params`.

    x has rank 3 to 5: samples first, channels on `axis`, and positions on the other axes.

    Args:
        kind: The statistic. "group": mean and variance over a group's channels and all positions.
            "layer": the same over the channels of one position. "rms": their root mean square.
            "l2": their L2 norm. "response": global response norm, z + gamma * z * n + beta, where
            n is a channel's L2 norm over the mean of those of all channels.
        activation: The name of the activation f.
        params: Those parameters of f that are numbers. The rest take their defaults.
        operands: The terms that are tensors, in the order of the inputs. gamma and beta are
            vectors with a value for each channel. shift, scale and bias broadcast against x, and
            vary by sample and channel only. addend, gate and offset have the shape of x.
        tensor_params: Those parameters of f that are inputs, as vectors like gamma.
        groups: For "group", the number of groups. 0 means one for each channel: instance norm.
        axis: The channel axis: 1, or -1 for the last.
        epsilon: What is added to the variance, the mean square or the mean norm. For "l2", the
            least norm.
        before: An activation without parameters, which comes before the statistics.
        scale_offset: What is added to the scale, such as the 1 of AdaIN's 1 + s.
        addend_gain: The factor on the addend.
        gain: The factor on f.
        clamp_min: The least result.
        clamp_max: The greatest result.
    """

    PLUGINS = (NORM,)
    OPERANDS = OPERANDS
    FULL_SIZE = FULL_SIZE
    FIELDS = SHARED_FIELDS | {
        **dict.fromkeys(("kind", "before"), str),
        **dict.fromkeys(("groups", "axis"), int),
        **dict.fromkeys(("epsilon", "scale_offset"), float),
    }
    ALWAYS_WRITTEN = ("kind", "activation", "epsilon")

    kind: Kind = "group"
    activation: str = "linear"
    params: Mapping[str, float] = field(default_factory=dict)
    operands: tuple[str, ...] = ()
    tensor_params: tuple[str, ...] = ()
    groups: int = 0
    axis: int = 1
    epsilon: float = 1e-5
    before: str = "linear"
    scale_offset: float = 0.0
    addend_gain: float = 1.0
    gain: float = 1.0
    clamp_min: float = -math.inf
    clamp_max: float = math.inf

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise FancyError(f"Unknown kind {self.kind!r}. Known: {', '.join(get_args(Kind))}.")
        self._check_names()
        if self.axis not in (1, -1):
            raise FancyError(f"The channels cannot be on axis {self.axis}. Give 1 or -1.")
        if self.groups < 0 or (self.groups and self.kind != "group"):
            raise FancyError("groups is for the kind 'group', and cannot be negative.")
        if not (0 <= self.epsilon < math.inf and math.isfinite(self.scale_offset)):
            raise FancyError("epsilon and scale_offset must be finite, and epsilon at least 0.")
        if self.scale_offset and "scale" not in self.operands:
            raise FancyError("scale_offset needs the operand 'scale'.")
        if get_activation(self.before).params:
            raise FancyError(
                f"{self.before} has parameters, so it cannot come before the statistics. "
                "Apply it separately."
            )
        object.__setattr__(self, "params", self._pointwise.params)

    @cached_property
    def _pointwise(self) -> Op:
        return pointwise_part(self, FULL_SIZE)

    @property
    def first_step(self) -> Step:
        return Step(get_activation(self.before).formula(), {}, {})

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """The steps that compute y from v."""
        return self._renumbered(self._pointwise.steps, self._pointwise.operands)

    @property
    def over_channels(self) -> bool:
        return self.kind in OVER_CHANNELS

    def is_vector(self, position: int) -> bool:
        """Whether the input at `position` has one dimension, which lies along the channels."""
        return position > len(self.operands) or self.input_names[position] in _VECTORS

    def takes_channels_last(self, ranks: Sequence[int]) -> bool:
        return self.axis == 1

    def _placement(self, position: int, input_rank: int, rank: int) -> Shape:
        """Returns the axes of x on which the dimensions of an input lie."""
        trailing = tuple(range(rank - input_rank, rank))
        return (self.axis % rank,) if self.is_vector(position) else trailing

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        x, rank = shapes[0], len(shapes[0])
        if rank not in RANKS:
            raise FancyError(f"x has rank {rank}, and a normalisation takes 3 to 5. Reshape it.")
        if self.groups and x[self.axis] > 0 and x[self.axis] % self.groups:
            raise FancyError(f"{x[self.axis]} channels do not divide into {self.groups} groups.")
        for position, shape in enumerate(shapes):
            axes = self._placement(position, len(shape), rank)
            if self.is_vector(position):
                wanted, stretches = [x[self.axis]], False
            elif self.may_be_full_size(position):
                wanted, axes, stretches = list(x), tuple(range(rank)), False
            else:
                wanted = [x[a] if a in (0, self.axis % rank) else 1 for a in axes if a >= 0]
                stretches = True
            if len(shape) != len(wanted) or not all(
                size == needed or min(size, needed) < 0 or (stretches and size == 1)
                for size, needed in zip(shape, wanted, strict=True)
            ):
                raise FancyError(
                    f"Input {self.input_names[position]} has shape {list(shape)}, where x, of "
                    f"shape {list(x)}, needs {wanted}."
                )

    def workspace(self, shapes: Sequence[Shape]) -> int:
        if self.over_channels or 0 in shapes[0]:
            return 0
        samples, channels = shapes[0][0], shapes[0][self.axis]
        positions = math.prod(shapes[0]) // (samples * channels)
        return planning.workspace_bytes(samples, channels, positions)

    def _source(self, dtypes: Sequence[str], access: VectorAxis) -> Source:
        return kernel_source(self.kind, self.operands, self.first_step, self.steps, dtypes, access)

    def sources(self, dtypes: Sequence[str]) -> list[Source]:
        self.check_types(dtypes)
        return [self._source(dtypes, access) for access in VectorAxis]

    def plan(self, inputs: Sequence[View], output: View, aligned: bool = True) -> Plan:
        dtypes = [view.dtype for view in inputs]
        self.check_types(dtypes)
        if 0 in output.shape:
            return Plan()
        views, rank = [*inputs, output], len(output.shape)
        axis, positions = self.axis % rank, [*range(len(inputs)), 0]
        strides = [
            planning.strides_of(
                name, view, self._placement(i, len(view.shape), rank), output.shape, axis
            )
            for name, view, i in zip((*self.input_names, "out"), views, positions, strict=True)
        ]
        data = [index for index, i in enumerate(positions) if self.may_be_full_size(i)]
        layout = planning.NormLayout.of([(views[i], strides[i]) for i in data], axis, aligned)
        if self.over_channels:
            passes = planning.over_channels(layout)
        else:
            width = layout.channels // self.groups if self.groups else 1
            resident = source.resident_blocks(self.kind, self.operands, len(inputs))
            passes = planning.over_positions(layout, width, self.kind == "group", resident)
        kernel = self._source(dtypes, layout.access)
        scalars = [self.epsilon, self.scale_offset, *scalar_values(self.steps)]
        vectors = data if layout.access != VectorAxis.ONE_BY_ONE else []
        alignments = [16 if i in vectors else ITEMSIZE[v.dtype] for i, v in enumerate(views)]
        return Plan(
            tuple(
                Launch(kernel, p.blocks, source.THREADS, p.pack(strides, scalars), early=True)
                for p in passes
            ),
            (*alignments, planning.SUMS_BYTES) if len(passes) > 1 else tuple(alignments),
        )

    def _arrays(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """Returns the inputs in float64, shaped to broadcast."""
        arrays = [np.asarray(array).astype(np.float64) for array in inputs]
        self.check_shapes([array.shape for array in arrays])
        column = (-1, *[1] * (arrays[0].ndim - 1 - self.axis % arrays[0].ndim))
        pairs = enumerate(arrays)
        return [a.reshape(column) if self.is_vector(i) and a.size else a for i, a in pairs]

    def _before_activation(self, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Returns v in float64, and the error that FP32 arithmetic may leave in it."""
        given: dict[str, Any] = dict(zip(self.operands, arrays[1:], strict=False))
        shift, beta, bias = (given.get(name, 0.0) for name in ("shift", "beta", "bias"))
        gamma, scale = given.get("gamma", 1.0), given.get("scale", 1.0) + self.scale_offset
        z = self.first_step.formula.reference(arrays[0] + shift, {})
        centre, factor = centre_and_factor(z, self.kind, self.groups, self.axis, self.epsilon)
        factor = 1 + gamma * factor if self.kind == "response" else gamma * factor
        product, term = (z - centre) * factor * scale, beta * scale
        error = _FP32_MATHS * (abs(product) + abs(gamma * scale) + abs(term) + abs(bias))
        if self.before != "linear" or "shift" in self.operands:  # z itself is rounded
            rounding = 2.0**-23 if self.before == "linear" else _FAST_MATHS
            error = error + rounding * (abs(z) + abs(centre)) * abs(factor * scale)
        return product + term + bias, error

    def reference(self, *inputs: Any) -> np.ndarray:
        arrays = self._arrays(inputs)
        if not arrays[0].size:
            return arrays[0]
        with np.errstate(all="ignore"):
            return apply_steps(self.steps, self._before_activation(arrays)[0], arrays)

    def error_bound(self, inputs: Sequence[np.ndarray], expected: np.ndarray) -> np.ndarray:
        """Allows one ULP of `expected`, plus the effect of FP32 errors in v, for these `inputs`."""
        arrays, info = self._arrays(inputs), ml_dtypes.finfo(inputs[0].dtype)
        if not expected.size:
            return expected
        with np.errstate(all="ignore"):
            v, error = self._before_activation(arrays)
            moved = (apply_steps(self.steps, v + step, arrays) for step in (error, -error))
            bound = np.nan_to_num(np.fmax(*(np.abs(y - expected) for y in moved)))
            bound += float(info.smallest_subnormal)
            if "offset" in self.operands:  # it may cancel the activation
                maths = _FP32_MATHS if info.bits == 32 else _FAST_MATHS
                bound += maths * np.abs(arrays[self.input_names.index("offset")])
            return bound + max(float(info.eps), _FP32_MATHS) * np.abs(expected)
