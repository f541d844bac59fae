"""What an operator family provides to the tool."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from trt_fancy.families.site import Site
from trt_fancy.graph.emitter import Emitter
from trt_fancy_plugins.ops.operator import BaseOperator

OpT = TypeVar("OpT", bound=BaseOperator)


class Worth(NamedTuple):
    """Whether `--sites auto` takes a site, and why.

    saves: the time that the plugin gains, in copies of its output. With it, the site is taken only
    if it is large enough and the whole model gains. Without it, the family vouches for that.
    """

    taken: bool
    reason: str
    saves: float | None = None


@dataclass(frozen=True)
class Traits:
    """What the cast must know of a plugin node, to decide what stays FP32.

    power: the exponent, if it raises x to a power.
    keeps_counts: whole numbers stay whole.
    squashes: its result is small however large x is.
    factors, bounds: the numbers that it multiplies by, and those that it compares with.
    like: if it is pointwise, the ONNX operator at its heart; "?" if none. Otherwise it is a layer.
    averages: it is a layer that takes local means of x, or of its `power`.
    """

    power: float | None = None
    keeps_counts: bool = False
    squashes: bool = False
    factors: tuple[float, ...] = ()
    bounds: tuple[float, ...] = ()
    like: str = ""
    averages: bool = False


class Family(ABC, Generic[OpT]):
    operator: type[OpT]
    """The family's run-time side."""

    @abstractmethod
    def worth(self, site: Site, dtype: str) -> Worth:
        """Whether a plugin beats TensorRT at `site`, when that runs in `dtype`."""

    def reads(self, op: OpT) -> int:
        """How often the kernels read large inputs, when those do not stay in a cache."""
        return 1

    @abstractmethod
    def emit_body(self, op: OpT, out: Emitter, rank: int | None) -> str | Sequence[str]:
        """Writes `op` in standard FP32 operators, and names its results. `rank` is that of x."""

    def body_variant(self, op: OpT, rank: int | None) -> object:
        """What shapes the body besides the fields that are not floats. Equal nodes share one."""
        return op, rank

    def traits(self, op: OpT) -> Traits:
        return Traits()

    @abstractmethod
    def terms(self, op: OpT) -> list[str]:
        """What `op` fuses besides its activation, for reports."""
