"""Writes a pointwise plugin node as an ONNX function of standard operators."""

from trt_fancy.families.body import emit_inputs, emit_steps
from trt_fancy.graph.emitter import Emitter
from trt_fancy_plugins.ops.pointwise.op import Op


def emit_body(op: Op, out: Emitter, rank: int | None) -> str:
    """`rank` matters only with `axes`, and may be unknown for one non-negative axis."""
    inputs = [
        out.lay_along(value, op.axes, rank) if op.is_per_axis(position) else value
        for position, value in enumerate(emit_inputs(op, out))
    ]
    return emit_steps(op.steps, out, inputs[0], inputs)
