"""Works out the lengths of a program's axes from the shapes of its inputs."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.ops.region.program import DYNAMIC, Port, Program
from trt_fancy_plugins.ops.sizes import Size, broadcast

Lengths = dict[int, Size]
"""The length of each axis that a value has."""


def _shown(program: Program, port: Port, shape: Sequence[Size]) -> Lengths:
    """The lengths that one input tells by itself."""
    lengths, sliced = {}, {dim for dim, *_ in port.slices}
    for dim, (axes, size) in enumerate(zip(port.dims, shape, strict=True)):
        if len(axes) == 1 and dim not in sliced:
            lengths[axes[0]] = size
            continue
        lengths |= {a: size.constant(program.axes[a]) for a in axes if program.axes[a] != DYNAMIC}
        if (axis := program.shown_axis(axes)) is not None:
            lengths[axis] = size // program.fixed_length(axes)
    return lengths


def value_lengths(program: Program, shapes: Sequence[Sequence[Size]]) -> list[Lengths]:
    """The lengths of every value, which differ only where one broadcasts."""
    shown = [_shown(program, *pair) for pair in zip(program.inputs, shapes, strict=True)]
    anywhere = {axis: size for own in reversed(shown) for axis, size in own.items()}
    values = [
        {axis: own.get(axis, anywhere[axis]) for axis in port.axes}
        for port, own in zip(program.inputs, shown, strict=True)
    ]
    values += [{} for _ in program.numbers]
    for value, (_, arguments) in program.numbered_steps:
        given = [values[argument] for argument in arguments]
        span = program.spans[value]
        values.append({a: reduce(broadcast, (own[a] for own in given if a in own)) for a in span})
    return values


def port_sizes(port: Port, lengths: Lengths, one: Size) -> list[Size]:
    return [
        reduce(operator.mul, map(lengths.__getitem__, dim)) if dim else one for dim in port.dims
    ]


def known_lengths(program: Program, shapes: Sequence[Shape]) -> list[dict[int, int]]:
    """`value_lengths` for `shapes` that are numbers. Negative means not known."""
    sizes = [[Size(n if n >= 0 else None) for n in shape] for shape in shapes]
    return [
        {axis: -1 if size.value is None else size.value for axis, size in own.items()}
        for own in value_lengths(program, sizes)
    ]


def domain(program: Program, shapes: Sequence[Shape]) -> Shape:
    """Checks the inputs' `shapes`, and returns the length of each axis. Negative is not known."""
    ranks = [len(port.dims) for port in program.inputs]
    if list(map(len, shapes)) != ranks:
        raise FancyError(f"Its inputs have the shapes {list(shapes)}, and need the ranks {ranks}.")
    inputs = known_lengths(program, shapes)[: len(shapes)]
    lengths = []
    for axis, declared in enumerate(program.axes):
        seen = {own.get(axis, 1) for own in inputs}
        if len(sizes := {declared, *seen} - {1, -1}) > 1:
            raise FancyError(f"Its inputs, of shapes {list(shapes)}, do not broadcast.")
        lengths.append(sizes.pop() if sizes else min(seen))
    for port, own, shape in zip(program.inputs, inputs, shapes, strict=True):
        stored = {dim: length for dim, _, length in port.slices}
        sizes_of = {axis: Size(n if n >= 0 else None) for axis, n in own.items()}
        for dim, size in enumerate(port_sizes(port, sizes_of, Size(1))):
            needed = stored.get(dim, size.value)
            if needed is not None and 0 <= shape[dim] != needed:
                raise FancyError(
                    f"An input of shape {list(shape)} needs length {needed} on axis {dim}."
                )
    return tuple(lengths)


def loses_values(program: Program, shapes: Sequence[Shape]) -> bool:
    """Whether an output or a statistic has length 1 along an axis that is empty elsewhere."""
    lengths = known_lengths(program, shapes)
    empty = {axis for own in lengths for axis, length in own.items() if not length}
    needed = [out.value for out in program.outputs]
    needed += [step.arguments[0] for step in program.statistics.values()]
    return any(all(lengths[x].values()) and not empty.isdisjoint(lengths[x]) for x in needed)


def sum_divisors(program: Program, shapes: Sequence[Shape], domain: Shape) -> list[float]:
    """What each statistic's sum over the whole `domain` is divided by. That of a "sum" is 1, unless
    its argument is broadcast along a reduced axis."""
    lengths = known_lengths(program, shapes)
    return [
        math.prod(domain[a] for a in program.reduced if name != "sum" or lengths[x][a] == 1)
        for name, (x,) in program.statistics.values()
    ]
