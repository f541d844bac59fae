"""Dimensions by name: one size serves every input that shares the name."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.shapes.inference import PLACEHOLDERS
from trt_fancy.inputs.shapes import (
    Shapes,
    checked_range,
    model_inputs,
    resolve_profile,
    without_wildcards,
)
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.profiles import Profile, ShapeRange
from trt_fancy_plugins.io.tensors import TensorInfo, spell

Dims = Mapping[str, int | Sequence[int]]
"""For each dimension's name, one size or (min, opt, max)."""
Sizes = tuple[int, ...]
"""One dimension's min, opt and max."""
Place = tuple[str, int]
"""An input, and one of its axes."""


def named_places(model: ModelProto) -> dict[str, list[Place]]:
    """Where each name stands, unless it is what an exporter calls every dimension."""
    places = defaultdict(list)
    for value in walk.required_inputs(model.graph):
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_param not in PLACEHOLDERS:
                places[dim.dim_param].append((value.name, axis))
    return dict(places)


def sizes_at(profile: Profile, places: Sequence[Place]) -> dict[Place, Sizes]:
    return {
        (name, axis): tuple(shape[axis] for shape in profile[name])
        for name, axis in places
        if name in profile
    }


def misleading_names(model: ModelProto, profile: Profile) -> set[str]:
    """The names that the profile gives several sizes, and placeholders that inputs share."""
    uses = Counter(
        name
        for info in model_inputs(model).values()
        for name in PLACEHOLDERS
        if name in (info.shape or ())
    )
    return {name for name, count in uses.items() if count > 1} | {
        name
        for name, places in named_places(model).items()
        if any(len(set(sizes_at(part, places).values())) > 1 for part in profile.each)
    }


def unname(model: ModelProto, names: Collection[str]) -> None:
    """Takes `names` off all dimensions, so that nothing takes those to be equal."""
    for graph in walk.all_graphs(model.graph) if names else ():
        for value in (*graph.input, *graph.value_info, *graph.output):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_param in names:
                    dim.ClearField("dim_param")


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
    ranges = [own if isinstance(own, Sequence) else (own,) for own in [*listed] * 3][:3]
    return tuple(shape[0] for shape in checked_range(name, ranges, TensorInfo("", (None,))))


def _sum_named(name: str, sizes: Mapping[str, Sizes]) -> str | None:
    """What a name such as "past + 1" comes to. Exporters get these wrong, so it is only advice."""
    terms = [term.strip() for term in name.split("+")]
    if len(terms) < 2 or not all(term in sizes or term.isdecimal() for term in terms):
        return None
    ends = zip(*(sizes.get(term) or (int(term),) * 3 for term in terms), strict=True)
    totals = [str(sum(end)) for end in ends]
    return ",".join(totals if len(set(totals)) > 1 else totals[:1])


def _advice(
    name: str, info: TensorInfo, names: Mapping[int, str], given: Mapping[str, Sizes]
) -> list[str]:
    """Flags for the dimensions of an input that are still open."""
    known = {axis: given[own] for axis, own in names.items() if own in given}
    sizes = (-1, 3, -1, -1) if info.shape is None else info.sizes
    guesses = {
        axis: 1 if axis == 0 else 224 if len(sizes) == 4 else 128
        for axis, size in enumerate(sizes)
        if size < 0 and axis not in known
    }
    if known and guesses.keys() <= names.keys():
        flags = (f"{names[a]}={_sum_named(names[a], given) or size}" for a, size in guesses.items())
        return [f"--dim {shlex.quote(flag)}" for flag in flags]
    ends = [
        spell(
            known[axis][end] if axis in known else guesses.get(axis, size)
            for axis, size in enumerate(sizes)
        )
        for end in range(3)
    ]
    return [
        f"--shape {shlex.quote(name + ':' + ','.join(ends if len(set(ends)) > 1 else ends[:1]))}"
    ]


def _filled(model: ModelProto, shapes: Shapes, dims: Dims, complete: bool) -> Profile:
    given, places = resolve_profile(model, shapes, complete=False), named_places(model)
    implied = {name: set(sizes_at(given, own).values()) for name, own in places.items()}
    sizes = {name: next(iter(own)) for name, own in implied.items() if len(own) == 1}
    sizes |= {name: _checked_sizes(name, own, places) for name, own in dims.items()}
    if ignored := [
        n
        for n in dims
        if len(sizes_at(given, places[n])) == len(places[n]) and implied[n] != {sizes[n]}
    ]:
        raise FancyError(
            f"The dimension {ignored[0]!r} is given other sizes by the shapes of all its inputs. "
            "Leave out one or the other."
        )
    missing: dict[str, list[str]] = {}
    for name, info in model_inputs(model).items():
        if name not in given:
            names = {axis: n for n, own in places.items() for at, axis in own if at == name}
            known = {axis: sizes[n] for axis, n in names.items() if n in sizes}
            axes = [known.get(axis, (size,) * 3) for axis, size in enumerate(info.sizes)]
            if info.shape is None or (-1, -1, -1) in axes:
                missing[name] = _advice(name, info, names, sizes)
            else:
                given[name] = ShapeRange(*zip(*axes, strict=True))
    if missing and complete:
        flags = " ".join(dict.fromkeys(flag for own in missing.values() for flag in own))
        raise FancyError(
            f"The shape of {', '.join(map(repr, missing))} is dynamic. Add, with your own sizes: "
            f"{flags} (or MIN,OPT,MAX after the name, for a range)."
        )
    return resolve_profile(model, given, complete)


def profile_for(
    model: ModelProto,
    shapes: Shapes,
    dims: Dims,
    profiles: Sequence[Mapping[str, Any]],
    complete: bool,
) -> Profile:
    """Each of `profiles` adds to `shapes` and `dims` or overrules them, by name."""
    inputs = model_inputs(model)
    shapes = without_wildcards(shapes, inputs)
    if not profiles:
        return _filled(model, shapes, dims, complete)
    places, parts = named_places(model), []
    for own in (without_wildcards(written, inputs) for written in profiles):
        of_inputs = {name: given for name, given in own.items() if name in inputs}
        of_dims: Any = {name: given for name, given in own.items() if name not in inputs}
        shared = {n: dims[n] for n in dims if all(at not in own for at, _ in places.get(n, ()))}
        parts.append(_filled(model, {**shapes, **of_inputs}, {**shared, **of_dims}, complete))
    if len({frozenset(part.contents) for part in parts}) > 1:
        raise FancyError("Give the values of an input in every profile, or in none.")
    return Profile.around(parts)
