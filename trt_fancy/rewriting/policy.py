"""Chooses which sites are replaced. docs/choosing.md explains `auto`."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from trt_fancy.families.catalogue import family_of
from trt_fancy.families.site import NativeLayers, Replacement, Site
from trt_fancy.graph.scope import Graph, Node
from trt_fancy.options import Options
from trt_fancy.rewriting.estimate import Estimate
from trt_fancy.rewriting.selection import matches
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.io.tensors import PRECISIONS

INEXACT_IN_TENSORRT = frozenset(
    {"elu", "selu", "sigmoid", "hard_sigmoid", "hard_swish", "swish", "gelu", "gelu_tanh", "mish"}
)
"""TensorRT's own FP16 kernel for these is more than 2 ULP off (docs/operators.md)."""


MIN_ELEMENTS = 1 << 20
"""Below this, a kernel's time is that of its launch."""

MIN_EXPECTED_GAIN = 0.05
"""Of the whole model's time. Less is not worth an engine that needs Python."""


_EXCLUDED, _INCLUDED, _REQUIRED = "--exclude", "--include", "TensorRT cannot import this node"


@dataclass(frozen=True)
class Decision:
    replacement: Replacement | None
    """None if the site is left as it is."""
    reason: str
    optional: bool = False
    """It was left for speed, and `--include` would take it."""
    saves: float | None = None
    """What `auto` expects its plugin to gain, in copies of its largest tensor."""
    part_of: str = ""
    """The key of the site that overlaps it, and is replaced instead."""
    gain: float | None = None
    """The share of the plain model's time that the cost model expects `auto`'s plugin to save."""


def site_names(site: Site) -> list[str]:
    names = (site.activation, site.op_type, site.output, site.key)
    return [*filter(None, names), *(node.name for node in site.nodes)]


def tuned_name(key: str, form: str | None) -> str:
    """Names a replacement in `Options.tuned`. With no native `form`, it is the site's plugin."""
    return key if form is None else f"native:{form}:{key}"


def form_of(replacement: Replacement | None) -> str | None:
    return replacement.form if isinstance(replacement, NativeLayers) else None


def running_type(site: Site, options: Options) -> str:
    dtype = site.info.dtype
    return PRECISIONS[options.precision] if dtype == "float32" else dtype


def _without_plugin(site: Site, why: str) -> Decision:
    """With no timing, only a native form that does less work is sure to be faster."""
    if sure := next((layers for layers in site.native if layers.does_less_work), None):
        return Decision(sure, "other layers do the same with less work")
    return Decision(None, why, optional=True)


def _auto(site: Site, options: Options) -> Decision:
    if not site.op or options.no_python:
        return _without_plugin(site, "only timing on a GPU tells whether other layers are faster")
    if site.scope.parent:
        why = "a plugin would split a loop or branch that TensorRT compiles whole"
        return _without_plugin(site, why)
    taken, reason, saves = family_of(site.op).worth(site, running_type(site, options))
    if not taken:
        return _without_plugin(site, reason)
    return Decision(site.replacements[0], reason, saves=saves)


def _decide(site: Site, options: Options) -> Decision:
    if site.refusal:
        return Decision(None, site.refusal)
    allowed = [r for r in site.replacements if not (options.no_python and r.needs_python)]
    if options.exclude and matches(options.exclude, site_names(site)):
        return Decision(None, _EXCLUDED)
    if site.required and not allowed:
        return Decision(site.replacements[0], f"{_REQUIRED}, so it is decomposed")
    if not allowed:
        return Decision(None, "--no-python")
    if options.include and matches(options.include, site_names(site)):
        return Decision(allowed[0], _INCLUDED)
    if options.sites == "none" and options.tuned is None:
        return Decision(None, "--sites none")
    if site.required:
        return Decision(allowed[0], _REQUIRED)
    if options.tuned is not None:
        named = [r for r in allowed if tuned_name(site.key, form_of(r)) in options.tuned]
        if named:
            return Decision(named[0], "chosen by timing")
        return Decision(None, "timing did not choose it", optional=True)
    # Among plugins, a form that merely replaces one layer with another has to be timed and checked.
    if options.sites == "all" and (site.op or options.no_python):
        return Decision(allowed[0], "--sites all")
    return _auto(site, options)


