"""What is in an engine."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trt_fancy_plugins import load
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.interface import Interface
from trt_fancy_plugins.ops.catalogue import PLUGINS
from trt_fancy_plugins.saved.manifest import manifest_path
from trt_fancy_plugins.saved.program import Program
from trt_fancy_plugins.saved.reading import (
    built_by,
    find_companion,
    is_program,
    read_saved,
)
from trt_fancy_plugins.saved.runnable import Runnable
from trt_fancy_plugins.trt.layers import Layer


@dataclass(frozen=True)
class ProgramReport:
    """A staged program: plain engines with plugin calls between them."""

    file: str
    bytes: int
    engines: int
    layers: list[Layer]
    """The layers that it launches."""


@dataclass(frozen=True)
class EngineReport:
    """None stands for what neither the engine's description nor this machine can tell."""

    bytes: int
    needs_python: bool
    tensorrt: str | None
    gpus: str | None
    precision: str | None
    interface: Interface | None
    layers: list[Layer] | None
    notes: list[str]
    builder: dict[str, Any] = field(default_factory=dict)
    """The settings that it was built with."""
    program: ProgramReport | None = None
    """The staged program that `load` runs in its place."""
    checked_on: str | None = None
    """The GPU, or "CPU", on which it agreed with the original."""
    repair: str = ""
    """The flags that the repair added."""


def count_layers(layers: list[Layer]) -> dict[str, int]:
    """The count of kernels includes the copies and the plugins."""
    kinds = Counter(layer.kind for layer in layers)
    return {"kernels": len(layers), "copies": kinds["copy"], "plugins": kinds["plugin"]}


def _program_report(file: Path, saved: Runnable) -> ProgramReport:
    assert isinstance(saved.work, Program) and saved.manifest
    layers = saved.manifest.layers or []
    return ProgramReport(str(file), file.stat().st_size, len(saved.work.plans), layers)


def inspect_engine(engine: str | os.PathLike[str]) -> EngineReport:
    """Reads an engine's description. What that lacks takes a GPU on which the engine loads.

    Args:
        engine: Its path, or that of a staged program.
    """
    path = Path(engine)
    saved = read_saved(path, "auto" if is_program(path) else "engine")
    work, manifest = saved.work, saved.manifest
    interface, layers = (manifest.interface, manifest.layers) if manifest else (None, None)
    notes = []
    if layers is None:
        try:
            with load(path, "engine", check=False) as runner:
                interface, layers = runner.interface, runner.layers
        except FancyError as error:
            lack = "lists no layers" if manifest else "is missing"
            notes.append(
                f"{manifest_path(path).name} {lack}, and the engine does not tell. {error}"
            )
    program = None
    if isinstance(work, Program):
        program = _program_report(path, saved)
    elif manifest and "program" in manifest.beside:
        program = _program_report(find_companion(path, manifest, "program"), read_saved(path))
    has_plugins = isinstance(work, Program) or (
        bool(manifest.kernels) if manifest else any(name.encode() in work for name in PLUGINS)
    )
    checked = manifest.checked if manifest else None
    return EngineReport(
        bytes=path.stat().st_size,
        needs_python=has_plugins,
        tensorrt=built_by(saved),
        gpus=manifest.gpus or None if manifest else None,
        precision=manifest.precision if manifest else None,
        interface=interface,
        layers=layers,
        notes=notes,
        builder=manifest.builder if manifest else {},
        program=program,
        checked_on=checked.gpu or "CPU" if checked else None,
        repair=checked.repair if checked else "",
    )
