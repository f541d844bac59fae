"""Keeps how each candidate fared, and tells the user."""

import math
from collections.abc import Mapping
from dataclasses import replace

from trt_fancy.conversion.candidates import Candidates, Tried
from trt_fancy.conversion.verdict import Choice, TuningTrial, judge, of_native_forms
from trt_fancy.rewriting.report import with_reasons
from trt_fancy.rewriting.rewrite import Rewrite
from trt_fancy.timing.bench import NOISE
from trt_fancy.timing.layers import LayerTiming, total_us
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.trt.flavour import flavour


def _speed(tried: Tried) -> float:
    return tried.result.speedup or math.inf


def _names(result: Rewrite) -> set[str]:
    return {name for _, name in result.replaced}


class Outcomes:
    """`_least` is what the model gets in any case, unless that is the plain engine."""

    def __init__(self, candidates: Candidates, given: Rewrite) -> None:
        self._candidates, self._given = candidates, given
        self._options, self._needed = candidates.options, given
        self._least: Tried | None = None
        self._native: list[Tried] = []
        self._plugins: list[Tried] = []
        self._errors: dict[bool, FancyError] = {}
        """The first failure of a candidate with plugins, under True, and of one without."""
        self._has_sought_native = self._has_skipped = False
        self._reasons: Mapping[str, str] | None = None
        self._plain_layers: list[LayerTiming] = []
        self._can_host = candidates.path != "engine" or flavour().hosts_plugins

    @property
    def _is_best_known(self) -> bool:
        """Whether the engines that need no Python have been compared."""
        return self._has_sought_native and not self._has_skipped

    def _without_python(self) -> Tried | None:
        """The best candidate that needs no Python, or None if that is the plain engine."""
        asked = [self._least] if self._least and not self._least.rewrite.plugin_nodes else []
        gaining = [tried for tried in self._native if _speed(tried) > 1 + NOISE]
        return max([*asked, *gaining], key=_speed, default=None)

    def _with_plugins(self) -> Tried | None:
        return max(self._plugins, key=_speed, default=None)

    def _verdict(self, base: Tried | None, best: Tried | None) -> Choice | None:
        """`base` is what the model gets unless the plugins of `best` beat it."""
        has_plugins = bool(base and base.rewrite.plugin_nodes)
        choice, rest, errors = None, "", dict(self._errors)
        if best:
            choice = judge(best.result, (base and base.result.speedup) or 1, has_plugins)
            base = best if choice.kept else base
        elif error := errors.pop(True, None):
            which = "The plugins that auto chose" if has_plugins else "The plugins"
            message = f"{which} failed, so the model is built without them. {error}"
            choice = Choice(False, message, failed=True)
        elif not self._can_host and self._given.plugin_nodes:
            choice = Choice(
                False,
                f"{flavour().label} cannot put plugins in an engine, so this one is built without "
                "those that auto chose. Leave out --path engine to run them staged.",
            )
        if base and base is best:
            rest = ""
        elif base and has_plugins and choice:
            rest = f"The other {base.rewrite.plugin_nodes} plugin(s) stay. {base.result.difference}"
        elif base and has_plugins and (base.why_staged or self._candidates.could_run):
            choice = judge(base.result, None)
        elif base and not has_plugins:
            choice, rest = choice or Choice(False, ""), of_native_forms(base.result)
        elif not choice and (self._plain_layers or self._native or errors):
            choice = Choice(
                False, "No replacement was found to gain, so the engine is plain TensorRT's."
            )
        if not choice:
            return None
        parts = (choice.message, rest.strip(), base.why_staged if base else "")
        dropped = (f"A candidate failed, and was dropped. {error}" for error in errors.values())
        message = " ".join(filter(None, (*parts, *dropped)))
        return replace(choice, message=message, failed=choice.failed or bool(errors and not base))

    def _with_figures(
        self, choice: Choice, winner: Tried | None, native: Tried | None, best: Tried | None
    ) -> Choice:
        timed = [t for t in (self._least, *self._native, *self._plugins) if t and t.result.speedup]
        profiled = total_us(self._plain_layers) / 1000
        plain_ms = next((t.result.plain_ms for t in timed if t.result.plain_ms), profiled) or None

        def ms(tried: Tried | None) -> float | None:
            speedup = tried.result.speedup if tried else 1
            return plain_ms / speedup if plain_ms and speedup else None

        trials = [
            TuningTrial(
                "with plugins" if tried.rewrite.plugin_nodes else "without Python",
                len(tried.rewrite.replaced),
                _speed(tried),
                tried is winner or tried is native,
            )
            for tried in timed
        ]
        sites = _names(winner.rewrite) if winner else set()
        if winner and native:  # for the engine beside a program, and for --no-python
            plugins = {s.key for s in winner.rewrite.sites if s.rewritten and s.form is None}
            sites |= {
                s.replacement for s in native.rewrite.sites if s.rewritten and s.key in plugins
            }
        return replace(
            choice,
            plain_ms=plain_ms,
            no_python_ms=ms(native) if native or self._is_best_known else None,
            plugins_ms=ms(best) if best else None,
            sites=sorted(sites),
            trials=trials,
            plain_layers=self._plain_layers,
            layers=winner.result.layers if winner else [],
        )

    def _reported(self, result: Rewrite) -> Rewrite:
        """With the true reasons for the sites that were left."""
        if result is self._given and self._reasons is None:
            return result
        lost = "timing showed too little gain" if self._plugins or self._native else ""
        reasons = {
            site.key: (lost or "its plugin could not be used") if site.rewritten else site.reason
            for site in self._given.sites
            if site.optional or (site.rewritten and self._reasons is None)
        }
        return with_reasons(result, {**reasons, **(self._reasons or {})})
