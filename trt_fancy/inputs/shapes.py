"""Input shapes: as people type them, and as optimisation profiles."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.inference import TensorInfo
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape

_MAX_DIM = 2**31 - 1
_NUMBER = r"[0-9]{1,18}"
_DIMS = (
    rf"\[\s*(?:{_NUMBER}(?:\s*[,xX]\s*{_NUMBER})*\s*,?\s*)?\]"  # [1, 3, 8]
    rf"|\(\s*(?:{_NUMBER}(?:\s*,\s*{_NUMBER})*\s*,?\s*)?\)"  # (1, 3, 8)
    rf"|{_NUMBER}(?:\s*[xX\u00d7]\s*{_NUMBER})*"  # 1x3x8
)
# A name ends at the first colon after which only shapes follow, up to the end or the next name.
_ENTRY = re.compile(
    rf"""\s*(?P<name>'[^']+'|"[^"]+"|.+?)\s*[:=]\s*"""
    rf"(?P<shapes>(?:{_DIMS})(?:\s*,\s*(?:{_DIMS}))*)\s*(?:$|,(?=.*[:=]))"
)
_EXAMPLE = "Write NAME:1x3x224x224, or NAME:MIN,OPT,MAX for a range."


class ShapeRange(NamedTuple):
    """The least shape, the one to optimise for, and the greatest."""

    min: Shape
    opt: Shape
    max: Shape

    def __str__(self) -> str:
        return (
            spell(self.opt) if self.min == self.max else f"{spell(self.min)} to {spell(self.max)}"
        )


Profile = dict[str, ShapeRange]
Shapes = Mapping[str, Sequence[int] | Sequence[Sequence[int]]]
"""For each input, one shape or (min, opt, max)."""


def spell(shape: Iterable[object]) -> str:
    return "x".join("?" if size in (None, -1) else str(size) for size in shape) or "[]"


def _entries(text: str) -> Iterable[tuple[str, list[Shape]]]:
    position = 0
    while position == 0 or position < len(text):
        if len(text) > 4096 or not (found := _ENTRY.match(text, position)):
            raise FancyError(f"Cannot read the shape {text[:200]!r}. {_EXAMPLE}")
        name = found["name"]
        name = name[1:-1] if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"" else name
        parts = re.findall(_DIMS, found["shapes"])
        yield name, [tuple(map(int, re.findall(_NUMBER, part))) for part in parts]
        position = found.end()


def parse_shapes(
    specs: Iterable[str] = (),
    smallest: str | None = None,
    usual: str | None = None,
    largest: str | None = None,
) -> Profile:
    """Reads --shape values, and trtexec's --minShapes, --optShapes and --maxShapes."""
    profile: Profile = {}

    def add(name: str, shapes: Sequence[Shape]) -> None:
        if name in profile:
            raise FancyError(f"The shape of {name!r} is given twice. Give it once.")
        if len(shapes) not in (1, 3):
            raise FancyError(f"{name!r} is given {len(shapes)} shapes. {_EXAMPLE}")
        profile[name] = ShapeRange(*(list(shapes) * 3)[:3])

    for spec in specs:
        for name, shapes in _entries(spec):
            add(name, shapes)
    lists = [dict(_entries(text)) if text else {} for text in (smallest, usual, largest)]
    for name in {**lists[0], **lists[1], **lists[2]}:
        if name not in lists[1] and not (name in lists[0] and name in lists[2]):
            raise FancyError(
                f"Give {name!r} in --optShapes, or in both --minShapes and --maxShapes."
            )
        middle = lists[1].get(name) or lists[2][name]
        add(name, [*lists[0].get(name, middle), *middle, *lists[2].get(name, middle)])
    return profile


def model_inputs(model: ModelProto) -> dict[str, TensorInfo]:
    return {value.name: TensorInfo.of(value.type) for value in walk.required_inputs(model.graph)}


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
                f"{spell(shape)} has rank {len(shape)}. {_EXAMPLE}"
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


def _suggestion(name: str, info: TensorInfo) -> str:
    sizes = (-1, 3, -1, -1) if info.shape is None else info.sizes
    guess = [
        size if size >= 0 else 1 if axis == 0 else 224 if len(sizes) == 4 else 128
        for axis, size in enumerate(sizes)
    ]
    return "--shape " + shlex.quote(f"{name}:{spell(guess)}")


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
    profile = {
        name: checked_range(name, given, inputs[name]) for name, given in (shapes or {}).items()
    }
    missing = {
        name: info for name, info in inputs.items() if name not in profile and info.count is None
    }
    if missing and complete:
        flags = " ".join(_suggestion(*item) for item in missing.items())
        raise FancyError(
            f"The shape of {', '.join(map(repr, missing))} is dynamic. Add, with your own sizes: "
            f"{flags} (or NAME:MIN,OPT,MAX for a range)."
        )
    return {
        name: profile.get(name) or ShapeRange(*[info.sizes] * 3)
        for name, info in inputs.items()
        if name not in missing
    }


def usual_shapes(profile: Profile) -> dict[str, Shape]:
    return {name: shapes.opt for name, shapes in profile.items()}
