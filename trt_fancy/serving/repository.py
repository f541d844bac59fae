"""Changes a model repository that a server may be reading."""

import fcntl
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from trt_fancy.serving.config import contract, max_batch_size
from trt_fancy.serving.settings import Settings, read_settings, versions
from trt_fancy_plugins import files
from trt_fancy_plugins.errors import FancyError

_log = logging.getLogger(__name__)
_OUR_FILES = (".Dockerfile.", ".kubernetes.yaml.", ".config.pbtxt.")


def _clear_leftovers(repository: Path) -> None:
    for path in (*repository.glob(f".*{files.SCRATCH}"), *repository.glob(f"*/.*{files.SCRATCH}")):
        if path.parent == repository or versions(path.parent):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name.startswith(_OUR_FILES):
                path.unlink()


@contextmanager
def locked(repository: Path) -> Iterator[None]:
    """Locks the repository against other deploys, and removes what a killed one left."""
    with ExitStack() as resources:
        try:
            repository.mkdir(parents=True, exist_ok=True)
            handle = os.open(repository, os.O_RDONLY)
        except OSError as error:
            raise FancyError(
                f"Cannot write {repository}: {error.strerror}. Nothing there was changed."
            ) from error
        resources.callback(os.close, handle)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX)
            _clear_leftovers(repository)
        except OSError as error:  # some network file systems have no locks
            _log.info("What earlier deploys left in %s was not cleared: %s", repository, error)
        yield


def publish(repository: Path, target: Path, write: Callable[[Path], None]) -> None:
    """Has `write` fill a hidden folder, and renames that to `target`."""
    # A server would take any change inside a model's folder for a new version.
    same_disk = repository.stat().st_dev == target.parent.stat().st_dev
    staging = files.scratch_name(repository / target.name if same_disk else target)
    try:
        write(staging)
        staging.rename(target)
    except OSError as error:
        # The copy of a folder reports every file that failed.
        reason = error.args[0][0][2] if isinstance(error, shutil.Error) else error.strerror
        reason = re.sub(r"^\[Errno \d+\] |: '.*", "", reason or str(error))
        raise FancyError(
            f"Cannot write {target}: {reason}. Nothing there was changed. "
            "Free some space or choose another place."
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _types(settings: Settings) -> object:
    interface = settings.interface
    inputs = [(name, spec.dtype, len(spec.shapes.opt)) for name, spec in interface.inputs.items()]
    outputs = [(name, info.dtype, info.rank) for name, info in interface.outputs.items()]
    return settings.device, settings.backend, inputs, outputs


def _covers(new: Settings, old: Settings) -> bool:
    """Whether every request that `old` answers gets an answer of the same form from `new`."""
    if _types(new) != _types(old):
        return False
    wider, current = new.interface.profile.each, old.interface.profile.each
    outputs = zip(new.interface.outputs.values(), old.interface.outputs.values(), strict=True)
    return all(any(part.covers(served) for part in wider) for served in current) and all(
        size in (served, -1)
        for a, b in outputs
        for size, served in zip(a.sizes, b.sizes, strict=True)
    )


def _as_open_as(settings: Settings, old: Settings) -> Settings:
    """An output's size that clients know as open stays so, if this version happens to fix it.
    Triton's TensorRT backend would refuse a config that differs from its engine."""
    if settings.backend != "python" or _types(settings) != _types(old):
        return settings
    outputs = dict(settings.interface.outputs)
    for name, info in outputs.items():
        if info.shape:
            pairs = zip(info.shape, old.interface.outputs[name].sizes, strict=True)
            shape = tuple(None if served < 0 else size for size, served in pairs)
            outputs[name] = replace(info, shape=shape)
    return replace(settings, interface=replace(settings.interface, outputs=outputs))


def fitted(settings: Settings, folder: Path) -> Settings:
    """Adapts `settings` for a new version in `folder`, so that existing clients keep working.

    Whether Triton sees a batch dimension stays as it is. If the new version must not be batched,
    the Python backend runs the requests that Triton has gathered one by one.
    """
    old = read_settings(versions(folder)[-1])
    settings = _as_open_as(settings, old)
    limit = max_batch_size(settings.interface) if old.max_batch_size else 0
    if not _covers(settings, old) or (old.max_batch_size and not limit):
        raise FancyError(
            f"{folder} serves other inputs, outputs, wider shapes, or another device or backend. "
            "Changing those would break its clients. Deploy under another --name."
        )
    if limit and not settings.stacks and settings.backend == "tensorrt":
        raise FancyError(
            f"{folder} batches requests, and this version must not. Deploy under another --name."
        )
    return replace(settings, max_batch_size=limit, stacks=bool(limit) and settings.stacks)


def widen_config(folder: Path) -> str:
    """Fits config.pbtxt to the newest version, and returns it. Lines that users edited stay."""
    path = folder / "config.pbtxt"
    *earlier, newest = (contract(read_settings(version)) for version in versions(folder)[-3:])
    widened = {old: new for lines in earlier for old, new in zip(lines, newest, strict=False)}
    text = path.read_bytes().decode(errors="surrogateescape")
    changed = "\n".join(widened.get(line, line) for line in text.split("\n"))
    if changed != text:
        files.write_file(path, changed.encode(errors="surrogateescape"))
    return changed
