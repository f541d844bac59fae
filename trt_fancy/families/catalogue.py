"""The operator families."""

from typing import Any

from trt_fancy.families.convolutions.channels import find_paddings as find_paddings
from trt_fancy.families.convolutions.runs import join_runs as join_runs
from trt_fancy.families.convolutions.sites import find_convolutions
from trt_fancy.families.family import Family
from trt_fancy.families.filtered.family import Filtered
from trt_fancy.families.norm.family import Normalisation
from trt_fancy.families.pointwise.family import Pointwise
from trt_fancy.families.region.family import Regions
from trt_fancy.families.region.sites import find_regions
from trt_fancy.families.site import Site
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.ops.operator import BaseOperator

_WRITTEN = (Normalisation(), Filtered(), Pointwise())
"""The families whose kernels are written by hand. Larger blocks come first, or their pieces would
be claimed one by one."""
FAMILIES: tuple[Family[Any], ...] = (*_WRITTEN, Regions())


def family_of(op: BaseOperator | None) -> Family[Any]:
    return next(family for family in FAMILIES if isinstance(op, family.operator))


def find_sites(root: Scope) -> list[Site]:
    """In graph order within each scope."""
    sites: list[Site] = []
    claimed: set[Node] = set()
    for family in _WRITTEN:
        sites += family.find_sites(root, claimed)
        claimed.update(node for site in sites if not site.refusal for node in site.nodes)
    sites += find_regions(root, sites)
    sites += find_convolutions(root, claimed)
    order = {scope: index for index, scope in enumerate(root.walk())}
    return sorted(sites, key=lambda site: (order[site.scope], site.nodes[-1].index))
