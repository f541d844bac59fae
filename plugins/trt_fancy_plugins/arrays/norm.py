"""Normalisation and an activation on GPU arrays."""

from collections.abc import Mapping
from typing import Any

from trt_fancy_plugins.arrays.calling import Inputs, run
from trt_fancy_plugins.ops.norm.op import Norm
from trt_fancy_plugins.ops.norm.statistics import Kind


def _norm(
    terms: Inputs,
    kind: Kind,
    act: str,
    groups: int,
    axis: int,
    epsilon: float,
    before: str,
) -> Norm:
    return Norm(kind, act, groups=groups, axis=axis, epsilon=epsilon, before=before, **terms)


def normalise(
    x: Any,
    kind: Kind = "group",
    gamma: Any = None,
    beta: Any = None,
    act: str = "linear",
    *,
    groups: int = 0,
    axis: int = 1,
    epsilon: float = 1e-5,
    shift: Any = None,
    before: str = "linear",
    scale: Any = None,
    bias: Any = None,
    addend: Any = None,
    offset: Any = None,
    params: Mapping[str, Any] | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """f((norm(before(x + shift)) * gamma + beta) * scale + bias + addend) + offset

    Args:
        x: Samples, channels and one to three axes of positions, contiguous or channels-last.
        kind: The statistic: "group", "layer", "rms", "l2" or "response". `Norm` defines them.
        gamma: A vector with a factor for each channel.
        beta: A vector with a term for each channel.
        act: The name of the activation f.
        groups: For "group", the number of groups. 0 means one for each channel: instance norm.
        axis: The channel axis: 1, or -1 for the last.
        epsilon: What is added to the variance. For "l2", the least norm.
        shift: What is added first. It broadcasts against x, and varies by sample and channel only.
        before: An activation without parameters, which comes before the statistics.
        scale: A factor shaped like `shift`.
        bias: A term shaped like `shift`.
        addend: A residual shaped like x, which is added before f.
        offset: The same, added after f.
        params: The parameters of f: numbers, or vectors like `gamma`.
        out: Where to write the result. It may be x. By default, a new array like x.
        stream: Where to run. By default, on the current stream of the library that owns x.
    """
    operands = {"shift": shift, "gamma": gamma, "beta": beta, "scale": scale, "bias": bias}
    operands |= {"addend": addend, "offset": offset}
    settings = (kind, act, groups, axis, epsilon, before)
    return run(_norm, settings, x, operands, params or {}, out, stream)
