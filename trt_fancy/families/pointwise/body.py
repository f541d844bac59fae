"""The standard operators that mean the same as a pointwise plugin node."""

from trt_fancy.graph.emitter import Emitter
from trt_fancy_plugins.formulas.expression import parse
from trt_fancy_plugins.ops.pointwise.op import Op


def emit_body(op: Op, out: Emitter, rank: int | None) -> str:
    """`rank` matters only with `axes`, and may be unknown for one non-negative axis."""
    names = ["x", *op.operands, *(f"param_{name}" for name in op.tensor_params)]
    inputs = [out.input(name) for name in names]
    inputs = [
        out.lay_along(value, op.axes, rank) if op.is_per_axis(position) else value
        for position, value in enumerate(inputs)
    ]
    x = inputs[0]
    for step in op.steps:
        values = {"x": x, **{name: inputs[position] for name, position in step.tensors.items()}}
        for name in sorted(step.scalars.keys() & step.formula.variables):
            values[name] = out.number(name, step.scalars[name])
        x = out.lower(parse(step.formula.text), values.__getitem__)
    return x
