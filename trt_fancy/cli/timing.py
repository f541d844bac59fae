"""The command bench."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from trt_fancy.cli.builder import BuildFlags
from trt_fancy.cli.engines import refuse_build_flags
from trt_fancy.cli.flags import Json, ModelFlags, ModelOrEngine, PathFlag
from trt_fancy.cli.output import say, say_notes, show_json, show_table
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.tensors import shape_text
from trt_fancy_plugins.saved.reading import ExecutionPath

if TYPE_CHECKING:
    from trt_fancy.timing.bench import SiteTiming, Timing
    from trt_fancy.timing.layers import LayerTiming

_MAX_ROWS = 24


def _show_timings(title: str, sides: "Mapping[str, Timing]") -> None:
    rows = [
        (name, f"{t.median_ms:.3f}", f"{t.p99_ms:.3f}", f"{t.samples_per_second:,.0f}")
        for name, t in sides.items()
    ]
    show_table(("", "median ms", "p99 ms", "samples/s"), rows, title)


def _show_sites(sites: "list[SiteTiming]") -> None:
    if slowest := sorted(sites, key=lambda site: -site.microseconds)[:_MAX_ROWS]:
        total = sum(site.microseconds for site in sites)
        rows = [
            (
                s.name,
                s.activation,
                shape_text(s.shape),
                s.format,
                f"{s.microseconds:.1f}",
                f"{s.gigabytes_per_second:,.0f}",
            )
            for s in slowest
        ]
        title = f"The slowest {len(slowest)} of {len(sites)} plugins, of {total:,.0f} us in all"
        show_table(("site", "activation", "shape", "format", "us", "GB/s"), rows, title)


def _listed(names: list[str]) -> str:
    """The first and the last of them, by the ends of their names."""
    first, *others = [name if len(name) <= 40 else f"...{name[-37:]}" for name in names or [""]]
    between = [f"({len(others) - 1} more)"] if len(others) > 1 else []
    return " ".join([first, *between, *others[-1:]])


def _show_layers(whose: str, layers: "list[LayerTiming]") -> None:
    if slowest := sorted(layers, key=lambda layer: -layer.microseconds)[:_MAX_ROWS]:
        total = sum(layer.microseconds for layer in layers)
        rows = [
            (
                _listed([layer.name]),
                layer.kind,
                f"{layer.microseconds:.1f}",
                f"{layer.microseconds / total:.1%}",
                f"{layer.over_copy:.1f}" if layer.over_copy else "-",
                _listed(layer.nodes),
            )
            for layer in slowest
        ]
        title = f"{whose}: the slowest {len(slowest)} of {len(layers)} layers"
        show_table(("layer", "kind", "us", "share", "x copy", "nodes"), rows, title)


def _bench_engine(
    engine: Path, flags: ModelFlags, repeats: int, per_layer: bool, path: ExecutionPath, json: bool
) -> None:
    from trt_fancy.timing.bench import bench_engine

    refuse_build_flags(engine, flags, "shape")
    result = bench_engine(engine, flags.options().shapes, repeats, per_layer, path)
    if json:
        show_json(result)
        return
    shapes = ", ".join(f"{name}:{shape_text(shape)}" for name, shape in result.shapes.items())
    _show_timings(
        f"{result.gpu}, {result.tensorrt}, {shapes}",
        {f"{engine.name} ({result.path})": result.timing},
    )
    _show_layers(engine.name, result.layers)


def bench(
    model: ModelOrEngine,
    flags: BuildFlags,
    repeats: Annotated[int, Option(min=10, max=1_000_000, help="Timed runs of each.")] = 200,
    per_site: Annotated[bool, Option("--per-site", help="Also time each plugin alone.")] = False,
    per_layer: Annotated[bool, Option("--per-layer", help="Also time each layer.")] = False,
    path: PathFlag = "auto",
    json: Json = False,
) -> None:
    """Time a model with our plugins beside plain TensorRT. Or time an engine."""
    from trt_fancy.graph.files.filetypes import is_engine
    from trt_fancy.timing.bench import bench

    if is_engine(model):
        if per_site:
            raise FancyError("--per-site needs the ONNX model. Try --per-layer.")
        _bench_engine(model, flags, repeats, per_layer, path, json)
        return
    options, _ = flags.with_inputs(model)
    result = bench(model, options, repeats, per_site, path=path, per_layer=per_layer)
    if json:
        show_json(result)
        return
    ours = f"ours ({result.path}, {result.plugin_nodes} plugins)"
    title = f"{result.gpu}, {result.tensorrt}, {result.precision.upper()}"
    _show_timings(title, {"plain TensorRT": result.plain, ours: result.ours})
    _show_sites(result.sites)
    _show_layers("Plain TensorRT", result.plain_layers)
    _show_layers("Ours", result.layers)
    say_notes(result.notes)
    say(f"Speed ratio {result.speedup:.2f}. {result.verdict}", "bold")
