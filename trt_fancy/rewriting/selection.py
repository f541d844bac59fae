"""Finds the nodes that the patterns of --keep-fp32, --unfuse and --rescale name."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.errors import FancyError


def matches(patterns: Iterable[str], names: Iterable[str]) -> list[str]:
    """The patterns that match any of the names. Names such as `a[0]` also match literally."""
    names = list(names)
    return [p for p in patterns if any(name == p or fnmatchcase(name, p) for name in names)]


class NodeNames:
    """The names that the user knows some nodes by. They stay as they are when the graph changes."""

    def __init__(
        self, scopes: Iterable[Scope], wanted: Callable[[Node, Scope], bool] = lambda *_: True
    ) -> None:
        self._scopes = [
            [(node.name, node.output) for node in scope.nodes if wanted(node, scope)]
            for scope in scopes
        ]

    def _between(self, first: str, last: str) -> list[str]:
        for nodes in self._scopes if first and last else ():
            places = {name: index for index, names in enumerate(nodes) for name in names}
            if first in places and last in places:
                return [output for _, output in nodes[places[first] : places[last] + 1]]
        return []

    def select(self, pattern: str, flag: str, kind: str = "node") -> list[str]:
        """The first outputs of the nodes that match. `flag` and `kind` go into the error."""
        nodes = (names for scope in self._scopes for names in scope)
        found = [names[1] for names in nodes if matches([pattern], names)]
        if not (found := found or self._between(*pattern.partition("..")[::2])):
            raise FancyError(
                f"{flag} {pattern!r} matches no {kind}. Give a node's name or its output's; "
                "* matches any text, and FIRST..LAST a run of nodes."
            )
        return found
