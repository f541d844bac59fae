"""Proves that a model keeps the rows of a batch apart, at several sizes of its inputs."""

import random
from collections import ChainMap
from collections.abc import Iterator

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph
from trt_fancy.graph.shapes.propagator import Premises
from trt_fancy.inputs.shapes import model_inputs
from trt_fancy.rows.follower import DoesNotRun, Follower, Unproven
from trt_fancy.rows.values import Rows, Tangled, Value
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.profiles import Profile, ShapeRange

_NODES_VISITED, _MOST_BATCHES = 4000, 16
"""Batches of 2, 3 and the most rows are always tried, and other sizes up to this much work."""


def _other_sizes(model: ModelProto, profile: Profile) -> Iterator[tuple[list[Shape], bool]]:
    """The inputs' sizes besides the batch: at opt, min and max, and then at odd ones in between.

    With each comes whether it is an odd one, at which the model need not run.
    """
    infos, seen = model_inputs(model), list[list[Shape]]()

    def between(name: str, axis: int, turn: int) -> int:
        low, usual, high = (sizes[axis] for sizes in profile[name])
        label = (infos[name].shape or ())[axis : axis + 1]
        # Dimensions of one name stay equal, and so do nameless ones in one place.
        drawn = random.Random(f"{label}{axis * (label in ((), (None,)))}{turn}").randint(low, high)
        return max([min(usual + 1, high), max(high - 1, low), drawn, drawn][turn], min(high, 1))

    def at(span: ShapeRange, point: int) -> Shape:
        """An empty tensor shows nothing of where its rows lie."""
        return tuple(size or min(top, 1) for size, top in zip(span[point], span.max, strict=True))[
            1:
        ]

    given = [[at(span, point) for span in profile.values()] for point in (1, 0, 2)]
    odd = [
        [
            tuple(between(name, axis, turn) for axis in range(1, len(span.min)))
            for name, span in profile.items()
        ]
        for turn in range(4)
    ]
    for index, sizes in enumerate([*given, *odd]):
        if sizes not in seen:
            seen.append(sizes)
            yield sizes, index >= len(given)


def _why_not_proven(model: ModelProto, profile: Profile) -> str:
    root, limit = Graph(walk.copy_of(model) if model.functions else model), profile.batch_limit
    Inliner(root, lambda node: True)
    counts = list(dict.fromkeys([1, 2, min(3, limit), limit, *range(4, min(limit, _MOST_BATCHES))]))
    follower = Follower(counts := counts[: max(_NODES_VISITED // max(len(root.nodes), 1), 4)])
    for sizes, follower.may_fail in _other_sizes(model, profile):
        batches = (dict(zip(profile, ((n, *rest) for rest in sizes), strict=True)) for n in counts)
        runs = [root.propagator(Premises(s, is_strict=True, operators=None)) for s in batches]
        given = {name: Value(name, runs, Rows(0, 1), is_live=True) for name in profile}
        try:
            results = follower.results(root, runs, ChainMap(given))
        except DoesNotRun:
            continue
        for output, result in zip(model.graph.output, results, strict=True):
            if isinstance(result.kind, Tangled):
                raise Unproven(result.kind.by)
            if not isinstance(result.kind, Rows) or result.kind.axis or result.shapes[0][0] != 1:
                return f"output {output.name!r} does not have one row for each row of the inputs"
    return ""


def why_not_batched(model: ModelProto, profile: Profile) -> str:
    """The reason, or "" if each output row is sure to be what its input row gives alone."""
    if profile.parts or profile.contents:
        return "it has several profiles, or an input whose values decide a shape"
    if not profile.batch_limit:
        return "the inputs do not share a first dimension that starts at 1"
    names = {info.shape[0] for info in model_inputs(model).values() if info.shape}
    if len(names - {None}) > 1:  # as in queries and documents
        return "the inputs' first dimensions have different names"
    try:
        return _why_not_proven(model, profile)
    except Unproven as reason:
        return str(reason)
    except (FancyError, RecursionError) as error:
        return f"its shapes could not be worked out ({error})"
