"""The commands inspect, rewrite and convert."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from trt_fancy.cli import engines, sites
from trt_fancy.cli.builder import BuildFlags
from trt_fancy.cli.flags import (
    InputsFlag,
    Json,
    Model,
    ModelFlags,
    ModelOrEngine,
    NoCheck,
    PathFlag,
)
from trt_fancy.cli.output import progress_bar, say, say_check, say_notes, show_json
from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.saved.manifest import files_of, manifest_path

if TYPE_CHECKING:
    from trt_fancy.conversion.convert import Conversion
    from trt_fancy.engine.support import Unsupported
    from trt_fancy.options import Options
    from trt_fancy.rewriting.rewrite import Rewrite


def _summarise(result: "Rewrite", verb: str) -> None:
    done = sum(site.rewritten for site in result.sites)
    say(
        f"{len(result.sites)} site(s) found, {done} {verb}; {result.plugin_nodes} plugin node(s), "
        f"{result.precision.upper()}."
    )
    for reason, names in result.kept_fp32.items():
        listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
        say_notes([f"Kept {len(names)} node(s) in FP32 ({reason}): {listed}"])
    say_notes(result.notes)


def _unsupported(result: "Rewrite", options: "Options") -> "list[Unsupported] | None":
    """Lists the operators that TensorRT lacks. None, with a note, if there is no TensorRT."""
    from trt_fancy.engine.support import unsupported
    from trt_fancy.rewriting.rewrite import as_built

    try:
        profile = options.profile(result.model, complete=False)
        return unsupported(as_built(result).model, profile)
    except MachineError as error:
        result.notes.append(f"Whether TensorRT takes every operator was not checked. {error}")
        return None


def inspect(model: ModelOrEngine, flags: ModelFlags, json: Json = False) -> None:
    """Say whether a model builds, what it may gain, and where. Or describe an engine."""
    from trt_fancy.graph.files.filetypes import is_engine
    from trt_fancy.rewriting.rewrite import rewrite

    if is_engine(model):
        engines.refuse_build_flags(model, flags)
        flags.options()  # loads the user's activations
        engines.show_engine(model, json)
        return
    options, _ = flags.with_inputs(model)
    result = rewrite(model, options)
    unsupported = _unsupported(result, options)
    if json:
        show_json(result, unsupported=unsupported, expected_speedup=result.expected_speedup)
        return
    sites.show_support(unsupported)
    sites.say_gain(result, options)
    sites.show_sites(result.sites)
    _summarise(result, "to be rewritten")


def rewrite(
    model: Model,
    output: Annotated[
        Path, Option("-o", "--output", metavar="OUT.onnx", help="The file to write.")
    ],
    flags: ModelFlags,
    inputs: Annotated[
        list[Path] | None,
        Option("--inputs", metavar="FILE", help="Real data, on which the CPU checks the result."),
    ] = None,
    no_check: NoCheck = False,
    json: Json = False,
) -> None:
    """Write the rewritten model as portable ONNX, and build nothing."""
    from trt_fancy.engine.guarding import rewrite_file
    from trt_fancy.graph.files.filetypes import refuse_overwriting

    refuse_overwriting(output, flags.files())
    (options, given), check = flags.with_inputs(model), None
    if given and not no_check:
        from trt_fancy.checking.checked import checked_rewrite
        from trt_fancy.graph.files.io import load_model

        outcome = checked_rewrite(load_model(model), options, given)
        options, check = outcome.options, outcome.check
    result = rewrite_file(model, output, options)
    if json:
        show_json(result, output=output, check=check)
        return
    sites.show_replaced(result.sites)
    _summarise(result, "rewritten")
    say_check(check)
    say(f"Wrote {output}", "green")


def _save_tuning(file: Path, model: Path, options: "Options", done: "Conversion") -> list[str]:
    """The engine is written already, so what goes wrong is returned as a note."""
    from trt_fancy.conversion.tuning import tuning_of
    from trt_fancy.graph.files.io import load_model

    if done.check and done.check.repair:
        return [f"Warning: {file} was not written. Convert again with the flags of the repair."]
    try:
        tuning_of(load_model(model), options, done.choice).save(file)
    except FancyError as error:
        return [f"Warning: {file} was not written. {error}"]
    return []


def convert(
    model: Model,
    output: Annotated[
        Path, Option("-o", "--output", metavar="OUT.engine", help="The file to write.")
    ],
    flags: BuildFlags,
    inputs: InputsFlag = None,
    no_check: NoCheck = False,
    no_timing: Annotated[
        bool,
        Option("--no-timing", help="Choose sites by the cost model, and time nothing."),
    ] = False,
    path: PathFlag = "auto",
    json: Json = False,
) -> None:
    """Fuse a model's slow blocks, build its TensorRT engine, and check the result."""
    from trt_fancy.conversion.convert import convert
    from trt_fancy.conversion.describe import inspect_engine
    from trt_fancy.doctor import check_one_engine_once
    from trt_fancy.graph.files.filetypes import refuse_overwriting
    from trt_fancy_plugins.gpu import driver

    for file in files_of(output):
        refuse_overwriting(file, flags.files())
    # `auto` makes the same choice as a tuning would, so the engines are built and timed only once.
    is_saved, tuning = flags.tuning and flags.tuning.exists(), flags.tuning
    if measures := flags.sites == "tuned" and not (is_saved or no_timing or driver.why_no_gpu()):
        flags = replace(flags, sites="auto", tuning=None)
    options, given = flags.with_inputs(model)
    with progress_bar("Building") as progress:
        done = convert(
            model,
            output,
            options,
            progress,
            not no_timing,
            path,
            inputs=given,
            check=not no_check,
        )
    built, choice, report = done.built, done.choice, inspect_engine(output)
    has_run = choice and choice.speedup
    notes = list(
        filter(None, [check_one_engine_once() if built.plugin_layers and not has_run else None])
    )
    if measures and tuning:
        notes += _save_tuning(tuning, model, options, done)
    if done.manifest.tf32_override:
        notes.append(
            "Other programs must set NVIDIA_TF32_OVERRIDE=0 to load this engine. "
            "--tf32 avoids that."
        )
    if json:
        facts = {
            "plugin_layers": built.plugin_layers,
            "layer_types": built.layer_types,
            "bytes": len(built.plan),
        }
        notes[:0] = done.rewrite.notes
        show_json(
            done.rewrite,
            facts | engines.facts(report),
            done.manifest.interface.to_json(),
            tensorrt=done.manifest.tensorrt,
            choice=choice,
            check=done.check,
            output=output,
            program=done.program,
            notes=notes,
        )
        return
    sites.show_replaced(done.rewrite.sites)
    _summarise(done.rewrite, "rewritten")
    say_notes(notes)
    types = ", ".join(f"{count} in {dtype}" for dtype, count in built.layer_types.items()) or "none"
    say(f"{done.manifest.tensorrt}: {built.plugin_layers} plugin layer(s). Float layers: {types}.")
    if choice and choice.figures:
        say(choice.figures, "bold")
    if choice:
        say(
            f"warning: {choice.message}" if choice.failed else choice.message,
            "yellow" if choice.failed else "bold",
        )
    say_check(done.check)
    engines.say_engine(report, output)
    for file in (output, *(output.with_name(one["file"]) for one in done.manifest.beside.values())):
        say(f"Wrote {file} ({file.stat().st_size / 2**20:.1f} MiB)", "green")
    say(f"Wrote {manifest_path(output)}, which describes it. Keep the files together.", "green")
