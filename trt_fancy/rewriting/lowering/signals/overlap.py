"""Overlap-add, and Col2Im, which is an overlap-add along each axis of an image.

A transposed convolution with an identity kernel would do the same. But its work grows with the
square of the block, TF32 would round the values, and one infinity would spread over a whole block.
"""

import math
from collections.abc import Sequence

from trt_fancy.graph.scope import Node, Scope
from trt_fancy.rewriting.lowering.derived import Declined, known_shape
from trt_fancy.rewriting.lowering.terms import Size, Term, TermBuilder

MAX_OVERLAP = 1024
"""The most frames that may cover one sample. The padding grows with the square of their number."""


def overlap_add(
    out: TermBuilder, x: Term, lead: Sequence[Size], taps: int, frames: Size, stride: int
) -> tuple[Term, Size]:
    """Adds x[..., j, t] to sample t * stride + j. Returns the signal, which may end in zeros, and
    its length.

    Each frame is cut into pieces of one stride, and piece i of all frames makes row i. Reading the
    padded rows with a pitch that is one piece shorter delays row i by i pieces.
    """
    axis, rows, none = len(lead), -(-taps // stride), [0] * len(lead)
    padding = rows if rows > 1 else 0
    pitch = frames + padding
    x = out.pad(x, [*none, rows * stride - taps, padding])
    x = out.move_axis(out.reshape(x, *lead, rows, stride, pitch), axis + 3, axis + 1, axis + 2)
    length = (frames + (rows - 1)) * stride
    if rows == 1:
        return out.reshape(x, *lead, length), length
    x = out.reshape(x, *lead, pitch * (rows * stride))
    x = out.reshape(out.slice(x, axis, 0, length * rows), *lead, rows, length)
    return out.op("ReduceSum", x, axes=[axis], keepdims=0), length


def _dilated(
    out: TermBuilder, x: Term, lead: Sequence[Size], taps: int, frames: Size, dilation: int
) -> Term:
    """Puts zeros after each tap."""
    if dilation == 1:
        return x
    x = out.pad(out.reshape(x, *lead, taps, 1, frames), [*[0] * len(lead), 0, dilation - 1, 0])
    return out.reshape(x, *lead, taps * dilation, frames)


def col2im_as_sums(node: Node, scope: Scope) -> bool:
    columns, image_shape = node.proto.input[:2]
    if len(known_shape(columns, scope)) != 3:
        raise Declined("its input does not have three axes")
    if not (block := scope.argument(node, "block_shape")):
        raise Declined("its block_shape is not a constant")
    if not scope.is_static(image_shape):
        raise Declined("its image_shape depends on the values of an input")
    rank, given = len(block), node.attributes
    strides, dilations = (given.get(key) or [1] * rank for key in ("strides", "dilations"))
    pads = given.get("pads") or [0] * 2 * rank
    if any(k * d > MAX_OVERLAP * s for k, d, s in zip(block, dilations, strides, strict=True)):
        raise Declined(f"a block is more than {MAX_OVERLAP} strides long")

    out = TermBuilder(node, scope, needs_floats=False)
    image: list[Size] = [
        n if isinstance(n, int) else out.op("Gather", image_shape, axis)
        for axis, n in enumerate(scope.values(image_shape) or [None] * rank)
    ]
    counts = []
    for axis, (size, stride) in enumerate(zip(image, strides, strict=True)):
        spare = pads[axis] + pads[rank + axis] - (block[axis] - 1) * dilations[axis] - 1
        counts.append((size + (spare + stride)) // stride)
    batch, depth, _ = out.sizes(columns)
    x, channels = out.term(columns), depth // math.prod(block)
    for axis, (taps, frames, dilation) in enumerate(zip(block, counts, dilations, strict=True)):
        later, rest = math.prod(block[axis + 1 :]), math.prod(counts[axis + 1 :] + image[:axis])
        x = out.reshape(x, batch, channels, taps, later, frames, rest)
        x, lead = out.transpose(x, 0, 1, 3, 5, 2, 4), [batch, channels, later, rest]
        x = _dilated(out, x, lead, taps, frames, dilation)
        x, length = overlap_add(out, x, lead, taps * dilation, frames, strides[axis])
        end = image[axis] + pads[axis]
        x = out.fit(x, [*lead, length], len(lead), end)
        x = out.slice(x, len(lead), pads[axis], end) if pads[axis] else x
    return out.finish(out.reshape(x, batch, channels, *image))
