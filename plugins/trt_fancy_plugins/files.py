"""Atomic writes, and a checksummed cache that any number of processes may share."""

import hashlib
import logging
import os
import secrets
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path

from trt_fancy_plugins.errors import FancyError

_log = logging.getLogger(__name__)
SCRATCH = ".trt-fancy.partial"
"""The suffix of every file or folder that is still being written."""


def cache_dir() -> Path:
    return Path(os.environ.get("TRT_FANCY_CACHE") or user_cache_path("trt-fancy")).absolute()


def digest(*parts: str | bytes | memoryview) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return total.hexdigest()[:32]


def read_input(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise FancyError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def scratch_name(path: Path) -> Path:
    """Returns a hidden name beside `path`, to be filled and then renamed into place."""
    return path.with_name(f".{path.name[:64]}.{secrets.token_hex(4)}{SCRATCH}")


def give_access_of(earlier: Path, target: int | Path) -> None:
    """Gives `target` the mode and, where allowed, the owners of `earlier`, if that exists."""
    with suppress(FileNotFoundError):
        status = earlier.stat()
        mode = stat.S_IMODE(status.st_mode) & 0o777
        with suppress(OSError):
            os.chown(target, status.st_uid, -1)
        try:
            os.chown(target, -1, status.st_gid)
        except OSError:  # another group must not get the rights of that one
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        with suppress(OSError):  # some file systems have no modes
            os.chmod(target, mode)  # noqa: PTH101


@contextmanager
def atomic_write(path: Path, like: Path | None = None) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` only once it is complete and on disk.

    The file has the mode of the file that it replaces or, if it is new, that of `like`.
    """
    if path.exists() and not path.is_file():
        raise FancyError(f"Cannot write {path}: it is not a regular file. Give a file name.")
    partial = scratch_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        earlier = like if like and not path.exists() else path
        mode = 0o600 if earlier.exists() else 0o666  # nobody may open it before it has its rights
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            give_access_of(earlier, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise FancyError(
            f"Cannot write {path}: {error.strerror}. Any earlier file there is untouched. "
            "Free some space or choose another place."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_file(path: Path, data: bytes | memoryview) -> None:
    with atomic_write(path) as file:
        file.write(data)


def write_together(
    writers: Mapping[Path, Callable[[BinaryIO], object]], like: Path | None = None
) -> None:
    """Writes all the files to disk, and only then puts them in place, in the order given."""
    with ExitStack() as pending:
        for path, write in reversed(list(writers.items())):
            file = pending.enter_context(atomic_write(path, like))
            write(file)
            file.flush()
            os.fsync(file.fileno())


def cache_get(name: str) -> bytes | None:
    """Returns None if the entry is absent, unreadable or fails its checksum."""
    try:
        entry = (cache_dir() / name).read_bytes()
    except OSError:
        return None
    return entry[32:] if hashlib.sha256(entry[32:]).digest() == entry[:32] else None


def cache_put(name: str, data: bytes) -> None:
    """Stores `data` if it can. A read-only or full cache costs time and nothing else."""
    try:
        write_file(cache_dir() / name, hashlib.sha256(data).digest() + data)
    except (FancyError, OSError) as error:
        _log.info("Could not cache %s: %s", name, error)