def _overlaps(sites: Iterable[Site]) -> dict[Site, list[Site]]:
    """Finds, for each site, the others with which it shares a node."""
    holders = defaultdict[Node, list[Site]](list)
    for site in (sites := list(sites)):
        for node in site.nodes:
            holders[node].append(site)
    return {
        site: list(dict.fromkeys(o for node in site.nodes for o in holders[node] if o is not site))
        for site in sites
    }


def _without_overlaps(
    decisions: dict[Site, Decision], saving: Callable[[Site], float] | None
) -> dict[Site, Decision]:
    """Of a region and the sites that it overlaps, keeps whichever has the greater `saving`, or with
    none the region. A site that was asked for, excluded or is required keeps the region away."""
    overlaps = _overlaps(site for site in decisions if not site.refusal)
    taken = {site for site in overlaps if decisions[site].replacement and not site.is_region}
    changed = {}
    for region in (site for site in overlaps if site.is_region):
        rivals = [site for site in overlaps[region] if site in taken]
        must_stay = any(site.required or decisions[site].reason == _INCLUDED for site in rivals)
        if any(decisions[site].reason == _EXCLUDED for site in overlaps[region]):
            changed[region] = Decision(None, _EXCLUDED)
        elif decisions[region].replacement and not must_stay:
            is_free = not (saving and rivals) or decisions[region].reason == _INCLUDED
            if is_free or (saving and saving(region) > sum(map(saving, rivals))):
                taken.difference_update(rivals)
                taken.add(region)
    for site in (site for site in overlaps if site not in taken and site not in changed):
        if other := next((other for other in overlaps[site] if other in taken), None):
            which = "a larger block that holds it" if other.is_region else "a site inside it"
            changed[site] = Decision(None, f"{which} is replaced instead", part_of=other.key)
    return decisions | changed


def _is_guess(decision: Decision) -> bool:
    """Whether it takes a plugin that was neither asked for nor is required."""
    is_plugin = decision.replacement and decision.replacement.needs_python
    return bool(is_plugin) and not decision.reason.startswith((_INCLUDED, _REQUIRED))


def _weighed(decisions: dict[Site, Decision], estimate: Estimate) -> dict[Site, Decision]:
    """Leaves the plugins of `auto` that are too small, that overlap better ones, or that together
    gain too little."""
    largest = {site: estimate.largest(site) for site, d in decisions.items() if _is_guess(d)}
    rated = [site for site in largest if decisions[site].saves]
    small = [site for site in rated if (estimate.count(largest[site]) or math.inf) < MIN_ELEMENTS]
    why = "the tensor is too small to repay a plugin"
    decisions = decisions | {site: _without_plugin(site, why) for site in small}

    def saving(site: Site) -> float:
        saves = decisions[site].saves
        return saves * estimate.copy_us(largest[site]) if saves else math.inf

    apart = _without_overlaps(decisions, saving)
    plugins = [site for site, d in apart.items() if d.replacement and d.replacement.needs_python]
    saved = {
        site: saving(site) if apart[site].saves else estimate.filters_us(site)
        for site in plugins
        if site in largest
    }
    passes = sum(estimate.copy_us(largest[site]) for site in (*saved, *small))
    total = estimate.layers_us() + sum(saved.values()) + passes
    if any(site not in largest or estimate.count(largest[site]) is None for site in plugins):
        return apart
    is_sure = not all(apart[site].saves for site in plugins)
    if is_sure or sum(saved.values()) >= MIN_EXPECTED_GAIN * total:
        return apart | {s: replace(apart[s], gain=us / (total or 1)) for s, us in saved.items()}
    why = "the model would gain too little to be worth needing Python"
    left = {site: _without_plugin(site, why) for site, d in decisions.items() if d.saves}
    return _without_overlaps(decisions | left, None)


def decide(
    graph: Graph, sites: Iterable[Site], options: Options, shapes: Mapping[str, Shape]
) -> dict[Site, Decision]:
    """No two of the sites that are replaced share a node.

    `shapes` are the usual ones of the model's inputs, as far as they are known.
    """
    decisions = {site: _decide(site, options) for site in sites}
    if (
        options.sites == "auto"
        and options.tuned is None
        and any(map(_is_guess, decisions.values()))
    ):
        return _weighed(decisions, Estimate(graph, shapes))
    return _without_overlaps(decisions, None)
