"""`If` nodes whose condition is a constant. One that interrupts an activation is inlined."""

from collections.abc import Iterator, Set

from trt_fancy.graph.ops import elementwise
from trt_fancy.graph.scope import Graph, Node, Scope


def dead_scopes(root: Scope) -> set[Scope]:
    """The branches that a constant condition rules out, and everything inside them."""
    return {
        inner
        for scope in root.walk()
        for node in scope.nodes
        if (taken := scope.taken_branch(node))
        for child in scope.subgraphs(node)
        if child is not taken
        for inner in child.walk()
    }


def _pointwise_branch(node: Node, scope: Scope) -> Scope | None:
    branch = scope.taken_branch(node)
    fits = branch and len(branch.proto.output) == len(node.proto.output)
    if not (branch and fits) or any(map(branch.subgraphs, branch.nodes)):
        return None
    plain = all(
        branch.is_static(n.output) or elementwise.is_pointwise(n, branch) for n in branch.nodes
    )
    return branch if plain else None


def _inline_branch(branch: Scope, node: Node, scope: Scope) -> Iterator[str]:
    """Puts the nodes of `branch` in the place of the If, and yields their outputs."""
    stored = [tensor.name for tensor in branch.proto.initializer]
    made = [name for inner in branch.nodes for name in inner.proto.output]
    names, out = {name: scope.new_name(name) for name in (*stored, *made)}, scope.before(node)
    scope.remove(node)
    branch.rename(names)
    for tensor in branch.proto.initializer:
        tensor.name = names[tensor.name]
        out.initializer(tensor)
    for inner in branch.nodes:
        yield out.add(inner.proto).output
    for result, name in zip(branch.proto.output, node.proto.output, strict=True):
        yield out.emit("Identity", names.get(result.name, result.name), output=name)


def inline_decided_branches(graph: Graph, except_paths: Set[str]) -> set[str]:
    """Returns the tensors that moved out. `except_paths` holds the paths of scopes to leave."""
    branches = [
        (branch, node, scope)
        for scope in graph.walk()
        for node in scope.nodes
        if (branch := _pointwise_branch(node, scope)) and branch.path not in except_paths
    ]
    moved = {name for place in branches for name in _inline_branch(*place)}
    graph.tidy()
    return moved
