"""What a kernel is compiled to, and which GPUs can run the result."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

_TEGRA = frozenset({87, 88, 101})
"""Tegra GPUs share a major version with others, but CUDA does not promise them the same cubins."""
_DOUBLED_FP32 = 86
"""From this architecture on, a cubin for 80 runs but misses the doubled FP32 rate."""


@dataclass(frozen=True)
class Target:
    """A cubin for an architecture such as 90, or PTX, which the driver translates as it loads."""

    architecture: int
    ptx: bool = False

    @property
    def name(self) -> str:
        """The value of the compilers' `-arch` option."""
        return f"{'compute' if self.ptx else 'sm'}_{self.architecture}"

    @classmethod
    def named(cls, name: str) -> "Target":
        kind, architecture = name.split("_")
        return cls(int(architecture), ptx=kind == "compute")

    def runs_on(self, architecture: int) -> bool:
        if architecture < self.architecture:
            return False
        if self.ptx or architecture == self.architecture:
            return True
        same_major = self.architecture // 10 == architecture // 10
        return same_major and _TEGRA.isdisjoint({self.architecture, architecture})


def targets_for(architectures: Iterable[int]) -> list[Target]:
    """Returns the fewest cubins that serve those GPUs, and one PTX for the later GPUs.

    That PTX is for the latest architecture that will do, because the kernels use the instructions
    of their target: before 90, for one, they cannot start early.
    """
    cubins: list[Target] = []
    for architecture in sorted(architectures):
        usable = (c for c in cubins if not c.architecture < _DOUBLED_FP32 <= architecture)
        if not any(cubin.runs_on(architecture) for cubin in usable):
            cubins.append(Target(architecture))
    served = [cubin.architecture for cubin in cubins]
    before_gaps = (
        one
        for one, following in pairwise(served)
        if following != one // 10 * 10 + 10 and not Target(one).runs_on(following)
    )
    return [*cubins, Target(next(before_gaps, served[-1]), ptx=True)] if cubins else []
