"""What inspect says of an ONNX model, and the table of blocks that rewrite and convert share."""

from collections import defaultdict
from typing import TYPE_CHECKING

from trt_fancy.cli.output import say, show_table
from trt_fancy_plugins import flavour

if TYPE_CHECKING:
    from trt_fancy.engine.support import Unsupported
    from trt_fancy.options import Options
    from trt_fancy.rewriting.rewrite import Rewrite, SiteReport

_MAX_ROWS = 16
_LEFT = "unchanged"
_NORM_TERMS = ("mean", "variance", "gamma", "beta")
_TERM_WORDS = {"addend": "add", "offset": "add"}


def show_support(found: "list[Unsupported] | None") -> None:
    """`found` is None if TensorRT could not be asked."""
    if found is None:
        return
    label = flavour().label
    if not found:
        say(f"{label} takes every operator, so the model should build.", "bold")
    elif not found[0].nodes:
        say(f"{label} {found[0]}.", "yellow")
    else:
        rows = [(len(u.nodes), u.operator, u.nodes[0], u.step, u.why) for u in found]
        title = f"The model does not build: {label} cannot take these"
        show_table(("nodes", "operator", "first at", "cannot", "why"), rows, title)
        say("Export the model without them, or with equivalents that it supports.", "yellow")


def say_gain(result: "Rewrite", options: "Options") -> None:
    from trt_fancy.inputs.shapes import model_inputs

    if options.sites != "auto" or options.tuned is not None:
        return
    if speedup := result.expected_speedup:
        say(f"Expected speed: {speedup:.2f} times plain TensorRT's, by the cost model.", "bold")
    elif result.replaced:
        say("The cost model has no figure for these replacements.", "bold")
    else:
        say("Expected speed: 1.00 times plain TensorRT's, since nothing is replaced.", "bold")
    if any(site.optional or site.rewritten for site in result.sites):
        say("With a GPU, convert measures in place of estimating, and may choose other sites.")
        known = options.profile(result.model, complete=False)
        if name := next((name for name in model_inputs(result.model) if name not in known), None):
            say(f"{name!r} is dynamic, so large sizes were assumed. Give yours with --shape.")


def _kind(site: "SiteReport") -> str:
    """Such as "instance norm + relu". A norm's own parameters go without saying."""
    if site.is_region:
        return site.block
    has_activation = site.activation != "linear" or not site.block
    implied = _NORM_TERMS + ("scale", "bias") * (site.block == "batch norm")
    terms = [_TERM_WORDS.get(term, term) for term in site.terms if term not in implied]
    return " + ".join(filter(None, [site.block, *[site.activation] * has_activation, *terms]))


def _replacement(site: "SiteReport") -> str:
    if not site.rewritten:
        return _LEFT
    if site.form is None:
        return f"{site.plugin} plugin"
    return f"native form: {site.form}" if site.form else "standard operators"


def _whole_blocks(sites: "list[SiteReport]") -> "list[SiteReport]":
    """Leaves out the sites that are pieces of a block which is listed."""
    regions = [site for site in sites if site.is_region and not site.part_of]
    covered = {(site.scope, node) for site in regions for node in site.nodes}

    def is_piece(site: "SiteReport") -> bool:
        is_inside = all((site.scope, node) in covered for node in site.nodes)
        return is_inside and not (site.is_region or site.rewritten)

    return [site for site in sites if not site.part_of and not is_piece(site)]


def _show_blocks(sites: "list[SiteReport]", with_reasons: bool) -> None:
    """One row for each kind of block, the greatest expected gain first."""
    groups = defaultdict(list)
    for site in sites:
        # Reasons differ in the tensors that they quote, so group by the words before those.
        reason = site.reason.split("'")[0] if with_reasons else ""
        groups[_kind(site), _replacement(site), reason].append(site)
    gains = {key: sum(site.gain or 0 for site in group) for key, group in groups.items()}
    ordered = sorted(groups, key=lambda key: (key[1] == _LEFT, -gains[key], -len(groups[key])))
    rows = [
        (
            len(groups[key]),
            key[0],
            groups[key][0].scope + groups[key][0].name,
            key[1],
            f"{gains[key]:.0%}" if gains[key] else "-",
            groups[key][0].reason,
        )
        for key in ordered[:_MAX_ROWS]
    ]
    header = ("sites", "block", "first at", "becomes", "saves", "why")[
        : None if with_reasons else 4
    ]
    if rows:
        show_table(header, [row[: len(header)] for row in rows])
    if rest := sum(len(groups[key]) for key in ordered[_MAX_ROWS:]):
        say(
            f"... and {rest} more site(s) of {len(ordered) - _MAX_ROWS} other kind(s). "
            "--json lists them all."
        )


def show_sites(sites: "list[SiteReport]") -> None:
    """Every block, with the reason why it is replaced or left."""
    _show_blocks(blocks := _whole_blocks(sites), with_reasons=True)
    if hidden := len(sites) - len(blocks):
        say(f"{hidden} more site(s) overlap these blocks. --json lists them all.")


def show_replaced(sites: "list[SiteReport]") -> None:
    _show_blocks([site for site in sites if site.rewritten], with_reasons=False)
