"""Runs long measurements side by side, so that a crash or a hang in one costs only its own row."""

import argparse
import faulthandler
import gzip
import json
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from benchmarks import report, turns
from trt_fancy_plugins import files

Facts = dict[str, Any]


@dataclass
class Sheet:
    """A benchmark's rows, which are saved whenever a job ends."""

    path: Path
    dump: Path | None = None
    """Where to save each row's log and details, as compressed JSON."""
    rows: dict[str, Facts] = field(default_factory=dict)
    details: dict[str, Facts] = field(default_factory=lambda: defaultdict(lambda: {"log": []}))

    def add(self, key: str, facts: Facts) -> None:
        self.rows.setdefault(key, {}).update(facts)

    def save(self) -> None:
        report.save(self.path, rows=list(self.rows.values()))
        if self.dump:
            whole = {key: row | self.details[key] for key, row in self.rows.items()}
            files.write_file(self.dump, gzip.compress(json.dumps(whole, default=str).encode(), 3))


@dataclass(frozen=True)
class Job:
    sheet: Sheet
    identity: Facts
    """The first columns of its row."""
    work: Callable[[], None]
    """It must pickle, and gives its results to `record` and `detail`."""

    @property
    def key(self) -> str:
        return ":".join(map(str, self.identity.values()))


class _Reporter(logging.Handler):
    """A worker's end of the pipe."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.pipe: Connection | None = None
        self.began, self.seconds = time.monotonic(), {}
        self._sending = threading.Lock()

    def send(self, kind: str, content: Any) -> None:
        if self.pipe:
            with self._sending:
                self.pipe.send((kind, content))

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", f"{time.monotonic() - self.began:6.1f} {record.getMessage()[:2000]}")


_reporter = _Reporter()


def record(**facts: Any) -> None:
    """Adds columns to the row of the job that calls it."""
    _reporter.send("row", facts)


def detail(**facts: Any) -> None:
    """Adds to the dump."""
    _reporter.send("details", facts)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Records how many seconds a part of the job takes."""
    start = time.monotonic()
    record(unfinished=name)
    try:
        yield
    finally:
        _reporter.seconds[name] = round(time.monotonic() - start, 1)
        record(seconds=_reporter.seconds)


@contextmanager
def optional(name: str) -> Iterator[None]:
    """A phase without which the rest of the row is still worth having."""
    try:
        with phase(name):
            yield
    except Exception as error:
        record(**{f"{name}_failure": _described(error)})


def _described(error: Exception) -> str:
    _reporter.send("log", traceback.format_exc())
    return f"{type(error).__name__}: {error}"[:500]


def _serve(pipe: Connection, roll: str) -> None:
    turns.enrol(roll)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    _reporter.pipe = pipe
    for package in ("trt_fancy", "trt_fancy_plugins"):
        logging.getLogger(package).setLevel(logging.INFO)
        logging.getLogger(package).addHandler(_reporter)
    while True:
        work = pipe.recv()
        _reporter.began, _reporter.seconds, used = time.monotonic(), {}, sum(os.times()[:4])
        try:
            work()
            failure = ""
        except Exception as error:
            failure = _described(error)
        record(cpu_seconds=round(sum(os.times()[:4]) - used))
        _reporter.send("done", failure)


class _Worker:
    def __init__(self, roll: str) -> None:
        context, self._roll = multiprocessing.get_context("spawn"), roll
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, roll))
        self._process.start()
        theirs.close()

    def begin(self, job: Job) -> None:
        self.job, self.began = job, time.monotonic()
        job.sheet.add(job.key, job.identity)
        self.pipe.send(job.work)

    def listen(self) -> str | None:
        """Takes one message. At the job's end, returns its failure, or "" if it had none."""
        sheet, key = self.job.sheet, self.job.key
        try:
            kind, content = self.pipe.recv()
        except (EOFError, OSError):
            self._process.join(1)
            return f"Its process ended with code {self._process.exitcode}."
        if kind == "row":
            sheet.add(key, content)
        elif kind == "details":
            sheet.details[key] |= content
        elif kind == "log":
            sheet.details[key]["log"].append(content)
        return content if kind == "done" else None

    def finish(self, failure: str) -> None:
        sheet, key = self.job.sheet, self.job.key
        if not failure:
            sheet.rows[key].pop("unfinished", None)
        sheet.add(key, {"failure": failure} if failure else {})
        print(sheet.rows[key], flush=True)

    def show_stack(self) -> None:
        print(f"{self.job.key} is interrupted in:", flush=True)
        with suppress(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGUSR1)
        time.sleep(0.05)

    def kill(self) -> None:
        """It may have been pausing the others."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        Path(self._roll, str(self._process.pid)).unlink(missing_ok=True)
        turns.signal_others(self._roll, signal.SIGCONT)


def run(jobs: Iterable[Job], count: int, patience: float, seconds: float | None = None) -> None:
    """Begins the jobs in order, `count` at a time. Each has `patience` seconds.

    After `seconds`, those that are running are interrupted, and no more begin.
    """
    waiting, busy = deque(jobs), list[_Worker]()
    sheets = {id(job.sheet): job.sheet for job in waiting}.values()
    end = time.monotonic() + (seconds or float("inf"))
    with tempfile.TemporaryDirectory() as roll:
        try:
            while busy or (waiting and time.monotonic() < end):
                while waiting and len(busy) < count and time.monotonic() < end:
                    busy.append(_Worker(roll))
                    busy[-1].begin(waiting.popleft())
                ready = wait([worker.pipe for worker in busy], 0.5)
                for worker in list(busy):
                    failure = worker.listen() if worker.pipe in ready else None
                    if failure is None and time.monotonic() > min(end, worker.began + patience):
                        worker.show_stack()
                        failure = f"Interrupted after {time.monotonic() - worker.began:.0f} s."
                    if failure is None:
                        continue
                    worker.finish(failure)
                    if time.monotonic() < end:
                        worker.job.sheet.save()
                    # A failure may have spoiled the GPU's context, so its process is not kept.
                    failed = any("failure" in key for key in worker.job.sheet.rows[worker.job.key])
                    if waiting and not failed and time.monotonic() < end:
                        worker.begin(waiting.popleft())
                    else:
                        worker.kill()
                        busy.remove(worker)
        finally:
            for worker in busy:
                worker.kill()
            for sheet in sheets:
                sheet.save()


def arguments(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = report.arguments(description, name)
    add = parser.add_argument
    add("--dump", type=Path, help="also save profiles, sites and logs in this .json.gz file")
    add("--workers", type=int, default=os.cpu_count(), help="how many models at a time")
    add("--patience", type=float, default=1800, help="the most seconds for one model")
    add("--seconds", type=float, help="the most seconds for all")
    return parser
