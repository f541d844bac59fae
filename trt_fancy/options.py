"""The choices that shape a rewritten model, shared by every step that makes one."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Literal

from onnx import ModelProto

from trt_fancy.graph.dtypes import PRECISIONS, Precision
from trt_fancy.inputs.interface import Feeds
from trt_fancy.inputs.shapes import ShapeRange, Shapes, model_inputs, spell
from trt_fancy_plugins.errors import FancyError

SiteMode = Literal["auto", "all", "none"]


@dataclass(frozen=True)
class Options:
    """include, exclude, keep_fp32: shell-style patterns over activation and node names.

    cast_io: float inputs and outputs take the chosen precision too.
    tuned: the outputs of the sites to rewrite, from `tune`. It takes the place of `sites`.
    """

    precision: Precision = "fp32"
    sites: SiteMode = "auto"
    shapes: Shapes = field(default_factory=dict)
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    keep_fp32: Sequence[str] = ()
    cast_io: bool = False
    tf32: bool = False
    tuned: Set[str] | None = None

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise FancyError(f"precision must be one of {', '.join(PRECISIONS)}.")
        if self.sites not in ("auto", "all", "none"):
            raise FancyError("sites must be auto, all or none. For tuned sites, call tune().")
        for name in ("include", "exclude", "keep_fp32"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))


def with_shapes_of(options: Options, model: ModelProto, batches: Sequence[Feeds]) -> Options:
    """Gives each dynamic input that has no shape the range that the batches span."""
    inputs, shapes = model_inputs(model), dict(options.shapes)
    expected = "; ".join(f"{n!r}: {i.dtype} {spell(i.shape or ())}" for n, i in inputs.items())
    for batch in batches:
        if odd := [name for name in {**batch, **inputs} if (name in batch) != (name in inputs)]:
            problem = (
                f"There is no input {odd[0]!r}"
                if odd[0] in batch
                else f"Input {odd[0]!r} is missing"
            )
            raise FancyError(f"{problem}. The model expects {expected}.")
    for name, info in inputs.items():
        seen = [batch[name].shape for batch in batches]
        if seen and name not in shapes and info.count is None:
            if len({len(shape) for shape in seen}) > 1:
                raise FancyError(
                    f"The batches give {name!r} different ranks. The model expects {expected}."
                )
            low, high = (tuple(map(end, zip(*seen, strict=True))) for end in (min, max))
            shapes[name] = ShapeRange(low, seen[0], high)
    return replace(options, shapes=shapes)
