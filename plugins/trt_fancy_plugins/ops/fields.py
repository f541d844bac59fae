"""Converts operators to and from plugin fields, which ONNX attributes and engines both store."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas import embedded, registry
from trt_fancy_plugins.ops.catalogue import PLUGINS
from trt_fancy_plugins.ops.operator import BaseOperator, Value

NAMESPACE = "trt_fancy"
PLUGIN_VERSION = "1"
FORMAT = 1
OWN_ACTIVATIONS = "_activations"
"""The field that declares the user's activations which an operator names, if it names any."""

_DESCRIPTIONS = {int: "a whole number", float: "a number", str: "text", list: "whole numbers"}


def field_kinds(plugin: str) -> dict[str, type]:
    """Returns the type of every field that the plugin of that name may have."""
    return {"format": int, OWN_ACTIVATIONS: str, **PLUGINS[plugin].field_kinds()}


def encode(op: BaseOperator) -> dict[str, Value]:
    values, table = {"format": FORMAT, **op.to_fields()}, registry.activations()
    named = [table[value] for value in values.values() if isinstance(value, str) and value in table]
    if custom := [activation for activation in named if not registry.is_built_in(activation)]:
        # TensorRT's parser drops the parameters of an activation that is not known yet.
        numbers = {name: values[name] for f in custom for name in f.params if name in values}
        values[OWN_ACTIVATIONS] = json.dumps({"rows": embedded.write(custom), "values": numbers})
    return values


def _add_embedded(text: str) -> dict[str, float]:
    """Adds the activations that a node declares, and returns the values of their parameters."""
    try:
        data = json.loads(text)
        embedded.add(data["rows"])
        return {name: float(np.float32(value)) for name, value in data["values"].items()}
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        SyntaxError,
        RecursionError,
        MemoryError,
        OverflowError,
    ) as error:
        raise FancyError(
            f"The activation that it declares is damaged ({str(error)[:200]}). "
            "Convert the original model again."
        ) from error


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


def decode(plugin: str, fields: Mapping[str, Any]) -> BaseOperator:
    version = _convert("format", int, fields.get("format", FORMAT))
    if version != FORMAT:
        raise FancyError(
            f"Its fields are in format {version}, and this trt-fancy reads format {FORMAT}. "
            "Upgrade trt-fancy, or convert the original model again."
        )
    if OWN_ACTIVATIONS in fields:
        fields = {
            **_add_embedded(_convert(OWN_ACTIVATIONS, str, fields[OWN_ACTIVATIONS])),
            **fields,
        }
    kinds = field_kinds(plugin)
    names = (name for name in fields if name not in ("format", OWN_ACTIVATIONS))
    values = {name: _convert(name, kinds.get(name, float), fields[name]) for name in names}
    return PLUGINS[plugin].from_fields(values)
