"""Find sites, choose, splice, set the precision."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from onnx import ModelProto

from trt_fancy.families.catalogue import family_of
from trt_fancy.families.site import Site
from trt_fancy.graph import walk
from trt_fancy.graph.files.io import Source, load_model
from trt_fancy.graph.inline import without_plugins
from trt_fancy.graph.scope import Graph, Scope
from trt_fancy.graph.shields import shield
from trt_fancy.inputs.conflicts import check_conflicts
from trt_fancy.inputs.dimensions import misleading_names, named_places, unname
from trt_fancy.inputs.shapes import usual_shapes
from trt_fancy.options import Options
from trt_fancy.rewriting import policy
from trt_fancy.rewriting.precision.cast import cast_model
from trt_fancy.rewriting.precision.doubles import float64_notes, without_float64_ends
from trt_fancy.rewriting.precision.opsets import upgrade_for
from trt_fancy.rewriting.prepare import prepare
from trt_fancy.rewriting.rescale import rescale
from trt_fancy.rewriting.splice import splice
from trt_fancy.rewriting.survey import Survey, survey
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import PRECISIONS, Precision, is_float


@dataclass(frozen=True)
class SiteReport:
    """A place where a plugin could stand, and what became of it.

    Args:
        name: The name of its main node.
        output: The value that it makes.
        scope: The path of the subgraph that holds it, or "" for the main graph.
        activation: Its row of the table.
        plugin: The plugin that takes its place, or would.
        terms: What it fuses besides the activation.
        nodes: The names of the nodes that it covers.
        producer: The operator whose result it reads.
        shape: That of its output, as far as it is known.
        rewritten: Whether a plugin took its place.
        reason: Why, or why not.
        optional: It was left for speed, and `sites="all"` would take it.
        inexact: It runs in FP16 on a TensorRT kernel known to be more than 2 ULP off.
        block: What it is besides an activation, such as "batch norm".
    """

    name: str
    output: str
    scope: str
    activation: str
    plugin: str
    terms: list[str]
    nodes: list[str]
    producer: str
    shape: list[int | str | None] | None
    rewritten: bool
    reason: str
    optional: bool
    inexact: bool
    block: str = ""


@dataclass(frozen=True)
class Rewrite:
    """A rewritten model, and an account of what was done.

    Args:
        model: Valid ONNX, in which each plugin node has a function that says what it computes.
        precision: The narrowest float type that it computes in.
        sites: Every site that was found, rewritten or not.
        plugin_nodes: How many plugin nodes it has.
        kept_fp32: The names of the nodes that the cast kept in FP32, by reason.
        notes: What the user should know.
        narrowed: Each value that the cast made 16-bit, with the node that makes it.
    """

    model: ModelProto = field(repr=False)
    precision: Precision
    sites: list[SiteReport]
    plugin_nodes: int
    kept_fp32: dict[str, list[str]]
    notes: list[str]
    narrowed: dict[str, str] = field(repr=False)


def _report(site: Site, decision: policy.Decision, options: Options) -> SiteReport:
    half = policy.running_type(site, options) == "float16"
    return SiteReport(
        name=site.anchor.name,
        output=site.output,
        scope=site.scope.path,
        activation=site.activation,
        plugin=site.op_type,
        terms=family_of(site.op).terms(site.op) if site.op else [],
        nodes=[node.name for node in site.nodes],
        producer=site.producer,
        shape=None if site.info.shape is None else list(site.info.shape),
        rewritten=decision.rewritten,
        reason=decision.reason,
        optional=decision.optional,
        inexact=decision.optional and half and site.activation in policy.INEXACT_IN_TENSORRT,
        block=site.block,
    )


def _notes(sites: list[SiteReport], found: list[Site], options: Options) -> list[str]:
    notes = []
    if left := Counter(site.reason for site in sites if site.optional):
        reasons = "; ".join(f"{count}: {reason}" for reason, count in left.most_common())
        notes.append(
            f"Left {left.total()} site(s) to TensorRT ({reasons}). --sites all rewrites them."
        )
    if gone := set(options.tuned or ()) - {site.output for site in sites}:
        notes.append(
            f"{len(gone)} of the tuned sites, such as {min(gone)!r}, are sites no longer. Any "
            "larger block that has taken them in was never timed. Tune again."
        )
    if inexact := sorted({site.activation for site in sites if site.inexact}):
        flags = " ".join(f"--include {name}" for name in inexact)
        notes.append(
            f"TensorRT's own FP16 {', '.join(inexact)} is inexact. For results within 1 ULP, "
            f"add {flags} (or --sites all)."
        )
    if patterns := [*options.include, *options.exclude]:
        used = policy.matches(
            patterns, (name for site in found for name in policy.site_names(site))
        )
        notes += [f"No site matches {pattern!r}." for pattern in patterns if pattern not in used]
    return notes


def _run_of_nodes(root: Scope, pattern: str) -> list[str]:
    """The first outputs of the nodes that FIRST..LAST spans in one graph; none if it is no run."""
    first, _, last = pattern.partition("..")
    for scope in root.walk() if first and last else ():
        places = {name: node.index for node in scope.nodes for name in (node.name, node.output)}
        if first in places and last in places:
            return [node.output for node in scope.nodes[places[first] : places[last] + 1]]
    return []


def _kept_outputs(root: Scope, sites: list[Site], patterns: list[str]) -> set[str]:
    """The first outputs of the nodes, and of the sites around them, that --keep-fp32 names."""
    if not patterns:
        return set()
    outputs, used = set(), set()
    for node in (node for scope in root.walk() for node in scope.nodes):
        if hits := policy.matches(patterns, (node.name, node.output)):
            outputs.add(node.output)
            used.update(hits)
    for pattern in (pattern for pattern in patterns if pattern not in used):
        if pattern == "auto":
            raise FancyError(
                "keep_fp32='auto' needs data. Call find_keep_fp32(model, options, inputs=...), "
                "and give its result's `keep` as keep_fp32."
            )
        if not (run := _run_of_nodes(root, pattern)):
            raise FancyError(
                f"--keep-fp32 {pattern!r} matches no node. Give a node's name or its output's; "
                "* matches any text, and FIRST..LAST a run of nodes."
            )
        outputs.update(run)
    return outputs | {s.output for s in sites if any(node.output in outputs for node in s.nodes)}


def _unfused_outputs(root: Scope, patterns: Sequence[str]) -> set[str]:
    outputs, unused = set(), set(patterns)
    for scope in root.walk():
        for node in (node for node in scope.nodes if is_float(scope.info(node.output).dtype)):
            if hits := policy.matches(patterns, (node.name, node.output)):
                outputs.add(node.output)
                unused.difference_update(hits)
    if unused:
        raise FancyError(
            f"--unfuse {min(unused)!r} matches no node that gives floats. "
            "Give a node's name or its output's; * matches any text."
        )
    return outputs


def _own_precision(root: Scope) -> Precision:
    """Weights that are only stored in 16 bits do not count."""
    types = {
        scope.info(name).dtype
        for scope in root.walk()
        for node in scope.nodes
        for name in node.sources
        if not scope.is_static(name)
    }
    return "bf16" if "bfloat16" in types else "fp16" if "float16" in types else "fp32"


def rewrite(source: Source, options: Options | None = None) -> Rewrite:
    """The model with plugin nodes at the chosen sites, in the chosen precision.

    It is not yet guarded against TensorRT's faults: engine/ does that, for a build or for a file.
    """
    model = load_model(source)
    return rewrite_in_place(walk.copy_of(model) if model is source else model, options or Options())


def rewrite_in_place(model: ModelProto, options: Options) -> Rewrite:
    """`model` is checked, and is ours to edit."""
    return _cast(_spliced(model, options), options)


def recaster(model: ModelProto, options: Options) -> Callable[[Sequence[str]], Rewrite]:
    """Gives `rewrite`'s result for any `keep_fp32`, and looks for the sites only once."""
    spliced = _spliced(walk.copy_of(model), options)
    return lambda keep: _cast(
        replace(spliced, model=walk.copy_of(spliced.model)), replace(options, keep_fp32=keep)
    )


