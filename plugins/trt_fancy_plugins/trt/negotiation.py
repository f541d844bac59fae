"""Which types and formats a plugin accepts, as the builder offers them one tensor at a time."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from trt_fancy_plugins.gpu.view import FLOAT_TYPES, Shape
from trt_fancy_plugins.ops.operator import BaseOperator
from trt_fancy_plugins.trt.formats import NOT_LINEAR, supported_formats
from trt_fancy_plugins.trt.order import Order

Signature = tuple[str, ...]
"""The types of a plugin's inputs."""


class Offer(NamedTuple):
    """One tensor as the builder proposes it."""

    dtype: str
    shape: Shape
    format: str


def _retyped(op: BaseOperator, declared: Signature, x: str) -> Signature:
    """A weakly typed builder may give x another float type. Data follows x; parameters stay.

    INT8 is never chosen for us: such tensors would come with scales, which kernels do not apply.
    """
    if x not in FLOAT_TYPES or declared[0] not in FLOAT_TYPES:
        return declared
    return tuple(
        x if dtype == declared[0] and op.may_be_full_size(position) else dtype
        for position, dtype in enumerate(declared)
    )


def accepts_types(op: BaseOperator, declared: Collection[Signature], offered: Signature) -> bool:
    """Whether the first inputs may have the types `offered`, given those of the network."""
    if not declared:
        return offered[-1] in FLOAT_TYPES or offered == ("int8",)
    return any(_retyped(op, types, offered[0])[: len(offered)] == offered for types in declared)


def _is_full_size(operand: Shape, x: Shape) -> bool:
    """Whether the operand is broadcast along no axis. After a filter, its lengths are not x's."""
    return (
        len(operand) == len(x)
        and all(size != 1 or x_size == 1 for size, x_size in zip(operand, x, strict=True))
        and (x[1] != 1 or operand[1] == 1)
    )


def accepts_format(op: BaseOperator, order: Order, inputs: Sequence[Offer]) -> bool:
    """Whether the last of `inputs` may have its format, after those before it.

    Full-size operands of x's type share its format, and the rest are LINEAR. An operand whose rank
    rules that format out is refused in every format, which sends the builder back to x.
    """
    x, this = inputs[0], inputs[-1]
    if x.format == "LINEAR":
        return this.format == "LINEAR"
    if order.transposed or x.format not in supported_formats(x.dtype, x.shape):
        return False
    like_x = this.dtype == x.dtype and _is_full_size(this.shape, x.shape)
    ranks = [len(shape) for shape in order.shapes(tensor.shape for tensor in inputs)]
    return op.takes_channels_last(ranks) and this.format == (x.format if like_x else "LINEAR")


def tactic_for(formats: Sequence[str]) -> int:
    """The inputs' formats as one number, which is 0 if all are LINEAR.

    The lean runtime's Python cannot read a tensor's format, but it hands the tactic back.
    """
    which = sum(1 << position for position, name in enumerate(formats) if name != "LINEAR")
    return which and which * len(NOT_LINEAR) + NOT_LINEAR.index(formats[0])


def format_in(tactic: int, position: int) -> str:
    """The inverse of `tactic_for`, for one input."""
    which, index = divmod(tactic, len(NOT_LINEAR))
    return NOT_LINEAR[index] if which >> position & 1 else "LINEAR"
