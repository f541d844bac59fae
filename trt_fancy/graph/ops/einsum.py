"""The equation of an Einsum node."""

from typing import NamedTuple

from trt_fancy.graph.scope import Node


class Equation(NamedTuple):
    terms: list[str]
    """The subscripts of each operand."""
    result: str | None
    """None if the equation leaves it implicit."""


def equation_of(node: Node) -> Equation:
    terms, arrow, result = node.attributes["equation"].decode().replace(" ", "").partition("->")
    return Equation(terms.split(","), result if arrow else None)
