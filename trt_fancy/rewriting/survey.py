"""Finds and chooses sites, and inlines functions and branches only where a site needs it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trt_fancy.families.catalogue import find_paddings, find_sites
from trt_fancy.families.site import NativeLayers, Replacement, Site
from trt_fancy.graph import walk
from trt_fancy.graph.calls import callee
from trt_fancy.graph.files.validate import validate
from trt_fancy.graph.inline import Inliner
from trt_fancy.graph.scope import Graph
from trt_fancy.options import Options
from trt_fancy.rewriting import policy
from trt_fancy.rewriting.branches import dead_scopes, inline_decided_branches
from trt_fancy_plugins.gpu.view import Shape
from trt_fancy_plugins.ops.fields import NAMESPACE

_NEVER_RUNS = "it is in a branch that never runs"
_FOR_A_REGION = "the plugin between them is faster with whole vectors of channels"


@dataclass(frozen=True)
class Survey:
    """The sites of a graph, and what is to become of each."""

    graph: Graph
    decisions: dict[Site, policy.Decision]
    paddings: dict[Site, policy.Decision] = field(default_factory=dict)
    """The same, for blocks with odd channel counts. Those that were chosen are padded already."""

    @property
    def chosen(self) -> dict[Site, Replacement]:
        return {site: d.replacement for site, d in self.decisions.items() if d.replacement}

    @property
    def touched(self) -> set[str]:
        return {node.output for site in self.chosen for node in site.nodes}


def _survey(graph: Graph, options: Options, shapes: Mapping[str, Shape]) -> tuple[Survey, Survey]:
    """One survey with every function inlined, to report, and one of the graph to edit.

    Inlining is tried on copies, and kept only where it lets a site be replaced.
    """

    def of(candidate: Graph) -> Survey:
        candidate.assume(shapes)
        dead = dead_scopes(candidate)
        sites = [
            replace(site, refusal=_NEVER_RUNS) if site.scope in dead and not site.required else site
            for site in find_sites(candidate)
        ]
        return Survey(candidate, policy.decide(candidate, sites, options, shapes))

    has_functions = any(function.domain != NAMESPACE for function in graph.model.functions)
    inlined = Graph(walk.copy_of(graph.model)) if has_functions else graph
    if origins := Inliner(inlined).origins:
        validate(inlined.model)
    whole = of(inlined)

    ifs = ((n, scope) for scope in inlined.walk() for n in scope.nodes if n.op == "If")
    if any(scope.is_static(node.input(0)) for node, scope in ifs):
        flat = Graph(walk.copy_of(inlined.model))
        moved = inline_decided_branches(flat, {site.scope.path for site in whole.decisions})
        if moved and moved & (flattened := of(flat)).touched:
            return flattened, flattened

    touched = whole.touched | {node.output[0] for node in walk.plugin_nodes(inlined.model)}
    needed = {function for name in touched for function in origins.get(name, ())}
    # A cast inlines every function anyway.
    if options.precision == "fp32" and needed != {f for path in origins.values() for f in path}:
        Inliner(graph, lambda node: callee(node) in needed)
        least = of(graph)
        if [len(site.nodes) for site in least.chosen] == [len(site.nodes) for site in whole.chosen]:
            return whole, least
    return whole, whole


def _paddings(
    found: Survey, options: Options, shapes: Mapping[str, Shape]
) -> dict[Site, policy.Decision]:
    """A block is padded if it is chosen like any native form, or if a region inside it is."""
    rivals = (site for site in found.decisions if not (site.refusal or site.is_region))
    held = {node for site in rivals for node in site.nodes}
    blocks = find_paddings(found.graph, held)
    regions = {node.output for site in found.chosen if site.is_region for node in site.nodes}
    return {
        site: policy.Decision(site.native[0], _FOR_A_REGION)
        if decision.optional and not regions.isdisjoint(blocks[site])
        else decision
        for site, decision in policy.decide(found.graph, blocks, options, shapes).items()
    }


def survey(graph: Graph, options: Options, shapes: Mapping[str, Shape]) -> tuple[Survey, Survey]:
    """One survey to report, and one of the graph to edit. In 16 bits the two are the same, and the
    blocks that were chosen for padding have been padded."""
    reported, edited = _survey(graph, options, shapes)
    if options.precision == "fp32":
        return reported, edited
    paddings = _paddings(edited, options, shapes)
    for site, decision in paddings.items():
        if isinstance(decision.replacement, NativeLayers):
            decision.replacement.emit(site.scope.before(site.anchor))
    if any(decision.replacement for decision in paddings.values()):
        edited.graph.tidy()
        _, edited = _survey(edited.graph, options, shapes)
    edited = replace(edited, paddings=paddings)
    return edited, edited
