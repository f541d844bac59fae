"""The flags that set up TensorRT's builder."""

import re
import runpy
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from trt_fancy.cli.flags import ModelFlags, Texts, flag
from trt_fancy_plugins.errors import FancyError, failure_of
from trt_fancy_plugins.files import read_input

if TYPE_CHECKING:
    from trt_fancy.options import Options

_flag = partial(flag, "Builder")


def parse_architectures(values: list[str]) -> list[int]:
    words = [word for value in values for word in value.replace(",", " ").split()]
    for word in words:
        if not re.fullmatch(r"(sm_?)?[0-9]{1,2}\.?[0-9]", word):
            raise FancyError(f"Cannot read the architecture {word!r}. Write 90, 9.0 or sm_90.")
    return sorted({int(re.sub("[^0-9]", "", word)) for word in words})


def parse_size(text: str) -> int:
    """Returns bytes. As in trtexec, units are powers of 1,024, and a bare number is MiB."""
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([KMGT])(?:I?B)?|(B))?", text.strip().upper())
    if not found:
        raise FancyError(f"Cannot read the size {text!r}. Write 4G, 512MiB, or a number of MiB.")
    return int(float(found[1]) * 1024 ** "BKMGT".index(found[2] or found[3] or "M"))


def _read_hook(path: Path) -> Callable[[Any], object]:
    read_input(path)
    try:
        with redirect_stdout(sys.stderr):  # stdout belongs to the report
            configure = runpy.run_path(str(path)).get("configure")
    except (Exception, SystemExit) as error:  # the user's code can raise anything
        cause = failure_of(path, error)
        raise FancyError(f"The builder hook {path} failed: {cause}. Correct it.") from error
    if not callable(configure):
        raise FancyError(f"{path} has no function configure(config). Define it.")

    def hook(config: Any) -> None:
        with redirect_stdout(sys.stderr):
            configure(config)

    hook.__qualname__ = path.name
    return hook


@dataclass(frozen=True)
class BuildFlags(ModelFlags):
    workspace: Annotated[
        str | None, _flag("--workspace", "The most scratch memory for a layer: 4G, 512M.", "SIZE")
    ] = None
    opt_level: Annotated[
        int | None, _flag("--opt-level", "0 builds the soonest, 5 the fastest engine.", "N")
    ] = None
    timing_cache: Annotated[
        Path | None, _flag("--timing-cache", "Kernel timings to reuse and add to.", "FILE")
    ] = None
    arch: Annotated[Texts, _flag("--arch", "The GPUs that must run the engine: 75,86.", "ARCH")] = (
        None
    )
    hardware_compatible: Annotated[
        Literal["ampere+", "same-compute-capability"] | None,
        _flag("--hardware-compatible", "Run on other GPUs than this one."),
    ] = None
    version_compatible: Annotated[
        bool, _flag("--version-compatible", "Load in later releases of TensorRT.")
    ] = False
    builder_hook: Annotated[
        Path | None,
        _flag("--builder-hook", "Its configure(config) sets anything else.", "FILE.py"),
    ] = None

    def options(self) -> "Options":
        from trt_fancy.options import Builder

        builder = Builder(
            workspace=None if self.workspace is None else parse_size(self.workspace),
            opt_level=self.opt_level,
            timing_cache=self.timing_cache,
            architectures=tuple(parse_architectures(self.arch or [])),
            hardware_compatible=self.hardware_compatible,
            version_compatible=self.version_compatible,
            hook=_read_hook(self.builder_hook) if self.builder_hook else None,
        )
        return replace(super().options(), builder=builder)
