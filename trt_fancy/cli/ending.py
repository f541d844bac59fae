"""How a command ends when it fails or is interrupted."""

import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trt_fancy.cli.output import say, show_json_error
from trt_fancy_plugins.errors import FancyError, MachineError

INTERRUPTED = 130


def _raise_again(event: Any) -> None:
    """Repeats a Ctrl-C that landed in a finaliser, where Python would print and drop it."""
    if isinstance(event.exc_value, KeyboardInterrupt):
        timer = threading.Timer(0.01, signal.raise_signal, [signal.SIGINT])
        timer.daemon = True
        timer.start()
    else:
        sys.__unraisablehook__(event)


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    say(f"warning: {message}", "yellow", stderr=True)


def _explained(error: BaseException) -> FancyError | None:
    if isinstance(error, MemoryError):
        return MachineError(
            "This machine ran out of memory. Use smaller shapes, or a larger machine."
        )
    if isinstance(error, OSError):
        return FancyError(f"{error}. Check the path, its permissions and the free space.")
    return error if isinstance(error, FancyError) else None


@contextmanager
def reported() -> Iterator[None]:
    """Turns errors into messages and exit codes. SIGTERM unwinds like Ctrl-C, to clean up."""
    signals: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        signals.append(number)
        raise KeyboardInterrupt

    sys.unraisablehook, warnings.showwarning = _raise_again, _show_warning
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, interrupt)
        yield
    except BaseException as error:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        if isinstance(error, SystemExit) and error.code != INTERRUPTED:
            raise
        # An extension module turns a Ctrl-C during its import into an error of its own.
        if signals or isinstance(error, SystemExit):
            show_json_error("Interrupted.")
            sys.exit(INTERRUPTED)
        if not (failure := _explained(error)):
            show_json_error(f"A fault in trt-fancy, please report it: {error!r}")
            raise
        for index, line in enumerate(str(failure).splitlines()):
            say(line if index else f"error: {line}", "red", stderr=True)
        show_json_error(str(failure))
        sys.exit(failure.exit_code)
