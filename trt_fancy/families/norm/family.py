"""The normalisation family's entry in the catalogue."""

from trt_fancy.families.family import Family, Traits
from trt_fancy.families.norm.body import emit_body
from trt_fancy.families.norm.sites import find_sites
from trt_fancy.families.norm.worth import worth
from trt_fancy_plugins.ops.norm.op import Norm


class Normalisation(Family[Norm]):
    operator = Norm

    find_sites = staticmethod(find_sites)
    worth = staticmethod(worth)
    emit_body = staticmethod(emit_body)

    def traits(self, op: Norm) -> Traits:
        return Traits(
            factors=(op.addend_gain, op.gain),
            bounds=(op.clamp_min, op.clamp_max, *op.params.values()),
        )

    def reads(self, op: Norm) -> int:
        return 2 if op.kind in ("group", "response") else 1

    def terms(self, op: Norm) -> list[str]:
        others = {
            f"{op.before} first": op.before != "linear",
            "gain": op.gain != 1,
            "clamp": op.clamped,
        }
        return [*op.operands, *(name for name, present in others.items() if present)]
