"""The shapes that a user gives, checked against a model's inputs."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.shapes.inference import info_of
from trt_fancy.inputs.dimensions import Dims, Place, Sizes, missing_flags, named_places, sizes_at
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.profiles import Profile, ShapeRange
from trt_fancy_plugins.io.tensors import TensorInfo, shape_text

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
            shapes = found | {name: shape for name, shape in shapes.items() if name != pattern}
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
                f"Input {name!r} has rank {len(expected)} ({shape_text(expected)}), but the shape "
                f"{shape_text(shape)} has rank {len(shape)}. {HOW_TO_WRITE}"
            )
        if any(fixed not in (-1, size) for fixed, size in zip(expected, shape, strict=True)):
            raise FancyError(
                f"Input {name!r} is {shape_text(declared.shape or ())} in the model, which "
                f"{shape_text(shape)} does not fit. Only its dynamic dimensions can be chosen."
            )
        if not all(0 <= size <= _MAX_DIM for size in shape):
            raise FancyError(f"The dimensions of {name!r} must be between 0 and {_MAX_DIM}.")
    if not all(low <= mid <= high for low, mid, high in zip(*shapes, strict=True)):
        raise FancyError(
            f"The shapes of {name!r} are {', '.join(map(shape_text, shapes))}, but each "
            "dimension needs min <= opt <= max. Give them in that order."
        )
    return ShapeRange(*shapes)


def _checked_sizes(name: str, given: Any, places: Mapping[str, list[Place]]) -> Sizes:
    if name not in places:
        known = f"It has {', '.join(map(repr, places))}" if places else "It names none"
        raise FancyError(
            f"The model has no input dimension that {name!r} stands for. {known}. "
            "Give any other with --shape."
        )
    listed = [given] if hasattr(given, "__index__") else given
    if not isinstance(listed, Sequence) or len(listed) not in (1, 3):
        raise FancyError(f"The dimension {name!r} takes one size, or three: min, opt, max.")
    ranges = [n if isinstance(n, Sequence) else (n,) for n in [*listed] * 3][:3]
    return tuple(shape[0] for shape in checked_range(name, ranges, TensorInfo("", (None,))))


def _given_ranges(inputs: Mapping[str, TensorInfo], shapes: Shapes) -> Profile:
    """The ranges of the inputs that `shapes` names, and of those whose shape is fixed."""
    profile = Profile(contents=shapes.contents if isinstance(shapes, Profile) else None)
    for name, given in shapes.items():
        if (info := inputs.get(name)) is None:
            known = ", ".join(f"{n!r} ({shape_text(i.shape or ())})" for n, i in inputs.items())
            raise FancyError(f"The model has no input {name!r}. Its inputs: {known}.")
        may_be_values = info.dtype in ("int32", "int64") and info.rank in (0, 1)
        span = checked_range(name, given, TensorInfo() if may_be_values else info)
        # As in trtexec, what stands for the shape of a vector of integers may be its values.
        if may_be_values and len(span.opt) == info.count and set(span) != {info.sizes}:
            profile.contents[name] = span
        else:
            profile[name] = checked_range(name, given, info)
    profile.update(
        {n: ShapeRange(*[i.sizes] * 3) for n, i in inputs.items() if i.count is not None}
    )
    return profile


def _single_profile(model: ModelProto, shapes: Shapes, dims: Dims, complete: bool) -> Profile:
    """An input that `shapes` leaves out takes the sizes of its dimensions by their names."""
    inputs, places = model_inputs(model), named_places(model)
    given = _given_ranges(inputs, shapes)
    implied = {name: set(sizes_at(given, axes).values()) for name, axes in places.items()}
    sizes = {name: next(iter(seen)) for name, seen in implied.items() if len(seen) == 1}
    sizes |= {name: _checked_sizes(name, size, places) for name, size in dims.items()}
    for name in dims:
        if all(at in given for at, _ in places[name]) and implied[name] != {sizes[name]}:
            raise FancyError(
                f"The dimension {name!r} is given other sizes by the shapes of all its inputs. "
                "Leave out one or the other."
            )
    missing: dict[str, list[str]] = {}
    for name, info in inputs.items():
        if name not in given:
            names = {axis: str(dim) for axis, dim in enumerate(info.shape or ()) if dim in places}
            axes = [sizes.get(names.get(i, ""), (size,) * 3) for i, size in enumerate(info.sizes)]
            if info.shape is None or (-1, -1, -1) in axes:
                missing[name] = missing_flags(name, info, names, sizes)
            else:
                given[name] = ShapeRange(*zip(*axes, strict=True))
    if missing and complete:
        flags = " ".join(dict.fromkeys(flag for needed in missing.values() for flag in needed))
        raise FancyError(
            f"The shape of {', '.join(map(repr, missing))} is dynamic. Add, with your own sizes: "
            f"{flags} (or MIN,OPT,MAX after the name, for a range)."
        )
    parts = shapes.parts if isinstance(shapes, Profile) else ()
    return Profile({name: given[name] for name in inputs if name in given}, given.contents, parts)


def resolve_profile(
    model: ModelProto,
    shapes: Shapes | None,
    complete: bool = True,
    dims: Dims | None = None,
    profiles: Sequence[Mapping[str, Any]] = (),
) -> Profile:
    """A range for each input. With `complete`, a dynamic input without one is an error.

    Each of `profiles` adds to `shapes` and `dims` or overrules them, by name.
    """
    inputs, places, dims = model_inputs(model), named_places(model), dims or {}
    shapes = without_wildcards(shapes or {}, inputs)
    parts = [] if profiles else [_single_profile(model, shapes, dims, complete)]
    for given in (without_wildcards(written, inputs) for written in profiles):
        of_inputs = {name: shape for name, shape in given.items() if name in inputs}
        of_dims: Any = {name: size for name, size in given.items() if name not in inputs}
        shared = {n: dims[n] for n in dims if all(at not in given for at, _ in places.get(n, ()))}
        parts.append(_single_profile(model, {**shapes, **of_inputs}, shared | of_dims, complete))
    outputs = {v.name: info_of(v.type) for v in model.graph.output if v.HasField("type")}
    for name, info in (inputs | outputs).items() if complete else ():
        if info.dtype in ("", "object"):
            raise FancyError(
                f"{name!r} is not a tensor of numbers, and TensorRT takes no others. "
                "Export the model without it."
            )
    if len({frozenset(part.contents) for part in parts}) > 1:
        raise FancyError("Give the values of an input in every profile, or in none.")
    return Profile.around(parts)


def usual_shapes(profile: Profile) -> dict[str, Shape]:
    return {name: shapes.opt for name, shapes in profile.items()}
