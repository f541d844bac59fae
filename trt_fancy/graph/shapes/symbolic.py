"""TEMPORARY: the old names for what Scope now does."""

from trt_fancy.graph.scope import Node, Scope

Symbols = Scope


def resolve(scope: Scope) -> Scope:
    return scope


def keeps_shape(node: Node, scope: Scope) -> bool:
    return scope.keeps_shape(node)
