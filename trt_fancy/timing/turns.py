"""Keeps the processes that share a GPU from timing at once."""

import fcntl
import logging
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trt_fancy_plugins.gpu import driver

_log = logging.getLogger(__name__)
_PATIENCE_SECONDS, _POLL_SECONDS = 300, 0.02
"""A holder that has been suspended must not stop the others for good."""
_in_this_process = threading.RLock()
_held: set[Path] = set()


def _lock_file() -> Path:
    """It is named by the GPU's place on the bus, which CUDA_VISIBLE_DEVICES does not change."""
    place = []
    if not driver.why_no_gpu():
        keys, device = driver.api().CUdevice_attribute, driver.current_device()
        for key in (keys.CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, keys.CU_DEVICE_ATTRIBUTE_PCI_BUS_ID):
            place.append(str(driver.call("cuDeviceGetAttribute", key, device)))
    return Path(tempfile.gettempdir(), "-".join(["trt-fancy-gpu", *place]) + ".lock")


def _opened(path: Path) -> int:
    """Another user may have made the file, and then it can only be read."""
    try:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT, 0o644)


def _acquire(file: int) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_POLL_SECONDS)


@contextmanager
def quiet_gpu() -> Iterator[None]:
    """Within this, no other process of trt-fancy is timing on the current GPU. It may be nested."""
    path = _lock_file()
    with _in_this_process, ExitStack() as stack:
        if path not in _held:
            _held.add(path)
            stack.callback(_held.remove, path)
            try:
                stack.callback(os.close, file := _opened(path))
                _acquire(file)
            except OSError as error:
                _log.info("Timing goes on without the lock %s: %s", path, error)
        yield
