"""The choices that shape a rewritten model, shared by every step that makes one."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from onnx import ModelProto

from trt_fancy.graph.dtypes import PRECISIONS, Precision
from trt_fancy.inputs.dimensions import Dims, profile_for
from trt_fancy.inputs.interface import Feeds
from trt_fancy.inputs.shapes import Profile, ShapeRange, Shapes, model_inputs, spell
from trt_fancy_plugins.errors import FancyError

SiteMode = Literal["auto", "all", "none"]


@dataclass(frozen=True)
class Options:
    """How to rewrite a model. Patterns are shell-style.

    Args:
        precision: "fp32", "fp16" or "bf16".
        sites: Which sites become plugins: "auto" (those that gain), "all" or "none".
        shapes: For each dynamic input, one shape or (min, opt, max). Other inputs take the sizes
            of the dimensions that they share by name. For an input whose values decide a shape,
            give those values.
        include: Patterns over activation and node names, for sites to rewrite as well.
        exclude: The same, for sites to leave.
        keep_fp32: Patterns over node and output names, or runs "FIRST..LAST", to keep in FP32.
            `compare` also takes "auto"; for the other steps, call `find_keep_fp32` first.
        cast_io: Float inputs and outputs take the chosen precision too.
        tf32: Allow TF32 in FP32 layers.
        tuned: The outputs of the sites to rewrite, from `tune`. It takes the place of `sites`.
        dims: For a dimension's name, one size or (min, opt, max), in every input that has it.
        profiles: For several optimisation profiles, what each adds to `shapes` and `dims`, by
            the names of inputs and of dimensions.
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
    dims: Dims = field(default_factory=dict)
    profiles: Sequence[Mapping[str, Any]] = ()

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise FancyError(f"precision must be one of {', '.join(PRECISIONS)}.")
        if self.sites not in ("auto", "all", "none"):
            raise FancyError("sites must be auto, all or none. For tuned sites, call tune().")
        for name in ("include", "exclude", "keep_fp32"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))

    @property
    def gives_shapes(self) -> bool:
        """Whether anything is said of the inputs' sizes."""
        return bool(self.shapes or self.dims or self.profiles)

    def profile(self, model: ModelProto, complete: bool = True) -> Profile:
        """The ranges of a model's inputs.

        Args:
            model: The ONNX model.
            complete: A dynamic input whose sizes are not all given is an error, and not left out.
        """
        return profile_for(model, self.shapes, self.dims, self.profiles, complete)

    @property
    def searches(self) -> bool:
        """Whether the nodes to keep in FP32 have yet to be found."""
        return "auto" in self.keep_fp32

    def without_search(self) -> "Options":
        """The same, but keeping in FP32 only the nodes that are named."""
        return replace(self, keep_fp32=tuple(p for p in self.keep_fp32 if p != "auto"))


def with_shapes_of(options: Options, model: ModelProto, batches: Sequence[Feeds]) -> Options:
    """Gives each dynamic input that has no shape the range that the batches span."""
    inputs, spanned = model_inputs(model), {}
    known = options.profile(model, complete=False) if batches else Profile()
    expected = "; ".join(f"{n!r}: {i.dtype} {spell(i.shape or ())}" for n, i in inputs.items())
    for batch in batches:
        if odd := [name for name in {**batch, **inputs} if (name in batch) != (name in inputs)]:
            problem = "There is no input {!r}" if odd[0] in batch else "Input {!r} is missing"
            raise FancyError(f"{problem.format(odd[0])}. The model expects {expected}.")
    for name, info in inputs.items():
        seen = [batch[name].shape for batch in batches]
        # The data overrules sizes that are only borrowed from another input.
        is_open = name not in known or not all(map(known[name].holds, seen))
        is_given = name in options.shapes or (name in known and (options.dims or options.profiles))
        if seen and is_open and not is_given and info.count is None:
            if len({len(shape) for shape in seen}) > 1:
                raise FancyError(
                    f"The batches give {name!r} different ranks. The model expects {expected}."
                )
            spanned[name] = ShapeRange.around([ShapeRange(*[shape] * 3) for shape in seen])
    return replace(options, shapes={**options.shapes, **spanned}) if spanned else options
