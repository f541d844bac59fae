"""The tables of the whole-model benchmark. A figure that was not measured is a dash."""

from collections import defaultdict
from collections.abc import Container
from typing import Any

from benchmarks.model_cases import (
    CASES,
    CONVOLUTIONS,
    FILTERED,
    FORCED,
    NO_PYTHON,
    NORMALISED,
    REGIONS,
    TITLED,
)
from benchmarks.report import measured_on, results, table

Row = dict[str, Any]
_SAME = "the same engine"


def _title(row: Row) -> str:
    return TITLED[row["model"]][0] if row["model"] in TITLED else row["model"]


def is_plain(row: Row) -> bool:
    """Whether `convert` wrote plain TensorRT's own engine."""
    return row.get("plugins") == 0 and not row.get("native")


def _rows(names: Container[str]) -> list[Row]:
    """Those that were timed, the largest gain first."""
    rows = [r for r in results("whole_models")["rows"] if r["model"] in names and "ours" in r]
    return sorted(rows, key=lambda row: row["ours"] / row["plain"])


def _common() -> set[str]:
    return {row["model"] for row in results("whole_models")["rows"]} - TITLED.keys()


def ratio(value: float) -> str:
    return f"{value:#.3g}".rstrip(".") if value >= 1 else f"{value:.2f}"


def _span(rows: list[Row], over: str, side: str = "ours") -> str:
    """How many times as fast `side` is: the least and the most."""
    ratios = sorted(row[over] / row[side] for row in rows if over in row and side in row)
    return " to ".join(dict.fromkeys(map(ratio, ratios[:1] + ratios[-1:]))) or "-"


def _ms(row: Row, *sides: str) -> list[str]:
    return [f"{row[side]:.2f}" if side in row else "-" for side in sides]


def _errors(row: Row, *sides: str) -> str:
    errors = row.get("errors", {})
    return " / ".join(f"{errors[side]:.2%}" if side in errors else "-" for side in sides)


def _captioned(header: tuple[str, ...], lines: list[tuple[Any, ...]]) -> str:
    """Columns without any figure are left out, and so is a table without rows."""
    if not lines:
        return ""
    kept = [i for i in range(len(header)) if any(str(line[i]).strip("-/ ") for line in lines)]
    header, *cells = ([line[i] for i in kept] for line in (header, *lines))
    return f"{table(header, cells)}\n\n{measured_on('whole_models')}"


def _times(names: Container[str]) -> str:
    lines = [
        (
            *(_title(row), row["batch"], row["plugins"], *_ms(row, "plain", "compile", "ours")),
            _SAME if is_plain(row) else _span([row], "plain"),
            *(_span([row], "compile"), _errors(row, "plain", "compile", "ours")),
        )
        for row in _rows(names)
    ]
    sides = ("Plain, ms", "torch.compile, ms", "Ours, ms", "Over plain", "Over torch.compile")
    return _captioned(("Model", "Batch", "Plugins", *sides, "Errors, in that order"), lines)


def filtered_models() -> str:
    return _times(FILTERED)


def norm_models() -> str:
    return _times(NORMALISED)


def regions() -> str:
    return _times(REGIONS)


def whole_models() -> str:
    return _times(_common())


def no_python() -> str:
    lines = [
        (
            *(_title(row), row["batch"], *_ms(row, "plain", "no_python")),
            *(_span([row], "plain", "no_python"), _span([row], "plain")),
            _errors(row, "plain", "no_python"),
            "the example script" if row.get("standalone") else "`load`",
        )
        for row in _rows(TITLED)
        if (row["model"], row["batch"]) in NO_PYTHON and "no_python" in row
    ]
    sides = ("Plain, ms", "Without Python, ms", "Over plain", "The default file over plain")
    return _captioned(("Model", "Batch", *sides, "Errors, in that order", "Loaded by"), lines)


def unsteady(benchmark: str) -> str:
    """A sentence that names the models whose rounds of timing did not agree, if there are any."""
    models = ", ".join(row["model"] for row in results(benchmark)["rows"] if row.get("unsteady"))
    return models and f"Best rounds are given, as they differed by over 3%: {models}."


def other_models() -> str:
    """What the tables leave out."""
    timed = {(row["model"], row["batch"]) for row in _rows(dict(CASES))}
    left = [f"{name}:{batch}" for name, batch in CASES if (name, batch) not in timed]
    lines = [f"- These cases of the benchmark have no figure: {', '.join(left)}."] if left else []
    if caveat := unsteady("whole_models"):
        lines.append(f"- {caveat}")
    if not all(row.get("checked") for row in _rows(TITLED)):
        lines.append("- The published figures were taken with `--no-check`.")
    return "\n".join(lines) or "Every case has its row."


def gains() -> str:
    """The README's table."""
    groups: dict[tuple[str, int, str], list[Row]] = defaultdict(list)
    pages = {
        "filtered.md#speed": FILTERED,
        "regions.md": REGIONS,
        "normalisation.md#whole-models": NORMALISED,
        "no-python.md": CONVOLUTIONS,
    }
    for page, titles in pages.items():
        for row in _rows(titles.keys() - FORCED.keys()):
            groups[_title(row), row["batch"], page].append(row)
    page, common = "performance.md#whole-models", _common()
    for row in _rows(common):
        has_mish = "mish" in row["model"] or row["model"] == "darknet"
        if not is_plain(row):
            kind = "Classifiers with Mish" if has_mish else "Other common networks"
            groups[f"{kind} ({{}})", row["batch"], page].append(row)
    for row in results("whole_models")["rows"]:
        if row["model"] in common and is_plain(row):
            groups["Common networks that were left alone ({})", row["batch"], page].append(row)
    lines = [
        (
            *(f"[{title.format(len(own))}](docs/{link})", batch),
            _SAME if is_plain(own[0]) else _span(own, "plain"),
            *(_span(own, "plain", "no_python"), _span(own, "compile")),
        )
        for (title, batch, link), own in groups.items()
    ]
    header = ("Over plain TensorRT", "Without Python, over plain", "Over torch.compile")
    return _captioned(("Model", "Batch", *header), lines)


def lengths() -> str:
    measured = results("lengths")
    plain, ours, fixed = (measured[side] for side in ("plain", "ours", "fixed"))
    figures = {
        **{
            f"{frames} frames, ms": (ms, ours["ms"][frames], fixed[frames])
            for frames, ms in plain["ms"].items()
        },
        "Loading, s": (plain["load_s"], ours["load_s"]),
        "A new length, s": (plain["new_s"], ours["new_s"]),
        "Returning to an earlier length, s": (plain["cached_s"], ours["cached_s"]),
        "File, MiB": (plain["file_mib"], ours["file_mib"]),
        "GPU memory, MiB": (plain["gpu_mib"], ours["gpu_mib"]),
    }
    lines = (
        (name, *(f"{value:.3g}" if value < 100 else f"{value:.0f}" for value in own), "")[:4]
        for name, own in figures.items()
    )
    return table(("", "Plain engine", "Program", "Program for that length alone"), lines)
