"""Says what became of a model's plugins and native forms."""

from dataclasses import dataclass, field

from trt_fancy.conversion.trial import TrialResult
from trt_fancy.engine.build import Built
from trt_fancy.timing.layers import LayerTiming

MIN_SPEEDUP = 1.03


@dataclass(frozen=True)
class TuningTrial:
    """One candidate, timed against the plain engine. `group` says what kind it is."""

    group: str
    sites: int
    speedup: float
    kept: bool


@dataclass(frozen=True)
class Choice:
    """What became of the plugins, and how fast the model is with and without them.

    Args:
        kept: Whether the plugins stay.
        message: Why, or why not.
        speedup: The model's time without them, over that with them. None if no plugins
            were timed.
        failed: Replacements could not be built or run, or they gave wrong values.
        plain_ms: The time of plain TensorRT, if it was measured.
        no_python_ms: The time of the fastest engine that needs no Python, if `auto` sought one.
        plugins_ms: The best time with plugins, kept or not.
        sites: The replacements that were chosen, for `Options.tuned`.
        trials: The candidates that were timed.
        plain_layers: The profile of the plain engine, if one was made.
        layers: That of what was chosen, unless that is the plain engine.
    """

    kept: bool
    message: str
    speedup: float | None = None
    failed: bool = False
    plain_ms: float | None = None
    no_python_ms: float | None = None
    plugins_ms: float | None = None
    sites: list[str] = field(default_factory=list)
    trials: list[TuningTrial] = field(default_factory=list)
    plain_layers: list[LayerTiming] = field(default_factory=list, repr=False)
    layers: list[LayerTiming] = field(default_factory=list, repr=False)

    @property
    def figures(self) -> str:
        """The times in one line, or "" if nothing was timed."""
        if not (plain := self.plain_ms):
            return ""
        others = {"Without Python": self.no_python_ms, "With plugins": self.plugins_ms}
        timed = [f"{name}: {ms:.3f} ms ({plain / ms:.2f}x)." for name, ms in others.items() if ms]
        return " ".join([f"Plain TensorRT: {plain:.3f} ms.", *timed])


def _with_values(ratio: str, outcome: TrialResult) -> str:
    if outcome.difference:
        advice = "That is on random data. Check it on yours: trt-fancy compare --inputs."
        return f"{ratio}, but its values differ. {outcome.difference} {advice}"
    return f"{ratio}, and gives the same values."


def judge(outcome: TrialResult, to_beat: float | None = 1, others_stay: bool = False) -> Choice:
    """`to_beat` is the speed-up without the plugins of `auto`, or None if it chose none.

    If `others_stay`, that is the speed-up with the plugins that were asked for or are required.
    """
    if outcome.speedup is None:
        return Choice(True, f"The choice of plugins was not timed: {outcome.obstacle}")
    speedup = outcome.speedup / (to_beat or 1)
    which = "the sites that auto added" if others_stay else "the plugins"
    ratio = f"With {which}, the model runs at {speedup:.2f} times its speed without them"
    ratio += "" if isinstance(outcome.work, Built) else " (staged)"
    if to_beat and speedup < MIN_SPEEDUP:
        message = f"{ratio}. That is under {MIN_SPEEDUP}, so they are left out."
        return Choice(False, message, speedup)
    return Choice(True, _with_values(ratio, outcome), speedup)


def of_native_forms(outcome: TrialResult) -> str:
    """What to say of an engine with native forms that is chosen."""
    if outcome.speedup is None:
        return f"The choice of other layers was not timed: {outcome.obstacle}"
    ratio = f"In other layers of TensorRT's own, it runs at {outcome.speedup:.2f} times its speed"
    return _with_values(ratio, outcome)
