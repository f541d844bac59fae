"""The tables of the benchmarks of unseen and of faulty models."""

import math
import statistics

from benchmarks.model_tables import Row, is_plain, ratio
from benchmarks.report import measured_on, results, table

_WRONG = 0.05
"""What the check allows in FP16."""


def _percent(error: float | None) -> str:
    return "-" if error is None else f"{error:.2%}" if math.isfinite(error) else "not finite"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "/").replace("](", "] (")


def _counted(labels: list[str]) -> str:
    return f"{len(labels)}: {', '.join(labels)}" if labels else "none"


def _far_off(row: Row) -> str:
    own, theirs = (_percent(row.get(key)) for key in ("error_to_torch", "torch_fp16_error"))
    return f"{row['model']} ({own}; torch's own FP16 is {theirs} off)"


def unseen() -> str:
    every = results("unseen")["rows"]
    if not (rows := [row for row in every if "error_to_torch" in row]):
        return ""
    errors = [row["error_to_torch"] for row in rows if math.isfinite(row["error_to_torch"])]
    shares = [
        r["seconds"]["convert"] / (r["seconds"]["convert"] - r["check_seconds"]) for r in rows
    ]
    failed = [row for row in every if row not in rows]
    cut = [row for row in failed if row.get("failure", "Interrupted").startswith("Interrupted")]
    lines = [
        ("Converted and compared", len(rows)),
        ("Repaired", _counted([row["model"] for row in rows if row["repair"]])),
        (
            "Refused, or failed",
            _counted(
                [f"{r['model']} ({_cell(r['failure'])[:150]})" for r in failed if r not in cut]
            ),
        ),
        ("Not finished within the benchmark's time", _counted([row["model"] for row in cut])),
        ("Median error", _percent(statistics.median(errors or [math.nan]))),
        (
            f"Over {_WRONG:.0%} off",
            _counted([_far_off(row) for row in rows if not row["error_to_torch"] <= _WRONG]),
        ),
        (
            "`convert`'s time over that without its check, median and worst",
            f"{statistics.median(shares):.2f}, {max(shares):.2f}",
        ),
        ("Changed by `auto`", sum(not is_plain(row) for row in rows)),
    ]
    return f"{table(('Measure', 'Result'), lines)}\n\n{measured_on('unseen')}"


def held_out() -> str:
    rows = [row for row in results("unseen")["rows"] if "error_to_torch" in row]
    timed = sorted((row for row in rows if "ours" in row), key=lambda r: r["ours"] / r["plain"])
    lines = [
        (
            *(row["model"], row["batch"], row["plugins"], row["native"]),
            *(
                (f"{row['plain']:.2f}", f"{row['ours']:.2f}", ratio(row["plain"] / row["ours"]))
                if "ours" in row
                else ("-", "-", "the same engine")
            ),
            _percent(row["error_to_torch"]),
        )
        for row in (*timed, *(row for row in rows if is_plain(row) and row["batch"] == 32))
    ]
    header = ("Model", "Batch", "Plugins", "Native forms", "Plain, ms", "Ours, ms", "Over plain")
    return table((*header, "Error"), lines) if lines else ""


def repairs() -> str:
    rows = sorted(results("repairs")["rows"], key=lambda row: row["model"])
    lines = [
        (
            *(row["model"], row["side"], _percent(row.get("error"))),
            f"{row['ms']:.2f}" if "ms" in row else "-",
            _cell(row.get("failure") or row.get("repair") or "-").partition(" It runs")[0][:400],
        )
        for row in rows
    ]
    if not lines:
        return ""
    header = ("Model", "Side", "Error", "ms", "Repair, or failure")
    return f"{table(header, lines)}\n\n{measured_on('repairs')}"
