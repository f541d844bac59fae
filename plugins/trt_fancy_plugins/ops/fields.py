"""An operator as plugin fields: the same names and values in ONNX attributes and inside engines."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.ops.catalogue import PLUGINS
from trt_fancy_plugins.ops.operator import Operator, Value

NAMESPACE = "trt_fancy"
PLUGIN_VERSION = "1"
FORMAT = 1

_DESCRIPTIONS = {int: "a whole number", float: "a number", str: "text", list: "whole numbers"}


def field_kinds(plugin: str) -> dict[str, type]:
    """Every field that the plugin of that name may carry."""
    return {"format": int, **PLUGINS[plugin].field_kinds()}


def encode(op: Operator) -> dict[str, Value]:
    return {"format": FORMAT, **op.to_fields()}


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


def decode(plugin: str, fields: Mapping[str, Any]) -> Operator:
    version = _convert("format", int, fields.get("format", FORMAT))
    if version != FORMAT:
        raise FancyError(
            f"Its fields are in format {version}, and this trt-fancy reads format {FORMAT}. "
            "Upgrade trt-fancy, or convert the original model again."
        )
    kinds = field_kinds(plugin)
    values = {name: _convert(name, kinds.get(name, float), raw) for name, raw in fields.items()}
    values.pop("format", None)
    return PLUGINS[plugin].from_fields(values)
