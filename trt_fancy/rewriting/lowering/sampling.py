"""AffineGrid and DeformConv, which compute where an image is sampled."""

import math

from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.derived import Declined, known_shape
from trt_fancy.rewriting.lowering.terms import Term, TermBuilder


def _grid_axes(node: Node, scope: Scope) -> int:
    """The shape of either input tells whether the grid has two axes or three."""
    for name, axis, more in ((node.input(0), 1, 0), (node.input(1), 0, 2)):
        lengths = (scope.shape(name) or ())[axis : axis + 1]
        for count in (2, 3):
            if lengths == (count + more,):
                return count
    raise Declined("it is not known whether its grid has two axes or three")


def affine_grid(node: Node, scope: Scope) -> bool:
    """A sum of broadcast products needs no stored grid, and is not rounded to TF32."""
    axes, out = _grid_axes(node, scope), TermBuilder(node, scope)
    theta = out.typed(node.input(0), out.real)
    columns = out.op("Unsqueeze", theta, axes=[*range(1, axes + 1)])
    grid = out.op("Gather", columns, axes, axis=axes + 2)
    for column, size in enumerate(reversed(out.elements(node.input(1), axes + 2, first=2))):
        steps, length = out.count(size).real() * 2.0, size.real()
        if node.attributes.get("align_corners"):  # ONNX Runtime puts a lone pixel at 1
            places = 1.0 - (2.0 * (length - 1.0) - steps) / (length - 1.0).at_least(1.0)
        else:
            places = (steps + 1.0) / length - 1.0
        slope = out.op("Gather", columns, column, axis=axes + 2)
        grid = grid + slope * places.followed_by(column + 1)
    return out.finish(out.narrowed(grid))


def _deformed_grid(out: TermBuilder, kernel: list[int], height: Term, width: Term) -> Term:
    """The coordinates, of shape [batch * offset groups, taps * height, width, 2]."""
    given, taps = out.node.attributes, math.prod(kernel)
    offsets = out.reshape(out.typed(out.node.input(2), out.real), -1, taps, 2, height, width)
    coordinates = []
    for axis, count in ((1, width), (0, height)):
        stride, dilation = (given.get(key, [1, 1])[axis] for key in ("strides", "dilations"))
        within = out.term([divmod(tap, kernel[1])[axis] * dilation for tap in range(taps)])
        starts = out.count(count) * stride - given.get("pads", [0, 0])[axis]
        places = (within.followed_by(2) + starts.followed_by(1 - axis)).real()
        centres = out.op("Gather", offsets, axis, axis=2) + (places + 0.5)
        half = out.size(out.node.input(0), 2 + axis).real() / 2.0
        coordinates.append((centres / half - 1.0).followed_by(1, rank=4))
    return out.reshape(out.op("Concat", *coordinates, axis=4), -1, height * taps, width, 2)


def deform_conv(node: Node, scope: Scope) -> bool:
    """GridSample gives each tap a channel, and a 1x1 convolution weighs those."""
    x, weight, offset, bias, mask = map(node.input, range(5))
    if (rank := len(known_shape(weight, scope))) != 4:
        raise Declined(f"it has {rank - 2} spatial axes, and TensorRT samples only in two")
    sizes = [n for n in scope.shape(weight) or () if isinstance(n, int)]
    if len(sizes) != rank:
        raise Declined("the shape of its weights is not fixed")
    out, (filters, depth, *kernel) = TermBuilder(node, scope), sizes
    group, parts = (node.attributes.get(key, 1) for key in ("group", "offset_group"))
    channels, taps = depth * group, math.prod(kernel)
    height, width = out.size(offset, 2), out.size(offset, 3)
    image = out.typed(x, out.real)
    if parts > 1:
        image = out.reshape(image, -1, channels // parts, out.size(x, 2), out.size(x, 3))
    samples = out.narrowed(out.op("GridSample", image, _deformed_grid(out, kernel, height, width)))
    if mask:
        samples = samples * out.reshape(mask, -1, 1, height * taps, width)
    columns = out.reshape(samples, -1, channels * taps, height, width)
    if (stored := scope.constant(weight)) is None:
        weights = out.reshape(weight, filters, depth * taps, 1, 1)
    else:
        flat, name = stored.reshape(filters, -1, 1, 1), f"{node.name}/weights"
        weights = out.term(scope.before(node).constant(flat, flat.dtype, name))
    return out.finish(out.op("Conv", columns, weights, *filter(None, [bias]), group=group))


def unevenly_padded_deform_conv(node: Node, scope: Scope) -> bool:
    """Full TensorRT's plugin needs the same padding at both ends of an axis."""
    pads = node.attributes.get("pads", [])
    return pads[: len(pads) // 2] != pads[len(pads) // 2 :] and deform_conv(node, scope)
