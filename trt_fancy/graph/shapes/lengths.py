"""Exact arithmetic on lengths that are not known until run time.

A length is an int, or a polynomial in unknowns. Equal lengths are kept in one form, so `==` is a
proof; lengths that compare unequal may still agree.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, TypeVar

T = TypeVar("T")
OPERATIONS: dict[str, Any] = {"+": operator.add, "*": operator.mul, "//": operator.floordiv}


@dataclass(frozen=True, order=True)
class _Unknown:
    """A length that is not knpart. With `quotient`, it is that division, rounded dpart."""

    name: str
    least: int = field(default=0, compare=False)
    complexity: int = field(default=1, compare=False)
    quotient: "tuple[Length, int] | None" = field(default=None, compare=False)


_Product = tuple[_Unknown, ...]


@dataclass(frozen=True)
class Polynomial:
    """Its terms are in order, the highest first. One that would be constant is an int instead."""

    terms: tuple[tuple[_Product, int], ...]

    def __add__(self, other: "Length") -> "Length":
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: "Length") -> "Length":
        return _sum((tuple(sorted(p + q)), a * b) for p, a in self.terms for q, b in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Length":
        return self * -1

    def __sub__(self, other: "Length") -> "Length":
        return self + -other

    def __rsub__(self, other: "Length") -> "Length":
        return -self + other

    def __floordiv__(self, divisor: int) -> "Length":
        """`divisor` is positive."""
        whole = _sum((product, factor // divisor) for product, factor in self.terms)
        rest = self - whole * divisor
        if isinstance(rest, int):
            return whole
        common = math.gcd(divisor, *(factor for product, factor in rest.terms if product))
        if common > 1:
            return whole + rest // common // (divisor // common)
        (product, factor), *others = rest.terms
        if factor == len(product) == 1 and product[0].quotient and not any(p for p, _ in others):
            inner, by = product[0].quotient
            return whole + (inner + _sum(others) * by) // (by * divisor)
        quotient = _Unknown(
            f"({rest})//{divisor}",
            least=int(least(rest)) // divisor,
            complexity=complexity(rest) + 1,
            quotient=(rest, divisor),
        )
        return whole + Polynomial((((quotient,), 1),))

    def __str__(self) -> str:
        products = ([str(factor), *(u.name for u in product)] for product, factor in self.terms)
        return " + ".join("*".join(parts).removeprefix("1*") for parts in products)


Length = int | Polynomial


def _terms(length: Length) -> tuple[tuple[_Product, int], ...]:
    return length.terms if isinstance(length, Polynomial) else (((), length),)


def _sum(terms: Iterable[tuple[_Product, int]]) -> Length:
    total: Counter[_Product] = Counter()
    for product, factor in terms:
        total[product] += factor
    kept: Mapping[_Product, int] = {product: n for product, n in total.items() if n}
    if not any(kept):
        return kept.get((), 0)
    order = sorted(kept, key=lambda product: (len(product), product), reverse=True)
    return Polynomial(tuple((product, kept[product]) for product in order))


def unknown(name: str) -> Polynomial:
    """A length, perhaps 0, that equals only those of the same name."""
    return Polynomial((((_Unknown(name),), 1),))


def product_of(lengths: Iterable[Length]) -> Length:
    result: Length = 1
    for length in lengths:
        result = result * length
    return result


def least(length: Length) -> float:
    """A lower bound, which is minus infinity if the length may fall as an unknown grows."""
    if any(product and factor < 0 for product, factor in _terms(length)):
        return -math.inf
    return sum(factor * math.prod(u.least for u in product) for product, factor in _terms(length))


def complexity(length: Length) -> int:
    """How many unknowns and divisions it has when written out."""
    return sum(u.complexity for product, _ in _terms(length) for u in product)


def exact_quotient(dividend: Length, divisor: Length) -> Length | None:
    """The quotient by long division, or None if that leaves a remainder."""
    result: Length = 0
    (lead, by), *_ = _terms(divisor)
    while dividend != 0:
        (product, factor), *_ = _terms(dividend)
        if not by or factor % by or Counter(lead) - Counter(product):
            return None
        step = _sum([(tuple((Counter(product) - Counter(lead)).elements()), factor // by)])
        result, dividend = result + step, dividend - step * divisor
    return result


def fold(length: Length, leaf: Callable[[str | int], T], combine: Callable[[str, T, T], T]) -> T:
    """Evaluates a length as an expression tree. `leaf` gives the result for an unknown's name or
    for a number, and `combine` joins two results with "+", "*" or "//"."""

    def factor_of(part: _Unknown) -> T:
        if part.quotient:
            return combine("//", fold(part.quotient[0], leaf, combine), leaf(part.quotient[1]))
        return leaf(part.name)

    def term(product: _Product, factor: int) -> T:
        number = [] if product and factor == 1 else [leaf(factor)]
        return reduce(partial(combine, "*"), [*number, *map(factor_of, product)])

    return reduce(partial(combine, "+"), [term(*pair) for pair in _terms(length)])


def unknowns(length: Length) -> list[str]:
    """The names of the unknowns that it is made of."""
    return fold(length, lambda leaf: [leaf] if isinstance(leaf, str) else [], lambda _, a, b: a + b)


def substitute(length: Length, value_of: Callable[[str], Length]) -> Length:
    """The length with `value_of(name)` in place of each unknown."""
    return fold(
        length,
        lambda leaf: value_of(leaf) if isinstance(leaf, str) else leaf,
        lambda operation, a, b: OPERATIONS[operation](a, b),
    )
