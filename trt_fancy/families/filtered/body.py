"""Writes a filtered plugin node as an ONNX function of standard operators.

The body does not know how many channels there are, so it filters them as a batch of single ones.
"""

import numpy as np

from trt_fancy.families.body import emit_inputs, emit_steps
from trt_fancy.families.filtered.layers import Form
from trt_fancy.families.filtered.moves import Moves
from trt_fancy.graph.emitter import Emitter
from trt_fancy_plugins.ops.filtered.op import FilteredOp


def _per_channel(out: Emitter, tensor: str, axes: int) -> str:
    ones = out.constant([1] * axes, np.int64)
    return out.emit("Reshape", tensor, out.emit("Concat", out.emit("Shape", tensor), ones, axis=0))


def emit_body(op: FilteredOp, out: Emitter, rank: int | None) -> str:
    inputs = [
        value if op.may_be_full_size(position) else _per_channel(out, value, op.axes)
        for position, value in enumerate(emit_inputs(op, out))
    ]
    moves = Moves(out, inputs[0], [None] * (2 + op.axes))
    return Form().emit(op, moves, lambda steps, x: emit_steps(steps, out, x, inputs), "float32")
