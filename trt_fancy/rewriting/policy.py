"""Chooses which sites are replaced. docs/performance.md has the measurements behind `auto`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from trt_fancy.families.catalogue import family_of
from trt_fancy.families.site import Replacement, Site
from trt_fancy.graph.scope import Graph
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


@dataclass(frozen=True)
class Decision:
    replacement: Replacement | None
    """None if the site is left as it is."""
    reason: str
    optional: bool = False
    """It was left for speed, and `--sites all` would take it."""
    saves: float | None = None
    """What `auto` expects it to gain, in copies of its output."""


def site_names(site: Site) -> list[str]:
    return [site.activation, site.op_type, site.output, *(node.name for node in site.nodes)]


def running_type(site: Site, options: Options) -> str:
    dtype = site.info.dtype
    return PRECISIONS[options.precision] if dtype == "float32" else dtype


def _auto(site: Site, options: Options) -> Decision:
    if site.scope.parent:
        reason = "a plugin would split a loop or branch that TensorRT compiles whole"
        return Decision(None, reason, optional=True)
    taken, reason, saves = family_of(site.op).worth(site, running_type(site, options))
    return Decision(
        site.replacements[0] if taken else None, reason, optional=not taken, saves=saves
    )


def _decide(site: Site, options: Options) -> Decision:
    if site.refusal:
        return Decision(None, site.refusal)
    best = site.replacements[0]
    if options.exclude and matches(options.exclude, site_names(site)):
        return Decision(None, "--exclude")
    if options.include and matches(options.include, site_names(site)):
        return Decision(best, "--include")
    if options.sites == "none" and options.tuned is None:
        return Decision(None, "--sites none")
    if site.required:
        return Decision(best, "TensorRT cannot import this node")
    if options.tuned is not None:
        chosen = site.output in options.tuned
        return Decision(
            best if chosen else None,
            f"timed as {'faster' if chosen else 'no faster'}",
            optional=not chosen,
        )
    return Decision(best, "--sites all") if options.sites == "all" else _auto(site, options)


def _weighed(
    chosen: Mapping[Site, float], estimate: Estimate, others_need_python: bool
) -> dict[Site, str]:
    """Of the sites that `auto` would take, with what each saves, those to leave after all."""
    left = {
        site: "the tensor is too small to repay a plugin"
        for site in chosen
        if (count := estimate.count(site.output)) is not None and count < MIN_ELEMENTS
    }
    large = [site for site in chosen if site not in left]
    if others_need_python or any(estimate.count(site.output) is None for site in large):
        return left
    gain = sum(chosen[site] * estimate.copy_us(site.output) for site in large)
    total = estimate.layers_us() + gain + sum(estimate.copy_us(site.output) for site in chosen)
    if gain < MIN_EXPECTED_GAIN * total:
        left |= dict.fromkeys(large, "the model would gain too little to be worth needing Python")
    return left


def decide(
    graph: Graph, sites: Iterable[Site], options: Options, shapes: Mapping[str, Shape]
) -> dict[Site, Decision]:
    """`shapes` are the usual ones of the model's inputs, as far as they are known."""
    decisions = {site: _decide(site, options) for site in sites}
    chosen = {site: d.saves for site, d in decisions.items() if d.replacement and d.saves}
    if chosen:
        others = any(
            d.replacement and d.replacement.needs_python and site not in chosen
            for site, d in decisions.items()
        )
        left = _weighed(chosen, Estimate(graph, shapes), others)
        decisions |= {site: Decision(None, why, optional=True) for site, why in left.items()}
    return decisions
