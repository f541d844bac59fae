"""A filtered activation under construction, and which neighbours its kernel has a place for."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from trt_fancy.families.block import Block
from trt_fancy.families.filtered.native import native_forms
from trt_fancy.families.filtered.resamplers import Resampler
from trt_fancy.families.pointwise.neighbours import Fusion
from trt_fancy.families.refusals import plugin_site
from trt_fancy.families.site import Site
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Scope
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.ops.filtered.op import OPERANDS, FilteredOp


def _fold(terms: dict[str, Operand], role: str, factor: float) -> bool:
    """Multiplies an operand, which may be absent, by a number. Fails for a run-time tensor."""
    if factor != 1:
        if isinstance(value := terms.get(role, np.ones(())), str):
            return False
        terms[role] = value * factor
    return True


@dataclass(frozen=True)
class FilterBlock(Block):
    """`up` and `down` resample before and after the activation. One Resampler may be both.

    Each `with_` method returns the larger block, or None if the kernel has no place for the terms.
    """

    up: Resampler | None = None
    down: Resampler | None = None

    @classmethod
    def of(cls, resampler: Resampler, scope: Scope) -> Self:
        """Returns the block of one resampler, whose bias is still to be added."""
        down = resampler if resampler.resampling.downsamples else None
        up = resampler if resampler.resampling.upsamples or not down else None
        return cls(scope, resampler.nodes, resampler.entry, resampler.output, up=up, down=down)

    @property
    def resamplers(self) -> list[Resampler]:
        return [resampler for resampler in (self.up, self.down) if resampler]

    def _shape(self, value: Operand) -> tuple[Any, ...] | None:
        return self.scope.optimistic.shape(value) if isinstance(value, str) else value.shape

    def _fits(self, value: Operand, beside: str) -> bool:
        """Whether `value` is proven to broadcast to the shape of `beside`, without enlarging it."""
        shape, whole = self._shape(value), self.scope.optimistic.shape(beside) or ()
        if shape is None or len(shape) > len(whole):
            return False
        pairs = zip(reversed(shape), reversed(whole), strict=False)
        return all(a in (1, b) or (isinstance(b, int) and b > 1) for a, b in pairs)

    @property
    def _axes(self) -> int:
        return len(self.resamplers[0].resampling.axes)

    def _is_per_channel(self, value: Operand, beside: str) -> bool:
        return self._fits(value, beside) and set((self._shape(value) or ())[-self._axes :]) <= {1}

    def with_pre(self, fusion: Fusion) -> Self | None:
        """Absorbs  x * pre_scale + pre_bias."""
        op, terms = fusion.op, dict(fusion.operands)
        if "addend" in terms and "bias" not in terms and op.addend_gain == 1:
            terms["bias"] = terms.pop("addend")
        if "addend" in terms or not _fold(terms, "scale", op.pre_gain):
            return None
        if not all(self._is_per_channel(value, fusion.entry) for value in terms.values()):
            return None
        renamed = {f"pre_{role}": value for role, value in terms.items()}
        return self.with_nodes(*fusion.nodes, entry=fusion.entry).with_operands(**renamed)

    def _with_middle(self, fusion: Fusion, **changes: Any) -> Self | None:
        """Absorbs  clamp(gain * f(u * scale + bias + addend_gain * addend))."""
        op, terms, beside = fusion.op, dict(fusion.operands), fusion.entry
        gains, addend_gain = {"bias": 1.0, "addend": op.addend_gain}, 1.0
        for value, gain in [(terms.pop(role), gains[role]) for role in gains if role in terms]:
            if gain == 1 and "bias" not in terms and self._is_per_channel(value, beside):
                terms["bias"] = value
            elif "addend" not in terms and self._fits(value, beside):
                terms["addend"], addend_gain = value, gain
            else:
                return None
        if terms.keys() - {"scale", "bias", "addend"} or not _fold(terms, "scale", op.pre_gain):
            return None
        per_channel = (terms.get("scale", np.ones(())), *fusion.tensor_params.values())
        if not all(self._is_per_channel(value, beside) for value in per_channel):
            return None
        block = self.with_nodes(*fusion.nodes, **changes).with_activation(op, fusion.tensor_params)
        return block.with_operands(**terms).with_attributes(addend_gain=addend_gain)

    def with_activation_after(self, fusion: Fusion) -> Self | None:
        return self._with_middle(fusion, output=fusion.output)

    def with_activation_before(self, fusion: Fusion) -> Self | None:
        block = self._with_middle(fusion, entry=fusion.entry, up=None, down=self.resamplers[0])
        return block if block and "addend" not in block.operands else None

    def with_down(self, down: Resampler) -> Self | None:
        if down.resampling.upsamples or down.channels or "addend" in self.operands:
            return None
        return self.with_nodes(*down.nodes, down=down, output=down.output)

    def with_post(self, fusion: Fusion) -> Self | None:
        """Absorbs  y * post_scale + residual."""
        terms = dict(fusion.operands)
        if not _fold(terms, "gate", fusion.op.gain):
            return None
        if "gate" in terms and not self._is_per_channel(terms["gate"], self.output):
            return None
        if "offset" in terms and not self._fits(terms["offset"], self.output):
            return None
        renamed = {{"gate": "post_scale", "offset": "residual"}[r]: v for r, v in terms.items()}
        return self.with_nodes(*fusion.nodes, output=fusion.output).with_operands(**renamed)

    def _terms(self, op: FilteredOp) -> list[Operand]:
        """Returns the inputs of `op`, in the shapes that they have in the graph."""
        operands = (self.operands[role] for role in op.operands)
        return [self.entry, *operands, *self.tensor_params.values()]

    def _inputs(self, op: FilteredOp) -> tuple[list[Operand], dict[int, tuple[int, ...]]]:
        """Returns the site's inputs and reshapes. Per-channel operands lose their trailing 1s."""
        inputs, reshapes = self._terms(op), {}
        if channels := self.resamplers[0].channels:
            reshapes[0] = (-1, channels, *[0] * self._axes)
        for position, value in enumerate(inputs):
            kept = (self._shape(value) or ())[: -self._axes]
            if not isinstance(value, str):
                whole = op.may_be_full_size(position)
                flat = (-1,) if math.prod(kept[:-1]) == 1 else kept
                inputs[position] = (value if whole else value.reshape(flat)).astype(np.float32)
            elif not op.may_be_full_size(position):
                reshapes[position] = (0,) * len(kept) or (1,)
        return inputs, reshapes

    def site(self) -> Site:
        scope, activation = self.scope, self.attributes.get("activation", "linear")
        nodes = sorted(self.replaced_nodes, key=lambda node: node in self.nodes)
        site = Site(scope, nodes, self.resamplers[0].anchor, activation, block="filter")
        if self._axes > 2:
            return replace(site, refusal="it filters three axes, and the kernel takes one or two")
        try:
            op = FilteredOp(
                operands=tuple(role for role in OPERANDS if role in self.operands),
                tensor_params=tuple(self.tensor_params),
                up=self.up.resampling.as_up() if self.up else None,
                down=self.down.resampling.as_down() if self.down else None,
                **self.attributes,
            )
        except FancyError as error:
            return replace(site, refusal=f"it is past the kernel's limits. {error}".rstrip("."))
        inputs, reshapes = self._inputs(op)
        site = plugin_site(scope, nodes, site.anchor, op, inputs, reshapes=reshapes, block="filter")
        return site if site.refusal else replace(site, native=native_forms(site, self._terms(op)))
