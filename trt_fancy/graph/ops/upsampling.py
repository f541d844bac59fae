"""Recognises a Resize or an Upsample that only repeats each element, and moves one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trt_fancy.graph.scope import Node, Scope
from trt_fancy.graph.shapes.lengths import exact_quotient

RESIZES = ("Resize", "Upsample")
CENTRED = (b"half_pixel", b"pytorch_half_pixel", b"half_pixel_symmetric")
_MODES_FROM_OPSET = 11


def repeats(node: Node, opset: int) -> bool:
    """Whether, at any whole factor, element i of the result is element i // factor of the input."""
    given = node.attributes
    placement = given.get("coordinate_transformation_mode", b"half_pixel")
    rounding = given.get("nearest_mode", b"round_prefer_floor")
    if given.get("mode", b"nearest") != b"nearest":
        return False
    if placement in (b"asymmetric", b"tf_half_pixel_for_nn"):
        return bool(rounding == b"floor")
    return opset < _MODES_FROM_OPSET or (placement in CENTRED and rounding.startswith(b"round"))


def repeat_counts(node: Node, scope: Scope) -> list[int] | None:
    """How often the node repeats the elements of each axis, if it does so for every input."""
    if node.op not in RESIZES or not repeats(node, scope.opset):
        return None
    old, new = scope.shape(node.input(0)), scope.shape(node.output)
    stretches = node.attributes.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    if old is None or new is None or not stretches:
        return None
    factors = (exact_quotient(after, before) for before, after in zip(old, new, strict=True))
    counts = [factor for factor in factors if isinstance(factor, int) and factor > 0]
    if len(counts) < len(old):
        return None
    # A scale of 2.2 also makes 8 elements of 4, but not by repeating each of them twice.
    scales = [counts[axis] for axis in node.attributes.get("axes", range(len(old)))]
    return counts if scope.argument(node, "scales") in ([], scales) else None


def convolve_first(node: Node, counts: Sequence[int], scope: Scope) -> str:
    """Swaps a 1x1 convolution with the Resize that it reads, and returns its smaller result."""
    resize, name = scope.producer(node.input(0)), node.output
    assert resize
    node.set_input(0, resize.input(0))
    node.set_outputs([scope.new_name(f"{name}.small")])
    arguments: dict[str, Any] = {"scales": np.array(counts, np.float32)}
    if scope.opset >= _MODES_FROM_OPSET:
        arguments["roi"] = np.zeros(0, np.float32)
    scope.after(node).emit(resize.op, node.output, output=name, **arguments)
    return node.output
