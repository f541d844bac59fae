"""Writes a region as an ONNX function of standard operators.

Inside it, every value has one dimension for each of the program's axes.
"""

from collections.abc import Sequence

import numpy as np

from trt_fancy.graph.emitter import Emitter
from trt_fancy_plugins.formulas.expression import parse
from trt_fancy_plugins.ops.region.op import Region
from trt_fancy_plugins.ops.region.program import DYNAMIC, Axes, Output, Port, Program
from trt_fancy_plugins.ops.region.steps import POINTWISE

_REDUCTIONS = {
    "mean": "ReduceMean",
    "sum": "ReduceSum",
    "largest": "ReduceMax",
    "smallest": "ReduceMin",
}
_ZERO_IS_A_LENGTH_FROM_OPSET = 14


class _Body:
    def __init__(self, program: Program, out: Emitter) -> None:
        self._program, self._out = program, out

    def _size(self, tensor: str, dim: int) -> str:
        return self._out.emit("Gather", self._out.emit("Shape", tensor), indices=[dim])

    def _scaled(self, op_type: str, size: str, factor: int) -> str:
        out = self._out
        return size if factor == 1 else out.emit(op_type, size, out.constant([factor], np.int64))

    def _input_length(self, axis: int, position: int) -> str | int:
        """The length of an axis in the input at `position`, or in another if that hides it."""
        program = self._program
        if program.axes[axis] != DYNAMIC:
            return program.axes[axis]
        return next(
            self._scaled("Div", self._size(f"x{at}", dim), program.fixed_length(axes))
            for at in (position, *range(len(program.inputs)))
            for dim, axes in enumerate(program.inputs[at].dims)
            if program.shown_axis(axes) == axis
        )

    def _merged_length(self, dim: Axes, value: str) -> str | int:
        program, size = self._program, ""
        for axis in (axis for axis in dim if program.axes[axis] == DYNAMIC):
            own = self._size(value, axis)
            size = self._out.emit("Mul", size, own) if size else own
        fixed = program.fixed_length(dim)
        return self._scaled("Mul", size, fixed) if size else fixed

    def _reshape(self, tensor: str, lengths: Sequence[str | int]) -> str:
        out = self._out
        if all(isinstance(length, int) for length in lengths):
            return out.emit("Reshape", tensor, shape=lengths)
        parts = (n if isinstance(n, str) else out.constant([n], np.int64) for n in lengths)
        zeros = {"allowzero": 1} if out.opset >= _ZERO_IS_A_LENGTH_FROM_OPSET else {}
        return out.emit("Reshape", tensor, out.emit("Concat", *parts, axis=0), **zeros)  # type: ignore[arg-type]

    def _with(self, op_type: str, tensor: str, axes: list[int]) -> str:
        return self._out.emit(op_type, tensor, axes=axes) if axes else tensor

    def _transpose(self, tensor: str, order: list[int]) -> str:
        return tensor if order == sorted(order) else self._out.emit("Transpose", tensor, perm=order)

    def _absent(self, port: Port) -> list[int]:
        return [axis for axis in range(len(self._program.axes)) if axis not in port.axes]

    def input(self, position: int, port: Port) -> str:
        x = self._out.input(f"x{position}")
        for dim, start, _ in port.slices:
            end = start + self._program.fixed_length(port.dims[dim])
            x = self._out.emit("Slice", x, starts=[start], ends=[end], axes=[dim])
        if any(len(dim) > 1 for dim in port.dims):
            x = self._reshape(x, [self._input_length(axis, position) for axis in port.axes])
        else:
            x = self._with("Squeeze", x, [at for at, dim in enumerate(port.dims) if not dim])
        x = self._transpose(x, np.argsort(port.axes).tolist())
        return self._with("Unsqueeze", x, self._absent(port))

    def step(self, name: str, given: list[str]) -> str:
        out, reduced = self._out, list(self._program.reduced)
        if name == "variance":
            centred = out.emit("Sub", given[0], self.step("mean", given))
            return self.step("mean", [out.emit("Mul", centred, centred)])
        if name in _REDUCTIONS:
            return out.emit(_REDUCTIONS[name], given[0], axes=reduced)
        formula, names = POINTWISE[name]
        return out.lower(parse(formula.text), dict(zip(names, given, strict=True)).__getitem__)

    def output(self, port: Output, value: str) -> str:
        y = self._with("Squeeze", value, self._absent(port))
        y = self._transpose(y, [sorted(port.axes).index(axis) for axis in port.axes])
        if any(len(dim) > 1 for dim in port.dims):
            return self._reshape(y, [self._merged_length(dim, value) for dim in port.dims])
        return self._with("Unsqueeze", y, [at for at, dim in enumerate(port.dims) if not dim])


def emit_body(op: Region, out: Emitter, rank: int | None) -> list[str]:
    program = op.program
    body = _Body(program, out)
    values = [body.input(*numbered) for numbered in enumerate(program.inputs)]
    values += [out.constant(number) for number in program.numbers]
    for name, arguments in program.steps:
        values.append(body.step(name, [values[argument] for argument in arguments]))
    return [body.output(port, values[port.value]) for port in program.outputs]
