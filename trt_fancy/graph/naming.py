"""Keeps the names by which the user knows the nodes."""

from trt_fancy.graph.body import Body, Node


def keep_name(node: Node, body: Body) -> None:
    """An unnamed node goes by its first output. Call this before that output is renamed."""
    if not node.proto.name and all(other.proto.name != node.name for other in body.nodes):
        node.proto.name = node.name
