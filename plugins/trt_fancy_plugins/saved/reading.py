"""Reads an engine and the files beside it, with the checks that need no GPU."""

from pathlib import Path
from typing import Literal, get_args

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.files import read_input
from trt_fancy_plugins.saved.archive import Header, is_archive, read_archive
from trt_fancy_plugins.saved.manifest import Manifest, companion_path, manifest_path, read_manifest
from trt_fancy_plugins.saved.runnable import Runnable, images_in, program_in
from trt_fancy_plugins.trt.flavour import flavour, rtx_plan_header

AGAIN = "Convert the ONNX model again"
PLAN_STARTS = (b"ftrt", b"ptrt", b"vtrt")
ExecutionPath = Literal["auto", "engine", "staged"]


def check_path(path: str) -> None:
    if path not in get_args(ExecutionPath):
        raise FancyError(f"path must be one of {', '.join(get_args(ExecutionPath))}.")


def is_program(path: Path) -> bool:
    """Goes by the contents, or else by the name, so that a damaged program is reported as one."""
    head = read_input(path, 64)
    return is_archive(head) or (path.suffix == ".program" and not head.startswith(PLAN_STARTS))


def _read_plan(path: Path) -> tuple[bytes, Manifest | None]:
    plan = read_input(path)
    if not plan.startswith(PLAN_STARTS):
        raise FancyError(f"{path} is damaged, or not a TensorRT engine. {AGAIN}.")
    header, manifest = rtx_plan_header(plan), read_manifest(path, plan)
    if len(plan) < 32 or (header and header.size != len(plan)):
        raise FancyError(f"The engine {path} is truncated or damaged. Copy it again. Or: {AGAIN}.")
    if not manifest and read_manifest(path, None):
        raise FancyError(
            f"{path} is not the engine that {manifest_path(path).name} describes, so it is "
            f"damaged. {AGAIN}, or delete that file if you replaced the engine."
        )
    return plan, manifest


def find_companion(engine: Path, manifest: Manifest, kind: str) -> Path:
    """Returns the path of the engine's program or kernels, which may have been renamed with it."""
    renamed = companion_path(engine, kind)
    return renamed if renamed.exists() else engine.with_name(manifest.beside[kind]["file"])


def _read_companion(path: Path, engine: Path, digest: str) -> tuple[Header, dict[str, bytes]]:
    header, members = read_archive(path)
    if header.digest != digest:
        raise FancyError(
            f"{path} is from another conversion than {engine.name}. "
            f"Copy the files of one conversion together. Or: {AGAIN}."
        )
    return header, members


def _read_program(engine: Path, manifest: Manifest | None) -> Runnable:
    if not manifest and (beside := companion_path(engine, "program")).exists():
        raise FancyError(
            f"{manifest_path(engine)} is missing, and it names the engine's staged program. "
            f"Copy it along with the engine, or give {beside} itself."
        )
    if not manifest or "program" not in manifest.beside:
        raise FancyError(
            f"{engine} has no staged program. Leave out --path. To get one, convert the ONNX model "
            "with --path staged and, if it kept no plugins, --sites all."
        )
    if not (path := find_companion(engine, manifest, "program")).exists():
        raise FancyError(
            f"{path} is missing. It is the staged program of {engine.name}: copy it along with "
            "the engine. run, bench and compare take the engine alone with --path engine."
        )
    return program_in(*_read_companion(path, engine, manifest.beside["program"]["digest"]), path)


def read_saved(path: Path, use: ExecutionPath = "auto") -> Runnable:
    """Reads the engine or the program at `path`. "auto" prefers an engine's staged program."""
    check_path(use)
    if is_program(path):
        header, members = read_archive(path)
        if not header.description or use == "engine":
            what = "a staged program" if header.description else "an engine's kernels"
            raise FancyError(f"{path} holds {what}. Give the engine that is beside it.")
        return program_in(header, members, path)
    plan, manifest = _read_plan(path)
    if use == "staged" or (use == "auto" and manifest and "program" in manifest.beside):
        return _read_program(path, manifest)
    # Without their file, the kernels are compiled again.
    if manifest and "kernels" in manifest.beside:
        if (file := find_companion(path, manifest, "kernels")).exists():
            _, members = _read_companion(file, path, manifest.beside["kernels"]["digest"])
            return Runnable(plan, manifest, images_in(members))
    return Runnable(plan, manifest)


def built_by(runnable: Runnable) -> str | None:
    """Returns the release of TensorRT that built the engine or program, if the files record it."""
    if runnable.manifest:
        return runnable.manifest.tensorrt
    header = rtx_plan_header(runnable.work) if isinstance(runnable.work, bytes) else None
    return header.label if header else None


def require_same_tensorrt(runnable: Runnable, path: Path) -> None:
    release, manifest = built_by(runnable), runnable.manifest
    is_tied = not (manifest and manifest.builder.get("version_compatible"))
    if release and is_tied and not flavour().loads_plans_of(release):
        raise FancyError(
            f"{path} was built by {release}, and this is {flavour().label}. "
            f"{AGAIN} on this machine."
        )
