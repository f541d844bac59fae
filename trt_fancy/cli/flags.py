"""The flags that several commands share."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Option

from trt_fancy.cli.output import progress_bar, say
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas.registry import load_activations
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import Precision
from trt_fancy_plugins.saved.reading import ExecutionPath

if TYPE_CHECKING:
    from trt_fancy.options import Options

Texts = list[str] | None
"""The values of a flag that may be repeated."""
Model = Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="An ONNX model.")]
ModelOrEngine = Annotated[
    Path, typer.Argument(metavar="ENGINE|MODEL.onnx", help="An engine or an ONNX model.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]
PathFlag = Annotated[
    ExecutionPath,
    Option(
        "--path",
        help="How plugins run: as layers of one engine, or staged between plain engines.",
    ),
]
InputsFlag = Annotated[
    list[Path] | None,
    Option(
        "--inputs",
        metavar="FILE",
        help=".npz, .npy, JSON, or a script with load_data(). Default: random.",
    ),
]
NoCheck = Annotated[
    bool, Option("--no-check", help="Do not check the result against the original, or repair it.")
]
Seed = Annotated[int, Option(min=0, help="For random inputs.")]


def flag(panel: str, name: str, help: str, metavar: str | None = None, *aliases: str) -> Any:
    """Declares an option that `--help` lists under the heading `panel`."""
    return Option(
        name, *aliases, help=help, metavar=metavar, rich_help_panel=panel, show_default=False
    )


_flag = functools.partial(flag, "Model")
_shapes = functools.partial(flag, "Shapes")
_pattern = functools.partial(_flag, metavar="PATTERN")


def _factor(text: str) -> tuple[str, int]:
    pattern, _, number = text.rpartition("=")
    if not (pattern and number.strip().isdecimal()):
        raise FancyError(f"Cannot read --rescale {text!r}. Write a node and a factor: conv_7=128.")
    return pattern, int(number)


@dataclass(frozen=True)
class ModelFlags:
    precision: Annotated[
        Precision | None, _flag("--precision", "The float type to cast to. Default: fp32.")
    ] = None
    fp16: Annotated[bool, _flag("--fp16", "The same as --precision fp16, as in trtexec.")] = False
    sites: Annotated[
        Literal["auto", "all", "none", "tuned"],
        _flag(
            "--sites",
            "Which blocks to replace: those that gain (auto, the default), all, none, "
            "or those that timing on a GPU chose (tuned).",
        ),
    ] = "auto"
    no_python: Annotated[
        bool, _flag("--no-python", "Use no plugins, so that trtexec and C++ load the result.")
    ] = False
    tuning: Annotated[
        Path | None, _flag("--tuning", "Where --sites tuned saves its choice, or finds it.", "FILE")
    ] = None
    shape: Annotated[
        Texts,
        _shapes("--shape", "NAME:1x3x224x224, or NAME:MIN,OPT,MAX.", "NAME:SHAPE", "--shapes"),
    ] = None
    dim: Annotated[
        Texts,
        _shapes("--dim", "A named dimension of all inputs: SIZE, or MIN,OPT,MAX.", "NAME=SIZE"),
    ] = None
    profile: Annotated[
        Texts,
        _shapes(
            "--profile",
            "One of several optimisation profiles, written like --shape and --dim.",
            "SHAPES",
        ),
    ] = None
    min_shapes: Annotated[str | None, _shapes("--minShapes", "As in trtexec.", "SHAPES")] = None
    opt_shapes: Annotated[str | None, _shapes("--optShapes", "As in trtexec.", "SHAPES")] = None
    max_shapes: Annotated[str | None, _shapes("--maxShapes", "As in trtexec.", "SHAPES")] = None
    include: Annotated[
        Texts,
        _pattern("--include", "Also replace the blocks with this activation, plugin or node name."),
    ] = None
    exclude: Annotated[
        Texts, _pattern("--exclude", "Leave the blocks with this activation, plugin or node name.")
    ] = None
    keep_fp32: Annotated[
        Texts,
        _pattern(
            "--keep-fp32",
            "Keep these nodes in FP32: a name, FIRST..LAST, or auto to search with --inputs.",
        ),
    ] = None
    rescale: Annotated[
        Texts,
        _flag(
            "--rescale",
            "Divide these nodes' results by a power of two, up to the norms that follow.",
            "PATTERN=N",
        ),
    ] = None
    unfuse: Annotated[
        Texts, _pattern("--unfuse", "Keep TensorRT from fusing these nodes with their consumers.")
    ] = None
    cast_io: Annotated[
        bool, _flag("--cast-io", "Give float inputs and outputs the precision too.")
    ] = False
    tf32: Annotated[bool, _flag("--tf32", "Allow TF32: faster and less exact than FP32.")] = False
    activations: Annotated[
        Texts, _flag("--activations", "Load your own activations.", "FILE.py")
    ] = None
    inputs: Annotated[
        list[Path] | None, _flag("--inputs", "Real data for --keep-fp32 auto.", "FILE")
    ] = None

    def options(self) -> "Options":
        """Returns the options without the results of searches, which `with_inputs` adds."""
        from trt_fancy.inputs.parsing import parse_dims, parse_shapes
        from trt_fancy.options import Options

        if self.fp16 and self.precision not in (None, "fp16"):
            raise FancyError(f"--fp16 contradicts --precision {self.precision}. Give one of them.")
        if self.tuning and self.sites != "tuned":
            raise FancyError("--tuning goes with --sites tuned. Add that.")
        for source in self.activations or ():
            load_activations(source)
        return Options(
            precision="fp16" if self.fp16 else self.precision or "fp32",
            sites="none" if self.sites == "tuned" else self.sites,
            shapes=parse_shapes(
                self.shape or (), self.min_shapes, self.opt_shapes, self.max_shapes
            ),
            include=tuple(self.include or ()),
            exclude=tuple(self.exclude or ()),
            keep_fp32=tuple(self.keep_fp32 or ()),
            cast_io=self.cast_io,
            tf32=self.tf32,
            dims=parse_dims(self.dim or ()),
            profiles=tuple(parse_shapes([text]) for text in self.profile or ()),
            rescale=dict(map(_factor, self.rescale or ())),
            unfuse=tuple(self.unfuse or ()),
            no_python=self.no_python,
        )

    def files(self) -> list[Path]:
        """Lists the files that the flags name, which no output may replace."""
        named = [value for value in vars(self).values() if isinstance(value, Path)]
        return [*named, *(self.inputs or ())]

    def with_inputs(
        self, model: Path, options: "Options | None" = None
    ) -> "tuple[Options, list[Feeds]]":
        """Returns the complete options, and the batches of --inputs, which also set shapes."""
        from trt_fancy.graph.files.io import load_model
        from trt_fancy.inputs.feeds import read_model_feeds
        from trt_fancy.options import with_shapes_of

        options, given = options or self.options(), []
        if self.inputs:
            graph = load_model(model)
            given = read_model_feeds(self.inputs, graph)
            options = with_shapes_of(options, graph, given)
        options = self.tuned(model, options)
        return self._searched(model, options, given) if options.searches else options, given

    def _searched(self, model: Path, options: "Options", given: list[Feeds]) -> "Options":
        from trt_fancy.comparison.compare import find_keep_fp32
        from trt_fancy.comparison.tables import ON_RANDOM_DATA

        with search_progress(shown=True) as progress:
            found = find_keep_fp32(model, options, inputs=given, progress=progress)
        if not found.passed:
            raise FancyError(f"{found} Run compare with the same flags to see where it goes wrong.")
        say(f"search: {found}", stderr=True)
        if not given:
            say(f"warning: {ON_RANDOM_DATA}", "yellow", stderr=True)
        return replace(options, keep_fp32=tuple(found.keep))

    def tuned(self, model: Path, options: "Options") -> "Options":
        if self.sites != "tuned":
            return options
        from trt_fancy.conversion.tuning import read_tuning, tune
        from trt_fancy.conversion.verdict import TuningTrial

        def report(trial: TuningTrial) -> None:
            verdict = "kept" if trial.kept else "dropped"
            say(
                f"tuning: {trial.sites} site(s) {trial.group}: {trial.speedup:.3f}x, {verdict}",
                "dim",
                stderr=True,
            )

        if self.tuning and self.tuning.exists():
            tuning = read_tuning(self.tuning, model, options.without_search())
        else:
            tuning = tune(model, options.without_search(), report)
            if self.tuning:
                tuning.save(self.tuning)
        return replace(options, tuned=frozenset(tuning.sites))


@contextmanager
def search_progress(shown: bool) -> Iterator[Callable[[int], None] | None]:
    from trt_fancy.comparison.keeping import MAX_TRIALS

    if not shown:
        yield None
        return
    with progress_bar("Searching for the nodes that need FP32") as update:
        yield lambda trials: update("search", trials % MAX_TRIALS, MAX_TRIALS)


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows the fields of a command's `flags` parameter to typer as flags of their own."""
    kind: type[ModelFlags] = inspect.signature(command).parameters["flags"].annotation
    shared = inspect.signature(kind).parameters
    declared = {n: p for n, p in inspect.signature(command).parameters.items() if n != "flags"}

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        flags = kind(**{name: given[name] for name in shared})
        if flags.inputs and "inputs" not in declared and "auto" not in (flags.keep_fp32 or ()):
            raise FancyError("Here, --inputs goes with --keep-fp32 auto. Add that.")
        command(flags=flags, **{name: given[name] for name in declared})

    # A command that reads --inputs itself declares it, and shares the value.
    every = (*declared.values(), *(p for name, p in shared.items() if name not in declared))
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in every]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapper
