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
    """How to rewrite a model. Patterns are shell-style.

    Args:
        precision: "fp32", "fp16" or "bf16".
        sites: Which sites become plugins: "auto" (those that gain), "all" or "none".
        shapes: For each dynamic input, one shape or (min, opt, max).
        include: Patterns over activation and node names, for sites to rewrite as well.
        exclude: The same, for sites to leave.
        keep_fp32: Patterns over node and output names, or runs "FIRST..LAST", to keep in FP32.
            `compare` also takes "auto"; for the other steps, call `find_keep_fp32` first.
        cast_io: Float inputs and outputs take the chosen precision too.
        tf32: Allow TF32 in FP32 layers.
        tuned: The outputs of the sites to rewrite, from `tune`. It takes the place of `sites`.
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

    @property
    def searches(self) -> bool:
        """Whether the nodes to keep in FP32 have yet to be found."""
        return "auto" in self.keep_fp32

    def without_search(self) -> "Options":
        """The same, but keeping in FP32 only the nodes that are named."""
        return replace(self, keep_fp32=tuple(p for p in self.keep_fp32 if p != "auto"))


def with_shapes_of(options: Options, model: ModelProto, batches: Sequence[Feeds]) -> Options:
    """Gives each dynamic input that has no shape the range that the batches span."""
    inputs, shapes = model_inputs(model), dict(options.shapes)
    expected = "; ".join(f"{n!r}: {i.dtype} {spell(i.shape or ())}" for n, i in inputs.items())
    for batch in batches:
        if odd := [name for name in {**batch, **inputs} if (name in batch) != (name in inputs)]:
            problem = "There is no input {!r}" if odd[0] in batch else "Input {!r} is missing"
            raise FancyError(f"{problem.format(odd[0])}. The model expects {expected}.")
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
