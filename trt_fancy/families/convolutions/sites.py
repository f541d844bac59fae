"""Finds the convolutions that are faster in folded form."""

from collections.abc import Callable, Iterator, Set

from trt_fancy.families.convolutions.convolution import Convolution, is_small, read_convolution
from trt_fancy.families.convolutions.folding import Folding, fold
from trt_fancy.families.site import NativeLayers, Site
from trt_fancy.graph.scope import Node, Scope

_TILE = 64
"""A convolution with fewer channels leaves part of each tile of its kernel idle."""


def _stem(convolution: Convolution) -> Folding | None:
    axes = convolution.axes
    is_wide = all(axis.stride == 2 and axis.taps >= 5 and axis.dilation == 1 for axis in axes)
    if convolution.is_transposed or convolution.inputs > 4 or len(axes) != 2 or not is_wide:
        return None
    return fold(convolution, [1, 1], spare=convolution.inputs % 2)


def _narrow(convolution: Convolution) -> Folding | None:
    (axis, *others), width = convolution.axes, max(convolution.inputs, convolution.outputs)
    if convolution.is_transposed or others or axis.stride > 1 or axis.taps == 1:
        return None
    for by in (by for by in (8, 4, 2) if by * width < 2 * _TILE):
        if (folding := fold(convolution, [by])) and not folding.pads_or_crops:
            return folding
    return None


def _upsampling(convolution: Convolution) -> Folding | None:
    if not convolution.is_transposed or [axis.stride for axis in convolution.axes] != [2]:
        return None
    return fold(convolution, [1])


_KINDS: dict[str, tuple[Callable[[Convolution], Folding | None], str]] = {
    "stem": (_stem, "space-to-depth"),
    "narrow convolution": (_narrow, "folded"),
    "transposed convolution": (_upsampling, "phases"),
}
"""For each kind of site, the rule that folds it and the name of that form."""


def _site(node: Node, scope: Scope) -> Site | None:
    if not (convolution := read_convolution(node, scope)) or is_small(node, scope):
        return None
    for kind, (rule, form) in _KINDS.items():
        if (folding := rule(convolution)) and convolution.has_constant_weights():
            native = [NativeLayers(folding.emit, form)]
            x = node.input(0)
            return Site(scope, [node], node, "linear", inputs=[x], block=kind, native=native)
    return None


def find_convolutions(root: Scope, claimed: Set[Node]) -> Iterator[Site]:
    """The sites in `root` and its subgraphs that hold none of the `claimed` nodes."""
    for scope in root.walk():
        yield from filter(None, (_site(node, scope) for node in scope.nodes if node not in claimed))
