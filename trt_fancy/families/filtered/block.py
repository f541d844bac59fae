"""A filtered activation as it is put together, and which pointwise terms it has room for.

Each `with_` method gives the larger block, or None if the kernel has no place for the terms.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from trt_fancy.families.filtered.runs import Run
from trt_fancy.families.pointwise.chains import Chain
from trt_fancy.families.site import Site
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Node
from trt_fancy.graph.shapes.symbolic import Symbols
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.ops.filtered.op import FILTERED, OPERANDS, FilteredOp
from trt_fancy_plugins.ops.pointwise.op import Op

_Terms = dict[str, Operand]


def _built(chain: Chain) -> tuple[Op, _Terms, list[Operand]] | None:
    """The chain's Op, its operands by role, and its activation's tensor parameters."""
    try:
        op, values = chain.terms.build()
    except FancyError:  # the pointwise family meets the same nodes, and gives the reason
        return None
    count = len(op.operands)
    terms = dict(zip(op.operands, values[:count], strict=True))
    return None if op.axes else (op, terms, values[count:])


def _fold(terms: _Terms, role: str, factor: float) -> bool:
    """Multiplies an operand, present or not, by a number."""
    if factor != 1:
        if isinstance(value := terms.get(role, np.ones(())), str):
            return False
        terms[role] = value * factor
    return True


@dataclass(frozen=True)
class Block:
    """`up` and `down` are the runs on either side of the activation, which is `middle`.

    A run that both upsamples and downsamples stands for both.
    """

    symbols: Symbols
    nodes: tuple[Node, ...]
    entry: str
    output: str
    up: Run | None
    down: Run | None
    middle: Op = field(default_factory=Op)
    operands: Mapping[str, Operand] = field(default_factory=dict)
    params: tuple[Operand, ...] = ()

    @classmethod
    def of(cls, run: Run, symbols: Symbols) -> Self:
        """The run alone, but for its bias."""
        down = run if run.resampling.downsamples else None
        up = run if run.resampling.upsamples or not down else None
        return cls(symbols, tuple(run.nodes), run.entry, run.output, up, down)

    @property
    def runs(self) -> list[Run]:
        return [run for run in (self.up, self.down) if run]

    def _shape(self, value: Operand) -> tuple[Any, ...] | None:
        return self.symbols.shape(value) if isinstance(value, str) else value.shape

    def _fits(self, value: Operand, beside: str) -> bool:
        """Whether it is proved to broadcast to the shape of `beside`, and not to stretch it."""
        own, whole = self._shape(value), self.symbols.shape(beside) or ()
        if own is None or len(own) > len(whole):
            return False
        pairs = zip(reversed(own), reversed(whole), strict=False)
        return all(a in (1, b) or (isinstance(b, int) and b > 1) for a, b in pairs)

    @property
    def _axes(self) -> int:
        return len(self.runs[0].resampling.axes)

    def _is_per_channel(self, value: Operand, beside: str) -> bool:
        return self._fits(value, beside) and set((self._shape(value) or ())[-self._axes :]) <= {1}

    def _grown(self, nodes: list[Node], terms: _Terms, **changes: Any) -> Self:
        operands = {**self.operands, **terms}
        return replace(self, nodes=(*self.nodes, *nodes), operands=operands, **changes)

    @property
    def is_closed(self) -> bool:
        """Whether nothing outside needs one of the values that the block hides."""
        measures = self.symbols.shape_readers(self.nodes, self.output)
        if measures is None:
            return False
        hidden = {name for node in (*self.nodes, *measures) for name in node.proto.output}
        read = (self.entry, *self.operands.values(), *self.params)
        return hidden.isdisjoint(value for value in read if isinstance(value, str))

    def with_pre(self, chain: Chain) -> Self | None:
        """x * pre_scale + pre_bias"""
        if not (built := _built(chain)):
            return None
        op, terms, _ = built
        if "addend" in terms and "bias" not in terms and op.addend_gain == 1:
            terms["bias"] = terms.pop("addend")
        if "addend" in terms or not _fold(terms, "scale", op.pre_gain):
            return None
        if not all(self._is_per_channel(value, chain.entry) for value in terms.values()):
            return None
        renamed = {f"pre_{role}": value for role, value in terms.items()}
        return self._grown(chain.nodes, renamed, entry=chain.entry)

    def _with_middle(self, chain: Chain, **changes: Any) -> Self | None:
        """clamp(gain * f(u * scale + bias + addend_gain * addend))"""
        if not (built := _built(chain)):
            return None
        op, terms, params = built
        beside = chain.entry
        sums = [terms.pop(role) for role in ("bias", "addend") if role in terms]
        gains = [1.0, op.addend_gain][-len(sums) :] if "addend" in op.operands else [1.0]
        addend_gain = 1.0
        for value, gain in zip(sums, gains, strict=False):
            if gain == 1 and "bias" not in terms and self._is_per_channel(value, beside):
                terms["bias"] = value
            elif "addend" not in terms and self._fits(value, beside):
                terms["addend"], addend_gain = value, gain
            else:
                return None
        if terms.keys() - {"scale", "bias", "addend"} or not _fold(terms, "scale", op.pre_gain):
            return None
        if not all(
            self._is_per_channel(v, beside) for v in (terms.get("scale", np.ones(())), *params)
        ):
            return None
        middle = replace(op, addend_gain=addend_gain)
        return self._grown(chain.nodes, terms, middle=middle, params=tuple(params), **changes)

    def with_activation_after(self, chain: Chain) -> Self | None:
        return self._with_middle(chain, output=chain.output) if chain.entry == self.output else None

    def with_activation_before(self, chain: Chain) -> Self | None:
        if chain.output != self.entry:
            return None
        block = self._with_middle(chain, entry=chain.entry, up=None, down=self.runs[0])
        return block if block and "addend" not in block.operands else None

    def with_down(self, run: Run) -> Self | None:
        if run.resampling.upsamples or run.channels or "addend" in self.operands:
            return None
        return self._grown(list(run.nodes), {}, down=run, output=run.output)

    def with_post(self, chain: Chain) -> Self | None:
        """y * post_scale + residual"""
        if not (built := _built(chain)):
            return None
        op, terms, _ = built
        if not _fold(terms, "gate", op.gain):
            return None
        if "gate" in terms and not self._is_per_channel(terms["gate"], self.output):
            return None
        if "offset" in terms and not self._fits(terms["offset"], self.output):
            return None
        renamed = {{"gate": "post_scale", "offset": "residual"}[r]: v for r, v in terms.items()}
        return self._grown(chain.nodes, renamed, output=chain.output)

    def op(self) -> FilteredOp:
        """Raises FancyError past the kernel's limits."""
        middle = self.middle
        return FilteredOp(
            middle.activation,
            middle.params,
            operands=tuple(role for role in OPERANDS if role in self.operands),
            tensor_params=middle.tensor_params,
            up=self.up.resampling.as_up() if self.up else None,
            down=self.down.resampling.as_down() if self.down else None,
            addend_gain=middle.addend_gain,
            gain=middle.gain,
            clamp_min=middle.clamp_min,
            clamp_max=middle.clamp_max,
        )

    def _inputs(self, op: FilteredOp) -> tuple[list[Operand], dict[int, tuple[int, ...]]]:
        """Per-channel operands lose their trailing dimensions of 1."""
        inputs = [self.entry, *map(self.operands.__getitem__, op.operands), *self.params]
        reshapes = {}
        if channels := self.runs[0].channels:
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
        scope, anchor = self.symbols.scope, self.runs[0].anchor
        members = sorted(self.nodes, key=lambda node: node.index)
        measures = self.symbols.shape_readers(members, self.output) or []
        site = Site(scope, [*measures, *members], anchor, self.middle.activation, block="filter")
        try:
            op = self.op()
        except FancyError as error:
            return replace(site, refusal=f"it is past the kernel's limits. {error}".rstrip("."))
        inputs, reshapes = self._inputs(op)
        return replace(site, op=op, op_type=FILTERED, inputs=inputs, reshapes=reshapes)
