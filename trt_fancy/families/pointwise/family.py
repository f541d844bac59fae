"""The pointwise family's entry in the catalogue."""

from trt_fancy.families.family import Family, Traits
from trt_fancy.families.pointwise.body import emit_body
from trt_fancy.families.pointwise.sites import find_sites
from trt_fancy.families.pointwise.worth import worth
from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.ops.pointwise.op import Op

_SQUASHING = ("hard_sigmoid", "log", "sigmoid", "softsign", "tanh")
_LIKE = {"linear": "Identity", "hard_tanh": "Clip", "relu6": "Clip"}
_KEEP_COUNTS = ("abs", "ceil", "clip", "floor", "relu")


class Pointwise(Family[Op]):
    operator = Op

    find_sites = staticmethod(find_sites)
    worth = staticmethod(worth)
    emit_body = staticmethod(emit_body)

    def body_variant(self, op: Op, rank: int | None) -> object:
        return len(op.steps), rank if op.axes else None

    def traits(self, op: Op) -> Traits:
        return Traits(
            power={"square": 2, "sqrt": 0.5}.get(op.activation, op.params.get("factor")),
            keeps_counts=op.activation in _KEEP_COUNTS,
            squashes=op.activation in _SQUASHING and len(op.steps) == 1,
            factors=(op.pre_gain, op.addend_gain, op.gain),
            bounds=(op.clamp_min, op.clamp_max, *op.params.values()),
            like=_LIKE.get(op.activation) or get_activation(op.activation).onnx_op or "?",
        )

    def terms(self, op: Op) -> list[str]:
        scalars = {"pre_gain": op.pre_gain != 1, "gain": op.gain != 1, "clamp": op.clamped}
        return [*op.operands, *(name for name, present in scalars.items() if present)]
