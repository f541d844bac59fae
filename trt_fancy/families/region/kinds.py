"""Tells what kind of block a region's program is."""

from trt_fancy.families.site import Site
from trt_fancy_plugins.formulas.table import BUILT_IN
from trt_fancy_plugins.ops.region.op import Region
from trt_fancy_plugins.ops.region.program import Program
from trt_fancy_plugins.ops.region.traversal import traversals

_PARTS_OF_FORMULAS = ("abs", "linear", "log", "pow", "sqrt", "square")
_ACTIVATIONS = {f.name for f in BUILT_IN}.difference(_PARTS_OF_FORMULAS)


def full_size_steps(program: Program) -> list[str]:
    return [step.name for value, step in program.numbered_steps if program.is_full(value)]


def activation_of(program: Program) -> str:
    """The last activation that it applies at full size."""
    return ["linear", *(name for name in full_size_steps(program) if name in _ACTIVATIONS)][-1]


def normalises(program: Program) -> bool:
    """Whether it applies a statistic to a full-size value."""
    return any(program.depths[out.value] and program.is_full(out.value) for out in program.outputs)


def has_slices(program: Program) -> bool:
    return any(port.slices for port in program.inputs)


def has_wide_accesses(program: Program, upsamples: bool = False) -> bool:
    """Whether its kernel can use vectors, both if its first input is channels-last and if not.

    If it `upsamples`, one order is enough: in the other, no vector is longer than the factor.
    """
    op, count = Region(program), len(program.ports)
    is_image = len(program.inputs[0].dims) > 3
    orders = (op.reordered([first, *[False] * (count - 1)])[0] for first in {False, is_image})
    are_wide = [traversals(each.program, 8)[0].lanes > 1 for each in orders]
    return any(are_wide) if upsamples else all(are_wide)


def kind_of(program: Program) -> str:
    """A name for reports, such as "gate, with its statistics"."""
    full = [out for out in program.outputs if program.is_full(out.value)]
    if not full:
        return "statistics"
    is_gate = has_slices(program) or full_size_steps(program) == ["*"]
    kind = "normalisation" if normalises(program) else "gate" if is_gate else "formula"
    extras = {"a second output": len(full) > 1, "its statistics": len(full) < len(program.outputs)}
    listed = " and ".join(name for name, present in extras.items() if present)
    return f"{kind}, with {listed}" if listed else kind


def is_block(site: Site) -> bool:
    """Whether it is an activation, a gate or a norm. Sums, fixed scales and a lone mean are not."""
    assert isinstance(site.op, Region)
    program = site.op.program
    live = [isinstance(given, str) and not site.scope.is_static(given) for given in site.inputs]
    live += [False] * len(program.numbers)
    is_curved = is_gated = False
    for value, (name, arguments) in program.numbered_steps:
        given = [live[argument] for argument in arguments]
        live.append(any(given))
        is_straight = name in ("+", "-", "neg") or (name == "*" and not all(given))
        is_curved |= program.is_full(value) and not (is_straight or (name == "/" and not given[1]))
        is_gated |= name == "*" and all(given) and sum(map(program.is_full, arguments)) == 1
    is_alone = len(full_size_steps(program)) < 2 and not (has_slices(program) or program.statistics)
    has_views = len(site.nodes) > len(program.steps) and activation_of(program) != "linear"
    return normalises(program) or is_gated or (is_curved and (has_views or not is_alone))
