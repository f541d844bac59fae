"""`If` nodes whose condition is a constant. One that interrupts an activation is opened."""

from collections import defaultdict
from collections.abc import Set

from onnx import GraphProto, ModelProto, NodeProto, helper

from trt_fancy.graph import walk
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


def _moved_out(
    branch: GraphProto, node: NodeProto, into: GraphProto, namer: walk.Namer
) -> list[NodeProto]:
    own = [tensor.name for tensor in branch.initializer] + [
        n for inner in branch.node for n in inner.output
    ]
    names = {name: namer(name) for name in own}
    for tensor in branch.initializer:
        into.initializer.append(tensor)
        into.initializer[-1].name = names[tensor.name]
    for inner in branch.node:
        inner.input[:] = [names.get(name, name) for name in inner.input]
        inner.output[:] = [names[name] for name in inner.output]
    results = zip(branch.output, node.output, strict=True)
    return [
        *branch.node,
        *(helper.make_node("Identity", [names.get(v.name, v.name)], [n]) for v, n in results),
    ]


def open_decided_branches(model: ModelProto, except_paths: Set[str]) -> set[str]:
    """Edits `model`, and returns the values that moved out.

    `except_paths` holds scopes to leave.
    """
    moved: set[str] = set()
    namer = walk.Namer(model)
    loose: dict[Scope | None, set[str]] = defaultdict(set)
    for scope in Graph(model).walk():
        body: list[NodeProto] = []
        for node in scope.nodes:
            branch = _pointwise_branch(node, scope)
            if branch and branch.path not in except_paths:
                opened = _moved_out(branch.proto, node.proto, scope.proto, namer)
                moved.update(name for inner in opened for name in inner.output)
                loose[scope].update(node.sources)
                body += opened
            else:
                body.append(node.proto)
        walk.replace_nodes(scope.proto, body)
        loose[scope.parent] |= walk.prune(scope.proto, loose[scope])
    return moved
