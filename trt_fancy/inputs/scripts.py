"""Says what went wrong in a script of the user's."""

import traceback
from pathlib import Path


def failure_of(script: Path, error: BaseException) -> str:
    """The exception and the script's line that led to it, in place of a traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).resolve() == script.resolve()]
    place = f"line {lines[-1]} raised " if lines else ""  # a SyntaxError names its own line
    return f"{place}{type(error).__name__}: {error}".rstrip(".: ")
