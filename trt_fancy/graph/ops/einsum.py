"""The equation of an Einsum node."""

from trt_fancy.graph.scope import Node


def equation_of(node: Node) -> tuple[list[str], str]:
    """The subscripts of each operand, and those of the result, even if they are implicit."""
    terms, arrow, result = node.attributes["equation"].decode().replace(" ", "").partition("->")
    once = sorted(label for label in terms if label.isalpha() and terms.count(label) == 1)
    return terms.split(","), result if arrow else "..." + "".join(once)
