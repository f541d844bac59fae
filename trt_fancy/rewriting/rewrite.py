"""The passes of a rewrite, in their order. They edit one graph."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from onnx import ModelProto

from trt_fancy.graph import walk
from trt_fancy.graph.dataflow import in_order
from trt_fancy.graph.files.io import Source, load_model
from trt_fancy.graph.fused.decompose import decompose_fused
from trt_fancy.graph.inline import Inliner, without_plugins
from trt_fancy.graph.permutations import repair_permutations
from trt_fancy.graph.scope import Graph, Node, Scope
from trt_fancy.graph.shapes.inference import drop_stale, stale_declarations
from trt_fancy.graph.shields import add_shields, strip_shields
from trt_fancy.inputs.conflicts import check_conflicts
from trt_fancy.inputs.dimensions import misleading_names, named_places, unname
from trt_fancy.inputs.shapes import usual_shapes
from trt_fancy.options import Options
from trt_fancy.rewriting.functions import FunctionLibrary
from trt_fancy.rewriting.lowering.table import is_needed_here, lower
from trt_fancy.rewriting.precision.cast import cast_graph
from trt_fancy.rewriting.precision.io_types import io_type_notes, with_engine_io
from trt_fancy.rewriting.precision.opsets import raise_opset
from trt_fancy.rewriting.regions import (
    ChosenRegion,
    move_convolutions,
    reopen,
    set_aside,
    splice_regions,
)
from trt_fancy.rewriting.report import Rewrite as Rewrite
from trt_fancy.rewriting.report import SiteReport as SiteReport
from trt_fancy.rewriting.report import site_notes, site_report
from trt_fancy.rewriting.rescale import rescale
from trt_fancy.rewriting.selection import NodeNames
from trt_fancy.rewriting.splice import splice
from trt_fancy.rewriting.standardisation import fold_standardised_weights
from trt_fancy.rewriting.survey import survey
from trt_fancy_plugins.errors import FancyError
from trt_fancy_plugins.io.profiles import Profile
from trt_fancy_plugins.io.tensors import PRECISIONS, Precision, is_float


@dataclass
class _State:
    """The graph, and what earlier passes have found for later ones and for the report."""

    graph: Graph
    options: Options
    is_for_any_tensorrt: bool = False
    notes: list[str] = field(default_factory=list)
    precision: Precision = "fp32"
    sites: list[SiteReport] = field(default_factory=list)
    site_tensors: dict[str, set[str]] = field(default_factory=dict)
    """The outputs of each site's nodes, by the site's own output."""
    layer_tensors: dict[str, set[str]] = field(default_factory=dict)
    """The same, for the native layers that replaced a site."""
    names: NodeNames = field(default_factory=lambda: NodeNames(()))
    """The nodes as they were before any site was replaced."""
    regions: list[ChosenRegion] = field(default_factory=list)
    """These are replaced only after the cast."""
    moved: dict[str, str] = field(default_factory=dict)
    """The new output of each convolution that now runs before its Resize, by the old one."""
    unfused: set[str] = field(default_factory=set)
    kept_fp32: dict[str, list[str]] = field(default_factory=dict)
    narrowed: dict[str, str] = field(default_factory=dict)


def declared_precision(root: Scope) -> Precision:
    """The precision that the graph computes in already. Weights that are only stored in 16 bits
    do not count."""
    types = {
        scope.dtype(name)
        for scope in root.walk()
        for node in scope.nodes
        for name in node.sources
        if not scope.is_static(name)
    }
    return "bf16" if "bfloat16" in types else "fp16" if "float16" in types else "fp32"


def _repair(state: _State) -> None:
    """Comes first, since no shape is known behind a Transpose with a negative axis."""
    repair_permutations(state.graph)


def _strip_shields(state: _State) -> None:
    """A file that `rewrite` wrote has them, and they would hide its sites."""
    strip_shields(state.graph)


def _decompose(state: _State) -> None:
    """Leaves only standard operators, where it knows what the others compute."""
    if done := decompose_fused(state.graph):
        listed = ", ".join(f"{count} {name}" for name, count in done.most_common())
        state.notes.append(f"Decomposed fused and custom operators into standard ones: {listed}.")


def _fold_weights(state: _State) -> None:
    if count := fold_standardised_weights(state.graph):
        state.notes.append(f"Folded the standardisation of {count} weight(s) into constants.")


def _correct_declarations(state: _State) -> None:
    """Leaves no declared type or shape that contradicts the nodes."""
    if stale := stale_declarations(state.graph.model):
        drop_stale(state.graph.model, stale)
        state.graph.assume(None)
        state.notes.append(
            f"The declared type or shape of {len(stale)} value(s), such as {next(iter(stale))!r}, "
            "contradicts the graph. The stale value_info was dropped."
        )


def _lower(state: _State) -> None:
    """Needs true shapes, and comes before the sites and the cast, which see what it makes."""
    is_needed = (lambda rule: True) if state.is_for_any_tensorrt else is_needed_here
    if applied := lower(state.graph, is_needed).applied:
        listed = "; ".join(f"{name} ({count})" for name, count in applied.items())
        state.notes.append(f"Lowered what TensorRT would refuse: {listed}.")


def _rescale(state: _State) -> None:
    """Needs the norms as they were exported, since it scales their epsilon."""
    rescale(state.graph, state.options.rescale)


def _raise_opset(state: _State) -> None:
    """Drops the model's functions, so it comes before the plugin nodes get theirs."""
    state.graph, notes = raise_opset(state.graph, state.options.precision)
    state.notes += notes


