"""Finds the convolutions that TensorRT runs badly, and gives each the form that is faster.

The limits were set by timing TensorRT-RTX in FP16 on an H200.
"""

import math
from collections.abc import Callable, Iterator, Set

from trt_fancy.families.convolutions.convolution import Convolution, is_small, read_convolution
from trt_fancy.families.convolutions.folding import Folding, fold, fold_and_crop
from trt_fancy.families.convolutions.groups import Merging
from trt_fancy.families.convolutions.interleaving import Interleaving, interleave
from trt_fancy.families.convolutions.products import Product, has_one_position
from trt_fancy.families.site import NativeLayers, Site
from trt_fancy.graph.dataflow import reach
from trt_fancy.graph.ops.categories import CONVOLUTIONS, POINTWISE
from trt_fancy.graph.scope import Node, Scope

_TILE = 64
"""A convolution with fewer channels leaves part of each tile of its kernel idle."""
_FEW = 4
"""The channels of an image or a waveform."""
_WIDTHS = {
    (True, False): (48, 128),
    (True, True): (128, 1024),
    (False, False): (48, 96),
    (False, True): (48, 128),
}
"""The most channels of a narrow convolution before and after folding, by whether it is 1-D and
whether it has few outputs."""
_MORE_TAPS, _MORE_TAPS_IN_A_RUN = 1.4, 2.5
"""Folding spreads a dilated kernel over more taps. Beyond the first ratio that is slower, but up to
the second it is still cheaper than the copies that it takes to leave a run of folded ones."""
_FAST_REACH = 31
"""Where its first and last taps are further apart, a convolution takes 1.5 to 3 times as long."""
_COMPUTE_BOUND = 512
"""From this many input channels on, a tap takes longer than a copy of the result."""
_MIN_WEIGHTS = 2048
_IN_A_RUN = POINTWISE | {"BatchNormalization"}


def _stem(convolution: Convolution) -> Folding | None:
    axes, inputs = convolution.axes, convolution.inputs
    strided = [axis for axis in axes if axis.stride > 1]
    # TensorRT's kernel for a 3x3 stem is fast, but the one that takes in a SiLU is not.
    has_silu = any(r.op == "Sigmoid" for r in convolution.scope.readers(convolution.node.output))
    is_wide = all(axis.taps >= (3 if has_silu else 5) or axis.stride >= 4 for axis in strided)
    if convolution.is_transposed or inputs > _FEW or not strided or not is_wide:
        return None
    if any(axis.dilation > 1 or axis.taps < axis.stride for axis in axes):
        return None
    block = math.prod(axis.stride for axis in axes)
    aligned = (count for count in range(inputs, _FEW + 1) if count * block % 16 == 0)
    return fold(convolution, spare=next(aligned, inputs) - inputs)


def _follows_a_convolution(convolution: Convolution) -> bool:
    """Whether only pointwise nodes stand between it and an ungrouped one."""
    scope = convolution.scope

    def sources(name: str) -> list[str]:
        return node.sources if (node := scope.producer(name)) and node.op in _IN_A_RUN else []

    before = filter(None, map(scope.producer, reach([convolution.node.input(0)], sources)))
    return any(node.op in CONVOLUTIONS and node.attributes.get("group", 1) == 1 for node in before)


def _is_folded(convolution: Convolution) -> bool:
    """Whether it stands beside a Transpose and a Reshape, as it does in a rewritten file."""
    scope, node = convolution.scope, convolution.node
    before, after = scope.producer(node.input(0)), scope.sole_reader(node.output)
    pairs = [
        (before, before and scope.producer(before.input(0))),
        (after, after and scope.sole_reader(after.output)),
    ]
    return any(a and b and (a.op, b.op) == ("Transpose", "Reshape") for a, b in pairs)


def _narrow(convolution: Convolution) -> Folding | None:
    axes, inputs, outputs = convolution.axes, convolution.inputs, convolution.outputs
    if convolution.is_transposed or inputs <= _FEW or axes[-1].taps == 1:
        return None
    is_1d, is_head = len(axes) == 1, outputs <= _FEW
    width, (widest, most) = max(inputs, outputs), _WIDTHS[is_1d, is_head]
    if width > widest or any(axis.stride > 1 for axis in axes) or _is_folded(convolution):
        return None
    ratio = _MORE_TAPS_IN_A_RUN if _follows_a_convolution(convolution) else _MORE_TAPS
    for by in (by for by in (8, 4, 2) if by * width <= most):
        if (folding := fold(convolution, by)) and not folding.pads_or_crops:
            return folding if folding.axes[-1].window.taps <= ratio * axes[-1].taps else None
    return None


def _far_reaching(convolution: Convolution) -> Interleaving | None:
    axis = convolution.axes[-1]
    reaches_far = axis.dilation > 1 and axis.dilation * (axis.taps - 1) > _FAST_REACH
    is_wide = min(convolution.inputs, convolution.outputs) > 2 * _TILE
    return interleave(convolution) if reaches_far and is_wide else None


def _upsampling(convolution: Convolution) -> Folding | None:
    axes = convolution.axes
    if not convolution.is_transposed or any(axis.dilation > 1 for axis in axes):
        return None
    stride = max(axis.stride for axis in axes)
    if stride == 1 or not (folding := fold(convolution)):
        return None
    if len(axes) > 1 or convolution.inputs < _COMPUTE_BOUND:
        return folding if stride <= 4 else None
    forms = filter(None, (folding, fold_and_crop(convolution)))
    return min(forms, key=lambda form: form.axes[0].window.taps)


def _small_groups(convolution: Convolution) -> Merging | None:
    groups = convolution.groups
    width = max(convolution.inputs, convolution.outputs) // groups
    if convolution.is_transposed or convolution.inputs == groups or width > _TILE // 4:
        return None
    counts = (count for count in range(max(_TILE // width, 8), 1, -1) if groups % count == 0)
    return Merging(convolution, count) if (count := next(counts, 0)) else None


def _one_position(convolution: Convolution) -> Product | None:
    is_large = convolution.inputs * convolution.outputs >= _MIN_WEIGHTS
    return Product(convolution) if is_large and has_one_position(convolution) else None


_Form = Folding | Interleaving | Merging | Product
_KINDS: dict[str, tuple[Callable[[Convolution], _Form | None], str]] = {
    "convolution of one position": (_one_position, "product"),
    "stem": (_stem, "space-to-depth"),
    "narrow convolution": (_narrow, "folded"),
    "dilated convolution": (_far_reaching, "interleaved"),
    "transposed convolution": (_upsampling, "phases"),
    "small groups": (_small_groups, "merged"),
}
"""For each kind of site, the rule that finds its form, and the name of that form."""


def _site(node: Node, scope: Scope) -> Site | None:
    if not (convolution := read_convolution(node, scope)):
        return None
    if is_small(node, scope) and not _one_position(convolution):
        return None
    for kind, (rule, name) in _KINDS.items():
        if (form := rule(convolution)) and convolution.has_constant_weights():
            native, x = [NativeLayers(form.emit, name)], node.input(0)
            return Site(scope, [node], node, "linear", inputs=[x], block=kind, native=native)
    return None


def find_convolutions(root: Scope, claimed: Set[Node]) -> Iterator[Site]:
    """The sites in `root` and its subgraphs that hold none of the `claimed` nodes."""
    for scope in root.walk():
        yield from filter(None, (_site(node, scope) for node in scope.nodes if node not in claimed))
