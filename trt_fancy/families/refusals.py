"""Makes a plugin's site, and refuses it for the reasons that apply to every family."""

from collections.abc import Sequence
from typing import Any

from trt_fancy.families.site import Site
from trt_fancy.graph.ops.categories import CONTROL_FLOW, QUANTISATION
from trt_fancy.graph.ops.elementwise import Operand
from trt_fancy.graph.scope import Node, Scope
from trt_fancy_plugins.gpu.view import FLOAT_TYPES
from trt_fancy_plugins.ops.operator import BaseOperator


def plugin_site(
    scope: Scope,
    nodes: list[Node],
    anchor: Node,
    op: BaseOperator,
    inputs: list[Operand],
    **more: Any,
) -> Site:
    """Returns the site at which `op` replaces `nodes`. `more` has further fields of the Site."""
    # TensorRT fuses Q/DQ nodes with the layers between them, and a plugin would prevent that.
    producers = (scope.producer(name) for node in nodes for name in node.sources)
    beside = [*filter(None, producers), *(r for node in nodes for r in scope.readers(node.output))]
    if any(node.op in QUANTISATION for node in beside):
        more["refusal"] = "it is part of a Q/DQ pattern"
    elif refusal := input_refusal(inputs, scope):
        more["refusal"] = refusal
    more.setdefault("op_type", op.plugin_name)
    return Site(scope, nodes, anchor, op.activation, op=op, inputs=inputs, **more)


def input_refusal(inputs: Sequence[Operand], scope: Scope) -> str | None:
    """Says why no plugin in `scope` can read these `inputs`, of which the first is x."""
    x, *operands = (name for name in inputs if isinstance(name, str))
    if scope.owner and scope.owner not in CONTROL_FLOW:
        return f"it is inside a {scope.owner}"
    if (dtype := scope.dtype(x)) not in FLOAT_TYPES:
        return f"its tensors are {dtype or 'of unknown type'}"
    for name in operands:
        if (dtype := scope.dtype(name)) not in ("", *FLOAT_TYPES):
            return f"{name!r} is {dtype}"
    return None
