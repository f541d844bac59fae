"""Resize with antialiasing, as a weighted sum of gathered pixels along each axis.

Unlike a matrix product, it grows only as the image does, and a NaN stays in its neighbourhood.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.derived import Declined, known_shape
from trt_fancy.rewriting.lowering.terms import Term, TermBuilder

_RADII = {b"linear": 1, b"cubic": 2}


class _Axis(NamedTuple):
    """size, resized: its lengths. reach: how many pixels, rounded up, one step of it spans."""

    size: Term
    resized: Term
    scale: Term
    reach: Term


def _half_pixel(at: Term, axis: _Axis) -> Term:
    return (at + 0.5) / axis.scale - 0.5


_CENTRES: dict[bytes, Callable[[Term, _Axis], Term]] = {
    b"half_pixel": _half_pixel,
    b"asymmetric": lambda at, a: at / a.scale,
    b"pytorch_half_pixel": lambda at, a: _half_pixel(at, a) * (a.resized - 1).at_most(1).real(),
    b"align_corners": lambda at, a: at * (a.size - 1).real() / (a.resized - 1).at_least(1).real(),
    b"half_pixel_symmetric": lambda at, a: (
        _half_pixel(at, a) + (a.size.real() - a.resized.real() / a.scale) / 2.0
    ),
}
"""Where in the input each pixel of the output lies."""


def _times(size: Term, scale: Term, rounding: float = 0.0) -> Term:
    """The new length is an FP32 product, as in ONNX Runtime, so that 10 times 0.7 is 7."""
    if isinstance(size.value, str) or isinstance(scale.value, str):
        return size.out.op("Floor", size.real() * scale + rounding).cast("int64")
    return size.out.term(int(size.value.astype("f") * scale.value.astype("f") + rounding))


def _by_scale(size: Term, scale: float) -> _Axis:
    factor, reach = size.out.term(scale), size.out.term(math.ceil(1 / scale))
    return _Axis(size, _times(size, factor), factor, reach)


def _by_ratio(size: Term, resized: Term, old: Term, new: Term) -> _Axis:
    return _Axis(size, resized, new.real() / old.real(), (old + new - 1) // new)


def _resized_axes(out: TermBuilder, axes: list[int], scales: list[float]) -> dict[int, _Axis]:
    """Leaves out those that are known to stay as they are."""
    x, target = out.node.input(0), out.node.input(3)
    if scales:
        changed = [(axis, scale) for axis, scale in zip(axes, scales, strict=True) if scale != 1]
        return {axis: _by_scale(out.size(x, axis), scale) for axis, scale in changed}
    shape, wanted = out.scope.shape(x) or (), out.scope.values(target)
    policy = out.node.attributes.get("keep_aspect_ratio_policy", b"stretch")
    pairs = {
        axes[index]: (out.size(x, axes[index]), resized)
        for index, resized in enumerate(out.elements(target, len(axes)))
        if policy != b"stretch" or not wanted or wanted[index] != shape[axes[index]]
    }
    if policy == b"stretch":
        return {axis: _by_ratio(*pair, *pair) for axis, pair in pairs.items()}
    (old, new), *others = pairs.values()
    for size, resized in others:
        mine, best = resized * old, new * size
        wins = mine < best if policy == b"not_larger" else mine > best
        old, new = out.op("Where", wins, size, old), out.op("Where", wins, resized, new)
    # TensorRT cannot build a float that makes both a shape and data, so each has its own ratio.
    scale = new.real() / old.real()
    return {axis: _by_ratio(n, _times(n, scale, 0.5), old, new) for axis, (n, _) in pairs.items()}


def _filter(out: TermBuilder, distance: Term) -> Term:
    if out.node.attributes["mode"] == b"linear":
        return (1.0 - distance).at_least(0.0)
    a = out.node.attributes.get("cubic_coeff_a", -0.75)
    near, far = distance.at_most(1.0), distance.at_least(1.0).at_most(2.0)
    inner = (near - 1.0) * (((a + 2.0) * near - 1.0) * near - 1.0)
    return inner + a * (far - 1.0) * (far - 2.0) * (far - 2.0)


def _taps(out: TermBuilder, axis: _Axis, transformation: bytes) -> tuple[Term, Term]:
    """The pixels that each one of the output is made of, and their weights."""
    given = out.node.attributes
    radius = axis.reach * _RADII[given["mode"]]
    # ONNX Runtime and PyTorch copy an axis whose length stays, whatever its scale.
    is_changed = out.op("Abs", axis.resized - axis.size).at_most(1).real()
    axis = axis._replace(scale=axis.scale * is_changed + (1.0 - is_changed))
    centres = _CENTRES[transformation](out.count(axis.resized).real(), axis).followed_by(1)
    pixels = out.op("Floor", centres).cast("int64") + (out.count(radius * 2) - radius + 1)
    inside = pixels.at_least(0).at_most(axis.size - 1)
    weights = _filter(out, out.op("Abs", pixels.real() - centres) * axis.scale.at_most(1.0))
    if given.get("exclude_outside"):
        weights = out.op("Where", out.op("Abs", pixels - inside) < 1, weights, 0.0)
    total = out.op("ReduceSum", weights, axes=[1])
    return inside, weights / out.op("Where", out.op("Abs", total) > 0.0, total, 1.0)


def antialiased_resize(node: Node, scope: Scope) -> bool:
    if not node.attributes.get("antialias"):
        return False
    if node.attributes.get("mode") not in _RADII:  # the nearest pixel is never filtered
        node.set_attributes(antialias=None)
        return True
    transformation = node.attributes.get("coordinate_transformation_mode", b"half_pixel")
    if transformation not in _CENTRES:
        raise Declined(f"it antialiases with the transformation {transformation.decode()}")
    scales = [] if node.input(3) else scope.argument(node, "scales")
    if not (scales or node.input(3)):
        raise Declined("it antialiases with scales that are not constant. Give it sizes instead")
    if scales and min(scales) <= 0:
        raise Declined("its scales are not all positive")
    rank, out = len(known_shape(node.input(0), scope)), TermBuilder(node, scope)
    axes = [axis % rank for axis in node.attributes.get("axes", range(rank))]
    y = out.term(node.input(0))
    for index, axis in sorted(_resized_axes(out, axes, scales or []).items()):
        pixels, weights = _taps(out, axis, transformation)
        weights = out.narrowed(weights.followed_by(rank - 1 - index, rank=2))
        products = out.op("Gather", y, pixels, axis=index) * weights
        y = out.op("ReduceSum", products, axes=[index + 1], keepdims=0)
    return out.finish(y)
