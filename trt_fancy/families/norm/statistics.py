"""Matches the last node of a normalisation, and finds its input, its axes and its statistic."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from trt_fancy.families.norm.denominator import Denominator
from trt_fancy.families.norm.reader import Mean, StatisticReader
from trt_fancy.graph.scope import Node, Scope

NATIVE = ("InstanceNormalization", "GroupNormalization", "LayerNormalization", "RMSNormalization")

Form = Literal["centred", "rms", "l2", "response"]


@dataclass(frozen=True)
class Statistic:
    """`nodes`, whose last gives the result, normalise `entry` over `axes`.

    The result is then multiplied by `gain` and by the constant `factor`, and the constant `term`
    is added. For "response" the result is x * n, to which x has yet to be added. The scale and bias
    inputs of a NATIVE node are not included.
    """

    nodes: Sequence[Node]
    entry: str
    axes: tuple[int, ...]
    form: Form
    epsilon: float
    gain: float = 1.0
    factor: str | None = None
    term: str | None = None


def _both_orders(node: Node) -> Iterator[Sequence[str]]:
    yield from (node.sources, node.sources[::-1])


def _without_factor(reader: StatisticReader, name: str) -> tuple[str, str | None]:
    """Splits off a constant that multiplies a tensor, as in  w * (x - mean) / std."""
    node = reader.scope.producer(name)
    for data, factor in _both_orders(node) if node and node.op == "Mul" else ():
        if reader.scope.constant(factor) is not None and reader.made_by(name, "Mul"):
            return data, factor
    return name, None


def _numerator(reader: StatisticReader, name: str, divisor: Denominator) -> tuple[bool, str | None]:
    """Returns whether `divisor` is a statistic of `name`, and any constant factor on `name`."""
    data, factor = (name, None) if name == divisor.entry else _without_factor(reader, name)
    expected = Mean(divisor.entry, divisor.axes if divisor.centred else ())
    return reader.deviation(data) == expected, factor


def _in_order(reader: StatisticReader, last: Node) -> list[Node]:
    return [*sorted(reader.nodes, key=lambda node: node.index), last]


def _scaled_by(divisor: Denominator, reader: StatisticReader, last: Node) -> Statistic | None:
    """Returns the normalisation that a multiplication by `divisor` performs, if any."""
    # A floor needs the sum of squares, and an epsilon their mean.
    count = reader.count(divisor) if divisor.summed != bool(divisor.floor) else 1
    if divisor.power != -0.5 or (divisor.floor and divisor.centred):
        return None
    if not isinstance(count, int) or not count:
        return None
    form: Form = "centred" if divisor.centred else "rms"
    epsilon, gain = divisor.epsilon / count, divisor.gain / math.sqrt(count)
    if divisor.floor:
        form, epsilon, gain = "l2", math.sqrt(divisor.floor * count), gain * count
    return Statistic(_in_order(reader, last), divisor.entry, divisor.axes, form, epsilon, gain)


def _quotient(reader: StatisticReader, node: Node, data: str, by: str) -> Statistic | None:
    """Matches x / divisor, or x times its inverse."""
    divisor = reader.broadcast(by, reader.denominator(by))
    divisor = divisor.raised(-1) if divisor and node.op == "Div" else divisor
    if not divisor:
        return None
    matches, factor = _numerator(reader, data, divisor)
    found = _scaled_by(divisor, reader, node) if matches else None
    return found and replace(found, factor=factor)


def _response(reader: StatisticReader, node: Node, data: str, by: str) -> Statistic | None:
    """Matches x * (g / (mean(g) + epsilon)), where g is x's L2 norm."""
    ratio = reader.made_by(by, "Div")
    total = ratio and reader.made_by(ratio.sources[1], "Add")
    added = total and reader.with_number(total)
    mean = reader.broadcast(total.output, reader.mean(added[0])) if total and added else None
    if not (ratio and added and mean) or mean.entry != reader.origin(ratio.sources[0]):
        return None
    divisor = reader.broadcast(mean.entry, reader.denominator(mean.entry))
    l2_norm = divisor and Denominator(divisor.entry, divisor.axes, False, summed=True, power=0.5)
    if not divisor or divisor != l2_norm:
        return None
    matches, factor = _numerator(reader, data, divisor)
    every = list(range(len(reader.scope.optimistic.shape(divisor.entry) or ())))
    if not matches or len(mean.axes) > 1 or sorted([0, *divisor.axes, *mean.axes]) != every:
        return None
    nodes = _in_order(reader, node)
    return Statistic(nodes, divisor.entry, divisor.axes, "response", added[1], factor=factor)


def _multiplied_out(reader: StatisticReader, node: Node, data: str, rest: str) -> Statistic | None:
    """Matches TensorFlow's x * k + (beta - mean * k), where k = gamma / divisor."""
    product, difference = reader.made_by(data, "Mul"), reader.made_by(rest, "Sub")
    if not product or not difference or reader.scope.constant(difference.sources[0]) is None:
        return None
    moved = reader.made_by(difference.sources[1], "Mul")
    if not moved or len(shared := set(moved.sources) & set(product.sources)) != 1:
        return None
    others = [set(mul.sources) - shared for mul in (product, moved)]
    if not all(others):
        return None
    (x,), (centre,) = others
    inverse, factor = _without_factor(reader, *shared)
    divisor = reader.broadcast(inverse, reader.denominator(inverse))
    mean = reader.broadcast(centre, reader.mean(centre))
    if not divisor or not divisor.centred or mean != (divisor.entry, divisor.axes):
        return None
    found = _scaled_by(divisor, reader, node) if reader.origin(x) == divisor.entry else None
    return found and replace(found, factor=factor, term=difference.sources[0])


def _native(node: Node, rank: int) -> Statistic:
    first = 2 if node.op in NATIVE[:2] else node.attributes.get("axis", -1) % rank
    form: Form = "rms" if node.op == "RMSNormalization" else "centred"
    epsilon = float(node.attributes.get("epsilon", 1e-5))
    return Statistic([node], node.sources[0], tuple(range(first, rank)), form, epsilon)


def read(node: Node, scope: Scope) -> Statistic | None:
    """Returns the normalisation whose last node is `node`, if there is one."""
    if not (lengths := scope.optimistic.shape(node.output)):
        return None
    if node.op in NATIVE:
        return _native(node, len(lengths))
    if node.op == "Div":
        return _quotient(StatisticReader(scope), node, *node.sources)
    for attempt in {"Mul": (_quotient, _response), "Add": (_multiplied_out,)}.get(node.op, ()):
        for data, other in _both_orders(node):
            if found := attempt(StatisticReader(scope), node, data, other):
                return found
    return None
