"""Chooses which sites become plugins. docs/performance.md has the measurements behind `auto`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from trt_fancy.dtypes import PRECISIONS
from trt_fancy.graph.chains import LINEAR_LAYERS
from trt_fancy.graph.sites import Site
from trt_fancy.options import Options
from trt_fancy_plugins.registry import get_activation

INEXACT_IN_TENSORRT = frozenset(
    {"elu", "selu", "sigmoid", "hard_sigmoid", "hard_swish", "swish", "gelu", "gelu_tanh", "mish"}
)
"""TensorRT's own FP16 kernel for these is more than 2 ULP off (docs/operators.md)."""

MIN_ELEMENTS = {"heavy": 1 << 20, "moderate": 1 << 22}
"""By cost class. Below this, the extra launch costs as much as the faster maths saves."""

ASSUMED_BATCH = 32
"""Stands for a dimension that no shape was given for."""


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
    def leave(reason: str) -> Decision:
        return Decision(False, reason, optional=True)

    if site.scope.parent:
        return leave("a plugin would split a loop or branch that TensorRT compiles whole")
    cost = get_activation(site.activation).cost
    if cost == "cheap":
        if site.producer in LINEAR_LAYERS:
            return leave(f"TensorRT fuses it into the {site.producer} for free")
        return leave("TensorRT fuses cheap maths with its neighbours")
    if site.producer in ("Gemm", "MatMul"):
        return leave(f"TensorRT hides its cost behind the {site.producer}")
    if running_type(site, options) == "float32":
        return leave("in FP32, TensorRT's own kernels keep up")
    sizes = site.info.sizes
    count = math.prod(size if size >= 0 else ASSUMED_BATCH for size in sizes)
    if site.info.shape is not None and sizes.count(-1) < 2 and count < MIN_ELEMENTS[cost]:
        return leave("the tensor is too small to repay a separate kernel")
    return Decision(True, "costly maths, which the plugin runs at memory speed")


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
