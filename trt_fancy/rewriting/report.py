"""What a rewrite tells the user."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from onnx import ModelProto

from trt_fancy.families.catalogue import family_of
from trt_fancy.families.site import Site
from trt_fancy.options import Options
from trt_fancy.rewriting import policy
from trt_fancy.rewriting.selection import matches
from trt_fancy_plugins.io.tensors import Precision


@dataclass(frozen=True)
class SiteReport:
    """Nodes that a plugin or other layers could replace, and what became of them.

    Args:
        name: The name of its main node.
        output: The tensor that it makes.
        scope: The path of the subgraph that holds it, or "" for the main graph.
        activation: The name of its activation.
        plugin: The plugin that takes its place, or would. "" if it has none.
        terms: What it fuses besides the activation.
        nodes: The names of the nodes that it covers.
        producer: The operator whose result it reads.
        shape: That of its output, as far as it is known.
        rewritten: Whether it was replaced.
        reason: Why, or why not.
        optional: It was left for speed, and `include` would take it.
        inexact: It runs in FP16 on a TensorRT kernel known to be more than 2 ULP off.
        block: What it is besides an activation, such as "batch norm".
        key: Its name in `Options.tuned`.
        form: The form in TensorRT's own layers that replaced it, or None if none did.
        forms: Those that it has, the most promising first.
        part_of: The key of the site that overlaps it and was replaced instead, if any.
        reads: How often its plugin reads large inputs.
        gain: The share of the model's time that the cost model expects its plugin to save.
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
    key: str = ""
    form: str | None = None
    forms: list[str] = field(default_factory=list)
    part_of: str = ""
    reads: int = 1
    gain: float | None = None

    @property
    def is_region(self) -> bool:
        """Whether its plugin is generated from its nodes."""
        return self.key != self.output

    @property
    def replacement(self) -> str:
        """The name in `Options.tuned` of what replaced it, or "" if it was left."""
        return policy.tuned_name(self.key, self.form) if self.rewritten else ""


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
        narrowed: Each tensor that the cast made 16-bit, with the node that makes it.
        stands_for: The original's name for each result of a convolution that now runs before its
            upsampling. `kept_fp32` and `narrowed` use that name.
    """

    model: ModelProto = field(repr=False)
    precision: Precision
    sites: list[SiteReport]
    plugin_nodes: int
    kept_fp32: dict[str, list[str]]
    notes: list[str]
    narrowed: dict[str, str] = field(repr=False)
    stands_for: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def replaced(self) -> set[tuple[str, str]]:
        """The scope of each site that was rewritten, and the name of its replacement."""
        return {(site.scope, site.replacement) for site in self.sites if site.rewritten}

    @property
    def expected_speedup(self) -> float | None:
        """The cost model's figure for the plugins of `auto`, over plain TensorRT, if it has one."""
        gains = [site.gain for site in self.sites if site.gain is not None]
        return 1 / max(1 - sum(gains), 0.01) if gains else None


def site_report(site: Site, decision: policy.Decision, options: Options) -> SiteReport:
    half = policy.running_type(site, options) == "float16"
    is_avoidable = decision.optional and bool(site.op) and not options.no_python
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
        rewritten=bool(decision.replacement),
        reason=decision.reason,
        optional=decision.optional,
        inexact=is_avoidable and half and site.activation in policy.INEXACT_IN_TENSORRT,
        block=site.block,
        key=site.key,
        form=policy.form_of(decision.replacement),
        forms=[layers.form for layers in site.native],
        part_of=decision.part_of,
        reads=family_of(site.op).reads(site.op) if site.op else 1,
        gain=decision.gain,
    )


def _notes_on_left(sites: list[SiteReport]) -> list[str]:
    if not (left := Counter(site.reason for site in sites if site.optional)):
        return []
    reasons = "; ".join(f"{count}: {reason}" for reason, count in left.most_common())
    with_plugin = sum(bool(site.plugin) for site in sites if site.optional)
    which = "them" if with_plugin == left.total() else "those that have a plugin"
    how = f"--sites all rewrites {which}" if with_plugin else "--include rewrites any of them"
    return [f"Left {left.total()} site(s) to TensorRT ({reasons}). {how}."]


def with_reasons(result: Rewrite, reasons: Mapping[str, str]) -> Rewrite:
    """Gives other reasons, by their keys, to the sites that were left for speed."""
    sites = [
        replace(site, reason=reasons.get(site.key, site.reason)) if site.optional else site
        for site in result.sites
    ]
    renewed = dict(zip(_notes_on_left(result.sites), _notes_on_left(sites), strict=True))
    return replace(result, sites=sites, notes=[renewed.get(note, note) for note in result.notes])


def site_notes(sites: list[SiteReport], found: Collection[Site], options: Options) -> list[str]:
    notes = _notes_on_left(sites)
    known = {policy.tuned_name(site.key, form) for site in sites for form in (None, *site.forms)}
    if gone := set(options.tuned or ()) - known:
        notes.append(
            f"{len(gone)} of the tuned sites, such as {min(gone)!r}, are sites no longer. Any "
            "larger block that has taken them in was never timed. Tune again."
        )
    if inexact := sorted({site.activation for site in sites if site.inexact}):
        flags = " ".join(f"--include {name}" for name in inexact)
        notes.append(
            f"TensorRT's own FP16 is inexact for {', '.join(inexact)}. For results within 1 ULP, "
            f"add {flags} (or --sites all)."
        )
    wanted = (site for site in found if options.no_python and site.op and not site.native)
    if unmet := matches(options.include, (n for site in wanted for n in policy.site_names(site))):
        notes.append(f"--include {unmet[0]} names sites that need a plugin, and so are left.")
    if patterns := [*options.include, *options.exclude]:
        used = matches(patterns, (name for site in found for name in policy.site_names(site)))
        notes += [f"No site matches {pattern!r}." for pattern in patterns if pattern not in used]
    return notes
