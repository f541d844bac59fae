"""Says what became of a model's plugins."""

from dataclasses import dataclass

from trt_fancy.conversion.trial import TrialResult
from trt_fancy.engine.build import Built

MIN_SPEEDUP = 1.03


@dataclass(frozen=True)
class Choice:
    """What became of the plugins."""

    kept: bool
    message: str
    speedup: float | None = None
    """The model's median time without them, over that with them. None if it was not timed."""
    failed: bool = False
    """They could not be built or run, or they gave wrong values."""


def judge(outcome: TrialResult, to_beat: float | None = 1) -> Choice:
    """`to_beat` is the speed-up without the plugins of `auto`, or None if it chose none."""
    if outcome.speedup is None:
        return Choice(True, f"The choice of plugins was not timed: {outcome.obstacle}")
    speedup = outcome.speedup / (to_beat or 1)
    ratio = f"With the plugins, the model runs at {speedup:.2f} times its speed without them"
    ratio += "" if isinstance(outcome.work, Built) else " (staged)"
    if to_beat and speedup < MIN_SPEEDUP:
        message = f"{ratio}. That is under {MIN_SPEEDUP}, so they are left out."
        return Choice(False, message, speedup)
    if outcome.difference:
        advice = "That is on random data. Check it on yours: trt-fancy compare --inputs."
        message = f"{ratio}, but its values differ. {outcome.difference} {advice}"
        return Choice(True, message, speedup)
    return Choice(True, f"{ratio}, and gives the same values.", speedup)
