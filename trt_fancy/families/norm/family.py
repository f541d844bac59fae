"""The normalisation family, as the tool sees it."""

from collections.abc import Iterable, Set

from trt_fancy.families.family import Family, Traits, Worth
from trt_fancy.families.norm.body import emit_body
from trt_fancy.families.norm.sites import find_sites
from trt_fancy.families.norm.worth import worth
from trt_fancy.families.site import Site
from trt_fancy.graph.emitter import Emitter
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.ops.norm.op import Norm


class Normalisation(Family[Norm]):
    operator = Norm

    def find_sites(self, root: Scope, claimed: Set[Node]) -> Iterable[Site]:
        return find_sites(root, claimed)

    def worth(self, site: Site, dtype: str) -> Worth:
        return worth(site, dtype)

    def emit_body(self, op: Norm, out: Emitter, rank: int | None) -> str:
        assert rank, "a node whose rank is not known is refused"
        return emit_body(op, out, rank)

    def traits(self, op: Norm) -> Traits:
        return Traits(
            factors=(op.addend_gain, op.gain),
            bounds=(op.clamp_min, op.clamp_max, *op.params.values()),
        )

    def terms(self, op: Norm) -> list[str]:
        others = {
            f"{op.before} first": op.before != "linear",
            "gain": op.gain != 1,
            "clamp": op.clamped,
        }
        return [*op.operands, *(name for name, present in others.items() if present)]
