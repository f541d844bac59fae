"""Reads what a node normalises, and by which statistic."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from trt_fancy.families.norm.reading import Mean, Reading
from trt_fancy.families.norm.spread import Spread
from trt_fancy.graph.scope import Node
from trt_fancy.graph.shapes.symbolic import Symbols

NATIVE = ("InstanceNormalization", "GroupNormalization", "LayerNormalization", "RMSNormalization")

Form = Literal["centred", "rms", "l2", "response"]


@dataclass(frozen=True)
class Statistic:
    """`nodes`, whose last gives the result, normalise `entry` over `axes`.

    The result is then multiplied by `gain` and by the constant `factor`, and the constant `term`
    is added. For "response" it is x * n, which still lacks its x. A native node's own scale and
    bias are not in here.
    """

    nodes: Sequence[Node]
    entry: str
    axes: tuple[int, ...]
    form: Form
    epsilon: float
    gain: float = 1.0
    factor: str | None = None
    term: str | None = None


def _both_ways(node: Node) -> Iterator[Sequence[str]]:
    yield from (node.sources, node.sources[::-1])


def _without_factor(reading: Reading, name: str) -> tuple[str, str | None]:
    """Splits off a constant that multiplies a tensor, as in  w * (x - mean) / std."""
    node = reading.scope.producer(name)
    for data, factor in _both_ways(node) if node and node.op == "Mul" else ():
        if reading.scope.constant(factor) is not None and reading.made_by(name, "Mul"):
            return data, factor
    return name, None


def _numerator(reading: Reading, name: str, spread: Spread) -> tuple[bool, str | None]:
    """Whether `name` is what `spread` was taken of, and the constant that multiplies it."""
    data, factor = (name, None) if name == spread.entry else _without_factor(reading, name)
    expected = Mean(spread.entry, spread.axes if spread.centred else ())
    return reading.deviation(data) == expected, factor


def _in_order(reading: Reading, last: Node) -> list[Node]:
    return [*sorted(reading.nodes, key=lambda node: node.index), last]


def _scaled_by(spread: Spread, reading: Reading, last: Node) -> Statistic | None:
    """The statistic of a tensor that is multiplied by `spread`."""
    # A floor needs the sum of squares, and an epsilon their mean.
    count = reading.count(spread) if spread.summed != bool(spread.floor) else 1
    if spread.power != -0.5 or (spread.floor and spread.centred):
        return None
    if not isinstance(count, int) or not count:
        return None
    form: Form = "centred" if spread.centred else "rms"
    epsilon, gain = spread.epsilon / count, spread.gain / math.sqrt(count)
    if spread.floor:
        form, epsilon, gain = "l2", math.sqrt(spread.floor * count), gain * count
    return Statistic(_in_order(reading, last), spread.entry, spread.axes, form, epsilon, gain)


def _quotient(reading: Reading, node: Node, data: str, by: str) -> Statistic | None:
    """x / spread, or x times its inverse."""
    spread = reading.broadcast(by, reading.spread(by))
    spread = spread.raised(-1) if spread and node.op == "Div" else spread
    if not spread:
        return None
    matches, factor = _numerator(reading, data, spread)
    found = _scaled_by(spread, reading, node) if matches else None
    return found and replace(found, factor=factor)


def _response(reading: Reading, node: Node, data: str, by: str) -> Statistic | None:
    """x * (g / (mean(g) + epsilon)), where g is x's L2 norm."""
    ratio = reading.made_by(by, "Div")
    total = ratio and reading.made_by(ratio.sources[1], "Add")
    added = total and reading.with_number(total)
    mean = reading.broadcast(total.output, reading.mean(added[0])) if total and added else None
    if not (ratio and added and mean) or mean.entry != reading.origin(ratio.sources[0]):
        return None
    spread = reading.broadcast(mean.entry, reading.spread(mean.entry))
    if not spread or spread != Spread(spread.entry, spread.axes, False, summed=True, power=0.5):
        return None
    matches, factor = _numerator(reading, data, spread)
    every = list(range(len(reading.symbols.shape(spread.entry) or ())))
    if not matches or len(mean.axes) > 1 or sorted([0, *spread.axes, *mean.axes]) != every:
        return None
    nodes = _in_order(reading, node)
    return Statistic(nodes, spread.entry, spread.axes, "response", added[1], factor=factor)


def _multiplied_out(reading: Reading, node: Node, data: str, rest: str) -> Statistic | None:
    """x * k + (beta - mean * k), with k = gamma / spread, as TensorFlow writes it."""
    product, difference = reading.made_by(data, "Mul"), reading.made_by(rest, "Sub")
    if not product or not difference or reading.scope.constant(difference.sources[0]) is None:
        return None
    moved = reading.made_by(difference.sources[1], "Mul")
    if not moved or len(shared := set(moved.sources) & set(product.sources)) != 1:
        return None
    others = [set(own.sources) - shared for own in (product, moved)]
    if not all(others):
        return None
    (x,), (centre,) = others
    inverse, factor = _without_factor(reading, *shared)
    spread = reading.broadcast(inverse, reading.spread(inverse))
    mean = reading.broadcast(centre, reading.mean(centre))
    if not spread or not spread.centred or mean != (spread.entry, spread.axes):
        return None
    found = _scaled_by(spread, reading, node) if reading.origin(x) == spread.entry else None
    return found and replace(found, factor=factor, term=difference.sources[0])


def _native(node: Node, rank: int) -> Statistic:
    first = 2 if node.op in NATIVE[:2] else node.attributes.get("axis", -1) % rank
    form: Form = "rms" if node.op == "RMSNormalization" else "centred"
    epsilon = float(node.attributes.get("epsilon", 1e-5))
    return Statistic([node], node.sources[0], tuple(range(first, rank)), form, epsilon)


def read(node: Node, symbols: Symbols) -> Statistic | None:
    """The normalisation that `node` finishes."""
    if not (lengths := symbols.shape(node.output)):
        return None
    if node.op in NATIVE:
        return _native(node, len(lengths))
    if node.op == "Div":
        return _quotient(Reading(symbols), node, *node.sources)
    for attempt in {"Mul": (_quotient, _response), "Add": (_multiplied_out,)}.get(node.op, ()):
        for data, other in _both_ways(node):
            if found := attempt(Reading(symbols), node, data, other):
                return found
    return None
