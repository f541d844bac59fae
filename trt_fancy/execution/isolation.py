"""Runs a function in a fresh process, which may crash or spoil its GPU context without harm."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TypeVar

from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.formulas.registry import activations, add_activation, is_built_in
from trt_fancy_plugins.gpu import driver
from trt_fancy_plugins.trt.flavour import flavour

T = TypeVar("T")


def in_fresh_process(work: Callable[[], T], timeout: float | None = None) -> T:
    """`work` and its result must pickle. A FancyError comes through; a crash becomes one.

    It runs on the current GPU. One in exclusive-process mode admits no second process while this
    one uses it, so there `work` runs here. multiprocessing would import the caller's script again.
    """
    device = None if driver.why_no_gpu() else driver.current_device()
    if device is not None and driver.is_held_exclusively(device):
        return work()
    added = [entry for entry in activations().values() if not is_built_in(entry)]
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "TRT_FANCY_TENSORRT": flavour().name}
    with tempfile.TemporaryDirectory(prefix="trt-fancy-") as folder:
        mailbox = Path(folder, "mailbox")
        mailbox.write_bytes(pickle.dumps((added, device, work)))
        try:
            done = subprocess.run(
                [sys.executable, "-m", __name__, str(mailbox)],
                env=os.environ | environment,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=timeout,
                check=False,
            )
        except subprocess.TimeoutExpired as error:
            raise MachineError(f"Its process did not finish in {timeout:.0f} seconds.") from error
        if done.returncode < 0:
            raise MachineError(f"Its process crashed ({signal.strsignal(-done.returncode)}).")
        if done.returncode:
            cause = "".join(done.stderr.strip().splitlines()[-1:])[:500]
            raise MachineError(f"Its process failed with code {done.returncode}: {cause}")
        result = pickle.loads(mailbox.read_bytes())
    if isinstance(result, FancyError):
        raise result
    return result


def _serve(mailbox: Path) -> None:
    added, device, work = pickle.loads(mailbox.read_bytes())
    for activation in added:
        add_activation(activation)
    try:
        with nullcontext() if device is None else driver.on_device(device):
            result = work()
    except FancyError as error:
        result = error
    mailbox.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
