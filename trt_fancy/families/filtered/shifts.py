"""A 1-D block that upsamples and downsamples by one factor, with a tensor for each phase.

Each phase is a weighted sum of shifted slices of the input, so TensorRT makes one kernel of the
padding, the first filter and the activation. The second filter is a depthwise convolution of each
phase, and their sum. The phases are never interleaved, which TensorRT does slowly.
"""

from collections.abc import Iterator
from functools import partial, reduce

import numpy as np

from trt_fancy.families.filtered.layers import ApplySteps
from trt_fancy.families.filtered.moves import Moves, Tensor
from trt_fancy.families.filtered.tiles import Tiling
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.ops.filtered.op import FilteredOp


def _counting(taps: np.ndarray) -> np.ndarray:
    """Whether each tap can change a sum in FP32. The zeros of a sinc are seldom exact."""
    return np.asarray(np.abs(taps) > np.finfo(np.float32).eps ** 2 * np.abs(taps).max())


def can_shift(op: FilteredOp, length: object) -> bool:
    """Whether `emit_shifts` applies to `op`, on a signal of this `length`."""
    up, down = op.up, op.down
    if not up or not down or op.axes > 1 or not 1 < up.factors[0] == down.factors[0]:
        return False
    shortest = length if isinstance(length, int) else int(up.mode == "edge")
    (fine,), taps = up.up_lengths([shortest]), np.array(up.taps[0])
    if not 0 < fine == shortest * up.factors[0] or down.down_lengths([fine])[0] < 1:
        return False
    # The FP16 cast would keep the block in FP32 for the sake of a tiny factor.
    return bool(taps.any() and np.abs(taps[_counting(taps)]).min() >= np.finfo(np.float16).tiny)


def _phases(op: FilteredOp, moves: Moves, x: Tensor, dtype: str) -> Iterator[Tensor]:
    """Yields the phases of the upsampled signal. Each is as long as `x`."""
    out, lengths, tiling = moves.out, x.shape[2:], Tiling(op.pipeline.up, True, [1], 1)
    padded, weights = tiling.cut(moves, x, lengths), tiling.blocks[:, 0]
    weights = weights * _counting(weights)
    shifted = [moves.crop(padded, [shift], lengths).name for shift in range(weights.shape[1])]
    for taps in weights:
        # The small terms come first, so that most roundings are small too.
        order = [i for i in np.argsort(np.abs(taps)) if taps[i]] or [0]
        terms = (
            out.emit("Mul", shifted[i], out.constant(taps[i], numpy_type(dtype))) for i in order
        )
        yield Tensor(reduce(partial(out.emit, "Add"), terms), x.shape)


def emit_shifts(op: FilteredOp, moves: Moves, apply: ApplySteps, dtype: str) -> str:
    """Applies `op` to the entry of `moves`, whose channel count must be a number."""
    out, down, steps = moves.out, op.pipeline.down, op.pipeline
    x = Tensor(apply(steps.pre, moves.entry.name), moves.entry.shape)
    phases, channels = list(_phases(op, moves, x, dtype)), x.shape[1]
    assert isinstance(channels, int)
    (factor,), ((before, after),), (size,) = down.factors, down.pads, down.sizes
    gained = (before + after - size) // factor + 1
    ends = moves.ends(phases[0], phases[-1]) if down.mode == "edge" else None
    terms = []
    for offset in range(min(factor, size)):
        taps, (shift, phase) = down.taps[0][offset::factor], divmod(offset - before, factor)
        right = gained + len(taps) - 1 + shift
        u, pads = phases[phase], (max(-shift, 0), max(right, 0))
        # The activation of a repeated sample is the repeated activation, but that of 0 is not 0.
        u = moves.between(ends, u, *pads) if ends else u
        v = Tensor(apply(steps.middle, u.name), u.shape)
        v = v if ends else moves.pad(v, [pads], "zero")
        v = moves.crop(v, [max(shift, 0)], [x.shape[2] + right - shift])
        weights = out.constant(np.tile(taps, (channels, 1, 1)), numpy_type(dtype))
        terms.append(out.emit("Conv", v.name, weights, group=channels))
    return apply(steps.post, reduce(partial(out.emit, "Add"), terms))
