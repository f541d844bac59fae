"""The choices that shape a rewritten model, shared by every step that makes one."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Literal

from trt_fancy.dtypes import PRECISIONS, Precision
from trt_fancy.shapes import Shapes
from trt_fancy_plugins.errors import FancyError

SiteMode = Literal["auto", "all", "none"]


@dataclass(frozen=True)
class Options:
    """include, exclude, keep_fp32: shell-style patterns over activation and node names.

    cast_io: float inputs and outputs take the chosen precision too.
    tuned: the outputs of the sites to rewrite, from `tune`. It takes the place of `sites`.
    """

    precision: Precision = "fp32"
    sites: SiteMode = "auto"
    shapes: Shapes = field(default_factory=dict)
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    keep_fp32: Sequence[str] = ()
    cast_io: bool = False
    tf32: bool = False
    tuned: Set[str] | None = None

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise FancyError(f"precision must be one of {', '.join(PRECISIONS)}.")
        if self.sites not in ("auto", "all", "none"):
            raise FancyError("sites must be auto, all or none. For tuned sites, call tune().")
        for name in ("include", "exclude", "keep_fp32"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, (value,))
