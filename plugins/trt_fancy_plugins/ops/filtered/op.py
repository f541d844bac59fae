"""What one filtered plugin node computes.

u = up(x * pre_scale + pre_bias)
v = clamp(gain * f(u * scale + bias + addend_gain * addend))
y = down(v) * post_scale + residual
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import ml_dtypes
import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas.expression import Formula
from trt_fancy_plugins.gpu.launch import Plan
from trt_fancy_plugins.gpu.source import Source
from trt_fancy_plugins.gpu.view import ITEMSIZE, Shape, View
from trt_fancy_plugins.ops.filtered.fir import Fir, Length
from trt_fancy_plugins.ops.filtered.pipeline import FULL_SIZE, FilterPipeline
from trt_fancy_plugins.ops.filtered.plan import FilterPlanner
from trt_fancy_plugins.ops.filtered.source import as_compiled, kernel_source
from trt_fancy_plugins.ops.filtered.tiling import Tile, choose_tiles
from trt_fancy_plugins.ops.fused import SHARED_FIELDS, FusedOperator
from trt_fancy_plugins.ops.operator import Value
from trt_fancy_plugins.ops.pointwise.op import Op, pointwise_part
from trt_fancy_plugins.ops.sizes import Size
from trt_fancy_plugins.ops.step import Step

FILTERED = "FancyFilteredActivation"

OPERANDS = ("pre_scale", "pre_bias", "scale", "bias", "addend", "post_scale", "residual")
MAX_LENGTH = 2**28

_EXCERPT = 2**18  # outputs of one image
_AROUND_F = ("scale", "bias", "addend")
_FILTERS = {"up_filter": "up", "down_filter": "down"}


@dataclass(frozen=True)
class FilteredOp(FusedOperator):
    """The attributes of a filtered activation. Its inputs: x, `operands`, then `tensor_params`.

    x is [N, C, L] for 1-D filters, and [N, C, H, W] for 2-D ones.

    Args:
        activation: The name of the activation f.
        params: Those parameters of f that are numbers. The rest take their defaults.
        operands: The terms that are tensors, in the order of the inputs. pre_scale, pre_bias,
            scale, bias and post_scale are per-channel: [C] or [N, C], where 1 may stand for either.
            addend and residual broadcast to the output as in numpy. An addend needs no `down`.
        tensor_params: Those parameters of f that are inputs. They are per-channel.
        up: The resampling before f, if any.
        down: The resampling after f, if any.
        addend_gain: The factor on the addend.
        gain: The factor on f.
        clamp_min: The least value that reaches `down`.
        clamp_max: The greatest value that reaches `down`.
    """

    PLUGINS = (FILTERED,)
    IN_PLACE = False
    OPERANDS = OPERANDS
    FULL_SIZE = FULL_SIZE
    FIELDS = SHARED_FIELDS | dict.fromkeys(_FILTERS, str)

    activation: str = "linear"
    params: Mapping[str, float] = field(default_factory=dict)
    operands: tuple[str, ...] = ()
    tensor_params: tuple[str, ...] = ()
    up: Fir | None = None
    down: Fir | None = None
    addend_gain: float = 1.0
    gain: float = 1.0
    clamp_min: float = -math.inf
    clamp_max: float = math.inf

    def __post_init__(self) -> None:
        self._check_names()
        object.__setattr__(self, "params", self.pointwise.params)
        filters = [fir for fir in (self.up, self.down) if fir is not None]
        if not filters or not all(isinstance(fir, Fir) for fir in filters):
            raise FancyError("A filtered activation needs a Fir as `up`, as `down` or as both.")
        if filters[0].axes != filters[-1].axes:
            raise FancyError("One filter is 1-D and the other 2-D. Give both the same axes.")
        if self.down and "addend" in self.operands:
            raise FancyError("An addend cannot come before `down`. Add it in a node of its own.")
        if self.down and self.down.mode == "edge":
            if any(max(p) >= n for p, n in zip(self.down.pads, self.down.sizes, strict=True)):
                raise FancyError("The edge padding of `down` must be shorter than its filter.")

    def to_fields(self) -> dict[str, Value]:
        filters = {name: getattr(self, attribute) for name, attribute in _FILTERS.items()}
        return super().to_fields() | {name: fir.to_text() for name, fir in filters.items() if fir}

    @classmethod
    def from_fields(cls, values: Mapping[str, Any]) -> Self:
        arguments = cls._arguments(values)
        for name in arguments.keys() & _FILTERS:
            arguments[_FILTERS[name]] = Fir.from_text(arguments.pop(name))
        return cls(**arguments)

    @property
    def axes(self) -> int:
        """How many axes of x are resampled."""
        return next(fir.axes for fir in (self.up, self.down) if fir)

    @cached_property
    def pointwise(self) -> Op:
        """The activation and the terms between the two filters."""
        return pointwise_part(self, _AROUND_F)

    @cached_property
    def pipeline(self) -> FilterPipeline:
        position = {name: i for i, name in enumerate(self.operands, 1)}

        def affine(scale: str, shift: str) -> tuple[Step, ...]:
            tensors = {name: position[name] for name in (scale, shift) if name in position}
            terms = [f"{sign} {n}" for sign, n in (("*", scale), ("+", shift)) if n in tensors]
            return (Step(Formula(" ".join(["x", *terms])), tensors, {}),) if tensors else ()

        identity = Fir.identity(self.axes)
        return FilterPipeline(
            pre=affine("pre_scale", "pre_bias"),
            up=self.up or identity,
            middle=self._renumbered(self.pointwise.steps, self.pointwise.operands),
            down=self.down or identity,
            post=affine("post_scale", "residual"),
            full_size={i: name for name, i in position.items() if name in FULL_SIZE},
        )

    @property
    def needs_rank(self) -> bool:
        return False

    @property
    def shaped_by(self) -> tuple[int, ...]:
        return ()

    def output_sizes(self, shapes: Sequence[Sequence[Size]]) -> list[Size]:
        batch, channels, *lengths = shapes[0]
        return [batch, channels, *self._lengths(lengths)]

    def _lengths(self, lengths: Sequence[Length]) -> list[Length]:
        return self.pipeline.down.down_lengths(self.pipeline.up.up_lengths(lengths))

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        x = shapes[0]
        if len(x) != 2 + self.axes:
            raise FancyError(
                f"x has rank {len(x)}, but {self.axes}-D filters need rank {2 + self.axes}: "
                "a batch, channels, and the filtered axes."
            )
        output = list(x[:2])
        for n, *derived in zip(
            x[2:], self.pipeline.up.up_lengths(x[2:]), self._lengths(x[2:]), strict=True
        ):
            # Zeros can pad an empty signal, but it has no edge to repeat.
            least = (self.pipeline.up.mode == "edge", self.pipeline.down.mode == "edge", 0)
            if n >= 0 and any(a < b for a, b in zip((n, *derived), least, strict=True)):
                raise FancyError(f"x, of shape {list(x)}, is too short for the filters. Pad it.")
            if n > MAX_LENGTH:
                raise FancyError(f"x has an axis of {n}, and the limit is {MAX_LENGTH}. Split it.")
            output.append(derived[-1] if n >= 0 else -1)
        for position, shape in enumerate(shapes[1:], 1):
            whole = output if self.may_be_full_size(position) else output[:2]
            pairs = zip(reversed(shape), reversed(whole), strict=False)
            if len(shape) > len(whole) or any(a not in (1, b) and min(a, b) >= 0 for a, b in pairs):
                raise FancyError(
                    f"Input {self.input_names[position]} has shape {list(shape)}, which does not "
                    f"broadcast to {whole}."
                )

    def _tiles(self, pipeline: FilterPipeline, dtype: str) -> list[Tile]:
        return choose_tiles(
            pipeline.up, pipeline.down, flat=self.axes == 1, itemsize=ITEMSIZE[dtype]
        )

    @property
    def fits_in_registers(self) -> bool:
        """Whether the kernel's rows fit in registers. In local memory, it is many times slower."""
        return self._tiles(as_compiled(self.pipeline, "float32"), "float32")[-1].fits

    def sources(self, dtypes: Sequence[str]) -> list[Source]:
        self.check_types(dtypes)
        pipeline = as_compiled(self.pipeline, dtypes[0])
        return [kernel_source(pipeline, tile, dtypes) for tile in self._tiles(pipeline, dtypes[0])]

    def plan(self, inputs: Sequence[View], output: View, aligned: bool = True) -> Plan:
        self.check_types([view.dtype for view in inputs])
        if 0 in output.shape:
            return Plan()
        planner = FilterPlanner(as_compiled(self.pipeline, output.dtype), [*inputs, output])
        tiles = self._tiles(planner.pipeline, output.dtype)
        tile = next(filter(planner.suits, tiles if aligned else tiles[-1:]))
        return planner.plan(tile, planner.band_rows(tile))

    def _arrays(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """Returns the inputs in float64, shaped to broadcast."""
        arrays = [np.asarray(array).astype(np.float64) for array in inputs]
        self.check_shapes([array.shape for array in arrays])
        return [
            array if self.may_be_full_size(position) else array[(..., *[None] * self.axes)]
            for position, array in enumerate(arrays)
        ]

    def reference(self, *inputs: Any) -> np.ndarray:
        return self.pipeline.reference(self._arrays(inputs))

    def excerpt(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Keeps of `arrays` the first and last images, and the channels at either end."""
        kept = max(2, _EXCERPT // max(1, 2 * math.prod(arrays[-1].shape[2:])))

        def at_both_ends(array: np.ndarray, axis: int, count: int) -> np.ndarray:
            if array.ndim < -axis or array.shape[axis] <= 2 * count:
                return array
            return array.take(range(-count, count), axis)

        parts = []
        for position, array in enumerate(arrays):
            planar = position == len(arrays) - 1 or self.may_be_full_size(position)
            channel = -1 - planar * self.axes
            parts.append(at_both_ends(at_both_ends(array, channel - 1, 1), channel, kept))
        return parts

    def error_bound(self, inputs: Sequence[np.ndarray], expected: np.ndarray) -> np.ndarray:
        """Allows half an ULP of `expected`, and a few FP32 ULPs of the terms from `inputs`."""
        info = ml_dtypes.finfo(inputs[0].dtype)
        arithmetic = self.pipeline.arithmetic_error(self._arrays(inputs))
        _, exponent = np.frexp(np.maximum(np.abs(expected) + arithmetic, float(info.tiny)))
        return arithmetic + np.ldexp(float(info.eps), exponent - 2)
