"""Seeded random inputs. A server uses these, so nothing here may import onnx."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trt_fancy_plugins.io.interface import Feeds, Inputs, Interface
from trt_fancy_plugins.io.tensors import is_float, numpy_type

_FEW = 4
_VOICE = re.compile("speaker|spk|style|voice", re.IGNORECASE)


def _profile_at(interface: Interface, at: str) -> Inputs:
    """The first profile for "opt", and otherwise the one that reaches the furthest that way."""

    def size(inputs: Inputs) -> int:
        return sum(math.prod(getattr(spec.values or spec.shapes, at)) for spec in inputs.values())

    profiles = interface.profiles or [interface.inputs]
    return profiles[0] if at == "opt" else (min if at == "min" else max)(profiles, key=size)


def _settings(inputs: Inputs) -> set[str]:
    """The scalars and short vectors beside a larger input, such as a speed or a temperature."""
    largest = {name: spec.shapes.max for name, spec in inputs.items()}
    few = {name for name, shape in largest.items() if len(shape) <= 1 and math.prod(shape) <= _FEW}
    return few if len(few) < len(inputs) else set()


def random_feeds(
    interface: Interface, seed: int = 0, limits: Mapping[str, int] | None = None, at: str = "opt"
) -> Feeds:
    """Draws normal floats, indices within their tables, and masks that pad the end of some rows.

    An input that is named as a length gets the full length. A float setting lies between 0.5
    and 1, since a model may make no sense at zero or below. Beside tokens, an input that is named
    as a voice has a length of about 1, as such embeddings do.
    """
    rng = np.random.default_rng(seed)
    inputs = _profile_at(interface, at)
    shapes = {name: getattr(spec.shapes, at) for name, spec in inputs.items()}
    longest = min((shape[-1] for shape in shapes.values() if len(shape) > 1), default=1)
    feeds, settings = {}, _settings(inputs)
    has_tokens = any(spec.dtype in ("int32", "int64") for spec in inputs.values())
    for name, spec in inputs.items():
        shape = shapes[name]
        value: Any
        if spec.values:
            value = np.reshape(getattr(spec.values, at), shape)
        elif "mask" in name.lower() and shape:
            value = np.arange(shape[-1]) < rng.integers(
                (shape[-1] + 1) // 2, shape[-1] + 1, (*shape[:-1], 1)
            )
        elif is_float(spec.dtype) and name in settings:
            value = rng.uniform(0.5, 1, shape)
        elif is_float(spec.dtype):
            value = rng.standard_normal(shape, np.float32)
            if has_tokens and shape and _VOICE.search(name):
                value /= math.sqrt(max(shape[-1], 1))
        elif "length" in name.lower():
            value = np.full(shape, longest)
        else:
            value = rng.integers(
                0, (limits or {}).get(name, 256 if spec.dtype == "uint8" else 2), shape
            )
        feeds[name] = np.asarray(value).astype(numpy_type(spec.dtype))
    return feeds


@dataclass(frozen=True)
class SeededData:
    """Random inputs, but with the user's own settings, such as a voice or a speed.

    Those are the floats of a fixed shape beside inputs whose shapes vary. Where the data decides
    a length, random ones would give lengths and values that the user never sees.

    Args:
        limits: The number of rows in the table that each integer input looks up.
        given: A batch of the user's, or none.
    """

    limits: Mapping[str, int] = field(default_factory=dict)
    given: Feeds = field(default_factory=dict)

    def draw(self, interface: Interface, seed: int = 0, end: str = "opt") -> Feeds:
        feeds, inputs = random_feeds(interface, seed, self.limits, end), interface.inputs
        fixed = {name for name, spec in inputs.items() if spec.shapes.min == spec.shapes.max}
        names = fixed & self.given.keys() if fixed != inputs.keys() else ()
        settings = {name: self.given[name] for name in names if is_float(inputs[name].dtype)}
        return interface.conform(feeds | settings)[0]
