"""The command compare."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from trt_fancy.cli.flags import (
    InputsFlag,
    Json,
    Model,
    ModelFlags,
    PathFlag,
    Seed,
    Texts,
    search_progress,
)
from trt_fancy.cli.output import say, say_notes, show_json, show_table
from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.saved.manifest import manifest_path

if TYPE_CHECKING:
    from trt_fancy.comparison.report import Comparison

_MAX_SITE_ROWS = 24


def _by_output(help: str) -> Any:
    return Option(metavar="[OUTPUT:]X", help=help, rich_help_panel="Tolerance")


def _tolerances(values: list[str] | None) -> dict[str, float]:
    parsed = {}
    for value in values or ():
        name, _, number = value.rpartition(":")
        try:
            parsed[name] = float(number)
        except ValueError as error:
            raise FancyError(
                f"Cannot read the tolerance {value!r}. Write 1e-3, or OUTPUT:1e-3."
            ) from error
    return parsed


def _show(result: "Comparison") -> None:
    from trt_fancy.comparison import tables

    say(tables.summary(result))
    for output in result.outputs:
        show_table(
            tables.output_header(result), tables.output_rows(output), f"Output {output.name}"
        )
    if result.sites:
        centre = next((i for i, site in enumerate(result.sites) if site.name == result.suspect), 0)
        start = max(0, centre - _MAX_SITE_ROWS // 2)
        shown = result.sites[start : start + _MAX_SITE_ROWS]
        title = f"Sites {start + 1} to {start + len(shown)} of {len(result.sites)}"
        show_table(tables.SITE_HEADER, map(tables.site_row, shown), title)
    say_notes(result.notes)
    say_notes(result.warnings, "warning", "yellow")
    say_notes(tables.search_lines(result), "search", "")
    say_notes(result.findings, "finding", "red")
    if not result.passed:
        say("FAILED", "bold red")
    else:
        say("PASSED, but see the warning" if result.warnings else "PASSED", "bold green")


def compare(
    model: Model,
    flags: ModelFlags,
    engine: Annotated[
        Path | None, Option(help="Check this engine instead of building one.")
    ] = None,
    inputs: InputsFlag = None,
    batches: Annotated[
        int, Option(min=1, max=10_000, help="Random batches, at opt, min and max shapes in turn.")
    ] = 3,
    seed: Seed = 0,
    atol: Annotated[Texts, _by_output("Absolute tolerance.")] = None,
    rtol: Annotated[Texts, _by_output("Relative tolerance.")] = None,
    min_cosine: Annotated[Texts, _by_output("Accept by cosine similarity.")] = None,
    min_top1: Annotated[
        Texts, _by_output("Accept by the share of rows with the same top class.")
    ] = None,
    min_share: Annotated[
        Texts, _by_output("Accept by the share of elements within tolerance.")
    ] = None,
    per_site: Annotated[
        bool, Option("--per-site", help="Check and list every plugin, on every batch.")
    ] = False,
    cpu: Annotated[
        bool, Option("--cpu", help="Check the rewritten model in ONNX Runtime, even with a GPU.")
    ] = False,
    trace_seconds: Annotated[
        float, Option(min=0, help="For about how long to follow a failure back to its cause.")
    ] = 120,
    path: PathFlag = "auto",
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write a self-contained report.")
    ] = None,
    save_outputs: Annotated[
        Path | None, Option(metavar="FILE", help="Save all outputs for Polygraphy.")
    ] = None,
    save_window: Annotated[
        Path | None,
        Option(metavar="FILE.onnx", help="Save the nodes that TensorRT miscompiles, if any."),
    ] = None,
    json: Json = False,
) -> None:
    """Compare with the original model in ONNX Runtime. Exits with 1 on a mismatch."""
    from trt_fancy.comparison.compare import compare
    from trt_fancy.comparison.page import render_page
    from trt_fancy.graph.files.filetypes import refuse_overwriting
    from trt_fancy.graph.files.io import data_files, load_model
    from trt_fancy.inputs import feeds
    from trt_fancy.options import with_shapes_of

    options, graph = flags.options(), load_model(model)
    windows = [save_window, Path(f"{save_window}.npz")] if save_window else []
    targets = [target for target in (html, save_outputs, *windows) if target]
    if len({target.resolve() for target in targets}) < len(targets):
        raise FancyError(
            "Two of --html, --save-outputs and --save-window name the same file. Give each its own."
        )
    read = [model, *data_files(graph), *flags.files()]
    read += [engine, manifest_path(engine)] if engine else []
    for target in targets:
        refuse_overwriting(target, read)
    given = feeds.read_model_feeds(inputs or (), graph)
    options = flags.tuned(model, with_shapes_of(options, graph, given))
    with search_progress(options.searches) as progress:
        result = compare(
            graph,
            options,
            engine=engine,
            inputs=given,
            batches=batches,
            seed=seed,
            atol=_tolerances(atol),
            rtol=_tolerances(rtol),
            min_cosine=_tolerances(min_cosine),
            min_top1=_tolerances(min_top1),
            min_share=_tolerances(min_share),
            per_site=per_site,
            path=path,
            cpu=cpu,
            progress=progress,
            trace_seconds=trace_seconds,
        )
    if html:
        page = render_page(result, model.name, shlex.join(["trt-fancy", *sys.argv[1:]]))
        files.write_file(html, page.encode(errors="replace"))
    if save_outputs:
        result.save_results(save_outputs)
    if save_window and result.miscompiled:
        result.save_window(save_window)
        result.notes.append(f"Wrote {save_window}, and its inputs to {windows[1]}.")
    elif save_window:
        result.notes.append(f"No miscompiled nodes were found, so {save_window} was not written.")
    (show_json if json else _show)(result)
    if not result.passed:
        raise typer.Exit(1)
