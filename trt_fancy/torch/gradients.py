"""Autograd. The slope of a pointwise activation comes from its gradient kernel.

That kernel is the same op one order higher, so it has a gradient too. Whatever has no kernel
differentiates through the plain form.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from trt_fancy.torch.library import as_text, fused, launches_of, on_gpu, output_shape
from trt_fancy.torch.plain import laid_out, plain
from trt_fancy_plugins import Op
from trt_fancy_plugins.formulas.registry import get_activation
from trt_fancy_plugins.io.tensors import numpy_type
from trt_fancy_plugins.ops.operator import Operator

Gradients = dict[int, Tensor]
"""Gradients, keyed by the position of the input."""

_ORDINARY = frozenset((Tensor, torch.nn.Parameter))
_FACTORS = ("gate", "grad")
_ADDED = ("bias", "addend")


def _through_plain(
    op: Operator, inputs: Sequence[Tensor], dy: Tensor, wanted: Collection[int]
) -> Gradients:
    if not wanted:
        return {}
    higher = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each gets an alias, or one input that was computed from another would count twice.
        aliases = [t.view_as(t) if higher else t.detach() for t in inputs]
        sources = [aliases[position].requires_grad_() for position in wanted]
        y = plain(op, aliases)
        if not y.requires_grad:  # the inputs only choose between branches
            return {position: torch.zeros_like(inputs[position]) for position in wanted}
        found = torch.autograd.grad(y, sources, dy, create_graph=higher, materialize_grads=True)
    return dict(zip(wanted, found, strict=True))


class _Parts(NamedTuple):
    """A pointwise op, y = clamp(gain * f(u) * factor), as ops on inputs that broadcast.

    before: makes u from x and its own operands. None where u is x plus at most the bias.
    value, slope: grad * gain * f(u), and the same with f'.
    """

    before: str | None
    value: str
    slope: str


@lru_cache(maxsize=1024)
def _parts(text: str) -> _Parts | None:
    """Splits an op for its backward pass. None unless a kernel computes its derivative."""
    op = launches_of(text).op
    if not isinstance(op, Op) or op.order >= len(get_activation(op.activation).derivatives[:2]):
        return None
    unusual = (op.pre_gain, op.addend_gain, op.saved) != (1, 1, "input")
    if unusual or {"offset", "grad_bias"} & set(op.operands):  # no function has these terms
        return None
    early = tuple(name for name in op.operands if name not in _FACTORS)
    simple = early in ((), ("bias",))
    bias = early if simple else ()
    f = Op(op.activation, op.params, bias, op.tensor_params, gain=op.gain)
    return _Parts(
        None if simple else as_text(Op(operands=early, epsilon=op.epsilon)),
        as_text(replace(f, operands=(*bias, _FACTORS[op.order > 0]), order=op.order)),
        as_text(replace(f, operands=(*bias, "grad"), order=op.order + 1)),
    )


def _unclamped(op: Op, y: Tensor, dy: Tensor) -> Tensor:
    """Zeroes dy where y is at a clamp's bound, as rounded to the type of y."""
    stored = numpy_type(str(y.dtype).removeprefix("torch."))
    with np.errstate(over="ignore"):
        bounds = np.array([op.clamp_min, op.clamp_max], np.promote_types(stored, np.float32))
        least, greatest = map(float, bounds.astype(stored))
    at_bounds = [y == bound for bound in (least, greatest) if np.isfinite(bound)]
    for reached in at_bounds:
        dy = dy.masked_fill(reached, 0)
    return dy


def _summed(gradient: Tensor, like: Tensor) -> Tensor:
    """Sums over the axes along which `like` was broadcast. An FP32 bias gets an FP32 sum."""
    axes = [axis for axis, n in enumerate(like.shape) if n == 1 and gradient.shape[axis] != 1]
    sum_type = torch.promote_types(gradient.dtype, like.dtype)
    return gradient.sum(axes, keepdim=True, dtype=sum_type) if axes else gradient


def _through_kernels(
    op: Op, parts: _Parts, given: Sequence[Tensor], dy: Tensor, wanted: Collection[int]
) -> Gradients:
    """Returns the gradients of x and the operands. `dy` is already masked by the clamp."""
    inputs, count = laid_out(op, given), 1 + len(op.operands)
    factor = next((i for i, name in enumerate(op.operands, 1) if name in _FACTORS), None)
    early = [i for i in range(count) if i != factor]
    terms = [inputs[i] for i in early]
    u = [call(terms, parts.before)] if parts.before else terms
    found: Gradients = {}
    if factor and factor in wanted:
        found[factor] = call([*u, dy, *inputs[count:]], parts.value)
    if needed := [i for i in early if i in wanted]:
        dy = dy * inputs[factor] if factor else dy
        du = call([*u, dy, *inputs[count:]], parts.slope)
        if parts.before and any(op.input_names[i] not in _ADDED for i in early[1:]):
            before = launches_of(parts.before).op
            places = [early.index(i) for i in needed]
            inner = _through_plain(before, terms, _summed(du, u[0]), places)
            found |= {early[place]: gradient for place, gradient in inner.items()}
        else:
            found |= dict.fromkeys(needed, du)
    return {i: _summed(g, inputs[i]).reshape(given[i].shape) for i, g in found.items()}


def _save(ctx: Any, inputs: tuple[Sequence[Tensor], str], output: Tensor) -> None:
    tensors, ctx.text = inputs
    op = launches_of(ctx.text).op
    needs_output = isinstance(op, Op) and op.clamped and _parts(ctx.text)
    ctx.save_for_backward(*tensors, output if needs_output else None)


def _gradients(ctx: Any, dy: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    *inputs, y = ctx.saved_tensors
    op, parts = launches_of(ctx.text).op, _parts(ctx.text)
    wanted = [position for position, needs in enumerate(needed) if needs]
    found: Gradients = {}
    if parts and isinstance(op, Op):
        passed = dy if y is None else _unclamped(op, y, dy)
        found = _through_kernels(op, parts, inputs, passed, wanted)
    found |= _through_plain(op, inputs, dy, [i for i in wanted if i not in found])
    return [found.get(position) for position in range(len(inputs))]


fused.register_autograd(
    lambda ctx, dy: (_gradients(ctx, dy, ctx.needs_input_grad[0]), None), setup_context=_save
)


class _Fused(torch.autograd.Function):
    """The op without the dispatcher, which takes several times as long as the launch."""

    @staticmethod
    def forward(ctx: Any, text: str, *inputs: Tensor) -> Tensor:
        y = on_gpu(list(inputs), text)
        _save(ctx, (inputs, text), y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, dy, ctx.needs_input_grad[1:])


def _is_watched(inputs: Sequence[Tensor]) -> bool:
    """Whether a tracer, a mode or a subclass may need to see the op."""
    return (
        not _ORDINARY.issuperset(map(type, inputs))
        or is_in_torch_dispatch_mode()
        or torch.overrides.has_torch_function(inputs)
        or torch._C._is_tracing()
    )


def call(inputs: list[Tensor], text: str) -> Tensor:
    """Runs the op, skipping torch's dispatcher when nothing needs to observe the call."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        output_shape(op := launches_of(text).op, inputs)
        return plain(op, inputs)  # the op would drop tangents, and not say so
    if not inputs[0].is_cuda or _is_watched(inputs):
        return fused(inputs, text)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return _Fused.apply(text, *inputs)
    return on_gpu(inputs, text)
