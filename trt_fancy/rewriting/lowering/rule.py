"""What a lowering rule is."""

from collections.abc import Callable, Set
from dataclasses import dataclass

from trt_fancy.graph.scope import Node, Scope


class Declined(Exception):
    """TensorRT may refuse the node, but a condition of the rule fails.

    The message completes "It cannot be lowered, because ...". A rule raises it before any edit.
    """


@dataclass(frozen=True)
class Rule:
    """Replaces nodes of some operators with others that give the same values.

    name: what it does, for the note, such as "DFT as matrix products".
    operators: the types of the nodes that it is offered, in any domain.
    apply: edits the scope. It returns False, with no edit, for a node that TensorRT takes as it is.
    is_for_rtx_only: full TensorRT takes these nodes.
    """

    name: str
    operators: Set[str]
    apply: Callable[[Node, Scope], bool]
    is_for_rtx_only: bool = False
