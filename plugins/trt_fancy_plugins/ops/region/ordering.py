"""Chooses the order of dimensions in which a generated plugin sees each of its tensors.

Its kernel is fastest when all of them have the same innermost axis. One tensor leads, in the order
in which TensorRT holds it anyway, and a Transpose gives that order to any that differs.
"""

from collections.abc import Sequence
from dataclasses import replace

from trt_fancy_plugins.ops.operator import Permutation
from trt_fancy_plugins.ops.region.program import Axes, Port, Program


def _channels_last(port: Port) -> list[int]:
    return [0, *range(2, len(port.dims)), 1]


def _following(port: Port, order: Axes, is_channels_last: bool) -> Permutation:
    ends_alike = order[-1] not in port.axes or port.axes[-1] == order[-1]
    if len(port.dims) >= 3 and (is_channels_last or not ends_alike):
        if port.transposed(_channels_last(port)).axes[-1] == order[-1]:
            return _channels_last(port)
    places = [order.index(dim[-1]) if dim and dim[-1] in order else -1 for dim in port.dims]
    permutation = sorted(range(len(places)), key=places.__getitem__)
    return None if ends_alike or port.transposed(permutation).axes[-1] != order[-1] else permutation


def permutations(program: Program, channels_last: Sequence[bool]) -> list[Permutation]:
    """One for each input and then each output, or None where it stays as it is.

    `channels_last` says which of them TensorRT holds in that layout.
    """
    pairs = list(zip(program.ports, channels_last, strict=True))
    lead, is_last = max(pairs, key=lambda pair: (len(pair[0].axes), pair[1]))
    order = (lead.transposed(_channels_last(lead)) if is_last else lead).axes
    return [_following(port, order, is_last) for port, is_last in pairs]


def transposed(program: Program, orders: Sequence[Permutation]) -> Program:
    count = len(program.inputs)
    inputs = zip(program.inputs, orders[:count], strict=True)
    outputs = zip(program.outputs, orders[count:], strict=True)
    return replace(
        program,
        inputs=tuple(port.transposed(order) if order else port for port, order in inputs),
        outputs=tuple(port.transposed(order) if order else port for port, order in outputs),
    )
