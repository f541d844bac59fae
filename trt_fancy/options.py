"""The choices that shape a rewritten model and its engine, shared by every step."""

import os
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from onnx import ModelProto

from trt_fancy.inputs.dimensions import Dims
from trt_fancy.inputs.shapes import Shapes, model_inputs, resolve_profile, without_wildcards
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.profiles import Profile, ShapeRange
from trt_fancy_plugins.io.tensors import PRECISIONS, Precision, shape_text

SiteMode = Literal["auto", "all", "none"]
Hardware = Literal["ampere+", "same-compute-capability"]
_POWERS_OF_TWO = [2**exponent for exponent in range(1, 31)]


@dataclass(frozen=True)
class Builder:
    """Settings of TensorRT's builder. One that the installed TensorRT lacks is refused by name.

    Args:
        workspace: The most scratch memory that a layer may use, in bytes.
        opt_level: 0 builds the soonest, and 5 the fastest engine. TensorRT's default is 3.
        timing_cache: A file of kernel timings, read if it exists and written after the build.
        architectures: The GPUs that must run the engine, such as 86.
        hardware_compatible: Run on other GPUs than the builder's, at some cost in speed:
            "ampere+" or "same-compute-capability".
        version_compatible: Load in later releases of the same major version of TensorRT.
        hook: Called last with the builder's `IBuilderConfig`, to set anything else.
    """

    workspace: int | None = None
    opt_level: int | None = None
    timing_cache: str | os.PathLike[str] | None = None
    architectures: Sequence[int] = ()
    hardware_compatible: Hardware | None = None
    version_compatible: bool = False
    hook: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        if self.workspace is not None and self.workspace not in range(2**63):
            raise FancyError("The workspace must be a whole number of bytes, from 0 to 2^63.")
        if self.opt_level not in (None, *range(6)):
            raise FancyError("The optimisation level must be 0 to 5.")
        if self.hardware_compatible not in (None, *get_args(Hardware)):
            raise FancyError(f"hardware_compatible must be {' or '.join(get_args(Hardware))}.")


@dataclass(frozen=True)
class Options:
    """How to rewrite a model. Patterns are shell-style.

    Args:
        precision: "fp32", "fp16" or "bf16".
        sites: Which sites are replaced: "auto" (those that gain), "all" or "none".
        shapes: For each dynamic input, one shape or (min, opt, max). Other inputs take the sizes
            of the dimensions that they share by name. For an input whose values decide a shape,
            give those values.
        include: Patterns over activation and node names, for sites to rewrite as well.
        exclude: The same, for sites to leave.
        keep_fp32: Patterns over node and output names, or runs "FIRST..LAST", to keep in FP32.
            `compare` also takes "auto"; for the other steps, call `find_keep_fp32` first.
        cast_io: Float inputs and outputs take the chosen precision too.
        tf32: Allow TF32 in FP32 layers.
        tuned: The replacements to make, from `tune`. It takes the place of `sites`.
        dims: For a dimension's name, one size or (min, opt, max), in every input that has it.
        profiles: For several optimisation profiles, what each adds to `shapes` and `dims`, by
            the names of inputs and of dimensions.
        builder: Settings of TensorRT's builder.
        rescale: For patterns over node and output names, the power of two by which to divide
            those results, up to the norms that follow. It keeps large values within FP16.
        unfuse: Patterns over node and output names, for results that TensorRT must not fuse with
            the nodes that read them.
        no_python: Use only standard operators, so that trtexec and C++ programs can load the
            result. Nodes that would need a plugin are decomposed.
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
    builder: Builder = Builder()
    rescale: Mapping[str, int] = field(default_factory=dict)
    unfuse: Sequence[str] = ()
    no_python: bool = False

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise FancyError(f"precision must be one of {', '.join(PRECISIONS)}.")
        if self.sites not in ("auto", "all", "none"):
            raise FancyError("sites must be auto, all or none. For tuned sites, call tune().")
        if not isinstance(self.rescale, Mapping) or any(
            factor not in _POWERS_OF_TWO for factor in self.rescale.values()
        ):
            raise FancyError("rescale must give each pattern a power of two, from 2 to 2^30.")
        for name in ("include", "exclude", "keep_fp32", "unfuse"):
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
        return resolve_profile(model, self.shapes, complete, self.dims, self.profiles)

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
    named = without_wildcards(options.shapes, inputs)
    known = options.profile(model, complete=False) if batches else Profile()
    expected = "; ".join(f"{n!r}: {i.dtype} {shape_text(i.shape or ())}" for n, i in inputs.items())
    for batch in batches:
        if odd := [name for name in {**batch, **inputs} if (name in batch) != (name in inputs)]:
            problem = "There is no input {!r}" if odd[0] in batch else "Input {!r} is missing"
            raise FancyError(f"{problem.format(odd[0])}. The model expects {expected}.")
    for name, info in inputs.items():
        seen = [batch[name].shape for batch in batches]
        # The data overrules sizes that are only borrowed from another input.
        is_open = name not in known or not all(map(known[name].contains, seen))
        is_given = name in named or (name in known and (options.dims or options.profiles))
        if seen and is_open and not is_given and info.count is None:
            if len(ranks := {len(shape) for shape in seen}) > 1:
                raise FancyError(
                    f"The batches give {name!r} different ranks. The model expects {expected}."
                )
            if info.shape and ranks != {info.rank}:
                raise FancyError(
                    f"Input {name!r} has shape {shape_text(seen[0])}. The model expects {expected}."
                )
            spanned[name] = ShapeRange.around([ShapeRange(*[shape] * 3) for shape in seen])
    return replace(options, shapes={**options.shapes, **spanned}) if spanned else options
