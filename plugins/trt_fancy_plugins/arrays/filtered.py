"""FIR resampling, alone or around an activation, on GPU arrays of [N, C, L] or [N, C, H, W]."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trt_fancy_plugins.arrays.calling import Inputs, clamp_bounds, run
from trt_fancy_plugins.ops.filtered.fir import Fir
from trt_fancy_plugins.ops.filtered.op import OPERANDS, FilteredOp


def _filtered(terms: Inputs, act: str, up: Fir, down: Fir, gain: float, clamp: Any) -> FilteredOp:
    return FilteredOp(act, up=up, down=down, gain=gain, **clamp_bounds(clamp), **terms)


def _upfirdn(terms: Inputs, taps: Any, up: Any, down: Any, pads: Any, axes: int) -> FilteredOp:
    fir, keep = Fir.of(taps, up, pads, axes=axes).flipped, Fir.of([1], down, axes=axes)
    if max(fir.factors) == 1:
        return FilteredOp(down=replace(fir, factors=keep.factors))
    return FilteredOp(up=fir, down=keep)


def _antialiased(terms: Inputs, taps: Any, act: str, factor: int) -> FilteredOp:
    low_pass = Fir.of(taps, factor, mode="edge", axes=1)
    (size,) = low_pass.sizes
    after = (size - factor) // 2
    up = Fir.of(
        [factor * tap for tap in low_pass.taps[0]], factor, (size - 1 - after, after), "edge"
    )
    down = replace(low_pass, pads=(((size - 1) // 2, size // 2),))
    return FilteredOp(act, up=up.flipped, down=down, **terms)


def filtered_activation(
    x: Any,
    act: str = "linear",
    *,
    up: Fir | None = None,
    down: Fir | None = None,
    pre_scale: Any = None,
    pre_bias: Any = None,
    scale: Any = None,
    bias: Any = None,
    addend: Any = None,
    post_scale: Any = None,
    residual: Any = None,
    gain: float = 1.0,
    clamp: float | tuple[float, float] | None = math.inf,
    params: Mapping[str, Any] | None = None,
    out: Any = None,
    stream: Any = None,
    **more: Any,
) -> Any:
    """Resamples, activates and resamples again, in one kernel.

        u = up(x * pre_scale + pre_bias)
        y = down(clamp(gain * f(u * scale + bias + addend))) * post_scale + residual

    Per-channel arrays are [C] or [N, C].

    Args:
        x: The signal, in any layout. Channels-last is the fastest.
        act: The name of the activation f.
        up: The resampling before f, if any.
        down: The resampling after f, if any.
        pre_scale: Per-channel. It applies before any padding.
        pre_bias: Likewise.
        scale: Per-channel.
        bias: Per-channel.
        addend: Broadcasts to the result, as noise does. Not with `down`.
        post_scale: Per-channel.
        residual: Broadcasts to the result.
        gain: The factor on f.
        clamp: (least, greatest), or one number c for [-c, c].
        params: Parameters of f whose names clash with an argument, such as hard_swish's `scale`.
        out: Where to put the result. It must not overlap an input.
        stream: Where to launch. By default, the current stream of the library that owns x.
        **more: The other parameters of f: numbers, or per-channel arrays.
    """
    arrays = (pre_scale, pre_bias, scale, bias, addend, post_scale, residual)
    operands = dict(zip(OPERANDS, arrays, strict=True))
    params = {**params, **more} if params else more
    return run(_filtered, (act, up, down, gain, clamp), x, operands, params, out, stream)


def upfirdn(
    x: Any,
    taps: Any,
    up: int | Sequence[int] = 1,
    down: int | Sequence[int] = 1,
    pads: Any = 0,
    *,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Inserts zeros, pads with zeros, convolves with `taps`, and keeps one sample in `down`.

    Args:
        x: The signal.
        taps: The filter, on the host, with any gain in it. A 1-D one filters every axis.
        up: The factor, or one for each axis.
        down: Likewise.
        pads: One number, one (before, after), or such a pair for each axis. They count at the
            higher rate, and a negative one crops.
        out: Where to put the result. It must not overlap x.
        stream: Where to launch. By default, the current stream of the library that owns x.
    """
    axes = 1 if len(getattr(x, "shape", ())) == 3 else 2
    return run(_upfirdn, (taps, up, down, pads, axes), x, {}, {}, out, stream)


def antialiased_activation(
    x: Any,
    taps: Any,
    act: str = "snake",
    *,
    factor: int = 2,
    out: Any = None,
    stream: Any = None,
    **params: Any,
) -> Any:
    """f at `factor` times the rate, between two low-pass filters, as in BigVGAN.

    The result has the shape of x. Both filters repeat the edges of their input.

    Args:
        x: The signal, [N, C, L].
        taps: The low-pass filter, on the host. Its taps sum to 1.
        act: The name of the activation f.
        factor: How much higher the rate is.
        out: Where to put the result. It must not overlap an input.
        stream: Where to launch. By default, the current stream of the library that owns x.
        **params: The parameters of f: numbers, or arrays of [C]. Snake is x + c * sin(a * x)^2.
    """
    return run(_antialiased, (taps, act, factor), x, {}, params, out, stream)
