"""The pointwise family, as the tool sees it."""

from collections.abc import Iterable, Set

from trt_fancy.families.family import Family, Traits, Worth
from trt_fancy.families.pointwise.body import emit_body
from trt_fancy.families.pointwise.sites import find_sites
from trt_fancy.families.pointwise.worth import worth
from trt_fancy.families.site import Site
from trt_fancy.graph.emitter import Emitter
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.ops.pointwise.op import Op

_SQUASHING = ("hard_sigmoid", "log", "sigmoid", "softsign", "tanh")
_LIKE = {"linear": "Identity", "hard_tanh": "Clip", "relu6": "Clip"}
_KEEP_COUNTS = ("abs", "ceil", "clip", "floor", "relu")


class Pointwise(Family[Op]):
    operator = Op

    def find_sites(self, root: Scope, claimed: Set[Node]) -> Iterable[Site]:
        return find_sites(root, claimed)

    def worth(self, site: Site, dtype: str) -> Worth:
        return worth(site, dtype)

    def emit_body(self, op: Op, out: Emitter, rank: int | None) -> str:
        return emit_body(op, out, rank)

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
