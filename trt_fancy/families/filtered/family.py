"""The filtered family's entry in the catalogue."""

from trt_fancy.families.family import Family, Traits
from trt_fancy.families.filtered.body import emit_body
from trt_fancy.families.filtered.sites import find_sites
from trt_fancy.families.filtered.worth import worth
from trt_fancy_plugins.ops.filtered.fir import Fir
from trt_fancy_plugins.ops.filtered.op import FilteredOp


def _described(fir: Fir, direction: str) -> str:
    """Describes a filter, as in "up 2 (12 taps)", or "blur (4x4 taps)" if it keeps the rate."""
    factors = "x".join(map(str, dict.fromkeys(fir.factors)))
    change = "blur" if factors == "1" else f"{direction} {factors}"
    sizes = fir.sizes if fir.full else dict.fromkeys(fir.sizes)
    return f"{change} ({'x'.join(map(str, sizes))} taps)" if max(sizes) > 1 else change


class Filtered(Family[FilteredOp]):
    operator = FilteredOp

    find_sites = staticmethod(find_sites)
    worth = staticmethod(worth)
    emit_body = staticmethod(emit_body)

    def body_variant(self, op: FilteredOp, rank: int | None) -> object:
        return len(op.pipeline.middle)

    def traits(self, op: FilteredOp) -> Traits:
        """The FP16 cast treats the node as a layer, like the convolutions that it replaces."""
        return Traits(
            power=2 if op.activation == "square" else None,
            averages=op.activation in ("linear", "square"),
            factors=(op.addend_gain, op.gain),
            bounds=(op.clamp_min, op.clamp_max, *op.params.values()),
        )

    def terms(self, op: FilteredOp) -> list[str]:
        filters = [
            _described(fir, direction)
            for direction, fir in (("up", op.up), ("down", op.down))
            if fir and max(*fir.sizes, *fir.factors) > 1
        ]
        scalars = {"gain": op.gain != 1, "clamp": op.clamped}
        return [*filters, *op.operands, *(name for name, present in scalars.items() if present)]
