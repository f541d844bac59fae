"""Writes a normalisation plugin node as an ONNX function of standard operators."""

from collections.abc import Sequence

from trt_fancy.families.body import emit_inputs, emit_steps
from trt_fancy.graph.emitter import Emitter
from trt_fancy_plugins.formulas.expression import parse
from trt_fancy_plugins.ops.norm.op import Norm


def _formula(out: Emitter, text: str, **values: str) -> str:
    return out.lower(parse(text), values.__getitem__)


def _standardised(op: Norm, out: Emitter, z: str, axes: Sequence[int]) -> str:
    if op.kind != "rms":
        z = out.emit("Sub", z, out.emit("ReduceMean", z, axes=axes))
    squares = out.emit("ReduceMean", out.emit("Mul", z, z), axes=axes)
    epsilon = out.number("epsilon", op.epsilon)
    return _formula(out, "z / sqrt(squares + epsilon)", z=z, squares=squares, epsilon=epsilon)


def _by_group(op: Norm, out: Emitter, z: str, rank: int) -> str:
    if op.axis == -1:
        z = out.emit("Transpose", z, perm=[0, rank - 1, *range(1, rank - 1)])
    groups = out.emit("Reshape", z, shape=[0, op.groups, -1])
    z = out.emit("Reshape", _standardised(op, out, groups, [2]), out.emit("Shape", z))
    return out.emit("Transpose", z, perm=[0, *range(2, rank), 1]) if op.axis == -1 else z


def _normalised(op: Norm, out: Emitter, z: str, rank: int) -> str:
    """Emits z divided by its statistic. For a response norm, that is z * n."""
    channels = [op.axis % rank]
    positions = [axis for axis in range(1, rank) if axis not in channels]
    if op.groups:
        return _by_group(op, out, z, rank)
    if op.kind not in ("l2", "response"):
        return _standardised(op, out, z, channels if op.over_channels else positions)
    norm = out.emit("ReduceL2", z, axes=channels if op.over_channels else positions)
    values = {"z": z, "norm": norm, "epsilon": out.number("epsilon", op.epsilon)}
    if op.kind == "l2":
        return _formula(out, "z / max(norm, epsilon)", **values)
    mean = out.emit("ReduceMean", norm, axes=channels)
    return _formula(out, "z * (norm / (mean + epsilon))", mean=mean, **values)


def emit_body(op: Norm, out: Emitter, rank: int | None) -> str:
    assert rank, "a node whose rank is not known is refused"
    inputs = [
        out.lay_along(value, [op.axis], rank) if op.is_vector(position) else value
        for position, value in enumerate(emit_inputs(op, out))
    ]
    given = dict(zip(op.operands, inputs[1:], strict=False))
    if op.scale_offset:
        given["scale"] = out.emit(
            "Add", given["scale"], out.number("scale_offset", op.scale_offset)
        )

    def combined(op_type: str, x: str, operand: str) -> str:
        return out.emit(op_type, x, given[operand]) if operand in given else x

    z = _formula(out, op.first_step.formula.text, x=combined("Add", inputs[0], "shift"))
    x = combined("Add", combined("Mul", _normalised(op, out, z, rank), "gamma"), "beta")
    if op.kind == "response":
        x = out.emit("Add", x, z)
    x = combined("Add", combined("Mul", x, "scale"), "bias")
    return emit_steps(op.steps, out, x, inputs)
