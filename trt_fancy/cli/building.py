"""The commands inspect, rewrite and convert."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from trt_fancy.cli import engines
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
from trt_fancy.cli.output import progress_bar, say, say_check, say_notes, show_json, show_table
from trt_fancy_plugins import flavour
from trt_fancy_plugins.errors import MachineError
from trt_fancy_plugins.saved.manifest import files_of

if TYPE_CHECKING:
    from trt_fancy.engine.support import Unsupported
    from trt_fancy.options import Options
    from trt_fancy.rewriting.rewrite import Rewrite, SiteReport

_MAX_ROWS = 16


def _shortened(name: str) -> str:
    return name if len(name) <= 36 else f"...{name[-33:]}"


def _show_sites(sites: "list[SiteReport]") -> None:
    groups = defaultdict(list)
    for site in sites:
        found = " + ".join([site.activation, *site.terms])
        found = f"{site.block}, {found}" if site.block else found
        # Reasons differ in the tensors that they quote, so group by the words before those.
        groups[not site.rewritten, found, site.producer, site.reason.split("'")[0]].append(site)
    ordered = sorted(groups.items(), key=lambda item: (item[0][0], -len(item[1])))
    rows = [
        (
            len(group),
            found,
            producer or "-",
            _shortened(group[0].scope + group[0].name),
            "left" if left else "rewritten",
            group[0].reason,
        )
        for (left, found, producer, _), group in ordered[:_MAX_ROWS]
    ]
    show_table(("sites", "found", "after", "first at", "action", "why"), rows)
    if rest := sum(len(group) for _, group in ordered[_MAX_ROWS:]):
        say(
            f"... and {rest} more site(s) of {len(ordered) - _MAX_ROWS} other kind(s). "
            "--json lists them all."
        )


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


def _show_unsupported(found: "list[Unsupported]") -> None:
    label = flavour().label
    if not found[0].nodes:
        say(f"{label} {found[0]}.", "yellow")
        return
    rows = [(len(u.nodes), u.operator, _shortened(u.nodes[0]), u.step, u.why) for u in found]
    show_table(
        ("nodes", "operator", "first at", "cannot", "why"), rows, f"{label} cannot take these"
    )
    say("Export the model without them, or with equivalents that it supports.", "yellow")


def inspect(model: ModelOrEngine, flags: ModelFlags, json: Json = False) -> None:
    """List a model's sites and the operators that TensorRT lacks. Or describe an engine."""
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
        show_json(result, unsupported=unsupported)
        return
    if unsupported:
        _show_unsupported(unsupported)
    if result.sites:
        _show_sites(result.sites)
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
    """Write a portable ONNX model with plugin nodes."""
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
    _summarise(result, "rewritten")
    say_check(check)
    say(f"Wrote {output}", "green")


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
        Option("--no-timing", help="Keep the plugins without timing them beside plain TensorRT."),
    ] = False,
    path: PathFlag = "auto",
    json: Json = False,
) -> None:
    """Rewrite a model and build its TensorRT engine, and a staged program where that is better."""
    from trt_fancy.conversion.convert import convert
    from trt_fancy.conversion.describe import inspect_engine
    from trt_fancy.doctor import check_one_engine_once
    from trt_fancy.graph.files.filetypes import refuse_overwriting

    for file in files_of(output):
        refuse_overwriting(file, flags.files())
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
    _summarise(done.rewrite, "rewritten")
    say_notes(notes)
    types = ", ".join(f"{count} in {dtype}" for dtype, count in built.layer_types.items()) or "none"
    say(f"{done.manifest.tensorrt}: {built.plugin_layers} plugin layer(s). Float layers: {types}.")
    if choice:
        say(
            f"warning: {choice.message}" if choice.failed else choice.message,
            "yellow" if choice.failed else "bold",
        )
    say_check(done.check)
    engines.say_engine(report, output)
    for file in (output, *(output.with_name(one["file"]) for one in done.manifest.beside.values())):
        say(f"Wrote {file} ({file.stat().st_size / 2**20:.1f} MiB)", "green")
