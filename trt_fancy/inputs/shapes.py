"""Input shapes, and the optimisation profiles that hold their ranges."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.inference import TensorInfo
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape

_MAX_DIM = 2**31 - 1
HOW_TO_WRITE = "Write NAME:1x3x224x224, or NAME:MIN,OPT,MAX for a range."


class ShapeRange(NamedTuple):
    """The least shape, the one to optimise for, and the greatest."""

    min: Shape
    opt: Shape
    max: Shape

    def __str__(self) -> str:
        return (
            spell(self.opt) if self.min == self.max else f"{spell(self.min)} to {spell(self.max)}"
        )

    def holds(self, sizes: Sequence[int]) -> bool:
        return len(sizes) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, sizes, self.max, strict=True)
        )

    @classmethod
    def around(cls, ranges: Sequence["ShapeRange"]) -> "ShapeRange":
        """The smallest that holds them all, with the first one's opt."""
        lows, opts, highs = zip(*ranges, strict=True)
        return cls(
            tuple(map(min, zip(*lows, strict=True))),
            opts[0],
            tuple(map(max, zip(*highs, strict=True))),
        )


class Profile(dict[str, ShapeRange]):
    """The range of each input's shape.

    contents: for inputs whose values decide a shape, the range of those values.
    parts: if an engine has several optimisation profiles, those. This one then spans them all.
    """

    def __init__(
        self,
        shapes: Mapping[str, ShapeRange] | None = None,
        contents: Mapping[str, ShapeRange] | None = None,
        parts: Sequence["Profile"] = (),
    ) -> None:
        super().__init__(shapes or {})
        self.contents, self.parts = dict(contents or {}), list(parts)

    @classmethod
    def around(cls, parts: Sequence["Profile"]) -> "Profile":
        def spanned(sides: Sequence[Mapping[str, ShapeRange]]) -> dict[str, ShapeRange]:
            shared = [name for name in sides[0] if all(name in side for side in sides)]
            return {name: ShapeRange.around([side[name] for side in sides]) for name in shared}

        if len(parts) == 1:
            return parts[0]
        return cls(spanned(parts), spanned([part.contents for part in parts]), parts)

    @property
    def each(self) -> list["Profile"]:
        """The optimisation profiles, be there one or several."""
        return self.parts or [self]

    def covers(self, other: "Profile") -> bool:
        """Whether it holds all that `other` does. Both are single profiles of the same inputs."""
        return all(
            name in inner and own.holds(inner[name].min) and own.holds(inner[name].max)
            for outer, inner in ((self, other), (self.contents, other.contents))
            for name, own in outer.items()
        )

    def at_opt(self) -> "Profile":
        """With nothing left to vary."""
        shapes, contents = (
            {name: ShapeRange(*[own.opt] * 3) for name, own in side.items()}
            for side in (self, self.contents)
        )
        return Profile(shapes, contents)


Shapes = Mapping[str, Sequence[int] | Sequence[Sequence[int]]]
"""For each input, one shape or (min, opt, max). For one whose values decide a shape, those."""


def spell(shape: Iterable[object]) -> str:
    sizes = ["?" if size in (None, -1) else str(size) for size in shape]
    return (" x " if any(size[:1].isalpha() for size in sizes) else "x").join(sizes) or "[]"


def model_inputs(model: ModelProto) -> dict[str, TensorInfo]:
    return {value.name: TensorInfo.of(value.type) for value in walk.required_inputs(model.graph)}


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
        **{v.name: TensorInfo.of(v.type) for v in model.graph.output if v.HasField("type")},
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
