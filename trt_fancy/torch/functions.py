"""The array API's functions, as differentiable torch ops.

Each takes the keywords of its namesake in `trt_fancy_plugins.arrays`, but for `out` and `stream`.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from trt_fancy.torch import gradients, symbolic
from trt_fancy.torch.library import as_text
from trt_fancy_plugins import FancyError, arrays
from trt_fancy_plugins.arrays import Fir
from trt_fancy_plugins.arrays.calling import DEFERRED
from trt_fancy_plugins.arrays.launching import Launches

_filter = lru_cache(maxsize=256)(Fir)


@lru_cache(maxsize=1024)
def _text(launches: Launches) -> str:
    return as_text(launches.op)


def _concrete(value: Any) -> Any:
    """Replaces torch.compile's symbolic numbers by their values, which specialises the graph."""
    if isinstance(value, torch.SymFloat | torch.SymInt):
        if torch.onnx.is_in_onnx_export():  # a file would keep the example's value, unchecked
            raise FancyError(
                "A number that is computed from a dynamic size cannot be exported: a plugin's "
                "numbers are constants. Give it in a tensor, such as gate= in place of gain=."
            )
        return float(value) if isinstance(value, torch.SymFloat) else int(value)
    if isinstance(value, dict):
        return {name: _concrete(item) for name, item in value.items()}
    return tuple(map(_concrete, value)) if isinstance(value, list | tuple) else value


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(function: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Tensor:
    """Calls an array function as our op. Dynamo does not look inside; later tracers see the op."""
    if "out" in keywords or "stream" in keywords:
        raise FancyError("Torch ops take neither out= nor stream=. Use trt_fancy_plugins.arrays.")
    if type(arguments[0]) is not Tensor:
        arguments, keywords = _concrete(arguments), _concrete(keywords)
    if function == "filtered_activation":
        keywords = keywords | {n: keywords[n] and _filter(*keywords[n]) for n in ("up", "down")}
    launches, inputs = getattr(arrays, function)(*arguments, **keywords, out=DEFERRED)
    for name, value in zip(launches.op.input_names, inputs, strict=True):
        if not isinstance(value, Tensor):
            raise FancyError(f"{name} is a {type(value).__name__}. Give a torch tensor.")
    if is_in_torch_dispatch_mode() and torch.onnx.is_in_onnx_export():  # only dynamo has a mode
        return symbolic.for_dynamo(inputs, _text(launches))
    return gradients.call(inputs, _text(launches))


def activation(x: Tensor, act: str, **keywords: Any) -> Tensor:
    """f(x)

    Args:
        x: The input, in any layout.
        act: The name of the activation f.
        **keywords: The parameters of f, as numbers or as tensors along `axis`.
    """
    return _call("activation", (x, act), keywords)


def bias_act(x: Tensor, bias: Tensor | None = None, act: str = "linear", **keywords: Any) -> Tensor:
    """clamp(gain * f(x * scale + bias + addend) * gate)

    Args:
        x: The input, in any layout.
        bias: A term along `axis`, which is 1 by default.
        act: The name of the activation f.
        **keywords: The other terms, and the parameters of f, as in `arrays.bias_act`.
    """
    return _call("bias_act", (x, bias, act), keywords)


def batch_norm(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    act: str = "linear",
    **keywords: Any,
) -> Tensor:
    """f((x - mean) / sqrt(variance + epsilon) * gamma + beta), with the statistics as given.

    Args:
        x: The input, in any layout.
        mean: Along `axis`, which is 1 by default.
        variance: Likewise.
        gamma: The factor, likewise.
        beta: The term, likewise.
        act: The name of the activation f.
        **keywords: `epsilon`, `axis` and the parameters of f, as in `arrays.batch_norm`.
    """
    return _call("batch_norm", (x, mean, variance, gamma, beta, act), keywords)


def normalise(
    x: Tensor,
    kind: str = "group",
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    act: str = "linear",
    **keywords: Any,
) -> Tensor:
    """f(norm(x) * gamma + beta), with more terms on request.

    Args:
        x: Of rank 3 to 5, with the channels on `axis`: 1, or -1.
        kind: "group", "layer", "rms", "l2" or "response".
        gamma: A factor for each channel.
        beta: A term for each channel.
        act: The name of the activation f.
        **keywords: `groups`, `epsilon` and the other terms, as in `arrays.normalise`.
    """
    return _call("normalise", (x, kind, gamma, beta, act), keywords)


def _fields(fir: Fir | None) -> tuple[Any, ...] | None:
    """Flattens a filter to tuples of numbers, which a torch graph can carry."""
    if fir is not None and not isinstance(fir, Fir):
        raise FancyError(f"A filter cannot be a {type(fir).__name__}. Make one with Fir.of.")
    return None if fir is None else (fir.taps, fir.factors, fir.pads, fir.mode, fir.full)


def filtered_activation(
    x: Tensor,
    act: str = "linear",
    *,
    up: Fir | None = None,
    down: Fir | None = None,
    **keywords: Any,
) -> Tensor:
    """down(f(up(x))), with more terms on request.

    Args:
        x: [N, C, L] or [N, C, H, W].
        act: The name of the activation f.
        up: The resampling before f, if any. Make it outside the code that is compiled.
        down: The one after f, likewise.
        **keywords: The other terms, and the parameters of f, as in `arrays.filtered_activation`.
    """
    filters = {"up": _fields(up), "down": _fields(down)}
    return _call("filtered_activation", (x, act), {**keywords, **filters})


def upfirdn(
    x: Tensor,
    taps: Sequence[Any],
    up: int | Sequence[int] = 1,
    down: int | Sequence[int] = 1,
    pads: Any = 0,
) -> Tensor:
    """Inserts zeros, pads, convolves and decimates, as StyleGAN's upfirdn2d does.

    Args:
        x: [N, C, L] or [N, C, H, W].
        taps: The filter, as a list of numbers or of rows. It is a constant, with no gradient.
        up: One factor for all axes, or one for each.
        down: Likewise.
        pads: One number, one (before, after), or such a pair for each axis, at the higher rate.
    """
    return _call("upfirdn", (x, taps, up, down, pads), {})


def antialiased_activation(
    x: Tensor, taps: Sequence[float], act: str = "snake", **keywords: Any
) -> Tensor:
    """BigVGAN's block: f at a higher rate, between two low-pass filters.

    Args:
        x: [N, C, L]. The result has the same shape.
        taps: The low-pass filter, as a list of numbers that sum to 1.
        act: The name of the activation f.
        **keywords: `factor`, 2 by default, and the parameters of f, as numbers or tensors of [C].
    """
    return _call("antialiased_activation", (x, taps, act), keywords)
