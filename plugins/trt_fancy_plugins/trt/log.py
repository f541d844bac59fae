"""TensorRT's logger, which keeps errors so that they can be raised with their cause."""

import logging
import re
import threading
from functools import cache
from typing import Any

from trt_fancy_plugins.errors import FancyError, MachineError
from trt_fancy_plugins.trt.flavour import TF32_OVERRIDE, flavour

_log = logging.getLogger("trt_fancy.tensorrt")
_log.addHandler(logging.NullHandler())
_thread = threading.local()
_PLACE_IN_SOURCE = re.compile(r"\s*\bIn \S+ at /\S+:\d+")
_MIXED_DECONVOLUTION = re.compile(r"No valid execution plans.*__myl_Deco\w*Cast")
_UNFIT_SHAPES = re.compile(
    r"Profile k(MIN|OPT|MAX) values are not self-consistent\. (.*)", re.DOTALL
)


@cache
def logger() -> Any:
    """TensorRT keeps the first logger that it is given, for the life of the process."""
    trt = flavour().module

    class Logger(trt.ILogger):  # type: ignore[name-defined,misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors = vars(_thread).setdefault("errors", [])
                errors[:] = [*errors, message][-8:]
            elif found := _UNFIT_SHAPES.search(message):
                vars(_thread).setdefault("unfit", {})[found[1].lower()] = tidied(found[2])
            if int(severity) <= int(trt.ILogger.INFO):
                _log.info("%s", message)
            elif message.startswith("Layers:"):
                _thread.listing = message
            elif message.startswith("Parsing node: "):
                _thread.parsing = message.removeprefix("Parsing node: ").rpartition(" [")[0]
            elif "] outputs: " in message:
                _thread.parsing = ""

    return Logger()


def tidied(message: str) -> str:
    """The message on one line, without its references to TensorRT's source files."""
    return " ".join(_PLACE_IN_SOURCE.sub("", message).split())


def node_being_parsed() -> str:
    """The node at which this thread's parser stopped. Some of the parser's errors name no node."""
    return vars(_thread).get("parsing", "")


def take_unfit_shapes() -> dict[str, str]:
    """The last build's warnings that the model cannot run at its "min", "opt" or "max" shapes."""
    return vars(_thread).pop("unfit", {})


def remember_error(error: BaseException) -> None:
    """Keeps a plugin's exception, which TensorRT reduces to a line on stderr and a false result."""
    vars(_thread).setdefault("plugin_error", error)


def take_error() -> BaseException | None:
    """The first exception that a plugin raised on this thread since the last call."""
    return vars(_thread).pop("plugin_error", None)


def begin() -> None:
    """Forgets this thread's earlier errors."""
    for name in ("errors", "parsing", "unfit", "plugin_error"):
        vars(_thread).pop(name, None)


def has_errors() -> bool:
    """Whether TensorRT logged one since `begin`, which is all that some calls tell of a failure."""
    return bool(vars(_thread).get("errors"))


def take_listing() -> str:
    """The layer list that this thread's last build logged, if it logged one."""
    return vars(_thread).pop("listing", "")


def failure(what: str, advice: str = "") -> BaseException:
    """The exception for a TensorRT call that has just failed."""
    if cause := take_error():
        return cause
    errors = list(dict.fromkeys(vars(_thread).pop("errors", [])))
    details = tidied(" ".join(errors[:2]))[:700] or "it gave no reason"
    if "out of memory" in details.lower() or "outofmemory" in details.lower():
        return MachineError(
            f"{what}: the GPU is out of memory. Use smaller shapes or free some. ({details})"
        )
    if TF32_OVERRIDE in details:
        value = "set to 0" if "at build 0" in details else "unset"
        return FancyError(
            f"{what}: the engine was built with {TF32_OVERRIDE} {value}. "
            "Load it in a process where it is too."
        )
    if "compute capability" in details.lower():
        return MachineError(
            f"{what}: {flavour().label} or this engine does not suit this GPU ({details}). "
            "Convert the model on this machine, and see what `trt-fancy doctor` advises."
        )
    if _MIXED_DECONVOLUTION.search(details):
        return FancyError(
            f"{what}: {flavour().label} has no kernel on this GPU for a ConvTranspose in FP32 "
            "whose result becomes 16-bit. Use --fp16 and leave that node out of --keep-fp32, or "
            "keep everything from it to the outputs with --keep-fp32 FIRST..LAST."
        )
    return FancyError(f"{what}: {details.rstrip('.')}. {advice}".strip())