def _gives_floats(node: Node, scope: Scope) -> bool:
    return is_float(scope.dtype(node.output))


def _replace_sites(state: _State) -> None:
    """Finds the sites, chooses among them, and leaves every plugin node with its function."""
    model, options = state.graph.model, state.options
    profile = options.profile(model, complete=False) if options.gives_shapes else Profile()
    # Our recognisers and ONNX Runtime's reuse of buffers both take one name for one size.
    named = named_places(model)
    unname(model, misleading_names(model, profile))
    reported, edited = survey(state.graph, options, usual_shapes(profile))
    root, decisions = reported.graph, reported.decisions
    listed = decisions | reported.paddings
    state.sites = [site_report(site, decision, options) for site, decision in listed.items()]
    state.site_tensors = {
        site.output: {node.output for node in site.nodes}
        for site in decisions
        if not site.is_region
    }
    state.notes += [*site_notes(state.sites, listed, options), *io_type_notes(root)]
    state.precision, state.names = declared_precision(root), NodeNames(root.walk())
    for pattern in options.unfuse:
        floats = NodeNames(root.walk(), _gives_floats)
        state.unfused.update(floats.select(pattern, "--unfuse", "node that gives floats"))
    state.graph = edited.graph
    regions = [site for site in edited.chosen if site.is_region]
    state.moved = move_convolutions(regions)
    state.regions = [region.renamed(state.moved) for region in set_aside(state.graph, regions)]
    others = {site: chosen for site, chosen in edited.chosen.items() if not site.is_region}
    state.layer_tensors = splice(state.graph, others)
    state.notes += check_conflicts(state.graph.model, profile, named)


def _asked_fp32(state: _State) -> set[str]:
    """The first outputs of the nodes that --keep-fp32 names, and of the sites that hold them."""
    if state.options.searches:
        raise FancyError(
            "keep_fp32='auto' needs data. Call find_keep_fp32(model, options, inputs=...), "
            "and give its result's `keep` as keep_fp32."
        )
    kept = {name for p in state.options.keep_fp32 for name in state.names.select(p, "--keep-fp32")}
    kept |= {new for old, new in state.moved.items() if old in kept}
    sites = {site for site, tensors in state.site_tensors.items() if tensors & kept}
    return kept.union(sites, *(state.layer_tensors.get(site, ()) for site in sites))


def _cast(state: _State) -> None:
    """Comes after the sites, whose plugins compute in FP32 inside whatever their type."""
    wanted, kept = state.options.precision, _asked_fp32(state)
    if wanted != "fp32":
        inside = set[str]().union(*state.site_tensors.values())
        state.regions = [*state.regions, *reopen(state.graph)]
        read = set[str]().union(*(region.reads for region in state.regions))
        half, cast_io = PRECISIONS[wanted], state.options.cast_io
        cast = cast_graph(state.graph, half, kept, cast_io, inside, read)
        state.regions = [region.renamed(cast.renamed) for region in state.regions]
        state.kept_fp32, state.narrowed = cast.kept_fp32, cast.narrowed
        state.notes += cast.notes
        if not cast.narrowed and state.precision == "fp32":
            state.notes.append(f"Nothing in this model can run in {wanted.upper()}; it stays FP32.")
        elif cast.narrowed and state.precision != "bf16":
            state.precision = wanted
    if state.precision not in ("fp32", wanted):
        state.notes.append(
            f"The file already computes in {state.precision.upper()}, and those parts keep that "
            "type."
        )


def _replace_regions(state: _State) -> None:
    """Comes after the cast, which thus needs to know nothing of their programs."""
    if not state.regions:
        return
    graph, made = state.graph, splice_regions(state.graph, state.regions)
    narrowed = state.narrowed | {name: node.name for name, node in made.items() if state.narrowed}
    state.narrowed = {
        name: node
        for name, node in narrowed.items()
        if graph.producer(name) and (name not in made or graph.dtype(name) != "float32")
    }
    left = {node.name for node, _ in in_order(graph) if node.output not in made}
    kept = {why: [name for name in names if name in left] for why, names in state.kept_fp32.items()}
    state.kept_fp32 = {why: names for why, names in kept.items() if names}


