"""The errors that reach users. Every message names the cause and, where there is one, the fix."""

import traceback
from pathlib import Path


class FancyError(Exception):
    """Bad input or usage."""

    exit_code = 2


class MachineError(FancyError):
    """Something is missing from this machine, or it has run out of something."""

    exit_code = 3


class WrongResult(FancyError):
    """A converted model does not give the original's results."""

    exit_code = 1


def failure_of(script: Path, error: BaseException) -> str:
    """The exception and the user's script's line that led to it, in place of a traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).resolve() == script.resolve()]
    place = f"line {lines[-1]} raised " if lines else ""  # a SyntaxError names its own line
    return f"{place}{type(error).__name__}: {error}".rstrip(".: ")
