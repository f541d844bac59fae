"""The shapes that a user gives, checked against a model's inputs."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.shapes.inference import info_of
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.profiles import Profile, ShapeRange
from trt_fancy_plugins.io.tensors import TensorInfo, spell

_MAX_DIM = 2**31 - 1
HOW_TO_WRITE = "Write NAME:1x3x224x224, or NAME:MIN,OPT,MAX for a range."


Shapes = Mapping[str, Sequence[int] | Sequence[Sequence[int]]]
"""For each input, one shape or (min, opt, max). For one whose values decide a shape, those."""


def model_inputs(model: ModelProto) -> dict[str, TensorInfo]:
    return {value.name: info_of(value.type) for value in walk.required_inputs(model.graph)}


def without_wildcards(shapes: Shapes, inputs: Collection[str]) -> Shapes:
    """As in trtexec, `*` stands for any text. An input's own name wins, then the first pattern.

    A pattern that fits no input stays, to be refused like any unknown name.
    """
    for pattern in [name for name in shapes if "*" in name and name not in inputs]:
        fits = re.compile(".*".join(map(re.escape, pattern.split("*")))).fullmatch
        if found := dict.fromkeys(filter(fits, inputs), shapes[pattern]):
            shapes = found | {name: own for name, own in shapes.items() if name != pattern}
    return shapes


def checked_range(
    name: str, given: Sequence[int] | Sequence[Sequence[int]], declared: TensorInfo
) -> ShapeRange:
    try:
        is_range = len(given) == 3 and not hasattr(given[0], "__index__")
        listed: Any = given if is_range else [given] * 3
        shapes = [tuple(map(int, shape)) for shape in listed]
    except (TypeError, ValueError) as error:
        raise FancyError(
            f"The shape of {name!r} must be a tuple, or three: min, opt, max."
        ) from error
    for shape in shapes:
        expected = (-1,) * len(shapes[0]) if declared.shape is None else declared.sizes
        if len(shape) != len(expected):
            raise FancyError(
                f"Input {name!r} has rank {len(expected)} ({spell(expected)}), but the shape "
                f"{spell(shape)} has rank {len(shape)}. {HOW_TO_WRITE}"
            )
        if any(fixed not in (-1, size) for fixed, size in zip(expected, shape, strict=True)):
            raise FancyError(
                f"Input {name!r} is {spell(declared.shape or ())} in the model, which "
                f"{spell(shape)} does not fit. Only its dynamic dimensions can be chosen."
            )
        if not all(0 <= size <= _MAX_DIM for size in shape):
            raise FancyError(f"The dimensions of {name!r} must be between 0 and {_MAX_DIM}.")
    if not all(low <= mid <= high for low, mid, high in zip(*shapes, strict=True)):
        raise FancyError(
            f"The shapes of {name!r} are {', '.join(map(spell, shapes))}, but each dimension needs "
            "min <= opt <= max. Give them in that order."
        )
    return ShapeRange(*shapes)


def resolve_profile(model: ModelProto, shapes: Shapes | None, complete: bool = True) -> Profile:
    """A range for each input. With `complete`, a dynamic input without one is an error."""
    inputs = model_inputs(model)
    ends = {
        **inputs,
        **{v.name: info_of(v.type) for v in model.graph.output if v.HasField("type")},
    }
    for name, info in ends.items() if complete else ():
        if info.dtype in ("", "object"):
            raise FancyError(
                f"{name!r} is not a tensor of numbers, and TensorRT takes no others. "
                "Export the model without it."
            )
    for name in shapes or {}:
        if name not in inputs:
            known = ", ".join(f"{n!r} ({spell(i.shape or ())})" for n, i in inputs.items())
            raise FancyError(f"The model has no input {name!r}. Its inputs: {known}.")
    profile, contents = {}, dict(shapes.contents if isinstance(shapes, Profile) else {})
    for name, given in (shapes or {}).items():
        may_be_values = inputs[name].dtype in ("int32", "int64") and inputs[name].rank in (0, 1)
        own = checked_range(name, given, TensorInfo() if may_be_values else inputs[name])
        # As in trtexec, what stands for the shape of a vector of integers may be its values.
        if (
            may_be_values
            and len(own.opt) == inputs[name].count
            and set(own) != {inputs[name].sizes}
        ):
            contents[name] = own
        else:
            profile[name] = checked_range(name, given, inputs[name])
    missing = {
        name: info for name, info in inputs.items() if name not in profile and info.count is None
    }
    if missing and complete:
        raise FancyError(f"The shape of {', '.join(map(repr, missing))} is dynamic. Give it.")
    ranges = {
        name: profile.get(name) or ShapeRange(*[info.sizes] * 3)
        for name, info in inputs.items()
        if name not in missing
    }
    return Profile(ranges, contents, shapes.parts if isinstance(shapes, Profile) else ())


def usual_shapes(profile: Profile) -> dict[str, Shape]:
    return {name: shapes.opt for name, shapes in profile.items()}
