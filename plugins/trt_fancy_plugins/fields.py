"""An Op as plugin fields: the same names and values in ONNX attributes and inside engines."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.op import SCALARS, Op
from trt_fancy_plugins.registry import activations

NAMESPACE = "trt_fancy"
PLUGIN_VERSION = "1"
FORMAT = 1

ACTIVATION = "FancyActivation"
BIAS_ACT = "FusedBiasAct"
BATCH_NORM = "FancyBatchNorm"
GRADIENT = "FusedBiasActGrad"
PLUGIN_NAMES = (ACTIVATION, BIAS_ACT, BATCH_NORM, GRADIENT)

Value = str | int | float | list[int]

_KINDS: dict[str, type] = {
    "format": int,
    "activation": str,
    "operands": str,
    "tensor_params": str,
    "axes": list,
    "order": int,
    "saved": str,
    **dict.fromkeys(SCALARS, float),
}
_DESCRIPTIONS = {int: "a whole number", float: "a number", str: "text", list: "whole numbers"}


def field_kinds() -> dict[str, type]:
    """Every field that a plugin may carry."""
    return _KINDS | {name: float for row in activations().values() for name in row.params}


def encode(op: Op) -> dict[str, Value]:
    """The fields of `op`. Activation parameters are always written; other defaults are not."""
    fields: dict[str, Value] = {"format": FORMAT, "activation": op.activation, **op.params}
    for name, kind in _KINDS.items():
        if name not in fields and (value := getattr(op, name)) != getattr(Op, name):
            fields[name] = ",".join(value) if kind is str and name != "saved" else kind(value)
    return fields


def _convert(name: str, kind: type, raw: Any) -> Any:
    """Accepts what ONNX and TensorRT make of a value: NUL-ended bytes, arrays, ints for floats."""
    if isinstance(raw, np.ndarray) and raw.dtype.itemsize == 1:
        raw = raw.tobytes()
    if isinstance(raw, bytes):
        raw = raw.rstrip(b"\0").decode(errors="replace")
    if isinstance(raw, str):
        if kind is str:
            return raw
    elif kind is not str:
        numbers = np.asarray(raw).ravel()
        if numbers.dtype.kind in ("iuf" if kind is float else "iu"):
            if kind is list:
                return tuple(numbers.tolist())
            if numbers.size == 1:
                return kind(numbers[0])
    raise FancyError(f"Field {name!r} must be {_DESCRIPTIONS[kind]}.")


def decode(fields: Mapping[str, Any]) -> Op:
    version = _convert("format", int, fields.get("format", FORMAT))
    if version != FORMAT:
        raise FancyError(
            f"Its fields are in format {version}, and this trt-fancy reads format {FORMAT}. "
            "Upgrade trt-fancy, or convert the original model again."
        )
    values = {name: _convert(name, _KINDS.get(name, float), raw) for name, raw in fields.items()}
    values.pop("format", None)
    for name in values.keys() & {"operands", "tensor_params"}:
        values[name] = tuple(filter(None, values[name].split(",")))
    params = {name: values.pop(name) for name in list(values) if name not in _KINDS}
    return Op(params=params, **values)
