"""The forms of a filtered activation that need no plugin, and which of them a site is offered.

docs/filtered.md has the measurements.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from trt_fancy.families.filtered.layers import ApplySteps, Form
from trt_fancy.families.filtered.moves import Moves
from trt_fancy.families.filtered.shifts import can_shift, emit_shifts
from trt_fancy.families.filtered.steps import StepWriter
from trt_fancy.families.site import NativeLayers, Site
from trt_fancy.graph.builder import NodeBuilder
from trt_fancy.graph.dtypes import float_info
from trt_fancy.graph.ops.categories import CONVOLUTIONS
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy_plugins.formulas.table import BUILT_IN
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.ops.filtered.op import FilteredOp

_TOTAL = {row.name for row in BUILT_IN if not row.brittle}
"""The activations that are known to be finite wherever their argument is."""
_MEASURES_FROM_OPSET = 11
"""From here on, Pad and Slice take amounts that are computed at run time."""
_DEPTHWISE_TAPS = 49
"""A larger depthwise kernel may be very slow in TensorRT, as one of 12x12 is."""
_DENSE_CHANNELS = 64
"""Up to here, a dense convolution with the filter on its diagonal beats a depthwise one."""

Emit = Callable[[FilteredOp, Moves, ApplySteps, str], str]


def emit_form(
    emit: Emit,
    op: FilteredOp,
    operands: Sequence[Operand],
    shape: Sequence[object],
    dtype: str,
    out: NodeBuilder,
    regroup: Sequence[int] = (),
) -> list[str]:
    """Writes `op` in the form that `emit` gives it.

    operands: x and the other inputs, shaped to broadcast against it.
    shape: that of x, after a Reshape to `regroup` if there is one.
    """
    writer = StepWriter(out, dtype)
    inputs = [value if isinstance(value, str) else writer.constant(value) for value in operands]
    x = out.emit("Reshape", inputs[0], shape=list(regroup)) if regroup else inputs[0]
    return [emit(op, Moves(out, x, shape), partial(writer.apply, inputs), dtype)]


def _tiles(op: FilteredOp, shape: Sequence[object], opset: int) -> Form | None:
    """Tiles cost two transposes, which two filters or one large one repay."""
    filters = [fir for fir in (op.up, op.down) if fir]
    factors = [factor for fir in filters for factor in fir.factors]
    is_fixed = all(isinstance(n, int) for n in shape[2:])
    if (
        op.axes == 1
        or op.activation not in _TOTAL
        or not (is_fixed or opset >= _MEASURES_FROM_OPSET)
    ):
        return None
    # The FP16 cast must still see a mean, which has no negative tap, as a depthwise convolution.
    is_large = any(
        fir.full and math.prod(fir.sizes) > _DEPTHWISE_TAPS and np.min(fir.taps) < 0
        for fir in filters
    )
    if not is_large and not (op.up and op.down and max(op.up.factors) > 1):
        return None
    return Form(24 if 3 in factors else 16 if max(factors) > 1 else 8)


def _chosen(site: Site, op: FilteredOp, shape: Sequence[object]) -> tuple[str, Emit, bool] | None:
    """Returns the form that may beat the site's own nodes, and whether it does strictly less."""
    scope, channels = site.scope, shape[1]
    if tiles := _tiles(op, shape, scope.opset):
        return "tiles", tiles.emit, False
    if not isinstance(channels, int):
        return None
    if can_shift(op, shape[2]):
        return "shifts", emit_shifts, False
    layers = [node for node in site.nodes if not scope.is_static(node.output)]
    kernels = [
        tuple(scope.optimistic.shape(node.input(1)) or ())
        for node in layers
        if node.op in CONVOLUTIONS
    ]
    has_planes = channels != 1 and any(kernel[:2] == (1, 1) for kernel in kernels)
    if op.up and max(op.up.factors) > 1:
        if op.axes == 2 and not op.down and channels <= _DENSE_CHANNELS:
            return "phases", Form(group=channels).emit, False
        is_slow = has_planes or any(node.op == "ConvTranspose" for node in layers)
        return ("phases", Form(group=1).emit, False) if is_slow else None
    # A blur of planes keeps its products, and loses the copies to planes and back.
    blur = op.pipeline.up
    is_less = not op.down and blur.mode == "zero" and [k[2:] for k in kernels] == [blur.sizes]
    return ("depthwise", Form(group=1).emit, is_less) if has_planes else None


def _fits_in(dtype: str, op: FilteredOp, operands: Sequence[Operand]) -> bool:
    """Whether the constants keep their precision in `dtype`. One that was folded, such as the
    reciprocal of a divisor, may leave the range of a model that is in 16 bits already."""
    numbers = [
        value
        for step in op.pipeline.steps
        for name, value in step.scalars.items()
        if name not in ("clamp_min", "clamp_max")
    ]
    peaks = [math.prod(np.abs(k).max() for k in fir.kernels) for fir in (op.up, op.down) if fir]
    arrays = [np.ravel(value) for value in operands if not isinstance(value, str)]
    values = np.concatenate([numbers, peaks, *arrays], dtype=np.float64)
    with np.errstate(over="ignore"):
        rounded = values.astype(numpy_type(dtype)).astype(np.float64)
    return np.allclose(rounded, values, rtol=float(float_info(dtype).eps), atol=0)


def native_forms(site: Site, operands: Sequence[Operand]) -> list[NativeLayers]:
    """`operands` are the inputs of the site's plugin, shaped to broadcast as in the graph."""
    op, scope, entry = site.op, site.scope, str(operands[0])
    assert isinstance(op, FilteredOp)
    dtype, regroup = scope.dtype(entry), site.reshapes.get(0, ())
    if any(isinstance(value, str) and scope.dtype(value) != dtype for value in operands):
        return []
    shape = [*(scope.optimistic.shape(site.output) or ())[:2]]
    shape += (scope.optimistic.shape(entry) or ())[2:]
    if not (chosen := _chosen(site, op, shape)) or not _fits_in(dtype, op, operands):
        return []
    name, emit, does_less_work = chosen
    write = partial(emit_form, emit, op, operands, shape, dtype, regroup=regroup)
    return [NativeLayers(write, name, does_less_work)]
