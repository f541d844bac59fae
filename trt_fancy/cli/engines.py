"""What convert and inspect say of an engine."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from trt_fancy.cli.flags import ModelFlags
from trt_fancy.cli.output import say, say_notes, show_json, show_table
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.tensors import shape_text
from trt_fancy_plugins.trt.layers import Layer

if TYPE_CHECKING:
    from trt_fancy.conversion.describe import EngineReport

_MAX_COPIES = 8


def facts(report: "EngineReport") -> dict[str, Any]:
    from trt_fancy.conversion.describe import count_layers

    counts = {} if report.layers is None else count_layers(report.layers)
    return {**counts, "needs_python": report.needs_python, "gpus": report.gpus}


def _launches(layers: list[Layer]) -> str:
    from trt_fancy.conversion.describe import count_layers

    counts = "launches {kernels} kernel(s) (plugins: {plugins}, copies: {copies})"
    return counts.format(**count_layers(layers))


def say_engine(report: "EngineReport", path: Path) -> None:
    program = report.program
    if is_engine := not program or Path(program.file) != path:
        if report.layers is not None:
            say(f"The engine {_launches(report.layers)}.")
        if report.needs_python:
            say("It needs Python and trt_fancy_plugins at run time.")
        else:
            say("It needs no Python: trtexec and C++ programs can load it.")
    if program:
        say(
            f"The staged program {Path(program.file).name} has {program.engines} engine(s), and "
            f"{_launches(program.layers)}. It needs Python and trt_fancy_plugins."
        )
    if report.layers and report.interface and (count := len(report.interface.profiles)) > 1:
        say(f"TensorRT lists its kernels for each of the {count} profiles, so one run has fewer.")
    if program and is_engine:
        say("load, run, bench, compare and deploy use the program in place of the engine.")
    if report.gpus:
        both = "Both run" if program and is_engine else "It runs"
        say(f"{both} on {report.gpus}, under {report.tensorrt}.")


def refuse_build_flags(engine: Path, flags: ModelFlags, *allowed: str) -> None:
    """Refuses the flags that mean nothing for a built engine, but for the `allowed` fields."""
    given = [name for name, value in vars(flags).items() if value != getattr(type(flags), name)]
    if set(given) - {"activations", *allowed}:
        raise FancyError(
            f"{engine} is already built. Leave out the options that choose its precision, sites, "
            "range of shapes and builder settings, or give the ONNX model."
        )


def _setting_text(setting: Any) -> str:
    """Formats a builder setting. One that is off or unset gives an empty string."""
    if isinstance(setting, list):
        return "+".join(map(str, setting))
    if setting is None or isinstance(setting, bool):
        return "on" if setting else ""
    return str(setting)


def show_engine(engine: Path, json: bool) -> None:
    from trt_fancy.conversion.describe import inspect_engine

    report = inspect_engine(engine)
    interface = report.interface
    if json:
        show_json(report, facts(report), interface=interface and interface.to_json())
        return
    known = [report.tensorrt, report.precision and report.precision.upper()]
    say(", ".join([f"{engine}: {report.bytes / 2**20:.1f} MiB", *filter(None, known)]), "bold")
    if interface:
        rows = [
            (
                f"input, profile {index}" if interface.profiles else "input",
                name,
                spec.dtype,
                str(spec),
            )
            for index, inputs in enumerate(interface.profiles or [interface.inputs])
            for name, spec in inputs.items()
        ]
        rows += [
            ("output", n, i.dtype, shape_text(i.shape or ())) for n, i in interface.outputs.items()
        ]
        show_table(("", "name", "type", "shape"), rows)
    say_engine(report, engine)
    if settings := {name: value for name, value in report.builder.items() if _setting_text(value)}:
        if isinstance(settings.get("workspace"), int):
            settings["workspace"] = f"{settings['workspace'] / 2**20:g} MiB"
        say(
            "Built with "
            + ", ".join(f"{name} {_setting_text(v)}" for name, v in settings.items())
            + "."
        )
    if report.checked_on:
        repaired = f", after a repair with {report.repair}" if report.repair else "."
        say(f"It agreed with the original on the {report.checked_on}{repaired}")
    layers = report.program.layers if report.program else report.layers or []
    copies = [
        (layer.name, *(layers[i].name if 0 <= i < len(layers) else "-" for i in (at - 1, at + 1)))
        for at, layer in enumerate(layers)
        if layer.kind == "copy"
    ]
    if copies:
        shown = copies[:_MAX_COPIES]
        show_table(("copy", "after", "before"), shown, f"Copies ({len(shown)} of {len(copies)})")
    say_notes(report.notes)