@dataclass(frozen=True)
class _Spliced:
    """A model with its plugins, before the cast."""

    model: ModelProto
    precision: Precision
    before: Survey
    reports: list[SiteReport]
    notes: list[str]


def _spliced(model: ModelProto, options: Options) -> _Spliced:
    prepared = prepare(model)
    rescale(Graph(model), options.rescale)
    profile = options.profile(model, complete=False) if options.gives_shapes else Profile()
    shapes = usual_shapes(profile)
    prepared += upgrade_for(model, options.precision)

    # Our recognisers and ONNX Runtime's reuse of buffers both take one name for one size.
    named = named_places(model)
    unname(model, misleading_names(model, profile))
    whole, edited = survey(model, options, shapes)
    sites = list(whole.decisions)
    reports = [_report(site, decision, options) for site, decision in whole.decisions.items()]
    notes = prepared + _notes(reports, sites, options)
    precision, model = _own_precision(whole.root), edited.model
    notes += float64_notes(whole.root)
    splice(model, edited.root, edited.chosen)
    notes += check_conflicts(model, profile, named)
    return _Spliced(model, precision, whole, reports, notes)


def _cast(spliced: _Spliced, options: Options) -> Rewrite:
    model, precision, notes = spliced.model, spliced.precision, list(spliced.notes)
    sites = list(spliced.before.decisions)
    kept = _kept_outputs(spliced.before.root, sites, list(options.keep_fp32))
    kept_fp32: dict[str, list[str]] = {}
    narrowed: dict[str, str] = {}
    if options.precision != "fp32":
        recognised = {node.output for site in sites for node in site.nodes}
        low = PRECISIONS[options.precision]
        cast = cast_model(model, low, kept, cast_io=options.cast_io, recognised=recognised)
        kept_fp32, narrowed = cast.held, cast.narrowed
        notes += cast.notes
        if not narrowed and precision == "fp32":
            notes.append(
                f"Nothing in this model can run in {options.precision.upper()}; it stays FP32."
            )
        elif narrowed and precision != "bf16":
            precision = options.precision
    if options.unfuse:
        unfused = _unfused_outputs(spliced.before.root, options.unfuse)
        shield(model.graph, unfused, walk.Namer(model), lasting=True)
    if precision not in ("fp32", options.precision):
        notes.append(
            f"The file already computes in {precision.upper()}, and those parts keep that type."
        )
    return Rewrite(
        model,
        precision,
        sites=spliced.reports,
        plugin_nodes=len(walk.plugin_nodes(model)),
        kept_fp32=kept_fp32,
        notes=notes,
        narrowed=narrowed,
    )


def as_built(result: Rewrite) -> Rewrite:
    """With the inputs and outputs that its engine has, for whatever runs or describes it."""
    return replace(result, model=without_float64_ends(result.model))


def plain_model(source: Source, options: Options) -> ModelProto:
    """What TensorRT gets without our kernels: the same cast, and standard operators throughout."""
    bare = replace(options, tuned=frozenset(), include=(), exclude=())
    return without_plugins(rewrite(source, bare).model)
