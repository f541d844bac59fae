"""run, compare, bench and doctor."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from trt_fancy.cli.flags import (
    ExecutionPath,
    Inputs,
    Json,
    Model,
    ModelFlags,
    ModelOrEngine,
    PathFlag,
    Seed,
)
from trt_fancy.cli.output import say, say_notes, show_json, show_table
from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError, MachineError

_MAX_SITE_ROWS = 24


def run(
    model: ModelOrEngine,
    flags: ModelFlags,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="OUT.npz", help="Save the outputs.")
    ] = None,
    seed: Seed = 0,
    path: PathFlag = ExecutionPath.auto,
    json: Json = False,
) -> None:
    """Run an engine, or an ONNX model, on the GPU."""
    from trt_fancy import feeds
    from trt_fancy.execution.load import load
    from trt_fancy.filetypes import is_engine, refuse_overwriting
    from trt_fancy.graph.io import load_model
    from trt_fancy.shapes import model_inputs, spell

    if output:
        refuse_overwriting(output, [model, *(inputs or ())])
    options, batches, limits = flags.options(), [], {}
    if not is_engine(model):
        graph = load_model(model)
        batches = feeds.read_feeds(inputs or (), list(model_inputs(graph)))
        options = flags.options_for(model, feeds.with_shapes_of(options, graph, batches))
        limits = feeds.index_limits(graph)
    with load(model, options, path.value) as runner:
        batches = batches or feeds.read_feeds(inputs or (), list(runner.interface.inputs))
        notes = [
            *runner.notes,
            *([] if batches else [f"No --inputs were given, so they are random (seed {seed})."]),
        ]
        results: dict[str, Any] = {}
        for index, batch in enumerate(
            batches or [feeds.random_feeds(runner.interface, seed, limits)]
        ):
            arrays, converted = runner.interface.conform(batch)
            notes += [note for note in converted if note not in notes]
            prefix = f"{index}/" if len(batches) > 1 else ""
            results |= {prefix + name: array for name, array in runner.infer(arrays).items()}
    if output:
        feeds.save_arrays(output, results)
    if json:
        outputs = {name: {"dtype": a.dtype.name, "shape": a.shape} for name, a in results.items()}
        show_json(path=runner.path, outputs=outputs, notes=notes, output=output)
        return
    rows = [
        (
            name,
            a.dtype.name,
            spell(a.shape),
            *(f"{float(f(a)):.5g}" if a.size else "-" for f in (type(a).min, type(a).max)),
        )
        for name, a in results.items()
    ]
    show_table(("output", "type", "shape", "min", "max"), rows, f"Path: {runner.path}")
    say_notes(notes)
    if output:
        say(f"Wrote {output}", "green")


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


def compare(
    model: Model,
    flags: ModelFlags,
    engine: Annotated[
        Path | None, Option(help="Check this engine instead of building one.")
    ] = None,
    inputs: Inputs = None,
    batches: Annotated[
        int, Option(min=1, max=10_000, help="Random batches, at opt, min and max shapes in turn.")
    ] = 3,
    seed: Seed = 0,
    atol: Annotated[
        list[str] | None, Option(metavar="[OUTPUT:]X", help="Absolute tolerance.")
    ] = None,
    rtol: Annotated[
        list[str] | None, Option(metavar="[OUTPUT:]X", help="Relative tolerance.")
    ] = None,
    per_site: Annotated[
        bool, Option("--per-site", help="Check each plugin, and find where the error grows.")
    ] = False,
    cpu: Annotated[
        bool, Option("--cpu", help="Check the rewritten model in ONNX Runtime, even with a GPU.")
    ] = False,
    path: PathFlag = ExecutionPath.auto,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write a self-contained report.")
    ] = None,
    save_outputs: Annotated[
        Path | None, Option(metavar="FILE", help="Save all outputs for Polygraphy.")
    ] = None,
    json: Json = False,
) -> None:
    """Compare with the original model in ONNX Runtime. Exits with 1 on a mismatch."""
    from trt_fancy import feeds
    from trt_fancy.comparison import rows
    from trt_fancy.comparison.compare import compare
    from trt_fancy.comparison.page import render_page
    from trt_fancy.filetypes import refuse_overwriting
    from trt_fancy.graph.io import data_files, load_model
    from trt_fancy.shapes import model_inputs

    options, graph = flags.options(), load_model(model)
    if html and save_outputs and html.resolve() == save_outputs.resolve():
        raise FancyError("--html and --save-outputs name the same file. Give each its own.")
    for target in filter(None, (html, save_outputs)):
        refuse_overwriting(
            target, [model, *data_files(graph), *filter(None, [engine]), *(inputs or ())]
        )
    given = feeds.read_feeds(inputs or (), list(model_inputs(graph)))
    result = compare(
        graph,
        flags.options_for(model, feeds.with_shapes_of(options, graph, given)),
        engine=engine,
        inputs=given,
        batches=batches,
        seed=seed,
        atol=_tolerances(atol),
        rtol=_tolerances(rtol),
        per_site=per_site,
        path=path.value,
        cpu=cpu,
    )
    if html:
        files.write_file(html, render_page(result, model.name).encode(errors="replace"))
    if save_outputs:
        result.save_results(save_outputs)
    if json:
        show_json(result)
    else:
        say(rows.summary(result))
        for output in result.outputs:
            show_table(rows.OUTPUT_HEADER, rows.output_rows(output), f"Output {output.name}")
        if result.sites:
            centre = next(
                (i for i, site in enumerate(result.sites) if site.name == result.suspect), 0
            )
            start = max(0, centre - _MAX_SITE_ROWS // 2)
            shown = result.sites[start : start + _MAX_SITE_ROWS]
            show_table(
                rows.SITE_HEADER,
                map(rows.site_row, shown),
                f"Sites {start + 1} to {start + len(shown)} of {len(result.sites)}",
            )
        say_notes(result.notes)
        say_notes(result.warnings, "warning", "yellow")
        say_notes(result.findings, "finding", "red")
        caveat = ", but see the warning" * bool(result.warnings)
        say(*((f"PASSED{caveat}", "bold green") if result.passed else ("FAILED", "bold red")))
    if not result.passed:
        raise typer.Exit(1)


def bench(
    model: Model,
    flags: ModelFlags,
    repeats: Annotated[int, Option(min=10, max=1_000_000, help="Timed runs of each.")] = 200,
    per_site: Annotated[bool, Option("--per-site", help="Also time each plugin alone.")] = False,
    path: PathFlag = ExecutionPath.auto,
    json: Json = False,
) -> None:
    """Time a model with our plugins beside plain TensorRT."""
    from trt_fancy.shapes import spell
    from trt_fancy.timing.bench import bench

    result = bench(model, flags.options_for(model), repeats, per_site, path.value)
    if json:
        show_json(result)
        return
    sides = {
        "plain TensorRT": result.plain,
        f"ours ({result.path}, {result.plugin_nodes} plugins)": result.ours,
    }
    show_table(
        ("", "median ms", "p99 ms", "samples/s"),
        [
            (name, f"{t.median_ms:.3f}", f"{t.p99_ms:.3f}", f"{t.samples_per_second:,.0f}")
            for name, t in sides.items()
        ],
        f"{result.gpu}, {result.tensorrt}, {result.precision.upper()}",
    )
    if slowest := sorted(result.sites, key=lambda site: -site.microseconds)[:_MAX_SITE_ROWS]:
        total = sum(site.microseconds for site in result.sites)
        show_table(
            ("site", "activation", "shape", "format", "us", "GB/s"),
            [
                (
                    s.name,
                    s.activation,
                    spell(s.shape),
                    s.format,
                    f"{s.microseconds:.1f}",
                    f"{s.gigabytes_per_second:,.0f}",
                )
                for s in slowest
            ],
            f"The slowest {len(slowest)} of {len(result.sites)} plugins, which take {total:,.0f} "
            "us in all",
        )
    say_notes(result.notes)
    say(f"Speed ratio {result.speedup:.2f}. {result.verdict}", "bold")


def doctor(json: Json = False) -> None:
    """Report what this machine has and can run. Exits with 3 if plugins cannot run on it."""
    from trt_fancy.doctor import diagnose

    checks = diagnose()
    usable = any(check.ok for check in checks if check.name.endswith("path"))
    if json:
        show_json(ok=usable, checks=checks)
    else:
        show_table(
            ("", "", "detail, or the fix"),
            [(c.name, "ok" if c.ok else "no", c.detail) for c in checks],
        )
    if not usable:
        raise typer.Exit(MachineError.exit_code)
