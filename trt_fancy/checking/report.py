"""What the check found, and what the repair did."""

import math
from dataclasses import dataclass, field


def _percent(share: float) -> str:
    if share < 1e-6:
        return "under 0.0001%"
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


@dataclass(frozen=True)
class OutputCheck:
    """How far one output is from the original's.

    Args:
        name: The output's name.
        error: Its RMS error over its spread, or for labels the share that differs. None if it has
            another length than the original's, and its length depends on the data.
        limit: The most that it may have.
        varies: The limit was raised, because the original varies that much by itself.
        problem: What is wrong with it besides, if anything.
    """

    name: str
    error: float | None
    limit: float
    varies: bool = False
    problem: str = ""

    @property
    def is_inconclusive(self) -> bool:
        """Whether the output cannot show a fault, for its wide limit or its other length."""
        return self.limit > 0.5 or self.error is None

    @property
    def error_ratio(self) -> float:
        """The error over the limit. The output passes up to 1."""
        return math.inf if self.problem else (self.error or 0) / self.limit

    def __str__(self) -> str:
        if self.problem:
            return f"{self.name!r} {self.problem}"
        if self.error is None:
            return f"{self.name!r} has about the original's length and spread"
        off = (
            f"{self.name!r} is {_percent(self.error)} off"
            if self.error
            else f"{self.name!r} agrees"
        )
        if self.varies:
            return f"{off}, where the original's own variation allows {_percent(self.limit)}"
        return f"{off}, where {_percent(self.limit)} is allowed" if self.error_ratio > 1 else off


@dataclass(frozen=True)
class Repair:
    """What made a wrong result right.

    Args:
        fault: What was wrong at first.
        steps: What was done about it.
        cost: What that costs.
        flags: The flags that do the same with no search.
        without: The flags that must then be left out, in words.
    """

    fault: str
    steps: list[str]
    cost: str
    flags: str
    without: str = ""

    def __str__(self) -> str:
        done = " ".join(self.steps)
        use = f"leave out {self.without} and use" if self.without else "use"
        return f"At first {self.fault}. {done} {self.cost} To repeat this, {use}: {self.flags}"


@dataclass(frozen=True)
class Check:
    """How the result compares with the original model.

    Args:
        gpu: The GPU that it ran on, or "" for the CPU.
        is_random: Whether the data was random.
        shapes: The distinct sets of input shapes that were run, on random data too.
        outputs: Each output's worst error. Empty if the check could not be made.
        repair: What was done, if it was wrong at first.
        warnings: What could not be checked, and why.
        left_out: Which of the "min" and "max" shapes would have taken too long.
        seconds: What the check and any repair added to the time of making the result.
    """

    gpu: str = ""
    is_random: bool = True
    shapes: list[str] = field(default_factory=list)
    outputs: list[OutputCheck] = field(default_factory=list)
    repair: Repair | None = None
    warnings: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    seconds: float = field(default=0, compare=False)

    def __str__(self) -> str:
        if not self.outputs:
            return "Not checked against the original."
        data = "random data" if self.is_random else "your inputs"
        if len(self.shapes) > 1:
            data += f"{'' if self.is_random else ' and random data'} at {len(self.shapes)} shapes"
        if self.left_out:
            data += f" (the {' and '.join(self.left_out)} shapes would take too long)"
        outputs = "; ".join(map(str, self.outputs))
        return f"Checked against the original on the {self.gpu or 'CPU'}, with {data}: {outputs}."

    @property
    def doubts(self) -> list[str]:
        """The warnings and the repair, which the user should not miss."""
        return [
            *self.warnings,
            *([f"The result was repaired. {self.repair}"] if self.repair else []),
        ]

    @property
    def lines(self) -> list[str]:
        return [*self.doubts, str(self)]
