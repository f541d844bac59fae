"""Every operator in plain torch: what runs on the CPU, and what autograd falls back on.

Like the kernels, it computes in FP32 (or FP64) and rounds once.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import singledispatch
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trt_fancy_plugins import Op
from trt_fancy_plugins.arrays import FilteredOp, Fir, Norm
from trt_fancy_plugins.formulas.expression import Tree, parse
from trt_fancy_plugins.ops.operator import Operator
from trt_fancy_plugins.ops.step import Step


def _max(a: Tensor, b: Tensor) -> Tensor:
    """A maximum that, unlike torch's, does not halve the gradient at a tie, such as relu's 0."""
    return torch.where((a > b) | a.isnan(), a, b)


def _min(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a < b) | a.isnan(), a, b)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    "&&": operator.and_,
    "clip": lambda x, lo, hi: _min(_max(x, lo), hi),
    "dsigmoid": lambda x: x.sigmoid() * (-x).sigmoid(),
    "max": _max,
    "min": _min,
    "normal_cdf": lambda x: 0.5 * torch.erfc(x * -math.sqrt(0.5)),
    "softplus": lambda x: functional.softplus(x, threshold=40),
    "times": lambda a, b: a * torch.where((a == 0) & ~b.isfinite(), 0, b),
}
"""Any other function in a formula is torch's function of that name."""


def _evaluate(tree: Tree, values: Mapping[str, Any]) -> Tensor:
    if not isinstance(tree, tuple):
        value = values[tree] if isinstance(tree, str) else tree
        return value if isinstance(value, Tensor) else values["x"].new_full((), value)
    name, *arguments = tree
    if name != "where":
        function = _FUNCTIONS.get(name) or getattr(torch, name)
        return function(*(_evaluate(argument, values) for argument in arguments))

    def branch(part: Tree, taken: Tensor) -> Tensor:
        """Evaluates one branch. Where it is not taken it may overflow, so its gradient is cut."""
        tracked = {n: v for n, v in values.items() if isinstance(v, Tensor) and v.requires_grad}
        masked = {n: torch.where(taken, v, v.detach()) for n, v in tracked.items()}
        return _evaluate(part, {**values, **masked})

    test = _evaluate(arguments[0], values).bool()
    return torch.where(test, branch(arguments[1], test), branch(arguments[2], ~test))


