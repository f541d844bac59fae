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


def _rtx_libraries() -> Path | None:
    spec = importlib.util.find_spec("tensorrt_rtx_libs")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    return folder if folder and (folder / f"{_SHORT_NAME}.1").exists() else None


@cache
def linked_folder() -> tempfile.TemporaryDirectory[str] | None:
    """Loads the parser through a private folder of links that has the missing name.

    This writes nothing to site-packages, but works only before the parser is first loaded.
    """
    libraries = _rtx_libraries()
    if not libraries or (libraries / _SHORT_NAME).exists() or "tensorrt_rtx_libs" in sys.modules:
        return None
    try:
        folder = tempfile.TemporaryDirectory(prefix="trt-fancy-")
    except OSError:  # plain engines need no parser; for plugins, `require_short_name` has the fix
        return None
    Path(folder.name, _SHORT_NAME).symlink_to(libraries / f"{_SHORT_NAME}.1")
    for library in libraries.glob("libtensorrt_onnxparser_rtx.so*"):
        Path(folder.name, library.name).symlink_to(library)
        ctypes.CDLL(str(Path(folder.name, library.name)))
    return folder


def require_short_name() -> None:
    """Makes sure that the parser will find the library."""
    libraries = _rtx_libraries()
    if not libraries or linked_folder() or (libraries / _SHORT_NAME).exists():
        return
    raise MachineError(
        f"TensorRT-RTX's parser needs {_SHORT_NAME}, which its wheel lacks. Call "
        "trt_fancy_plugins.register() before importing tensorrt_rtx, or run: "
        f"ln -s {_SHORT_NAME}.1 {libraries / _SHORT_NAME}"
    )
