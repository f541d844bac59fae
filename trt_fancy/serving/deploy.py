"""Writes a Triton model repository, or adds a version to one."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import le
from pathlib import Path

from onnx import ModelProto

import trt_fancy_plugins
from trt_fancy.engine.manifest import kernel_sources, kernels_of, manifest_path
from trt_fancy.engine.reading import read_engine
from trt_fancy.graph.filetypes import is_engine
from trt_fancy.graph.io import load_model, save_model
from trt_fancy.inputs.interface import Interface
from trt_fancy.inputs.rows import why_not_batched
from trt_fancy.inputs.shapes import ShapeRange, model_inputs, resolve_profile
from trt_fancy.options import Options
from trt_fancy.rewriting.rewrite import as_built, rewrite
from trt_fancy.serving.config import contract, max_batch_size, render_config
from trt_fancy.serving.packaging import TEMPLATES, write_packaging
from trt_fancy.serving.settings import CHECK_MODEL, Device, Settings, read_settings, versions
from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.formulas import registry
from trt_fancy_plugins.gpu import compiler
from trt_fancy_plugins.gpu.source import Source

ARCHITECTURES = (75, 80, 86, 89, 90)
DEFAULT_BATCH = 8


@dataclass(frozen=True)
class Deployment:
    name: str
    version: int
    folder: Path
    device: Device
    max_batch_size: int
    kernels: int
    notes: list[str]


@dataclass(frozen=True)
class _Content:
    settings: Settings
    kernel_sources: list[Source]
    write_model: Callable[[Path], None]
    notes: list[str]
    why_not_batched: str


def _from_engine(path: Path, options: Options, device: Device) -> _Content:
    if device == "cpu":
        raise FancyError("An engine runs only on the GPU. For --device cpu, deploy the ONNX model.")
    if options != Options():
        raise FancyError(
            f"{path} is already built. Leave out the options that choose precision, sites and "
            "shapes."
        )
    plan, manifest = read_engine(path, for_this_machine=False)
    if not manifest:
        raise FancyError(
            f"{manifest_path(path)} is missing or unreadable. "
            "It lists the engine's inputs and kernels: "
            "copy it along with the engine, or make both again with trt-fancy convert."
        )

    def write_model(target: Path) -> None:
        files.write_file(target, plan)
        manifest.save(target)

    interface = manifest.interface
    settings = Settings(
        "model.engine",
        device,
        manifest.precision,
        manifest.tf32,
        interface,
        max_batch_size(interface),
        [],
    )
    sources = kernel_sources(manifest.kernels)
    return _Content(settings, sources, write_model, [], manifest.why_not_batched)


def _default_batches(model: ModelProto, options: Options) -> dict[str, ShapeRange]:
    """A range for inputs of which only the first dimension is dynamic."""
    return {
        name: ShapeRange(*((size, *info.sizes[1:]) for size in (1, 1, DEFAULT_BATCH)))
        for name, info in model_inputs(model).items()
        if not options.shapes and info.sizes[:1] == (-1,) and -1 not in info.sizes[1:]
    }


def _from_onnx(path: Path, options: Options, device: Device) -> _Content:
    model = load_model(path)
    batches = _default_batches(model, options)
    options = replace(options, shapes={**batches, **options.shapes})
    profile = resolve_profile(model, options.shapes)
    result = as_built(rewrite(model, options))
    if device == "cpu" and result.precision == "bf16":
        raise FancyError(
            "ONNX Runtime has no BF16 on the CPU. Use --precision fp32 with --device cpu."
        )
    note = f"No --shape was given, so the first dimension may be 1 to {DEFAULT_BATCH}."
    notes = [note] if batches else []
    interface = Interface.of(result.model, profile)
    settings = Settings(
        "model.onnx",
        device,
        result.precision,
        options.tf32,
        interface,
        max_batch_size(interface),
        [],
    )
    sources = kernel_sources(kernels_of(result.model)) if device == "gpu" else []
    return _Content(
        settings,
        sources,
        lambda target: save_model(result.model, target),
        notes + result.notes,
        why_not_batched(result.model, profile),
    )


def _write_version(folder: Path, content: _Content, architectures: Sequence[int]) -> None:
    folder.mkdir(parents=True)
    content.write_model(folder / content.settings.model)
    compiler.ship(content.kernel_sources, architectures, folder / "kernels")
    # The code travels with the kernels compiled from it, so upgrading trt-fancy cannot
    # break a version.
    for package in (Path(__file__).parents[1], Path(trt_fancy_plugins.__path__[0])):
        target = folder / "runtime" / package.name
        shutil.copytree(
            package,
            target,
            ignore=shutil.ignore_patterns("__pycache__", "cli"),
            copy_function=shutil.copyfile,
        )
    registry.activations()
    names = [f"activation_{index}.py" for index in range(len(registry.loaded_files))]
    for source, name in zip(registry.loaded_files, names, strict=True):
        shutil.copyfile(source, folder / name)
    replace(content.settings, activations=names).save(folder)
    shutil.copyfile(TEMPLATES / "model.py.txt", folder / "model.py")


def _check_compatible(folder: Path, settings: Settings) -> None:
    """config.pbtxt serves every version, so a new one has to fit it."""
    old = read_settings(versions(folder)[-1])

    def covers(name: str) -> bool:
        new, served = (own.interface.inputs[name].shapes for own in (settings, old))
        return all(map(le, new.min + served.max, served.min + new.max))

    same = (old.device, contract(old)) == (settings.device, contract(settings))
    if not (same and all(map(covers, settings.interface.inputs))):
        raise FancyError(
            f"{folder} serves other inputs, outputs, shapes or another device, and changing those "
            "would "
            "break the version in service. Deploy under another --name."
        )


def deploy(
    source: str | os.PathLike[str],
    repository: str | os.PathLike[str],
    options: Options | None = None,
    *,
    name: str | None = None,
    device: Device = "gpu",
    architectures: Sequence[int] = ARCHITECTURES,
    instances: int = 1,
    queue_delay_us: int = 100,
    batching: bool = True,
) -> Deployment:
    """A version appears in one rename, complete, and earlier ones are never touched."""
    path, repository = Path(source), Path(repository)
    name = name or re.sub(r"[^A-Za-z0-9_.-]+", "_", path.stem).strip("_.-")[:100] or "model"
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name):
        raise FancyError(
            f"{name!r} cannot be a model's name. Use letters, digits, _ . "
            "and -, starting with a letter or digit."
        )
    if name == CHECK_MODEL:
        raise FancyError(f"The name {name} is reserved. Choose another --name.")
    if not (1 <= instances <= 256 and 0 <= queue_delay_us <= 60_000_000):
        raise FancyError("Give 1 to 256 instances, and a queue delay of at most 60,000,000 us.")
    if device not in ("gpu", "cpu") or not architectures:
        raise FancyError("device must be gpu or cpu, with at least one architecture.")
    content = (_from_engine if is_engine(path) else _from_onnx)(path, options or Options(), device)
    if batching and content.settings.max_batch_size and content.why_not_batched:
        content.notes.append(f"Requests are not batched: {content.why_not_batched}.")
    if not batching or content.why_not_batched:
        content = replace(content, settings=replace(content.settings, max_batch_size=0))
    config = render_config(name, content.settings, instances, queue_delay_us)
    folder, notes = repository / name, list(content.notes)
    existing = versions(folder)
    if existing:
        _check_compatible(folder, content.settings)
        if not (folder / "config.pbtxt").exists():
            files.write_file(folder / "config.pbtxt", config.encode())
        elif (folder / "config.pbtxt").read_bytes() != config.encode():
            notes.append("config.pbtxt was left as it is. Edit it to change instances or batching.")
    version = int(existing[-1].name) + 1 if existing else 1
    target = folder / str(version) if existing else folder
    staging = files.scratch_name(target)
    try:
        _write_version(staging if existing else staging / "1", content, architectures)
        if not existing:
            (staging / "config.pbtxt").write_text(config)
        staging.rename(target)
    except OSError as error:
        raise FancyError(
            f"Cannot write {target}: {error.strerror or error}. Nothing there was changed."
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    if written := write_packaging(repository, name, device):
        notes.append(f"Wrote {' and '.join(written)}. They have not been run: review them first.")
    return Deployment(
        name,
        version,
        folder / str(version),
        device,
        content.settings.max_batch_size,
        len(content.kernel_sources),
        notes,
    )