def _leave_python_out(state: _State) -> None:
    """Comes after the cast, so that a plugin node's function still computes in FP32."""
    if state.options.no_python and (count := len(walk.plugin_nodes(state.graph.model))):
        state.notes.append(f"Decomposed {count} plugin node(s), which is slower than a plugin.")
        Inliner(state.graph, walk.is_plugin)
        FunctionLibrary(state.graph.model).commit()


def _unfuse(state: _State) -> None:
    """Comes last, so that its shields change no other decision."""
    add_shields(state.graph, state.unfused, lasting=True)


Guard = Callable[[Graph], list[str]]
"""A last pass, which returns its notes."""
_Pass = Callable[[_State], None]
_PASSES: list[_Pass] = [
    _repair,
    _strip_shields,
    _decompose,
    _fold_weights,
    _correct_declarations,
    _lower,
    _rescale,
    _raise_opset,
    _replace_sites,
    _cast,
    _replace_regions,
    _leave_python_out,
    _unfuse,
]


def _run(state: _State, passes: Iterable[_Pass]) -> _State:
    for apply in passes:
        apply(state)
        state.graph.tidy()
    return state


def _result(state: _State) -> Rewrite:
    model, stands_for = state.graph.save(), {new: old for old, new in state.moved.items()}

    def known(name: str) -> str:
        return stands_for.get(name, name)

    return Rewrite(
        model,
        state.precision,
        sites=state.sites,
        plugin_nodes=len(walk.plugin_nodes(model)),
        kept_fp32={why: list(map(known, names)) for why, names in state.kept_fp32.items()},
        notes=state.notes,
        narrowed={known(name): known(node) for name, node in state.narrowed.items()},
        stands_for=stands_for,
    )


def rewrite(source: Source, options: Options | None = None, guard: Guard | None = None) -> Rewrite:
    """The model with plugin nodes at the chosen sites, in the chosen precision.

    With a `guard` it is for any TensorRT. Otherwise it is for the installed one, and nothing is
    done about TensorRT's faults, which a build avoids by itself.
    """
    model = load_model(source)
    editable = walk.copy_of(model) if model is source else model
    return rewrite_in_place(editable, options or Options(), guard)


def rewrite_in_place(model: ModelProto, options: Options, guard: Guard | None = None) -> Rewrite:
    """`model` has been validated, and may be edited."""
    state = _run(_State(Graph(model), options, is_for_any_tensorrt=bool(guard)), _PASSES)
    state.notes += guard(state.graph) if guard else []
    return _result(state)


def _widen_indices(state: _State) -> None:
    """torch exports `istft` with INT32 indices, which ONNX does not allow."""
    for node, scope in in_order(state.graph):
        if node.op in ("GatherND", "ScatterND") and scope.dtype(node.input(1)) == "int32":
            node.set_input(1, scope.before(node).cast(node.input(1), "int64"))


def for_onnx_runtime(model: ModelProto) -> ModelProto:
    """A copy that ONNX Runtime can load. Nothing is lowered, so it can judge the lowering rules."""
    state = _State(Graph(walk.copy_of(model)), Options(tuned=frozenset()))
    return _run(state, [_widen_indices if each is _lower else each for each in _PASSES]).graph.model


def decomposed(model: ModelProto) -> Graph:
    """A copy with the nodes that a rewrite starts from."""
    state = _State(Graph(walk.copy_of(model)), Options())
    return _run(state, _PASSES[: _PASSES.index(_rescale)]).graph


def recaster(model: ModelProto, options: Options) -> Callable[[Sequence[str]], Rewrite]:
    """Gives `rewrite`'s result for any `keep_fp32`, and looks for the sites only once."""
    split = _PASSES.index(_cast)
    uncast = _run(_State(Graph(walk.copy_of(model)), options), _PASSES[:split])

    def recast(keep: Sequence[str]) -> Rewrite:
        graph, chosen = Graph(walk.copy_of(uncast.graph.model)), replace(options, keep_fp32=keep)
        state = replace(uncast, graph=graph, options=chosen, notes=list(uncast.notes))
        return _result(_run(state, _PASSES[split:]))

    return recast


def as_built(result: Rewrite) -> Rewrite:
    """With the inputs and outputs that its engine has, for whatever runs or describes it."""
    return replace(result, model=with_engine_io(result.model))


def plain_model(source: Source, options: Options) -> ModelProto:
    """What TensorRT gets without our kernels: the same cast, and standard operators throughout."""
    bare = replace(options, tuned=frozenset(), include=(), exclude=())
    return without_plugins(rewrite(source, bare).model)
