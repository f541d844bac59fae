"""StyleGAN's custom operators, decomposed into standard ones, which the recognisers then take.

UpFirDn2D is the TensorFlow operator, on [major, height, width, minor]. upfirdn2d and bias_act are
NVlabs' PyTorch ones, with the argument names of either their Python or their C++ functions.
"""

import math
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from trt_fancy.graph.fused.contrib import Decomposer, Fused, RankUnknown
from trt_fancy_plugins.errors import FancyError

_RATES = ("upx", "upy", "downx", "downy")
_PADS = ("padx0", "padx1", "pady0", "pady1")
_ROOT_TWO = math.sqrt(2)
# In the order of their numbers, from 1: the operator, and the gain that is the default.
_ACTIVATIONS = {
    b"linear": ("Identity", 1.0),
    b"relu": ("Relu", _ROOT_TWO),
    b"lrelu": ("LeakyRelu", _ROOT_TWO),
    b"tanh": ("Tanh", 1.0),
    b"sigmoid": ("Sigmoid", 1.0),
    b"elu": ("Elu", 1.0),
    b"selu": ("Selu", 1.0),
    b"softplus": ("Softplus", 1.0),
    b"swish": ("Sigmoid", _ROOT_TWO),
}


def _whole_numbers(given: dict[str, Any], joint: str, single: tuple[str, ...]) -> list[int]:
    """The values of `single`, which the attribute `joint` may give at once, or in pairs."""
    values = [given[name] for name in single]
    if given.get(joint) is not None:
        listed = np.ravel(given[joint]).tolist()
        if values.count(None) < len(values) or len(listed) not in (1, 2, len(values)):
            raise FancyError(f"Give either {', '.join(single)}, or {joint} with a value for each.")
        values = np.repeat(listed, len(values) // len(listed)).tolist()
    values = [int(joint != "padding") if value is None else value for value in values]
    if not all(isinstance(v, int) and (v > 0 or joint == "padding") for v in values):
        raise FancyError(f"{', '.join(single)} are {values}. Give whole numbers, and no rate of 0.")
    return values


def _ints(out: Decomposer, values: Any) -> str:
    return out.constant(values, np.int64)


def _upfirdn(out: Decomposer, x: str, taps: str, channels: int) -> str:
    """`x` is [N, C, H, W]. ConvTranspose gives every sum in which a value of it takes part."""
    given, sizes = dict(out.given), out.sizes(1)
    if out.rank(0) != 4 or len(sizes) not in (1, 2) or 0 in sizes or out.opset < 10:
        raise FancyError("It needs an x of rank 4, a filter of rank 1 or 2, and opset 10 or later.")
    if min(channels, *sizes) < 0:
        raise RankUnknown("Its channels or its filter's size are not known. Add a value_info.")
    ups = _whole_numbers(given, "up", _RATES[:2])[::-1]
    downs = _whole_numbers(given, "down", _RATES[2:])[::-1]
    left, right, top, bottom = _whole_numbers(given, "padding", _PADS)
    height, width = sizes[0], sizes[-1]

    taps = out.emit("Cast", taps, to=TensorProto.FLOAT)
    if len(sizes) == 1:
        taps = out.emit("Mul", out.emit("Reshape", taps, _ints(out, [-1, 1])), taps)
    if given.get("flip") or given.get("flip_filter"):
        for axis, size in enumerate((height, width)):
            taps = out.emit("Gather", taps, _ints(out, range(size)[::-1]), axis=axis)
    taps = out.to_type(out.emit("Mul", taps, out.constant(given.get("gain", 1.0))))
    taps = out.emit("Expand", taps, _ints(out, [channels, 1, height, width]))
    y = out.emit(
        "ConvTranspose", x, taps, group=channels, strides=ups, kernel_shape=[height, width]
    )

    before, after = [top - height + 1, left - width + 1], [bottom - height, right - width]
    pads = [0, 0, *before, 0, 0, *np.add(after, ups).tolist()]
    y = out.emit("Pad", y, pads=pads)
    bounds = ([0, 0], [2**63 - 1] * 2, [2, 3], downs)
    return out.emit("Slice", y, *(_ints(out, values) for values in bounds))


def _tensorflow_upfirdn(out: Decomposer, x: str, k: str) -> list[str]:
    planes = out.emit("Transpose", x, perm=[0, 3, 1, 2])
    y = _upfirdn(out, planes, k, channels=math.prod(out.sizes(0)[3:4]))
    return [out.emit("Transpose", y, perm=[0, 2, 3, 1])]


def _torch_upfirdn(out: Decomposer, x: str, f: str) -> list[str]:
    if all(out.given[name] is None for name in (*_RATES, *_PADS, "up", "down", "padding")):
        raise FancyError("It gives neither its rates nor its padding. Export them as attributes.")
    return [_upfirdn(out, x, f, channels=math.prod(out.sizes(0)[1:2]))]


def _bias_act(out: Decomposer, x: str, b: str = "") -> list[str]:
    given, rank = out.given, out.rank(0)
    act = given["act"]
    name = dict(enumerate(_ACTIVATIONS, 1)).get(act) if isinstance(act, int) else act
    if not isinstance(name, bytes) or name not in _ACTIVATIONS:
        known = b", ".join(_ACTIVATIONS).decode()
        raise FancyError(f"Its act must be one of {known}, or its place in that list, from 1.")
    op_type, usual_gain = _ACTIVATIONS[name]
    alpha, gain = given["alpha"], given["gain"]
    if isinstance(act, int) and (gain is None or (alpha is None and name == b"lrelu")):
        raise FancyError("With act as a number, alpha and gain have no defaults. Export them.")
    if not all(isinstance(value, int | float | None) for value in (alpha, gain)):
        raise FancyError("Its attributes alpha and gain must be single numbers.")
    if given["grad"]:
        raise FancyError("Only its forward mode (grad=0) is supported.")

    x = out.to_fp32(x)
    if b and 0 not in out.sizes(1):
        if not -rank <= given["dim"] < rank or out.rank(1) != 1:
            raise FancyError(f"b must be a vector, and dim one of the {rank} axes of x.")
        x = out.emit(
            "Add", x, out.lay_along(out.emit("Cast", b, to=TensorProto.FLOAT), [given["dim"]], rank)
        )
    slope: dict[str, Any] = (
        {"alpha": 0.2 if alpha is None else float(alpha)} if name == b"lrelu" else {}
    )
    y = out.emit(op_type, x, **slope)
    y = out.emit("Mul", y, x) if name == b"swish" else y
    y = out.emit("Mul", y, out.constant(usual_gain if gain is None else gain))
    if (limit := float(given["clamp"])) >= 0:
        y = out.emit("Clip", y, min=-limit, max=limit)
    return [out.to_type(y)]


_UPFIRDN = dict.fromkeys((*_RATES, *_PADS))
_TORCH = {**dict.fromkeys(("up", "down", "padding")), "flip": 0, "flip_filter": 0, "gain": 1.0}
_BIAS_ACT = {"dim": 1, "act": None, "alpha": None, "gain": None, "clamp": -1.0, "grad": 0}
_OPERATORS = {
    "UpFirDn2D": Fused(_tensorflow_upfirdn, {**_UPFIRDN, "T": None}),
    "upfirdn2d": Fused(_torch_upfirdn, _UPFIRDN | _TORCH),
    "bias_act": Fused(_bias_act, _BIAS_ACT),
}


def custom(node: NodeProto) -> Fused | None:
    """Exporters choose their own domains, so any will do."""
    return _OPERATORS.get(node.op_type)
