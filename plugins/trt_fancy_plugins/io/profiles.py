"""Optimisation profiles: the ranges of a model's input shapes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.tensors import shape_text


class ShapeRange(NamedTuple):
    """The min, opt and max shapes of one input."""

    min: Shape
    opt: Shape
    max: Shape

    def __str__(self) -> str:
        return (
            shape_text(self.opt)
            if self.min == self.max
            else f"{shape_text(self.min)} to {shape_text(self.max)}"
        )

    def contains(self, sizes: Sequence[int]) -> bool:
        return len(sizes) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, sizes, self.max, strict=True)
        )

    @classmethod
    def around(cls, ranges: Sequence["ShapeRange"]) -> "ShapeRange":
        """Returns the smallest range that contains all of `ranges`, with the first one's opt."""
        lows, opts, highs = zip(*ranges, strict=True)
        return cls(
            tuple(map(min, zip(*lows, strict=True))),
            opts[0],
            tuple(map(max, zip(*highs, strict=True))),
        )


class Profile(dict[str, ShapeRange]):
    """The range of each input's shape.

    contents: the range of the values of each shape tensor.
    parts: the engine's optimisation profiles, if it has several. This one then spans them all.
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
        """The optimisation profiles as a list, even if there is only one."""
        return self.parts or [self]

    @property
    def batch_limit(self) -> int:
        """The largest batch size, or 0 unless all inputs share one dynamic first axis."""
        ranges = {(shapes.min[:1], shapes.max[:1]) for shapes in self.values()}
        if len(ranges) != 1 or self.parts or self.contents:
            return 0
        ((low, high),) = ranges
        return high[0] if low and low[0] <= 1 < high[0] else 0

    def covers(self, other: "Profile") -> bool:
        """Whether this admits every shape that `other` does. Both must be single profiles."""
        return all(
            name in inner and bounds.contains(inner[name].min) and bounds.contains(inner[name].max)
            for outer, inner in ((self, other), (self.contents, other.contents))
            for name, bounds in outer.items()
        )

    def at_opt(self) -> "Profile":
        """Returns the profile with every input fixed at its opt shape."""
        shapes, contents = (
            {name: ShapeRange(*[bounds.opt] * 3) for name, bounds in side.items()}
            for side in (self, self.contents)
        )
        return Profile(shapes, contents)
