"""Writes a Triton model repository, or adds a version to one."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trt_fancy.comparison.case import Batches
from trt_fancy.graph.files.filetypes import is_engine
from trt_fancy.options import Options
from trt_fancy.serving.config import render_config
from trt_fancy.serving.content import Content, from_engine, from_onnx
from trt_fancy.serving.packaging import stale_dockerfile, write_packaging
from trt_fancy.serving.repository import fitted, locked, publish, widen_config
from trt_fancy.serving.settings import CHECK_MODEL, Backend, Device, versions
from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.saved.manifest import BATCHING_PROOF

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


@dataclass(frozen=True)
class Deployment:
    """What `deploy` wrote.

    Args:
        name: The model's name in the repository.
        version: The number of the new version.
        folder: That version's folder.
        device: Where it runs.
        max_batch_size: The most rows in one inference, or 0 if requests are not batched.
        kernels: How many compiled kernels it holds.
        notes: What the user should know.
    """

    name: str
    version: int
    folder: Path
    device: Device
    max_batch_size: int
    kernels: int
    notes: list[str]


def _stem(path: Path) -> str:
    stem = (
        re.sub(r"\.(engine|plan|trt)$", "", path.stem) if path.suffix == ".program" else path.stem
    )
    return unicodedata.normalize("NFC", stem)


def _default_name(path: Path) -> str:
    """Returns the file's name. One that Triton cannot take is cleaned and gets a checksum."""
    if _NAME.fullmatch(stem := _stem(path)):
        return stem
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "_", stem).strip("_.-")[:90]
    return f"{plain or 'model'}-{files.digest(os.fsencode(stem))[:8]}"


def _model_name(path: Path, name: str | None) -> str:
    name = name or _default_name(path)
    if not _NAME.fullmatch(name):
        raise FancyError(
            f"{name!r} cannot be a model's name. "
            "Use letters, digits, _ . and -, starting with a letter or digit."
        )
    if name == CHECK_MODEL:
        raise FancyError(f"The name {name} is reserved. Choose another --name.")
    return name


def _with_batching(content: Content, wanted: bool) -> Content:
    settings, notes = content.settings, list(content.notes)
    if wanted and settings.max_batch_size and content.why_not_batched:
        notes.append(f"Requests are not batched: {content.why_not_batched}.")
    limit = settings.max_batch_size if wanted and not content.why_not_batched else 0
    settings = replace(settings, max_batch_size=limit, stacks=bool(limit), proof=BATCHING_PROOF)
    return replace(content, settings=settings, notes=notes)


def _add_model(folder: Path, content: Content, config: str) -> Path:
    def write(staging: Path) -> None:
        content.write(staging / "1")
        (staging / "config.pbtxt").write_text(config)

    publish(folder.parent, folder, write)
    return folder / "1"


def _add_version(folder: Path, content: Content, config: str) -> Path:
    """Publishes the version before widening the config, which the old one could not honour."""
    target = folder / str(int(versions(folder)[-1].name) + 1)
    publish(folder.parent, target, content.write)
    if not (folder / "config.pbtxt").exists():
        files.write_file(folder / "config.pbtxt", config.encode())
    elif widen_config(folder).partition("model_warmup")[0] != config.partition("model_warmup")[0]:
        content.notes.append(
            "config.pbtxt keeps its settings. Edit it to change instances or batching."
        )
    return target


def deploy(
    source: str | os.PathLike[str],
    repository: str | os.PathLike[str],
    options: Options | None = None,
    *,
    name: str | None = None,
    device: Device = "gpu",
    architectures: Sequence[int] = (),
    instances: int = 1,
    queue_delay_us: int = 100,
    batching: bool = True,
    backend: Backend = "python",
    inputs: Batches = (),
    check: bool = True,
) -> Deployment:
    """Adds a model or a version of one. It appears in one rename, and earlier versions stay.

    Args:
        source: An ONNX file, which is converted here, or an engine or a program from `convert`.
        repository: The Triton model repository. It is made if need be.
        options: How an ONNX model is rewritten, and its shapes.
        name: The model's name. By default, the file's.
        device: "gpu", or "cpu" to serve an ONNX model in ONNX Runtime.
        architectures: Further GPUs to compile the kernels for, such as 90.
        instances: Copies of the model on each GPU.
        queue_delay_us: How long a request waits for a batch to fill.
        batching: Whether requests may share an inference, where that is shown to be safe.
        backend: Triton's "python" backend, or its "tensorrt" one for an engine with no plugins.
        inputs: Batches of real data on which to check an ONNX model. By default, random ones.
        check: Check an ONNX model against the original, and repair it, as `convert` does.
    """
    path, repository = Path(source), Path(repository)
    is_default, name = not name, _model_name(path, name)
    if not (1 <= instances <= 256 and 0 <= queue_delay_us <= 60_000_000):
        raise FancyError("Give 1 to 256 instances, and a queue delay of at most 60,000,000 us.")
    if device not in ("gpu", "cpu"):
        raise FancyError("device must be gpu or cpu.")
    if backend not in ("python", "tensorrt"):
        raise FancyError("backend must be python or tensorrt.")
    asked = (path, options or Options(), device, backend, architectures)
    content = from_engine(*asked) if is_engine(path) else from_onnx(*asked, inputs, check)
    content = _with_batching(content, batching)
    config = render_config(name, content.settings, instances, queue_delay_us)
    folder, add = repository / name, _add_model
    similar = name.rpartition("-")[0]
    if (
        is_default
        and name != _stem(path)
        and versions(repository / similar)
        and not versions(folder)
    ):
        content.notes.append(
            f"This is a new model. For a version of {similar}, give --name {similar}."
        )
    with locked(repository):
        if versions(folder):
            content, add = replace(content, settings=fitted(content.settings, folder)), _add_version
            config = render_config(name, content.settings, instances, queue_delay_us)
        version = add(folder, content, config)
        if written := write_packaging(repository, name, content.settings, content.built_by):
            content.notes.append(
                f"Wrote {' and '.join(written)}. They have not been run: review them first."
            )
        if note := stale_dockerfile(repository, content.settings, content.built_by):
            content.notes.append(note)
    return Deployment(
        name=name,
        version=int(version.name),
        folder=version,
        device=device,
        max_batch_size=content.settings.max_batch_size if content.settings.stacks else 0,
        kernels=content.kernels,
        notes=content.notes,
    )
