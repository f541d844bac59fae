"""Runs functions in another process, which may crash or spoil its GPU context without harm."""

import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.formulas.registry import activations, add_activation, is_built_in
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.trt.flavour import flavour

T = TypeVar("T")


class _Child:
    """It runs the work in its mailbox for each line on its input, and then signals on a pipe."""

    def __init__(self, resources: ExitStack) -> None:
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="trt-fancy-")))
        self.mailbox, self._errors = folder / "mailbox", folder / "errors"
        added = [entry for entry in activations().values() if not is_built_in(entry)]
        (folder / "activations").write_bytes(pickle.dumps(added))
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "TRT_FANCY_TENSORRT": flavour().name}
        self._signals, theirs = os.pipe()
        resources.callback(os.close, self._signals)
        with self._errors.open("wb") as errors, os.fdopen(theirs, "wb"):
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(folder), str(theirs)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                bufsize=0,
                env=os.environ | variables,
                pass_fds=[theirs],
            )
        resources.enter_context(self._process)
        resources.callback(self._process.kill)

    def run(self, timeout: float | None, is_last: bool) -> None:
        """Raises MachineError unless the work is done. After the last, the exit must be clean."""
        process = self._process
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(b"\n")
        with selectors.DefaultSelector() as selector:
            selector.register(self._signals, selectors.EVENT_READ)
            is_in_time = bool(selector.select(timeout))
        is_done = is_in_time and os.read(self._signals, 1)
        if is_done and not is_last:
            return
        process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout if is_in_time else 0)
        if (code := process.returncode) is None:
            raise MachineError(f"Its process did not finish in {timeout:.0f} seconds.")
        if code < 0:
            raise MachineError(f"Its process crashed ({signal.strsignal(-code)}).")
        if code or not is_done:
            lines = self._errors.read_text(errors="replace").strip().splitlines()
            raise MachineError(f"Its process failed with code {code}: {''.join(lines[-1:])[:500]}")


class Worker(ExitStack):
    """Runs one function after another in a process, which is replaced after any failure.

    That saves starting Python, CUDA and TensorRT's compiler for each. multiprocessing would import
    the caller's script again.
    """

    _child: _Child | None = None

    def run(self, work: Callable[[], T], timeout: float | None = None, is_last: bool = False) -> T:
        """`work` and its result must pickle. A FancyError comes through; a crash becomes one.

        It runs on the current GPU. One in exclusive-process mode admits no second process while
        this one uses it, so there `work` runs here.
        """
        device = None if driver.why_no_gpu() else driver.current_device()
        if device is not None and driver.is_held_exclusively(device):
            return work()
        child, self._child = self._child or _Child(self), None
        with ExitStack() as unless_reusable:
            unless_reusable.callback(self.close)
            child.mailbox.write_bytes(pickle.dumps((device, work)))
            child.run(timeout, is_last)
            if isinstance(result := pickle.loads(child.mailbox.read_bytes()), FancyError):
                raise result
            if not is_last:
                unless_reusable.pop_all()
                self._child = child
        return result

    def close(self) -> None:
        self._child = None
        super().close()


def in_fresh_process(work: Callable[[], T], timeout: float | None = None) -> T:
    """Runs `work` in a `Worker` of its own."""
    with Worker() as worker:
        return worker.run(work, timeout, is_last=True)


def _serve(folder: Path, signals: int) -> None:
    os.set_inheritable(signals, False)
    for activation in pickle.loads((folder / "activations").read_bytes()):
        add_activation(activation)
    for _ in sys.stdin:
        device, work = pickle.loads((folder / "mailbox").read_bytes())
        try:
            with nullcontext() if device is None else driver.on_device(device):
                result = work()
        except FancyError as error:
            result = error
        (folder / "mailbox").write_bytes(pickle.dumps(result))
        del work, result
        os.write(signals, b".")


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
