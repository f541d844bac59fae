"""Chooses which sites become plugins. docs/performance.md has the measurements behind `auto`."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from trt_fancy.families.catalogue import family_of
from trt_fancy.families.site import Site
from trt_fancy.graph.dtypes import PRECISIONS
from trt_fancy.options import Options

INEXACT_IN_TENSORRT = frozenset(
    {"elu", "selu", "sigmoid", "hard_sigmoid", "hard_swish", "swish", "gelu", "gelu_tanh", "mish"}
)
"""TensorRT's own FP16 kernel for these is more than 2 ULP off (docs/operators.md)."""


@dataclass(frozen=True)
class Decision:
    rewritten: bool
    reason: str
    optional: bool = False
    """It was left for speed, and `--sites all` would take it."""


def matches(patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    """The patterns that match any of the names. Names such as `a[0]` also match literally."""
    names = list(names)
    return [p for p in patterns if any(name == p or fnmatchcase(name, p) for name in names)]


def site_names(site: Site) -> list[str]:
    return [site.activation, site.op_type, site.output, *(node.name for node in site.nodes)]


def running_type(site: Site, options: Options) -> str:
    own = site.info.dtype
    return PRECISIONS[options.precision] if own == "float32" else own


def _auto(site: Site, options: Options) -> Decision:
    if site.scope.parent:
        reason = "a plugin would split a loop or branch that TensorRT compiles whole"
        return Decision(False, reason, optional=True)
    taken, reason = family_of(site.op).worth(site, running_type(site, options))
    return Decision(taken, reason, optional=not taken)


def decide(site: Site, options: Options) -> Decision:
    if site.refusal:
        return Decision(False, site.refusal)
    if options.exclude and matches(options.exclude, site_names(site)):
        return Decision(False, "--exclude")
    if options.include and matches(options.include, site_names(site)):
        return Decision(True, "--include")
    if options.sites == "none" and options.tuned is None:
        return Decision(False, "--sites none")
    if site.required:
        return Decision(True, "TensorRT cannot import this node")
    if options.tuned is not None:
        chosen = site.output in options.tuned
        return Decision(
            chosen, f"timed as {'faster' if chosen else 'no faster'}", optional=not chosen
        )
    return Decision(True, "--sites all") if options.sites == "all" else _auto(site, options)
