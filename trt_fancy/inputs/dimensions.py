"""Dimensions by name: one size serves every input that shares the name."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.shapes.inference import PLACEHOLDERS, info_of
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import TensorInfo, shape_text

Dims = Mapping[str, int | Sequence[int]]
"""For each dimension's name, one size or (min, opt, max)."""
Sizes = tuple[int, ...]
"""One dimension's min, opt and max."""
Place = tuple[str, int]
"""An input, and one of its axes."""


def named_places(model: ModelProto) -> dict[str, list[Place]]:
    """The inputs and axes that each dimension's name stands for, placeholders aside."""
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
    shapes = [info_of(value.type).shape or () for value in walk.required_inputs(model.graph)]
    return {name for name in PLACEHOLDERS if sum(name in shape for shape in shapes) > 1} | {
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


def _sum_named(name: str, sizes: Mapping[str, Sizes]) -> str | None:
    """What a name such as "past + 1" comes to. Exporters get these wrong, so it is only advice."""
    terms = [term.strip() for term in name.split("+")]
    if len(terms) < 2 or not all(term in sizes or term.isdecimal() for term in terms):
        return None
    points = zip(*(sizes.get(term) or (int(term),) * 3 for term in terms), strict=True)
    totals = [str(sum(point)) for point in points]
    return ",".join(totals if len(set(totals)) > 1 else totals[:1])


def missing_flags(
    name: str, info: TensorInfo, names: Mapping[int, str], given: Mapping[str, Sizes]
) -> list[str]:
    """The flags to suggest for those dimensions of an input that have no size yet."""
    known = {axis: given[dim] for axis, dim in names.items() if dim in given}
    sizes = (-1, 3, -1, -1) if info.shape is None else info.sizes
    guesses = {
        axis: 1 if axis == 0 else 224 if len(sizes) == 4 else 128
        for axis, size in enumerate(sizes)
        if size < 0 and axis not in known
    }
    if known and guesses.keys() <= names.keys():
        flags = (f"{names[a]}={_sum_named(names[a], given) or size}" for a, size in guesses.items())
        return [f"--dim {shlex.quote(flag)}" for flag in flags]
    shapes = [
        shape_text(
            known[axis][point] if axis in known else guesses.get(axis, size)
            for axis, size in enumerate(sizes)
        )
        for point in range(3)
    ]
    written = ",".join(shapes if len(set(shapes)) > 1 else shapes[:1])
    return [f"--shape {shlex.quote(f'{name}:{written}')}"]
