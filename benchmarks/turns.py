"""Lets processes that build side by side time on a quiet GPU."""

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.pool import Pool
from pathlib import Path

from trt_fancy.timing.turns import quiet_gpu

_ROLL = "TRT_FANCY_BENCHMARK_WORKERS"
"""Names a folder that has a file for each worker's process id."""


def enrol(roll: str) -> None:
    """Makes this process a worker. It leads a group, so that its children are paused with it."""
    os.environ[_ROLL] = roll
    os.setpgid(0, 0)
    Path(roll, str(os.getpid())).touch()


def signal_others(roll: str | None, number: int) -> None:
    for path in Path(roll).iterdir() if roll else ():
        if int(path.name) != os.getpgrp():
            with suppress(ProcessLookupError):
                os.killpg(int(path.name), number)


@contextmanager
def workers(count: int) -> Iterator[Pool]:
    with (
        tempfile.TemporaryDirectory() as roll,
        multiprocessing.get_context("spawn").Pool(count, enrol, (roll,)) as pool,
    ):
        yield pool


@contextmanager
def gpu_turn() -> Iterator[None]:
    """Within this, no other benchmark or conversion is timing, and the other workers are paused."""
    with quiet_gpu():
        signal_others(os.environ.get(_ROLL), signal.SIGSTOP)
        try:
            yield
        finally:
            signal_others(os.environ.get(_ROLL), signal.SIGCONT)
