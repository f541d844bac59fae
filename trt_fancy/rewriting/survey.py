"""Finds and chooses a model's sites, opening functions and branches only where a site needs it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnx import ModelProto

from trt_fancy.families.catalogue import find_sites
from trt_fancy.families.site import Site
from trt_fancy.graph import walk
from trt_fancy.graph.calls import callee
from trt_fancy.graph.files.validate import validate
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph, Scope
from trt_fancy.options import Options
from trt_fancy.rewriting import policy
from trt_fancy.rewriting.branches import dead_scopes, open_decided_branches
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.ops.fields import NAMESPACE

_NEVER_RUNS = "it is in a branch that never runs"


@dataclass(frozen=True)
class Survey:
    model: ModelProto
    root: Scope
    decisions: dict[Site, policy.Decision]

    @property
    def chosen(self) -> list[Site]:
        return [site for site, decision in self.decisions.items() if decision.rewritten]

    @property
    def touched(self) -> set[str]:
        return {node.output for site in self.chosen for node in site.nodes}


def survey(
    model: ModelProto, options: Options, shapes: Mapping[str, Shape]
) -> tuple[Survey, Survey]:
    """One survey with every function opened, to report, and one of the model to edit."""

    def of(candidate: ModelProto) -> Survey:
        root = Graph(candidate, shapes)
        dead = dead_scopes(root)
        sites = [
            replace(site, refusal=_NEVER_RUNS) if site.scope in dead and not site.required else site
            for site in find_sites(root)
        ]
        return Survey(candidate, root, policy.decide(candidate, sites, options, shapes))

    has_functions = any(function.domain != NAMESPACE for function in model.functions)
    opened = walk.copy_of(model) if has_functions else model
    if origins := Inliner(Graph(opened)).origins:
        validate(opened)
    whole = of(opened)

    scopes = list(whole.root.walk())
    if any(
        n.op == "If" and scope.is_static(n.sources[0])
        for scope in scopes
        for n in scope.nodes
        if n.sources
    ):
        flat = walk.copy_of(opened)
        moved = open_decided_branches(flat, {site.scope.path for site in whole.decisions})
        if moved and moved & (flattened := of(flat)).touched:
            return flattened, flattened

    touched = whole.touched | {node.output[0] for node in walk.plugin_nodes(opened)}
    needed = {function for name in touched for function in origins.get(name, ())}
    # A cast opens every function anyway.
    if options.precision == "fp32" and needed != {f for path in origins.values() for f in path}:
        partly = walk.copy_of(model)
        Inliner(Graph(partly), lambda node: callee(node) in needed)
        least = of(partly)
        if [len(site.nodes) for site in least.chosen] == [len(site.nodes) for site in whole.chosen]:
            return whole, least
    return whole, whole
