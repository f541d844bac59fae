"""Writes a filtered plugin node as an ONNX function of standard operators.

The body does not know how many channels there are, so it filters them as a batch of single ones.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trt_fancy.families.body import emit_inputs, emit_steps
from trt_fancy.graph.emitter import Emitter
from trt_fancy_plugins.ops.filtered.fir import Fir
from trt_fancy_plugins.ops.filtered.op import FilteredOp

_Pairs = Sequence[tuple[int, int]]


def _ints(out: Emitter, *values: int) -> str:
    return out.constant(values, np.int64)


def _sizes(out: Emitter, x: str, axes: range) -> str:
    return out.emit("Gather", out.emit("Shape", x), _ints(out, *axes))


def _flat(pairs: _Pairs) -> list[int]:
    return [pair[end] for end in (0, 1) for pair in pairs]


def _pad(out: Emitter, x: str, pairs: _Pairs, mode: str = "zero") -> str:
    pads, mode = _flat([(0, 0), (0, 0), *pairs]), "edge" if mode == "edge" else "constant"
    return out.emit("Pad", x, pads=pads, mode=mode) if any(pads) else x


def _passes(fir: Fir) -> list[tuple[np.ndarray, list[int]]]:
    """Returns each convolution kernel, with the axes whose sample rate it changes."""
    axes = list(range(fir.axes))
    return [(k, axes if fir.full else [axis]) for axis, k in enumerate(fir.kernels)]


def _upsample(out: Emitter, x: str, fir: Fir) -> str:
    """Pads x by whole samples, and lets ConvTranspose crop the excess."""
    margins, crops = [], []
    for factor, size, (before, after) in zip(fir.factors, fir.sizes, fir.pads, strict=True):
        first, last = max(-(-before // factor), 0), max(-(-after // factor), 0) + 1
        margins.append((first, last))
        crops.append((first * factor + size - 1 - before, (last - 1) * factor + size - after))
    x = _pad(out, x, margins, fir.mode)
    for kernel, axes in _passes(fir):
        x = out.emit(
            "ConvTranspose",
            x,
            out.constant(np.flip(kernel)[None, None]),
            strides=[factor if axis in axes else 1 for axis, factor in enumerate(fir.factors)],
            pads=_flat([crop if axis in axes else (0, 0) for axis, crop in enumerate(crops)]),
        )
    return x


def _downsample(out: Emitter, x: str, fir: Fir) -> str:
    x = _pad(out, x, [(max(a, 0), max(b, 0)) for a, b in fir.pads], fir.mode)
    x = _pad(out, x, [(min(a, 0), min(b, 0)) for a, b in fir.pads])
    for kernel, axes in _passes(fir):
        strides = [factor if axis in axes else 1 for axis, factor in enumerate(fir.factors)]
        x = out.emit("Conv", x, out.constant(kernel[None, None]), strides=strides)
    return x


def _resample(out: Emitter, x: str, fir: Fir, upward: bool) -> str:
    """Applies `fir` to each channel of x. Any tensor here may be empty.

    A Reshape cannot infer a size from an empty tensor, and a convolution cannot produce one. So
    where the result may be empty, a spare value is computed and then cropped.
    """
    signal = range(2, 2 + fir.axes)
    count = out.emit("Mul", _sizes(out, x, range(1)), _sizes(out, x, range(1, 2)))
    planes = out.emit(
        "Reshape", x, out.emit("Concat", count, _ints(out, 1), _sizes(out, x, signal), axis=0)
    )
    shortest = [int(fir.mode == "edge")] * fir.axes
    spare = [int(n < 1) for n in (fir.up_lengths if upward else fir.down_lengths)(shortest)]
    steps = zip(fir.pads, spare, [1] * fir.axes if upward else fir.factors, strict=True)
    fir = replace(fir, pads=tuple((a, b + extra * step) for (a, b), extra, step in steps))
    if upward and set(fir.factors) != {1}:
        y = _upsample(out, planes, fir)
    else:
        y = _downsample(out, planes, fir)
    y = _pad(out, y, [(0, -extra) for extra in spare])
    shape = out.emit("Concat", _sizes(out, x, range(2)), _sizes(out, y, signal), axis=0)
    return out.emit("Reshape", y, shape)


def _per_channel(out: Emitter, tensor: str, axes: int) -> str:
    shape = out.emit("Concat", out.emit("Shape", tensor), _ints(out, *[1] * axes), axis=0)
    return out.emit("Reshape", tensor, shape)


def emit_body(op: FilteredOp, out: Emitter, rank: int | None) -> str:
    inputs = [
        value if op.may_be_full_size(position) else _per_channel(out, value, op.axes)
        for position, value in enumerate(emit_inputs(op, out))
    ]
    x = emit_steps(op.pipeline.pre, out, inputs[0], inputs)
    x = _resample(out, x, op.up, upward=True) if op.up else x
    x = emit_steps(op.pipeline.middle, out, x, inputs)
    x = _resample(out, x, op.down, upward=False) if op.down else x
    return emit_steps(op.pipeline.post, out, x, inputs)
