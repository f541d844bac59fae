"""The parts of a plugin's ONNX body that every family has: its inputs, and its pointwise steps."""

from collections.abc import Sequence

from trt_fancy.graph.emitter import Emitter
from trt_fancy_plugins.formulas.expression import parse
from trt_fancy_plugins.ops.fused import FusedOperator
from trt_fancy_plugins.ops.step import Step


def emit_inputs(op: FusedOperator, out: Emitter) -> list[str]:
    """Declares the inputs, and names their FP32 values."""
    names = ["x", *op.operands, *(f"param_{name}" for name in op.tensor_params)]
    return [out.input(name) for name in names]


def emit_steps(steps: Sequence[Step], out: Emitter, x: str, inputs: Sequence[str]) -> str:
    """Applies `steps` to `x`, and names the result. `inputs` broadcast against it."""
    for step in steps:
        values = {"x": x, **{name: inputs[position] for name, position in step.tensors.items()}}
        for name in sorted(step.scalars.keys() & step.formula.variables):
            values[name] = out.number(name, step.scalars[name])
        x = out.lower(parse(step.formula.text), values.__getitem__)
    return x
