"""inspect, rewrite and convert."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from trt_fancy.cli import engines
from trt_fancy.cli.flags import Json, Model, ModelFlags, ModelOrEngine
from trt_fancy.cli.output import progress_bar, say, say_notes, show_json, show_table

if TYPE_CHECKING:
    from trt_fancy.rewriting.rewrite import Rewrite, SiteReport

_MAX_ROWS = 16


def _shortened(name: str) -> str:
    return name if len(name) <= 36 else f"...{name[-33:]}"


def _show_sites(sites: "list[SiteReport]") -> None:
    groups = defaultdict(list)
    for site in sites:
        found = " + ".join([site.activation, *site.terms])
        found = f"{site.block}, {found}" if site.block else found
        # A refusal names its own values; its first words tell its kind.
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


def inspect(model: ModelOrEngine, flags: ModelFlags, json: Json = False) -> None:
    """List a model's sites, and say which would be rewritten and why. Or describe an engine."""
    from trt_fancy.graph.filetypes import is_engine
    from trt_fancy.rewriting.rewrite import rewrite

    if is_engine(model):
        engines.refuse_build_flags(model, flags)
        flags.options()  # loads the user's activations
        engines.show_engine(model, json)
        return
    result = rewrite(model, flags.options_for(model))
    if json:
        show_json(result)
        return
    if result.sites:
        _show_sites(result.sites)
    _summarise(result, "to be rewritten")


def rewrite(
    model: Model,
    output: Annotated[
        Path, Option("-o", "--output", metavar="OUT.onnx", help="The file to write.")
    ],
    flags: ModelFlags,
    json: Json = False,
) -> None:
    """Write a portable ONNX model with plugin nodes."""
    from trt_fancy.rewriting.rewrite import rewrite_file

    result = rewrite_file(model, output, flags.options_for(model))
    if json:
        show_json(result, output=output)
        return
    _summarise(result, "rewritten")
    say(f"Wrote {output}", "green")


def convert(
    model: Model,
    output: Annotated[
        Path, Option("-o", "--output", metavar="OUT.engine", help="The file to write.")
    ],
    flags: ModelFlags,
    no_timing: Annotated[
        bool,
        Option(
            "--no-timing", help="Keep auto's plugins without running them beside plain TensorRT."
        ),
    ] = False,
    json: Json = False,
) -> None:
    """Rewrite a model and build its TensorRT engine."""
    from trt_fancy.conversion.convert import convert
    from trt_fancy.conversion.describe import inspect_engine
    from trt_fancy.doctor import check_one_engine_once

    options = flags.options_for(model)
    with progress_bar("Building") as progress:
        done = convert(model, output, options, progress, timed=not no_timing)
    built, choice, report = done.built, done.choice, inspect_engine(output)
    has_run = choice and choice.kept and choice.speedup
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
            output=output,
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
    engines.say_engine(report)
    say(f"Wrote {output} ({len(built.plan) / 2**20:.1f} MiB)", "green")
