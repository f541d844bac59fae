"""What every benchmark records, and how it saves and prints it."""

import argparse
import json
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trt_fancy_plugins import files, flavour
from trt_fancy_plugins.gpu import driver

RESULTS = Path(__file__).parent / "results"


def arguments(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--json", type=Path, default=Path(f"out/{name}.json"), help="where to save every figure"
    )
    return parser


def machine() -> dict[str, str]:
    facts = {"python": platform.python_version(), "tensorrt": flavour().label}
    if not driver.why_no_gpu():
        facts |= {"gpu": driver.current_gpu().name, "driver": driver.current_gpu().driver}
    return facts


def save(path: Path, /, **results: Any) -> None:
    files.write_file(
        path, json.dumps({"machine": machine(), **results}, separators=(",", ":")).encode()
    )


def results(name: str) -> dict[str, Any]:
    """Those that are stored in the repository. A benchmark that has none there has no rows."""
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {"rows": []}


def measured_on(name: str) -> str:
    facts = results(name)["machine"]
    return f"Measured on an {facts.get('gpu', 'x86-64 CPU')} with {facts['tensorrt']}."


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
