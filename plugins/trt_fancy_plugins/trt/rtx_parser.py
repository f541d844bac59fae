"""The ONNX parser in the TensorRT-RTX 1.7 wheel looks in its own folder for libtensorrt_rtx.so,
which the wheel ships only as .so.1, and aborts the process at the first plugin node."""

import ctypes
import importlib.util
import sys
import tempfile
from functools import cache
from pathlib import Path

from trt_fancy_plugins.errors import MachineError

_SHORT_NAME = "libtensorrt_rtx.so"


def _incomplete_folder() -> Path | None:
    """The wheel's folder of libraries, if it lacks the short name."""
    spec = importlib.util.find_spec("tensorrt_rtx_libs")
    short = Path(spec.origin).with_name(_SHORT_NAME) if spec and spec.origin else None
    return short.parent if short and Path(f"{short}.1").exists() and not short.exists() else None


@cache
def linked_folder() -> tempfile.TemporaryDirectory[str] | None:
    """Loads the parser through a private folder of links that has the missing name.

    This writes nothing to site-packages, but works only before the parser is first loaded.
    """
    if not (libraries := _incomplete_folder()) or "tensorrt_rtx_libs" in sys.modules:
        return None
    parsers = list(libraries.glob("libtensorrt_onnxparser_rtx.so*"))
    try:
        folder = tempfile.TemporaryDirectory(prefix="trt-fancy-")
        Path(folder.name, _SHORT_NAME).symlink_to(libraries / f"{_SHORT_NAME}.1")
        for parser in parsers:
            Path(folder.name, parser.name).symlink_to(parser)
    except OSError:  # only plugins need the links, and `require_short_name` then gives the fix
        return None
    for parser in parsers:
        ctypes.CDLL(str(Path(folder.name, parser.name)))
    return folder


def require_short_name() -> None:
    """Makes sure that the parser will find the library."""
    if (libraries := _incomplete_folder()) and not linked_folder():
        raise MachineError(
            f"TensorRT-RTX's parser needs {_SHORT_NAME}, which its wheel lacks. Call "
            "trt_fancy_plugins.register() before importing tensorrt_rtx, or run: "
            f"ln -s {_SHORT_NAME}.1 {libraries / _SHORT_NAME}"
        )
