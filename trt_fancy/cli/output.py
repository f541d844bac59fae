"""Printing. Text from a model is never markup, and never reaches the terminal as a control code."""

import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from trt_fancy.checking.report import Check
    from trt_fancy.engine.build import Progress


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, highlight=False, width=None if stream.isatty() else 140)


def say(text: str, style: str = "", stderr: bool = False) -> None:
    """Prints one line and never wraps it, so that flags and paths can be copied."""
    _console(stderr).print(Text(printable(text), style), soft_wrap=True)


def say_notes(notes: Iterable[str], label: str = "note", style: str = "dim") -> None:
    for note in notes:
        say(f"{label}: {note}", style)


def say_check(check: "Check | None") -> None:
    if check:
        say_notes(check.warnings, "warning", "yellow")
        say_notes(map(str, filter(None, [check.repair])), "repaired", "yellow")
        say(str(check), "bold" if check.outputs else "yellow")


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    if title:
        say(title, "bold")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        cells = [printable(str(cell)) for cell in row]
        table.add_row(
            *(Text(cell, "bold red" if cell.startswith("FAIL") else "") for cell in cells)
        )
    _console().print(table)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value) if f.repr}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Path) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)  # JSON has no infinity
    return value


def show_json(*results: Any, **more: Any) -> None:
    merged = {key: value for result in results for key, value in _plain(result).items()}
    print(json.dumps({**merged, **_plain(more)}, indent=1), flush=True)


def show_json_error(message: str) -> None:
    """Prints the error if --json is in argv. The parser cannot tell, as it may have failed."""
    if "--json" in sys.argv[1:]:
        with suppress(BrokenPipeError):
            show_json(error=message)


@contextmanager
def progress_bar(description: str) -> Iterator["Progress"]:
    """Shows the builder's outermost phase on stderr, if that is a terminal."""
    from rich import progress

    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn(description),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=_console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task("", total=None)
        phases: list[str] = []

        def update(phase: str, done: int, total: int) -> None:
            phases[:] = phases or [phase]
            if phase == phases[0]:
                bar.update(task, completed=done, total=total or None)

        yield update