def _run(steps: Sequence[Step], x: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    for step in steps:
        tensors = {name: inputs[position] for name, position in step.tensors.items()}
        y = _evaluate(parse(step.formula.text), {**step.scalars, **tensors, "x": x})
        symbols = step.formula.symbols
        drops_nan = "x" not in symbols or symbols & {"where", "times", "pow"}
        x = torch.where(x.isnan(), x, y) if drops_nan else y
    return x


def laid_out(op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Views of the inputs, all of the output's rank."""
    placements = op.placements([tensor.ndim for tensor in inputs])
    axes = range(max(map(len, placements)))
    return [
        tensor[tuple(slice(None) if axis in placed else None for axis in axes)]
        for tensor, placed in zip(inputs, placements, strict=True)
    ]


@singledispatch
def _unrounded_result(op: Operator, inputs: Sequence[Tensor]) -> Tensor:
    raise NotImplementedError(f"{type(op).__name__} has no form in torch.")


@_unrounded_result.register
def _pointwise(op: Op, inputs: Sequence[Tensor]) -> Tensor:
    inputs = torch.broadcast_tensors(*laid_out(op, inputs))
    return _run(op.steps, inputs[0], inputs)


def _resample(x: Tensor, fir: Fir, ups: Sequence[int], downs: Sequence[int]) -> Tensor:
    sizes = zip(x.shape[2:], ups, downs, fir.pads, fir.sizes, strict=True)
    lengths = [(n * up + sum(pads) - size) // down + 1 for n, up, down, pads, size in sizes]
    if any(n == 0 for n in (*x.shape[2:], *lengths)):
        return x.new_zeros(*x.shape[:2], *lengths)
    # 1. Insert zeros, and pad or crop.
    for axis, up, (before, after) in zip(range(2, x.ndim), ups, fir.pads, strict=True):
        places = torch.arange(-before, x.shape[axis] * up + after, device=x.device)
        source = places // up
        nearest = source.clamp(0, x.shape[axis] - 1)
        kept = (places % up == 0) if fir.mode == "edge" else (places == nearest * up)
        x = torch.where(
            kept[(..., *[None] * (x.ndim - 1 - axis))], x.index_select(axis, nearest), 0
        )
    # 2. Correlate, and keep one sample in `down`.
    convolve = functional.conv1d if fir.axes == 1 else functional.conv2d
    for index, kernel in enumerate(fir.kernels):
        taps = x.new_tensor(kernel.tolist()).expand(x.shape[1], 1, *kernel.shape)
        strides = [down if fir.full or axis == index else 1 for axis, down in enumerate(downs)]
        x = convolve(x, taps, stride=strides, groups=x.shape[1])
    return x


@_unrounded_result.register
def _filtered(op: FilteredOp, inputs: Sequence[Tensor]) -> Tensor:
    inputs = [
        tensor if op.may_be_full_size(position) else tensor[(..., *[None] * op.axes)]
        for position, tensor in enumerate(inputs)
    ]
    ones = (1,) * op.axes
    x = _run(op.pipeline.pre, inputs[0], inputs)
    x = _resample(x, op.up, op.up.factors, ones) if op.up else x
    x = _run(op.pipeline.middle, x, inputs)
    x = _resample(x, op.down, ones, op.down.factors) if op.down else x
    return _run(op.pipeline.post, x, inputs)


def _normalised(op: Norm, z: Tensor) -> Tensor:
    """z is [samples, channels, positions]. For "response", the result is z * n."""
    if op.kind == "l2":
        return functional.normalize(z, dim=1, eps=op.epsilon)
    if op.kind == "response":
        norm = torch.linalg.vector_norm(z, dim=2, keepdim=True)
        return z * (norm / (norm.mean(1, keepdim=True) + op.epsilon))
    parts = z.unflatten(1, (op.groups, -1)).flatten(2) if op.groups else z
    over = 1 if op.over_channels else 2
    if op.kind != "rms":
        parts = parts - parts.mean(over, keepdim=True)
    return (parts * (parts.square().mean(over, keepdim=True) + op.epsilon).rsqrt()).reshape(z.shape)


@_unrounded_result.register
def _norm(op: Norm, inputs: Sequence[Tensor]) -> Tensor:
    column = (..., *[None] * (inputs[0].ndim - 2 if op.axis == 1 else 0))
    inputs = [tensor[column] if op.is_vector(i) else tensor for i, tensor in enumerate(inputs)]
    given = dict(zip(op.operands, inputs[1:], strict=False))

    def combined(combine: Callable[..., Tensor], x: Tensor, operand: str) -> Tensor:
        return combine(x, given[operand]) if operand in given else x

    z = _run([op.first_step], combined(torch.add, inputs[0], "shift"), inputs)
    first = z.movedim(op.axis, 1)
    x = _normalised(op, first.flatten(2)).reshape(first.shape).movedim(1, op.axis)
    x = combined(torch.add, combined(torch.mul, x, "gamma"), "beta")
    x = x + z if op.kind == "response" else x
    x = x * (given["scale"] + op.scale_offset) if "scale" in given else x
    return _run(op.steps, combined(torch.add, x, "bias"), inputs)


def plain(op: Operator, inputs: Sequence[Tensor]) -> Tensor:
    """What `op` computes from `inputs`, in the type of the first."""
    x = inputs[0]
    compute_type = torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        return _unrounded_result(op, [tensor.to(compute_type) for tensor in inputs]).to(x.dtype)
