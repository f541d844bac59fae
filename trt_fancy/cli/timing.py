"""bench."""

from typing import Annotated

from typer import Option

from trt_fancy.cli.flags import (
    ExecutionPath,
    Json,
    Model,
    ModelFlags,
    PathFlag,
)
from trt_fancy.cli.output import say, say_notes, show_json, show_table

_MAX_SITE_ROWS = 24


def bench(
    model: Model,
    flags: ModelFlags,
    repeats: Annotated[int, Option(min=10, max=1_000_000, help="Timed runs of each.")] = 200,
    per_site: Annotated[bool, Option("--per-site", help="Also time each plugin alone.")] = False,
    path: PathFlag = ExecutionPath.auto,
    json: Json = False,
) -> None:
    """Time a model with our plugins beside plain TensorRT."""
    from trt_fancy.inputs.shapes import spell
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
