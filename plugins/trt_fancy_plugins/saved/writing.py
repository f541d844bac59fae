"""Writes an engine, its description and the files beside it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.saved.archive import is_archive
from trt_fancy_plugins.saved.manifest import (
    COMPANIONS,
    Companion,
    Manifest,
    companion_path,
    manifest_path,
)
from trt_fancy_plugins.saved.runnable import Runnable


def _is_ours(path: Path) -> bool:
    return path.is_file() and is_archive(files.read_input(path, 64))


def write_engine(path: Path, engine: Runnable, program: Runnable | None = None) -> Manifest:
    """Writes the files, removes an earlier conversion's, and returns the description."""
    plan = engine.work
    assert isinstance(plan, bytes) and engine.manifest
    parts = {"program": program, "kernels": engine if engine.images else None}
    archives = {kind: part.archive() for kind, part in parts.items() if part}
    paths = {kind: companion_path(path, kind) for kind in COMPANIONS}
    beside = {k: Companion(file=paths[k].name, digest=archives[k].digest) for k in archives}
    manifest = replace(engine.manifest, beside=beside)
    writers: dict[Path, Callable[[BinaryIO], object]] = {
        **{paths[kind]: archive.write for kind, archive in archives.items()},
        path: lambda file: file.write(plan),
        manifest_path(path): lambda file: file.write(manifest.to_bytes()),
    }
    files.write_together(writers, like=path)
    for stale in filter(_is_ours, set(paths.values()) - writers.keys()):
        try:
            stale.unlink()
        except OSError as error:
            raise FancyError(
                f"Wrote {path}, but cannot remove {stale}, which belongs to the earlier engine: "
                f"{error.strerror}. Delete it."
            ) from error
    return manifest


def write_alone(path: Path, runnable: Runnable) -> None:
    """Writes an engine with its description and kernels, or a program as a single file."""
    if isinstance(runnable.work, bytes):
        write_engine(path, runnable)
    else:
        files.write_together({path: runnable.archive().write})
