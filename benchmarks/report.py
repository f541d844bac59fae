"""What every benchmark records, and how it saves and prints it."""

import argparse
import json
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from trt_fancy_plugins import files, flavour
from trt_fancy_plugins.gpu import driver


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
    """Those that are stored in the repository."""
    return json.loads((Path(__file__).parent / f"results/{name}.json").read_text())


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
