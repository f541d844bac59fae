"""The commands run and doctor."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from trt_fancy.cli.builder import BuildFlags
from trt_fancy.cli.flags import InputsFlag, Json, ModelOrEngine, NoCheck, PathFlag, Seed
from trt_fancy.cli.output import say, say_notes, show_json, show_table
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.io.interface import Feeds
from trt_fancy_plugins.io.tensors import shape_text
from trt_fancy_plugins.saved.manifest import files_of


def run(
    model: ModelOrEngine,
    flags: BuildFlags,
    inputs: InputsFlag = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="OUT.npz", help="Save the outputs.")
    ] = None,
    seed: Seed = 0,
    path: PathFlag = "auto",
    cpu: Annotated[
        bool, Option("--cpu", help="Run the rewritten ONNX model in ONNX Runtime, with no GPU.")
    ] = False,
    no_check: NoCheck = False,
    json: Json = False,
) -> None:
    """Run an engine, or an ONNX model, on the GPU."""
    from trt_fancy.conversion.load import load
    from trt_fancy.execution.load import load_on_cpu
    from trt_fancy.graph.files.filetypes import is_engine, refuse_overwriting
    from trt_fancy.graph.files.io import data_files, load_model
    from trt_fancy.inputs import feeds
    from trt_fancy.inputs.seeded import random_feeds

    if cpu and is_engine(model):
        raise FancyError(f"{model} is an engine, which needs a GPU. Give the ONNX model.")
    if cpu and path != "auto":
        raise FancyError("--path chooses how the GPU runs the model. Leave out --path or --cpu.")
    options, limits = flags.options(), {}
    batches: list[Feeds] = []
    graph = None if is_engine(model) else load_model(model)
    if output:
        beside = data_files(graph) if graph else files_of(model)
        refuse_overwriting(output, [model, *beside, *flags.files()])
    if graph:
        options, batches = flags.with_inputs(model, options)
        limits = feeds.index_limits(graph)
    with (
        load_on_cpu(model, options)
        if cpu
        else load(model, options, path, inputs=batches, check=not no_check) as runner
    ):
        batches = batches or feeds.read_feeds(inputs or (), list(runner.interface.inputs))
        notes = [
            *runner.notes,
            *([] if batches else [f"No --inputs were given, so they are random (seed {seed})."]),
        ]
        results: dict[str, Any] = {}
        for index, batch in enumerate(batches or [random_feeds(runner.interface, seed, limits)]):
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
            shape_text(a.shape),
            *(f"{float(f(a)):.5g}" if a.size else "-" for f in (type(a).min, type(a).max)),
        )
        for name, a in results.items()
    ]
    show_table(("output", "type", "shape", "min", "max"), rows, f"Path: {runner.path}")
    say_notes(notes)
    if output:
        say(f"Wrote {output}", "green")


def doctor(json: Json = False) -> None:
    """Report what this machine has and can run. Exits with 3 if plugins cannot run on it."""
    from trt_fancy.doctor import diagnose

    checks = diagnose()
    usable = any(check.ok for check in checks if check.name.endswith("path"))
    if json:
        show_json(ok=usable, checks=checks)
    else:
        show_table(
            ("check", "result", "detail, or the fix"),
            [(c.name, "ok" if c.ok else "no", c.detail) for c in checks],
        )
    if not usable:
        raise typer.Exit(MachineError.exit_code)
