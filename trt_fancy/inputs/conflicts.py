"""Shapes that give one named dimension two sizes.

Some exporters reuse a name for dimensions that have nothing to do with each other, so only a run
can tell whether such shapes are a mistake.
"""

import logging
from collections.abc import Mapping, Sequence

import onnxruntime
from onnx import ModelProto

from trt_fancy.graph.files.io import handed_over
from trt_fancy.inputs.dimensions import Place, sizes_at
from trt_fancy.inputs.feeds import index_limits
from trt_fancy.inputs.seeded import random_feeds
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.interface import Input, Interface
from trt_fancy_plugins.io.profiles import Profile, ShapeRange

_log = logging.getLogger(__name__)
_Places = Mapping[str, Sequence[Place]]


def _runs(model: ModelProto, shapes: Mapping[str, Shape], profile: Profile) -> bool:
    inputs = {
        name: Input(info.dtype, ShapeRange(*[shapes[name]] * 3), profile.contents.get(name))
        for name, info in model_inputs(model).items()
    }
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        with handed_over(model) as handle:
            session = onnxruntime.InferenceSession(handle, options, ["CPUExecutionProvider"])
            session.run(None, random_feeds(Interface(inputs, {}), limits=index_limits(model)))
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        _log.info("The model does not run at %s: %s", dict(shapes), error)
        return False
    return True


def _agreeing(shapes: Mapping[str, Shape], sizes: Mapping[Place, int]) -> dict[str, Shape]:
    """The same shapes, with each of the axes in `sizes` as large as the largest of them."""
    return {
        name: tuple(
            max(sizes.values()) if (name, axis) in sizes else size
            for axis, size in enumerate(shape)
        )
        for name, shape in shapes.items()
    }


def _conflict_notes(model: ModelProto, profile: Profile, places: _Places) -> list[str]:
    named = {name: sizes_at(profile, axes) for name, axes in places.items()}
    notes: dict[str, str] = {}
    for point in range(3):  # the smallest shapes are the quickest to run
        shapes = agreeing = {name: ranges[point] for name, ranges in profile.items()}
        said = []
        for name, ranges in named.items():
            if len(set((sizes := {at: span[point] for at, span in ranges.items()}).values())) > 1:
                agreeing = _agreeing(agreeing, sizes)
                uses = " and ".join(f"{size} in {at!r}" for (at, _), size in sizes.items())
                said.append((name, f"The dimension {name!r} is {uses}"))
        if not said:
            continue
        name, conflict = said[0]
        is_complete = profile.keys() == model_inputs(model).keys()
        if is_complete and not _runs(model, shapes, profile) and _runs(model, agreeing, profile):
            raise FancyError(
                f"{conflict}, and the model cannot run at those shapes. Give one shape and let "
                f"the others follow, or use --dim {name}=MIN,OPT,MAX."
            )
        for name, text in said:
            note = f"Warning: {text[0].lower()}{text[1:]}, so those are built as unrelated."
            notes.setdefault(name, note)
        if point:  # the min shapes may run only because a size of 1 broadcasts
            break
    return list(notes.values())


def check_conflicts(model: ModelProto, profile: Profile, places: _Places) -> list[str]:
    """Raises FancyError for a conflict that keeps `model` from running. Others give notes.

    `places` says where each name stood, since `model` has lost those that conflict.
    """
    notes = (note for part in profile.each for note in _conflict_notes(model, part, places))
    return list(dict.fromkeys(notes))
