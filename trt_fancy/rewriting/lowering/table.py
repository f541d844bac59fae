"""The table of lowering rules, and the pass that applies it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from trt_fancy.graph import walk
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph
from trt_fancy.rewriting.lowering import images, indexing, integers, signals
from trt_fancy.rewriting.lowering.narrow_integers import WIDEN as WIDEN
from trt_fancy.rewriting.lowering.rule import Declined, Rule
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.ops.fields import NAMESPACE
from trt_fancy_plugins.trt.flavour import flavour

RULES = [*integers.RULES, *indexing.RULES, *signals.RULES, *images.RULES]
"""A rule sees the nodes that those before it have made."""


@dataclass
class Lowered:
    """applied: how many nodes each rule replaced. declined: the reason, by the node's name."""

    applied: Counter[str] = field(default_factory=Counter)
    declined: dict[str, str] = field(default_factory=dict)


def is_needed_here(rule: Rule) -> bool:
    """Whether the installed TensorRT needs the rule. If there is none, any might."""
    try:
        return not rule.is_for_rtx_only or flavour().is_rtx
    except FancyError:
        return True


def _apply(rule: Rule, graph: Graph, result: Lowered) -> None:
    for scope in graph.walk():
        for node in scope.nodes:
            if node.proto.op_type in rule.operators and scope.contains(node):
                try:
                    if rule.apply(node, scope):
                        result.applied[rule.name] += 1
                except Declined as reason:
                    result.declined[node.name] = str(reason)
    graph.tidy()


def _operators(graph: Graph) -> set[str]:
    return {node.op_type for node in walk.all_nodes(graph.proto)}


def _lower(graph: Graph, is_needed: Callable[[Rule], bool]) -> Lowered:
    result, present = Lowered(), _operators(graph)
    for rule in RULES:
        if not present.isdisjoint(rule.operators) and is_needed(rule):
            _apply(rule, graph, result)
            present = _operators(graph) if rule.name in result.applied else present
    return result


def lower(graph: Graph, is_needed: Callable[[Rule], bool] = is_needed_here) -> Lowered:
    """Local functions are inlined only if a rule applies once they are."""
    if all(function.domain == NAMESPACE for function in graph.model.functions):
        return _lower(graph, is_needed)
    Inliner(inlined := Graph(walk.copy_of(graph.model)))
    if (result := _lower(inlined, is_needed)).applied:
        graph.reload(inlined.model)
    return result
